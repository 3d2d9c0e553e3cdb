"""Every operator's converter, by name."""

from __future__ import annotations

from dunnock.formats.importing.calls import Converter
from dunnock.formats.operators import (
    arithmetic,
    attention,
    classical,
    control,
    convolution,
    indexing,
    lists,
    normalization,
    ordering,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    scatter,
    shapes,
    signals,
)

_PLAIN: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **classical.CONVERTERS,
    **control.CONVERTERS,
    **convolution.CONVERTERS,
    **indexing.CONVERTERS,
    **lists.CONVERTERS,
    **normalization.CONVERTERS,
    **ordering.CONVERTERS,
    **products.CONVERTERS,
    **quantization.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **resize.CONVERTERS,
    **scatter.CONVERTERS,
    **shapes.CONVERTERS,
    **signals.CONVERTERS,
}
CONVERTERS = {name: attention.around(converter) for name, converter in _PLAIN.items()}
