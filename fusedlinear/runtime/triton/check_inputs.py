"""Private inputs for the self-check, chosen so that every input column, weight and bias moves the result.

With plain random parameters a deep chain forgets its input: each sigmoid shrinks the differences between rows
fourfold, until they are smaller than a bfloat16 rounding.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.stages import Elementwise, Op
from fusedlinear.network.twin import form_in, in_dtype
from fusedlinear.planning.problem import Layout, Problem, Product
from fusedlinear.runtime.problems import torch_dtype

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
SMALLEST_JUMP = 0.5
MOST_TIMES_USUAL_ERROR = 8  # of a row that is kept
GROUP_SPREAD = 0.25

GRADIENT_SIZE = 1 / 16  # so that a sum over all rows stays within float16's range


def coarse_dtype(problem: Problem) -> torch.dtype:
    """The dtype whose rounding a right result shows. TF32 has float16's digits."""
    dtypes = [torch_dtype(name) for name in problem.dtypes[problem.network.tensors :] if name != "bool"]
    dtypes += [torch.float16] if problem.arithmetic == "tf32" else []
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def laid_out(values: Tensor, layout: Layout) -> Tensor:
    """`values` in `layout`, with NaN in its gaps. Along a stride of 0 the first value stands for all."""
    shape, offset = values.shape, int(not layout.aligned)
    layout = layout._replace(strides=layout.strides[-values.dim() :])
    extent = 1 + offset + sum((size - 1) * stride for size, stride in zip(shape, layout.strides, strict=True))
    memory = values.new_full((extent,), math.nan, dtype=torch.float32).to(torch_dtype(layout.dtype))
    tensor = memory.as_strided(shape, layout.strides, offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    tensor[distinct] = values[distinct].to(tensor.dtype)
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
    """Calibrated tensors for a problem, with rows that keep off the kinks of `kinked` activations.

    Near a kink or a jump a right result may fall on either side. Each tensor is a matrix, after an axis of groups
    if the problem has any; only a stage's vector is a vector.
    """

    def __init__(self, random: Random, problem: Problem, kinked: Collection[str]) -> None:
        self._random, self._problem, self._kinked = random, problem, kinked
        network = problem.network
        self._vectors = {at for stage in network.stages for at in stage.params} - {
            each.weight for each in problem.products
        }
        read = {at for stage in network.stages for at in stage.reads if at < network.tensors}
        self._on_rows = [
            at for at in sorted(read) if at < network.inputs or any(problem.layouts[at].strides[:1])
        ]
        self._has_jumps = any(self._jumps(stage.op) for stage in network.stages)
        # Rows that overlap in memory cannot be chosen one by one, so to avoid kinks they are made alike.
        overlaps = any(
            problem.layouts[at].strides == (1, 1) and problem.widths[at] > 1 for at in self._on_rows
        )
        self._are_rows_alike = overlaps and self._has_jumps and problem.shape is None

        self._count = max(problem.rows, FEWEST_CANDIDATES)
        for is_positive in (False, True):  # a logarithm or a root may need that
            self._tensors = {at: self._candidate_rows(at, is_positive) for at in self._on_rows}
            clearance = self._calibrate()
            if (clearance > 0).sum() >= FEWEST_CLEAR_ROWS:
                break
        margin = clearance.topk(FEWEST_CLEAR_ROWS).values[-1].clamp(max=KINK_MARGIN)
        self._clear_rows = (clearance >= margin).nonzero()[:, 0]

    def _jumps(self, op: Op) -> bool:
        return isinstance(op, Elementwise) and (op.name in self._kinked or op.on_device.jumps)

    def _calibrate(self) -> Tensor:
        """Choose the other tensors stage by stage. Gives each row's distance from trouble, in rounding errors."""
        problem, network, coarse = self._problem, self._problem.network, coarse_dtype(self._problem)
        exact = {at: self._as_computed(at) for at in self._tensors}
        rounded = {at: in_dtype(each, coarse) for at, each in exact.items()}
        clearance = torch.full((self._count,), math.inf, dtype=torch.float64, device=self._random.device)
        products = {each.value: each for each in problem.products}
        self._before_jumps: set[int] = set()  # the tensors that bear on a kink or a jump
        for value, (op, reads, params) in network.numbered():
            if value in products:
                inputs = exact[reads[0]]
                made = self._calibrated(products[value], inputs, noise=rounded[reads[0]] - inputs)
                self._tensors = dict(zip(params, made, strict=True)) | self._tensors
            for at in (*reads, *params):
                if at not in exact:
                    if at not in self._tensors:  # positive, as a variance or a divisor has to be
                        self._tensors[at] = self._random.near_one(problem.widths[at]).abs()
                    exact[at] = self._as_computed(at)
                    rounded[at] = in_dtype(exact[at], coarse)
            operands = [
                [found[at] if at in params else found[at].expand(self._count, -1) for at in reads + params]
                for found in (exact, rounded)
            ]
            exact[value] = form_in(op, torch.float64)(*operands[0])
            if value in products:  # an accumulator is finer than its operands
                rounded[value] = op.torch_form(-1)(*[each.to(coarse).double() for each in operands[1]])
                continue
            if self._jumps(op):
                self._before_jumps |= network.ancestors(value)
                clearance = torch.minimum(clearance, self._distance_from_jumps(op, *operands))
                # A row that crosses one is dropped, and must not widen the later stages' margins.
                operands[1] = [
                    torch.where(clearance[:, None] > 1, *pair) if pair[0].dim() == 2 else pair[0]
                    for pair in zip(operands[1], operands[0], strict=True)
                ]
            rounded[value] = form_in(op, coarse)(*[in_dtype(each, coarse) for each in operands[1]])
        # Near a pole, two right results differ by more than either's error elsewhere would suggest.
        errors = sum((rounded[at].double() - exact[at].double()).abs().amax(1) for at in network.outputs)
        is_steady = errors <= MOST_TIMES_USUAL_ERROR * torch.as_tensor(errors).nanmedian()
        return (
            clearance
            if self._has_jumps and not is_steady.any()
            else torch.where(is_steady, clearance.nan_to_num(0, math.inf), 0)
        )

    def _distance_from_jumps(self, op: Any, exact: list[Tensor], rounded: list[Tensor]) -> Tensor:
        errors = [(b - a).abs().nan_to_num(0, 0, 0).amax(0) for a, b in zip(exact, rounded, strict=True)]
        if (activation := op.activation) is not None:
            return (exact[0].abs() / (errors[0] + SUMMING_ERROR / activation.gain)).amin(1)
        apply, nudge = form_in(op, torch.float64), KINK_MARGIN * (sum(errors) + SUMMING_ERROR)
        above, below = (apply(exact[0] + sign * nudge, *exact[1:]).double() for sign in (1, -1))
        return torch.where(((above - below).abs() < SMALLEST_JUMP).all(1), KINK_MARGIN, 0.0)

    def samples(self) -> Iterator[list[Tensor]]:
        """The problem's tensors, without end. Later ones are like the first, but round differently."""
        random, count, tensors = self._random, self._problem.rows, self._tensors
        rows = self._clear_rows
        while True:
            rows = torch.cat((rows, random.choices(rows, count)))[:count]
            rows = rows[:1].expand(count) if self._are_rows_alike else rows
            yield [
                self._laid_out(at, tensors[at][rows] if at in self._on_rows else tensors[at])
                for at in range(self._problem.network.tensors)
            ]
            rows = random.choices(self._clear_rows, len(self._clear_rows))
            tensors = {
                at: each
                if at in self._on_rows or at in self._before_jumps
                else each * (1 + JITTER * random.normal(*each.shape))
                for at, each in self._tensors.items()
            }

    def _laid_out(self, at: int, values: Tensor) -> Tensor:
        problem, layout = self._problem, self._problem.layouts[at]
        if not layout.strides:
            return values.to("cpu", torch.float64).reshape(())
        if values.dim() == 1 and at not in self._vectors:
            values = values.expand(problem.rows, -1)
        if problem.shape is None:
            return laid_out(values, layout)
        values = values.double().expand(problem.groups, *values.shape)
        if at not in self._before_jumps:  # a group that read another's tensor must show
            values = values * (1 + GROUP_SPREAD * self._random.near_one(*values.shape))
        strides = (layout.group_stride, *layout.strides[1 - values.dim() :])
        return laid_out(values, layout._replace(strides=strides))

    def _as_computed(self, at: int) -> Tensor:
        return in_dtype(self._tensors[at].to(torch_dtype(self._problem.layouts[at].dtype)), torch.float64)

    def _candidate_rows(self, at: int, is_positive: bool) -> Tensor:
        """Half of each row's variance is in a few spikes, and each column has its spike in some row.

        Otherwise one lost column among thousands would move a sum by no more than its rounding.
        """
        problem, random, count, width = self._problem, self._random, self._count, self._problem.widths[at]
        layout = problem.layouts[at]
        if self._are_rows_alike or layout.strides[1] == 0:
            values = random.normal(count, 1).expand(count, width)
        else:
            period = min(problem.rows, width, LONGEST_SPIKE_PERIOD)
            values = random.normal(count, width)
            row, column = (torch.arange(size, device=random.device) % period for size in (count, width))
            values = torch.where(row[:, None] == column, values + values.sign() * period**0.5, values)
        if layout.dtype == "bool":
            return values > 0
        return (values.abs() if is_positive else values).to(torch_dtype(layout.dtype))

    def _gain(self, layer: Product) -> float:
        """Of the activation that follows the layer."""
        network = self._problem.network
        ops = [network.stages[at - network.tensors].op for at in network.readers[layer.value]]
        return max(
            (op.activation.gain for op in ops if isinstance(op, Elementwise) and op.activation), default=1.0
        )

    def _calibrated(self, layer: Product, inputs: Tensor, noise: Tensor) -> list[Tensor]:
        """A weight and any bias. Over the rows of `inputs`, each sum has a spread near 1, a mean near 0."""
        inputs, noise = (
            each.double().nan_to_num(0, 0, 0).expand(self._count, -1) for each in (inputs, noise)
        )
        random, gain, mean, layouts = self._random, self._gain(layer), inputs.mean(0), self._problem.layouts
        weight = laid_out(random.near_one(layer.outputs, layer.inputs), layouts[layer.weight]).double()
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
        weight = laid_out(
            weight * (spread / torch.stack(variances).amax(0).sqrt())[:, None], layouts[layer.weight]
        )
        if layer.bias is None:
            return [weight]
        # The bias cancels the mean of the sums and goes a little further, so that it is never near zero.
        centring = -(weight.double() @ mean)
        beyond = torch.copysign(random.near_one(layer.outputs) / (2 * gain), centring)
        return [weight, laid_out(centring + beyond, layouts[layer.bias])]
