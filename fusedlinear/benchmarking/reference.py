"""What the model gives as written, and whether a contender gives the same."""

from __future__ import annotations

import copy
import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlinear.benchmarking.contenders import AS_WRITTEN, Contender, Subject
from fusedlinear.benchmarking.values import Value, values_in
from fusedlinear.measuring import checking
from fusedlinear.measuring.devices import Cpu, Cuda
from fusedlinear.runtime.checks import autocast_dtype
from fusedlinear.runtime.private import cuda_matmul_precision

FLOAT64_GROWTH = 4  # a float64 copy takes up to this many times the memory
FLOAT64_SHARE = 0.5  # of the device's memory, at most: Linux kills a process that takes too much


class Verdict(NamedTuple):
    error: float | None = None
    fault: str | None = None


def _random_states(subject: Subject, device: Cpu) -> list[list[int]]:
    generators = [torch.default_generator, *(g for g in subject.leaves() if isinstance(g, torch.Generator))]
    if device.device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.device.index])
    return [each.get_state().tolist() for each in generators]


def _shapes(values: list[Value]) -> list[tuple[tuple[int, ...], bool]]:
    return [(each.shape, each.elements.is_floating_point()) for each in values]


class Reference:
    """Runs the model as written. An error of the model's own reaches the caller from here."""

    def __init__(self, subject: Subject, device: Cpu) -> None:
        self._subject, self._device = subject, device
        try:
            self._watch_one_call()
        except RuntimeError:  # the model may differentiate, as a PINN does; if not, it raises again below
            subject.needs_gradients = True
        if subject.needs_gradients:
            self._watch_one_call()

        again, peak_bytes = self.run(Contender(AS_WRITTEN, subject, device))
        self._exact = self.eager
        self.repeats = _shapes(again) == _shapes(self.eager) and not self._compare(again, self._eps()).fault
        if self.repeats and not self.draws:  # random numbers depend on the dtype
            self._exact = self._in_float64(peak_bytes) or self.eager
        self.is_float64 = self._exact is not self.eager

    def _watch_one_call(self) -> None:
        subject, device = self._subject, self._device
        contender, arguments = Contender(AS_WRITTEN, subject, device), [subject.inputs, subject.keywords]
        with contender.installed(), subject.preserved():
            before, states = values_in(arguments), _random_states(subject, device)
            self.eager = values_in(contender.call())
            after = values_in(arguments)
            self.draws = states != _random_states(subject, device)
            self.edits_inputs = len(before) != len(after) or not all(map(Value.equals, before, after))

    def run(self, contender: Contender) -> tuple[list[Value], int]:
        """The values and the peak memory of one call, from the state in which the user left things."""
        results = []
        with contender.installed(), self._subject.preserved():
            peak_bytes = self._device.peak_bytes(lambda: results.append(contender.call()))
            return values_in(results[0]), peak_bytes

    def _in_float64(self, peak_bytes: int) -> list[Value] | None:
        """The result of a float64 copy. None if that is too large, or cannot be made or run."""
        subject, device, tensors = self._subject, self._device, self._subject.tensors()
        needed = FLOAT64_GROWTH * (peak_bytes + sum(each.numel() * each.itemsize for each in tensors))
        if device.memory_bytes and needed > FLOAT64_SHARE * device.memory_bytes:
            return None
        with subject.preserved(), suppress(Exception):
            floats = filter(Tensor.is_floating_point, tensors)
            widened = {id(x): x.detach().double().requires_grad_(x.requires_grad) for x in floats}
            wide = Contender(AS_WRITTEN, copy.deepcopy(subject, widened), device)
            with wide.installed():
                exact = values_in(wide.call())
            if _shapes(exact) == _shapes(self.eager):
                return exact
        return None

    def _eps(self, autocast: torch.dtype | None = None) -> float:
        """The epsilon of the coarsest dtype that the call computes in. TF32 has float16's."""
        tensors = [*self._subject.tensors(), *(each.elements for each in self.eager)]
        dtypes = {each.dtype for each in tensors if each.is_floating_point()}
        dtypes.add(autocast or autocast_dtype(self._device.device) or torch.float64)
        if isinstance(self._device, Cuda) and cuda_matmul_precision() == "tf32":
            dtypes.add(torch.float16)
        return max(torch.finfo(each).eps for each in dtypes)

    def why_unchecked(self, autocast: torch.dtype | None) -> str | None:
        """Why a contender's values cannot be compared, or None."""
        if not self.eager:
            return "the model returns no numbers"
        if not self.repeats:
            return "the model's result changes from call to call"
        return "its random numbers depend on the dtype" if autocast and self.draws else None

    def check(self, values: list[Value], autocast: torch.dtype | None) -> Verdict:
        if not self.repeats:
            return Verdict()
        if _shapes(values) != _shapes(self.eager):
            return Verdict(fault="its shapes differ from those as written")
        if not autocast and any(
            ours.elements.dtype != theirs.elements.dtype
            for ours, theirs in zip(values, self.eager, strict=True)
        ):
            return Verdict(fault="its dtypes differ from those as written")
        if self.why_unchecked(autocast):
            return Verdict()
        return self._compare(values, self._eps(autocast), by_norm=autocast is not None)

    def _pooled(self, values: list[Value], places: list[int]) -> list[Tensor]:
        """The outputs at `places` as one tensor: of `values`, of eager, and of the exact result."""
        results = values, self.eager, self._exact
        return [checking.flat([result[at].elements for at in places]) for result in results]

    def _compare(self, values: list[Value], eps: float, by_norm: bool = False) -> Verdict:
        """With `by_norm`, for a coarser dtype than eager's, single elements may be far off."""
        floats = [at for at, each in enumerate(values) if each.elements.is_floating_point()]
        integers = [at for at, each in enumerate(values) if not each.elements.is_floating_point()]
        error, faults = None, []
        if integers:
            ours, eager, exact = self._pooled(values, integers)
            error = int((ours != exact).sum()) / max(1, len(exact))
            faults.append(checking.flipped(ours, eager, exact, max(checking.MOST_FLIPPED, math.sqrt(eps))))
        if floats:
            ours, eager, exact = self._pooled(values, floats)
            error = checking.relative_error(ours, exact)
            if not by_norm:
                # A small output may be near zero by luck, so it is judged only along with the others.
                large = [[at] for at in floats if len(values[at].elements) >= checking.STEADY_ELEMENTS]
                for ours, eager, exact in (self._pooled(values, places) for places in (floats, *large)):
                    faults.append(checking.far_off(ours, eager, exact, eps))
            elif error is None or error > math.sqrt(eps):
                faults.append("bfloat16 loses most of this model's digits")
        return Verdict(error, next(filter(None, faults), None))
