"""Device time by CUDA graph replay, which leaves out the host's cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch


def graph_seconds(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """Capture `calls` one after another on the current device.

    The function returned replays them and gives the seconds per call.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # compiles and workspaces must not fall inside the capture
        for call in calls:
            call()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()

    def replay() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)  # `calls` also keeps the graph's inputs alive

    return replay
