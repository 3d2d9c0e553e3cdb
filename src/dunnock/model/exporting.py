"""The graphs that a model gives to C and JavaScript programs."""

from __future__ import annotations

from dunnock.compiler.passes.iteration import as_native_loops
from dunnock.compiler.passes.matrices import lower_matrices
from dunnock.formats import objects
from dunnock.formats.objects.report import ExportReport
from dunnock.graph.types import require
from dunnock.model.inference import Inference
from dunnock.network.streaming.blocks import streamed
from dunnock.runtime.staged import require_kernels
from dunnock.system.files import PathLike


def export(
    inference: Inference, path: PathLike, name: str, target: str | None, system: str | None
) -> ExportReport:
    graph, blueprint = lower_matrices(inference.graph, has_kernel=True), inference.blueprint
    require_kernels(as_native_loops(graph), "exported")
    library = objects.begin(path, name, target, system, blueprint)
    library.add_predict(graph)
    try:
        stream = streamed(graph)
        require(not stream.caches, "Attention with no window needs a cache that grows without end.")
    except ValueError as reason:
        library.omit_streaming(str(reason))
    else:
        library.add_stream(stream, None if stream.rates.layouts else streamed(graph, single=True))
    return objects.write(path, library)
