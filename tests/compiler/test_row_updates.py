"""Updates of some rows of a variable, which generated code makes in place."""

import numpy as np
import pytest
from support import assert_identical

import dunnock as dn
from dunnock.data.fields import Field
from dunnock.graph.types import Samples, Type
from dunnock.ops import control
from dunnock.ops.indexing import Take
from dunnock.ops.updates import rows_update
from dunnock.runtime.backends import backend_named
from dunnock.runtime.function import Function
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import new_lock


@pytest.mark.parametrize("backend", ["native", "guarded", "numpy", "cuda"])
@pytest.mark.parametrize("rows", [4, Samples()])
def test_only_the_rows_named_change_and_only_if_no_check_fails(rows, backend, always_shard, rng):
    dn.set_threads(2)
    expected = rng.standard_normal((1000, 19), np.float32)
    variables = Variables(new_lock(), backend_named(backend).allocate)
    table = variables.add("table", expected, "float32")
    signature = Signature((Field("ids", Type("int32", (rows,))),))

    def body(_, ids):
        ids = control.check(ids, ids != 13, "Not {}")
        return Traced((), [rows_update(table, ids, Take(0)(table, ids + 1) + 1)])

    function = Function(lambda ids: (signature, [ids]), body, "float32", backend)
    for _ in range(3):
        function(np.int32([6, 5, -1, 1000]))
        expected[[6, 5]] = expected[[7, 6]] + 1
    with pytest.raises(ValueError, match="Not 13"):
        function(np.int32([1, 2, 13, 3]))
    assert_identical(variables.get()["table"], expected)
    if backend == "native":
        assert function.variant(signature).executable.code.manifest.scratch_bytes < 2000
