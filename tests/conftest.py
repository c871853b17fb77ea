"""The kernels run on the GPU; or with none, in Triton's interpreter; or with `--emulate`, in the emulator.

The choice is made once for a process, before Triton is imported.
"""

import gc
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

import fusedlinear as fl
import machine_code
import quick_interpreter
from emulator import EmulatedGpu
from fusedlinear.runtime import routes, support
from fusedlinear.runtime import settings as library_settings
from fusedlinear.tuning import winners
from support import interpreted

CUDA = torch.cuda.is_available()
EMULATOR = pytest.StashKey[EmulatedGpu]()
TRITON = importlib.util.find_spec("triton") is not None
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
    parser.addoption(
        "--emulate",
        choices=["h100", "a100"],
        help="compile the kernels for this GPU, and run them in the emulator",
    )


def pytest_configure(config):
    if config.getoption("--require-cuda") and not (
        CUDA and TRITON and not os.environ.get("TRITON_INTERPRET")
    ):
        raise pytest.UsageError("--require-cuda: this needs a CUDA GPU, Triton, and TRITON_INTERPRET unset")
    if gpu := config.getoption("--emulate"):
        if CUDA:
            raise pytest.UsageError("--emulate: hide the real GPU first, with CUDA_VISIBLE_DEVICES=''")
        if not (TRITON and shutil.which("cc")):
            raise pytest.UsageError("--emulate: this needs Triton and a C compiler")
        os.environ.pop("TRITON_INTERPRET", None)
        config.stash[EMULATOR] = EmulatedGpu(gpu)
    elif not CUDA:
        os.environ["TRITON_INTERPRET"] = "1"
        if TRITON:
            quick_interpreter.install()


def pytest_collection_finish(session):
    if EMULATOR in session.config.stash:
        session.config.stash[EMULATOR].skip_old_objects()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not CUDA:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("compiled") and interpreted():
        pytest.skip("needs a CUDA GPU or --emulate")
    if (item.get_closest_marker("kernels") or item.get_closest_marker("machine_code")) and not TRITON:
        pytest.skip("needs Triton, which runs on Linux only")


@pytest.fixture(autouse=True)
def fresh_library():
    torch.manual_seed(0)
    routes.forget()
    winners._loaded.clear()
    library_settings._warned.clear()


@pytest.fixture(autouse=True)
def scan_hopper_kernels():
    """Fails a test that loads a kernel of ours with the mark of the Hopper assembler's fault."""
    if not TRITON or interpreted():
        yield
        return
    from triton import knobs

    faults = []

    def scan(module, function, name, files, *_):
        ptx, cubin = (Path(files[f"{name}.{kind}"]).read_bytes() for kind in ("ptx", "cubin"))
        if b".target sm_90" in ptx and b"fusedlinear_kernels" in ptx:
            faults.extend(
                f"{name}: {each}" for each in machine_code.unwritten_reads(machine_code.listing(cubin))
            )

    knobs.runtime.kernel_load_end_hook.add(scan)
    yield
    knobs.runtime.kernel_load_end_hook.remove(scan)
    assert not faults, "a uniform register is read before it is written"


@pytest.fixture
def emulator(request):
    """The emulated GPU, for tests that need it. Mark them `emulated`, so that CI runs them."""
    if EMULATOR not in request.config.stash:
        pytest.skip("needs --emulate")
    return request.config.stash[EMULATOR]


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(multiprocessors=2)` changes those facts of the GPU for the rest of the test."""
    from fusedlinear.runtime.triton import driver

    def change(**facts):
        before = driver.device_facts
        monkeypatch.setattr(driver, "device_facts", lambda device: before(device)._replace(**facts))
        support._facts.cache_clear()
        routes.forget()

    yield change
    support._facts.cache_clear()


@pytest.fixture
def self_check_on(monkeypatch):
    """Turns the self-check on, with no earlier verdict remembered."""
    monkeypatch.setenv("FUSEDLINEAR_SELF_CHECK", "1")
    monkeypatch.setattr("fusedlinear.runtime.triton.steps.verdicts", {})


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel launched from here on, in order."""
    from fusedlinear.runtime.triton.driver import Kernel

    names, first, keep = [], Kernel._first_launch, Kernel._keep

    def counted(kernel, launch):
        def count(*arguments):
            names.append(kernel._function.__name__)
            launch(*arguments)

        return count

    def keep_counting(kernel, *arguments):
        keep(kernel, *arguments)
        kernel.launch = counted(kernel, kernel.launch)

    if interpreted():
        monkeypatch.setattr(Kernel, "_first_launch", lambda kernel, *a: counted(kernel, first)(kernel, *a))
    else:
        monkeypatch.setattr(Kernel, "_keep", keep_counting)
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
