"""Run-time checks, and the two things that a caller binds: the mode and the random key."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import Array, Rows, Steps, Type, require
from dunnock.ops import arithmetic, leaves, scope, shapes
from dunnock.ops.primitive import Derivative, JointlyLinear, Primitive
from dunnock.ops.tensor import Operand, Tensor


class LocatedError(Exception):
    """A cause, and the sample and step at which it was found."""

    def __init__(self, cause: str, sample: int | None = None, step: int | None = None) -> None:
        super().__init__(cause, sample, step)
        self.cause, self.sample, self.step = cause, sample, step

    def __str__(self) -> str:
        sample = "" if self.sample is None else f", in sample {self.sample}"
        return self.cause + sample + ("." if self.step is None else f" at step {self.step}.")


class SampleError(LocatedError, ValueError):
    """A value that can't be used, and the sample that holds it."""


@dataclass(frozen=True)
class Check(Primitive):
    """Passes its value on if `valid` holds everywhere, and otherwise fails the whole call.

    The first bad value takes the place of `{}` in the message. A `numeric` check is one for
    overflow or NaN, which raises `FloatingPointError`.
    """

    name = "check"
    raises: ClassVar[type[SampleError]] = SampleError
    message: str
    rows: Rows | int | None
    numeric: bool = False

    def infer(self, value: Type, valid: Type) -> Type:
        require(valid == Type("bool", value.shape), "A check needs a boolean for each element.")
        require(self.rows is None or value.shape[:1] == (self.rows,), "A check has the wrong rows.")
        return value

    def evaluate(self, batch: Batch, value: Array, valid: Array) -> Array:
        if valid.all():
            return value
        if self.numeric:
            raise FloatingPointError(self.message)
        place = tuple(np.argwhere(~valid)[0])
        cause = self.message.replace("{}", str(value[place]))
        if not isinstance(self.rows, Rows):
            raise self.raises(cause)
        step = int(batch.times(self.rows)[place[0]]) if isinstance(self.rows, Steps) else None
        raise self.raises(cause, batch.first + int(batch.owners(self.rows)[place[0]]), step)

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        return tangents[0]

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        return cotangent


def check(value: Tensor, valid: Tensor, message: str, *, numeric: bool = False) -> Tensor:
    return Check(message, value.rows, numeric)(value, shapes.broadcast_to(valid, value.shape))


@dataclass(frozen=True)
class ByMode(JointlyLinear):
    name = "by_mode"

    def infer(self, training: Type, evaluation: Type) -> Type:
        require(training == evaluation, f"The modes give a {training} and a {evaluation}.")
        return training

    def transpose(self, cotangent: Tensor, position: int, *branches: Tensor) -> Tensor:
        zeros = leaves.zeros_like(cotangent)
        return self(zeros, cotangent) if position else self(cotangent, zeros)


def by_mode(training: Operand, evaluation: Operand) -> Any:
    """`training` in a training step, and `evaluation` everywhere else. Only one is computed."""

    def choose(*branches: Operand) -> Tensor:
        both = shapes.broadcast_arrays(*arithmetic.promote(*branches))
        return both[1] if scope.current().frozen else ByMode()(*both)

    return tree.map(choose, training, evaluation)


@dataclass(frozen=True)
class Key(Primitive):
    """The number from which every random draw of one call is derived."""

    name = "key"

    def infer(self) -> Type:
        return Type("int32", ())


def has_draws(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node.op, Key) for node in nodes)


def bind(graph: Graph, *, training: bool | None, key: Tensor) -> Graph:
    """Supply the random key and, unless `training` is `None`, choose the mode."""

    def choose(node: Node) -> Node | None:
        if isinstance(node.op, ByMode) and training is not None:
            return node.inputs[0 if training else 1]
        return key.node if isinstance(node.op, Key) else None

    return rewrite(graph, choose)
