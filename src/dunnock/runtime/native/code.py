"""A graph's machine code, which every model with that graph shares, in memory and on disk."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from dunnock.compiler.buffers import Home
from dunnock.compiler.canonical import Canonical, Parameter, spelled
from dunnock.compiler.cpu.batching import BatchWords, emit_measure, emit_prepare
from dunnock.compiler.cpu.frame import Entry, Program
from dunnock.compiler.cpu.pipeline import Compiled, compile_graph
from dunnock.compiler.cpu.program import emit_kernel, emit_program, emit_run
from dunnock.compiler.cpu.schedule import Mode, Stage
from dunnock.compiler.llvm.module import Module
from dunnock.compiler.passes.prologue import Prepared
from dunnock.graph.types import Rows
from dunnock.ops.control import Check
from dunnock.ops.leaves import Constant, Variable
from dunnock.runtime.code_cache import cached, key_for
from dunnock.runtime.native import llvm
from dunnock.runtime.native.linking import Emitter, FunctionTable, load_functions, load_module

# Where the first shard's partial results are in the arena, by their type and how they combine.
Partials = dict[tuple[str, str], list[slice]]


@dataclass(frozen=True)
class Manifest:
    """What the runtime must know of a program. Its dicts are keyed by a word of the frame."""

    words: BatchWords
    parameters: dict[int, int]
    constants: dict[int, Constant]
    prepared: dict[int, Prepared]
    checks: list[Check]
    scratch_bytes: int
    row_bytes: int
    sharded_stages: int
    merged_elements: int
    segments: list[Partials]

    @classmethod
    def of(cls, compiled: Compiled) -> Manifest:
        program = compiled.program
        stages, sizes = program.schedule.stages, program.memory.sizes
        leaves = {program.slots[each]: each.leaf.op for each in program.schedule.bound if each.leaf}
        merges = [call for stage in stages if stage.mode is Mode.MERGE for call in stage.calls]
        return cls(
            BatchWords.of(program),
            {word: op.index for word, op in leaves.items() if isinstance(op, Parameter)},
            {word: op for word, op in leaves.items() if isinstance(op, Constant)},
            {word: op for word, op in leaves.items() if isinstance(op, Prepared)},
            compiled.checks,
            sizes.get(Home.SCRATCH, 0),
            sum(size for region, size in sizes.items() if isinstance(region, Rows)),
            sum(stage.mode is Mode.SHARDED for stage in stages),
            sum(call.written[0].type.row_size for call in merges),
            [_partials(program, segment[-1]) for segment in program.schedule.segments],
        )


def _partials(program: Program, stage: Stage) -> Partials:
    found: Partials = defaultdict(list)
    for call in stage.calls if stage.mode is Mode.MERGE else ():
        [buffer], [store] = call.written, call.kernel.stores
        start = program.memory.offsets[buffer]
        found[buffer.type.dtype, str(store.combine)].append(slice(start, start + buffer.row_bytes))
    return found


@dataclass(frozen=True, eq=False)
class Code:
    manifest: Manifest
    functions: FunctionTable

    @classmethod
    def of(cls, compiled: Compiled) -> Code:
        """Optimised code for a program that has no canonical graph, such as a profiled one."""
        names = [entry.name.lower() for entry in Entry]
        return cls(Manifest.of(compiled), load_module(emit(compiled.program), names))


def emit(program: Program) -> Module:
    """The whole program as one module."""
    module = Module(llvm.host())
    emit_program(module, program)
    emit_measure(module, "measure", program)
    emit_prepare(module, "prepare", program)
    return module


class LinkedCode(NamedTuple):
    """Code, the key that finds it in the cache, and what each of its parameters stands for."""

    code: Code
    key: str
    parameters: Sequence[Variable | Constant]


def code_for(canonical: Canonical) -> Code:
    def build() -> tuple[Manifest, FunctionTable]:
        compiled = compile_graph(canonical.graph(), target=llvm.host())
        emitters = _emitters(compiled.program, canonical.key)
        return Manifest.of(compiled), load_functions([*emitters], emitters)

    return cached(llvm.host(), canonical.key, build, Code)


def cached_code(key: str) -> Code:
    """The code of a graph that some process has compiled. Raises `KeyError` if it is gone."""

    def missing() -> NoReturn:
        raise KeyError(key)

    return cached(llvm.host(), key, missing, Code)


def _emitters(program: Program, key: str) -> dict[str, Emitter]:
    """By name, in the order of `Word.FUNCTIONS`. A kernel's name is the same in any program."""

    def name(kind: str, description: str) -> str:
        return f"{kind}_{key_for(llvm.host(), description)[:32]}"

    places = {kernel: place for place, kernel in enumerate(program.kernels, len(Entry))}
    emitters: dict[str, Emitter] = {
        name("measure", key): functools.partial(emit_measure, program=program),
        name("prepare", key): functools.partial(emit_prepare, program=program),
        name("run", key): functools.partial(emit_run, program=program, kernels=places),
    }
    for kernel in places:
        emitter = functools.partial(emit_kernel, kernel=kernel, public=True)
        emitters[name("kernel", repr(spelled(kernel)))] = emitter
    return emitters
