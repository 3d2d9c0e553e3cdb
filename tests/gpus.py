"""What `backend="cuda"` is in the tests: a real GPU, a simulated one, or a check of the PTX alone.

The simulated driver, in ../shared/gpu, runs PTX on the CPU. It fails a launch that has a race or a
bad address. `SIMULATED_GPU` chooses the model, and is preferred to a real GPU if it is set.
"""

import ctypes
import functools
import os
import re
import subprocess
import sys

import pytest
from support import SHARED, arrays, assert_close, assert_identical, missing

import dunnock as dn
from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cuda.gpu import Gpu
from dunnock.compiler.cuda.program import compile_graph
from dunnock.runtime.backends import BACKENDS
from dunnock.runtime.cuda import driver
from dunnock.runtime.cuda.backend import CudaBackend
from dunnock.runtime.cuda.code import ptx_of
from dunnock.runtime.executable import ArrayExecutable
from dunnock.runtime.native.backend import HostBackend

T4, RTX_4060, H100 = Gpu(75, 40, 65536), Gpu(89, 24, 101376), Gpu(90, 132, 232448)
_RUN = SHARED / "gpu/simulator/run"


class PtxOnly(ArrayExecutable):
    """Generates a graph's PTX, and gives NumPy's results."""

    def __init__(self, graph):
        super().__init__(graph)
        assert ".entry" in ptx_of(compile_graph(Canonical(graph).graph(), H100))


class PtxOnlyBackend(HostBackend):
    """It lowers loops and linear algebra as the GPU's back end does."""

    has_native_loops, factors_matrices = CudaBackend.has_native_loops, CudaBackend.factors_matrices


@functools.cache
def is_real():
    if "SIMULATED_GPU" in os.environ:
        return False
    try:
        return ctypes.CDLL(driver.LIBRARY).cuInit(0) == 0
    except OSError:
        return False


@functools.cache
def simulator_folder():
    """Where the simulated driver is, after building it if need be; or `None`."""
    if sys.platform != "linux" or not _RUN.exists():
        return None
    found = subprocess.run(["sh", _RUN, "printenv", "LD_LIBRARY_PATH"], capture_output=True)
    return None if found.returncode else found.stdout.decode().strip().partition(":")[0]


def install():
    if is_real():
        return
    if simulator_folder():
        os.environ.setdefault("SIMULATED_GPU", "h100")
        driver.LIBRARY = f"{simulator_folder()}/libcuda.so.1"
    else:
        BACKENDS["cuda"] = PtxOnlyBackend(PtxOnly, proves_updates=False)


def require_driver():
    if "cuda" in BACKENDS:
        missing("a GPU, or the simulated one in ../shared/gpu")


def simulated(**settings):
    """The environment in which another process has the simulated driver."""
    if not simulator_folder():
        missing("the simulated GPU in ../shared/gpu")
    model = os.environ.get("SIMULATED_GPU", "h100")
    return {"LD_LIBRARY_PATH": simulator_folder(), "SIMULATED_GPU": model} | settings


def environment():
    """That in which another process has the GPU that this one has."""
    return {} if is_real() else simulated()


class Meter:
    """What the simulated driver has done since this was made."""

    NAMES = "modules", "graphs", "launches", "waits"

    def __init__(self):
        require_driver()
        if is_real():
            pytest.skip("needs the simulated driver's counts")
        self._library = library = ctypes.CDLL(driver.LIBRARY)
        library.simulated_counts.restype = ctypes.POINTER(ctypes.c_uint64)
        library.simulated_bytes.restype = ctypes.c_uint64
        self._counts, self._bytes = library.simulated_counts()[:4], library.simulated_bytes()

    def __getitem__(self, name):
        if name == "bytes":
            return self._library.simulated_bytes() - self._bytes
        number = self.NAMES.index(name)
        return self._library.simulated_counts()[number] - self._counts[number]


def launches(schedule):
    return len(re.findall(r"^ *launch \d+:", schedule, re.MULTILINE))


def assert_matches_on_gpu(function, *arguments):
    """The simulator runs blocks in a different order each time, which must change no bit."""
    compiled = dn.jit(function, backend="cuda", seed=0)
    ours, oracle = compiled(*arguments), dn.jit(function, backend="numpy", seed=0)(*arguments)
    assert [x.dtype for x in arrays(ours)] == [x.dtype for x in arrays(oracle)]
    assert_close(ours, oracle)
    for _ in range(2):
        assert_identical(compiled(*arguments), ours)
