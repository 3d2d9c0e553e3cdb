"""The GPU that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.compiler.llvm.target import Target

# Every block has this many threads, so that any two kernels can share a launch.
THREADS, WARP = 256, 32
WARPS = THREADS // WARP
OLDEST_CAPABILITY, _FIRST_WITH_BFLOAT16 = 75, 80


@dataclass(frozen=True)
class Gpu:
    capability: int  # 75 is sm_75.
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one block may have.

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= _FIRST_WITH_BFLOAT16

    @property
    def target(self) -> Target:
        """The oldest architecture that will do, since the driver compiles PTX for later ones."""
        oldest = _FIRST_WITH_BFLOAT16 if self.has_bfloat16 else OLDEST_CAPABILITY
        return Target("nvptx64-nvidia-cuda", f"sm_{oldest}", "+ptx70", 32, 255)

    @property
    def enough_blocks(self) -> int:
        """The number of blocks that keeps every SM busy."""
        return 2 * self.multiprocessors
