"""Schedules jobs into as few levels as their dependences allow. Each level is one launch.

A job goes in the first of these that can take it: the *tail* of the latest level that it depends
on, a chain in that level, or the next level. A tail is small work on fixed shapes, such as adding
up partial sums, which the last block to finish does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dunnock.compiler.buffers import Buffer
from dunnock.compiler.cuda.chains import chain_sharding
from dunnock.compiler.cuda.gpu import Gpu
from dunnock.compiler.cuda.jobs import Job
from dunnock.compiler.plan import TimeLoop

Work = Job | TimeLoop
# Limits on a tail, in round trips to memory: for one job, and for all. A launch costs about 6.
_JOB_TRIPS, _TAIL_TRIPS = 6, 16


@dataclass
class Level:
    """Its `chains` are independent of each other, and most are a single job."""

    chains: list[list[Job]] = field(default_factory=list)
    loops: list[TimeLoop] = field(default_factory=list)
    tail: list[Job] = field(default_factory=list)


def dependences(work: Sequence[Work], fault: Buffer | None = None) -> dict[Work, list[Work]]:
    """Each item's predecessors: the writers of what it reads, and the readers of what it writes."""
    writers: dict[Buffer, list[Work]] = defaultdict(list)
    readers: dict[Buffer, list[Work]] = defaultdict(list)
    found = {}
    for each in work:
        calls = each.calls if isinstance(each, TimeLoop) else (each.call,)
        read = [buffer for call in calls for buffer in call.read]
        read += [fault] if fault and isinstance(each, Job) and each.guarded else []
        written = [buffer for call in calls for buffer in call.written]
        before = [x for b in read for x in writers[b]] + [x for b in written for x in readers[b]]
        found[each] = list(dict.fromkeys(before))
        for buffers, users in ((written, writers), (read, readers)):
            for buffer in dict.fromkeys(buffers):
                users[buffer].append(each)
    return found


def in_phases(jobs: Sequence[Job], after: Mapping[Work, Sequence[Work]]) -> list[list[Job]]:
    """Group one block's jobs into phases of independent jobs, to be separated by barriers."""
    numbers: dict[Work, int] = {}
    phases: dict[int, list[Job]] = defaultdict(list)
    for job in jobs:
        numbers[job] = 1 + max((numbers.get(each, -1) for each in after[job]), default=-1)
        phases[numbers[job]].append(job)
    return [phases[number] for number in sorted(phases)]


def arrange(
    after: Mapping[Work, Sequence[Work]], gpu: Gpu, stepwise: Iterable[TimeLoop]
) -> list[Level]:
    """`after` is from `dependences`. A `stepwise` loop has its own launches, so gets no tail."""
    levels = _Levels(after, gpu, set(stepwise))
    for each in after:
        levels.add(each)
    levels.postpone()
    return levels.levels


class _Levels:
    def __init__(
        self, after: Mapping[Work, Sequence[Work]], gpu: Gpu, stepwise: set[TimeLoop]
    ) -> None:
        self._after, self._gpu, self._stepwise = after, gpu, stepwise
        self._order = {each: number for number, each in enumerate(after)}
        self.levels: list[Level] = []
        self._numbers: dict[Work, int] = {}
        self._chains: dict[Work, list[Job]] = {}

    def add(self, work: Work) -> None:
        number = max((self._numbers[each] for each in self._after[work]), default=-1)
        latest = [each for each in self._after[work] if self._numbers[each] == number]
        may_join = latest and self._stepwise.isdisjoint(latest)
        if not (may_join and isinstance(work, Job) and self._join(work, number, latest)):
            self._start(work, number + 1)

    def _start(self, work: Work, number: int) -> None:
        self.levels += [Level() for _ in range(len(self.levels), number + 1)]
        self._numbers[work] = number
        if isinstance(work, TimeLoop):
            self.levels[number].loops.append(work)
        else:
            self._chains[work] = [work]
            self.levels[number].chains.append(self._chains[work])

    def _join(self, job: Job, number: int, latest: Sequence[Work]) -> bool:
        level = self.levels[number]
        tail_trips = sum(each.round_trips for each in (*level.tail, job))
        if job.round_trips <= _JOB_TRIPS and tail_trips <= _TAIL_TRIPS:
            level.tail.append(job)
        elif all(each in self._chains for each in latest):
            members = {member for each in latest for member in self._chains[each]}
            chain = [*sorted(members, key=self._order.__getitem__), job]
            if not chain_sharding(chain, self._gpu):
                return False
            level.chains = [*(each for each in level.chains if each[0] not in members), chain]
            self._chains |= dict.fromkeys(chain, chain)
        else:
            return False
        self._numbers[job] = number
        return True

    def postpone(self) -> None:
        """Delay jobs that aren't needed yet, to shorten chains, tails and buffers' lifetimes."""
        users: dict[Work, list[Work]] = defaultdict(list)
        for work, before in self._after.items():
            for each in before:
                users[each].append(work)
        for job in (each for each in reversed(list(self._after)) if isinstance(each, Job)):
            number, chain = self._numbers[job], self._chains.get(job)
            in_time = (
                self._numbers[x] - (x in self._chains or isinstance(x, TimeLoop))
                for x in users[job]
            )
            last = min(in_time, default=len(self.levels) - 1)
            if last <= number or (chain == [job] and self._after[job]):
                continue
            level = self.levels[number]
            if (
                chain
                and len(chain) > 2
                and not chain_sharding([x for x in chain if x is not job], self._gpu)
            ):
                continue
            (chain or level.tail).remove(job)
            level.chains = [each for each in level.chains if each]
            self._start(job, number + 1 if chain else last)
