"""ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.onnx.files import NotOnnxError
from dunnock.formats.onnx.imports.parsing import File
from dunnock.formats.onnx.running.engine import Engine
from dunnock.onnx import errors
from dunnock.onnx.binding import IOBinding, OrtValue
from dunnock.onnx.descriptions import ModelMetadata, NodeArg, described
from dunnock.onnx.options import SessionOptions
from dunnock.onnx.providers import CPU, CUDA, backend_for
from dunnock.ops.control import SampleError
from dunnock.runtime.backends import backend_named
from dunnock.system.files import PathLike, write_atomically


class InferenceSession:
    """Runs an ONNX file, given as a path or as bytes, as ONNX Runtime's class of this name does.

    The first of `providers` that is available decides the back end, unless `backend` names
    another than "native". "CUDAExecutionProvider" is "cuda", on the GPU of its `device_id`.
    """

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        backend: str = "native",
        **hints: Any,
    ) -> None:
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        self._model_path = None if isinstance(source, bytes) else str(source)
        self._options = sess_options or SessionOptions()
        threads = getattr(self._options, "intra_op_num_threads", 0)
        if not isinstance(threads, numbers.Integral):
            raise errors.InvalidArgument(f"intra_op_num_threads can't be {threads!r}.")
        self._threads = max(int(threads), 0) or None
        with self._opening():
            self._file = File(source)
        self._start(backend_for(providers, provider_options) if backend == "native" else backend)
        graph, stored = self._file.model.graph, self._file.graph.stored
        self._inputs = [described(x) for x in graph.input if x.name not in stored]
        self._outputs = [*map(described, graph.output)]
        if copy := getattr(self._options, "optimized_model_filepath", ""):
            write_atomically(copy, source if isinstance(source, bytes) else source.read_bytes())

    def _start(self, backend: str) -> None:
        backend_named(backend)  # If this fails, the file is not at fault.
        with self._opening():
            self._engine = Engine(self._file, backend, self._threads)
        self._backend = backend

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise errors.NoSuchFile(error.errno, error.strerror, error.filename) from None
        except ValueError as error:
            kind = (
                errors.InvalidProtobuf if isinstance(error, NotOnnxError) else errors.InvalidGraph
            )
            name = self._model_path or "the bytes"
            raise kind(f"Can't use {name} as an ONNX model. {error}") from None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs named, or all of them, for a dict with an array for each input."""
        if run_options is not None and getattr(run_options, "terminate", False):
            raise errors.Fail("The run was ended, because its options have `terminate` set.")
        try:
            return self._engine.run(input_feed, output_names)
        except ValueError as error:
            is_invalid = isinstance(error, SampleError) or not self._fits(output_names, input_feed)
            raise (errors.InvalidArgument if is_invalid else errors.Fail)(str(error)) from error

    def _fits(self, outputs: Any, feed: Any) -> bool:
        """Whether the arguments of a run are as the file declares them."""
        try:
            for name, x in feed.items():
                self._file.ports[name].require_fits(np.shape(x))
        except (AttributeError, KeyError, ValueError):
            return False
        known = not isinstance(outputs, str) and {*(outputs or ())} <= {*self._file.graph.outputs}
        return known and all(x.name in feed for x in self._inputs)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        """As `run`, from values to values."""
        feed = {name: np.asarray(x) for name, x in input_dict_ort_values.items()}
        return [*map(OrtValue, self.run(output_names, feed, run_options))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error's text)`."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:  # The callback is the only way to report it.
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """An empty binding, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on a binding's inputs, and leave the outputs with it."""
        if not iobinding.outputs:
            raise errors.InvalidArgument("No output is bound.")
        arrays, results = self.run(list(iobinding.outputs), iobinding.inputs, run_options), []
        for target, y in zip(iobinding.outputs.values(), arrays, strict=True):
            if isinstance(target, OrtValue):
                target.update_inplace(y)
            results.append(target if isinstance(target, OrtValue) else OrtValue(y, target))
        iobinding.results = results

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a feed must have."""
        return list(self._inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, which a feed may replace."""
        stored = self._file.graph.stored
        return [described(x) for x in self._file.model.graph.input if x.name in stored]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run(None, feed)` gives them."""
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """The file's own description, and its metadata."""
        m = self._file.model
        about = m.producer_name, m.graph.name, m.domain, m.doc_string, m.model_version
        return ModelMetadata(*about, dict(self._file.properties), m.graph.doc_string)

    def get_session_options(self) -> Any:
        """The options that it was made with."""
        return self._options

    def get_providers(self) -> list[str]:
        """The provider in use, and then the CPU's if that is another."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options that have an effect, by provider."""
        kind, _, device = self._backend.partition(":")
        return {CUDA: {"device_id": device or "0"}, CPU: {}} if kind == "cuda" else {CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Choose the back end again."""
        if (backend := backend_for(providers, provider_options)) != self._backend:
            self._start(backend)

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never tried on another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The empty string, since no profile is written."""
        return ""
