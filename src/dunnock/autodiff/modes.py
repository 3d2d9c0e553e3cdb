"""Forward mode (JVP) and reverse mode (VJP), with each one's rule for a scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from dunnock.autodiff.accumulation import Accumulator
from dunnock.graph.node import Node, between, made_for
from dunnock.graph.rewrite import inline
from dunnock.ops import leaves
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.primitive import Derivative, Primitive, or_zeros, total
from dunnock.ops.scan import Result, Scan, close_loop, final_state
from dunnock.ops.shapes import Slice
from dunnock.ops.tensor import Tensor


def independent(x: Tensor) -> Tensor:
    """`x` as a node of its own, so that a derivative follows only the uses made of it from now."""
    return Elementwise("copy")(x)


def forward(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], tangents: Sequence[Derivative]
) -> list[Derivative]:
    """How `outputs` move as `inputs` move along `tangents`."""
    known = {x.node: t for x, t in zip(inputs, tangents, strict=True) if t is not None}
    scans: dict[Node, list[Derivative]] = {}
    for node in between(known, (output.node for output in outputs)):
        given = [known.get(operand) for operand in node.inputs]
        tangent = None
        with made_for(_derived(node, "tangent")):
            if isinstance(node.op, Result):
                tangent = scans[node.inputs[0]][node.op.index]
            elif isinstance(node.op, Scan):
                scans[node] = _scan_tangents(node, node.op, given)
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
            elif isinstance(node.op, Scan):
                shares = _scan_cotangents(node, node.op, received)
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


def _replay(node: Node, scan: Scan) -> tuple[list[Tensor], list[Tensor]]:
    """The body's inputs and outputs at every step at once, computed from the scan's history.

    This is where a derivative gets the values inside the step. The compiler sees that the loop
    has already computed them, and keeps them instead.
    """
    history = [Tensor(Node(Result(index), node)) for index in range(scan.carries)]
    inputs = [independent(x) for x in history + _operands(node)[scan.carries :]]
    with made_for(node.origin):
        return inputs, list(map(Tensor, inline(scan.body, [x.node for x in inputs])))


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
