"""Estimates of a step's time and shared memory. They rank candidates; none is a measurement."""

from __future__ import annotations

from fusedlinear.planning.plans import ChainStep, LayerStep, Step, operand_bytes
from fusedlinear.planning.problem import ALIGNMENT, BYTES, Device, Layout, Problem, cdiv
from fusedlinear.planning.rates import rates

# Tensor-core products that one multiply-add costs.
PRODUCTS = {"native": 1, "tf32": 2, "split": 6}
# Per multiprocessor and clock.
L2_BYTES = 40
INSTRUCTIONS = 128
UNALIGNED_ELEMENTS = 10  # that go one by one from memory, through a register, to shared memory
# Instructions per element.
FINISH_INSTRUCTIONS = 5  # bias, rounding and store
SPLIT_INSTRUCTIONS = 9
LATENCY_CLOCKS = 700  # of a load from memory
WARP_CLOCKS = 5  # that each warp of a tile spends on addresses and barriers at each layer
WARPGROUP_ROWS = 64  # below this, Hopper and later fall back to their slower tensor-core instruction

# Microseconds.
LAUNCH = 2.0  # on the device, around each kernel
OUR_HOST, DESCRIPTORS_HOST, TORCH_GEMM_HOST, TORCH_ELEMENTWISE_HOST = 6.0, 9.0, 10.0, 5.0

# The share of the peak that torch's kernels reach.
TORCH_GEMM_SHARE, TORCH_FLOAT32_SHARE, TORCH_UNALIGNED_SHARE, TORCH_MEMORY_SHARE = 0.97, 0.85, 0.2, 0.9


def split_pays(device: Device) -> bool:
    """Whether six tensor-core products are clearly faster than one plain float32 one."""
    return rates(device).tensor / PRODUCTS["split"] > 1.5 * rates(device).float32


def has_warpgroups(device: Device) -> bool:
    """Whether tensor cores read their operands straight from shared memory."""
    return device.capability // 10 in (9, 10)


def loads_wide(layout: Layout, width: int) -> bool:
    """Whether a matrix with rows `width` long is read in 16-byte pieces."""
    if layout.strides == (width, 1):
        return layout.lines_aligned(1)
    return layout.aligned and 1 in layout.strides and max(layout.strides) % ALIGNMENT == 0


def _buffers(stages: int, rows: int, device: Device) -> int:
    return stages if has_warpgroups(device) and rows >= WARPGROUP_ROWS else max(stages - 1, 1)


def padded_shapes(step: ChainStep, problem: Problem) -> list[tuple[int, int]]:
    return [(sum(step.chunks(each.inputs)), sum(step.chunks(each.outputs))) for each in problem.layers]


def shared_bytes(problem: Problem, step: LayerStep | ChainStep, device: Device) -> int:
    """An upper estimate of the shared memory of one program."""
    size, operand = BYTES[problem.dtype], operand_bytes(step.arithmetic, problem.dtype)
    slack = 512  # barriers
    if step.arithmetic == "vector":
        return 16384
    if isinstance(step, LayerStep):
        elements = (step.m + step.n * len(problem.layers)) * step.k
        # Blackwell's pipeline grows with each product that waits for another.
        extra = 3 * (device.capability // 10 == 10 and step.staged and step.arithmetic == "split")
        buffers = _buffers(step.stages, step.m, device) + extra
        pipeline = buffers * elements * (operand if step.staged else size)
        converted = elements * operand * (step.arithmetic != "native" and not step.staged)
        return pipeline + converted + step.tma * step.m * step.n // 2 * size + slack

    shapes = padded_shapes(step, problem)
    x = 0 if step.streamed else step.rows * shapes[0][0] * operand
    y = step.rows * min(step.chunk, shapes[-1][1]) * size
    if step.resident:
        return sum(k * n for k, n in shapes) * operand + x + y + slack
    slabs = max([2 * k * min(n, step.chunk) * operand for k, n in shapes[step.streamed :]], default=0)
    stream = 0
    if step.streamed:
        loaded = max(BYTES[problem.x.dtype], BYTES[problem.layers[0].weight.dtype])
        converted = operand * (step.arithmetic != "native" or problem.needs_cast)
        stream = (step.rows + shapes[0][1]) * step.chunk
        stream *= _buffers(step.stages, step.rows, device) * loaded + converted
    return max(x + max(slabs, y), stream) + slack


def _memory_clocks(problem: Problem, device: Device, extra_bytes: float = 0) -> float:
    first, last = problem.layers[0], problem.layers[-1]
    outputs = last.outputs * (1 + problem.keep_sums * len(problem.layers))
    weights = sum(each.inputs * each.outputs for each in problem.layers)
    moved = (problem.rows * (first.inputs + outputs) + weights) * BYTES[problem.dtype] + extra_bytes
    return moved / (rates(device).memory_bytes * device.multiprocessors)


def _multiply_rate(problem: Problem, arithmetic: str, device: Device) -> float:
    if problem.dtype == "float64":
        return rates(device).float64
    if arithmetic == "vector" or (arithmetic == "native" and problem.dtype == "float32"):
        return rates(device).float32
    return rates(device).tensor / PRODUCTS[arithmetic]


def _share_of_peak(problem: Problem, step: LayerStep, device: Device) -> float:
    """Small tiles are bound by shared memory, and Triton's plain multiply-add loop by its loads."""
    if step.arithmetic == "vector" or (step.arithmetic == "native" and BYTES[problem.dtype] > 2):
        return 0.4
    area = step.m * step.n * len(problem.layers) * (2 if step.arithmetic == "split" else 1)
    if not has_warpgroups(device):
        return 0.9 if area >= 128 * 128 else 0.65 if area >= 64 * 64 else 0.35
    share = 0.95 if area >= 128 * 256 else 0.85 if area >= 128 * 128 else 0.5 if area >= 64 * 64 else 0.2
    return share if step.tma else 0.85 * share


def _layer_clocks(problem: Problem, step: LayerStep, device: Device) -> float:
    layer, branches = problem.layers[0], len(problem.layers)
    steps = cdiv(cdiv(layer.inputs, step.k), step.splits)
    k, area = steps * step.k, step.m * step.n * branches
    multiply = (
        area * k / _multiply_rate(problem, step.arithmetic, device) / _share_of_peak(problem, step, device)
    )

    load, pipelined = 0.0, step.stages > 1
    size = operand_bytes(step.arithmetic, problem.dtype) if step.staged else BYTES[problem.dtype]
    for layout, lines in [(problem.x, min(step.m, problem.rows))] + [
        (each.weight, step.n) for each in problem.layers
    ]:
        wide = step.staged or step.tma or size > 2 or loads_wide(layout, layer.inputs)
        load += lines * k * (size / L2_BYTES if wide else 1 / UNALIGNED_ELEMENTS)
        pipelined &= wide
    if step.arithmetic == "split" and not step.staged:
        multiply += (step.m * step.warps + step.n * branches) * k * SPLIT_INSTRUCTIONS / INSTRUCTIONS

    loop = max(multiply, load)
    finish = area * (layer.activation.kind.instructions + FINISH_INSTRUCTIONS) / INSTRUCTIONS
    tiles = cdiv(problem.rows, step.m) * cdiv(layer.outputs, step.n) * step.splits
    waves = cdiv(tiles, device.multiprocessors)
    # Where two programs share a multiprocessor, one finishes its tile while the other multiplies.
    paired = waves > 1 and step.warps <= 4 and 2 * shared_bytes(problem, step, device) <= device.shared_bytes
    work = waves * (max(loop, finish) + min(loop, finish) * (0.4 if paired else 1))
    waiting = LATENCY_CLOCKS * (1 + steps / (step.stages - 1 if pipelined else 1))
    # A program that is not persistent leaves the bus idle while it starts and while it finishes.
    memory = _memory_clocks(problem, device) * (1 if step.tma or step.m < WARPGROUP_ROWS else 1.15)
    clocks = max(work, waiting, memory)
    if step.launches > 1:  # scratch memory is written, then read
        restagings = len(step.largest_pass(problem).outputs) - 1  # of x, for each further part of the outputs
        scratch = step.bytes_for(problem, problem.rows, layer.outputs)
        scratch += restagings * step.bytes_for(problem, problem.rows, 0)
        clocks += 2 * scratch / (rates(device).memory_bytes * device.multiprocessors)
    return clocks


def _chain_clocks(problem: Problem, step: ChainStep, device: Device) -> float:
    shapes, size = padded_shapes(step, problem), BYTES[problem.dtype]
    weights = sum(k * n for k, n in shapes)
    multiply = step.rows * weights / _multiply_rate(problem, step.arithmetic, device) / 0.75
    split = SPLIT_INSTRUCTIONS * (step.arithmetic == "split")
    finish = sum(
        step.rows * n * (each.activation.kind.instructions + FINISH_INSTRUCTIONS + split) / INSTRUCTIONS
        for each, (_, n) in zip(problem.layers, shapes, strict=True)
    )
    load = weights * (size / L2_BYTES + split / INSTRUCTIONS)
    waves = cdiv(cdiv(problem.rows, step.rows), device.multiprocessors)
    # Overlap needs a second warpgroup on the multiprocessor, of this program or of another.
    overlap = step.warps > 4 or 2 * shared_bytes(problem, step, device) <= device.shared_bytes
    tile = (
        max(multiply, finish)
        + min(multiply, finish) * (0.5 if overlap else 1)
        + WARP_CLOCKS * step.warps * step.depth
    )
    if not step.resident:
        tile += load * (1 if step.arithmetic == "vector" else 0.5)
    work = (
        waves * tile
        + step.resident * load
        + LATENCY_CLOCKS * (1 if step.resident or step.arithmetic == "vector" else step.depth)
    )
    return max(work, _memory_clocks(problem, device))


def torch_fuses(problem: Problem) -> bool:
    """Whether this is one layer whose activation cuBLASLt applies. Its GELU is too coarse for float32."""
    layer, *others = problem.layers
    names = {2: ("relu", "gelu_tanh"), 4: ("relu",), 8: ()}[BYTES[problem.dtype]]
    return not others and layer.bias is not None and layer.activation.name in names


def _torch_estimate(problem: Problem, device: Device) -> tuple[float, int, float]:
    layer, branches, size = problem.layers[0], len(problem.layers), BYTES[problem.dtype]
    rate = _multiply_rate(problem, "tf32" if problem.tf32 else "native", device)
    if size > 2 and not problem.tf32:
        rate *= TORCH_FLOAT32_SHARE
    elif layer.inputs * size % ALIGNMENT or layer.outputs * size % ALIGNMENT:
        rate *= TORCH_UNALIGNED_SHARE
    else:
        rate *= TORCH_GEMM_SHARE
    multiply = problem.rows * layer.inputs * layer.outputs * branches / rate / device.multiprocessors
    passes = (layer.activation.name != "identity" and not torch_fuses(problem)) + problem.gated
    output = problem.rows * layer.outputs * size / (rates(device).memory_bytes * device.multiprocessors)
    clocks = max(multiply, _memory_clocks(problem, device) / TORCH_MEMORY_SHARE, 2 * LATENCY_CLOCKS)
    clocks += (2 * passes + problem.gated) * output
    return clocks, branches + passes, branches * TORCH_GEMM_HOST + passes * TORCH_ELEMENTWISE_HOST


def microseconds(problem: Problem, step: Step, device: Device) -> float:
    """The estimated time of a step among others, where the host runs ahead of the device."""
    if isinstance(step, ChainStep):
        clocks, launches, host = _chain_clocks(problem, step, device), 1, OUR_HOST
    elif isinstance(step, LayerStep):
        passes = step.passes(problem)
        clocks, launches = _layer_clocks(problem.after_cast(), step, device), passes * step.launches
        host = launches * OUR_HOST + (passes * DESCRIPTORS_HOST if step.tma else 0)
        if problem.needs_cast:  # torch keeps the weights that autocast has cast; we never keep a copy
            weights = sum(each.inputs * each.outputs for each in problem.layers)
            clocks += _memory_clocks(problem._replace(rows=0), device, 4 * weights)
            host += 2 * len(problem.layers) * TORCH_ELEMENTWISE_HOST
    else:
        clocks, launches, host = _torch_estimate(problem, device)
    on_device = clocks / rates(device).clocks_per_microsecond + launches * LAUNCH
    # The hidden one of the two still counts a little: in a CUDA graph, or in a busy model, it shows.
    return max(host, on_device) + 0.2 * min(host, on_device)
