"""The processor that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass, field

from dunnock.graph.types import ITEM_BYTES

CACHE_LINE = 64
# MinGW's triple. MSVC links its objects too, and unlike MSVC's own they need no `_fltused`.
WINDOWS_TRIPLE = "x86_64-w64-windows-gnu"


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # In LLVM's form: "+avx2,+fma,-avx512f".
    vector_bits: int
    registers: int
    pointer_bits: int = 64
    cache_bytes: int = field(default=2**19, kw_only=True)  # One core's L2.

    @classmethod
    def describe(cls, triple: str, cpu: str, features: str, vector_bits: int | None) -> Target:
        """A 64-bit processor, with its widest vectors unless `vector_bits` asks for others."""
        present = features.split(",")
        widest = 512 if "+avx512f" in present else 256 if "+avx" in present else 128
        bits = vector_bits or widest
        narrow_x86 = triple.startswith("x86_64") and bits < 512
        return cls(triple, cpu, features, bits, 16 if narrow_x86 else 32)

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def is_bare_metal(self) -> bool:
        return "-none-" in self.triple

    @property
    def has_small_stack(self) -> bool:
        """Whether the stack is only a few kilobytes, so that kernels can't keep buffers on it."""
        return self.is_bare_metal

    @property
    def has_simd(self) -> bool:
        return self.vector_bits > 32

    @property
    def has_float64(self) -> bool:
        return not self.has("vfp4d16sp")  # The Cortex-M4's single-precision unit.

    @property
    def has_cortex_m_dsp(self) -> bool:
        return self.architecture == "thumbv7em"

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, dtype: str) -> int:
        return max(1, self.vector_bits // (8 * max(ITEM_BYTES[dtype], 4)))


def odd_multiple(size: int, unit: int) -> int:
    """`size` rounded up to an odd number of units: a pitch that avoids cache conflict misses."""
    return (-(-size // unit) | 1) * unit
