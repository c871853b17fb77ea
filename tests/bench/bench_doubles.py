"""Devices with a supplied clock, so that no test of the harness depends on how fast anything ran."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from fusedlinear.measuring.devices import Call, Cpu, Cuda


class Clock:
    """Each reading is `tick` later than the last."""

    def __init__(self, tick: float = 0.05) -> None:
        self.now, self.tick = 0.0, tick

    def __call__(self) -> float:
        self.now += self.tick
        return self.now


class SteadyCpu(Cpu):
    copy_bytes = 2**12

    def __init__(self, kind: str = "cpu") -> None:
        super().__init__(kind, Clock())


class PretendGpu(Cuda):
    """Takes the harness down its GPU branches with CPU tensors. It keeps the calls of each graph."""

    copy_bytes = 2**12
    synchronize, release, peak_bytes = Cpu.synchronize, Cpu.release, Cpu.peak_bytes

    def __init__(self) -> None:
        Cpu.__init__(self, "cuda", Clock())
        self.name, self.has_tma, self.cache_bytes = "pretend GPU", True, 2**21
        self.graphs: list[Sequence[Call]] = []

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def graph_seconds(self, calls: Sequence[Call]) -> Callable[[], float]:
        for call in calls:
            call()
        self.graphs.append(calls)
        return lambda: 1e-5

    def captured(self, call: Call) -> Call:
        return call
