"""Writes the gallery: the research models' operations as written, and after `fuse` on an H100.

python -m fusedlinear_bench.gallery docs/gallery.md
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

import fusedlinear as fl
from fusedlinear_bench.research_models import MODELS

INTRODUCTION = """\
# Gallery

The operations in one forward pass of models from public research code, as written and after `fl.fuse(model)`.
An operation is a kernel launch of ours, or a torch op that is no view and no allocation.

These are counts, not times. [`fl.explain`](fuse.md#explain) takes them from the plan for an H100, with no
GPU, at each model's usual batch, in eval mode and with no gradients.
`python -m fusedlinear_bench.gallery docs/gallery.md` writes this page.
"""
# Why a model takes as many operations as it does.
REMARKS = {
    "deepsdf": "weight norm takes 8, which `remove_weight_norm` would save",
    "pinn_residual": "it differentiates its network twice, which torch's own ops do",
    "tdmpc2_dynamics": "its last softmax is over groups of eight features, which no stage computes, so "
    "float32 takes 7 where the target is 6",
    "maf": "each layer multiplies its weight by a mask",
}


class Counts(NamedTuple):
    eager: int
    bfloat16: int
    float32: int


def _operations(name: str, dtype: torch.dtype) -> tuple[int, int]:
    """Before and after, on the model's usual batch. The meta device spares the arithmetic."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weight_norm.*is deprecated")
        model = MODELS[name].build().eval().to("meta", dtype)
    with torch.device("meta"):
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in MODELS[name].make_inputs()]
    with torch.no_grad(), fl.backend("auto"):
        report = fl.explain(model, *inputs)
    return report.operations_before, report.operations_after


def count(name: str) -> Counts:
    eager, float32 = _operations(name, torch.float32)
    return Counts(eager, _operations(name, torch.bfloat16)[1], float32)


def times_fewer(counts: Iterable[Counts], dtype: str) -> float:
    return geometric_mean(each.eager / getattr(each, dtype) for each in counts)


def page(counts: Mapping[str, Counts]) -> str:
    lines = [
        INTRODUCTION,
        "| model | what it is | eager | bfloat16 | float32 |",
        "| --- | --- | ---: | ---: | ---: |",
    ]
    for name, each in counts.items():
        lines.append(f"| {name} | {MODELS[name].note} | {each.eager} | {each.bfloat16} | {each.float32} |")
    means = " | ".join(f"{times_fewer(counts.values(), dtype):.1f}x" for dtype in ("bfloat16", "float32"))
    lines += [f"| **times fewer** | geometric mean | | {means} |", ""]
    lines += [f"- {name}: {remark}." for name, remark in REMARKS.items()]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path, help="the page to write")
    parser.parse_args().path.write_text(page({name: count(name) for name in MODELS}))


if __name__ == "__main__":
    main()
