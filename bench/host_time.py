"""The host's time for a warm call on one row, through each interface.

    FUSEDLINEAR_SELF_CHECK=0 python tests/dry_gpu.py --gpu h100 bench/host_time.py

The kernels go through Triton's real launcher into a driver that runs nothing. Eager computes on the CPU.
"""

import copy
import timeit
from collections.abc import Callable

import torch
from torch import nn

import fusedlinear as fl

CALLS, ROUNDS = 2000, 25


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6


eager = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
first, fused = eager[:2], fl.fuse(copy.deepcopy(eager))
mlp, layer = fl.FusedMLP([17, 64, 64, 6], "tanh"), fl.FusedLinear(17, 64, activation="tanh")
params, x = list(mlp.parameters()), torch.randn(1, 17)
weights, biases = params[::2], params[1::2]
calls = {
    "eager 17-64-64-6": lambda: eager(x),
    "FusedMLP": lambda: mlp(x),
    "fuse": lambda: fused(x),
    "mlp": lambda: fl.mlp(x, weights, biases, "tanh"),
    "eager 17-64": lambda: first(x),
    "FusedLinear": lambda: layer(x),
    "linear": lambda: fl.linear(x, weights[0], biases[0], "tanh"),
    "gated_linear": lambda: fl.gated_linear(x, weights[0], weights[0]),
}
with torch.no_grad(), fl.backend("triton"):
    for name, call in calls.items():
        print(f"{name:18}{microseconds(call):5.1f} µs")
