"""Device time by CUDA graph replay, which leaves out the host's cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch


def capture(calls: Sequence[Callable[[], object]]) -> tuple[torch.cuda.CUDAGraph, object]:
    """A graph of `calls` on the current device, and the last one's result. Keep `calls` alive beside it."""
    stream, graph, result = torch.cuda.Stream(), torch.cuda.CUDAGraph(), None
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:  # compiles and workspaces must not fall inside the capture
            call()
        with torch.cuda.graph(graph, stream=stream):
            for call in calls:
                result = call()
    return graph, result


def graph_seconds(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """A function that replays `calls` and gives the seconds per call."""
    graph = capture(calls)[0]

    def replay() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)  # `calls` also keeps the graph's inputs alive

    return replay
