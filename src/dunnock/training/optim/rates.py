"""The learning rates of one trainer: the cells that its code reads, and its schedules' progress."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dunnock.graph.printing import stable_repr
from dunnock.graph.types import require
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variables import Variables
from dunnock.training.optim.optimizers import Optimizer, users
from dunnock.training.optim.schedules import Plateau, RateSchedule, plateaus


class Rates:
    """`schedules` has those of the rates that aren't plain numbers."""

    def __init__(self, optimizers: Iterable[Optimizer], lock: Any, dtype: str) -> None:
        self._cells = Variables(lock)
        self._names = {each: str(number) for number, each in enumerate(dict.fromkeys(optimizers))}
        self.schedules: dict[str, RateSchedule] = {}
        self._plateaus: dict[str, dict[int, Plateau]] = {}
        for optimizer, name in self._names.items():
            self._cells.add(name, 0, dtype)
            self.follow(optimizer)
            users.setdefault(optimizer, weakref.WeakSet()).add(self)
        self._first = {name: _described(each.rate) for each, name in self._names.items()}

    def tensor(self, optimizer: Optimizer) -> Tensor:
        return self._cells.tensors[self._names[optimizer]]

    def follow(self, optimizer: Optimizer) -> None:
        name, rate = self._names[optimizer], optimizer.rate
        with self._cells.lock:
            if self.schedules.get(name) is not rate:
                self._plateaus[name] = {}
            others = {key: each for key, each in self.schedules.items() if key != name}
            self.schedules = others | {name: rate} if callable(rate) else others
            if not callable(rate):
                self._cells.arrays[name][...] = rate

    def set_for(self, updates: int) -> None:
        """Put the schedules' rates for an update in their cells."""
        for name in self.schedules:
            rate = self._scheduled(name, updates)
            if not math.isfinite(rate):
                raise FloatingPointError(f"The schedule gave the rate {rate}. Nothing was changed.")
            self._cells.arrays[name][...] = rate

    def at(self, updates: int) -> dict[Optimizer, float]:
        return {
            each: self._scheduled(self._names[each], updates) if callable(each.rate) else each.rate
            for each in self._names
        }

    def _scheduled(self, name: str, updates: int) -> float:
        token = plateaus.set(self._plateaus[name])
        try:
            return float(self.schedules[name](updates))
        finally:
            plateaus.reset(token)

    def observe(self, loss: float) -> None:
        """Tell the schedules that wait for a plateau of an epoch's loss."""
        for known in self._plateaus.values():
            for patience, plateau in known.items():
                plateau.observe(loss, patience)

    def reset(self) -> None:
        for known in self._plateaus.values():
            known.clear()

    def saved(self) -> dict[str, Any]:
        rows = [
            [name, patience, *dataclasses.astuple(plateau)]
            for name, known in self._plateaus.items()
            for patience, plateau in known.items()
        ]
        now = {name: _described(each.rate) for each, name in self._names.items()}
        changed = {
            name: [self._first[name], x] for name, x in now.items() if x != self._first[name]
        }
        return {key: found for key, found in (("plateaus", rows), ("rates", changed)) if found}

    def restorer(self, description: Mapping[str, Any], *, repeats_call: bool) -> Callable[[], None]:
        """Check what `saved` gave, and give the function that puts it in place."""
        found: dict[str, dict[int, Plateau]] = {name: {} for name in self._plateaus}
        for name, patience, best, *counts in description.get("plateaus", ()):
            if not all(type(n) is int and 0 <= n < 2**63 for n in (patience, *counts)):
                raise ValueError("Its record of the rate's plateaus is damaged.")
            found.get(name, {})[patience] = Plateau(float(best), *counts)
        rates = self._to_take(dict(description.get("rates", {})), repeats_call)

        def restore() -> None:
            for optimizer, rate in rates.items():
                optimizer.rate = rate
            self._plateaus.update(found)

        return restore

    def _to_take(self, saved: Mapping[str, Any], repeats_call: bool) -> dict[Optimizer, float]:
        """The rates that were set in the saved run, except where this one has chosen its own."""
        rates = {}
        for optimizer, name in self._names.items():
            ours = _described(optimizer.rate)
            first, last = saved.get(name, (ours, ours))
            if last == ours or not (repeats_call or first == ours == self._first[name]):
                continue
            if isinstance(last, str):
                raise ValueError(
                    f"Its rate had been set to the schedule {last}, which a file can't hold. Set "
                    "optimizer.rate to that before restoring it."
                )
            require(0 <= last < math.inf, f"It has the rate {last}.")
            rates[optimizer] = float(last)
        return rates


def _described(rate: float | RateSchedule) -> float | str:
    return stable_repr(rate) if callable(rate) else float(rate)
