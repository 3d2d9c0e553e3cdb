"""Loads, terms and stores for one vector of a nest's elements."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from dunnock.compiler.cpu.kernels.iteration import Lanes, Position
from dunnock.compiler.kernels import Lookup, Matmul, Nest, Store
from dunnock.compiler.llvm.builder import (
    BYTE,
    POINTER,
    STORED,
    FunctionBuilder,
    Pointer,
    Value,
    offset,
)
from dunnock.compiler.llvm.functions import FUNCTIONS, cast, combine, kind_of
from dunnock.compiler.llvm.target import CACHE_LINE
from dunnock.graph.lazy import cached_property

Offset = tuple[Value, Value | None]  # What a lookup adds to an address, and whether it is valid.


def load_vector(pointer: Pointer, lanes: Lanes) -> Value:
    """Consecutive elements, with zeros in the masked lanes."""
    code, count = pointer.address.code, lanes.count
    if lanes.is_full:
        return pointer.load(lanes.width)
    if isinstance(count, Value) or (count & (count - 1) and code.target.has("avx")):
        return pointer.masked_load(lanes.mask(code))
    return pointer.load(count).shuffle([min(lane, count) for lane in range(lanes.width)])


def store_vector(pointer: Pointer, value: Value, lanes: Lanes) -> None:
    if lanes.is_full:
        pointer.store(value)
    elif isinstance(lanes.count, Value):
        pointer.masked_store(value, lanes.mask(value.code))
    else:
        # A masked store is slow on AVX2. On AVX-512 it stalls a load from the next row.
        pointer.store(value.shuffle(range(lanes.count)))


def reduce_lanes(join: Callable[[Value, Value], Value], vector: Value, lanes: int) -> Value:
    """Join a vector's halves until `lanes` are left."""
    while (half := vector.kind.lanes // 2) >= lanes:
        vector = join(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


class Elements:
    """The memory of a nest's call, read and written in vectors along one axis."""

    def __init__(
        self, code: FunctionBuilder, nest: Nest, addresses: Sequence[Value], axis: int
    ) -> None:
        self.code, self.nest, self.axis = code, nest, axis
        pairs = zip(addresses, nest.accesses, strict=True)
        self.pointers = [Pointer(address, STORED[access.dtype]) for address, access in pairs]
        self.ahead: Position = {}  # How far along each axis the accesses are prefetched.
        self._row_offsets: dict[Lookup, Offset] = {}
        self._row_values: dict[int, Value] = {}

    @contextlib.contextmanager
    def relative_to(self, origin: Position) -> Iterator[None]:
        """Count positions from `origin`, so that its address arithmetic is emitted only once."""
        absolute, pairs = self.pointers, zip(self.pointers, self.nest.accesses, strict=True)
        self.pointers = [pointer + offset(access.strides, origin) for pointer, access in pairs]
        yield
        self.pointers = absolute

    def is_scattered(self, slot: int) -> bool:
        """Whether an access needs a gather or scatter, being neither contiguous nor a broadcast."""
        access = self.nest.accesses[slot]
        if self.nest.axes[self.axis].extent == 1 and not self.nest.axes[self.axis].scaled:
            return False
        varying_id = access.lookup and self.nest.accesses[access.lookup.ids].strides[self.axis]
        return bool(varying_id) or access.strides[self.axis] not in (0, 1)

    def enter_row(self, position: Position) -> None:
        """Read the ids that stay the same along the vector axis, once for the vectors to come."""
        operands = 2 if isinstance(self.nest, Matmul) else 0
        lookups = dict.fromkeys(access.lookup for access in self.nest.accesses[operands:])
        self._row_offsets = {
            lookup: self._look_up(lookup, position)
            for lookup in lookups
            if lookup and not self.nest.accesses[lookup.ids].strides[self.axis]
        }

    def hoist(self, position: Position) -> None:
        """Hoist loads that are invariant along the vector axis. LLVM can't rule out aliasing."""
        loads = (int(term.source) for term in self.nest.terms if term.function == "load")
        self._row_values = {
            slot: self.locate(slot, position).load()
            for slot in loads
            if not self.nest.accesses[slot].strides[self.axis] and not self.is_scattered(slot)
        }

    def leave_row(self) -> None:
        self._row_offsets, self._row_values = {}, {}

    def compute(self, position: Position, lanes: Lanes, matmul: Value | None = None) -> list[Value]:
        """The value of each term."""
        values: list[Value] = []
        for term in self.nest.terms:
            operands = [values[number] for number in term.operands]
            kind = kind_of(term.dtype).times(lanes.width)
            if term.function == "matmul":
                assert matmul is not None
                values.append(matmul)
            elif term.function == "literal":
                values.append(self.code.literal(term.source, kind))
            elif term.function == "load":
                values.append(cast(self.load(int(term.source), position, lanes), kind))
            elif term.function == "cast":
                values.append(cast(operands[0], kind))
            else:
                values.append(FUNCTIONS[term.function](*operands))
        return values

    def load(self, slot: int, position: Position, lanes: Lanes) -> Value:
        if slot in self._row_values:
            return self._row_values[slot].splat(lanes.width)
        if self.is_scattered(slot):
            vector = self.code.literal(0, self.pointers[slot].element.times(lanes.width))
            for lane, pointer in self._each_lane(slot, position, lanes, self._zeros):
                vector = vector.with_lane(lane, pointer.load())
            return vector
        pointer = self.locate(slot, position)
        if self.nest.accesses[slot].strides[self.axis]:
            self._prefetch(slot, pointer, lanes)
            return load_vector(pointer, lanes)
        return pointer.load().splat(lanes.width)

    def write(self, store: Store, position: Position, lanes: Lanes, value: Value) -> None:
        slot = store.access
        value = value.convert(self.pointers[slot].element.element)
        shared = store.accumulates and not self.nest.accesses[slot].strides[self.axis]
        if self.is_scattered(slot) or shared:
            # Lane by lane, since two of them may have one address.
            for lane, pointer in self._each_lane(slot, position, lanes, self._dummy):
                pointer.store(self._joined(store, pointer, None, value.lane(lane)))
        else:
            pointer = self.locate(slot, position, self._dummy)
            self._prefetch(slot, pointer, lanes)
            store_vector(pointer, self._joined(store, pointer, lanes, value), lanes)

    def block_stores(
        self, stores: Sequence[Store], first: Value | None
    ) -> Iterator[Sequence[Store]]:
        """Branch on `first`, from `Walker.blocks`: only a sum's first block overwrites memory."""
        if first is None or stores[0].accumulates:
            yield stores
            return
        with self.code.when(first):
            yield stores
        with self.code.when(~first):
            yield [replace(stores[0], combine=stores[0].combine or "add", accumulates=True)]

    def locate(self, slot: int, position: Position, otherwise: Value | None = None) -> Pointer:
        """An element's address. If its id is out of range, that of zeros or of `otherwise`."""
        access = self.nest.accesses[slot]
        pointer = self.pointers[slot] + offset(access.strides, position)
        if not access.lookup:
            return pointer
        distance, valid = self._row_offsets.get(access.lookup) or self._look_up(
            access.lookup, position
        )
        return _either(valid, pointer + distance, otherwise or self._zeros)

    def _prefetch(self, slot: int, pointer: Pointer, lanes: Lanes) -> None:
        """Fetch the next time step's row, or the next block's, which the hardware can't foresee."""
        access = self.nest.accesses[slot]
        lookup = access.lookup
        distance = lookup.drift * lookup.stride if lookup else offset(access.strides, self.ahead)
        if distance:
            for lane in range(0, lanes.width, 8 * CACHE_LINE // pointer.element.bits):
                (pointer + (distance + lane)).prefetch()

    def _joined(self, store: Store, pointer: Pointer, lanes: Lanes | None, value: Value) -> Value:
        if not store.accumulates or not store.combine:
            return value
        return combine(
            store.combine, load_vector(pointer, lanes) if lanes else pointer.load(), value
        )

    def _look_up(self, lookup: Lookup, position: Position) -> Offset:
        id_ = self.locate(lookup.ids, position).load()
        valid = None if lookup.limit is None else id_.within(lookup.limit)
        return id_.convert(self.code.word.element) * lookup.stride, valid

    def _each_lane(
        self, slot: int, position: Position, lanes: Lanes, otherwise: Value
    ) -> Iterator[tuple[int, Pointer]]:
        count = lanes.count
        for lane in range(count if isinstance(count, int) else lanes.width):
            # A lane past the end reuses the last real lane's id, and goes to a dummy address.
            step = lane if isinstance(count, int) else (count - 1).at_most(lane)
            at = position | {self.axis: position.get(self.axis, 0) + step}
            real = None if isinstance(count, int) else count > lane
            yield lane, _either(real, self.locate(slot, at, otherwise), otherwise)

    @cached_property
    def _dummy(self) -> Value:
        return self.code.allocate(BYTE, self._widest_vector).address

    @cached_property
    def _zeros(self) -> Value:
        return Value(self.code, POINTER, self.code.module.data(bytes(self._widest_vector)))

    @property
    def _widest_vector(self) -> int:
        """In bytes: four registers' worth of lanes, of 64-bit ids."""
        return 4 * self.code.target.lanes("float32") * 8


def _either(valid: Value | None, pointer: Pointer, otherwise: Value) -> Pointer:
    return Pointer(valid.select(pointer.address, otherwise), pointer.element) if valid else pointer
