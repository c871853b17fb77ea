"""Why each layer of a model is left alone, and where each group ends."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fusedlinear.conversion.analysis import Analysis, Subject, analyse
from fusedlinear.conversion.groups import find_groups
from fusedlinear.conversion.install import PROGRAMS, can_be_fused, unfused_class
from fusedlinear.conversion.layers import Layer, layer_at
from fusedlinear.conversion.nodes import DROPOUTS, activation_call, example, operation
from fusedlinear.conversion.outline import likely_calls
from fusedlinear.conversion.programs import MOST_PROGRAMS
from fusedlinear.conversion.tracer import Tracer
from fusedlinear.modules import FusedMLP
from fusedlinear.private import has_global_hooks


def _follower(layer: Layer, tracer: Tracer) -> str | None:
    """What reads the layer's result, or None if the forward returns it."""
    reader = next(iter(layer.result.users), None)
    if len(layer.result.users) > 1:
        return "its result has more than one reader"
    if reader is None or reader.op == "output":
        return None
    if operation(reader) in DROPOUTS:
        return "dropout follows, which is active in training mode"
    if (module := reader.meta.get("module")) is not None:
        reason = tracer.unseen[id(module)]
        is_torch = type(module).__module__.startswith("torch.") and "replaced" not in reason
        ending = "which does not fuse" if is_torch and reason.startswith("its forward") else f"and {reason}"
        return f"{type(module).__name__} follows, {ending}"
    if activation_call(reader) or layer_at(reader):
        return "what follows cannot join: a softmax or a call that may change its tensors lies between"
    entered = [each for each in reader.meta["modules"] if each not in layer.result.meta["modules"]]
    name = type(entered[-1]).__name__ if entered else getattr(reader.target, "__name__", reader.target)
    return f"{'an untraceable call' if name == '__call__' else name} follows, which does not fuse"


def _why_not_run(module: nn.Module) -> str:
    """Why a group that the module holds made no fused call."""
    if has_global_hooks():
        return "a hook is registered for all modules"
    if PROGRAMS not in vars(module):
        return "fl.fuse has not been applied to it"
    if any(len(programs.written) >= MOST_PROGRAMS for programs in vars(module)[PROGRAMS].values()):
        return f"what {type(module).__name__} reads has changed {MOST_PROGRAMS} times; fuse it again"
    return "not reached by this call, or ruled out by its dtype, its shape or autocast"


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _callees(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if _has_forward(child) else _callees(child)


def _analyses(module: nn.Module) -> Iterator[tuple[str, Analysis]]:
    """Of the module's forward, and of its other fused methods that were called."""
    cls = unfused_class(type(module))
    calls = {"forward": likely_calls(cls.forward)[0]} if _has_forward(module) else {}
    calls |= {name: each.last_call for name, each in vars(module).get(PROGRAMS, {}).items() if each.last_call}
    for name, call in calls.items():
        yield f"{cls.__name__}.{name}", analyse(Subject(module, cls, name), call)


class Reasons:
    """`fused` holds the ids of the weights that fused calls have read. Outer modules are visited first."""

    def __init__(self, model: nn.Module, fused: Collection[int]) -> None:
        self.alone: list[tuple[object, Any, str]] = []  # a weight or a module, its (out, in), and why
        self.ends: dict[int, str] = {}  # by the id of a group's last weight, why the group ends there
        self._fused = fused
        self._blocked: dict[int, str] = {}  # modules that their parent's trace does not enter
        self._seen: set[int] = set()  # modules and weights that an outer trace has accounted for
        for module in model.modules():
            if isinstance(module, FusedMLP):
                self._visit_mlp(module)
            elif id(module) not in self._seen and (isinstance(module, nn.Linear) or can_be_fused(module)):
                for method, analysis in _analyses(module):
                    if analysis.refusal:
                        self._visit_refused(module, f"{method} {analysis.refusal}")
                    else:
                        self._visit_graph(module, analysis.tracer)
            elif id(module) not in self._seen and _has_forward(module):
                self._visit_refused(module, f"torch manages the class of {type(module).__name__}")

    def _visit_mlp(self, module: FusedMLP) -> None:
        ids = [id(layer) for layer in module.layers]
        if any(id(weight) in self._fused for weight in module.parameters()):
            self._seen.update(ids)
        self._blocked |= dict.fromkeys(ids, "its FusedMLP has a hooked or wrapped layer, or was not reached")

    def _visit_refused(self, module: nn.Module, reason: str) -> None:
        self._blocked |= dict.fromkeys(map(id, _callees(module)), reason)
        if isinstance(module, nn.Linear):
            reason = "its weight is parametrised" if parametrize.is_parametrized(module) else reason
            self.alone.append((module, (module.out_features, module.in_features), reason))

    def _visit_graph(self, module: nn.Module, tracer: Tracer) -> None:
        self._blocked |= dict.fromkeys(map(id, _callees(module)), "no traced code calls it") | tracer.unseen
        groups = {node: group for group in find_groups(tracer.graph) for node in group.nodes}
        layers = {node: layer for node in tracer.graph.nodes if (layer := layer_at(node))}
        self._seen.update(id(each) for node in tracer.graph.nodes for each in node.meta.get("modules", ()))
        for node, layer in layers.items():
            inside, weight, group = node.meta["modules"], example(layer.weight.node), groups.get(node)
            subject = (module, *inside)[-1] if weight is None else weight
            if isinstance(module, nn.Linear) and (id(weight) in self._seen or id(weight) in self._fused):
                continue  # its parent used the weight without calling it
            self._seen.add(id(subject))
            if group is None:
                blocked = self._blocked.get(id(module)) if len(layers) == 1 and not inside else None
                reason = _follower(layer, tracer) or blocked or "no activation and no other layer follows"
                self.alone.append((subject, layer.shape, reason))
            elif weight is not None and id(weight) not in self._fused:
                owner = next((each for each in inside if PROGRAMS in vars(each)), module)
                self.alone.append((subject, layer.shape, _why_not_run(owner)))
            elif (
                not group.product
                and node in (last := group.layers[-1]).nodes
                and (end := _follower(last, tracer))
            ):
                self.ends[id(weight)] = end
