"""Runs a parsed file on its own arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers, cast
from dunnock.formats.importing.element_types import is_narrow
from dunnock.formats.onnx.imports.parsing import File, Port
from dunnock.formats.onnx.running.executor import Executor
from dunnock.formats.onnx.running.flow import Flow
from dunnock.formats.onnx.running.library import Library
from dunnock.formats.onnx.running.patterns import Values
from dunnock.graph.types import Array, ShapeError, require
from dunnock.runtime.profile import Profile
from dunnock.system.locks import new_lock

_MOST_SHORTCUTS = 16
_Names = tuple[str, ...]


class Engine:
    """Imports, compiles and runs a file. A call uses at most `threads`, if that is given."""

    def __init__(self, file: File, backend: str = "native", threads: int | None = None) -> None:
        if not file.graph.supported_outputs:
            file.require_supported(file.graph.outputs)
        self._file, self._library = file, Library(file, backend, threads)
        self._outputs = tuple(file.graph.outputs)
        self._ports = file.ports
        self._conversions, self._lock = _output_conversions(file), new_lock()
        self._executors: dict[tuple[_Names, frozenset[str]], Executor] = {}
        self._shortcuts: dict[_Names | None, list[Callable[[Any], Any]]] = {}
        # This reads the weights now, while their files are sure to exist. An error waits for a call
        # that needs the output at fault.
        with contextlib.suppress(ValueError):
            self._executor({x.name: None for x in file.inputs}, None)

    def run(self, feed: Mapping[str, Any], output_names: Sequence[str] | None = None) -> list[Any]:
        """The outputs named, or all of them, for a dict with an array for each input."""
        wanted = None
        if output_names:
            if isinstance(output_names, str):
                raise ShapeError(f"The outputs are a list of names, not {output_names!r}.")
            wanted = tuple(output_names)
        for attempt in self._shortcuts.get(wanted, ()):
            if (outputs := attempt(feed)) is not None:
                break
        else:
            executor = self._executor(feed, wanted)
            outputs = executor(self._checked(feed))
            self._shortcuts[wanted] = executor.shortcuts()[:_MOST_SHORTCUTS]
        if not self._conversions:
            return outputs
        pairs = zip(wanted or self._outputs, outputs, strict=True)
        return [self._conversions[name](y) if name in self._conversions else y for name, y in pairs]

    def profile(self, feed: Mapping[str, Any], *, seconds: float) -> Profile:
        """A profile of the first program that a call runs, at exactly this feed's shapes."""
        values = self._checked(feed)
        program = self._library.imported(self._executor(feed, None).exact_request(values))
        if program is None:
            raise ValueError("The file starts with an op that isn't compiled.")
        return program.function.profile(program.arguments(values, 1), seconds=seconds)

    def _executor(self, feed: Mapping[str, Any], wanted: _Names | None) -> Executor:
        outputs = wanted or self._outputs
        key = outputs, frozenset(feed if isinstance(feed, Mapping) else [""])
        if key not in self._executors:
            with self._lock:
                self._executors.setdefault(key, self._new_executor(feed, outputs))
        return self._executors[key]

    def _new_executor(self, feed: Mapping[str, Any], outputs: _Names) -> Executor:
        graph, needed = self._file.graph, [x.name for x in self._file.inputs]
        for name in outputs:
            require(name in graph.outputs, f"There is no output {name!r}, only {graph.outputs}.")
        require(
            isinstance(feed, Mapping) and set(needed) <= set(feed) <= set(self._ports),
            f"Expected a dict with the inputs {needed}, got "
            + (f"{list(feed)}." if isinstance(feed, Mapping) else f"a {type(feed).__name__}."),
        )
        self._file.require_supported(outputs)
        flow = Flow(graph, inputs := sorted(feed), outputs)
        convolves = any("Conv" in node.label for node in flow.nodes)
        images = convolves and any(_is_open_image(self._ports[name]) for name in inputs)
        return Executor(flow, self._library, repr((inputs, outputs)), images=images)

    def _checked(self, feed: Mapping[str, Any]) -> Values:
        values = {}
        for name, given in feed.items():
            port = self._ports[name]
            is_ready = type(given) is np.ndarray and given.dtype == port.file_dtype
            values[name] = x = given if is_ready else _as_array(given, port)
            if x.shape != port.extents:
                port.require_fits(x.shape)
        return values


def _as_array(x: Any, port: Port) -> Array:
    label, held = f"input {port.name!r}", port.dtype
    # NumPy has no bfloat16 of its own, and doesn't count the onnx package's among its floats.
    x = x.astype("float32") if isinstance(x, np.ndarray) and x.dtype.name == "bfloat16" else x
    return cast(as_numbers(x, label), held, label).astype(port.file_dtype)


def _is_open_image(port: Port) -> bool:
    extents = port.extents or ()
    return len(extents) >= 4 and sum(isinstance(n, str) for n in extents[1:]) >= 2


def _output_conversions(file: File) -> dict[str, Callable[[Any], Any]]:
    """A conversion for each output that has a narrow element type, or is a ZipMap's dicts."""
    narrow = [y for y in file.graph.output_ports if is_narrow(y.element_type)]
    casts = {y.name: functools.partial(np.asarray, dtype=y.file_dtype) for y in narrow}
    maps = {}
    for node in file.graph.nodes:
        operator = node.operator
        if operator.op_type == "ZipMap" and node.attributes:
            maps[operator.output[0]] = functools.partial(_zipped, *node.attributes.values())
        elif operator.op_type == "Identity" and operator.input[0] in maps:
            maps[operator.output[0]] = maps[operator.input[0]]
    return {**casts, **maps}


def _zipped(labels: Sequence[Any], rows: Array) -> list[dict[Any, float]]:
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(rows).tolist()]
