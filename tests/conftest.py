"""With no GPU the kernels run in Triton's interpreter, which must be chosen before Triton is imported."""

import gc
import importlib.util
import os
import tempfile
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

import fusedlinear as fl
import quick_interpreter
from fusedlinear import settings as library_settings
from fusedlinear import winners
from fusedlinear.backends import routes

CUDA = torch.cuda.is_available()
TRITON = importlib.util.find_spec("triton") is not None
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"
    if TRITON:
        quick_interpreter.install()
os.environ.pop("FUSEDLINEAR_BACKEND", None)
os.environ["FUSEDLINEAR_SELF_CHECK"] = "0"  # it would put torch's result in place of a wrong kernel's
_cache = tempfile.TemporaryDirectory()
os.environ["FUSEDLINEAR_CACHE_DIR"] = _cache.name
gc.set_threshold(100_000)  # collections would take most of the interpreter's time
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail, not skip, if there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-cuda") and not (
        CUDA and TRITON and not os.environ.get("TRITON_INTERPRET")
    ):
        raise pytest.UsageError("--require-cuda: this needs a CUDA GPU, Triton, and TRITON_INTERPRET unset")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not CUDA:
        pytest.skip("needs a CUDA GPU")
    if (item.get_closest_marker("kernels") or item.get_closest_marker("machine_code")) and not TRITON:
        pytest.skip("needs Triton, which runs on Linux only")


@pytest.fixture(autouse=True)
def fresh_library():
    torch.manual_seed(0)
    routes.forget()
    winners._loaded.clear()
    library_settings._warned.clear()


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel launched from here on, in order."""
    from fusedlinear.backends.triton.driver import Kernel

    names, first, keep = [], Kernel._first_launch, Kernel._keep

    def counted(kernel, launch):
        def count(*arguments):
            names.append(kernel._function.__name__)
            launch(*arguments)

        return count

    def keep_counting(kernel, *arguments):
        keep(kernel, *arguments)
        kernel.launch = counted(kernel, kernel.launch)

    if CUDA:
        monkeypatch.setattr(Kernel, "_keep", keep_counting)
    else:
        monkeypatch.setattr(Kernel, "_first_launch", lambda kernel, *a: counted(kernel, first)(kernel, *a))
    return names


class Backend(NamedTuple):
    name: str
    device: torch.device


KERNELS = pytest.param(
    Backend("triton", torch.device("cuda" if CUDA else "cpu")), id="triton", marks=pytest.mark.kernels
)
BACKENDS = [pytest.param(Backend("auto", torch.device("cpu")), id="cpu"), KERNELS]
if CUDA:
    BACKENDS.append(
        pytest.param(Backend("auto", torch.device("cuda")), id="auto-cuda", marks=pytest.mark.kernels)
    )


def _using(request):
    chosen = request.param
    launched = request.getfixturevalue("launches") if chosen.name == "triton" else None
    with fl.backend(chosen.name):
        yield chosen
    if launched is not None and not request.node.get_closest_marker("launches_nothing"):
        assert launched, "no kernel ran"


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test on each backend that this machine has. Under `triton` it fails if no kernel ran."""
    yield from _using(request)


@pytest.fixture(params=[KERNELS])
def kernels(request):
    """As `backend`, for tests of the kernels alone."""
    yield from _using(request)


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = previous
