"""What `torch.export` would drop or specialise, rewritten as the module runs so that it is kept.

Ops named `dunnock::...` have shapes and no kernel: only the converters give them a meaning.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from dunnock.formats.pytorch.slices import note_size_read
from dunnock.formats.pytorch.state import torch

functional = torch.nn.functional


@contextlib.contextmanager
def intercepted(module: Any, branches: list[Any]) -> Iterator[None]:
    """`branches` gets a SymPy condition for each test of a size in the user's code."""
    thread, inference = threading.get_ident(), torch.inference_mode
    functions = torch.autograd.function._SingleLevelFunction
    decide = torch.SymBool.__bool__

    def apply(kind: Any, *given: Any, **named: Any) -> Any:
        if threading.get_ident() != thread or kind.__module__.startswith("torch.") or named:
            return super(functions, kind).apply(*given, **named)
        return _with_backward(kind, given)

    def branch(test: Any) -> bool:
        outcome, frame = decide(test), sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") == "torch":
            frame = frame.f_back
        if not frame.f_globals.get("__name__", "").startswith("torch."):
            branches.append(test.node.expr if outcome else ~test.node.expr)
        return bool(outcome)

    def enter_inference(self: Any) -> None:
        self.context = torch.no_grad() if self.mode else contextlib.nullcontext()
        self.context.__enter__()

    with (
        # The base class, since code often holds `Spike.apply` from before this.
        mock.patch.object(functions, "apply", classmethod(apply)),
        mock.patch.object(torch.SymBool, "__bool__", branch),
        mock.patch.object(inference, "__enter__", enter_inference),
        mock.patch.object(inference, "__exit__", lambda self, *e: self.context.__exit__(*e)),
        _sizes_left_open(module),
        _Rewrites(),
    ):
        yield


@contextlib.contextmanager
def _sizes_left_open(module: Any) -> Iterator[None]:
    """Shadow `len` in the user's modules: the built-in returns an int, which fixes the batch."""

    def length(x: Any) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)

    found = (getattr(inspect.unwrap(part.forward), "__globals__", {}) for part in module.modules())
    scopes = [each for each in found if not each.get("__name__", "torch.").startswith("torch.")]
    scopes = [each for each in scopes if "len" not in each]
    try:
        for scope in scopes:
            scope["len"] = length
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)


def _stand_in(signature: str) -> Callable[[Any], Any]:
    """Declare an op with no kernel, from a function that gives the shapes of its results."""
    name, _, schema = signature.partition("(")

    def declare(results: Any) -> Any:
        if not hasattr(torch.ops.dunnock, name):
            torch.library.define(f"dunnock::{name}", f"({schema}")
            torch.library.register_fake(f"dunnock::{name}", results)
        return getattr(torch.ops.dunnock, name)

    return declare


@_stand_in("cotangent(Tensor y) -> Tensor")
def _cotangent(y: Any) -> Any:
    return torch.empty_like(y)


@_stand_in(
    "with_gradient(Tensor[] ys, Tensor[] cotangents, Tensor[] xs, Tensor[] shares) -> Tensor[]"
)
def _with_gradient(ys: Any, *_: Any) -> Any:
    return [*map(torch.empty_like, ys)]


@_stand_in("hooked(Tensor x, Tensor cotangent, Tensor share) -> Tensor")
def _hooked(x: Any, *_: Any) -> Any:
    return torch.empty_like(x)


@_stand_in(
    "recurrence(str kind, Tensor x, Tensor[] states, Tensor[] weights, bool biased, int layers, "
    "float dropout, bool both_ways, bool batch_first) -> Tensor[]"
)
def _recurrence(kind: str, x: Any, states: Any, weights: Any, *options: Any) -> Any:
    y = x.new_empty(*x.shape[:2], states[0].shape[-1] * (1 + options[-2]))
    return [y, *(state.new_empty(state.shape) for state in states)]


@_stand_in(
    "max_pool1d(Tensor x, int[1] size, int[1] stride, int[1] padding, int[1] dilation, "
    "bool ceil_mode) -> Tensor"
)
def _max_pool(x: Any, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    window = (1, *size), (1, *stride), (0, *padding), (1, *dilation), ceil_mode
    return x.new_empty(*x.shape[:-1], torch.max_pool2d(x.unsqueeze(-2), *window).shape[-1])


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


class _Context(torch.autograd.function.FunctionCtx):  # type: ignore[misc]
    to_save: Sequence[Any] = ()
    non_differentiable: Sequence[Any] = ()

    def __init__(self, given: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_float, given))

    @property
    def saved_tensors(self) -> Sequence[Any]:
        return self.to_save


def _with_backward(kind: Any, given: Sequence[Any]) -> Any:
    """An `autograd.Function`. Its backward pass is traced at once, on stand-in cotangents."""
    context, before = _Context(given), [x.clone() if _is_float(x) else x for x in given]
    if kind.setup_context is torch.autograd.Function.setup_context:
        returned = kind.forward(context, *given)
    else:
        kind.setup_context(context, given, returned := kind.forward(*given))
    ys = list(returned) if isinstance(returned, tuple) else [returned]
    fixed = {*map(id, context.non_differentiable)}
    moving = [n for n, y in enumerate(ys) if _is_float(y) and id(y) not in fixed]
    if moving and torch.is_grad_enabled() and any(context.needs_input_grad):
        cotangents: list[Any] = [
            torch.zeros_like(y) if isinstance(y, torch.Tensor) else None for y in ys
        ]
        for n in moving:
            cotangents[n] = _cotangent(ys[n])
        try:
            shares = kind.backward(context, *(x.clone() if _is_float(x) else x for x in cotangents))
        except NotImplementedError:  # It is for inference alone.
            shares = ()
        pairs = zip(before, shares if isinstance(shares, tuple) else [shares], strict=False)
        kept = [(x, share) for x, share in pairs if _is_float(x) and share is not None]
        xs, shares = [x for x, _ in kept], [share for _, share in kept]
        joined = _with_gradient(
            [ys[n] for n in moving], [cotangents[n] for n in moving], xs, shares
        )
    else:
        moving, joined = [], []
    ys = [y.detach() if _is_float(y) else y for y in ys]
    for n, y in zip(moving, joined, strict=True):
        ys[n] = y
    return tuple(ys) if isinstance(returned, tuple) else ys[0]


def _register_hook(x: Any, hook: Callable[[Any], Any]) -> Any:
    """Each `hooked` op runs all the tensor's hooks so far, and replaces the one before."""
    x.dunnock_hooks = [*getattr(x, "dunnock_hooks", ()), hook]
    share = (cotangent := _cotangent(x)).clone()
    changes = False
    for each in x.dunnock_hooks:
        if (returned := each(share)) is not None:
            share, changes = returned, True
    if changes:
        _hooked(x, cotangent, share)
    return torch.utils.hooks.RemovableHandle(collections.OrderedDict())


def _whole_recurrence(function: Any, *given: Any) -> Any:
    """A recurrent layer as one op. PyTorch's own is unrolled, which fixes its length."""
    if not isinstance(given[3], bool):  # The overload for a packed sequence.
        return function(*given)
    x, state, weights, biased, layers, dropout, training, both_ways, batch_first = given
    states = list(state) if isinstance(state, tuple | list) else [state]
    options = biased, layers, dropout * training, both_ways, batch_first
    return tuple(_recurrence(function.__name__, x, states, list(weights), *options))


def _max_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    return _max_pool(input, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)


def _stft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    **_: Any,
) -> Any:
    """As frames and an FFT, since PyTorch's own op fixes the batch size and the length."""
    if center:
        input = functional.pad(input.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).squeeze(-2)
    window = input.new_ones(win_length or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    taper = functional.pad(window, [spare // 2, spare - spare // 2])
    frames = input.unfold(-1, n_fft, hop_length or n_fft // 4) * taper
    transform = torch.fft.fft if onesided is False else torch.fft.rfft
    spectrum = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return spectrum if return_complex else torch.view_as_real(spectrum)


_REWRITES: dict[Any, Callable[..., Any]] = {
    **{
        function: functools.partial(_whole_recurrence, function)
        for function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    },
    functional.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    torch.stft: _stft,
    torch.Tensor.data.__get__: lambda x: x.detach(),
    torch.Tensor.data.__set__: lambda x, new: x.detach().copy_(new.detach()),
    torch.Tensor.register_hook: _register_hook,
    torch.Tensor.stft: _stft,
}
_SIZE_QUERIES = {
    torch.numel,
    torch.Tensor.__len__,
    torch.Tensor.numel,
    torch.Tensor.shape.__get__,
    torch.Tensor.size,
}


class _Rewrites(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SIZE_QUERIES:
            note_size_read(args[0])
        return _REWRITES.get(function, function)(*args, **(kwargs or {}))
