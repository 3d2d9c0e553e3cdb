"""Penalties on the weights, which are added to the mean loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dunnock.network.names import matching
from dunnock.ops.tensor import Operand, Tensor

Penalty = Callable[[Mapping[str, Tensor]], Operand]


@dataclass(frozen=True)
class _Norm:
    power: int
    strength: float
    pattern: str

    def __repr__(self) -> str:
        return f"l{self.power}({self.strength}, {self.pattern!r})"

    def __call__(self, weights: Mapping[str, Tensor]) -> Operand:
        chosen = (weights[name] for name in matching(self.pattern, list(weights)))
        return self.strength * sum((abs(w) if self.power == 1 else w * w).sum() for w in chosen)


def l1(strength: float, pattern: str = "*weight") -> Penalty:
    """A penalty of `strength * sum(abs(w))`, over the weights whose names match the glob."""
    return _Norm(1, strength, pattern)


def l2(strength: float, pattern: str = "*weight") -> Penalty:
    """A penalty of `strength * sum(w ** 2)`, over the weights whose names match the glob."""
    return _Norm(2, strength, pattern)
