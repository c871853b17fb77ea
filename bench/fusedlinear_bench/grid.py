"""From options to the cases that they describe."""

from __future__ import annotations

import math
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from fusedlinear_bench.cases import RESEARCH, Case
from fusedlinear_bench.errors import UsageError, describe
from fusedlinear_bench.options import GRID, flag
from fusedlinear_bench.suites import suite

MOST_CASES = 100_000
DEFAULT_ROWS = [1, 64, 4096]
SOURCES = ("suite", "widths", "model")
MODEL_KEYS = ("input_shape", "vocab")
LAYER_KEYS = ("activation", "output_activation", "bias", "gated")

Options = Mapping[str, Any]
Block = tuple[list[Case], dict[str, list[Any]]]  # cases, and the axes along which each of them is varied


def grids(options: Options) -> list[dict[str, Any]]:
    """Each [[grid]] table over the top-level options; or those alone."""
    shared = {key: value for key, value in options.items() if key in GRID}
    if "grid" in options and any(key in shared for key in SOURCES):
        axes = {key: value for key, value in shared.items() if key not in SOURCES}
        return [shared, *(axes | grid for grid in options["grid"])]
    return [shared | grid for grid in options.get("grid", [{}])]


def is_default(options: Options) -> bool:
    return all(
        grid.get("suite", ["default"]) == ["default"] and not grid.keys() & {"widths", "model"}
        for grid in grids(options)
    )


def _research_case(model: str) -> Case:
    known = {case.model: case for case in suite("research-float32")}
    if model not in known:
        raise UsageError(
            f"--model {model}: no such research model; `fusedlinear-bench suites research` lists them"
        )
    return known[model]


def _blocks(grid: Options, kind: str) -> list[Block]:
    def axes(*keys: str) -> dict[str, list[Any]]:
        return {key: grid[key] if GRID[key].many else [grid[key]] for key in keys if key in grid}

    research = [name for name in grid.get("model", ()) if name.startswith(RESEARCH)]
    factories = [name for name in grid.get("model", ()) if name not in research]
    if factories and "input_shape" not in grid:
        raise UsageError("--model needs --input-shape: the shape of one row, as in 3,32,32")
    for key in grid:
        if key in MODEL_KEYS and "model" not in grid:
            raise UsageError(f"{flag(key)} needs --model")
        if key in MODEL_KEYS and not factories:
            raise UsageError(f"{flag(key)} does not apply to a research model, which makes its own inputs")
        if key in LAYER_KEYS and grid.keys() & set(SOURCES) == {"model"}:
            raise UsageError(f"{flag(key)} does not apply to --model")

    common, rows = axes("rows", "dtype", "mode"), {"rows": DEFAULT_ROWS}
    names = grid.get("suite", [] if grid.keys() & set(SOURCES) else ["default"])
    listed = list(dict.fromkeys(case for name in names for case in suite(name, kind)))
    return [
        ([case for case in listed if not case.model], common | axes(*LAYER_KEYS)),
        ([case for case in listed if case.model], common),
        ([Case(1, widths) for widths in grid.get("widths", ())], rows | common | axes(*LAYER_KEYS)),
        ([Case(1, model=name) for name in factories], rows | common | axes(*MODEL_KEYS)),
        ([_research_case(name) for name in research], common),
    ]


def _settled(case: Case) -> Case:
    if case.gated and len(case.widths) > 3:
        raise UsageError(f"--gated takes two or three widths; got {','.join(map(str, case.widths))}")
    if len(case.widths) != 2 or case.output_activation == "identity":
        return case
    if case.gated:
        raise UsageError("--output-activation needs a layer after the gated one: give a third width")
    return replace(case, activation=case.output_activation, output_activation="identity")


def _check_factory(name: str) -> None:
    if "" not in sys.path:  # an installed command does not look in the current folder by itself
        sys.path.insert(0, "")
    try:
        factory = pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(f"--model {name}: {describe(error)}") from None
    if not callable(factory):
        raise UsageError(f"--model {name} is a {type(factory).__name__}; expected a function or a class")


def expand(options: Options, kind: str) -> list[Case]:
    """Every case once, with the row count changing fastest."""
    blocks = [block for grid in grids(options) for block in _blocks(grid, kind)]
    count = sum(len(bases) * math.prod(map(len, axes.values())) for bases, axes in blocks)
    if count > MOST_CASES:
        raise UsageError(f"the grid has {count:,} cases; the limit is {MOST_CASES:,}")
    cases = []
    for bases, axes in blocks:
        keys = sorted(axes, key=lambda key: key == "rows")
        for base, *values in product(bases, *(axes[key] for key in keys)):
            cases.append(_settled(replace(base, **dict(zip(keys, values, strict=True)))))
    for name in {case.model for case in cases if case.model and not case.research_name}:
        _check_factory(name)
    return list(dict.fromkeys(cases))
