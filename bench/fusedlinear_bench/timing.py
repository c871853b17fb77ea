"""Interleaved samples, and the machine's two ceilings."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from fusedlinear_bench.devices import Cpu
from fusedlinear_bench.results import Timing
from fusedlinear_bench.workload import Call

FEWEST_SAMPLES, MOST_SAMPLES = 5, 15
CEILING_SECONDS = 0.1
LONG_PRODUCT = 0.01  # seconds; a larger matrix product would be no faster per operation

Key = TypeVar("Key")


class Timer(NamedTuple):
    sample: Callable[[], float]  # seconds per call, over `calls` calls
    calls: int
    estimate: float


def loop_seconds(call: Call, calls: int, device: Cpu) -> float:
    """Wall time per call of a Python loop, until the device has finished."""
    device.synchronize()
    start = device.clock()
    for _ in range(calls):
        call()
    device.synchronize()
    return (device.clock() - start) / calls


def wall_timer(call: Call, device: Cpu, seconds: float) -> Timer:
    """A loop long enough that a full set of samples takes about `seconds`."""
    calls, length = 1, seconds / MOST_SAMPLES
    while (each := loop_seconds(call, calls, device)) * calls < length / 4:
        calls *= 4
    calls = max(1, round(length / each))
    return Timer(partial(loop_seconds, call, calls, device), calls, each)


def interleave(timers: Mapping[Key, Timer], seconds: float) -> dict[Key, Timing]:
    """Sample the timers in turn, each round starting one further on, so that drift falls on all alike.

    A timer that gives NaN has failed. It is not called again, and has no result.
    """
    slowest = max(timer.estimate for timer in timers.values())
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    for turn in range(min(MOST_SAMPLES, max(FEWEST_SAMPLES, int(seconds / slowest)))):
        keys = list(samples)
        for at in range(len(keys)):
            key = keys[(turn + at) % len(keys)]
            samples[key].append(timers[key].sample())
            if math.isnan(samples[key][-1]):
                del samples[key]
    timings = {}
    for key, values in samples.items():
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        timings[key] = Timing(median, (high - low) / median, len(values), timers[key].calls)
    return timings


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
