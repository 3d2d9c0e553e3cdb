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
import pickle
import weakref
import zlib
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.compiler.llvm.module import Module, module_text
from dunnock.compiler.llvm.target import Target
from dunnock.graph.types import Array
from dunnock.runtime.code_cache import EvictedError
from dunnock.runtime.native import cache, compile_process, llvm
from dunnock.runtime.native.pool import pool
from dunnock.system.locks import new_lock

Emitter = Callable[[Module, str], None]  # Adds a public function of the given name.
_Sources = dict[str, list[str]]  # By a function's name: its IR, and the declarations it needs.

# In characters of IR. Less than this is optimised sooner than a helper process would start.
_SHORTEST_DRAFT = 40_000
_PIECE = 200_000  # A draft is replaced in pieces of about this size, the first soon.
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
        pieces = list(_pieces({name: x for name, x in self.drafts.items() if name in wanted}))
        texts = [_text(self.target, piece) for piece in pieces]
        results = compile_process.generate_each([llvm.job_for(x, self.target) for x in texts])
        with contextlib.closing(results):
            for piece, text in zip(pieces, texts, strict=True):
                code = next(results, None)
                yield
                code = code or llvm.machine_code(text, self.target)
                self._replace(llvm.Library(code, [*piece]))
                _store(code, [*piece], {})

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
    target, may_draft = llvm.host(), pool.threads > 1
    found = _existing(target, names, may_draft)
    if missing := [name for name in names if name not in found]:
        if emitters is None:
            raise EvictedError(missing[0])
        sources = {name: _source(target, name, emitters[name]) for name in missing}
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
            code, bundled, drafts = pickle.loads(zlib.decompress(entry))
            # Part of a draft may have been optimised by the process that made it.
            wanted = [each for each in bundled if each == name or each not in _bundles]
            alive.append(_loaded(target, code, wanted, {x: drafts[x] for x in wanted if drafts}))
    return {name: bundle for name in names if (bundle := _bundles.get(name))}


def _source(target: Target, name: str, emit: Emitter) -> list[str]:
    emit(module := Module(target), name)
    return module.items


def _compiled(target: Target, sources: _Sources, may_draft: bool) -> _Bundle:
    text = _text(target, sources)
    drafts = sources if may_draft and len(text) >= _SHORTEST_DRAFT else {}
    code = llvm.machine_code(text, target, draft=bool(drafts))
    _store(code, [*sources], drafts)
    return _loaded(target, code, [*sources], drafts)


def _loaded(target: Target, code: bytes, names: Sequence[str], drafts: _Sources) -> _Bundle:
    bundle = _Bundle(target, llvm.Library(code, names), drafts)
    _bundles.update(dict.fromkeys(names, bundle))
    return bundle


def _store(code: bytes, names: Sequence[str], drafts: _Sources) -> None:
    """A draft is kept too, for a program that ends before it has been optimised."""
    aliases = [name + _DRAFT_SUFFIX if drafts else name for name in names]
    entry = zlib.compress(pickle.dumps((code, names, drafts)), 1)
    cache.write(hashlib.sha256(entry).hexdigest(), entry, aliases)


def _text(target: Target, sources: _Sources) -> str:
    return module_text(target, itertools.chain.from_iterable(sources.values()))


def _pieces(sources: _Sources) -> Iterator[_Sources]:
    """The longest functions come first: they are the matmuls, which a draft slows most."""
    sizes = {name: sum(map(len, items)) for name, items in sources.items()}
    piece: _Sources = {}
    for name in sorted(sources, key=lambda name: -sizes[name]):
        if sum(sizes[each] for each in piece) >= _PIECE:
            yield piece
            piece = {}
        piece[name] = sources[name]
    yield piece
