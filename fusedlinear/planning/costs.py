"""Estimates of a step's time. They rank candidates; none is a measurement."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from fusedlinear.network.stages import Elementwise, Linear
from fusedlinear.planning.plans import ChainStep, LayerStep, Step, operand_bytes
from fusedlinear.planning.problem import ALIGNMENT, BYTES, Device, Problem, Product, cdiv
from fusedlinear.planning.rates import rates
from fusedlinear.planning.resources import (
    WARPGROUP_ROWS,
    has_warpgroups,
    loads_wide,
    padded,
    shared_bytes,
    tiling,
)
from fusedlinear.planning.tiling import WARP_ROWS

# Tensor-core products that one multiply-add costs.
TENSOR_PASSES = {"native": 1, "tf32": 2, "split": 6}
# Per multiprocessor and clock.
L2_BYTES = 40
INSTRUCTIONS = 128
UNALIGNED_ELEMENTS = 10  # that go one by one from memory, through a register, to shared memory
# Instructions per element.
FINISH_INSTRUCTIONS = 5  # bias, rounding and store
SPLIT_INSTRUCTIONS = 9
CONVERT_INSTRUCTIONS = 2  # around each stage of a prologue
LATENCY_CLOCKS = 700  # of a load from memory
WARP_CLOCKS = 5  # that each warp of a tile spends on addresses and barriers at each layer
CHAIN_SHARE, SHORT_CHAIN_SHARE = 0.75, 0.3  # of the peak that a chain's products reach, by the tile's height
PLAIN_SHARE = 0.4  # of the float32 peak that Triton's multiply-add loop reaches
PAIRED_EXPOSURE = 0.4  # the share of the shorter phase that a second program does not hide
IDLE_BUS = 1.15  # a program that is not persistent leaves the bus idle while it starts and while it finishes
CAST_TRAFFIC = 1.5  # a cast reads float32 and writes half as many bytes

# Microseconds.
LAUNCH = 2.0  # on the device, around each kernel
OUR_HOST, DESCRIPTORS_HOST, TORCH_GEMM_HOST, TORCH_ELEMENTWISE_HOST = 6.0, 9.0, 10.0, 5.0
# The host runs ahead of the device, so the longer of the two sets the pace. The shorter still counts by this
# much, since it shows in a CUDA graph or in a busy model.
HIDDEN_SHARE = 0.2

# The share of the peak that torch's kernels reach.
TORCH_GEMM_SHARE, TORCH_FLOAT32_SHARE, TORCH_UNALIGNED_SHARE, TORCH_MEMORY_SHARE = 0.97, 0.85, 0.2, 0.9


class Cost(NamedTuple):
    clocks: float
    launches: int
    host: float  # microseconds


def split_pays(device: Device) -> bool:
    """Whether six tensor-core products are clearly faster than one plain float32 one."""
    return rates(device).tensor / TENSOR_PASSES["split"] > 1.5 * rates(device).float32


def _clocks_to_move(size: float, device: Device) -> float:
    return size / (rates(device).memory_bytes * device.multiprocessors)


def _memory_clocks(problem: Problem, device: Device, values: Iterable[int] | None = None) -> float:
    """To read or write each of `values` once: by default, the tensors and the outputs."""
    network, weights = problem.network, {each.weight: each.outputs for each in problem.products}
    size = 0
    for at in (*range(network.tensors), *network.outputs) if values is None else values:
        layout = problem.layouts[at] if at < network.tensors else problem.result_layout(at)
        rows = weights.get(at) or (problem.rows if layout.strides and layout.strides[0] else 1)
        size += (
            rows * (problem.groups if layout.group_stride else 1) * problem.widths[at] * BYTES[layout.dtype]
        )
    return _clocks_to_move(size, device)


def _multiply_rate(problem: Problem, arithmetic: str, device: Device) -> float:
    if problem.dtype == "float64":
        return rates(device).float64
    if arithmetic in ("vector", "scalar") or (arithmetic == "native" and problem.dtype == "float32"):
        return rates(device).float32
    return rates(device).tensor / TENSOR_PASSES[arithmetic]


def _share_of_peak(problem: Problem, step: LayerStep, device: Device) -> float:
    """Small tiles are bound by shared memory, and Triton's plain multiply-add loop by its loads."""
    if step.arithmetic == "vector" or (step.arithmetic == "native" and BYTES[problem.dtype] > 2):
        return PLAIN_SHARE
    area = step.m * step.n * len(problem.products) * (2 if step.arithmetic == "split" else 1)
    if not has_warpgroups(device):
        return 0.9 if area >= 128 * 128 else 0.65 if area >= 64 * 64 else 0.35
    share = 0.95 if area >= 128 * 256 else 0.85 if area >= 128 * 128 else 0.5 if area >= 64 * 64 else 0.2
    return share if step.tma else 0.85 * share


def _layer_clocks(problem: Problem, step: LayerStep, device: Device) -> float:
    layer, branches = problem.products[0], len(problem.products)
    steps = cdiv(cdiv(layer.inputs, step.k), step.splits)
    k, area = steps * step.k, step.m * step.n * branches
    multiply = (
        area * k / _multiply_rate(problem, step.arithmetic, device) / _share_of_peak(problem, step, device)
    )

    prologue = problem.network.ancestors(layer.read)
    instructions = {value: stage.op.instructions for value, stage in problem.network.numbered()}
    before = sum(count + CONVERT_INSTRUCTIONS for value, count in instructions.items() if value in prologue)
    after = sum(count for value, count in instructions.items() if value not in prologue)
    operands = [(each.weight, step.n) for each in problem.products]
    inputs = [(at, min(step.m, problem.rows)) for at in range(problem.network.inputs) if at in prologue]
    operands += inputs[:1] if step.staged else inputs  # staging makes one matrix of them all
    load, pipelined = 0.0, step.stages > 1
    size = operand_bytes(step.arithmetic, problem.dtype) if step.staged else BYTES[problem.dtype]
    for at, lines in operands:
        wide = step.staged or step.tma or size > 2 or loads_wide(problem.layouts[at], layer.inputs)
        load += lines * k * (size / L2_BYTES if wide else 1 / UNALIGNED_ELEMENTS)
        pipelined &= wide
    if not step.staged:
        # Warps that share rows each convert their own copy of the input.
        rows = max(step.m, 16 * step.warps) if step.m > 1 else 1
        multiply += rows * k * before / INSTRUCTIONS
        if step.arithmetic == "split":
            multiply += (rows + step.n * branches) * k * SPLIT_INSTRUCTIONS / INSTRUCTIONS

    loop = max(multiply, load)
    finish = (step.m * step.n * after + area * FINISH_INSTRUCTIONS) / INSTRUCTIONS
    tiles = problem.groups * cdiv(problem.rows, step.m) * cdiv(layer.outputs, step.n) * step.splits
    waves = cdiv(tiles, device.multiprocessors)
    # Where two programs share a multiprocessor, one finishes its tile while the other multiplies.
    paired = waves > 1 and step.warps <= 4 and 2 * shared_bytes(problem, step, device) <= device.shared_bytes
    work = waves * (max(loop, finish) + min(loop, finish) * (PAIRED_EXPOSURE if paired else 1))
    waiting = LATENCY_CLOCKS * (1 + steps / (step.stages - 1 if pipelined else 1))
    memory = _memory_clocks(problem, device) * (1 if step.tma or step.m < WARPGROUP_ROWS else IDLE_BUS)
    clocks = max(work, waiting, memory)
    if step.launches > 1:  # scratch memory is written, then read
        restagings = len(step.largest_pass(problem).outputs) - 1  # of x, for each further part of the outputs
        scratch = step.bytes_for(problem, problem.rows, layer.outputs)
        scratch += restagings * step.bytes_for(problem, problem.rows, 0)
        clocks += _clocks_to_move(2 * scratch, device)
    return clocks


def _layer_cost(problem: Problem, step: LayerStep, device: Device) -> Cost:
    passes = step.passes(problem)
    clocks, launches = _layer_clocks(problem.after_cast(), step, device), passes * step.launches
    host = launches * OUR_HOST + (passes * DESCRIPTORS_HOST if step.tma else 0)
    if weights := [at for at in problem.casts if at >= problem.network.inputs]:
        # torch keeps the weights that autocast has cast; we never keep a copy.
        clocks += CAST_TRAFFIC * _memory_clocks(problem, device, weights)
        host += 2 * len(weights) * TORCH_ELEMENTWISE_HOST
    return Cost(clocks, launches, host)


def _element_instructions(problem: Problem, step: ChainStep) -> float:
    """For one row, of everything but the products themselves."""
    layout, total = tiling(problem, step), 0.0
    # Warps that share rows each split their own copy of an operand.
    copies = max(WARP_ROWS * step.warps // step.rows, 1)
    split = SPLIT_INSTRUCTIONS * copies if step.arithmetic == "split" else 0
    for value, (op, _, _) in problem.network.numbered():
        # Narrow values from memory share their tiles, and so have next to no padding.
        width = padded(problem.widths[value], step) if layout.is_computed(value) else problem.widths[value]
        if not isinstance(op, Linear):
            total += width * op.instructions
        elif step.arithmetic != "scalar":
            total += (
                width * FINISH_INSTRUCTIONS + problem.widths[problem.network.producer(value).reads[0]] * split
            )
    return total


def _chain_clocks(problem: Problem, step: ChainStep, device: Device) -> float:
    layout, products, size = tiling(problem, step), problem.products, BYTES[problem.dtype]
    weights, turns = 0, 0
    pipelined = exposed = 0.0  # clocks to load the weights that a loop fetches ahead, and the others
    for each in products:
        cover = layout.reads[each.value]
        looped = sum(cdiv(run.width, step.streamed) for run in cover.loops)
        elements = (cover.held + looped * step.streamed) * padded(each.outputs, step)
        wide = size > 2 or loads_wide(problem.layouts[each.weight], each.inputs, is_compiled_in=True)
        clocks = elements * (size / L2_BYTES if wide else 1 / UNALIGNED_ELEMENTS)
        if wide and step.stages > 2 and (looped or each.value in layout.in_loops):
            pipelined += clocks
        else:
            exposed += clocks
        if step.arithmetic == "split":
            exposed += elements * SPLIT_INSTRUCTIONS / INSTRUCTIONS
        weights += elements
        turns += looped + sum(cdiv(run.width, step.streamed) for run in cover.collected)

    multiply = step.rows * weights / _multiply_rate(problem, step.arithmetic, device)
    finish = step.rows * _element_instructions(problem, step) / INSTRUCTIONS
    if step.arithmetic == "scalar":  # one unit does it all, and each warp loads each weight
        tile = multiply + finish + weights * step.warps / 4
    else:
        multiply /= SHORT_CHAIN_SHARE if 1 < step.rows < WARPGROUP_ROWS else CHAIN_SHARE
        # Overlap needs a second warpgroup on the multiprocessor, of this program or of another.
        overlap = step.warps > 4 or 2 * shared_bytes(problem, step, device) <= device.shared_bytes
        tile = max(multiply, finish) + min(multiply, finish) * (0.5 if overlap else 1)
        tile += WARP_CLOCKS * step.warps * (len(products) + turns)
        if not step.resident:
            tile = max(tile, pipelined) + exposed * (1 if step.rows < WARPGROUP_ROWS else 0.5)
    waves = cdiv(problem.groups * cdiv(problem.rows, step.rows), device.multiprocessors)
    waits = 1.0
    if not (step.resident or step.arithmetic in ("vector", "scalar")):
        waits = max(len(products), 1) + (turns if step.stages < 3 else 0)
    work = waves * tile + (exposed if step.resident else 0) + LATENCY_CLOCKS * waits
    return max(work, _memory_clocks(problem, device))


def torch_fuses(problem: Problem) -> bool:
    """Whether this is one layer whose activation cuBLASLt applies. Its GELU is too coarse for float32."""
    network = problem.network
    if len(network.stages) != 2 or network.axis != -1 or network.outputs != (network.tensors + 1,):
        return False
    layer, activation = network.stages
    names = {2: ("relu", "gelu_tanh"), 4: ("relu",), 8: ()}[BYTES[problem.dtype]]
    is_named = isinstance(activation.op, Elementwise) and activation.op.name in names
    return (
        is_named
        and layer.op == Linear()
        and layer.reads + layer.params == (0, 1, 2)
        and activation.reads == (3,)
    )


def _torch_product_clocks(problem: Problem, layer: Product, device: Device) -> float:
    size = BYTES[problem.dtype]
    tf32 = problem.arithmetic == "tf32"
    rate = _multiply_rate(problem, "tf32" if tf32 else "native", device)
    if size > 2 and not tf32:
        rate *= TORCH_FLOAT32_SHARE
    elif layer.inputs * size % ALIGNMENT or layer.outputs * size % ALIGNMENT:
        rate *= TORCH_UNALIGNED_SHARE
    else:
        rate *= TORCH_GEMM_SHARE
    multiply = problem.groups * problem.rows * layer.inputs * layer.outputs / rate / device.multiprocessors
    memory = _memory_clocks(problem, device, (layer.read, layer.weight, layer.value)) / TORCH_MEMORY_SHARE
    return max(multiply, memory, 2 * LATENCY_CLOCKS)


def _torch_cost(problem: Problem, device: Device) -> Cost:
    passes = [
        (value, *stage.reads)
        for value, stage in problem.network.numbered()
        if not isinstance(stage.op, Linear) and not torch_fuses(problem)
    ]
    clocks = sum(_torch_product_clocks(problem, each, device) for each in problem.products)
    clocks += sum(_memory_clocks(problem, device, values) for values in passes)
    host = len(problem.products) * TORCH_GEMM_HOST + len(passes) * TORCH_ELEMENTWISE_HOST
    return Cost(clocks, len(problem.products) + len(passes), host)


def microseconds(problem: Problem, step: Step, device: Device) -> float:
    """The estimated time of a step among others."""
    if isinstance(step, ChainStep):
        cost = Cost(_chain_clocks(problem, step, device), 1, OUR_HOST)
    elif isinstance(step, LayerStep):
        cost = _layer_cost(problem, step, device)
    else:
        cost = _torch_cost(problem, device)
    on_device = cost.clocks / rates(device).clocks_per_microsecond + cost.launches * LAUNCH
    return max(cost.host, on_device) + HIDDEN_SHARE * min(cost.host, on_device)
