"""What differs between timing on a CPU and on a GPU."""

from __future__ import annotations

import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from fusedlinear.measuring.graphs import capture, graph_seconds

Call = Callable[[], Any]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text("utf-8", "replace")) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


class Cpu:
    """The host. Its `kind` is "interpreter" when Triton's interpreter runs our kernels."""

    has_tma = False
    copy_bytes = 2**27  # of the buffer that measures bandwidth: well beyond the caches

    def __init__(self, kind: str = "cpu", clock: Callable[[], float] = time.perf_counter) -> None:
        self.kind, self.clock = kind, clock
        self.device = torch.device("cpu")
        self.name = processor()
        self.memory_bytes = (
            os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else None
        )

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def synchronize(self) -> None:
        """CPU work is done when its call returns."""

    def release(self) -> None:
        """Hand freed memory back. The CPU allocator keeps none."""

    def peak_bytes(self, call: Call) -> int:
        """The most tensor memory that `call` holds at once, its result included."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log every start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        assert profile.kineto_results is not None
        events: list[Any] = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(accumulate((event.nbytes() for event in events), initial=0))


class Cuda(Cpu):
    copy_bytes = 2**29

    def __init__(self, index: int, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__("cuda", clock)
        properties = torch.cuda.get_device_properties(index)
        self.device = torch.device("cuda", index)
        self.name, self.memory_bytes = properties.name, properties.total_memory
        self.has_tma = properties.major >= 9
        self.cache_bytes: int = properties.L2_cache_size

    def current(self) -> AbstractContextManager[Any]:
        # This also puts the stream back after a failed capture, which torch.cuda.graph does not.
        torch.cuda.set_device(self.device)
        return torch.cuda.stream(torch.cuda.current_stream())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def release(self) -> None:
        self.synchronize()
        torch.cuda.empty_cache()

    def peak_bytes(self, call: Call) -> int:
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        call()
        return torch.cuda.max_memory_allocated(self.device) - before

    def graph_seconds(self, calls: Sequence[Call]) -> Callable[[], float]:
        with self.current():
            return graph_seconds(calls)

    def captured(self, call: Call) -> Call:
        """`call` as a user would capture it by hand: each call of the result replays the graph."""
        graph, result = capture([call])
        kept = result, call  # the graph reads the tensors that `call` holds

        def replay() -> object:
            graph.replay()
            return kept[0]

        return replay


def timing_device(device: torch.device, clock: Callable[[], float] = time.perf_counter) -> Cpu:
    """What times the calls on a tensor's `device`."""
    return Cuda(device.index, clock) if device.type == "cuda" else Cpu(clock=clock)
