"""Every operator's converter, by name."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.importing.calls import Converter, Entry, OpCall
from dunnock.formats.operators import (
    arithmetic,
    attention,
    classical,
    control,
    convolution,
    draws,
    fused,
    indexing,
    lists,
    normalization,
    ordering,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    scatter,
    shapes,
    signals,
)

CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **classical.CONVERTERS,
    **control.CONVERTERS,
    **convolution.CONVERTERS,
    **draws.CONVERTERS,
    **fused.CONVERTERS,
    **indexing.CONVERTERS,
    **lists.CONVERTERS,
    **normalization.CONVERTERS,
    **ordering.CONVERTERS,
    **products.CONVERTERS,
    **quantization.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **resize.CONVERTERS,
    **sampling.CONVERTERS,
    **scatter.CONVERTERS,
    **shapes.CONVERTERS,
    **signals.CONVERTERS,
}


def convert(call: OpCall) -> Entry | Sequence[Entry]:
    return attention.convert_pairwise(call) or CONVERTERS[call.node.op_type](call)
