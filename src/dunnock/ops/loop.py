"""Loops with a fixed count of passes, and loops that stop on a condition.

Unlike a scan's, the body is any graph: it may mix rows, and hold other loops.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, ancestors, between, made_for, recording
from dunnock.graph.rewrite import inline
from dunnock.graph.types import Array, ShapeError, Type, positive, require
from dunnock.graph.verify import fixed_samples
from dunnock.ops import arithmetic, control, leaves, random, shapes, widening
from dunnock.ops.primitive import Primitive
from dunnock.ops.scan import Result, Scan, body_of, results_of
from dunnock.ops.tensor import Tensor

Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def pass_axis(x: Type | Node | Tensor) -> int:
    """Where a loop stacks its passes, and `vmap` its members: first, or next to any rows."""
    return int(bool(x.rows))


def stacked_shape(x: Type | Node | Tensor, extent: Any) -> tuple[Any, ...]:
    return (*x.shape[: pass_axis(x)], extent, *x.shape[pass_axis(x) :])


@dataclass(frozen=True)
class Iterate(Primitive):
    """(*initial carries, *xs, *captured) -> (*final carries, *ys).

    The body maps (*carries, *one slice of each of the xs, *captured) to (*next carries, *slices of
    the ys). If it `stops`, its first carry says which elements are still running, and no pass
    changes the others. So the loop may end when none is, and needs no `length` unless it has ys.
    """

    name = "iterate"
    mixes_rows = runs_in_python = True
    body: Graph
    carries: int
    scanned: int
    length: int | None
    reverse: bool = False
    stops: bool = False

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The carries, the xs and the captured values."""
        end = self.carries + self.scanned
        return [*operands[: self.carries]], [*operands[self.carries : end]], [*operands[end:]]

    def infer(self, *operands: Type) -> Type:
        carries, xs, captured = self.split([node.type for node in self.body.inputs])
        results = [node.type for node in self.body.outputs]
        ys, counted = results[len(carries) :], self.length is not None and self.length > 0
        require(
            (len(carries), len(xs)) == (self.carries, self.scanned)
            and (counted or (self.length is None and self.stops and not xs and not ys))
            and (not self.stops or [x.dtype for x in carries[:1]] == ["bool"])
            and results
            and results[: len(carries)] == carries
            and not self.body.updates
            and list(operands) == [*carries, *map(self._stacked, xs), *captured],
            "A loop's operands don't match its body.",
        )
        return Type.tuple_of((*carries, *map(self._stacked, ys)))

    def _stacked(self, x: Type) -> Type:
        return x.with_shape(stacked_shape(x, self.length))

    def evaluate(self, batch: Batch, *operands: Array) -> list[Array]:
        own = batch.of_size(fixed_samples(self.body))
        return self.run(lambda *given: evaluate(self.body, own, given), batch, operands)

    def run(
        self, body: Callable[..., Sequence[Array]], batch: Batch, operands: Sequence[Array]
    ) -> list[Array]:
        """The results, with `body` called on arrays for each pass."""
        carries, xs, captured = self.split(operands)
        sliced, stacked = self.split(self.body.inputs)[1], self.body.outputs[self.carries :]
        ys = [np.empty(batch.shape(stacked_shape(y, self.length)), y.dtype) for y in stacked]
        numbers = range(self.length or 0)[:: -1 if self.reverse else 1]
        for number in numbers or itertools.count():
            if self.stops and not ys and not _any_running(carries[0], batch):
                break
            slices = (x.take(number, pass_axis(n)) for x, n in zip(xs, sliced, strict=True))
            results = body(*carries, *map(np.asarray, slices), *captured)
            carries = [*results[: self.carries]]
            for y, node, value in zip(ys, stacked, results[self.carries :], strict=True):
                y[(slice(None),) * pass_axis(node) + (number,)] = value
        return carries + ys

    def history(self, node: Node) -> list[Tensor]:
        """Each carry as it was before each pass, which the gradient needs."""
        if self.length is None:
            raise ValueError("The reverse derivative of a while_loop needs max_steps=.")
        ys, carries = self.body.outputs[self.carries :], self.body.inputs[: self.carries]
        return [Tensor(Node(Result(self.carries + ys.index(x)), node)) for x in carries]


def _any_running(flags: Array, batch: Batch) -> bool:
    """MPI ranks make the same number of passes, since the body may sum over all their rows."""
    return bool(batch.all_reduced(np.asarray(flags.any(), "int32"), "maximum"))


def iterate(
    step: Step,
    carries: Sequence[Tensor],
    xs: Sequence[Tensor],
    like: Iterate | None = None,
    **options: Any,
) -> tuple[list[Tensor], list[Tensor]]:
    """Trace `step(carries, slices) -> (next carries, slices of ys)` as a loop.

    Its length, direction and stopping are the `options`, or else those of the loop `like`.

    Work that reads no carry or slice is done once, before the loop. But a loop that stops may make
    no pass, and then that work must add nothing to a gradient. So it stays in the body until the
    derivatives have been taken.
    """
    if like:
        options = {"length": like.length, "reverse": like.reverse, "stops": like.stops} | options
    before = [leaves.placeholder(x.type) for x in carries]
    slices = [
        leaves.placeholder(x.type.with_shape(shapes.replaced(x.shape, pass_axis(x)))) for x in xs
    ]
    with recording() as made:
        after, ys = step(before, slices)
    # The reverse derivative reads the carries of every pass. Lowering drops them if nothing does.
    history = [] if options["length"] is None else before
    given = [x.node for x in (*before, *slices)]
    results = [y.node for y in (*after, *ys, *history)]
    body, captured = _body_of(given, results, kept=made if options.get("stops") else ())
    op = Iterate(body, len(carries), len(xs), **options)
    node = Node(op, *(x.node for x in [*carries, *xs]), *captured)
    found = [*map(Tensor, results_of(node)[: len(carries) + len(ys)])]
    return found[: len(carries)], found[len(carries) :]


def hoisted(op: Iterate, operands: Sequence[Node]) -> tuple[Iterate, list[Node]]:
    """The same loop and its operands, with the work that reads no carry or slice done before it."""
    carries, xs, captured = op.split(operands)
    given = op.body.inputs[: op.carries + op.scanned]
    body, captured = _body_of(given, inline(op.body, [*given, *captured]))
    return replace(op, body=body), [*carries, *xs, *captured]


def _body_of(
    given: Sequence[Node], results: Sequence[Node], kept: Container[Node] = ()
) -> tuple[Graph, list[Node]]:
    """A body of the nodes that depend on `given` or are `kept`, and the nodes that it captures."""
    inside = dict.fromkeys(given)
    for node in ancestors(results):
        # A leaf, such as a weight, belongs to the whole graph, and a result stays with its op.
        stays = node in kept and node.inputs and not isinstance(node.op, Result)
        if stays or any(x in inside for x in node.inputs):
            inside[node] = None
    # A broadcast is cheaper to repeat inside than to store outside, and a scalar can be folded.
    for kind in (shapes.Broadcast, leaves.Constant):
        operands = (x for node in inside for x in node.inputs if isinstance(x.op, kind))
        inside |= {x: None for x in [*operands] if x.inputs or x.type.row_size == 1}
    return body_of(given, inside, results)


def loop(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    carry = tree.map(leaves.asarray, carry)
    xs = tree.map(lambda x: shapes.with_fixed(leaves.as_tensor(x), 0, "be looped over"), xs)
    lengths = {len(x) for x in tree.leaves(xs)} | ({length} - {None})
    if len(lengths) != 1 or not isinstance(count := lengths.pop(), int | np.integer) or count < 0:
        shown = [x.shape for x in tree.leaves(xs)]
        raise ShapeError(
            f"loop needs one length, but got length={length} and xs of shapes {shown}."
        )
    ys_like: Any = None  # One pass's output, which shows how the ys are nested.

    def flat(carries: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal ys_like
        with random.varying_with(slices[0]):
            returned = step(tree.refill(carry, carries), tree.refill(xs, slices[1:]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ShapeError(f"loop: the step must return (next carry, output), not {returned!r}.")
        ys_like = tree.map(leaves.as_tensor, returned[1])
        before = tree.refill(carry, carries)  # Anew, since the step may have changed a dict.
        return _next_carries(before, returned[0], "loop"), tree.leaves(ys_like)

    scanned = [leaves.Iota(int(count))(), *tree.leaves(xs)]
    if not count:  # The step is traced only for the types of its outputs.
        flat(tree.leaves(carry), [leaves.zeros(x.shape[1:], x.dtype) for x in scanned])
        return carry, tree.map(lambda y: leaves.zeros((0, *y.shape), y.dtype), ys_like)
    final, ys = iterate(flat, tree.leaves(carry), scanned, length=int(count), reverse=bool(reverse))
    ys = [shapes.moveaxis(y, pass_axis(y), 0) for y in ys]
    return tree.refill(carry, final), tree.refill(ys_like, ys)


def while_loop(
    condition: Callable[[Any], Any],
    body: Callable[[Any], Any],
    carry: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    carry = tree.map(leaves.asarray, carry)
    first, count = tree.leaves(carry), len(tree.leaves(carry))
    limit = None if max_steps is None else positive(max_steps, "max_steps")

    def holds(values: Sequence[Tensor]) -> Tensor:
        found = leaves.as_tensor(condition(tree.refill(carry, values)))
        if found.type != Type("bool", ()):
            raise ShapeError(
                f"while_loop: the condition must give one boolean, not {found.type}. Use dn.any, "
                "or dn.vmap for a loop that stops for each member."
            )
        return found

    started = holds(first)

    def flat(carries: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        running, begun, *values = carries  # `begun` counts a member's real passes, with this one.
        present, previous = values[:count], values[count:]
        # A member that has stopped repeats its last real pass, with the same draws, and drops the
        # result. A pass from its final state might fail a check, or put NaN in the gradient.
        pairs = zip(present, previous, strict=True)
        source = [arithmetic.where(running, a, arithmetic.stop_gradient(b)) for a, b in pairs]
        with random.varying_with((begun - 1).astype("int32")), recording() as made:
            after, before = body(tree.refill(carry, source)), tree.refill(carry, source)
            new = _next_carries(before, after, "while_loop")
            new = [arithmetic.where(running, a, b) for a, b in zip(new, present, strict=True)]
            results = [running & holds(new), *new]
        # Both flags say that it never started. The one from outside lets work be hoisted.
        idle, idle_outside = begun == 0, ~started
        varying = set(between((x.node for x in carries), (y.node for y in results)))
        going, *new = excused(results, made, lambda x: idle if x in varying else idle_outside)
        if limit:
            message = f"The while_loop didn't end within max_steps={limit}"
            going = control.check(going, ~going | (begun < limit), message)
        return [going, begun + going.astype("int32"), *new, *source], []

    start = [started, started.astype("int32"), *first, *first]
    final, _ = iterate(flat, start, [], length=limit, stops=True)
    return tree.refill(carry, final[2 : 2 + count])


def excused(
    results: Sequence[Tensor], nodes: Container[Node], is_idle: Callable[[Node], Tensor]
) -> list[Tensor]:
    """The results, where none of the `nodes` fails a check or starts a while_loop if it `is_idle`.

    Such a loop might never end on values that it wasn't meant for.
    """
    new: dict[Node, Node] = {}
    for node in ancestors(y.node for y in results):
        if node not in nodes:
            continue
        op, operands = node.op, [new.get(x, x) for x in node.inputs]
        if isinstance(op, control.Check):
            operands[1] = (Tensor(operands[1]) | is_idle(node)).node
        if isinstance(op, Iterate) and op.stops:
            running, begun = map(Tensor, operands[:2])
            operands[0] = (running & ~is_idle(node)).node
            operands[1] = arithmetic.where(is_idle(node), 0, begun).node
        if isinstance(op, Iterate | Scan) and (body := _excused_body(op.body)):
            with made_for(node.origin):
                new[node] = Node(replace(op, body=body), *operands, is_idle(node).node)
        else:
            new[node] = node.with_inputs(operands)
    return [Tensor(new.get(y.node, y.node)) for y in results]


def _excused_body(body: Graph) -> Graph | None:
    """The body with a last input that says whether it is idle, or `None` if that has no effect."""
    idle = leaves.placeholder(Type("bool", ()))
    found = excused([*map(Tensor, body.outputs)], set(body.nodes), lambda _: idle)
    outputs = tuple(y.node for y in found)
    return None if outputs == body.outputs else Graph((*body.inputs, idle.node), outputs)


def _next_carries(before: Any, after: Any, name: str) -> list[Tensor]:
    def matched(old: Tensor, given: Any) -> Tensor:
        new = shapes.with_leading(leaves.as_tensor(given, old.dtype), old.rows)
        new = widening.narrowed(new) if old.dtype == "int32" else new
        fits = old.is_float or np.can_cast(new.dtype, old.dtype) or type(given) is int
        if new.shape != old.shape or not fits:
            raise ShapeError(
                f"{name}: a carry enters a pass as {old.type} and leaves as {new.type}. Give the "
                "initial value the shape and type that a pass returns."
            )
        return new.astype(old.dtype)

    if sorted(tree.paths(before)) != sorted(tree.paths(after)):
        raise ShapeError(f"{name}: the carry enters a pass as {before!r} and leaves as {after!r}.")
    return tree.leaves(tree.map(matched, before, after))
