"""Private inputs for the self-check, chosen so that every input column, weight and bias moves the result."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from fusedlinear.network.graph import Stage
from fusedlinear.network.stages import Elementwise, Linear
from fusedlinear.network.twin import form_in, in_dtype
from fusedlinear.planning.problem import Problem
from fusedlinear.runtime.problems import torch_dtype
from fusedlinear.runtime.triton.calibration import calibrated
from fusedlinear.runtime.triton.random_tensors import Random, laid_out

FEWEST_CANDIDATES = 256  # rows, for steady means and variances
LONGEST_SPIKE_PERIOD = 128  # rows
JITTER = 0.02  # enough to change every rounding, and little else
GROUP_SPREAD = 0.25  # by this share, each group's tensors differ from the others'

KINK_MARGIN = 2  # times the most that rounding moved a sum in any candidate row
SUMMING_ERROR = 1e-4  # room for the order in which an accumulator adds
FEWEST_CLEAR_ROWS = 16
SMALLEST_JUMP = 0.5
MOST_TIMES_USUAL_ERROR = 8  # of a row that is kept


def coarse_dtype(problem: Problem) -> torch.dtype:
    """The dtype whose rounding a right result shows. TF32 has float16's digits."""
    dtypes = [torch_dtype(name) for name in problem.dtypes[problem.network.tensors :] if name != "bool"]
    dtypes += [torch.float16] if problem.arithmetic == "tf32" else []
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def _distance_from_jumps(op: Elementwise, exact: Sequence[Tensor], rounded: Sequence[Tensor]) -> Tensor:
    """Each row's distance from the stage's kink or jump, in rounding errors of its operands."""
    errors = [
        (b.double() - a.double()).abs().nan_to_num(0, 0, 0).amax(0)
        for a, b in zip(exact, rounded, strict=True)
    ]
    if (activation := op.activation) is not None:  # its kink is at zero
        return (exact[0].abs() / (errors[0] + SUMMING_ERROR / activation.gain)).amin(1)
    apply, nudge = form_in(op, torch.float64), KINK_MARGIN * (sum(errors) + SUMMING_ERROR)
    above, below = (apply(exact[0] + sign * nudge, *exact[1:]).double() for sign in (1, -1))
    return torch.where(((above - below).abs() < SMALLEST_JUMP).all(1), KINK_MARGIN, 0.0)


class _Trial:
    """Passes candidate rows through a network, exactly and with roundings, and chooses its other tensors.

    A row's `clearance` is its distance from trouble, in rounding errors. Near a kink or a jump a right result
    may fall on either side. Near a pole, right results differ by more than their errors elsewhere suggest.
    """

    def __init__(
        self, random: Random, problem: Problem, candidates: dict[int, Tensor], jumps: Collection[int]
    ) -> None:
        self._random, self._problem, self._coarse = random, problem, coarse_dtype(problem)
        self._count = len(next(iter(candidates.values())))
        self.tensors: dict[int, Tensor] = {}
        self._exact: dict[int, Tensor] = {}
        self._rounded: dict[int, Tensor] = {}
        self.clearance = torch.full((self._count,), math.inf, dtype=torch.float64, device=random.device)
        for at, tensor in candidates.items():
            self._choose(at, tensor)
        for value, stage in problem.network.numbered():
            self._choose_operands(value, stage)
            self._compute(value, stage, value in jumps)
        outputs = problem.network.outputs
        errors = torch.stack([self._noise(at).abs().amax(1) for at in outputs]).sum(0)
        is_steady = errors <= MOST_TIMES_USUAL_ERROR * errors.nanmedian()
        if is_steady.any() or not jumps:
            self.clearance = torch.where(is_steady, self.clearance.nan_to_num(0, math.inf), 0)

    def _choose(self, at: int, tensor: Tensor) -> None:
        """Make `tensor` the call's tensor `at`, unless an earlier stage has chosen that one."""
        if at not in self.tensors:
            self.tensors[at] = tensor
            self._exact[at] = in_dtype(tensor.to(torch_dtype(self._problem.layouts[at].dtype)), torch.float64)
            self._rounded[at] = in_dtype(self._exact[at], self._coarse)

    def _on_all_rows(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self._count, -1)

    def _noise(self, value: int) -> Tensor:
        return self._on_all_rows(self._rounded[value].double() - self._exact[value].double())

    def _choose_operands(self, value: int, stage: Stage) -> None:
        for layer in self._problem.products:
            if layer.value == value:
                inputs = self._on_all_rows(self._exact[layer.read])
                made = calibrated(self._random, self._problem, layer, inputs, self._noise(layer.read))
                for at, tensor in zip(stage.params, made, strict=True):
                    self._choose(at, tensor)
        for at in stage.reads + stage.params:
            if at not in self._exact:  # positive, as a variance or a divisor has to be
                self._choose(at, self._random.near_one(self._problem.widths[at]).abs())

    def _compute(self, value: int, stage: Stage, jumps: bool) -> None:
        op, reads, params = stage
        exact, rounded = (
            [*(self._on_all_rows(found[at]) for at in reads), *(found[at] for at in params)]
            for found in (self._exact, self._rounded)
        )
        self._exact[value] = form_in(op, torch.float64)(*exact)
        if jumps and isinstance(op, Elementwise):
            self.clearance = torch.minimum(self.clearance, _distance_from_jumps(op, exact, rounded))
            # A row that crosses one is dropped, and must not widen the later stages' margins.
            is_clear = self.clearance[:, None] > 1
            rounded = [torch.where(is_clear, *pair) for pair in zip(rounded, exact, strict=True)]
        rounded = [in_dtype(each, self._coarse) for each in rounded]
        if isinstance(op, Linear):  # an accumulator is finer than its operands
            self._rounded[value] = op.torch_form(-1)(*[each.double() for each in rounded])
        else:
            self._rounded[value] = form_in(op, self._coarse)(*rounded)


class Inputs:
    """Calibrated tensors for a problem, with rows that keep off jumps and the kinks of `kinked` activations.

    Each tensor is a matrix, after an axis of groups if the problem has any. A stage's vector stays one.
    """

    def __init__(self, random: Random, problem: Problem, kinked: Collection[str]) -> None:
        self._random, self._problem = random, problem
        network, layouts = problem.network, problem.layouts
        weights = {each.weight for each in problem.products}
        self._vectors = {at for stage in network.stages for at in stage.params} - weights
        read = {at for stage in network.stages for at in stage.reads if at < network.tensors}
        self._on_rows = [
            at
            for at in sorted(read)
            if layouts[at].strides and (at < network.inputs or layouts[at].strides[0])
        ]
        jumps = [
            value
            for value, (op, _, _) in network.numbered()
            if isinstance(op, Elementwise) and (op.name in kinked or op.on_device.jumps)
        ]
        self._before_jumps = {at for value in jumps for at in network.ancestors(value)}
        # Rows that overlap in memory cannot be chosen one by one, so to avoid kinks they are made alike.
        overlaps = any(layouts[at].strides == (1, 1) and problem.widths[at] > 1 for at in self._on_rows)
        self._are_rows_alike = overlaps and bool(jumps) and problem.shape is None

        for is_positive in (False, True):  # a logarithm or a root may need that
            trial = _Trial(
                random, problem, {at: self._candidate_rows(at, is_positive) for at in self._on_rows}, jumps
            )
            if (trial.clearance > 0).sum() >= FEWEST_CLEAR_ROWS:
                break
        margin = trial.clearance.topk(FEWEST_CLEAR_ROWS).values[-1].clamp(max=KINK_MARGIN)
        self._tensors, self._clear_rows = trial.tensors, (trial.clearance >= margin).nonzero()[:, 0]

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
        if at not in self._before_jumps:  # groups differ, so that reading the wrong one fails the check
            values = values * (1 + GROUP_SPREAD * self._random.near_one(*values.shape))
        strides = (layout.group_stride, *layout.strides[1 - values.dim() :])
        return laid_out(values, layout._replace(strides=strides))

    def _candidate_rows(self, at: int, is_positive: bool) -> Tensor:
        """Half of each row's variance is in a few spikes, and each column has its spike in some row.

        Otherwise one lost column among thousands would move a sum by no more than its rounding.
        """
        problem, random = self._problem, self._random
        count, width, layout = max(problem.rows, FEWEST_CANDIDATES), problem.widths[at], problem.layouts[at]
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
