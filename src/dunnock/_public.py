"""Every name that `import dunnock` offers. docs/api.md lists the whole public surface.

A name is public if it is imported here. Type checkers read these imports, and `_namespace.py`
makes `__all__` from them.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

import dunnock.nn as nn
from dunnock.data.fields import Shared
from dunnock.data.moments import Moments
from dunnock.data.ragged import Ragged
from dunnock.formats.datasets import read_hdf5, write_hdf5
from dunnock.formats.errors import FileFormatError
from dunnock.graph.types import ShapeError
from dunnock.model.inputs import Input
from dunnock.model.jacobian import input_jacobian
from dunnock.model.loading import load
from dunnock.model.model import Model
from dunnock.model.pytorch import from_torch, to_torch
from dunnock.model.quantization_report import QuantizationReport
from dunnock.model.stream import Stream
from dunnock.nn.layer import named
from dunnock.ops import linalg, random
from dunnock.ops.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    silu,
    softmax,
    softplus,
)
from dunnock.ops.aggregates import (
    count_nonzero,
    cumprod,
    cumulative_prod,
    cumulative_sum,
    diff,
    norm,
    prod,
    segment_sum,
)
from dunnock.ops.arithmetic import (
    abs,
    absolute,
    add,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    reciprocal,
    remainder,
    rint,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tan,
    tanh,
    where,
)
from dunnock.ops.arranging import (
    broadcast_arrays,
    broadcast_shapes,
    concat,
    diag,
    diagonal,
    empty,
    empty_like,
    linspace,
    matrix_transpose,
    meshgrid,
    permute_dims,
    roll,
    tile,
    trace,
    tril,
    triu,
    unstack,
)
from dunnock.ops.attention import attention
from dunnock.ops.bitwise import (
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    invert,
    left_shift,
    logical_xor,
    right_shift,
)
from dunnock.ops.control import by_mode
from dunnock.ops.dtypes import astype, can_cast, finfo, iinfo, isdtype, result_type
from dunnock.ops.elementary import (
    acos,
    acosh,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    conj,
    conjugate,
    copysign,
    cosh,
    hypot,
    isinf,
    log2,
    log10,
    nextafter,
    positive,
    pow,
    real,
    round,
    signbit,
    sinh,
    trunc,
)
from dunnock.ops.fourier import irfft, rfft, stft
from dunnock.ops.gamma import digamma, lgamma
from dunnock.ops.indexing import one_hot, take, take_along_axis
from dunnock.ops.leaves import (
    arange,
    asarray,
    eye,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from dunnock.ops.ordering import argsort, isin, searchsorted, sort, top_k
from dunnock.ops.products import dot, einsum, matmul, outer, tensordot, vecdot
from dunnock.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    logsumexp,
    max,
    mean,
    min,
    std,
    sum,
    var,
)
from dunnock.ops.sequences import (
    as_sequences,
    first_step,
    last_step,
    lengths,
    max_steps,
    mean_steps,
    padded,
    put_steps,
    reverse_steps,
    spread,
    sum_steps,
    take_steps,
    times,
)
from dunnock.ops.shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    flip,
    moveaxis,
    pad,
    repeat,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
)
from dunnock.ops.tensor import Tensor
from dunnock.runtime.jitting import jit
from dunnock.runtime.native.background import finish_compiling
from dunnock.runtime.native.pool import get_threads, set_threads
from dunnock.runtime.transforms import (
    custom_vjp,
    grad,
    hessian,
    jacobian,
    jvp,
    loop,
    scan,
    tree_map,
    value_and_grad,
    vjp,
    vmap,
    while_loop,
)
from dunnock.training import caffe, losses, metrics, optim
from dunnock.training.diagnostics import plots
from dunnock.training.diagnostics.derivative_check import check_derivatives
from dunnock.training.fit.history import History
from dunnock.training.hessian_free.trainer import HessianFree
from dunnock.training.metrics import decoding
from dunnock.training.objective import Objective
from dunnock.training.trainer import Trainer
