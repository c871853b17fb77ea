"""The machine's two ceilings: its memory bandwidth and its rate of matrix products."""

from __future__ import annotations

from functools import partial

import torch

from fusedlinear.measuring.devices import Call, Cpu
from fusedlinear.measuring.timing import FEWEST_SAMPLES, wall_timer

CEILING_SECONDS = 0.1
LONG_PRODUCT = 0.01  # seconds; a larger matrix product would be no faster per operation


def _fastest(call: Call, device: Cpu) -> float:
    call()
    timer = wall_timer(call, device, CEILING_SECONDS)
    return min(timer.sample() for _ in range(FEWEST_SAMPLES))


def copy_bandwidth(device: Cpu) -> float:
    """Bytes read plus bytes written per second, in a large copy."""
    source = torch.rand(device.copy_bytes // 4, device=device.device)
    return 2 * source.nbytes / _fastest(partial(torch.empty_like(source).copy_, source), device)


def matmul_rate(device: Cpu, dtype: str) -> float:
    """Operations per second in torch's best square matrix product."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        a, b, out = torch.randn(3, size, size, device=device.device, dtype=getattr(torch, dtype))
        seconds = _fastest(partial(torch.mm, a, b.T, out=out), device)
        best = max(best, 2 * size**3 / seconds)
        if seconds > LONG_PRODUCT:
            break
    return best
