"""Whether the kernels can take a call, and what happens when they cannot."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlinear.planning.problem import BYTES, Device
from fusedlinear.runtime.problems import dtype_name
from fusedlinear.runtime.settings import check_backend, warn_once

OLDEST_CAPABILITY = 80  # before it Triton uses no tensor cores, and spills
# Capabilities, without their last digit, that the plans are made for. Triton 3.6 cannot assemble sm_110.
GENERATIONS = (8, 9, 10, 12)


def refuse(backend: str, reason: str) -> str:
    """Return `reason` as the description of a torch route, unless the backend allows none."""
    check_backend(backend, "FUSEDLINEAR_BACKEND")
    if backend == "triton":
        raise RuntimeError(f"the triton backend cannot run this call: {reason}")
    return reason


class _Unsupported(NamedTuple):
    reason: str
    user_can_fix: bool = False  # and so is warned


@functools.cache
def _facts(device: torch.device) -> Device | _Unsupported:
    if torch.version.hip:
        return _Unsupported("the kernels need an NVIDIA GPU")
    try:
        from fusedlinear.runtime.triton.driver import device_facts

        facts = device_facts(device)
    except ImportError as error:
        return _Unsupported(f"Triton cannot be imported ({error})", user_can_fix=sys.platform == "linux")
    except Exception as error:  # Triton builds its driver with a C compiler, and fails in many ways
        return _Unsupported(f"Triton cannot run on {device} ({error})", user_can_fix=True)
    if facts.capability < OLDEST_CAPABILITY:
        return _Unsupported(f"{facts.name} is older than sm_{OLDEST_CAPABILITY}")
    if facts.capability // 10 not in GENERATIONS:
        return _Unsupported(f"the kernels have no plans for {facts.name}, which is sm_{facts.capability}")
    return facts


def _serves(backend: str, x: Tensor) -> bool:
    return x.is_cuda or (x.is_cpu and backend == "triton")


def kernel_device(backend: str, tensors: Sequence[Tensor]) -> Device | str:
    """The facts of the device that would run this call's kernels, or why torch ops must."""
    check_backend(backend, "FUSEDLINEAR_BACKEND")
    x = tensors[0]
    if backend == "torch":
        return "the torch backend is chosen"
    if not _serves(backend, x):
        return refuse(backend, f"x is on {x.device.type}")
    if dtype_name(x.dtype) not in BYTES:
        return refuse(backend, f"x has dtype {x.dtype}")
    if any(tensor.is_neg() for tensor in tensors):
        return refuse(backend, "a tensor is a negated view")
    facts = _facts(x.device)
    if not isinstance(facts, Device):
        reason, user_can_fix = facts
        refuse(backend, reason if x.is_cuda else f"{reason}; CPU tensors need TRITON_INTERPRET=1")
        if user_can_fix:
            warn_once(f"{reason}; running on torch ops")
        return reason
    if any(tensor.numel() == 0 for tensor in tensors):
        return "a tensor is empty, so there is nothing to launch"
    return facts
