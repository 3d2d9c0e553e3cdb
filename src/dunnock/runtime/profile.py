"""Where a compiled function's time goes, kernel by kernel."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.printing import table
from dunnock.graph.types import Array
from dunnock.runtime.executable import Executable

T = TypeVar("T")


@dataclass(frozen=True)
class KernelTime:
    """One kernel's share of a call.

    It does the `work` that `explain` shows, for `layer`, in a time loop if `looped`. `seconds` is
    summed over the threads, and `flops` counts the arithmetic of a matmul.
    """

    layer: str
    work: str
    looped: bool
    seconds: float
    flops: float


@dataclass(frozen=True, repr=False)
class Profile:
    """The `kernels` in the order in which they run, and the `seconds` of the whole call.

    It prints as a table, whose rates are for one core. On a GPU, each entry is a whole launch.
    """

    kernels: tuple[KernelTime, ...]
    seconds: float

    def __repr__(self) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        rows = [("Layer", "Kernel", "us", "Share", "GFLOP/s")]
        for kernel in self.kernels:
            work = f"each step: {kernel.work}" if kernel.looped else kernel.work
            work = work if len(work) <= 60 else work[:57] + "..."
            rows.append((kernel.layer, work, *_columns(kernel.seconds, total, kernel.flops)))
        flops = sum(kernel.flops for kernel in self.kernels)
        rows.append(("All kernels", "", *_columns(total, total, flops)))
        rows.append(("The whole call", "", f"{self.seconds * 1e6:,.1f}", "", ""))
        return table(rows, left=2)


def _columns(seconds: float, total: float, flops: float) -> tuple[str, str, str]:
    rate = f"{flops / seconds / 1e9:.1f}" if flops and seconds else ""
    return f"{seconds * 1e6:,.1f}", f"{seconds / (total or 1):.1%}", rate


def time_calls(
    executable: Executable,
    batch: Batch,
    arguments: Sequence[Array],
    seconds: float,
    observe: Callable[[], T],
) -> tuple[list[T], float]:
    """Make calls for about `seconds`, and undo their updates.

    Gives what `observe` found after each but the first, and their median duration.
    """
    if not isinstance(seconds, numbers.Real):
        raise ValueError(f"seconds is how long to measure for, not {seconds!r}.")
    rounds: list[T] = []
    durations = []
    with executable.restoring_variables():
        executable(batch, *arguments)
        observe()
        start = time.perf_counter()
        while len(rounds) < 3 or (time.perf_counter() - start < seconds and len(rounds) < 10_000):
            before = time.perf_counter()
            executable(batch, *arguments)
            durations.append(time.perf_counter() - before)
            rounds.append(observe())
    return rounds, float(np.median(durations))
