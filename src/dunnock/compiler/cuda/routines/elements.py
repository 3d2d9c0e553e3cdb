"""One thread's elementwise code: a nest's loads, terms, stores and running totals."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dunnock.compiler.cuda.builder import VECTOR, GpuBuilder
from dunnock.compiler.cuda.indices import Position, Space
from dunnock.compiler.kernels import LEFT, RIGHT, Matmul, Nest, Role, Store, Term, identity
from dunnock.compiler.llvm.builder import INT32, STORED, Index, Kind, Pointer, Value
from dunnock.compiler.llvm.functions import FUNCTIONS, cast, combine, kind_of
from dunnock.ops.quantization import SIGNED_ZERO

_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Lanes:
    """A thread takes `count` consecutive elements of an axis at once, for vectorised loads."""

    axis: int | None = None
    count: int = 1


ONE = Lanes()


def kept_and_reduced(nest: Nest) -> tuple[Space, Space]:
    """The axes of a map, or of a matmul's result: those that its reductions keep, and the rest."""
    if isinstance(nest, Matmul):
        numbers = [n for n, axis in enumerate(nest.axes) if axis.role is not Role.REDUCED]
        totals = [nest.accesses[store.access] for store in nest.reductions]
        reduced = [n for n in numbers if totals and not totals[0].strides[n]]
    else:
        numbers, reduced = list(range(len(nest.axes))), nest.axes_of(Role.REDUCED)
    return Space.of(nest, (n for n in numbers if n not in reduced)), Space.of(nest, reduced)


def moves_along(nest: Nest, slot: int, axis: int) -> bool:
    """Whether an access's address changes along an axis, by its stride or by a gather's ids."""
    access = nest.accesses[slot]
    looks_up = access.lookup and nest.accesses[access.lookup.ids].strides[axis]
    return bool(access.strides[axis] or looks_up)


def is_vector(nest: Nest, aligned: Iterable[int], slot: int, axis: int | None) -> bool:
    """Whether `VECTOR` neighbours along an axis can be one load or store."""
    access = nest.accesses[slot]
    if axis is None or access.strides[axis] != 1 or slot not in aligned:
        return False
    others = [stride for number, stride in enumerate(access.strides) if number != axis]
    if lookup := access.lookup:
        others.append(1 if nest.accesses[lookup.ids].strides[axis] else lookup.stride)
    return all(stride % VECTOR == 0 for stride in others)


def compute_term(term: Term, operands: Sequence[Value]) -> Value:
    if term.function == "cast":
        return flush_denormal(cast(operands[0], kind_of(term.dtype)))
    return flush_denormal(FUNCTIONS[term.function](*operands))


def flush_denormal(x: Value) -> Value:
    """Flush a float64 denormal to zero, as the CPU does. The GPU's FTZ mode covers only float32."""
    if x.kind.element != "double":
        return x
    bits = x.reinterpret("i64")
    return (bits & _EXPONENT_BITS).equals(0).select(bits & 2**63, bits).reinterpret("double")


def sum_kind(nest: Nest) -> Kind:
    """The type in which a matmul multiplies and adds."""
    return STORED[nest.terms[0].dtype]


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    return a.multiply_add(b, total) if total.kind.is_float else a * b + total


class Elements:
    def __init__(
        self, code: GpuBuilder, nest: Nest, aligned: frozenset[int], addresses: Sequence[Value]
    ) -> None:
        self.code, self.nest, self.aligned = code, nest, aligned
        pairs = zip(addresses, nest.accesses, strict=True)
        self._pointers = [Pointer(address, STORED[access.dtype]) for address, access in pairs]

    def run(
        self, at: Position, lanes: Lanes, totals: Totals, products: Sequence[Value] = ()
    ) -> None:
        """Compute the terms, and store them or add them to the totals."""
        values = self.compute(at, lanes, products)
        for store in self.nest.stores:
            if store in totals.stores:
                totals.add(store, values[store.term])
            else:
                self.write(store, at, lanes, values[store.term])

    def compute(
        self, at: Position, lanes: Lanes, products: Sequence[Value] = ()
    ) -> list[list[Value]]:
        """Each term in each lane. What the lanes have in common is computed once."""
        values: list[list[Value]] = []
        for term in self.nest.terms:
            kind = kind_of(term.dtype)
            if term.function == "literal":
                values.append([self.code.literal(term.source, kind)] * lanes.count)
                continue
            if term.function in ("load", "matmul"):
                loads = term.function == "load"
                given = self.read(int(term.source), at, lanes) if loads else products
                operands = [(value,) for value in given]
                term = Term("cast", term.dtype)
            else:
                operands = list(zip(*(values[n] for n in term.operands), strict=True))
            results = {each: compute_term(term, each) for each in dict.fromkeys(operands)}
            values.append([results[each] for each in operands])
        return values

    def read(self, slot: int, at: Position, lanes: Lanes = ONE) -> list[Value]:
        """Load an access's elements. A gather gives zeros where an id is out of range."""
        lookup = self.nest.accesses[slot].lookup
        if lookup and lookup.limit == 0:
            return [self.code.literal(0, self._pointers[slot].element)] * lanes.count
        if lanes.axis is not None and lanes.count > 1:
            if not moves_along(self.nest, slot, lanes.axis):
                return self.read(slot, at) * lanes.count
            if not is_vector(self.nest, self.aligned, slot, lanes.axis):
                return [x for place in _each_lane(at, lanes) for x in self.read(slot, place)]
        pointer, valid = self.locate(slot, at)
        values = self.code.load_vector(pointer, lanes.count)
        return [valid.select(value, 0) for value in values] if valid else values

    def factor(self, slot: int, value: Value) -> Value:
        """An element of a matmul's operand, in the type of its sum."""
        if sum_kind(self.nest) != INT32:
            return value
        return value.convert("i32") - SIGNED_ZERO if slot == RIGHT else value.convert("i32")

    def dot_products(self, at: Position, lanes: Lanes, unroll: int) -> list[Value]:
        """A matmul's sums, each taken by this thread alone."""
        code, depth = self.code, Space.of(self.nest, self.nest.axes_of(Role.REDUCED))
        sums = [code.variable(code.literal(0, sum_kind(self.nest))) for _ in range(lanes.count)]
        for k in code.range(0, depth.per_row, unroll=unroll):
            left, right = (
                [self.factor(slot, x) for x in self.read(slot, at | depth.position(k), lanes)]
                for slot in (LEFT, RIGHT)
            )
            for a, b, total in zip(left, right, sums, strict=True):
                total.store(multiply_add(a, b, total.load()))
        return [total.load() for total in sums]

    def write(self, store: Store, at: Position, lanes: Lanes, values: Sequence[Value]) -> None:
        """Store values. A scatter skips those whose id is out of range."""
        if lanes.count > 1 and not is_vector(self.nest, self.aligned, store.access, lanes.axis):
            for place, value in zip(_each_lane(at, lanes), values, strict=True):
                self.write(store, place, ONE, [value])
            return
        pointer, valid = self.locate(store.access, at)
        values = [value.convert(pointer.element.element) for value in values]
        with self.code.when(valid or True):
            if store.accumulates and store.combine:
                pairs = zip(self.code.load_vector(pointer, lanes.count), values, strict=True)
                values = [combine(store.combine, old, new) for old, new in pairs]
            self.code.store_vector(pointer, values)

    def locate(self, slot: int, at: Position) -> tuple[Pointer, Value | None]:
        """An element's address, and whether its id is in range. One that isn't is taken as 0."""
        pointer, lookup = self.without_id(slot, at), self.nest.accesses[slot].lookup
        if not lookup:
            return pointer, None
        id_ = self.without_id(lookup.ids, at).load()
        valid = None if lookup.limit is None else id_.within(lookup.limit)
        id_ = valid.select(id_, 0) if valid else id_
        return pointer + id_.convert("i64") * lookup.stride, valid

    def without_id(self, slot: int, at: Position) -> Pointer:
        """The address before any lookup. Offsets are summed in 32 bits where they surely fit.

        The constant part is added last, so that it becomes the instruction's immediate offset.
        """
        axes, strides = self.nest.axes, self.nest.accesses[slot].strides
        reach = sum(abs(n) * a.extent for n, a in zip(strides, axes, strict=True) if not a.scaled)
        wide: Index = 0
        narrow: Index = 0
        known = 0
        for axis, index in at.items():
            if isinstance(index, int) or not strides[axis]:
                known += index * strides[axis] if isinstance(index, int) else 0
            elif axes[axis].scaled or reach >= 2**31:
                wide += index.convert("i64") * strides[axis]
            else:
                narrow += index * strides[axis]
        return offset_by(self._pointers[slot] + wide + narrow, known)


def offset_by(pointer: Pointer, offset: int) -> Pointer:
    """Add a constant offset, which may not fit a 32-bit index."""
    return pointer + (offset and pointer.address.code.literal(offset, Kind("i64")))


def _each_lane(at: Position, lanes: Lanes) -> list[Position]:
    assert lanes.axis is not None
    return [at | {lanes.axis: at[lanes.axis] + lane} for lane in range(lanes.count)]


class Totals:
    """One thread's part of each of a nest's reductions, for `lanes` of the results."""

    def __init__(self, elements: Elements, lanes: Lanes) -> None:
        self._elements, self._lanes, code = elements, lanes, elements.code
        self.stores = elements.nest.reductions
        self._cells = {}
        for store in self.stores:
            dtype = elements.nest.terms[store.term].dtype
            start = code.literal(identity(str(store.combine), dtype), STORED[dtype])
            self._cells[store] = [code.variable(start) for _ in range(lanes.count)]

    def add(self, store: Store, values: Sequence[Value]) -> None:
        for lane, value in enumerate(values):
            cell = self._cells[store][lane % self._lanes.count]
            cell.store(combine(str(store.combine), cell.load(), value))

    def finish(self, at: Position, writes: Value, count: int, spacing: int) -> None:
        """Reduce over `count` threads, `spacing` apart, and store where `writes` holds."""
        if not self.stores:
            return
        code, lanes = self._elements.code, self._lanes
        totals = [(str(s.combine), cell.load()) for s in self.stores for cell in self._cells[s]]
        results = code.reduce(totals, count, spacing)
        with code.when(writes):
            for number, store in enumerate(self.stores):
                own = results[number * lanes.count :][: lanes.count]
                self._elements.write(store, at, lanes, own)
