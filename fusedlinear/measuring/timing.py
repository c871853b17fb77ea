"""Time several calls against each other, in interleaved samples."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from fusedlinear.measuring.devices import Call, Cpu

FEWEST_SAMPLES, MOST_SAMPLES = 5, 15

Key = TypeVar("Key")


@dataclass
class Timing:
    """The harness stores these fields in results.json."""

    median: float  # seconds per call
    spread: float  # the interquartile range over the median
    samples: int
    calls: int  # in one sample

    def __post_init__(self) -> None:
        if not self.median > 0:
            raise ValueError(f"a median is {self.median}; expected a positive time")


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
