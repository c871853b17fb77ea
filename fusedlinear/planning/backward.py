"""Which chains run their backward pass on chip."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from fusedlinear.planning.plans import SMALLEST_K, BackwardPlan
from fusedlinear.planning.problem import Device, power_of_two
from fusedlinear.planning.resources import WARPGROUP_ROWS, has_warpgroups

WIDEST = 128  # every layer is one tile


def padded_width(width: int) -> int:
    return max(SMALLEST_K, power_of_two(width))


def backward_plan(widths: Sequence[int], dtype: str, device: Device) -> BackwardPlan | None:
    """How to run all of a chain's backward pass on chip, or None if registers cannot hold it.

    They hold the weight gradients and each layer's saved activation. The limits are those of the largest
    chains that compile without spills in 16-bit types.
    """
    if len(widths) < 3 or dtype == "float64" or max(widths) > WIDEST:
        return None
    shapes = list(pairwise(map(padded_width, widths)))
    widest, warps = max(map(max, shapes)), 4
    if dtype == "float32":
        most_saved, most_gradients = {16: (64, 1024), 32: (112, 1536), 64: (144, 4096)}.get(widest, (0, 0))
        most_saved *= widest <= 32 or has_warpgroups(device)
    elif widest <= 32:
        most_saved, most_gradients = 128, 4096
    elif has_warpgroups(device):
        warps = 8
        most_saved, most_gradients = (208, 12288) if widest == 64 else (256, 18432)
    else:
        most_saved, most_gradients = (144, 5120) if widest == 64 else (0, 0)
    if sum(n for _, n in shapes) > most_saved or (widest == 128 and len(shapes) > 2):
        return None

    launches: list[list[int]] = [[]]
    for at, (k, n) in enumerate(shapes):
        if launches[-1] and sum(shapes[i][0] * shapes[i][1] for i in launches[-1]) + k * n > most_gradients:
            launches.append([])
        launches[-1].append(at)
    return BackwardPlan(WARPGROUP_ROWS * warps // 4, warps, tuple(map(tuple, launches)))


def training_cut(
    widths: Sequence[int], dtype: str, device: Device, may_keep_x: bool
) -> list[tuple[int, int]]:
    """(start, stop) of each autograd node: chains whose backward pass runs on chip, and single layers.

    Such a chain keeps its input, which torch does only for a first weight that needs a gradient.
    """
    cut, start, depth = [], 0, len(widths) - 1
    while start < depth:
        stop = start + 1
        while (
            (start or may_keep_x) and stop < depth and backward_plan(widths[start : stop + 2], dtype, device)
        ):
            stop += 1
        cut.append((start, stop))
        start = stop
    return cut
