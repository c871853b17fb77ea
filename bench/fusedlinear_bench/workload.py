"""Turn a case into a plain torch model and its tensors."""

from __future__ import annotations

import copy
import math
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusedlinear.activations import IDENTITY, Activation
from fusedlinear.measuring.devices import Call
from fusedlinear_bench.cases import Case
from fusedlinear_bench.research_models import MODELS


class Gated(nn.Module):
    """A gated layer in plain torch, and whatever follows it."""

    def __init__(self, gate: nn.Linear, up: nn.Linear, activation: nn.Module, rest: nn.Sequential) -> None:
        super().__init__()
        self.gate, self.up, self.activation, self.rest = gate, up, activation, rest

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(self.activation(self.gate(x)) * self.up(x))


class Function(nn.Module):
    """An activation for which torch has no module."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, z: Tensor) -> Tensor:
        return self.activation.apply(z)


class _FlopCounter(TorchDispatchMode):
    """FlopCounterMode without its module hooks, which fail on a model that takes its own derivatives."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry  # slow to import

        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


@dataclass
class Workload:
    """The model and tensors that every contender of a case shares."""

    case: Case
    model: nn.Module
    inputs: tuple[Tensor, ...]
    cotangents: list[Tensor]  # a gradient for each output, in train mode

    def call(self, forward: Callable[..., Any]) -> Call:
        """What is timed: `forward`, which must use `model`'s parameters, and in train mode its backward."""
        if not self.case.train:
            return partial(forward, *self.inputs)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]

        def step() -> tuple[list[Tensor], tuple[Tensor | None, ...]]:
            outputs = tensors(forward(*self.inputs))
            live = [pair for pair in zip(outputs, self.cotangents, strict=True) if pair[0].requires_grad]
            gradients = torch.autograd.grad(
                [y for y, _ in live], parameters, [cotangent for _, cotangent in live], allow_unused=True
            )
            # An autograd graph kept alive would tie a later CUDA graph capture to this stream.
            return [y.detach() for y in outputs], gradients

        return step

    def clone(self) -> Workload:
        """The same values at other addresses."""
        return replace(copy.deepcopy(replace(self, model=nn.Identity())), model=copied(self.model))

    @property
    def operand_bytes(self) -> int:
        return nbytes([*self.inputs, *self.model.parameters(), *self.cotangents])

    def flops(self) -> int:
        """Operations in the matrix products of one call."""
        case = self.case
        if case.model:
            with _FlopCounter() as counter:
                self.call(self.model)()
            return counter.flops
        first, *others = _weight_sizes(case)
        return 2 * case.rows * (2 * first + 3 * sum(others) if case.train else first + sum(others))


def copied(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy that holds the `shared` tensors themselves."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    # weight_norm keeps its last result as an attribute, and deepcopy refuses a tensor that autograd made.
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def tensors(result: object) -> list[Tensor]:
    """The floating-point tensors in whatever a model returned."""
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def nbytes(values: Iterable[Tensor]) -> int:
    return sum(value.nbytes for value in values)


def _weight_sizes(case: Case) -> list[int]:
    first, *others = (inputs * outputs for inputs, outputs in pairwise(case.widths))
    return [first * (1 + case.gated), *others]


def bytes_needed(case: Case) -> int:
    """About what eager and the float64 check hold at their peak; of a model, only the input is known."""
    size = getattr(torch, case.dtype).itemsize
    if case.research_name:
        with torch.device("meta"):
            return sum(each.numel() for each in MODELS[case.research_name].make_inputs(case.rows)) * (
                size + 8
            )
    if case.model:
        return case.rows * math.prod(case.input_shape) * (size + 8)
    inputs, *others = case.widths
    live = 2 * (sum(others) + max(others)) if case.train else 3 * max(others)
    copies = 5 if case.train else 2
    return case.rows * (inputs + live) * size + sum(_weight_sizes(case)) * (size + 8 * copies)


def random_inputs(case: Case, device: torch.device) -> tuple[Tensor, ...]:
    dtype = getattr(torch, case.dtype)
    if case.research_name:
        inputs = MODELS[case.research_name].make_inputs(case.rows)
        return tuple(each.to(device, dtype if each.is_floating_point() else None) for each in inputs)
    shape = (case.rows, *(case.input_shape if case.model else case.widths[:1]))
    if case.vocab:
        return (torch.randint(case.vocab, shape, device=device),)
    return (torch.randn(shape, device=device, dtype=dtype),)


def _module(activation: Activation) -> nn.Module:
    kind = activation.kind
    if activation.name == "gelu_tanh":
        return nn.GELU("tanh")
    if kind.module is None:
        return Function(activation)
    arguments = dict(zip(kind.scalars, activation.scalars, strict=True)) if kind.elementwise else {"dim": -1}
    return kind.module(**arguments)


def _layers(case: Case, device: torch.device) -> nn.Module:
    def linear(inputs: int, outputs: int, activation: Activation) -> nn.Linear:
        # Sums of unit variance: torch's own initial values fade with depth, which would blunt the check.
        gain = max(1.0, abs(activation.scalars[0])) if activation.name == "sin" else 1.0
        layer = nn.Linear(inputs, outputs, case.bias, device, getattr(torch, case.dtype))
        nn.init.normal_(layer.weight, std=inputs**-0.5 / gain)
        return layer

    modules: list[Any] = []
    for (inputs, outputs), activation in zip(pairwise(case.widths), case.activations, strict=True):
        modules += [linear(inputs, outputs, activation), _module(activation)]
    if case.activations[-1] == IDENTITY and not (case.gated and len(modules) == 2):
        modules.pop()
    if case.gated:
        up = linear(case.widths[0], case.widths[1], IDENTITY)
        return Gated(modules[0], up, modules[1], nn.Sequential(*modules[2:]))
    return nn.Sequential(*modules)


def build(case: Case, device: torch.device) -> Workload:
    """Seeds torch, so that a case always has the same values. Models run in eval mode: dropout is off."""
    torch.manual_seed(0)
    inputs = random_inputs(case, device)
    if case.model:
        factory = MODELS[case.research_name].build if case.research_name else pkgutil.resolve_name(case.model)
        model = factory()
        if not isinstance(model, nn.Module):
            raise TypeError(f"{case.model} returned a {type(model).__name__}; expected an nn.Module")
        model = model.to(device, getattr(torch, case.dtype)).eval()
        with torch.no_grad():
            outputs = tensors(model(*inputs))
        if not outputs:
            raise TypeError(f"the model from {case.model} returned no floating-point tensor")
    else:
        model, outputs = _layers(case, device), [inputs[0][:, :1].expand(-1, case.widths[-1])]
    return Workload(case, model, inputs, [torch.randn_like(y) for y in outputs] if case.train else [])
