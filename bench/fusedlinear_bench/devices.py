"""The device that a run asks for."""

from __future__ import annotations

import os

import torch

from fusedlinear.measuring.devices import Cpu, Cuda
from fusedlinear_bench.errors import UsageError


def open_device(name: str | None, backend: str) -> Cpu:
    """The device called `name`; by default the GPU if there is one."""
    interpreting = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    name = name or ("cuda" if torch.cuda.is_available() and not interpreting else "cpu")
    if name == "cpu":
        return Cpu("interpreter" if interpreting and backend == "triton" else "cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"the device is {name}, but torch sees {count} CUDA devices")
    if interpreting:
        raise UsageError("TRITON_INTERPRET is set, so kernels would not run on the GPU; unset it")
    return Cuda(index)
