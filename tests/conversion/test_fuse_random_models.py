"""Random programs over random modules, changed at random after `fuse`, keep giving torch's results."""

import random

import pytest
import torch
import torch.nn.functional as F
from conversion_support import check, rows
from torch import nn

import fusedlinear as fl

WIDTH = 4
# Smooth activations only: a sum at a kink may round to either side of it.
MODULES = [nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Softplus, nn.Identity, nn.Dropout, lambda: fl.Sine(2.0)]
MODULES += [lambda: nn.Softmax(1), lambda: nn.LayerNorm(WIDTH), lambda: nn.SiLU(inplace=False)]
STEPS = [
    lambda layer, x, other: layer(x),
    lambda layer, x, other: layer(x),
    lambda layer, x, other: layer(x).tanh_(),
    lambda layer, x, other: torch.sigmoid(x),
    lambda layer, x, other: F.gelu(layer(x), approximate="tanh"),
    lambda layer, x, other: F.silu(layer(x)) * other,
    lambda layer, x, other: x * torch.sigmoid(x),
    lambda layer, x, other: torch.sin(3 * x),
    lambda layer, x, other: x + other,
    lambda layer, x, other: x * other,
    lambda layer, x, other: torch.cat([x, other], -1)[..., 1 : WIDTH + 1],
]


class Program(nn.Module):
    """Each step reads one or two earlier values, so that some have several readers and some none."""

    def __init__(self, draw, depth):
        super().__init__()
        self.parts = nn.ModuleList([random_module(draw, depth - 1) for _ in range(4)])
        earlier = [-1, -1, -1, -2, 0]
        self.steps = [
            (draw.choice(STEPS), draw.randrange(4), draw.choice(earlier), draw.choice(earlier))
            for _ in range(draw.randint(2, 6))
        ]

    def forward(self, x):
        values = [x, x]
        for step, part, first, second in self.steps:
            values.append(step(self.parts[part], values[first], values[second]))
        return values[-1] + self.parts[0](values[-2])


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x.numel() else x


class Switch(nn.Module):
    """Branches on a value, on its own state and on a shape. The count of calls is state that it changes."""

    def __init__(self, draw, depth):
        super().__init__()
        self.parts = nn.ModuleList([random_module(draw, depth - 1) for _ in range(3)])
        self.on, self.options, self.calls = draw.choice(["value", "flag", "count", "rank"]), {"flag": True}, 0

    def forward(self, x):
        self.calls += 1
        h = self.parts[0](x).tanh()
        if self.on == "value":
            first = x.flatten()[0] > 0.1
        else:
            first = {"flag": self.options["flag"], "count": self.calls % 2 == 0, "rank": x.dim() == 2}[
                self.on
            ]
        return self.parts[1](h).sigmoid() - x if first else self.parts[2](h) + x


def random_module(draw, depth):
    def linear():
        return nn.Linear(WIDTH, WIDTH, bias=draw.random() < 0.7)

    kind = draw.choice(["linear", "sequence", "program", "switch"]) if depth > 0 else "linear"
    if kind == "program":
        return Program(draw, depth)
    if kind == "switch":
        return Switch(draw, depth)
    if kind == "linear":
        return linear()
    makers = [linear, linear, lambda: draw.choice(MODULES)(), lambda: random_module(draw, depth - 1)]
    parts = [draw.choice(makers)() for _ in range(draw.randint(1, 5))]
    return draw.choice([nn.Sequential, nn.Sequential, Branching])(*parts, draw.choice(parts), linear())


def change(draw, model):
    module = draw.choice(list(model.modules()))
    kind = draw.choice(["mode", "hook", "swap"])
    for switch in model.modules():
        if isinstance(switch, Switch) and draw.random() < 0.5:
            switch.options["flag"] = not switch.options["flag"]
    if kind == "mode":
        module.train(not module.training)
    elif kind == "hook":
        module.register_forward_hook(lambda _, args, output: output / 2)
    elif isinstance(module, nn.Sequential):
        module[draw.randrange(len(module) - 1)] = draw.choice(MODULES)()


@pytest.mark.parametrize("seed", range(16))
def test_random_models(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(
        random_module(draw, 2), Switch(draw, 1), Program(draw, 1), nn.Linear(WIDTH, WIDTH), nn.Tanh()
    )
    assert check(fl.fuse(model), rows(32, WIDTH))
    for _ in range(3):
        change(draw, model)
        check(model, rows(*draw.choice([(32, WIDTH), (8, WIDTH, WIDTH)])))
