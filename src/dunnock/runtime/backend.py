"""What a back end does: it holds variables, and compiles, explains and profiles graphs."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence

from dunnock.compiler.passes.iteration import as_native_loops, as_scans
from dunnock.compiler.passes.matrices import lower_matrices
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Array
from dunnock.runtime.executable import Executable
from dunnock.runtime.profile import Profile
from dunnock.runtime.staged import Compiler, compile_in_stages, require_kernels


class Backend(abc.ABC):
    queues_calls = False  # Whether its executables can `start` a call asynchronously.
    # Whether a step should bound its updates by interval arithmetic, not test each for NaN.
    proves_updates = False
    factors_matrices = False  # Whether it has a kernel for matrices that are too large to unroll.
    has_native_loops = False  # Whether its code can hold any loop, and not only a scan.

    def allocate(self, values: Array) -> Array:
        """A variable's storage. On a device, it supports only `np.asarray` and `[...] =`."""
        return values

    def lower(self, graph: Graph, *, distributed: bool = False) -> Graph:
        """The graph in the ops that this back end runs best. MPI ranks meet only in Python."""
        graph = lower_matrices(graph, has_kernel=self.factors_matrices)
        return (as_native_loops if self.has_native_loops and not distributed else as_scans)(graph)

    def executable_for(self, graph: Graph, *, distributed: bool = False) -> Executable:
        lower = functools.partial(self.lower, distributed=distributed)
        compile = functools.partial(self.compile, distributed=distributed)
        return compile_in_stages(graph, Compiler(lower, compile))

    @abc.abstractmethod
    def compile(self, graph: Graph, *, distributed: bool = False) -> Executable:
        """If `distributed`, its calls will be on the parts of a batch that MPI ranks have."""

    @abc.abstractmethod
    def forms(self, graph: Graph) -> dict[str, Callable[[], object]]:
        """For each form that `explain` offers, a function that gives that compiler stage."""

    @abc.abstractmethod
    def profile(
        self, graph: Graph, batch: Batch, arguments: Sequence[Array], seconds: float
    ) -> Profile:
        """The medians over calls that take about `seconds` in all. No call's updates are kept."""

    def explain(self, graph: Graph, form: str) -> str:
        if form == "graph":
            return format_graph(graph)
        require_kernels(graph, "explained, except as a graph")
        forms = self.forms(graph)
        if form not in forms:
            raise ValueError(f"The form is one of graph, {', '.join(forms)}; not {form!r}.")
        return str(forms[form]())
