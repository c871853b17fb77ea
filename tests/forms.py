"""A call for each form of plan. A form is a plan's text without its sizes, such as "tma split staged"."""

import re
from typing import NamedTuple

import torch

from fusedlinear.planning.chain_candidates import chain_steps
from fusedlinear.planning.layer_candidates import layer_steps
from fusedlinear.planning.plans import describe_step, whole
from support import device_facts, make

bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
FEW_MULTIPROCESSORS = 2  # with so few, a small input gets the plan of a large one

# The names of the GPUs that FORMS is written for, real and emulated. Others may take other plans.
HOPPERS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "sm_90")
AMPERES = ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "sm_80")


class Form(NamedTuple):
    on_h100: str
    widths: list[int]
    dtype: torch.dtype
    activation: str
    rows: int  # for a GPU with FEW_MULTIPROCESSORS
    full_rows: int  # for a whole H100
    on_a100: str | None = None  # if it differs
    output: str | None = None  # the activation after a chain's last layer
    gated: bool = False
    tf32: bool = False
    backward_on_chip: bool = False  # on an H100
    only_tuned: bool = False  # the planner prefers another form here, so it runs as a winner of `tune`

    def make(self, device, full=False):
        rows = self.full_rows if full else self.rows
        return make(self.widths, rows, self.activation, self.dtype, device, self.output, gated=self.gated)


# fmt: off
FORMS = {
    "tiled": Form("tiled", [136, 72], f16, "gelu", 20, 20),
    "tiled-odd": Form("tiled", [301, 137], bf16, "elu", 131, 8200),
    "tiled-gated": Form("tiled", [300, 137], bf16, "silu", 131, 8200, gated=True),
    "tiled-float32": Form("tiled", [16, 264], f32, "softplus", 131, 8200, only_tuned=True),
    "tiled-float64": Form("tiled", [50, 40], f64, "sin", 70, 70),
    "tma": Form("tma", [264, 264], bf16, "gelu_tanh", 515, 2**15 + 3, on_a100="tiled"),
    "tma-gated": Form("tma", [264, 264], f16, "silu", 515, 8200, on_a100="tiled", gated=True),
    "vector": Form("tiled vector", [300, 24], f32, "sigmoid", 2, 2),
    "split": Form("tiled split", [300, 40], f32, "leaky_relu", 20, 20),
    "split-k": Form("tiled split split-K", [16384, 16], f32, "tanh", 8, 8),
    "staged": Form("tiled split staged", [300, 264], f32, "gelu", 131, 2000, only_tuned=True),
    "tma-staged": Form("tma split staged", [300, 1032], f32, "relu", 515, 8200, on_a100="tiled split staged"),
    "tf32": Form("tiled tf32", [300, 40], f32, "tanh", 20, 20, tf32=True),
    "tma-tf32": Form(
        "tma tf32 staged", [300, 264], f32, "tanh", 515, 8200,
        on_a100="tiled tf32", tf32=True, only_tuned=True,
    ),
    "resident-layer": Form("chain resident", [32, 64], bf16, "relu", 515, 2**18),
    "tiny-chain": Form("chain resident", [3, 40, 5, 1], f16, "sigmoid", 1027, 2**18, backward_on_chip=True),
    "64-chain": Form("chain resident", [31, 64, 64, 3], bf16, "tanh", 515, 2**18, backward_on_chip=True),
    "128-chain": Form("chain resident", [64, 128, 100], f16, "relu", 515, 2**18, backward_on_chip=True),
    "220-chain": Form("chain", [220, 220, 220, 220], bf16, "relu", 131, 2**16),
    "256-chain": Form("chain streamed", [64, 256, 256, 256, 4], bf16, "relu", 131, 2**16),
    "scalar-chain": Form("chain scalar", [3, 10, 5, 1], f32, "sigmoid", 1027, 2**18, backward_on_chip=True),
    "streamed-chain": Form("chain streamed", [784, 128, 10], f16, "relu", 259, 2**16, output="softmax"),
    "vector-chain": Form("chain vector", [17, 32, 6], f32, "tanh", 3, 3, backward_on_chip=True),
    "streamed-vector-chain": Form("chain vector streamed", [300, 70, 6], f32, "elu", 3, 3),
    "split-chain": Form("chain split resident", [32, 64, 64], f32, "relu", 515, 2**18, backward_on_chip=True),
    "wide-split-chain": Form("chain split", [16, 120, 10], f32, "silu", 259, 2**16, only_tuned=True),
    "streamed-split-chain": Form("chain split streamed", [300, 48, 6], f32, "relu", 259, 2**16),
    "tf32-chain": Form(
        "chain tf32 resident", [32, 64, 64], f32, "tanh", 515, 2**18, tf32=True, backward_on_chip=True
    ),
    "layer-then-chain": Form("tiled; chain streamed", [1100, 1100, 16, 4], f16, "relu", 131, 2**16),
}
# fmt: on


def form_of(plan):
    words = re.findall(
        r"\b(?:tiled|tma|chain|resident|streamed|vector|scalar|rowwise|tf32|staged|split-K|split|torch)\b|;",
        plan,
    )
    return " ".join(words).replace(" ;", ";")


def winner(form, problem, facts):
    """The first candidate of this form."""
    wanted = form.on_h100 if facts.capability >= 90 else form.on_a100 or form.on_h100
    steps = chain_steps(problem, facts) + (layer_steps(problem, facts) if problem.is_one_layer else [])
    return next(
        (whole(problem, step) for step in steps if form_of(describe_step(problem, step)) == wanted), None
    )


def assert_ran(form, call, full=False):
    """That a recorded call ran on the kernels alone, and in its form on the GPUs that FORMS knows."""
    assert call.route == "triton", call.plan
    facts = device_facts(call.tensors[0].device)
    if facts.name in HOPPERS:
        assert form_of(call.plan) == form.on_h100, call.plan
    elif facts.name in AMPERES and not full:
        assert form_of(call.plan) == (form.on_a100 or form.on_h100), call.plan
