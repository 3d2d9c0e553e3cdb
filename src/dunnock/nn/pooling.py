"""Max and average pooling, over windows or over everything."""

from __future__ import annotations

import math
from typing import Any

from dunnock.nn.spatial import Spatial, _Window, along_time, each_axis
from dunnock.ops import leaves, sequences
from dunnock.ops.arithmetic import maximum, where
from dunnock.ops.convolution import first_max, max_pool, sum_pool
from dunnock.ops.images import adaptive_mean, in_range
from dunnock.ops.tensor import Tensor


class _Pool(Spatial):
    def __init__(
        self, size: Any, *, stride: Any = None, padding: Any = "valid", name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._window = _Window.of(self._axes, size, size if stride is None else stride, 1, padding)
        if any(
            max(pair) >= n for pair, n in zip(self._window.margins, self._window.sizes, strict=True)
        ):
            raise ValueError(f"Padding of {padding} would fill whole windows of size {size}.")


class _MaxPool(_Pool):
    def forward(self, x: Tensor) -> Tensor:
        return max_pool(self._checked(x), self._window.on(x))


class _AveragePool(_Pool):
    def forward(self, x: Tensor) -> Tensor:
        return sum_pool(self._checked(x), self._window.on(x)) / math.prod(self._window.sizes)


class MaxPool1d(_MaxPool):
    """The maximum of each window. The stride is the size, unless it is given."""

    _axes = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window. Of equal maxima, the first gets the gradient, as in PyTorch."""

    _axes = 2


class AveragePool1d(_AveragePool):
    """The mean of each window, counting any padding as zeros, as in PyTorch."""

    _axes = 1


class AveragePool2d(_AveragePool):
    """The mean of each window, counting any padding as zeros, as in PyTorch."""

    _axes = 2


class _GlobalMaxPool(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        x, axes = self._checked(x), range(1, 1 + self._axes)
        return sequences.max_steps(x) if along_time(x, self._axes) else first_max(x, axes)


class _GlobalAveragePool(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        x, axes = self._checked(x), range(1, 1 + self._axes)
        return sequences.mean_steps(x) if along_time(x, self._axes) else x.mean(axes)


class GlobalMaxPool1d(_GlobalMaxPool):
    """Each channel's maximum over the length, or over time."""

    _axes = 1


class GlobalMaxPool2d(_GlobalMaxPool):
    """Each channel's maximum over the image."""

    _axes = 2


class GlobalAveragePool1d(_GlobalAveragePool):
    """Each channel's mean over the length, or over time."""

    _axes = 1


class GlobalAveragePool2d(_GlobalAveragePool):
    """Each channel's mean over the image."""

    _axes = 2


class _AdaptiveAveragePool(Spatial):
    def __init__(self, size: Any, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.size = each_axis(size, self._axes, "The size")

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if along_time(x, self._axes):
            [size], lengths = self.size, sequences.spread(sequences.lengths(x), x)
            times, lengths = (
                each[:, None].astype("int64") for each in (sequences.times(x), lengths)
            )
            inside = in_range(times, leaves.iota(size), lengths, size)[..., None]
            counts = maximum(sequences.sum_steps(inside), 1)
            return sequences.sum_steps(where(inside, x[:, None], 0)) / counts
        for axis, size in enumerate(self.size, 1):
            x = adaptive_mean(x, axis, size)
        return x


class AdaptiveAveragePool1d(_AdaptiveAveragePool):
    """`size` means along the length, as in PyTorch. A sequence becomes (size, channels)."""

    _axes = 1


class AdaptiveAveragePool2d(_AdaptiveAveragePool):
    """An image of `size`, each of whose pixels is the mean of its part, as in PyTorch."""

    _axes = 2
