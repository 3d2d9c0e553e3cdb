"""A graph's machine code, which every model with that graph shares, in memory and on disk."""

from __future__ import annotations

import functools
import hashlib
import pickle
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from dunnock.compiler.buffers import Home
from dunnock.compiler.canonical import Canonical, Parameter
from dunnock.compiler.cpu.batching import BatchWords, emit_batching
from dunnock.compiler.cpu.pipeline import Compiled, compile_graph
from dunnock.compiler.cpu.program import Program, emit_program
from dunnock.compiler.cpu.schedule import Mode, Stage
from dunnock.compiler.llvm.builder import Module
from dunnock.compiler.passes.prologue import Prepared
from dunnock.graph.types import Rows, Type
from dunnock.ops.control import Check
from dunnock.ops.leaves import Constant
from dunnock.runtime.native import cache, llvm
from dunnock.system.recent import Recent
from dunnock.system.version import VERSION

FUNCTIONS = "measure", "prepare", "run"
_SOURCES = "graph", "ops", "autodiff", "compiler", "runtime/native"

# Code lives while a model uses it, and the most recent for longer: a sweep will want it again.
_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_recent: Recent[str, Code] = Recent()

# Where the first shard's partial results are in the arena, by their type and how they combine.
Partials = dict[tuple[str, str], list[slice]]


@dataclass(frozen=True)
class Manifest:
    """All that the runtime must know of a program. Its dicts of words are keyed by the word."""

    words: BatchWords
    parameters: dict[int, int]
    constants: dict[int, Constant]
    prepared: dict[int, Type]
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
            {word: op.type for word, op in leaves.items() if isinstance(op, Prepared)},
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
    library: llvm.Library

    @classmethod
    def of(cls, compiled: Compiled) -> Code:
        """The code of a program that no graph's key stands for, such as a timed one."""
        return cls(Manifest.of(compiled), llvm.load(emit(compiled.program), FUNCTIONS))


def emit(program: Program) -> Module:
    module = Module(llvm.host())
    emit_program(module, program)
    emit_batching(module, program)
    return module


def code_for(canonical: Canonical) -> Code:
    """A graph's code: already loaded, from the cache, or compiled now."""
    key = llvm.cache_key(llvm.host(), _compiler_digest() + canonical.key)
    code = _loaded.get(key)
    if code is None:
        entry = cache.read(key)
        if entry is None:
            compiled = compile_graph(canonical.graph(), target=llvm.host())
            machine_code = llvm.machine_code(str(emit(compiled.program)), llvm.host())
            cache.write(key, entry := pickle.dumps((Manifest.of(compiled), machine_code)))
        manifest, machine_code = pickle.loads(entry)
        code = _loaded[key] = Code(manifest, llvm.Library(machine_code, FUNCTIONS))
    _recent.pop(key, None)
    _recent[key] = code
    return code


@functools.cache
def _compiler_digest() -> str:
    """Changes with the compiler's source, since an install from git keeps its version number."""
    digest, package = hashlib.sha256(VERSION.encode()), Path(__file__).parents[2]
    for folder in _SOURCES:
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
