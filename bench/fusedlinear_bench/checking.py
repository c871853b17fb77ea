"""Check a contender's result against float64 before it is timed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedlinear.accuracy import magnitude, violation
from fusedlinear.measuring.checking import (
    PEER_SLACK,
    STEADY_ELEMENTS,
    far_off,
    flat,
    norm,
    relative_error,
    rms,
    sampled,
)
from fusedlinear.measuring.devices import Call
from fusedlinear_bench.workload import Workload, copied, random_inputs, tensors

SAMPLE_ROWS = 512
MOST_EXTRA_BATCHES = 32
JUMP_NUDGE, JUMP = 1e-5, 1e-2  # a value that moves by JUMP under such a nudge sits on a step


class Result(NamedTuple):
    output: Tensor  # the sampled rows of every output, flattened
    gradients: list[Tensor]


class Verdict(NamedTuple):
    error: float | None  # the error's norm over the exact result's
    gradient_error: float | None
    fault: str | None


def _double(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


class Reference:
    """Eager's result and the float64 result on a sample of rows. Contenders always run at full size."""

    def __init__(self, workload: Workload) -> None:
        case, self.workload = workload.case, workload
        # A model's rows may depend on each other, so all of them are checked.
        self.rows = ... if case.model else sampled(case.rows, SAMPLE_ROWS).to(workload.inputs[0].device)
        self.double = Workload(
            case,
            copied(workload.model).double(),
            tuple(_double(each[self.rows]) for each in workload.inputs),
            [cotangent[self.rows].double() for cotangent in workload.cotangents],
        )
        self.eager, self.exact = self._run(workload.call(workload.model)), self._nudged(0)
        self.judged = torch.ones_like(self.exact.output, dtype=torch.bool)
        if not case.model and any(activation.name == "step" for activation in case.activations):
            self.judged = (self._nudged(JUMP_NUDGE).output - self._nudged(-JUMP_NUDGE).output).abs() < JUMP
        self.magnitude = self._magnitude()
        self.extra_eager, self.extra_exact = self._extra_batches()
        self.allowances = self._gradient_allowances() if case.train else []

    def check(self, call: Call, ours: bool) -> Verdict:
        """Hold the library to its accuracy promise, and a peer to being about right."""
        output, gradients = self._run(call)
        shapes = [
            [each.shape for each in (result[0], *result[1])] for result in ((output, gradients), self.eager)
        ]
        if shapes[0] != shapes[1] or output.dtype != self.eager.output.dtype:
            return Verdict(None, None, "its shape or dtype differs from eager's")
        fault = self._output_fault(output, ours) or self._gradient_fault(gradients, 1 if ours else PEER_SLACK)
        gradient_error = relative_error(flat(gradients), flat(self.exact.gradients)) if gradients else None
        return Verdict(relative_error(output, self.exact.output), gradient_error, fault)

    def _output_fault(self, output: Tensor, ours: bool) -> str | None:
        eager = torch.cat([self.eager.output[self.judged], self.extra_eager])
        exact = torch.cat([self.exact.output[self.judged], self.extra_exact])
        output = torch.cat([output[self.judged], self.extra_eager])
        if ours and output.dtype != torch.float64:  # there eager is the reference, with no error to go by
            sizes = torch.cat([self.magnitude[self.judged], torch.zeros_like(self.extra_exact)])
            return violation(output, eager, exact, sizes)
        return far_off(output, eager, exact, torch.finfo(output.dtype).eps)

    def _gradient_fault(self, gradients: list[Tensor], slack: float) -> str | None:
        for name, gradient, exact, allowed in zip(
            self._trained(), gradients, self.exact.gradients, self.allowances, strict=False
        ):
            error = norm(gradient - exact)
            if math.isfinite(allowed) and not error <= slack * allowed:
                return f"the gradient of {name} is off by {error:.3g}, where {slack * allowed:.3g} is allowed"
        return None

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.workload.model.named_parameters() if value.requires_grad}

    def _gradient_allowances(self) -> list[float]:
        """For each gradient's norm: twice eager's error, plus what a few roundings of each sum can move.

        A sum near ReLU's kink falls on either side by rounding alone, and its whole term comes or goes.
        """
        dtype = self.eager.output.dtype
        nudge = max(
            2 * (relative_error(self.eager.output, self.exact.output) or 0),
            torch.finfo(dtype).eps,
            32 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps,
        )
        typical = rms(flat(self.exact.gradients))  # a gradient of few elements may cancel to nearly nothing
        runs = (self.exact, self.eager, self._nudged(nudge), self._nudged(-nudge))
        return [
            2 * norm(eager - exact)
            + norm(up - exact)
            + norm(down - exact)
            + nudge * max(norm(exact), typical * math.sqrt(exact.numel()))
            for exact, eager, up, down in zip(*(run.gradients for run in runs), strict=True)
        ]

    def _magnitude(self) -> Tensor:
        case, model = self.workload.case, self.double.model
        if case.model or (case.gated and len(case.widths) > 2):  # no one call describes these
            return torch.full_like(self.exact.output, rms(self.exact.output.nan_to_num(0, 0, 0)))
        return magnitude(case.spec, self.double.inputs[0], list(model.parameters())).flatten()

    @torch.no_grad()
    def _extra_batches(self) -> tuple[Tensor, Tensor]:
        """Eager's and float64's results on more inputs, from which to learn torch's worst error."""
        eager, exact = [self.eager.output[:0]], [self.exact.output[:0]]
        for _ in range(min(MOST_EXTRA_BATCHES, STEADY_ELEMENTS // max(1, self.exact.output.numel()))):
            inputs = random_inputs(self.workload.case, self.workload.inputs[0].device)
            eager += tensors(self.workload.model(*inputs))
            exact += tensors(self.double.model(*map(_double, inputs)))
        return flat(eager), flat(exact)

    def _nudged(self, nudge: float) -> Result:
        """The float64 result with every layer's sums raised by `nudge` times their typical size."""

        def raised(layer: nn.Module, x: object, z: Tensor) -> Tensor:
            return z + nudge * z.detach().square().mean().sqrt()  # no Python number, which vmap cannot give

        with ExitStack() as hooks:
            for layer in self.double.model.modules():
                if nudge and isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(raised))
            return self._result(self.double.call(self.double.model), ...)

    def _run(self, call: Call) -> Result:
        with self._sampled_cotangents():
            return self._result(call, self.rows)

    def _result(self, call: Call, rows: Tensor | EllipsisType) -> Result:
        outputs, gradients = call() if self.workload.case.train else (call(), ())
        return Result(
            flat([y[rows] for y in tensors(outputs)]),
            [
                torch.zeros_like(parameter) if gradient is None else gradient.clone()
                for gradient, parameter in zip(gradients, self._trained().values(), strict=False)
            ],
        )

    @contextmanager
    def _sampled_cotangents(self) -> Iterator[None]:
        """Let only the sampled rows reach the gradients. It works in place, for captured graphs' sake."""
        kept = [cotangent.clone() for cotangent in self.workload.cotangents]
        try:
            for cotangent, whole in zip(self.workload.cotangents, kept, strict=True):
                cotangent.zero_()[self.rows] = whole[self.rows]
            yield
        finally:
            for cotangent, whole in zip(self.workload.cotangents, kept, strict=True):
                cotangent.copy_(whole)
