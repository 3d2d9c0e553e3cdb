"""Forward mode (JVP) and reverse mode (VJP).

Two ops hold a graph, and have their rules here: `Scan`, the recurrence along ragged sequences, and
`Iterate`, the loop that all rows take together.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Container, Sequence

from dunnock.autodiff.accumulation import Accumulator
from dunnock.autodiff.batching import replace_idle
from dunnock.graph.node import Graph, Node, between, made_for, recording
from dunnock.graph.rewrite import inline
from dunnock.ops import leaves, reductions
from dunnock.ops.arithmetic import stop_gradient, where
from dunnock.ops.custom_gradient import CustomGradient
from dunnock.ops.elementwise import mark
from dunnock.ops.loop import Iterate, excused, hoisted, iterate
from dunnock.ops.primitive import Derivative, Primitive, or_zeros, total
from dunnock.ops.scan import Result, Scan, close_loop, final_state, results_of
from dunnock.ops.shapes import Slice
from dunnock.ops.tensor import Tensor


def independent(x: Tensor) -> Tensor:
    """`x` as a node of its own, so that a derivative follows only the uses made of it from now."""
    return mark(x)


def forward(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], tangents: Sequence[Derivative]
) -> list[Derivative]:
    """How `outputs` move as `inputs` move along `tangents`."""
    known = {x.node: t for x, t in zip(inputs, tangents, strict=True) if t is not None}
    of_results: dict[Node, list[Derivative]] = {}  # For each scan and loop.
    for node in between(known, (output.node for output in outputs)):
        given = [known.get(operand) for operand in node.inputs]
        tangent = None
        with made_for(_derived(node, "tangent")):
            if isinstance(node.op, Result):
                tangent = of_results[node.inputs[0]][node.op.index]
            elif isinstance(node.op, Scan):
                of_results[node] = _scan_tangents(node, node.op, given)
            elif isinstance(node.op, Iterate):
                of_results[node] = _loop_tangents(node, node.op, given)
            elif isinstance(node.op, CustomGradient):
                tangent = _custom_tangent(node, node.op, given)
            elif Tensor(node).is_float and any(each is not None for each in given):
                assert isinstance(node.op, Primitive)
                tangent = node.op.tangent(Tensor(node), _operands(node), given)
        if tangent is not None:
            known[node] = tangent
    return [known.get(output.node) for output in outputs]


def reverse(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Derivative]
) -> list[Derivative]:
    """The gradient of `sum(cotangent * output)` over all outputs, with respect to `inputs`."""
    sources = [x.node for x in inputs if x.is_float]
    path = between(sources, (output.node for output in outputs))
    active = {*sources, *(node for node in path if node.type.parts or Tensor(node).is_float)}
    # A node with several results has a cotangent for each; any other has one, at index 0.
    known: dict[tuple[Node, int], Accumulator] = defaultdict(Accumulator)

    def send(node: Node, cotangent: Derivative, index: int = 0) -> None:
        known[node, index].add(cotangent)

    for output, cotangent in zip(outputs, cotangents, strict=True):
        send(output.node, cotangent)
    for node in reversed(path):
        with made_for(_derived(node, "gradient")):
            received = [known[node, index].total() for index in range(len(node.type.parts) or 1)]
            if all(each is None for each in received):
                continue
            if isinstance(node.op, Result):
                send(node.inputs[0], received[0], node.op.index)
            elif isinstance(op := node.op, Scan | Iterate):
                if isinstance(op, Scan):
                    shares = _scan_cotangents(node, op, received)
                elif op.stops:
                    shares = _while_cotangents(node, op, received, active)
                else:
                    shares = _loop_cotangents(op, node.inputs, op.history(node), received, active)
                for operand, share in zip(node.inputs, shares, strict=True):
                    if operand in active:
                        send(operand, share)
            elif isinstance(node.op, Slice):
                [whole], [cotangent] = node.inputs, received
                assert cotangent is not None
                known[whole, 0].add_slice(node.op, whole.shape[node.op.axis], cotangent)
            else:
                assert isinstance(node.op, Primitive) and received[0] is not None
                wanted = [n for n, operand in enumerate(node.inputs) if operand in active]
                shares = node.op.cotangents(Tensor(node), _operands(node), received[0], wanted)
                for position, share in zip(wanted, shares, strict=True):
                    send(node.inputs[position], share)
    return [known[x.node, 0].total() if x.is_float else None for x in inputs]


def gradients(objective: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of a scalar with respect to each input."""
    found = reverse([objective], inputs, [leaves.ones_like(objective)])
    return list(map(or_zeros, found, inputs))


def _derived(node: Node, derivative: str) -> str:
    return node.origin and f"{node.origin}, {derivative}"


def _operands(node: Node) -> list[Tensor]:
    return [Tensor(operand) for operand in node.inputs]


def _inlined(
    body: Graph, given: Sequence[Tensor], origin: str = ""
) -> tuple[list[Tensor], list[Tensor]]:
    """A body applied to `given`: inputs to differentiate by, and its outputs."""
    inputs = [*map(independent, given)]
    with made_for(origin):
        return inputs, [*map(Tensor, inline(body, [x.node for x in inputs]))]


def _replay(node: Node, scan: Scan) -> tuple[list[Tensor], list[Tensor]]:
    """The body's inputs and outputs at every step at once, computed from the scan's history.

    This is where a derivative gets the values inside the step. The compiler sees that the loop
    has already computed them, and keeps them instead.
    """
    history = map(Tensor, results_of(node)[: scan.carries])
    return _inlined(scan.body, [*history, *_operands(node)[scan.carries :]], node.origin)


def _float_carries(inputs: Sequence[Tensor], scan: Scan) -> dict[int, Tensor]:
    """A placeholder for the derivative of each state that has one, by position."""
    states = enumerate(inputs[: scan.carries])
    return {index: leaves.placeholder(state.type) for index, state in states if state.is_float}


def _scan_tangents(node: Node, scan: Scan, given: Sequence[Derivative]) -> list[Derivative]:
    """A second scan in the same direction carries the states' tangents."""
    inputs, outputs = _replay(node, scan)
    carried = _float_carries(inputs, scan)
    if not carried:
        return [None] * len(node.type.parts)
    before = [carried.get(index) for index in range(scan.carries)]
    moved = forward(outputs, inputs, [*before, *given[scan.carries :]])
    states = list(carried.values())
    nexts = [or_zeros(moved[index], outputs[index]) for index in carried]
    initials = [or_zeros(given[index], Tensor(node.inputs[index])) for index in carried]
    results = close_loop(states, initials, nexts, states + nexts, reverse=scan.reverse)
    positions = [*carried, *(scan.carries + index for index in carried)]
    found = dict(zip(positions, results, strict=True))
    return [found.get(position) for position in range(len(node.type.parts))]


def _scan_cotangents(node: Node, scan: Scan, received: Sequence[Derivative]) -> list[Derivative]:
    """A scan in the other direction carries the cotangent that later steps give each state.

    The captured operands' cotangents don't feed back, so they stay outside that loop: a weight's
    gradient is one large product over all the steps.
    """
    inputs, outputs = _replay(node, scan)
    carried = _float_carries(inputs, scan)
    after = [total([carried.get(i), received[scan.carries + i]]) for i in range(scan.carries)]
    pulled = reverse(outputs, inputs, after)
    nexts = [or_zeros(total([pulled[index], received[index]]), inputs[index]) for index in carried]
    zeros = [leaves.zeros_like(Tensor(node.inputs[index])) for index in carried]
    captured = {i: x for i, x in enumerate(pulled) if i >= scan.carries and x is not None}
    results = close_loop(
        list(carried.values()), zeros, nexts, [*nexts, *captured.values()], reverse=not scan.reverse
    )
    found = dict(zip([*carried, *captured], results, strict=True))
    for index, zero in zip(carried, zeros, strict=True):
        found[index] = final_state(found[index], zero, reverse=not scan.reverse)
    return [found.get(position) for position in range(len(node.inputs))]


def _custom_tangent(node: Node, op: CustomGradient, given: Sequence[Derivative]) -> Derivative:
    """The hand-written gradient is linear in the cotangent, so its transpose is the tangent.

    Operand 0 is the plain result. It moves only with values that the function captured.
    """
    cotangent = independent(leaves.zeros_like(Tensor(node)))
    pulled = op.pulled_back(_operands(node), cotangent)
    return total([given[0], *reverse(pulled, [cotangent], given[1 : 1 + len(pulled)])])


def _loop_tangents(node: Node, loop: Iterate, given: Sequence[Derivative]) -> list[Derivative]:
    """The same loop again, with a tangent beside each float."""
    carries, xs, captured = loop.split(_operands(node))
    of_carries, of_xs, of_captured = loop.split(given)
    carried = [n for n, x in enumerate(carries) if x.is_float]
    scanned = [n for n, tangent in enumerate(of_xs) if tangent is not None]
    stacked = [
        n for n, y in enumerate(loop.body.outputs) if n >= loop.carries and Tensor(y).is_float
    ]

    def step(before: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        values = [*before[: len(carries)], *slices[: len(xs)], *captured]
        inputs, outputs = _inlined(loop.body, values)
        moving = dict(zip(carried, before[len(carries) :], strict=True))
        moving |= {len(carries) + n: x for n, x in zip(scanned, slices[len(xs) :], strict=True)}
        tangents = [*map(moving.get, range(len(carries) + len(xs))), *of_captured]
        moved = [*map(or_zeros, forward(outputs, inputs, tangents), outputs)]
        return outputs[: len(carries)] + [moved[n] for n in carried], [moved[n] for n in stacked]

    initial = [or_zeros(of_carries[n], carries[n]) for n in carried]
    final, ys = iterate(step, carries + initial, xs + [of_xs[n] for n in scanned], loop)
    found = dict(zip(carried + stacked, final[len(carries) :] + ys, strict=True))
    return [found.get(position) for position in range(len(node.type.parts))]


def _while_cotangents(
    node: Node, loop: Iterate, received: Sequence[Derivative], active: Container[Node]
) -> list[Derivative]:
    """The work that is the same in every pass is pulled back once, after the loop.

    If no member starts, all this runs on values that the body may not be defined for. So its checks
    are excused, and a `where` keeps NaN from every derivative of the captured values.
    """
    carries, xs, captured = loop.split(node.inputs)
    flags, variables = Tensor(carries[0]), [independent(Tensor(x)) for x in captured]
    started, count = reductions.any(flags), len(carries) + len(xs)
    wanted = {n: x for n, x in enumerate(variables, count) if node.inputs[n] in active}
    with recording() as made:
        given = [where(started, x, stop_gradient(x)) if x.is_float else x for x in variables]
        # Rows may be members. `vmap` has dealt with members on a fixed axis.
        given = [replace_idle(flags, x) if x.rows else x for x in given]
        rest, operands = hoisted(loop, [*carries, *xs, *(x.node for x in given)])
        reached = between((x.node for x in wanted.values()), operands[count:])
        moving = {x for x in reached if Tensor(x).is_float} | {x for x in xs if x in active}
        shares = _loop_cotangents(rest, operands, loop.history(node), received, moving)
        pulled = reverse([*map(Tensor, operands[count:])], [*wanted.values()], shares[count:])
    pairs = [*enumerate(shares[:count]), *zip(wanted, pulled, strict=True)]
    found = {n: x for n, x in pairs if x is not None}
    found = dict(zip(found, excused([*found.values()], made, lambda _: ~started), strict=True))
    return [found.get(position) for position in range(len(node.inputs))]


def _loop_cotangents(
    loop: Iterate,
    nodes: Sequence[Node],
    history: Sequence[Tensor],
    received: Sequence[Derivative],
    active: Container[Node],
) -> list[Derivative]:
    """A loop in the other direction recomputes each pass from its stored carries.

    It carries their cotangents, and the sums of those of the captured values.
    """
    operands = [*map(Tensor, nodes)]
    carries, xs, captured = loop.split(operands)
    carried, scanned, summed = loop.split(range(len(operands)))
    carried = [n for n in carried if operands[n].is_float]
    scanned, summed = ([n for n in each if nodes[n] in active] for each in (scanned, summed))
    stacked = {n: x for n, x in enumerate(received) if n >= loop.carries and x is not None}
    stored = [*history, *xs]

    def step(before: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        states = slices[: len(stored)]
        if loop.stops:
            states[1:] = (replace_idle(carries[0], x) for x in states[1:])
        inputs, outputs = _inlined(loop.body, [*states, *captured])
        cotangents = before[: len(carried)] + slices[len(stored) :]
        known = dict(zip([*carried, *stacked], cotangents, strict=True))
        wanted = [inputs[n] for n in carried + summed + scanned]
        found = reverse(outputs, wanted, [*map(known.get, range(len(outputs)))])
        pulled = [*map(or_zeros, found, wanted)]
        sums = map(operator.add, before[len(carried) :], pulled[len(carried) :])
        return [*pulled[: len(carried)], *sums], pulled[len(before) :]

    initial = [or_zeros(received[n], carries[n]) for n in carried]
    initial += [leaves.zeros_like(operands[n]) for n in summed]
    final, ys = iterate(
        step, initial, [*stored, *stacked.values()], length=loop.length, reverse=not loop.reverse
    )
    found = dict(zip(carried + summed + scanned, final + ys, strict=True))
    return [found.get(position) for position in range(len(operands))]
