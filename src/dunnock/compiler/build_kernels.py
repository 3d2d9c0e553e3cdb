"""From each group of fused nodes to the kernel calls that compute it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.costs import function_name
from dunnock.compiler.fusion import Consumer, Group, domain, left_operand
from dunnock.compiler.kernels import (
    Access,
    Attention,
    Axis,
    Dots,
    Elimination,
    History,
    Lookup,
    Map,
    Matmul,
    Role,
    Store,
    Sums,
    Term,
    Unique,
    identity,
)
from dunnock.compiler.passes.lowered import PutRows, RowAccess, TakeRows, TakeTaps, Unpacked
from dunnock.compiler.passes.simplify import column_letter
from dunnock.compiler.plan import Call
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node, Op, ancestors
from dunnock.graph.types import MAXIMUM_LENGTH, Rows, Shape, Type
from dunnock.ops import attention
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.fused_attention import TABLES, Attend
from dunnock.ops.indexing import Scatter, Take
from dunnock.ops.match import scalar_value
from dunnock.ops.products import Contract
from dunnock.ops.reductions import Reduce, Sum
from dunnock.ops.scan import Result
from dunnock.ops.shapes import replaced
from dunnock.ops.updates import SetRows
from dunnock.ops.windows import Fold, Windows

Locate = Callable[[Node], StridedView]


def calls_for(group: Group, locate: Locate) -> Iterator[Call]:
    """The group's kernel, after any that clear the memory it accumulates into."""
    builder = _CallBuilder(domain(group.stored[0]), locate)
    outside = {each for member in group.members for each in member.inputs} - group.members
    if group.matmul:
        builder.start_matmul(group.matmul, group.members)
        outside.add(group.matmul)
    for node in ancestors(group.stored, stop=outside):
        if node not in outside:
            builder.compute(node)
    for node in group.stored:
        store = builder.store(node)
        if store.accumulates and store.combine:
            yield _fill(node, identity(store.combine, node.dtype), locate)
    yield builder.call((group.matmul or group.stored[-1]).origin)


def unique_call(node: Node, locate: Locate) -> Call:
    count = node.type.row_size
    bits = count.bit_length() + 1  # The table is never half full, so a search always ends.
    table = StridedView.whole(Buffer(Type("int32", (2**bits,)), Home.SCRATCH))
    views = locate(node.inputs[0]), locate(node), table
    accesses = tuple(Access("int32", view.strides) for view in views)
    return Call(Unique(count, bits, accesses), views, None, node.origin)


def elimination_call(node: Node, method: str, locate: Locate) -> Call:
    views = (*map(locate, node.inputs), locate(node))
    *stack, size, columns = node.shape
    axes = tuple(Axis(1, scaled=True) if isinstance(n, Rows) else Axis(n) for n in stack)
    accesses = tuple(Access(node.dtype, view.strides[:-2]) for view in views)
    stores, strides = (Store(0, len(node.inputs)),), tuple(view.strides[-2:] for view in views)
    kernel = Elimination(axes, accesses, (), stores, method, size, columns, strides)
    return Call(kernel.coalesced(), views, node.rows, node.origin)


def _fill(node: Node, value: float, locate: Locate) -> Call:
    builder = _CallBuilder(node.shape, locate)
    builder.terms.append(Term("literal", node.dtype, source=value))
    builder.stores.append(Store(0, builder.access(locate(node))))
    return builder.call(node.origin)


class _CallBuilder:
    def __init__(self, shape: Shape, locate: Locate) -> None:
        self.locate = locate
        self.extents = list(shape)
        self.roles = [Role.KEPT] * len(shape)
        self.slots: dict[tuple[StridedView, Lookup | None], int] = {}
        self.accesses: list[tuple[StridedView, Lookup | None]] = []
        self.terms: list[Term] = []
        self.numbers: dict[Node, int] = {}
        self.stores: list[Store] = []
        self.multiplies, self.packed, self.narrowed_to = False, 0, ""

    def call(self, origin: str) -> Call:
        pairs = zip(self.extents, self.roles, strict=True)
        axes = [Axis(1, role, True) if isinstance(n, Rows) else Axis(n, role) for n, role in pairs]
        accesses = [
            Access(view.buffer.type.dtype, (*view.strides, *(0,) * len(axes))[: len(axes)], lookup)
            for view, lookup in self.accesses
        ]
        parts = tuple(axes), tuple(accesses), tuple(self.terms), tuple(self.stores)
        nest = Matmul(*parts, self.packed, self.narrowed_to) if self.multiplies else Map(*parts)
        rows = next((extent for extent in self.extents if isinstance(extent, Rows)), None)
        return Call(nest.coalesced(), tuple(view for view, _ in self.accesses), rows, origin)

    def access(self, view: StridedView, lookup: Lookup | None = None) -> int:
        """The slot for a view over the leading axes of the nest."""
        if (view, lookup) not in self.slots:
            self.slots[view, lookup] = len(self.accesses)
            self.accesses.append((view, lookup))
        return self.slots[view, lookup]

    def start_matmul(self, node: Node, members: set[Node]) -> None:
        contract = node.op
        assert isinstance(contract, Contract)
        sides = [(contract.left, node.inputs[0]), (contract.right, node.inputs[1])]
        if left_operand(node):
            sides.reverse()
        (left, _), (right, weights) = sides
        self.multiplies, self.narrowed_to = True, contract.narrowed_to
        if isinstance(weights.op, Unpacked):
            self.packed = weights.inputs[0].shape[-1]
        extents = contract.extents(*node.inputs)
        letters = contract.result + "".join(c for c in left if c not in contract.result)
        self.extents = [extents[c] for c in letters]
        self.roles = [_role(c in left, c in right, c in contract.result) for c in letters]
        self.roles[letters.index(str(column_letter(contract, *node.inputs)))] = Role.COLUMN

        def along_letters(view: StridedView, term: str) -> StridedView:
            strides = dict(zip(term, view.strides, strict=False))
            return _restrided(view, [strides.get(c, 0) for c in letters])

        ids = []
        for term, operand in sides:
            if operand in members:  # A gather that is fused into the matmul.
                view, stride, limit = self._table(operand, operand.inputs[0])
                ids.append((along_letters(self.locate(operand.inputs[1]), term), None))
                self.accesses.append((along_letters(view, term), Lookup(len(sides), stride, limit)))
            else:
                self.accesses.append((along_letters(self.locate(operand), term), None))
        self.accesses += ids
        self._define(node, Term("matmul", node.dtype))

    def compute(self, node: Node) -> None:
        if isinstance(node.op, Take | TakeRows):
            slot = self._indexed(node, table=node.inputs[0])
            self._define(node, Term("load", node.dtype, source=slot))
        elif isinstance(node.op, Consumer):
            self.numbers[node] = self._term(node.inputs[0])
        else:
            operands = tuple(map(self._term, node.inputs))
            self._define(node, Term(function_name(node), node.dtype, operands))

    def store(self, node: Node) -> Store:
        term, view = self.numbers[node], self.locate(node)
        match op := node.op:
            case Reduce(axes):
                for axis in () if self.multiplies else axes:  # A matmul has set its roles.
                    self.roles[axis] = Role.REDUCED
                strides = [0 if axis in axes else s for axis, s in enumerate(view.strides)]
                combine = "add" if isinstance(op, Sum) else "maximum"
                store = Store(term, self.access(_restrided(view, strides)), combine)
            case Fold():
                windows = view.viewed(
                    Windows(op.axis, op.sizes, op.strides, op.dilations), node.shape
                )
                assert windows
                tiles = op.sizes == op.strides and set(op.dilations) == {1}
                exact = tiles and node.type.row_size == node.inputs[0].type.row_size
                store = Store(term, self.access(windows), None if exact else "add", not exact)
            case Scatter():
                store = Store(term, self._indexed(node, table=node), op.merged_by, True)
            case SetRows():
                store = Store(term, self._indexed(node, table=node))
            case PutRows(combine=combine):
                store = Store(term, self._indexed(node, table=node), combine, combine is not None)
            case _:
                store = Store(term, self.access(view))
        self.stores.append(store)
        return store

    def _indexed(self, node: Node, table: Node) -> int:
        """The access to a table at the ids that are the node's second operand."""
        view, stride, limit = self._table(node, table)
        drift = node.op.drift if isinstance(node.op, RowAccess) else 0
        ids = self.access(self.locate(node.inputs[1]))
        return self.access(view, Lookup(ids, stride, limit, drift))

    def _table(self, node: Node, table: Node) -> tuple[StridedView, int, int | None]:
        """The table's view, with the ids' axes for the indexed one; an id's stride; its limit."""
        op, view = node.op, self.locate(table)
        if isinstance(op, TakeTaps):
            view = _restrided(view, view.strides[1:])
        if isinstance(op, RowAccess):
            axis, gaps, limit = 0, op.window[1:], MAXIMUM_LENGTH if op.sparse else None
        else:
            axis = op.axis if isinstance(op, Take | Scatter) else 0
            gaps, limit = (), min(table.shape[axis], MAXIMUM_LENGTH)
        stride, id_axes = view.strides[axis], len(node.inputs[1].shape) - axis
        strides = replaced(view.strides, axis, *(0,) * id_axes, *(gap * stride for gap in gaps))
        return _restrided(view, strides), stride, limit

    def _term(self, node: Node) -> int:
        if node not in self.numbers:
            view = self.locate(node)
            value = _literal(view)
            if value is None:
                self._define(node, Term("load", node.dtype, source=self.access(view)))
            else:
                self._define(node, Term("literal", node.dtype, source=value))
        return self.numbers[node]

    def _define(self, node: Node, term: Term) -> None:
        self.numbers[node] = len(self.terms)
        self.terms.append(term)


def _role(in_left: bool, in_right: bool, in_result: bool) -> Role:
    if not in_result:
        return Role.REDUCED
    return Role.KEPT if in_left and in_right else Role.ROW if in_left else Role.COLUMN


def _restrided(view: StridedView, strides: Sequence[int]) -> StridedView:
    return dataclasses.replace(view, strides=tuple(strides))


def _literal(view: StridedView) -> float | None:
    """A constant scalar's value, except for -0.0 and NaN, which would break kernel equality."""
    value = scalar_value(view.buffer.leaf) if view.buffer.leaf else None
    return None if str(value) in ("-0.0", "nan") else value


def attention_call(node: Node, users: Sequence[Node], locate: Locate, policy: Policy) -> Call:
    results: dict[Op, Node] = {user.op: user for user in users}
    op, segments = node.op, node.inputs[0].shape[0]
    assert isinstance(op, Attend)
    views = [*map(locate, node.inputs)]
    for index, type_ in enumerate(op.results):
        result = results.get(Result(index))
        views.append(locate(result) if result else StridedView.whole(policy.scratch(type_)))

    def most(slot: int) -> int | None:
        extent = node.inputs[slot].shape[-3]
        return None if isinstance(extent, Rows) else extent

    terms, stores, dots, sums = _attention_terms(op.body, len(node.inputs))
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
    strides = [_attention_strides(view, slot, slot in vectors) for slot, view in enumerate(views)]
    count, heads = segments, op.body.outputs[0].inputs[0].shape[1]
    if segments == 1:  # Threads split the first axis, so give them the heads to split.
        count, heads, strides = heads, 1, [each[::-1] for each in strides]
    rows = segments if isinstance(segments, Rows) else None
    first = Axis(1, scaled=True) if rows else Axis(count)
    accesses = tuple(map(Access, (view.buffer.type.dtype for view in views), strides))
    kernel = Attention(
        first, heads, accesses, terms, stores, op.pairs, queries, keys, dots, sums, histories
    )
    return Call(kernel, tuple(views), rows, node.origin)


def _attention_strides(view: StridedView, slot: int, of_vectors: bool) -> tuple[int, ...]:
    """Rows that lie end to end have no axis of segments, and a scalar has no axis at all."""
    strides = view.strides[:-1] if of_vectors else view.strides
    return (*strides, 0, 0) if slot < TABLES else (0, 0, 0, *strides)[-3:]


def _attention_terms(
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
