"""Every operator's converter, by name."""

from __future__ import annotations

from dunnock.formats.importing.calls import Converter
from dunnock.formats.operators import (
    arithmetic,
    convolution,
    indexing,
    normalization,
    products,
    recurrent,
    reductions,
    shapes,
)

CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **convolution.CONVERTERS,
    **indexing.CONVERTERS,
    **normalization.CONVERTERS,
    **products.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **shapes.CONVERTERS,
}
