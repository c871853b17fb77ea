"""What `explain` returns, and how it prints."""

from __future__ import annotations

import re
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusedlinear.conversion.notes import ACTIVE_DROPOUT, CANNOT_BE_CAPTURED, HAS_A_HOOK, IN_TRAINING_MODE

LEFT_ALONE = "left alone"
INDENT = "    "
MOST_LISTED = 6  # names in a line; the rows themselves hold them all
# By words of a reason, what would remove it.
REMEDIES = {
    ACTIVE_DROPOUT: "model.eval() would let groups go on through dropout.",
    IN_TRAINING_MODE: "model.eval() would let groups go on through BatchNorm.",
    HAS_A_HOOK: "A module with a hook has to be called. Remove the hook and it can join a group.",
    CANNOT_BE_CAPTURED: 'torch.compile(model, backend="fusedlinear") may capture what fuse cannot.',
}


class Row(NamedTuple):
    layers: tuple[str, ...]  # the names of the modules that own the weights
    computes: str
    route: str  # "triton", "torch", "triton+torch" or LEFT_ALONE
    detail: str  # the plan, or the reason
    calls: int = 1


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. It prints as a few lines."""

    fused: list[Row]
    left_alone: list[Row]
    is_preview: bool  # the model is not fused, and the rows show what `fuse` would do
    is_h100_plan: bool  # no GPU ran the model, and the rows show what an H100 would do
    is_compiled: bool  # the rows show what the torch.compile backend fused
    operations_before: int
    operations: Counter[str]  # after fusing, by name

    @property
    def operations_after(self) -> int:
        return self.operations.total()

    def summary(self) -> str:
        after = "with the torch.compile backend" if self.is_compiled else "fused"
        if self.is_preview:
            after = "after fl.fuse(model)"
        line = f"{_count(self.operations_before, 'operation')} as written, {self.operations_after} {after}."
        if self.is_compiled:
            line += " Inductor may merge those outside the groups."
        if self.is_h100_plan:
            line += " This is the plan that an H100 would take: no GPU ran it."
        return line

    def _remedies(self) -> Iterator[str]:
        if norms := self.operations["_weight_norm"]:
            yield f"remove_weight_norm (or remove_parametrizations) would save {_count(norms, 'operation')}."
        details = [row.detail for row in self.fused + self.left_alone]
        yield from (remedy for words, remedy in REMEDIES.items() if any(words in each for each in details))

    def _lines(self) -> Iterator[str]:
        yield self.summary()
        for rows in _alike(self.fused + self.left_alone):
            yield f"{_layers(rows)}: {_listed(row.computes for row in rows)} [{rows[0].route}]"
            yield from (f"{INDENT}{line}" for line in rows[0].detail.split("; "))
        yield from self._remedies()

    def __repr__(self) -> str:
        if not self.fused and not self.left_alone:
            return f"No linear layer ran among its {_count(self.operations_before, 'operation')}."
        width = shutil.get_terminal_size((120, 0)).columns
        return "\n".join(textwrap.fill(line, width, subsequent_indent=2 * INDENT) for line in self._lines())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _listed(texts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    if len(distinct) > MOST_LISTED:
        distinct[MOST_LISTED - 2 : -1] = ["..."]
    return ", ".join(distinct)


def _alike(rows: list[Row]) -> Iterable[list[Row]]:
    """Groups that differ only in their layers' names, and layers that are left alone for one reason."""
    alike: dict[Row, list[Row]] = {}
    for row in rows:
        key = row._replace(layers=(), computes="" if row.route == LEFT_ALONE else row.computes)
        alike.setdefault(key, []).append(row)
    return alike.values()


def _layers(rows: list[Row]) -> str:
    """`a.b, a.c` as `a.{b, c}`, with a `*` for the number of a repeated block."""
    names = [name for row in rows for name in row.layers]
    starred = {name: re.sub(r"(?<![^\W_])\d+(?=\.)", "*", name) for name in names}
    repeats = Counter(starred.values())
    names = [*dict.fromkeys(starred[n] if len(rows) > 1 and repeats[starred[n]] > 1 else n for n in names)]
    parent, *others = {name.rpartition(".")[0] for name in names}
    text = _listed(names)
    if len(names) > 1 and parent and not others:
        text = f"{parent}.{{{_listed(name.rpartition('.')[2] for name in names)}}}"
    notes = [f"{len(rows)} alike"] if len(rows) > 1 else []
    if rows[0].calls > 1:
        notes.append(f"{rows[0].calls} calls")
    return f"{text} ({', '.join(notes)})" if notes else text
