"""From an `Attend` to the plain data that describes its kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from dunnock.compiler.attention.attend import TABLES, Attend
from dunnock.compiler.buffers import StridedView
from dunnock.compiler.costs import function_name
from dunnock.compiler.kernels import Access, Attention, Axis, Dots, History, Store, Sums, Term
from dunnock.compiler.plan import Call
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node, Op
from dunnock.graph.types import Rows
from dunnock.ops import attention
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.scan import Result


def attention_call(
    node: Node, results: Mapping[Op, Node], locate: Callable[[Node], StridedView], policy: Policy
) -> Call:
    """`results` has the `Result` nodes that the graph uses, by their op."""
    op, segments = node.op, node.inputs[0].shape[0]
    assert isinstance(op, Attend)
    views = [*map(locate, node.inputs)]
    for index, type_ in enumerate(op.results):
        result = results.get(Result(index))
        views.append(locate(result) if result else StridedView.whole(policy.scratch(type_)))

    def most(slot: int) -> int | None:
        extent = node.inputs[slot].shape[-3]
        return None if isinstance(extent, Rows) else extent

    terms, stores, dots, sums = _arithmetic(op.body, len(node.inputs))
    histories = tuple(
        History(new, old, most(old)) for new, old in op.histories(node.inputs).items()
    )
    queries, keys = (most(dots[0].queries), most(dots[0].keys)) if dots else (None, None)
    if histories:
        keys = keys and histories[0].ring and keys + histories[0].ring

    vectors = {each.past for each in histories}
    vectors |= {slot for each in dots for slot in (each.queries, each.keys)}
    vectors |= {slot for each in sums for slot in (each.vectors, each.store.access)}
    sizes = [each.shape[-1:] for each in (*(x.type for x in node.inputs), *op.results)]
    assert all(views[slot].strides[-1] == 1 or sizes[slot] == (1,) for slot in vectors)
    strides = [_strides(view, slot, slot in vectors) for slot, view in enumerate(views)]
    count, heads = segments, op.body.outputs[0].inputs[0].shape[1]
    if segments == 1:  # Threads share out the first axis, so each head counts as a segment.
        count, heads, strides = heads, 1, [each[::-1] for each in strides]
    rows = segments if isinstance(segments, Rows) else None
    first = Axis(1, scaled=True) if rows else Axis(count)
    accesses = tuple(map(Access, (view.buffer.type.dtype for view in views), strides))
    kernel = Attention(
        first, heads, accesses, terms, stores, op.pairs, queries, keys, dots, sums, histories
    )
    return Call(kernel, tuple(views), rows, node.origin)


def _strides(view: StridedView, slot: int, of_vectors: bool) -> tuple[int, ...]:
    """Rows that lie end to end have no axis of segments, and a scalar has no axis at all."""
    strides = view.strides[:-1] if of_vectors else view.strides
    return (*strides, 0, 0) if slot < TABLES else (0, 0, 0, *strides)[-3:]


def _arithmetic(
    body: Graph, first_result: int
) -> tuple[tuple[Term, ...], tuple[Store, ...], tuple[Dots, ...], tuple[Sums, ...]]:
    slots = {node: slot for slot, node in enumerate(body.inputs, TABLES)}
    slots |= {node: slot for slot, node in enumerate(body.outputs, first_result)}
    numbers: dict[Node, int] = {}
    terms: list[Term] = []
    stores: list[Store] = []
    dots: list[Dots] = []
    sums: list[Sums] = []
    for node in body.nodes[len(body.inputs) :]:
        x, numbers[node] = node.inputs, len(terms)
        match node.op:
            case attention.PairDots():
                terms.append(Term("dots", node.dtype, source=len(dots)))
                dots.append(Dots(slots[x[0]], slots[x[1]], x[0].shape[-1]))
            case attention.WeightedSums(for_keys=for_keys):
                stores.append(Store(numbers[x[0]], slots[node], "add"))
                sums.append(Sums(stores[-1], slots[x[1]], node.shape[-1], for_keys))
            case attention.ReducePairs(combine=combine):
                stores.append(Store(numbers[x[0]], slots[node], combine))
            case attention.KeyTimes():
                terms.append(Term("key_times", node.dtype))
            case Pointwise():
                terms.append(Term(function_name(node), node.dtype, tuple(numbers[y] for y in x)))
            case _:
                terms.append(Term("load", node.dtype, source=slots[x[0]]))
    return tuple(terms), tuple(stores), tuple(dots), tuple(sums)
