"""An IR builder for one CUDA thread block: barriers, warp shuffles and shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from dunnock.compiler.cuda.gpu import THREADS, WARP
from dunnock.compiler.cuda.indices import div_mod, quotient, round_up
from dunnock.compiler.llvm import functions
from dunnock.compiler.llvm.builder import (
    BYTE,
    INT32,
    POINTER,
    VOID,
    FunctionBuilder,
    Index,
    Kind,
    Pointer,
    Value,
)
from dunnock.compiler.llvm.module import Module

VECTOR = 4  # The elements of the widest load or store.
ALIGNMENT = 16  # The bytes of the widest load, to which shared memory is aligned.
_SHARED = "addrspacecast (ptr addrspace(3) @shared to ptr)"
# The shared memory that `reduce` needs at most: `VECTOR` doubles for each thread.
REDUCTION_BYTES = VECTOR * THREADS * 8


class GpuBuilder(FunctionBuilder):
    """Indices have 32 bits, which a GPU multiplies and divides far faster. Addresses have 64."""

    def __init__(self, module: Module, parameters: Sequence[Kind]) -> None:
        super().__init__(module, parameters)
        self.word = INT32
        self.thread = self.intrinsic("nvvm.read.ptx.sreg.tid.x", INT32)
        self.shared_in_use = self.shared_bytes = 0

    def barrier(self) -> None:
        self.intrinsic("nvvm.barrier.cta.sync.aligned.all", VOID, self.index(0))

    def shared(self, element: Kind, count: int) -> Pointer:
        """Allocate shared memory, which is freed when the enclosing `scope` ends."""
        start = self.shared_in_use
        self.shared_in_use += round_up(count * element.bits // 8, ALIGNMENT)
        self.shared_bytes = max(self.shared_bytes, self.shared_in_use)
        return (Pointer(Value(self, POINTER, _SHARED), BYTE) + start).to(element)

    @contextlib.contextmanager
    def scope(self, first_warp: int = 0) -> Iterator[None]:
        """Free, on exit, the shared memory allocated inside. The caller must end with a barrier.

        Thread ids are rotated to start at `first_warp`, so that small independent scopes fall on
        different warps and run concurrently.
        """
        before = self.thread, self.shared_in_use
        if first_warp:
            self.thread = (self.thread - first_warp * WARP) & (THREADS - 1)
        yield
        self.thread, self.shared_in_use = before

    def load_vector(self, pointer: Pointer, lanes: int) -> list[Value]:
        """Load consecutive elements at once. The address must be aligned to their total size."""
        if lanes == 1:
            return [pointer.load()]
        kind = pointer.element.times(lanes)
        vector = self.emit(kind, f"load {kind}, {pointer.address}, align {_alignment(kind)}")
        return [vector.lane(lane) for lane in range(lanes)]

    def store_vector(self, pointer: Pointer, values: Sequence[Value]) -> None:
        if len(values) == 1:
            pointer.store(values[0])
            return
        vector = Value(self, pointer.element.times(len(values)), "poison")
        for lane, value in enumerate(values):
            vector = vector.with_lane(lane, value)
        self.emit(VOID, f"store {vector}, {pointer.address}, align {_alignment(vector.kind)}")

    def prefetch(self, pointer: Pointer) -> None:
        self.emit(VOID, f'call void asm sideeffect "prefetch.L1 [$0];", "l"({pointer.address})')

    def ballot(self, condition: Value) -> Value:
        """A mask of the warp's lanes in which the condition holds."""
        return self.intrinsic("nvvm.vote.ballot.sync", INT32, self.index(-1), condition)

    def shuffle(self, mode: str, value: Value, lane: Index) -> Value:
        """`shfl.sync`: read from lane `lane` ("idx"), or from our own lane xor `lane` ("bfly")."""
        kind = value.kind
        if kind.bits == 64:
            bits = value.reinterpret("i64")
            low, high = (
                self.shuffle(mode, half.convert("i32"), lane).convert("i64")
                for half in (bits, bits >> 32)
            )
            return ((high << 32) | (low & 2**32 - 1)).reinterpret(kind.element)
        wide = value if kind.is_float else value.convert("i32")
        operands = self.index(-1), wide, self.index(lane), self.index(WARP - 1)
        name = f"nvvm.shfl.sync.{mode}.{wide.kind.suffix}"
        return self.intrinsic(name, wide.kind, *operands).convert(kind.element)

    def reduce(self, totals: Sequence[tuple[str, Value]], count: int, spacing: int) -> list[Value]:
        """Reduce each (operation, value) over `count` threads `spacing` apart, in a fixed order.

        Both are powers of two. Every thread must call this. The first thread of each group gets the
        results; if a group lies within one warp, all its threads do.
        """
        distances = [spacing << n for n in range(count.bit_length() - 1)]
        for distance in (each for each in distances if each < WARP):
            totals = [
                (how, functions.combine(how, x, self.shuffle("bfly", x, distance)))
                for how, x in totals
            ]
        if not distances or distances[-1] < WARP:
            return [value for _, value in totals]
        others = range(max(spacing, WARP), count * spacing, max(spacing, WARP))
        leads = self.index(div_mod(quotient(self.thread, spacing), count)[1]).equals(0)
        return [
            result
            for start in range(0, len(totals), VECTOR)
            for result in self._across_warps(totals[start : start + VECTOR], leads, others)
        ]

    def _across_warps(
        self, totals: Sequence[tuple[str, Value]], leads: Value, others: range
    ) -> list[Value]:
        with self.scope():
            cells = [self.shared(value.kind, THREADS) + self.thread for _, value in totals]
            results = [self.variable(value) for _, value in totals]
            for cell, (_, value) in zip(cells, totals, strict=True):
                cell.store(value)
            self.barrier()
            with self.when(leads):
                for cell, result, (how, value) in zip(cells, results, totals, strict=True):
                    for distance in others:
                        value = functions.combine(how, value, cell[distance])
                    result.store(value)
            self.barrier()
        return [result.load() for result in results]

    def finishes_last(self, tickets: Pointer, blocks: Value) -> Value:
        """Whether this is the last of `blocks` to get here. It may then read what they all wrote.

        As in CUDA's threadFenceReduction sample, each block increments the counter `tickets`. The
        last increment wraps it to zero, ready for the next launch.
        """
        fence, device = 'fence syncscope("device") seq_cst', 'syncscope("device") monotonic'
        with self.scope():
            ticket, last = self.shared(INT32, 1), blocks - 1
            self.barrier()
            with self.when(self.thread.equals(0)):
                self.emit(VOID, fence)
                taking = f"atomicrmw uinc_wrap {tickets.address}, {last} {device}"
                ticket.store(self.emit(INT32, taking))
                self.emit(VOID, fence)
            self.barrier()
            is_last = ticket.load().equals(last)
            self.barrier()
        return is_last

    def address_in(self, word: Pointer) -> Value:
        """Load a pointer from a kernel's parameters.

        An invariant load can be delayed until its use, which saves registers. The global address
        space gives `ld.global`, which is quicker than a generic load.
        """
        load = f"load ptr addrspace(1), {word.address}, align 8, !invariant.load !{{}}"
        address = self.emit(Kind("ptr addrspace(1)"), load)
        return self.emit(POINTER, f"addrspacecast {address} to ptr")


def _alignment(kind: Kind) -> int:
    return min(kind.lanes * kind.bits // 8, ALIGNMENT)


class GpuModule(Module):
    @contextlib.contextmanager
    def inlined(self, name: str, *parameters: Kind) -> Iterator[GpuBuilder]:
        """Define a device function, which is inlined into each kernel that calls it."""
        code = GpuBuilder(self, parameters)
        yield code
        signature = f"@{name}({', '.join(map(str, code.parameters))})"
        self._define(f"internal void {signature} alwaysinline", code)

    @contextlib.contextmanager
    def kernel(self, name: str, words: int, blocks_at_once: int) -> Iterator[GpuBuilder]:
        """Define a kernel, whose one parameter is an array of 64-bit `words`.

        Its launch bounds limit its registers, so that one SM can hold `blocks_at_once` blocks.
        """
        code = GpuBuilder(self, [POINTER])
        yield code
        parameter = f"ptr byval([{words} x i64]) align 8 {code.parameters[0].text}"
        bounds = f'"nvvm.maxntid"="{THREADS}" "nvvm.minctasm"="{blocks_at_once}"'
        self._define(f"ptx_kernel void @{name}({parameter}) {bounds}", code)

    def _define(self, heading: str, code: GpuBuilder) -> None:
        self._definitions.append(f"define {heading} #0 {{\n{code.body}\n  ret void\n}}\n")

    def __str__(self) -> str:
        header = f'target triple = "{self.target.triple}"\n'
        shared = f"@shared = external addrspace(3) global [0 x i8], align {ALIGNMENT}\n"
        flushing = '"denormal-fp-math-f32"="preserve-sign"'
        attributes = f'attributes #0 = {{ convergent nounwind "no-builtins" {flushing} }}\n'
        return "\n".join([header, shared, *self._definitions, *self.declarations, attributes])
