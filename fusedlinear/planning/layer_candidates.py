"""The steps that can serve one layer. Their limits come from reading compiled code for spills."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusedlinear.planning.costs import split_pays
from fusedlinear.planning.plans import MOST_SCRATCH_BYTES, SMALLEST_K, LayerStep
from fusedlinear.planning.problem import Device, Problem, cdiv, power_of_two
from fusedlinear.planning.resources import has_warpgroups, loads_wide, shared_bytes

FEW_ROWS = 32  # up to here a layer is bound by reading its weight
VECTOR_ROWS = 4  # up to here float32 rows are cheaper one at a time than padded to a tensor-core tile
SPLIT_K_FROM = 2048  # at smaller K the second launch costs more than idle multiprocessors
MOST_TMA_ROWS = 2**30  # coordinates have 32 bits
TMA_FROM = 2**26  # multiply-adds; below this, building descriptors takes longer than the layer
MOST_TMA_OUTPUTS = 3


def _tma_fits(problem: Problem) -> bool:
    weights = [problem.layouts[each.weight] for each in problem.products]
    return (
        not problem.has_prologue
        and problem.dtypes[problem.products[0].read] == problem.dtype  # autocast may have left it as it was
        and problem.layouts[problem.products[0].read].lines_aligned(1)
        and (
            all(weight.lines_aligned(1) for weight in weights)
            or all(weight.lines_aligned(0) and not weight.lines_aligned(1) for weight in weights)
        )
    )


def _layer_shapes(problem: Problem, device: Device, thorough: bool) -> Iterator[LayerStep]:
    """Tiles for one weight of any size. They are few, because each is a compile."""
    rows, layer = problem.rows, problem.products[0]
    k, n = layer.inputs, layer.outputs
    tma = device.capability >= 90 and n >= 64
    tma &= rows <= MOST_TMA_ROWS and rows * k * n >= TMA_FROM
    tma &= problem.shape is None and len(problem.network.outputs) <= MOST_TMA_OUTPUTS
    tma &= all(problem.dtypes[at] != "bool" for at in problem.network.outputs)
    tma &= all(problem.result_layout(at).lines_aligned(1) for at in problem.network.outputs)
    short = 16 if rows <= 16 else 32

    if problem.dtype == "float64":
        # Elsewhere Triton's float64 product spills or does not compile.
        tiled = device.capability in (80, 90) and rows > VECTOR_ROWS
        yield (
            LayerStep(m=32, n=32, k=16, warps=4, stages=3)
            if tiled
            else LayerStep(m=1, n=8, k=128, warps=4, stages=1, arithmetic="vector")
        )
    elif problem.dtype == "float32":
        arithmetic = "tf32" if problem.tf32 else "split" if split_pays(device) else None
        if rows <= VECTOR_ROWS:
            yield LayerStep(m=1, n=8, k=256, warps=4, stages=1, arithmetic="vector")
        elif rows <= FEW_ROWS or arithmetic:
            # Short tiles convert their operands as they go: they never use the instruction that old
            # Hopper assemblers get wrong when its left operand is in registers.
            yield LayerStep(
                m=short,
                n=32,
                k=64 if arithmetic and short == 16 else 32,
                warps=4,
                stages=4,
                arithmetic=arithmetic or "native",
            )
        if rows > FEW_ROWS:
            yield LayerStep(m=64, n=64, k=16, warps=4, stages=3)
            if arithmetic:
                yield LayerStep(m=64, n=64, k=32, warps=4, stages=4, arithmetic=arithmetic, staged=True)
                if has_warpgroups(device):  # one launch, with no pass over x before it
                    yield LayerStep(m=64, n=64, k=32, warps=4, stages=3, arithmetic=arithmetic)
                    yield LayerStep(
                        m=128,
                        n=128 if device.capability == 90 else 64,
                        k=32,
                        warps=8,
                        stages=3,
                        arithmetic=arithmetic,
                    )
                large = tma and has_warpgroups(device)
                # On B200 each of the six products takes tensor memory of its own.
                width = 128 if large and device.capability == 90 else 64
                yield LayerStep(
                    m=128, n=width, k=32, warps=8, stages=4, arithmetic=arithmetic, tma=large, staged=True
                )
    else:
        before = problem.network.ancestors(layer.read)
        operands = [
            *(at for at in range(problem.network.inputs) if at in before),
            *(each.weight for each in problem.products),
        ]
        wide = all(loads_wide(problem.layouts[at], k) for at in operands)
        # Narrow tiles make enough programs for every multiprocessor, but cut a transposed weight too fine.
        narrow = (
            short == 16
            and cdiv(n, 32) < device.multiprocessors
            and problem.layouts[layer.weight].strides[1] == 1
        )
        yield LayerStep(
            m=short, n=16 if narrow else 32, k=256 if wide else 64, warps=2 if narrow else 4, stages=4
        )
        if rows > FEW_ROWS:
            # Without wide loads every element takes a register on its way to shared memory.
            yield LayerStep(m=64, n=64, k=64 if wide else 32, warps=4, stages=4)
            if tma and _tma_fits(problem):
                yield LayerStep(
                    m=128, n=128, k=64, warps=4 if has_warpgroups(device) else 8, stages=3, tma=True
                )
                if has_warpgroups(device):
                    yield LayerStep(m=128, n=256, k=64, warps=8, stages=4, tma=True)
            else:
                yield LayerStep(m=128, n=128, k=64 if wide else 32, warps=8, stages=3)
                if tma and (thorough or problem.has_prologue):  # a launch before it aligns the operands
                    yield LayerStep(
                        m=128,
                        n=256 if has_warpgroups(device) else 128,
                        k=64,
                        warps=8,
                        stages=4,
                        tma=True,
                        staged=True,
                    )


def layer_steps(problem: Problem, device: Device, thorough: bool = False) -> list[LayerStep]:
    """The steps for a single layer. `thorough` adds those that only timing should choose."""
    problem = problem.after_cast()
    dtypes = {dtype for at, dtype in enumerate(problem.dtypes) if dtype != "bool"}
    numbers = any(map(problem.is_number, range(problem.network.tensors)))
    if problem.dtype == "float64" and (numbers or dtypes != {"float64"}):
        return []
    if problem.dtype != "float64" and "float64" in problem.dtypes[problem.network.tensors :]:
        return []
    k, n = problem.products[0].inputs, problem.products[0].outputs
    steps = []
    for step in _layer_shapes(problem, device, thorough):
        least = 1 if step.arithmetic == "vector" else SMALLEST_K
        width = (
            step.n // 2 if len(problem.products) == 2 and step.n > 32 else step.n
        )  # a gated layer holds two products
        step = replace(
            step, n=min(width, max(least, power_of_two(n))), k=min(step.k, max(least, power_of_two(k)))
        )
        while shared_bytes(problem, step, device) > device.shared_bytes:
            shallower = step.stages > 3 or step.k <= SMALLEST_K
            step = replace(step, stages=step.stages - 1) if shallower else replace(step, k=step.k // 2)
        steps.append(step)

        tiles = cdiv(problem.rows, step.m) * cdiv(n, step.n)
        if (problem.rows <= FEW_ROWS or thorough) and not step.tma and k >= SPLIT_K_FROM:
            splits = min(2 * device.multiprocessors // tiles, k // (2 * step.k))
            if splits > 1:
                steps.append(replace(step, splits=splits))
        if thorough and step.stages > 1:
            for other in (replace(step, stages=step.stages + more) for more in (-1, 1)):
                if other.stages > 1 and shared_bytes(problem, other, device) <= device.shared_bytes:
                    steps.append(other)
    if problem.shape is not None:  # scratch memory is laid out for plain rows
        steps = [step for step in steps if step.launches == 1]
    # With tens of thousands of inputs, even the least pass of a staged step takes too much.
    return [step for step in steps if step.scratch_bytes(problem) <= MOST_SCRATCH_BYTES]
