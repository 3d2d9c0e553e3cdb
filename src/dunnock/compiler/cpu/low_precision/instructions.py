"""Each processor's dot-product instructions (VNNI, SDOT and so on), for int8 and bfloat16.

Each lane multiplies two 32-bit *words*, of four bytes or two bfloat16s, and adds to its sum. Every
target reads the same words, and no step saturates, so every integer sum is exact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnock.compiler.llvm.builder import Kind, Pointer, Value
from dunnock.compiler.llvm.target import Target

Unpack = Callable[[Value], Value]


def _whole(words: Value) -> Value:
    return words


@dataclass(frozen=True)
class DotProduct:
    """For each of its `parts`, `step(sums, left(words), right(words))` gives the new sums."""

    step: Callable[[Value, Value, Value], Value]
    parts: Sequence[tuple[Unpack, Unpack]] = ((_whole, _whole),)
    # Whether it subtracts 128 from each left byte, for an instruction that takes only signed ones.
    biased: bool = False
    temporaries: int = 0  # The registers that a step needs for itself.

    def add(
        self, sums: Sequence[Sequence[Pointer]], left: Sequence[Value], right: Sequence[Value]
    ) -> None:
        """One step of a register tile: a word for each row, times vectors of words."""
        columns = [[unpack(words) for words in right] for _, unpack in self.parts]
        for word, row_sums in zip(left, sums, strict=True):
            for (unpack, _), parts in zip(self.parts, columns, strict=True):
                row = unpack(word.splat(right[0].kind.lanes))
                for column, total in zip(parts, row_sums, strict=True):
                    total.store(self.step(total.load(), row, column))


def bits_as(value: Value, element: str) -> Value:
    """A vector's bits, cut into lanes of another size."""
    kind = Kind(element, value.kind.lanes * value.kind.bits // Kind(element).bits)
    return value if kind == value.kind else value.code.emit(kind, f"bitcast {value} to {kind}")


def _accumulating(name: str, element: str) -> Callable[[Value, Value, Value], Value]:
    def step(sums: Value, left: Value, right: Value) -> Value:
        operands = (bits_as(words, element) for words in (left, right))
        return sums.code.intrinsic(name, sums.kind, sums, *operands)

    return step


def _in_pairs(name: str) -> DotProduct:
    """Even bytes and then odd ones, by multiplying 16-bit lanes and adding neighbours."""

    def step(sums: Value, left: Value, right: Value) -> Value:
        return sums + sums.code.intrinsic(name, sums.kind, left, right)

    halves = functools.partial(bits_as, element="i16")
    even = (lambda x: halves(x) & 0xFF), (lambda w: halves(w) << 8 >> 8)
    odd = (lambda x: halves(x).unsigned_shift(8)), (lambda w: halves(w) >> 8)
    return DotProduct(step, (even, odd), temporaries=2)


def _in_halves(bytes_name: str, pairs_name: str) -> DotProduct:
    """`pmaddubsw` adds pairs of products in 16 bits, and `pmaddwd` by ones adds those pairs."""

    def step(sums: Value, left: Value, right: Value) -> Value:
        code, halves = sums.code, Kind("i16", 2 * sums.kind.lanes)
        pairs = code.intrinsic(bytes_name, halves, bits_as(left, "i8"), bits_as(right, "i8"))
        return sums + code.intrinsic(pairs_name, sums.kind, pairs, pairs.like(1))

    return DotProduct(step, temporaries=2)


def _dsp(name: str, *operands: Value) -> Value:
    """One of the Cortex-M4's instructions, on vectors of one lane."""
    scalars = [operand.lane(0) for operand in operands]
    return operands[0].code.intrinsic(f"arm.{name}", scalars[0].kind, *scalars).splat(1)


def _widened(name: str, turn: int) -> Unpack:
    return lambda x: _dsp(name, x.unsigned_shift(turn) | (x << 32 - turn) if turn else x)


def _byte(shift: int) -> tuple[Unpack, Unpack]:
    return (lambda x: x.unsigned_shift(shift) & 0xFF), (lambda w: w << 24 - shift >> 24)


PORTABLE_BYTES = DotProduct(
    lambda sums, x, w: sums + x * w, [_byte(n) for n in (0, 8, 16, 24)], temporaries=2
)
_CORTEX_M = DotProduct(
    lambda sums, x, w: _dsp("smlad", x, w, sums),
    [(_widened("uxtb16", turn), _widened("sxtb16", turn)) for turn in (0, 8)],
)
_ARM_SIGNED = DotProduct(
    _accumulating("aarch64.neon.sdot.v4i32.v16i8", "i8"),
    [(lambda x: x ^ 0x80808080, _whole)],
    biased=True,
)
# For each width of vector: a feature that implies `pmaddubsw`, and the two intrinsics.
_X86 = {
    128: ("avx", "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
    256: ("avx2", "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    512: ("avx512bw", "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}


def for_bytes(target: Target, lanes: int, small: bool) -> DotProduct:
    """The best way to multiply unsigned bytes on the left by signed ones, `small` or not."""
    bits, architecture = 32 * lanes, target.architecture
    if target.has("avx512vnni") or (target.has("avxvnni") and bits <= 256):
        return DotProduct(_accumulating(f"x86.avx512.vpdpbusd.{bits}", "i32"))
    if architecture == "x86_64" and bits in _X86:
        feature, pmaddubsw, pmaddwd = _X86[bits]
        if target.has(feature):
            return _in_halves(pmaddubsw, pmaddwd) if small else _in_pairs(pmaddwd)
        if bits == 128:
            return _in_pairs(pmaddwd)
    if architecture == "aarch64" and target.has("i8mm") and bits == 128:
        return DotProduct(_accumulating("aarch64.neon.usdot.v4i32.v16i8", "i8"))
    if architecture == "aarch64" and target.has("dotprod") and bits == 128:
        return _ARM_SIGNED
    if architecture == "wasm32":
        return _in_pairs("wasm.dot")
    return _CORTEX_M if target.has_cortex_m_dsp else PORTABLE_BYTES


def _upper(words: Value) -> Value:
    return (words & -(2**16)).reinterpret("float")


def _lower(words: Value) -> Value:
    return (words << 16).reinterpret("float")


# Emulates the instruction, so that tests can run the bfloat16 kernel on any processor.
PORTABLE_BFLOAT16 = DotProduct(
    lambda sums, x, w: x.multiply_add(w, sums), [(_upper, _upper), (_lower, _lower)]
)


def for_bfloat16(target: Target) -> DotProduct | None:
    """The way to multiply pairs of bfloat16s, if the target has one."""
    if not _has_bfloat16(target):
        return None
    return DotProduct(_accumulating("x86.avx512bf16.dpbf16ps.512", "bfloat"))


def _has_bfloat16(target: Target) -> bool:
    return target.has("avx512bf16") and target.vector_bits == 512


def round_to_pairs(x: Value) -> Value:
    """Floats as the nearest bfloat16s, with ties to even, two to a word."""
    code, lanes = x.code, x.kind.lanes
    if _has_bfloat16(code.target):
        low, high = x.shuffle(range(lanes // 2)), x.shuffle(range(lanes // 2, lanes))
        name = "x86.avx512bf16.cvtne2ps2bf16.512"
        return bits_as(code.intrinsic(name, Kind("bfloat", lanes), high, low), "i32")
    bits = x.reinterpret("i32")
    rounded = x.equals(x).select(bits + 0x7FFF + (bits.unsigned_shift(16) & 1), -1)
    return bits_as(rounded.unsigned_shift(16).convert("i16"), "i32")
