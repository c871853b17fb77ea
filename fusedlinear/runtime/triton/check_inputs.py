"""Private inputs for the self-check, chosen so that every input column, weight and bias moves the result.

With plain random parameters a deep chain forgets its input: each sigmoid shrinks the differences between rows
fourfold, until they are smaller than a bfloat16 rounding.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.planning.problem import Layer, Layout, Problem
from fusedlinear.runtime.triton.arguments import torch_dtype

FEWEST_CANDIDATES = 256  # rows, for steady means and variances
LONGEST_SPIKE_PERIOD = 128  # rows
# Where a sum hardly varies, scaling it up would magnify little but rounding, layer after layer.
SMALLEST_SPREAD = 1 / 3  # a sum counts as varying by at least this share of the size of its terms
LARGEST_NOISE = 0.1  # and is scaled so that earlier roundings move it by no more than this
TINY = 1e-4  # stands in for the mean square of inputs that are all zero
JITTER = 0.02  # enough to change every rounding, and little else

KINK_MARGIN = 2  # times the most that rounding moved a sum in any candidate row
SUMMING_ERROR = 1e-4  # room for the order in which an accumulator adds
FEWEST_CLEAR_ROWS = 16

GRADIENT_SIZE = 1 / 16  # so that a sum over all rows stays within float16's range


def coarse_dtype(problem: Problem) -> torch.dtype:
    """The dtype whose rounding a right result shows. TF32 has float16's digits."""
    return torch.float16 if problem.tf32 else torch_dtype(problem.dtype)


def laid_out(values: Tensor, layout: Layout) -> Tensor:
    """`values` in `layout`, with NaN in its gaps. Along a stride of 0 the first value stands for all."""
    shape, offset = values.shape, int(not layout.aligned)
    extent = 1 + offset + sum((size - 1) * stride for size, stride in zip(shape, layout.strides, strict=True))
    memory = values.new_full((extent,), math.nan, dtype=torch_dtype(layout.dtype))
    tensor = memory.as_strided(shape, layout.strides, offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    tensor[distinct] = values[distinct]
    return tensor


class Random:
    """Float64 values from a generator of their own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.float64)

    def near_one(self, *shape: int) -> Tensor:
        """Of either sign, and between 0.5 and 1.5 in size: a zero would hide what it multiplies."""
        values = torch.rand(shape, generator=self._generator, device=self.device, dtype=torch.float64) * 2 - 1
        return values + torch.copysign(values.new_tensor(0.5), values)

    def choices(self, rows: Tensor, count: int) -> Tensor:
        return rows[torch.randint(len(rows), (count,), generator=self._generator, device=self.device)]

    def gradient(self, layout: Layout, rows: int, width: int) -> Tensor:
        return laid_out(GRADIENT_SIZE * self.near_one(rows, width), layout)


class Inputs:
    """Calibrated parameters for a problem, and rows of x that keep off the kinks of `kinked` activations.

    Near a kink a right result may fall on either side.
    """

    def __init__(self, random: Random, problem: Problem, kinked: Collection[str]) -> None:
        self._random, self._problem = random, problem
        # Rows that overlap in memory cannot be chosen one by one, so to avoid kinks they are made alike.
        overlapping = problem.x.strides == (1, 1) and problem.layers[0].inputs > 1
        self._x_is_uniform = overlapping and any(layer.activation.name in kinked for layer in problem.layers)
        candidates = self._candidate_rows(equal_columns=self._x_is_uniform or problem.x.strides[1] == 0)

        self._params: list[Tensor] = []
        self._before_kinks = 0  # how many of the parameters bear on a kink
        coarse = coarse_dtype(problem)
        exact, rounded = self._as_computed(candidates), candidates.to(coarse)
        clearance = torch.full_like(exact[:, 0], math.inf)  # from the nearest kink, in rounding errors
        for layer in problem.layers:
            params = self._calibrated(layer, exact, noise=rounded - exact)
            self._params += params
            sums = F.linear(exact, *map(self._as_computed, params))
            rounded_sums = F.linear(rounded.double(), *[param.to(coarse).double() for param in params])
            if layer.activation.name in kinked:
                self._before_kinks = len(self._params)
                error = (rounded_sums - sums).abs().amax(0) + SUMMING_ERROR / layer.activation.gain
                clearance = torch.minimum(clearance, (sums.abs() / error).amin(1))
                # A row that crosses the kink is dropped, and must not widen the later layers' margins.
                rounded_sums = torch.where(rounded_sums * sums > 0, rounded_sums, sums)
            if not problem.gated:
                exact, rounded = layer.activation.apply(sums), layer.activation.apply(rounded_sums.to(coarse))
        margin = clearance.topk(FEWEST_CLEAR_ROWS).values[-1].clamp(max=KINK_MARGIN)
        self._clear_rows = candidates[clearance >= margin]

    def samples(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """(x, parameters) without end. Later ones are like the first, but round differently."""
        random, count = self._random, self._problem.rows
        rows, params = self._clear_rows, self._params
        while True:
            if self._x_is_uniform:
                rows = rows[:1]
            yield laid_out(torch.cat((rows, random.choices(rows, count)))[:count], self._problem.x), params
            rows = random.choices(self._clear_rows, len(self._clear_rows))
            params = self._params[: self._before_kinks] + [
                (param * (1 + JITTER * random.normal(*param.shape))).to(param.dtype)
                for param in self._params[self._before_kinks :]
            ]

    def _as_computed(self, tensor: Tensor) -> Tensor:
        return tensor.to(torch_dtype(self._problem.dtype)).double()

    def _candidate_rows(self, equal_columns: bool) -> Tensor:
        """Half of each row's variance is in a few spikes, and each column has its spike in some row.

        Otherwise one lost column among thousands would move a sum by no more than its rounding.
        """
        problem, random = self._problem, self._random
        count, width = max(problem.rows, FEWEST_CANDIDATES), problem.layers[0].inputs
        if equal_columns:
            values = random.normal(count, 1).expand(count, width)
        else:
            period = min(problem.rows, width, LONGEST_SPIKE_PERIOD)
            values = random.normal(count, width)
            row, column = (torch.arange(size, device=random.device) % period for size in (count, width))
            values = torch.where(row[:, None] == column, values + values.sign() * period**0.5, values)
        return values.to(torch_dtype(problem.x.dtype))

    def _calibrated(self, layer: Layer, inputs: Tensor, noise: Tensor) -> list[Tensor]:
        """A weight and any bias. Over the rows of `inputs`, each sum has a spread near 1, a mean near 0."""
        random, gain, mean = self._random, layer.activation.gain, inputs.mean(0)
        weight = laid_out(random.near_one(layer.outputs, layer.inputs), layer.weight).double()
        if layer.bias is None:
            # Nothing else can cancel the inputs' mean, so take most of its direction out of the weight.
            size = mean.square().sum() + inputs.var(0).mean() + TINY
            weight = weight - torch.outer(weight @ mean, mean) / size
            # With a negative mean, a ReLU of a single input would always be zero.
            weight = torch.where((weight @ mean)[:, None] < 0, -weight, weight)
        variation = inputs if layer.bias is None else inputs - mean
        variances = (
            F.linear(variation, weight).square().mean(0),
            weight.square() @ (inputs.square().mean(0) + TINY) * SMALLEST_SPREAD**2,
            F.linear(noise, weight).square().mean(0) / LARGEST_NOISE**2,
        )
        # Spreads differ a little, or the weights of a layer with one input would all be alike.
        spread = (1 + random.near_one(layer.outputs) / 6) / gain
        weight = laid_out(weight * (spread / torch.stack(variances).amax(0).sqrt())[:, None], layer.weight)
        if layer.bias is None:
            return [weight]
        # The bias cancels the mean of the sums and goes a little further, so that it is never near zero.
        centring = -(weight.double() @ mean)
        beyond = torch.copysign(random.near_one(layer.outputs) / (2 * gain), centring)
        return [weight, laid_out(centring + beyond, layer.bias)]
