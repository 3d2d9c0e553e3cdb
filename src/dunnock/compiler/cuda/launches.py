"""Horizontal fusion: a level becomes one kernel, in which each task has a range of the blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dunnock.compiler.cuda.builder import GpuBuilder, GpuModule
from dunnock.compiler.cuda.indices import div_mod
from dunnock.compiler.cuda.tasks import Argument, Task, TaskCode
from dunnock.compiler.llvm.builder import INT32, INT64, POINTER, VOID, Index, Pointer, Value
from dunnock.graph.types import Rows

_MOST_PARAMETERS = 512  # A kernel's parameters take at most 4 KiB.


class BlockCount(NamedTuple):
    """A kernel parameter: the number of blocks for each of `tasks` tasks with the same code."""

    code: TaskCode
    rows: Rows | None
    tasks: int


@dataclass(frozen=True, eq=False)
class Launch:
    """`words` are the kernel's parameters. If `in_memory`, they are too many, so go by address."""

    kernel: str
    shared_bytes: int
    words: Sequence[BlockCount | Argument]
    in_memory: bool
    tasks: Sequence[Task]
    tail: Task | None


class _Group(NamedTuple):
    """Tasks with the same code. `blocks` and `arguments` are indices into the launch's words.

    `arguments` are the first task's. Those that `differ` between tasks are `len(differ)` words
    further on for each later task.
    """

    code: TaskCode
    tasks: int
    blocks: int
    arguments: tuple[int, ...]
    differ: frozenset[int]


class _KernelSpec(NamedTuple):
    """The tail runs after the first `awaited` groups. The word `tickets` points to its counter."""

    groups: tuple[_Group, ...]
    awaited: int
    tail: _Group | None
    tickets: int
    words: int


class LaunchEmitter:
    """Adds kernels to a module. Identical tasks, and identical launches, share their code."""

    def __init__(self, module: GpuModule, tickets: Argument) -> None:
        self._module, self._tickets = module, tickets
        self._functions: dict[TaskCode, tuple[str, int]] = {}
        self._kernels: dict[_KernelSpec, tuple[str, int]] = {}

    def of(self, awaited: Sequence[Task], others: Sequence[Task], tail: Task | None) -> Launch:
        """A launch whose `tail` runs once the `awaited` tasks have ended."""
        words = _ParameterList()
        first, rest = (words.groups(tasks) for tasks in (awaited, others))
        last = words.group([tail], blocks=-1) if tail else None
        tickets = words.shared(self._tickets) if tail else -1
        kernel = _KernelSpec((*first, *rest), len(first), last, tickets, len(words.all))
        if kernel not in self._kernels:
            self._kernels[kernel] = self._emit(kernel)
        in_memory = kernel.words > _MOST_PARAMETERS
        return Launch(*self._kernels[kernel], words.all, in_memory, [*awaited, *others], tail)

    def _emit(self, kernel: _KernelSpec) -> tuple[str, int]:
        name, in_memory = f"launch{len(self._kernels)}", kernel.words > _MOST_PARAMETERS
        at_once = min(group.code.blocks_at_once for group in kernel.groups)
        with self._module.kernel(name, 1 if in_memory else kernel.words, at_once) as code:
            words = Pointer(code.parameters[0], INT64)
            words = Pointer(code.address_in(words), INT64) if in_memory else words
            block = code.intrinsic("nvvm.read.ptx.sreg.ctaid.x", INT32)
            starts: list[Index] = [0]
            for group in kernel.groups:
                each = words[group.blocks].convert("i32")
                with code.when((block - starts[-1]).within(each * group.tasks)):
                    own = block - starts[-1]
                    self._call(
                        code, words, group, *(div_mod(own, each) if group.tasks > 1 else (0, own))
                    )
                starts.append(starts[-1] + each * group.tasks)
            if kernel.tail:
                awaited = code.index(starts[kernel.awaited])
                tickets = Pointer(code.address_in(words + kernel.tickets), INT32)
                with code.when(block < awaited), code.when(code.finishes_last(tickets, awaited)):
                    self._call(code, words, kernel.tail, 0, 0)
        return name, code.shared_bytes

    def _call(
        self, code: GpuBuilder, words: Pointer, group: _Group, task: Index, block: Index
    ) -> None:
        if group.code not in self._functions:
            name, count = f"task{len(self._functions)}", len(group.arguments)
            with self._module.inlined(name, INT32, *[POINTER] * count) as body:
                group.code.emit(body, body.parameters[0], body.parameters[1:])
            self._functions[group.code] = name, body.shared_bytes
        name, shared_bytes = self._functions[group.code]
        own = words + task * len(group.differ)
        addresses: dict[int, Value] = {
            word: code.address_in((own if word in group.differ else words) + word)
            for word in dict.fromkeys(group.arguments)
        }
        code.call(name, VOID, code.index(block), *(addresses[word] for word in group.arguments))
        code.shared_bytes = max(code.shared_bytes, shared_bytes)


class _ParameterList:
    """A launch's parameters. An address that all of a group's tasks have is passed once."""

    def __init__(self) -> None:
        self.all: list[BlockCount | Argument] = []
        self._shared: dict[Argument, int] = {}

    def shared(self, argument: Argument) -> int:
        if argument not in self._shared:
            self._shared[argument] = len(self.all)
            self.all.append(argument)
        return self._shared[argument]

    def groups(self, tasks: Sequence[Task]) -> list[_Group]:
        equal: dict[tuple[TaskCode, Rows | None], list[Task]] = defaultdict(list)
        for task in tasks:
            equal[task.code, task.rows].append(task)
        groups = []
        for (code, rows), members in equal.items():
            self.all.append(BlockCount(code, rows, len(members)))
            groups.append(self.group(members, blocks=len(self.all) - 1))
        return groups

    def group(self, tasks: Sequence[Task], blocks: int) -> _Group:
        columns = list(zip(*(task.arguments for task in tasks), strict=True))
        words = {each: self.shared(each[0]) for each in columns if len(set(each)) == 1}
        differing = [each for each in dict.fromkeys(columns) if each not in words]
        words |= {each: len(self.all) + number for number, each in enumerate(differing)}
        self.all += [argument for row in zip(*differing, strict=True) for argument in row]
        differ = frozenset(words[each] for each in differing)
        return _Group(
            tasks[0].code, len(tasks), blocks, tuple(map(words.__getitem__, columns)), differ
        )
