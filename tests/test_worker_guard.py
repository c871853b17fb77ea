"""One test that kills its CUDA context, or hangs, costs a run that test alone."""

import pytest

from gpu_runner.archive import TEST_LINE
from support import python

# As much of torch as the plugin uses. Once `dead` is set, every CUDA call fails, as after an illegal access.
PRETEND_TORCH = """
from types import SimpleNamespace
dead = False
def rand(*sizes, device=None):
    if dead:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=rand)
"""
TESTS = """
import ctypes, pytest, torch
def hang():
    ctypes.PyDLL(None).sleep(600)  # holds the GIL
@pytest.fixture
def hangs_afterwards():
    yield
    hang()
def test_bad({}):
    {}
@pytest.mark.parametrize("case", range(3))
def test_later(case):
    torch.rand(1, device="cuda")
"""
LATER_PASSED = {f"test_later[{case}]": "PASSED" for case in range(3)}


@pytest.fixture
def run(tmp_path):
    def run(body, *flags, fixture="", real=False):
        if not real:
            (tmp_path / "torch.py").write_text(PRETEND_TORCH)
        (tmp_path / "test_it.py").write_text(TESTS.format(fixture, body))
        plugins = ("-p", "xdist.plugin", "-p", "worker_guard")
        alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_XDIST_WORKER": None}
        done = python("-m", "pytest", "-v", *plugins, *flags, cwd=tmp_path, check=False, **alone)
        assert done.returncode == 1, done.stdout + done.stderr
        outcomes = {name.partition("::")[2]: word for word, name in TEST_LINE.findall(done.stdout)}
        return outcomes, done.stdout + done.stderr

    return run


@pytest.mark.parametrize(
    "body", ["torch.dead = True", "torch.dead = True; torch.rand(1)"], ids=["unseen", "seen"]
)
def test_a_worker_whose_context_has_died_is_replaced(run, body):
    outcomes, text = run(body, "-n1", "--dist=worksteal")
    assert outcomes == {"test_bad": "FAILED", **LATER_PASSED}
    assert "test_bad left CUDA unusable: CUDA error: an illegal memory access" in text


@pytest.mark.cuda
def test_a_worker_is_replaced_after_a_real_device_assertion(run):
    body = "torch.zeros(1, device='cuda')[torch.tensor([5], device='cuda')].item()"
    outcomes, text = run(body, "-n1", "--dist=worksteal", real=True)
    assert outcomes == {"test_bad": "FAILED", **LATER_PASSED} and "left CUDA unusable" in text


def test_an_ordinary_failure_keeps_its_worker(run):
    outcomes, text = run("assert False", "-n1")
    assert outcomes == {"test_bad": "FAILED", **LATER_PASSED} and "[gw1]" not in text


def test_with_no_workers_a_dead_context_ends_the_run_and_says_why(run):
    _, text = run("torch.dead = True")
    assert "left CUDA unusable" in text and "test_later" not in text


@pytest.mark.slow
@pytest.mark.parametrize(("body", "fixture"), [("hang()", ""), ("assert False", "hangs_afterwards")])
def test_a_test_that_hangs_is_stopped_and_shows_where(run, body, fixture):
    outcomes, text = run(body, "-n1", "--dist=worksteal", "--test-seconds=3", fixture=fixture)
    assert outcomes == {"test_bad": "FAILED", **LATER_PASSED}
    assert "Timeout" in text and " in hang" in text
