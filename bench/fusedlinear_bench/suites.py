"""The named workloads and their targets."""

from __future__ import annotations

import inspect
import random
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from fusedlinear_bench.cases import BUILT_IN, RESEARCH, Case
from fusedlinear_bench.research_models import MODELS


class Target(NamedTuple):
    """At least `goal` times as fast as a peer, "best" or "floor"; or as small, against "memory"."""

    goal: float
    against: str
    clock: str = "device"


class Listed(NamedTuple):
    case: Case
    targets: tuple[Target, ...] = ()  # on an H100


def _cases(widths: str, *rows: int, dtype: str = "bfloat16", **fields: Any) -> list[Case]:
    return [Case(count, tuple(map(int, widths.split("-"))), dtype=dtype, **fields) for count in rows]


def _float32(widths: str, *rows: int, **fields: Any) -> list[Case]:
    return _cases(widths, *rows, dtype="float32", **fields)


def _model(name: str, shape: tuple[int, ...], *rows: int, dtype: str = "float32") -> list[Case]:
    return [Case(count, model=BUILT_IN + name, input_shape=shape, dtype=dtype) for count in rows]


def _research(dtype: str) -> list[Case]:
    """Each research model at its field's usual batch."""
    return [
        Case(
            inspect.signature(model.make_inputs).parameters["rows"].default,
            model=RESEARCH + name,
            dtype=dtype,
        )
        for name, model in MODELS.items()
    ]


def _in_float32(cases: list[Case]) -> list[Case]:
    return [replace(case, dtype="float32") for case in cases]


def _aim(cases: list[Case], clock: str = "device", **goals: float) -> list[Listed]:
    targets = tuple(Target(goal, against, clock) for against, goal in goals.items())
    return [Listed(case, targets) for case in cases]


def random_cases(count: int, seed: int = 0, most_flops: float = 2e10) -> list[Case]:
    """Layers and MLPs with widths of 1 to 8,192 and 1 to 2^18 rows, both even on a log scale."""
    draw = random.Random(seed).random  # the one method whose sequence Python keeps between releases
    cases: list[Case] = []
    while len(cases) < count:
        widths = tuple(round(8192 ** draw()) for _ in range(2 + int(4 * draw() ** 2)))
        rows = round(2 ** (18 * draw()))
        activation = ("relu", "gelu", "sigmoid", "tanh", "silu")[int(5 * draw())]
        dtype = ("float32", "bfloat16")[int(2 * draw())]
        if 2 * rows * sum(a * b for a, b in pairwise(widths)) <= most_flops and rows * max(widths) <= 2**26:
            cases.append(Case(rows, widths, activation, dtype=dtype))
    return cases


NARROW = [
    *_cases("31-64-64-3", 2**18, output_activation="sigmoid", bias=False),
    *_cases("32-64-64-64-16", 2**20),
    *_cases("2-20-20-20-1", 2**20, activation="tanh"),
    *_cases("3-10-5-1", 2**22, activation="sigmoid"),
]
WIDE_128 = _cases("64-128-128-128-16", 2**20)
WIDE_256 = _cases("63-256-256-256-256-4", 2**18) + _cases("2-256-256-256-256-1", 2**18, activation="sin:30")

SUITES: dict[str, list[Listed]] = {
    "narrow": _aim(NARROW, best=5, eager=5),
    "narrow-float32": _aim(_in_float32(NARROW), best=3),
    "mlp-128": _aim(WIDE_128, best=3.5, eager=3),
    "mlp-128-float32": _aim(_in_float32(WIDE_128), best=2),
    "wide-input": _aim(_cases("384-128-128-128", 2**17), best=1.6),
    "mlp-256": _aim(WIDE_256, best=2),
    "mlp-256-float32": _aim(_in_float32(WIDE_256), best=2),
    "wide-hidden": _aim(
        _cases("48-512-256-128-12", 2**18, activation="elu") + _cases("96-384-96", 2**18, activation="gelu"),
        best=2,
    ),
    "latency": _aim(
        _float32("17-64-64-6", 1, 64, activation="tanh")
        + _float32("17-256-256-6", 1, 256)
        + _float32("3-10-5-1", 1, activation="sigmoid"),
        "wall",
        best=2,
        eager=3,
        graph=1.5,
    ),
    "float32": _aim(
        _float32("1024-1024", 4096, activation="sigmoid")
        + _float32("768-3072", 8192, activation="gelu")
        + _float32("4096-4096", 4096),
        best=2,
    ),
    "memory-bound": _aim(
        _cases("256-256", 2**18, activation="sigmoid") + _cases("64-1024", 2**16) + _cases("63-256", 2**18),
        best=1,
        eager=1.8,
        floor=0.85,
    ),
    "compute-bound": _aim(
        _cases("768-3072", 8192, activation="gelu")
        + _cases("4096-4096", 4096, activation="sigmoid")
        + _cases("479-1024", 16384),
        best=1,
        eager=1.1,
    ),
    "few-rows": _aim(
        _cases("4096-11008", 1, 8, 32, activation="silu") + _cases("11008-4096", 1, 8, 32), best=1, floor=0.85
    ),
    "wide-models": _aim(
        _float32("235-512-256-128-12", 4096, activation="elu")
        + _cases("479-1024-1024-512-256-1", 2048, 16384, output_activation="sigmoid"),
        "wall",
        best=1.1,
    ),
    "gated": _aim(_cases("4096-11008-4096", 16, 4096, activation="silu", gated=True), best=1),
    "training": _aim([replace(case, mode="train") for case in NARROW + WIDE_128], best=2, memory=1),
    "models": _aim(
        _model("regressor", (3,), 1, 2**16)
        + _model("Policy", (17,), 1, 4096)
        + _model("RadianceField", (90,), 2**14, dtype="bfloat16")
        + _model("lenet", (1, 32, 32), 256)
        + _model("DecoderBlock", (128, 512), 8, dtype="bfloat16")
    ),
    "research": _aim(_research("bfloat16")),
    "research-float32": _aim(_research("float32")),
    "random": _aim(random_cases(40)),
    "scaling": _aim(_float32("32-64-64-64-16", 10**4, 10**5, 10**6)),
    "cpu": _aim(
        _float32("32-64-64-16", 2**18)
        + _float32("63-256-256-256-4", 2**15)
        + _float32("768-3072-768", 1024)
        + _float32("3-10-5-1", 1, activation="sigmoid")
    ),
}

GROUPS = {
    "chains": (
        "narrow",
        "narrow-float32",
        "mlp-128",
        "mlp-128-float32",
        "wide-input",
        "mlp-256",
        "mlp-256-float32",
        "wide-hidden",
    ),
    "layers": ("memory-bound", "compute-bound", "float32", "few-rows"),
    "all": tuple(SUITES),
}

# What runs when no shape is given: a little of each regime, sized for the machine.
DEFAULTS = {
    "cuda": [
        *_cases("256-256", 2**18, activation="sigmoid"),
        *_cases("768-3072", 8192, activation="gelu"),
        *_float32("1024-1024", 4096, activation="sigmoid"),
        *_cases("4096-11008", 8, activation="silu"),
        *_cases("32-64-64-64-16", 64, 2**14, 2**20),
        *WIDE_128,
        *_float32("17-64-64-6", 1, 64, activation="tanh"),
        *_cases("32-64-64-64-16", 2**20, mode="train"),
    ],
    "cpu": [
        *_float32("256-256", 1, 256, 2**16, activation="sigmoid"),
        *_float32("768-3072", 1, 256, activation="gelu"),
        *_float32("32-64-64-16", 1, 256, 2**12, 2**16, 2**18),
        *_float32("3-10-5-1", 1, 256, 2**16, activation="sigmoid"),
        *_float32("32-64-64-16", 256, 2**16, mode="train"),
    ],
    "interpreter": [*_float32("16-4", 1, 64), *_float32("3-10-5-1", 1, 64, activation="sigmoid")],
}

# One case of each kind, for a GPU that is free for minutes only. Each is in a suite, and has its targets.
HEADLINE = [
    *_cases("32-64-64-64-16", 2**20),
    *_float32("32-64-64-64-16", 2**20),
    *WIDE_128,
    *_float32("768-3072", 8192, activation="gelu"),
    *_cases("256-256", 2**18, activation="sigmoid"),
    *_cases("768-3072", 8192, activation="gelu"),
    *_float32("17-64-64-6", 1, activation="tanh"),
    *_cases("32-64-64-64-16", 2**20, mode="train"),
    *_cases("63-256-256-256-256-4", 2**18),
    *_cases("4096-11008", 8, activation="silu"),
]

NAMES = ("default", "headline", *SUITES, *GROUPS)
TARGETS: dict[str, dict[Case, tuple[Target, ...]]] = {
    "cuda": {case: targets for listed in SUITES.values() for case, targets in listed if targets},
    "cpu": {
        case: (Target(3, "eager", "wall"), Target(2, "compile", "wall"))
        for case, _ in SUITES["narrow"] + SUITES["narrow-float32"] + SUITES["cpu"][:1]
    },
}
# Targets for the geometric mean over a whole suite, by the kind of device.
MEAN_TARGETS: dict[str, dict[str, Target]] = {
    "cuda": dict.fromkeys(("research", "research-float32"), Target(2, "best", "wall")),
    "cpu": {"default": Target(1.5, "eager", "wall")},
}


def suite(name: str, kind: str = "cuda") -> list[Case]:
    """The cases of a suite or group. `kind` ("cuda", "cpu" or "interpreter") sizes the default suite."""
    if name == "default":
        return DEFAULTS[kind]
    if name == "headline":
        return HEADLINE
    return [listed.case for member in GROUPS.get(name, (name,)) for listed in SUITES[member]]
