"""What must hold of any file: it is refused by name, or it works. Each check says which."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from golden import cases
from support import arrays

import dunnock as dn
from dunnock.graph.batch import Batch
from dunnock.graph.types import Steps
from dunnock.ops.control import SampleError

# A small file can describe a sound model that is too costly to run here.
_MOST_VALUES = 200_000


def _opened(path: Path, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except dn.FileFormatError as error:
        assert path.name in str(error)
        return None


def check_model(path: Path, *, native: bool) -> str:
    model = _opened(path, lambda: dn.load(path, backend="numpy"))
    if model is None:
        return "refused"
    assert model.summary() and model.inputs and model.get_scaling()
    if _values(model) > _MOST_VALUES:
        return "too large to run"
    if not native:
        _outcome(model)
        return "ran"
    # Rounding can flip a comparison, but hardly in both float types.
    assert _back_ends_agree(path, None) or _back_ends_agree(path, "float64")
    return "compared"


def _values(model: dn.Model) -> int:
    nodes = model.internals.blueprint.graph.nodes
    sources = {node.rows.source for node in nodes if isinstance(node.rows, Steps)}
    batch = Batch(len(cases.LENGTHS), dict.fromkeys(sources, np.array(cases.LENGTHS)))

    def count(node: Any) -> int:
        rows = batch.lengths(node.rows).sum() if isinstance(node.rows, Steps) else batch.samples
        return int(rows + 1) * math.prod(max(extent, 1) for extent in node.type.row_shape)

    return sum(map(count, nodes))


def _outcome(model: dn.Model) -> list[np.ndarray]:
    """The outputs, or none if the model's own checks refuse this batch."""
    try:
        return arrays(model.predict(cases.batch_for(model.inputs)))
    except (SampleError, FloatingPointError):
        return []


def _back_ends_agree(path: Path, dtype: str | None) -> bool:
    models = (dn.load(path, dtype=dtype, backend=backend) for backend in ("native", "numpy"))
    ours, oracle = (_outcome(model.copy(seed=0)) for model in models)
    return len(ours) == len(oracle) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-4, 1e-5, equal_nan=True)
        for a, b in zip(ours, oracle, strict=True)
    )


def check_checkpoint(path: Path, learner: Any) -> str:
    """A refused checkpoint changes nothing, and from any other the run goes on."""
    before = learner.model.get_flat(), learner.updates, learner.model.seed
    if _opened(path, lambda: learner.restore(path) or True) is None:
        after = learner.model.get_flat(), learner.updates, learner.model.seed
        np.testing.assert_equal(after, before)
        return "refused"
    try:
        cases.fit(learner, path)
    except FloatingPointError:
        return "diverged"
    except ValueError as error:
        if not re.search("middle of an epoch|from other data|would be ignored", str(error)):
            raise
        return "from another run"
    return "resumed"
