"""The host's time for a warm call on one row, through each interface.

    FUSEDLINEAR_SELF_CHECK=0 python tests/dry_gpu.py --gpu h100 bench/host_time.py
    python bench/host_time.py --cpu

In the first, the kernels go through Triton's real launcher into a driver that runs nothing, and eager
computes on the CPU. In the second, everything computes on the CPU.
"""

import copy
import sys
import timeit
from collections.abc import Callable

import torch
from torch import nn

import fusedlinear as fl

CALLS, ROUNDS = 100, 200


def microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The best of many short rounds. The calls take turns, so that a busy machine slows them alike."""
    rounds = [
        {name: timeit.timeit(call, number=CALLS) for name, call in calls.items()} for _ in range(ROUNDS)
    ]
    return {name: min(each[name] for each in rounds) / CALLS * 1e6 for name in calls}


class TwoHeads(nn.Module):
    """A user's own forward with two heads and a shape test, which `fuse` has to capture."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(17, 64), nn.Linear(64, 64)
        self.mean, self.value = nn.Linear(64, 6), nn.Linear(64, 1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if x.dim() == 1:
            x = x[None]
        assert x.shape[-1] == 17
        h = self.second(self.first(x).tanh()).tanh()
        return self.mean(h).tanh(), self.value(h)


eager = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
first, fused = eager[:2], fl.fuse(copy.deepcopy(eager))
mlp, layer = fl.FusedMLP([17, 64, 64, 6], "tanh"), fl.FusedLinear(17, 64, activation="tanh")
params, x = list(mlp.parameters()), torch.randn(1, 17)
heads, fused_heads = TwoHeads(), fl.fuse(TwoHeads())
weights, biases = params[::2], params[1::2]
calls = {
    "eager 17-64-64-6": lambda: eager(x),
    "FusedMLP": lambda: mlp(x),
    "fuse": lambda: fused(x),
    "mlp": lambda: fl.mlp(x, weights, biases, "tanh"),
    "eager, two heads": lambda: heads(x),
    "fuse, two heads": lambda: fused_heads(x),
    "eager 17-64": lambda: first(x),
    "FusedLinear": lambda: layer(x),
    "linear": lambda: fl.linear(x, weights[0], biases[0], "tanh"),
    "gated_linear": lambda: fl.gated_linear(x, weights[0], weights[0]),
}
with torch.no_grad(), fl.backend("auto" if "--cpu" in sys.argv else "triton"):
    for name, time in microseconds(calls).items():
        print(f"{name:18}{time:5.1f} µs")
