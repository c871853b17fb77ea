"""`explain`: run a model once, and tabulate what was fused and what was not."""

from __future__ import annotations

import dis
import io
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlinear.conversion.install import fuse, unfuse
from fusedlinear.conversion.notes import (
    CANNOT_BE_CAPTURED,
    NOTHING_FOLLOWS,
    Note,
    collecting,
    watching_layers,
)
from fusedlinear.conversion.private import unbatched, uncompiled, viewed
from fusedlinear.conversion.stock import is_our_module
from fusedlinear.integration.dispatch import Call, record
from fusedlinear.integration.owner import module_of, owner_of
from fusedlinear.integration.preserve import preserved
from fusedlinear.network.chain import chains_in
from fusedlinear.network.stages import Linear, Slice

LEFT_ALONE = "left alone"
NOT_CAPTURED = "no fused forward calls it"
UNNAMED = "(unnamed weight)"


class Row(NamedTuple):
    layers: tuple[str, ...]  # the names of the modules that own the weights
    computes: str
    route: str  # "triton", "torch", "triton+torch" or LEFT_ALONE
    detail: str  # the plan, or the reason
    calls: int = 1


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. It prints as a table."""

    fused: list[Row]
    left_alone: list[Row]
    is_preview: bool  # the model is not fused, and the rows show what `fuse` would do

    def summary(self) -> str:
        if not self.fused and not self.left_alone:
            return "No linear layer was found."
        layers = sum(len(row.layers) for row in self.fused)
        counts = f"{_count(layers, 'layer')} in {_count(len(self.fused), 'fused group')}"
        lines = [f"{counts}; {len(self.left_alone)} left alone."]
        if self.is_preview:
            lines.insert(0, "This model is not fused. The table shows what fl.fuse(model) would do.")
        if any(CANNOT_BE_CAPTURED in row.detail for row in self.left_alone):
            lines.append(
                'For a forward that cannot be captured, try torch.compile(model, backend="fusedlinear").'
            )
        return "\n".join(lines)

    @preserved(None)  # rich draws from Python's random module
    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        if not self.fused and not self.left_alone:
            return self.summary()
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in ("layers", "computes", "route", "plan or reason"):
            table.add_column(heading, overflow="fold", no_wrap=heading == "route")
        for row, alike in _collapsed(self.fused + self.left_alone):
            notes = [f"{alike} alike"] * (alike > 1) + [f"{row.calls} calls"] * (row.calls > 1)
            layers = _shortened(row.layers) + (f" ({', '.join(notes)})" if notes else "")
            table.add_row(*map(Text, (layers, row.computes, row.route, row.detail)))
        text = io.StringIO()
        width = shutil.get_terminal_size((120, 0)).columns
        Console(file=text, width=width, color_system=None, force_jupyter=False).print(table)
        return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), "", self.summary()])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _shortened(names: tuple[str, ...]) -> str:
    """`a.b, a.c` as `a.{b, c}`."""
    parents = {name.rpartition(".")[0] for name in names}
    if len(names) == 1 or len(parents) > 1 or parents == {""}:
        return ", ".join(names)
    return f"{parents.pop()}.{{{', '.join(name.rpartition('.')[2] for name in names)}}}"


def _collapsed(rows: list[Row]) -> list[tuple[Row, int]]:
    """Rows that differ only in the number of their block, as one row with a `*`, and how many they are."""
    alike: dict[Row, list[Row]] = {}
    for row in rows:
        starred = tuple(re.sub(r"(?<![^\W_])\d+(?=\.)", "*", name) for name in row.layers)
        alike.setdefault(row._replace(layers=starred), []).append(row)
    return [(key if len(same) > 1 else same[0], len(same)) for key, same in alike.items()]


def _computes(call: Call) -> str:
    """The widths of its layers, with a comma where the next does not follow on, and its other stages."""
    network = call.network
    widths = network.widths([tensor.shape for tensor in call.tensors])
    stages = dict(network.numbered())
    names = {value: str(op) for value, (op, _, _) in stages.items() if not isinstance(op, (Linear, Slice))}
    for gated in (found for found in chains_in(network) if found.chain.gated):
        _, *activation, up, product = gated.values
        names[product] = f"gated by {names.pop(activation[0]) if activation else 'none'}"
        del stages[up]
    runs: list[list[int]] = []
    for value, (op, reads, _) in stages.items():
        if isinstance(op, Linear):
            if not runs or runs[-1][-1] != widths[reads[0]]:
                runs.append([widths[reads[0]]])
            runs[-1].append(widths[value])
    shapes = ", ".join("-".join(map(str, run)) for run in runs)
    return f"{shapes} {', '.join(dict.fromkeys(names.values()))}".rstrip()


class _Names:
    """The names of a model's layers. A weight goes by the name of its layer."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {name or "(model)": module for name, module in model.named_modules()}
        self._by_id = {id(module): name for name, module in self._modules.items()}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._by_id[id(tensor)] = "(model)" if name == "weight" else name.removesuffix(".weight")

    def __getitem__(self, subject: object) -> str:
        if id(subject) in self._by_id or not isinstance(subject, Tensor):
            return self._by_id.get(id(subject), UNNAMED)
        return self._by_id.get(id(viewed(subject))) or self._of_derived(subject)

    def _of_derived(self, weight: Tensor) -> str:
        """Pruning and parametrisations compute a weight at each call, so it is known by its values."""
        for name, layer in self._modules.items():
            if isinstance(layer, nn.Linear) and "weight" not in dict(layer.named_parameters(recurse=False)):
                held = layer.eval().weight  # in training mode, spectral norm would take another step
                if held.device == weight.device and not held.is_meta and torch.equal(held, weight):
                    return name
        return UNNAMED


@contextmanager
def _fused_for_now(model: nn.Module) -> Iterator[bool]:
    """Fuse a model that has no fused part, for the length of the block. Gives whether that changed it."""
    if any(map(owner_of, model.modules())):
        yield False
        return
    try:
        yield any(map(owner_of, fuse(model).modules()))
    finally:
        unfuse(model)


def _weights(call: Call) -> list[Tensor]:
    return [
        unbatched(call.tensors[params[0]]) for op, _, params in call.network.stages if isinstance(op, Linear)
    ]


def _fused(calls: list[Call], notes: list[Note], names: _Names) -> list[Row]:
    """A row for each distinct fused call."""
    ends = {names[each.subject]: f"; ends because {each.reason}" for each in notes if each.kind == "ends"}
    ends.pop(UNNAMED, None)
    rows: Counter[Row] = Counter()
    for call in calls:
        layers = tuple(names[weight] for weight in _weights(call))
        rows[Row(layers, _computes(call), call.route, call.plan + ends.get(layers[-1], ""))] += 1
    return [row._replace(calls=count) for row, count in rows.items()]


def _left_alone(
    model: nn.Module, notes: list[Note], called: list[nn.Linear], fused: list[Row], names: _Names
) -> list[Row]:
    """A row for each layer that ran and is in no fused call."""
    # By layer name. Each step below knows the cause better than the one before, and so overrules it.
    layers: dict[str, nn.Linear | Tensor] = {names[layer]: layer for layer in called}
    linears = {names[each]: each for each in model.modules() if isinstance(each, nn.Linear)}
    reasons = dict.fromkeys(layers, NOT_CAPTURED)
    for module in model.modules():
        if any(map(is_our_module, type(module).__mro__)):
            reasons |= {
                names[each]: "a layer of its FusedMLP is hooked or wrapped" for each in module.children()
            }
        elif (owner := owner_of(module)) and "forward" in owner.routes:
            reasons |= {names[each]: NOTHING_FOLLOWS for each in module.modules()}
    for kind, subject, reason in notes:  # outer methods come first
        if kind == "declined" and isinstance(subject, nn.Module):
            matrices = [each for each in subject.parameters(recurse=False) if each.dim() == 2]
            layers = {names[each]: each for each in matrices} | layers  # it may apply weights of its own
            reasons |= {names[each]: reason for each in (*subject.modules(), *matrices)}
        elif kind == "alone" and isinstance(subject, (nn.Linear, Tensor)) and names[subject] != UNNAMED:
            layers.setdefault(names[subject], linears.get(names[subject], subject))
            reasons[names[subject]] = reason

    in_groups = {name for row in fused for name in row.layers}
    return [
        Row((name,), _widths(layer), LEFT_ALONE, reasons[name])
        for name, layer in layers.items()
        if name not in in_groups
    ]


def _widths(layer: nn.Linear | Tensor) -> str:
    """A bare weight may be stored either way round, so it shows its shape."""
    if isinstance(layer, Tensor):
        return f"weight {'x'.join(map(str, layer.shape))}"
    return f"{layer.in_features}-{layer.out_features}"


def _drops_result(frame: FrameType) -> bool:
    """Whether `frame` throws away the result of the call that it is making."""
    following = next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return following.opname == "POP_TOP"


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Report:
    """Run `model(*inputs, **keywords)` once, and report each fused group and each layer left alone.

    The report prints as a table, and does so at once if the caller drops it. The whole model and the
    random state stay as they were.
    """
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module or a function")
    if (root := module_of(model)) is None:
        root = nn.Module()
    with _fused_for_now(root) as is_preview, preserved(root), uncompiled():
        if is_preview and model is not root:  # the method was bound before there was a fused one
            model = getattr(root, model.__name__, model)
        with record() as calls, collecting() as notes, watching_layers(root) as called:
            model(*inputs, **keywords)
        names = _Names(root)
        fused = _fused(calls, notes, names)
        report = Report(fused, _left_alone(root, notes, called, fused, names), is_preview)
    if _drops_result(sys._getframe(1)):
        print(report)
    return report
