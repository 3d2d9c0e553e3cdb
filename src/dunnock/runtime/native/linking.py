"""Functions that are compiled once, whichever programs use them, and are called through tables.

A function's name is a digest of what it computes. Those that a new program lacks are compiled
together, as a *bundle*, since each object file costs a link and pages of its own. The cache finds
a bundle by any of its names.

Most of LLVM's time goes into optimising. So where there is a thread to spare, a bundle starts as
a *draft*, which is not optimised. A helper process then compiles it again, and each new address
is written into the tables, even during a call.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import pickle
import threading
import weakref
import zlib
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.compiler.llvm.module import Module, module_text
from dunnock.compiler.llvm.target import Target
from dunnock.graph.types import Array
from dunnock.runtime.code_cache import EvictedError
from dunnock.runtime.native import cache, compile_process, llvm
from dunnock.runtime.native.drafts import compile_drafts
from dunnock.runtime.native.pool import pool
from dunnock.system.locks import new_lock

Emitter = Callable[[Module, str], None]  # Adds a public function of the given name.
_Sources = dict[str, list[str]]  # By a function's name: its IR, and the declarations it needs.

# Functions are compiled in pieces of at least so many characters of IR. Less than a draft's piece
# is optimised at once, which is quicker than starting a helper process.
_DRAFT_PIECE, _OPTIMISED_PIECE = 40_000, 200_000
_DRAFT_SUFFIX = "-draft"

_bundles: weakref.WeakValueDictionary[str, _Bundle] = weakref.WeakValueDictionary()
_lock = new_lock()


class _Bundle:
    """`drafts` has the source of each function that has yet to be optimised."""

    def __init__(self, target: Target, library: llvm.Library, drafts: _Sources) -> None:
        self.target, self.drafts = target, drafts
        self._libraries = [library]  # None is ever dropped, since a call may be inside a draft.
        self._addresses = dict(library)
        self._bindings: list[tuple[str, Array, int]] = []  # Where drafts' addresses were written.

    def bind(self, name: str, table: Array, place: int) -> None:
        with _lock:
            table[place] = self._addresses[name]
            if name in self.drafts:
                self._bindings.append((name, table, place))

    def optimise(self, wanted: Container[str]) -> Iterator[None]:
        drafts = [(name, source) for name, source in self.drafts.items() if name in wanted]
        # The longest come first: they are the matmuls, which a draft slows most.
        drafts.sort(key=lambda draft: -_length(draft[1]))
        pieces = list(_pieces(drafts, _OPTIMISED_PIECE))
        texts, processor = [_text(self.target, x) for x in pieces], llvm.processor_of(self.target)
        results = compile_process.generate_each([(text, processor, False) for text in texts])
        with contextlib.closing(results):
            for piece, text in zip(pieces, texts, strict=True):
                code = next(results, None)
                yield
                code = code or llvm.machine_code(text, self.target)
                self._replace(llvm.Library([code], [*piece]))
                _store([code], [*piece], {})

    def _replace(self, library: llvm.Library) -> None:
        with _lock:
            self._libraries.append(library)
            self._addresses |= library
            self.drafts = {name: x for name, x in self.drafts.items() if name not in library}
            for name, table, place in self._bindings:
                table[place] = self._addresses[name]
            self._bindings = [each for each in self._bindings if each[0] in self.drafts]


class FunctionTable:
    """The addresses of some functions. It keeps their code alive, and is pickled as their names."""

    def __init__(self, bundles: Mapping[str, _Bundle]) -> None:
        self._bundles, self.addresses = bundles, np.zeros(len(bundles), "int64")
        for place, (name, bundle) in enumerate(bundles.items()):
            bundle.bind(name, self.addresses, place)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_functions, ([*self._bundles],)

    @property
    def has_drafts(self) -> bool:
        return any(name in bundle.drafts for name, bundle in self._bundles.items())

    def optimise(self) -> Generator[None, None, None]:
        """Replace its drafts. It yields wherever it may be stopped."""
        for name, bundle in self._bundles.items():
            if name in bundle.drafts:
                yield from bundle.optimise(self._bundles)


def load_functions(
    names: Sequence[str], emitters: Mapping[str, Emitter] | None = None
) -> FunctionTable:
    """Functions that are neither loaded nor cached are compiled, if they have `emitters`."""
    # Once the main thread has ended, Python starts no others.
    target, may_draft = llvm.host(), pool.threads > 1 and threading.main_thread().is_alive()
    found = _existing(target, names, may_draft)
    if missing := [name for name in names if name not in found]:
        if emitters is None:
            raise EvictedError(missing[0])
        sources = ((name, _source(target, name, emitters[name])) for name in missing)
        found |= dict.fromkeys(missing, _compiled(target, sources, may_draft))
    return FunctionTable({name: found[name] for name in names})


def load_module(module: Module, names: Sequence[str]) -> FunctionTable:
    """A whole module's functions, optimised at once, and shared with no other."""
    return FunctionTable(dict.fromkeys(names, _Bundle(module.target, llvm.load(module, names), {})))


def _existing(target: Target, names: Sequence[str], may_draft: bool) -> dict[str, _Bundle]:
    """The bundles that have any of these functions, from memory or else from the cache."""
    alive = []  # `_bundles` is weak, and nothing else refers to these yet.
    for suffix, name in itertools.product(["", _DRAFT_SUFFIX] if may_draft else [""], names):
        if name not in _bundles and (entry := cache.read(name + suffix)):
            objects, bundled, drafts = pickle.loads(zlib.decompress(entry))
            # Part of a draft may have been optimised by the process that made it.
            wanted = [each for each in bundled if each == name or each not in _bundles]
            alive.append(_loaded(target, objects, wanted, {x: drafts[x] for x in wanted if drafts}))
    return {name: bundle for name in names if (bundle := _bundles.get(name))}


def _source(target: Target, name: str, emit: Emitter) -> list[str]:
    emit(module := Module(target), name)
    return module.items


def _compiled(target: Target, sources: Iterable[tuple[str, list[str]]], may_draft: bool) -> _Bundle:
    """`sources` are written as they are read, so the first drafts compile meanwhile."""
    pieces = _pieces(sources, _DRAFT_PIECE if may_draft else math.inf)
    first, drafts = next(pieces), {}

    def text_of_draft(piece: _Sources) -> str:
        drafts.update(piece)
        return _text(target, piece)

    if may_draft and sum(map(_length, first.values())) >= _DRAFT_PIECE:
        texts = map(text_of_draft, itertools.chain([first], pieces))
        objects = compile_drafts(texts, target, pool.threads)
    else:
        objects = [llvm.machine_code(_text(target, first), target)]
    names = [*(drafts or first)]
    _store(objects, names, drafts)
    return _loaded(target, objects, names, drafts)


def _loaded(target: Target, objects: list[bytes], names: list[str], drafts: _Sources) -> _Bundle:
    bundle = _Bundle(target, llvm.Library(objects, names), drafts)
    _bundles.update(dict.fromkeys(names, bundle))
    return bundle


def _store(objects: list[bytes], names: list[str], drafts: _Sources) -> None:
    """A draft is kept too, for a program that ends before it has been optimised."""
    aliases = [name + _DRAFT_SUFFIX if drafts else name for name in names]
    entry = zlib.compress(pickle.dumps((objects, names, drafts)), 1)
    cache.write(hashlib.sha256(entry).hexdigest(), entry, aliases)


def _text(target: Target, sources: _Sources) -> str:
    return module_text(target, itertools.chain.from_iterable(sources.values()))


def _length(source: list[str]) -> int:
    return sum(map(len, source))


def _pieces(sources: Iterable[tuple[str, list[str]]], least: float) -> Iterator[_Sources]:
    piece, length = {}, 0
    for name, source in sources:
        piece[name], length = source, length + _length(source)
        if length >= least:
            yield piece
            piece, length = {}, 0
    if piece:
        yield piece
