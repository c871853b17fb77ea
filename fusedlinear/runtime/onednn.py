"""Layers on the CPU by oneDNN's matrix product, where it is faster than torch's own and as accurate."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.planning.problem import power_of_two
from fusedlinear.runtime.private import has_onednn_linear, onednn_linear, onednn_precision
from fusedlinear.runtime.settings import setting_up

# Savings are counted in terms, the multiply-adds of a float32 product.
# A million save about 10 µs, and a call costs as much.
LEAST_TERMS = 2**21  # that a call must save on each thread
LEAST_ROWS = 32  # fewer do not repay oneDNN's repacking of the weight
NARROW = range(3, 12)  # counts of outputs at which torch's product has a cost for each row, however short
NARROW_ROW_TERMS = 768  # that cost
TANH_TERMS = 96  # saved on each output by oneDNN's own tanh
BFLOAT16_SHARE = 1 / 16  # of what it saves on a float32 product
MOST_INPUTS_TO_AN_OUTPUT = 24  # beyond this, on few outputs, both libraries only wait for memory

# oneDNN adds up each sum in one run. torch's product may keep several shorter ones, and so round less.
RUN_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
SHORTEST_RUN, LONGEST_RUN = 96, 512
LEAST_ROWS_FOR_RUNS, LEAST_OUTPUTS_FOR_RUNS = 128, 64  # to repay the copies of each run's weights and inputs
LEAST_TERMS_FOR_RUNS = 2**24  # on each thread: those copies can be fresh pages from the system at each call
# oneDNN takes a layer only if the norm of its error is within this many times torch's. The rule allows 2,
# and on sums of one sign the ratio is about the square of that on the trial's random ones.
MOST_ERROR_RATIO = 1.25
LARGEST_TRIAL = 1024  # rows and outputs; more of them do not change the order of a sum

SIGNIFICANT_BITS = 4  # of a round count of rows


def round_down(rows: int) -> int:
    """oneDNN generates and keeps code for each shape, so it gets only eight row counts to a doubling."""
    dropped = max(rows.bit_length() - SIGNIFICANT_BITS, 0)
    return rows >> dropped << dropped


@functools.cache
def leads(dtype: torch.dtype) -> bool:
    """Whether oneDNN's layer is faster than `F.linear` on this processor.

    In float32 `F.linear` calls MKL, which leaves AVX-512 unused on AMD's, which alone have SSE4a.
    In bfloat16 it calls oneDNN too, but takes a pass of its own for the bias.
    """
    processor = torch.cpu.get_capabilities()
    if dtype == torch.float32:
        return bool(
            torch.backends.mkl.is_available() and processor.get("sse4a") and processor.get("avx512_f")
        )
    return dtype == torch.bfloat16 and bool(processor.get("avx512_bf16"))


def saved_terms(shape: torch.Size, tanh: bool, dtype: torch.dtype) -> float:
    """What oneDNN saves on each row of a layer whose weight has this shape."""
    outputs, inputs = shape
    if outputs < LEAST_OUTPUTS_FOR_RUNS:
        longest = min(LONGEST_RUN, MOST_INPUTS_TO_AN_OUTPUT * outputs)
    else:
        longest = LONGEST_RUN * RUN_COUNTS[-1]
    if not leads(dtype) or outputs == 1 or inputs > longest:
        return 0
    terms = outputs * inputs * (1 if dtype == torch.float32 else BFLOAT16_SHARE)
    if outputs in NARROW:
        terms = max(terms, NARROW_ROW_TERMS)
    return terms + (TANH_TERMS * outputs if tanh else 0)


def _by_torch(tanh: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    z = F.linear(x, weight, bias)
    return z.tanh_() if tanh else z


def _in_runs(runs: int, tanh: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each sum is cut into `runs` parts, which are then added."""
    if runs == 1:
        return onednn_linear(x, weight, bias, "tanh" if tanh else "none")
    (inputs, weights), *others = zip(x.tensor_split(runs, -1), weight.tensor_split(runs, 1), strict=True)
    z = onednn_linear(inputs, weights, bias, "none")
    for inputs, weights in others:
        z += onednn_linear(inputs, weights, None, "none")
    return z.tanh_() if tanh else z


@functools.lru_cache(maxsize=4096)
def _fewest_accurate_runs(
    rows: int, outputs: int, inputs: int, tanh: bool, dtype: torch.dtype, _settings: object
) -> int | None:
    """In how many runs oneDNN is about as accurate as torch on such a layer, tried on private random inputs.

    That depends on the shape, the processor, the BLAS library and torch's settings, so no table could say.
    """
    generator = torch.Generator().manual_seed(0)
    layer = [
        (scale * torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")).to(dtype)
        for size, scale in (((rows, inputs), 1), ((outputs, inputs), inputs**-0.5), ((outputs,), 0.1))
    ]
    exact_sum, torch_sum = F.linear(*[each.double() for each in layer]), F.linear(*layer)

    def is_accurate(runs: int, tanh: bool) -> bool:
        exact, theirs = (exact_sum.tanh(), torch_sum.tanh()) if tanh else (exact_sum, torch_sum)
        return bool(
            (_in_runs(runs, tanh, *layer) - exact).norm() <= MOST_ERROR_RATIO * (theirs - exact).norm()
        )

    may_cut = rows >= LEAST_ROWS_FOR_RUNS and outputs >= LEAST_OUTPUTS_FOR_RUNS and dtype == torch.float32
    for runs in RUN_COUNTS:
        if runs > 1 and not (may_cut and inputs >= runs * SHORTEST_RUN):
            break
        # The sum is tried alone too, since the rounding of tanh could hide its error.
        if (
            inputs <= runs * LONGEST_RUN
            and is_accurate(runs, False)
            and (not tanh or is_accurate(runs, True))
        ):
            return runs
    return None


@functools.lru_cache(maxsize=4096)
def _runs(
    rows: int, shape: torch.Size, tanh: bool, dtype: torch.dtype, threads: int, precision: str
) -> int | None:
    saved = rows * saved_terms(shape, tanh, dtype) / threads
    if rows < LEAST_ROWS or saved < LEAST_TERMS or rows != round_down(rows):
        return None
    trial_rows, trial_outputs = min(power_of_two(rows + 1) // 2, LARGEST_TRIAL), min(shape[0], LARGEST_TRIAL)
    with setting_up():
        runs = _fewest_accurate_runs(trial_rows, trial_outputs, shape[1], tanh, dtype, (threads, precision))
    return runs if runs == 1 or saved >= LEAST_TERMS_FOR_RUNS else None


def layer(tanh: bool, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of tensors whose shapes fit, and then perhaps tanh, by oneDNN or by torch.

    Of oneDNN's activations only tanh is of use: its ReLU turns NaN into 0, and its sigmoid is no faster.
    """
    dtype, shape = x.dtype, weight.shape
    if weight.dtype == dtype and (bias is None or bias.dtype == dtype) and has_onednn_linear(dtype):
        runs = _runs(x.numel() // shape[1], shape, tanh, dtype, torch.get_num_threads(), onednn_precision())
        if runs is not None:
            return _in_runs(runs, tanh, x, weight, bias)
    return _by_torch(tanh, x, weight, bias)
