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

from torch import Tensor, nn

from fusedlinear.conversion.install import fuse, unfuse
from fusedlinear.conversion.notes import NOTHING_FOLLOWS, Note, collecting
from fusedlinear.conversion.private import uncompiled, viewed
from fusedlinear.integration.dispatch import Call, record
from fusedlinear.integration.owner import module_of, owner_of
from fusedlinear.integration.preserve import preserved
from fusedlinear.network.activations import IDENTITY

LEFT_ALONE = "left alone"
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
        if any("cannot be captured" in row.detail for row in self.left_alone):
            lines.append(
                'For a forward that cannot be captured, try torch.compile(model, backend="fusedlinear").'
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
def _fused_for_now(model: nn.Module) -> Iterator[bool]:
    """Fuse a model that has no fused part, for the length of the block. Gives whether that changed it."""
    if any(map(owner_of, model.modules())):
        yield False
        return
    try:
        yield any(map(owner_of, fuse(model).modules()))
    finally:
        unfuse(model)


@contextmanager
def _watching_layers() -> Iterator[list[nn.Linear]]:
    """Collects each nn.Linear whose own forward runs. A hook would keep the layer from being fused."""
    called: list[nn.Linear] = []
    code, previous = nn.Linear.forward.__code__, sys.getprofile()

    def watch(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code is code:
            called.append(frame.f_locals[code.co_varnames[0]])

    sys.setprofile(watch)
    try:
        yield called
    finally:
        sys.setprofile(previous if callable(previous) else None)


def _weight_id(weight: Tensor, names: dict[int, str]) -> int:
    return id(weight if id(weight) in names else viewed(weight))


def _left_alone(
    root: nn.Module, names: dict[int, str], fused: set[int], notes: list[Note], called: list[nn.Linear]
) -> list[Row]:
    """A row for each layer that ran outside any fused call, with the nearest cause."""
    layers = {
        id(weight): each
        for each in root.modules()
        if isinstance(each, nn.Linear)
        for weight in each.parameters(recurse=False)
    }
    rows: dict[str, Row] = {}

    def add(subject: object, shape: tuple[int, ...], reason: str) -> None:
        name = names.get(id(subject), UNNAMED)
        rows.setdefault(name, Row((name,), "-".join(map(str, shape)), LEFT_ALONE, reason))

    declined: dict[int, str] = {}  # inner modules speak last, and so win
    for kind, subject, reason in notes:
        if kind == "declined" and isinstance(subject, nn.Module):
            declined |= dict.fromkeys(map(id, subject.modules()), reason)
    for kind, subject, reason in notes:
        if kind == "alone" and isinstance(subject, nn.Linear):
            add(subject, (subject.in_features, subject.out_features), reason)
        elif kind == "alone" and isinstance(subject, Tensor) and _weight_id(subject, names) not in fused:
            is_declined = id(layers.get(id(subject))) in declined
            if id(subject) in names and not is_declined:
                add(subject, tuple(subject.shape[::-1]), reason)
    unfused = set(map(id, root.modules())) - {
        id(each) for m in root.modules() if owner_of(m) for each in m.modules()
    }
    for layer in called:
        reason = declined.get(id(layer), NOTHING_FOLLOWS)
        if id(layer) in unfused and layer is not root:
            reason = "no fused method calls it"
        add(layer, (layer.in_features, layer.out_features), reason)
    for kind, subject, reason in notes:  # a module may apply weights of its own
        if kind == "declined" and isinstance(subject, nn.Module) and not isinstance(subject, nn.Linear):
            for weight in subject.parameters(recurse=False):
                if weight.dim() == 2 and id(weight) not in fused:
                    add(weight, tuple(weight.shape), reason)
    return list(rows.values())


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
        with record() as calls, collecting() as notes, _watching_layers() as called:
            model(*inputs, **keywords)

    names = _names(root)
    weights = [[_weight_id(weight, names) for weight, _ in call.spec.pairs(call.params)] for call in calls]
    ends = {
        id(subject.weight if isinstance(subject, nn.Linear) else subject): f"; ends because {reason}"
        for kind, subject, reason in notes
        if kind == "ends"
    }
    fused = Counter(
        Row(
            tuple(names.get(weight, UNNAMED) for weight in ids),
            _computes(call),
            call.route,
            call.plan + ends.get(ids[-1], ""),
        )
        for call, ids in zip(calls, weights, strict=True)
    )
    left_alone = _left_alone(root, names, {weight for each in weights for weight in each}, notes, called)
    report = Report(_counted(fused), left_alone, is_preview)
    if _drops_result(sys._getframe(1)):
        print(report)
    return report
