"""The rows of a report: each fused call and each layer left alone, by the model's names for them."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fusedlinear.conversion.explain.launches import computes
from fusedlinear.conversion.explain.report import LEFT_ALONE, Row
from fusedlinear.conversion.notes import NOTHING_FOLLOWS, Note
from fusedlinear.conversion.private import unbatched, viewed
from fusedlinear.conversion.selection import ATTENTION
from fusedlinear.conversion.stock import is_our_module
from fusedlinear.integration.dispatch import Call
from fusedlinear.integration.owner import owner_of
from fusedlinear.network.stages import Linear

NOT_CAPTURED = "no fused forward calls it"
UNNAMED = "(unnamed weight)"
# The end of the name of a layer's weight, or of what weight norm, pruning or a parametrisation makes it from.
WEIGHT = re.compile(r"(^|\.)(weight(_[gv]|_orig|_mask)?|parametrizations\.weight\.original\d*)$")


# Each layer that ran, and its weight at the time, which `functional_call` may have lent it.
Called: TypeAlias = dict[nn.Module, Tensor | None]


def _parameter(layer: nn.Module, name: str) -> Tensor | None:
    held = dict(layer.named_parameters(recurse=False)).get(name)
    return None if held is None else unbatched(held)


def add_call(called: Called, module: nn.Module) -> None:
    is_pointwise = isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) and set(module.kernel_size) == {1}
    if is_pointwise or isinstance(module, nn.Linear):
        called[module] = _parameter(module, "weight")


class _Names:
    """The names of a model's layers. A weight goes by the name of its layer."""

    def __init__(self, model: nn.Module, called: Called) -> None:
        """Layers that `model` does not hold go by their class and order."""
        self._by_id = {id(module): name or "(model)" for name, module in model.named_modules()}
        tensors = [*model.named_parameters(), *model.named_buffers()]
        for at, layer in enumerate(each for each in called if id(each) not in self._by_id):
            self._by_id[id(layer)] = name = f"({type(layer).__name__} {at})"
            tensors += [(f"{name}.weight", each) for each in layer.parameters()]
        for name, tensor in tensors:
            self._by_id.setdefault(id(tensor), WEIGHT.sub("", name) or "(model)")
        self._called = called
        self._by_bias = {
            id(bias): layer for layer in called if (bias := _parameter(layer, "bias")) is not None
        }

    def __getitem__(self, subject: object) -> str:
        return self._by_id.get(id(subject)) or (
            self.of_weight(subject) if isinstance(subject, Tensor) else UNNAMED
        )

    def of_layer(self, layer: nn.Module) -> set[str]:
        """Its own name and, if its weight is tied or lent, that weight's."""
        return {self[layer], self[self._called[layer]]} - {UNNAMED}

    def of_weight(self, weight: Tensor, bias: Tensor | None = None) -> str:
        """A masked or normalised weight is made at each call, so it is known by its bias, values or shape."""
        if name := self._by_id.get(id(weight)) or self._by_id.get(id(viewed(weight))):
            return name
        if id(bias) in self._by_bias:
            return self[self._by_bias[id(bias)]]
        # In training mode, spectral norm would take another step.
        weights: dict[nn.Module, Any] = {layer: layer.eval().weight for layer in self._called}
        alike = [
            each
            for each, held in weights.items()
            if (held.shape, held.device) == (weight.shape, weight.device)
        ]
        if len(alike) > 1 and not weight.is_meta:  # a mask has zeroed some of the values
            alike = [each for each in alike if torch.all((weights[each] == weight) | (weight == 0))]
        return self[alike[0]] if len(alike) == 1 else UNNAMED


def _fused(calls: list[Call], notes: list[Note], names: _Names) -> list[Row]:
    """A row for each distinct fused call."""
    ends = {names[each.subject]: f"; ends because {each.reason}" for each in notes if each.kind == "ends"}
    ends.pop(UNNAMED, None)
    rows: Counter[Row] = Counter()
    for network, tensors, route, plan in calls:
        products = (stage.params for stage in network.stages if isinstance(stage.op, Linear))
        layers = tuple(names.of_weight(*(unbatched(tensors[at]) for at in params)) for params in products)
        widths = network.widths([tensor.shape for tensor in tensors])
        rows[Row(layers, computes(network, widths), route, plan + ends.get(layers[-1], ""))] += 1
    return [row._replace(calls=count) for row, count in rows.items()]


def _left_alone(
    model: nn.Module, notes: list[Note], called: Called, fused: list[Row], names: _Names
) -> list[Row]:
    """A row for each layer that ran and is in no fused call."""
    # By layer name. Each step below knows the cause better than the one before, and so overrules it.
    layers: dict[str, nn.Module | Tensor] = {names[layer]: layer for layer in called}
    reasons = dict.fromkeys(layers, NOT_CAPTURED)
    for module in model.modules():
        if any(map(is_our_module, type(module).__mro__)):
            reasons |= {names[each]: "its FusedMLP is hooked or wrapped" for each in module.children()}
        elif (owner := owner_of(module)) and "forward" in owner.routes:
            reasons |= {names[each]: NOTHING_FOLLOWS for each in module.modules()}
        elif ATTENTION.search(type(module).__name__):
            reasons |= {
                names[each]: "it is part of attention, which does not fuse" for each in module.children()
            }
    for kind, subject, reason in notes:  # outer methods come first
        if kind == "declined" and isinstance(subject, nn.Module):
            matrices = [each for each in subject.parameters(recurse=False) if each.dim() in (2, 3)]
            layers = {names[each]: each for each in matrices} | layers  # it may apply weights of its own
            reasons |= {names[each]: reason for each in (*subject.modules(), *matrices)}
        elif kind == "alone" and (name := names[subject]) != UNNAMED:
            reasons[name] = reason
            if isinstance(subject, Tensor):
                layers.setdefault(name, subject)

    in_groups = {name for row in fused for name in row.layers}
    return [
        Row((name,), _widths(layer), LEFT_ALONE, reasons[name])
        for name, layer in layers.items()
        if in_groups.isdisjoint([name] if isinstance(layer, Tensor) else names.of_layer(layer))
    ]


def _widths(layer: nn.Module | Tensor) -> str:
    """A bare weight may be stored either way round, so it shows its shape."""
    if isinstance(layer, Tensor):
        return f"weight {'x'.join(map(str, layer.shape))}"
    if isinstance(layer, nn.Linear):
        return f"{layer.in_features}-{layer.out_features}"
    return f"{layer.in_channels}-{layer.out_channels}"


def find(
    model: nn.Module, calls: list[Call], notes: list[Note], called: Called
) -> tuple[list[Row], list[Row]]:
    """The fused rows and those left alone."""
    names = _Names(model, called)
    fused = _fused(calls, notes, names)
    return fused, _left_alone(model, notes, called, fused, names)
