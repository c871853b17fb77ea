"""Why each layer of a model is left alone, and where each group ends."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from fusedlinear.conversion.analysis import analyse
from fusedlinear.conversion.groups import find_groups
from fusedlinear.conversion.install import MOST_PROGRAMS, PROGRAMS, can_be_fused, has_forward, unfused_class
from fusedlinear.conversion.layers import Layer, layer_at
from fusedlinear.conversion.nodes import DROPOUTS, activation_call, example, operation
from fusedlinear.conversion.outline import likely_calls
from fusedlinear.conversion.tracer import Tracer
from fusedlinear.modules import FusedMLP
from fusedlinear.private import has_global_hooks


class Reasons(NamedTuple):
    alone: list[tuple[object, tuple[int, ...] | None, str]]  # a weight or a module, (out, in), and why
    ends: dict[int, str]  # by the id of a group's last weight, what keeps the group from going on


def _follower(layer: Layer, tracer: Tracer) -> str | None:
    """What reads the layer's result, or None if the forward returns it."""
    reader, *others = [*layer.result.users] or [None]
    if others:
        return "its result has more than one reader"
    if reader is None or reader.op == "output":
        return None
    if operation(reader) in DROPOUTS:
        return "dropout follows, which is active in training mode"
    if (module := reader.meta.get("module")) is not None:
        reason = tracer.unseen[id(module)]
        is_torch = type(module).__module__.startswith("torch.") and reason.startswith("its forward ")
        return f"{type(module).__name__} follows, " + ("which does not fuse" if is_torch else f"and {reason}")
    if activation_call(reader) or layer_at(reader):
        return "a call that may change its tensors comes before the next step"
    entered = [each for each in reader.meta["modules"] if each not in layer.result.meta["modules"]]
    name = type(entered[-1]).__name__ if entered else getattr(reader.target, "__name__", reader.target)
    return f"{'an untraceable call' if name == '__call__' else name} follows, which does not fuse"


def _why_not_run(module: nn.Module) -> str:
    """Why a group that the module's forward holds made no fused call."""
    if has_global_hooks():
        return "a hook is registered for all modules"
    if PROGRAMS not in vars(module):
        return "fl.fuse has not been applied to it"
    if len(vars(module)[PROGRAMS].written) >= MOST_PROGRAMS:
        return f"what {type(module).__name__}.forward reads has changed {MOST_PROGRAMS} times; fuse it again"
    return (
        "this call did not reach it, or gave it tensors that torch treats differently (dtype, autocast, axis)"
    )


def _callees(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if has_forward(child) else _callees(child)


def find_reasons(model: nn.Module, fused: Collection[int]) -> Reasons:
    """`fused` holds the ids of the weights that fused calls have read."""
    reasons = Reasons([], {})
    blocked: dict[int, str] = {}  # modules that their parent's trace does not enter
    seen: set[int] = set()  # modules that an outer trace has accounted for
    for module in model.modules():
        is_linear = isinstance(module, nn.Linear)
        if isinstance(module, FusedMLP):
            layers = module.layers
            if id(getattr(layers[0], "weight", None)) in fused:
                seen.update(map(id, layers))
            blocked |= dict.fromkeys(
                map(id, layers), "its FusedMLP was not reached, or has a hooked or wrapped layer"
            )
        if id(module) in seen or not (is_linear or can_be_fused(module)):
            continue
        cls, programs = unfused_class(type(module)), vars(module).get(PROGRAMS)
        call = (programs and programs.last_call) or likely_calls(cls.forward)[0]
        tracer, _, refusal = analyse(module, cls, call)
        if refusal:
            reason = f"{cls.__name__}.forward {refusal}"
            blocked |= dict.fromkeys(map(id, _callees(module)), reason)
            if is_linear:
                reason = "its weight is parametrised" if parametrize.is_parametrized(module) else reason
                reasons.alone.append((module, (module.out_features, module.in_features), reason))  # type: ignore[arg-type]
            continue
        blocked |= tracer.unseen
        groups = find_groups(tracer.graph)
        grouped = {node: group for group in groups for node in group.nodes}
        for node in tracer.graph.nodes:
            inside = node.meta.get("modules", ())
            seen.update(map(id, inside))
            if (layer := layer_at(node)) is None:
                continue
            weight, group = example(layer.weight.node), grouped.get(node)
            subject = (module, *inside)[-1] if weight is None else weight
            if group is None:
                last = blocked.get(id(module), "no activation and no other layer follows")
                reasons.alone.append((subject, layer.shape, _follower(layer, tracer) or last))
            elif weight is not None and id(weight) not in fused:
                owner = next((each for each in inside[:1] if PROGRAMS in vars(each)), module)
                reasons.alone.append((subject, layer.shape, _why_not_run(owner)))
            elif node in group.layers[-1].nodes and not group.product:
                if (end := _follower(group.layers[-1], tracer)) is not None:
                    reasons.ends[id(weight)] = end
    return reasons
