"""What each command of `.ci/gpu` runs."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

MOST_JOBS = 16  # each process holds a CUDA context and its tensors on the one GPU
REPORT_SECONDS = 20  # that a benchmark needs outside its budget, to start and to write its results
KERNEL_FILES = ("tests/test_values.py", "tests/test_numerics.py", "tests/test_plans.py")
# The tests that use the GPU, but for those of the stage `forms`.
DEEPER = "(kernels or cuda) and not forms"
EVERY_PEER = "eager,cublaslt,graph,compile"
ONE_COMPILED_PEER = "eager,cublaslt,graph,compile-plain"


class Setting(NamedTuple):
    """What a stage is told when its turn comes."""

    folder: Path  # its own, for the files that it writes
    seconds: float
    peers: str
    rehearsal: bool


class Stage(Protocol):
    @property
    def weight(self) -> float:
        """Its claim on the time that is left, beside the claims of the stages after it."""

    def command(self, setting: Setting) -> list[str]: ...


def jobs(setting: Setting) -> int:
    return min(2 if setting.rehearsal else MOST_JOBS, len(os.sched_getaffinity(0)))


def _budget(setting: Setting) -> str:
    return f"{max(setting.seconds - REPORT_SECONDS, setting.seconds / 2):.1f}"


@dataclass(frozen=True)
class Probe:
    """Records the machine, and fails if it has no GPU."""

    weight: float = 1

    def command(self, setting: Setting) -> list[str]:
        flags = ["--rehearse"] if setting.rehearsal else []
        return [sys.executable, "-m", "gpu_runner.probe", str(setting.folder), *flags]


@dataclass(frozen=True)
class Tests:
    weight: float
    selection: tuple[str, ...]
    test_seconds: int
    rehearsal_flags: tuple[str, ...]  # they leave a few tests of the selection, which need no GPU

    def command(self, setting: Setting) -> list[str]:
        return [
            *(sys.executable, "-m", "pytest", *self.selection),
            *(self.rehearsal_flags if setting.rehearsal else ["--require-cuda"]),
            *("-n", str(jobs(setting)), "--dist=worksteal", "--max-worker-restart=100"),
            *("-p", "worker_guard", f"--test-seconds={self.test_seconds}"),
            *("-p", "no:cacheprovider", "-v", "--tb=short", "--color=no", "--durations=20"),
        ]


@dataclass(frozen=True)
class Benchmark:
    weight: float
    suites: str
    peers: str | None = None  # by default, the command's

    def command(self, setting: Setting) -> list[str]:
        if setting.rehearsal:
            cases = ["--backend=triton", "--rows=8", "--widths=16,4", "--peers=eager"]
        else:
            cases = [f"--suite={self.suites}", f"--peers={self.peers or setting.peers}"]
        return [
            *(sys.executable, "-m", "fusedlinear_bench", "run", *cases),
            *(f"--jobs={jobs(setting)}", f"--budget={_budget(setting)}", f"--out={setting.folder}"),
        ]


@dataclass(frozen=True)
class Audit:
    weight: float

    def command(self, setting: Setting) -> list[str]:
        return [
            *(sys.executable, "-m", "fusedlinear_bench.audit"),
            *(f"--jobs={jobs(setting)}", f"--seconds={_budget(setting)}", f"--out={setting.folder}"),
        ]


PROBE = "machine"
STAGES: dict[str, Stage] = {
    "forms": Tests(
        weight=3,
        selection=("-m", "forms"),
        test_seconds=120,
        rehearsal_flags=("--emulate=h100", "-k", "unchecked and tiny-chain"),
    ),
    "headline": Benchmark(weight=3, suites="headline", peers="eager,compile-plain"),
    "kernels": Tests(
        weight=5,
        selection=("-m", DEEPER, *KERNEL_FILES),
        test_seconds=240,
        rehearsal_flags=("-k", "worked_example or is_one_launch"),
    ),
    "torch": Tests(
        weight=4,
        selection=("-m", DEEPER, *(f"--ignore={name}" for name in KERNEL_FILES)),
        test_seconds=180,
        rehearsal_flags=("-k", "inference_mode"),
    ),
    "chains": Benchmark(weight=4, suites="chains,latency"),
    "layers": Benchmark(weight=3, suites="layers,gated"),
    "training": Benchmark(weight=2, suites="training"),
    "planner": Audit(weight=5),
    "models": Benchmark(weight=3, suites="wide-models,models"),
    "research": Benchmark(weight=5, suites="research,research-float32"),
}


class Command(NamedTuple):
    stages: tuple[str, ...]
    minutes: float = 9  # a runner may stop a command after 10
    peers: str = EVERY_PEER


COMMANDS = {
    "first": Command(("forms", "headline"), minutes=7.5),
    "second": Command(("kernels", "torch")),
    "third": Command(("chains", "layers", "training"), peers=ONE_COMPILED_PEER),
    "fourth": Command(("planner", "models"), peers=ONE_COMPILED_PEER),
    "fifth": Command(("research",), peers=ONE_COMPILED_PEER),
    "all": Command(tuple(STAGES), minutes=55),
}
