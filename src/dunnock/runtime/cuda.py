"""The CUDA back end: the array evaluator, on the compiler's lowered graph, with CuPy's arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dunnock.compiler.cpu.policy import CpuPolicy
from dunnock.compiler.pipeline import lower
from dunnock.graph.batch import Batch
from dunnock.graph.devices import Namespace, to_host
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph
from dunnock.graph.types import Array
from dunnock.ops.leaves import Constant, Variable
from dunnock.runtime.executable import Executable

_INSTALL = (
    "Install NVIDIA's driver and dunnock's `cuda` extra (`pip install cupy-cuda12x[ctk]`), or use "
    "backend='native'."
)


class CudaExecutable(Executable):
    """A call uploads its arguments and the batch's tables, and downloads its outputs."""

    @staticmethod
    def namespace() -> Namespace:
        try:
            import cupy
        except ImportError as error:
            raise ImportError(f"backend='cuda' needs CuPy. {_INSTALL}") from error
        try:
            problem = "" if cupy.cuda.runtime.getDeviceCount() else "there is none"
        except RuntimeError as error:
            problem = str(error)
        if problem:
            raise RuntimeError(f"backend='cuda' found no GPU ({problem}). {_INSTALL}")
        return cupy

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._xp = xp = self.namespace()
        lowered, self._checks = lower(graph, CpuPolicy(None))
        # What stays on the device is passed in as arguments, so the evaluator doesn't fetch it.
        constants = [node for node in lowered.nodes if isinstance(node.op, Constant)]
        storages = {
            node: node.op.storage for node in lowered.nodes if isinstance(node.op, Variable)
        }
        self._bound = [xp.asarray(node.op.evaluate(Batch(0))) for node in constants]
        self._bound += [storage.array for storage in storages.values()]
        inputs = (*lowered.inputs, *constants, *storages)
        self._lowered = Graph(inputs, lowered.outputs, lowered.updates)

    def _run(self, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        given = [self._xp.asarray(array) for array in (*arguments, *self._bound)]
        fault, *values = evaluate(self._lowered, batch.on(self._xp), given)
        if code := int(fault):
            self._explain(self._checks[-code], batch, arguments)
        count = len(self.graph.outputs)
        outputs = [np.asarray(to_host(value), order="C") for value in values[:count]]
        self._commit(values[count:])
        return outputs
