"""A pytest plugin that keeps one test from spoiling a GPU run: `pytest -p worker_guard -n 16`.

A CUDA error such as an illegal access is sticky: the process fails every later CUDA call. A kernel that
hangs blocks its process where no Python signal handler runs. In both cases the worker exits. pytest-xdist
then fails the test that was running, starts another worker, and hands the remaining tests out again.
"""

import faulthandler
import os
import sys
import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--test-seconds", type=float, default=240, help="end a worker whose test takes longer")


def pytest_configure(config):
    seconds = config.getoption("--test-seconds")
    if not 0 < seconds < 1e6:
        raise pytest.UsageError(f"--test-seconds is {seconds}; expected a number above 0 and below a million")
    stderr = os.dup(2)  # during a test, descriptor 2 leads to pytest's capture, which dies with the worker
    config.add_cleanup(lambda: os.close(stderr))
    config.pluginmanager.register(Guard(seconds, stderr))


def cuda_fault():
    """Why this process can no longer use its GPU, or None."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        torch.cuda.synchronize()
        torch.rand(1, device="cuda")  # a graph capture that failed can leave the generator unusable
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


class Guard:
    def __init__(self, seconds, stderr):
        self.seconds, self.stderr = seconds, stderr
        self.deadline = None

    def _arm(self):
        """faulthandler's watchdog is a C thread, so it needs neither the GIL nor a call to return."""
        left = max(self.deadline - time.monotonic(), 1e-3)
        faulthandler.dump_traceback_later(left, exit=True, file=self.stderr)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.deadline = time.monotonic() + self.seconds
        self._arm()
        try:
            result = yield
            fault = cuda_fault()
        finally:
            self.deadline = None
            faulthandler.cancel_dump_traceback_later()
        if fault:
            message = f"{item.nodeid} left CUDA unusable: {fault}"
            if not hasattr(item.config, "workerinput"):
                pytest.exit(
                    f"{message}. Run with -n to go on in another process.", pytest.ExitCode.TESTS_FAILED
                )
            os.write(self.stderr, f"\n{message}\n".encode())
            os._exit(1)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self):
        """pytest cancels the watchdog when a test fails, but the teardown can still hang."""
        result = yield
        if self.deadline is not None:
            self._arm()
        return result
