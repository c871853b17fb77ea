"""The ways to run a user's model. They take turns on the model itself, so its weights exist once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedlinear.benchmarking.values import leaves
from fusedlinear.conversion.install import install_all
from fusedlinear.conversion.private import uncompiled
from fusedlinear.integration.preserve import preserved
from fusedlinear.measuring.devices import Call, Cpu
from fusedlinear.planning.plans import Plan
from fusedlinear.planning.problem import Problem
from fusedlinear.runtime.checks import autocast_dtype
from fusedlinear.runtime.settings import backend
from fusedlinear.tuning import search, winners


@dataclass
class Subject:
    """The call that the user asked about."""

    module: nn.Module
    target: Callable[..., Any]  # the module, or a method of it
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    needs_gradients: bool = False

    def leaves(self) -> list[Any]:
        return list(leaves([self.module, self.inputs, self.keywords]))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def preserved(self) -> AbstractContextManager[None]:
        return preserved(self.module, self.inputs, self.keywords)

    def bound(self) -> Callable[..., Any]:
        """The target as the module has it now. A method that was bound before `fuse` is not fused."""
        if inspect.ismethod(self.target):
            written = inspect.unwrap(self.target.__func__)
            for name, function in inspect.getmembers(type(self.module), inspect.isfunction):
                if inspect.unwrap(function) is written:
                    return getattr(self.module, name)
        return self.target


@dataclass(frozen=True)
class Variant:
    name: str
    is_fused: bool = False
    is_tuned: bool = False
    is_compiled: bool = False
    autocast: torch.dtype | None = None


AS_WRITTEN = Variant("as written")


def lineup(subject: Subject, device: Cpu) -> list[Variant]:
    variants = [AS_WRITTEN, Variant("fused", is_fused=True), Variant("torch.compile", is_compiled=True)]
    if device.kind == "cuda":
        variants.insert(2, Variant("fused, tuned", is_fused=True, is_tuned=True))
        has_float32 = any(each.dtype == torch.float32 for each in subject.module.parameters())
        if has_float32 and autocast_dtype(device.device) is None:
            # Both, so that what autocast gains by itself is not credited to `fuse`.
            variants.append(Variant("as written, bf16 autocast", autocast=torch.bfloat16))
            variants.append(Variant("fused, bf16 autocast", is_fused=True, autocast=torch.bfloat16))
    return variants


def _exchange(attributes: dict[nn.Module, dict[str, Any]]) -> None:
    """Swap each module's `__dict__` with its entry in `attributes`."""
    for module, other in attributes.items():
        attributes[module] = vars(module)
        object.__setattr__(module, "__dict__", other)


def _compiled(target: Callable[..., Any], draws: bool) -> Callable[..., Any]:
    # Dynamo keeps its results on a function's code, so this wrapper keeps them off the user's `forward`.
    def call(*inputs: Any, **keywords: Any) -> Any:
        return target(*inputs, **keywords)

    # Inductor's own random numbers differ from eager's, and its result could not be checked.
    return torch.compile(call, options={"fallback_random": True} if draws else None)


class Contender:
    """One variant of the subject. It has its own `__dict__` for each module, all that `fuse` changes."""

    def __init__(self, variant: Variant, subject: Subject, device: Cpu, draws: bool = False) -> None:
        self.variant, self._subject = variant, subject
        self._attributes = {module: vars(module).copy() for module in subject.module.modules()}  # unfused
        self._tuned: dict[Problem, Plan] | None = None
        with self.installed():
            if variant.is_fused:
                install_all(subject.module)  # `fuse` would use up its one warning
            function = _compiled(subject.bound(), draws) if variant.is_compiled else subject.bound()
            if variant.autocast:  # entered at each call, so that each pays for casting the weights
                function = torch.autocast(device.device.type, variant.autocast)(function)
            self.call: Call = partial(function, *subject.inputs, **subject.keywords)
            if variant.is_tuned:
                with subject.preserved():
                    tasks = search.tasks(
                        torch.enable_grad()(self.call) if subject.needs_gradients else self.call
                    )
                self._tuned = {task.problem: search.fastest(task, device.clock)[0] for task in tasks}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The block in which `call` may be called."""
        with ExitStack() as stack:
            _exchange(self._attributes)
            stack.callback(_exchange, self._attributes)
            stack.enter_context(torch.set_grad_enabled(self._subject.needs_gradients))
            if not self.variant.is_fused:
                stack.enter_context(backend("torch"))  # for FusedMLP and the like, which cannot be unfused
            if not self.variant.is_compiled:
                stack.enter_context(uncompiled())
            if self._tuned is not None:
                stack.enter_context(winners.on_trial(self._tuned))
            yield
