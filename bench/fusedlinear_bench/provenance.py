"""Which machine and which code a run measured."""

from __future__ import annotations

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

import fusedlinear
from fusedlinear.measuring.devices import Cpu, processor
from fusedlinear_bench.results import Machine


def describe_machine(device: Cpu, backend: str) -> Machine:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": next((found.version for found in metadata.distributions(name="triton")), None),
        "cuda": torch.version.cuda if device.kind == "cuda" else None,
        "fusedlinear": fusedlinear.__version__,
    }
    tf32 = device.kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    system = f"{platform.system()} {platform.machine()}"
    return Machine(
        device.kind, device.name, processor(), torch.get_num_threads(), system, backend, tf32, versions
    )


def commit() -> str | None:
    """The library's commit, with "-dirty" if it was edited. FUSEDLINEAR_COMMIT serves where git cannot."""
    if given := os.environ.get("FUSEDLINEAR_COMMIT"):
        return given

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(Path(fusedlinear.__file__).parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        git(
            "ls-files", "--error-unmatch", "__init__.py"
        )  # an installed copy may lie in someone else's checkout
        return git("rev-parse", "--short=12", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "-uno"))
    except (OSError, subprocess.CalledProcessError):
        return None
