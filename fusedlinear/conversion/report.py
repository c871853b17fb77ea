"""`explain`: run a model once, and tabulate what was fused and what was not."""

from __future__ import annotations

import io
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from fusedlinear.activations import IDENTITY
from fusedlinear.conversion.bytecode import drops_result
from fusedlinear.conversion.install import PROGRAMS, fuse, unfuse
from fusedlinear.conversion.private import uncompiled, viewed
from fusedlinear.conversion.programs import MOST_PROGRAMS, Programs
from fusedlinear.conversion.reasons import Reasons
from fusedlinear.dispatch import Call, record
from fusedlinear.preserve import preserved

LEFT_ALONE = "left alone"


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
        if any(".forward " in row.detail for row in self.left_alone):
            lines.append(
                'For a forward that cannot be traced, try torch.compile(model, backend="fusedlinear").'
            )
        return "\n".join(lines)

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


def _counted(rows: Counter[Row]) -> list[Row]:
    return [row._replace(calls=calls) for row, calls in rows.items()]


def _computes(call: Call) -> str:
    weights = [weight for weight, _ in call.spec.pairs(call.params)]
    widths = [weights[0].shape[1], *(weight.shape[0] for weight in weights[: call.spec.depth])]
    names = [str(each) if each != IDENTITY else "none" for each in call.spec.activations]
    if call.spec.gated:
        names = [f"gated by {names[0]}"]
    elif names[-1] == "none":
        names.pop()
    shown = names[:1] if len(set(names)) == 1 and len(names) >= len(weights) - 1 else names
    return f"{'-'.join(map(str, widths))} {', '.join(shown)}".rstrip()


def _names(model: nn.Module) -> dict[int, str]:
    """By id, the name of each module and tensor. A weight goes by the name of its layer."""
    names = {id(module): name or "(model)" for name, module in model.named_modules()}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        names[id(tensor)] = "(model)" if name == "weight" else name.removesuffix(".weight")
    return names


@contextmanager
def _freshly_fused(model: nn.Module) -> Iterator[bool]:
    """Give fused modules new programs for a while, so that each knows its call. Or else fuse for a while."""
    held = [(vars(module), vars(module)[PROGRAMS]) for module in model.modules() if PROGRAMS in vars(module)]
    try:
        for state, programs in held:
            state[PROGRAMS] = {
                name: Programs() if len(each.written) < MOST_PROGRAMS else each
                for name, each in programs.items()
            }
        yield not held and any(PROGRAMS in vars(module) for module in fuse(model).modules())
    finally:
        for state, programs in held:
            state[PROGRAMS] = programs
        if not held:
            unfuse(model)


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Report:
    """Run `model(*inputs, **keywords)` once, and report each fused group and each layer left alone.

    The report prints as a table, and does so at once if the caller drops it. The model's parameters,
    buffers and gradients and the random state stay as they were.
    """
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module or a function")
    root = model if isinstance(model, nn.Module) else nn.Module()
    if any(map(nn.parameter.is_lazy, root.parameters())):
        raise ValueError(
            "model has uninitialised lazy parameters; expected a model that has been called once"
        )
    with _freshly_fused(root) as is_preview, preserved(model), uncompiled(), record() as calls:
        model(*inputs, **keywords)
        names = _names(root)  # while the buffers are the copies that the calls read
        weights = [
            [
                id(weight if id(weight) in names else viewed(weight))
                for weight, _ in call.spec.pairs(call.params)
            ]
            for call in calls
        ]
        reasons = Reasons(root, {weight for each in weights for weight in each})
    alone, ends = reasons.alone, reasons.ends

    fused = Counter(
        Row(
            tuple(names.get(weight, "(unnamed weight)") for weight in ids),
            _computes(call),
            call.route,
            call.plan + (f"; ends because {ends[ids[-1]]}" if ids[-1] in ends else ""),
        )
        for call, ids in zip(calls, weights, strict=True)
    )
    left_alone = Counter(
        Row(
            (names.get(id(subject), "(unnamed weight)"),),
            "-".join(map(str, (shape or ())[::-1])),
            LEFT_ALONE,
            why,
        )
        for subject, shape, why in alone
    )
    report = Report(_counted(fused), _counted(left_alone), is_preview)
    if drops_result(sys._getframe(1)):
        print(report)
    return report
