import os
import signal
import weakref
from types import SimpleNamespace

import gpus
import hypothesis
import numpy as np
import pytest
from guarded import GuardedExecutable

import dunnock as dn
from dunnock.runtime import code_cache
from dunnock.runtime.backends import BACKENDS, backend_named
from dunnock.runtime.executable import ArrayExecutable, Executable
from dunnock.runtime.native import cpython, linking, llvm, workspace
from dunnock.runtime.native.backend import HostBackend
from dunnock.runtime.native.background import background
from dunnock.system.bounded_cache import BoundedCache

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow-calls", action="store_true", help="make every call through ctypes")
    parser.addoption("--drafts", action="store_true", help="never optimise a graph's code")
    parser.addoption("--cuda-by-default", action="store_true", help="use it in place of native")


def pytest_configure(config):
    # The workers already fill the cores, and a pool's idle threads spin.
    for library in ("DUNNOCK", "OMP_NUM", "OPENBLAS_NUM"):
        os.environ.setdefault(f"{library}_THREADS", "1")
    # A shell starts its background jobs with Ctrl-C ignored, and many tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    BACKENDS["guarded"] = HostBackend(GuardedExecutable)
    gpus.install()
    if config.getoption("slow_calls"):
        cpython.api = lambda: None
    if config.getoption("drafts"):
        linking.pool, linking._DRAFT_PIECE = SimpleNamespace(threads=2), 1
        background.submit = lambda owner, task: None
    if config.getoption("cuda_by_default"):
        BACKENDS["native"] = backend_named("cuda")


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    """Tests leave the user's cache alone. Setting DUNNOCK_CACHE keeps code between runs."""
    os.environ.setdefault("DUNNOCK_CACHE", str(tmp_path_factory.mktemp("code")))


@pytest.fixture(autouse=True)
def one_thread():
    dn.set_threads(1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[128, 256, 512])
def vector_bits(request):
    with llvm.vector_bits(request.param):
        yield request.param


@pytest.fixture
def always_shard(monkeypatch):
    """Use every thread that `dn.set_threads` allows, however small the work."""
    monkeypatch.setattr(workspace, "THREAD_WORK", 0)
    monkeypatch.setattr(workspace, "_MERGE_WORK", 0)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty code cache, and the IR of each compilation that this process then waits for."""
    monkeypatch.setenv("DUNNOCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(code_cache, "_loaded", weakref.WeakValueDictionary())
    monkeypatch.setattr(code_cache, "_recent", BoundedCache(0))
    monkeypatch.setattr(linking, "_bundles", weakref.WeakValueDictionary())
    monkeypatch.setattr(cpython, "api", lambda: None)  # The entry is a compilation of its own.
    sources, machine_code, compile_drafts = [], llvm.machine_code, linking.compile_drafts

    def optimising(source, *arguments, **options):
        sources.append(source)
        return machine_code(source, *arguments, **options)

    def drafting(pieces, *arguments):
        sources.append("".join(pieces := list(pieces)))
        return compile_drafts(pieces, *arguments)

    monkeypatch.setattr(llvm, "machine_code", optimising)
    monkeypatch.setattr(linking, "compile_drafts", drafting)
    return sources


@pytest.fixture
def executables(monkeypatch):
    """What the test has compiled so far, in order."""
    made, initialise = [], Executable.__init__

    def recording(self, graph):
        made.append(self)
        initialise(self, graph)

    monkeypatch.setattr(Executable, "__init__", recording)
    return made


@pytest.fixture
def updates(monkeypatch):
    """The batch and the arguments of each call that has updated a model on the NumPy back end."""
    seen, call = [], ArrayExecutable.__call__

    def recording(self, batch, *arguments):
        if self.graph.updates:
            seen.append((batch, *map(np.copy, arguments)))
        return call(self, batch, *arguments)

    monkeypatch.setattr(ArrayExecutable, "__call__", recording)
    return seen


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
        if item.path.parent.name == "gpu" or any(x == "cuda" for x in parameters if type(x) is str):
            item.add_marker(pytest.mark.gpu)
