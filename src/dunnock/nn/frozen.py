"""A layer that training leaves exactly as it is."""

from __future__ import annotations

from typing import Any

from dunnock.nn.layer import Wrapper
from dunnock.ops import scope


class Frozen(Wrapper):
    """The layer in evaluation mode, with no weight or running statistic trained.

    Its weights and layers keep their names. Gradients pass through it to the layers before.
    """

    def forward(self, *inputs: Any, **options: Any) -> Any:
        with scope.current().freezing():
            return self.layer(*inputs, **options)
