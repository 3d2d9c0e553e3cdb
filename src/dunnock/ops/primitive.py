"""The base of every op that can be differentiated."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from dunnock.graph.node import Node, Op
from dunnock.ops.tensor import Tensor

Derivative = Tensor | None  # `None` is a zero that is never computed.


class Primitive(Op):
    """An op and its derivative rules. The rules are tensor code, so they can be differentiated."""

    # Whether a row of the result can depend on other rows of the same type.
    mixes_rows: ClassVar[bool] = False

    def __call__(self, *operands: Tensor) -> Tensor:
        return Tensor(Node(self, *[operand.node for operand in operands]))

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        """Forward mode: how the result moves as the operands move along `tangents`."""
        return None

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        """Reverse mode: the share of the result's cotangent that goes to one operand."""
        return None

    def cotangents(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, positions: list[int]
    ) -> list[Derivative]:
        """The shares of several operands, which an op with very many can find more cheaply."""
        return [self.cotangent(result, operands, cotangent, position) for position in positions]


class Stacked(Primitive):
    """An op on each item of a stack, whose operands and result all have its leading axes."""


class Linear(Primitive):
    """An op that is linear in each float operand. Its transpose gives both modes."""

    def transpose(self, cotangent: Tensor, position: int, *operands: Any, **_: Any) -> Tensor:
        raise NotImplementedError

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        return total(
            self(*operands[:position], tangent, *operands[position + 1 :])
            for position, tangent in enumerate(tangents)
            if tangent is not None
        )

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        return self.transpose(cotangent, position, *operands)


class View(Linear):
    """An op whose result is its operand's memory, read with other strides."""


class JointlyLinear(Linear):
    """An op that is linear in all its operands at once, as concatenation is."""

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        return self(*map(or_zeros, tangents, operands))


def total(derivatives: Iterable[Derivative]) -> Derivative:
    present = [derivative for derivative in derivatives if derivative is not None]
    return functools.reduce(operator.add, present) if present else None


def or_zeros(derivative: Derivative, like: Tensor) -> Tensor:
    from dunnock.ops.leaves import zeros_like  # Leaves are primitives, so they load later.

    return zeros_like(like) if derivative is None else derivative
