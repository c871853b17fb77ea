"""What changed between two runs, beyond their noise."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from fusedlinear.measuring.units import duration, size
from fusedlinear_bench.cases import Case
from fusedlinear_bench.contenders import OURS
from fusedlinear_bench.errors import UsageError
from fusedlinear_bench.report import table
from fusedlinear_bench.results import CLOCKS, OK, Results, Row

MEMORY_NOISE = 2**16  # bytes; allocators round


class Change(NamedTuple):
    case: Case
    what: str
    old: str
    new: str
    regression: bool
    amount: str = ""
    eager: str = ""  # how eager's time moved: if it moved alike, suspect the machine


def _changes(old: Row, new: Row, threshold: float) -> Iterator[Change]:
    if old.status != OK or new.status != OK:
        if old.status != new.status:
            yield Change(new.case, "status", old.status, new.status, new.status != OK)
        return
    for clock in CLOCKS:
        before, after = old.timing(OURS, clock), new.timing(OURS, clock)
        if before and after:
            ratio = after.median / before.median
            if max(ratio, 1 / ratio) > 1 + max(threshold, before.spread + after.spread):
                first, second = old.timing("eager", clock), new.timing("eager", clock)
                eager = f"{second.median / first.median - 1:+.0%}" if first and second else ""
                times = duration(before.median), duration(after.median)
                yield Change(new.case, clock, *times, ratio > 1, f"{ratio - 1:+.0%}", eager)
    was, now = old.entry(OURS).peak_bytes, new.entry(OURS).peak_bytes
    if was and now and abs(now - was) > max(MEMORY_NOISE, threshold * min(was, now)):
        yield Change(new.case, "memory", size(was), size(now), now > was, f"{now / was - 1:+.0%}")


def compare(old: Results, new: Results, threshold: float, console: Console) -> bool:
    """Print the changes, regressions first, and say whether there is one."""
    before, after = ({row.case: row for row in results.rows} for results in (old, new))
    shared = [case for case in after if case in before]
    if differences := old.machine.differences(new.machine):
        console.print("The machines differ, so a change may not come from the code:", style="yellow")
        console.print(*(f"  {difference}" for difference in differences), "", sep="\n")
    if not shared:
        raise UsageError("the two files have no case in common")

    changes = [change for case in shared for change in _changes(before[case], after[case], threshold)]
    changes.sort(key=lambda change: not change.regression)
    if changes:
        verdicts = {True: Text("regression", "red"), False: Text("better", "green")}
        lines: list[list[str | Text]] = [
            [
                str(each.case),
                each.what,
                each.old,
                each.new,
                each.amount,
                each.eager,
                verdicts[each.regression],
            ]
            for each in changes
        ]
        console.print(
            table(["case", "", "old", "new", "change", "eager", ""], lines, left=["case"]), "", sep="\n"
        )
    regressions = sum(change.regression for change in changes)
    console.print(
        f"{len(shared)} case(s) compared: {regressions} regression(s), {len(changes) - regressions} "
        f"improvement(s), {len(shared) - len({change.case for change in changes})} within the noise."
    )
    for name, rows in (("old", before), ("new", after)):
        if len(rows) > len(shared):
            console.print(f"{len(rows) - len(shared)} case(s) are only in the {name} file.")
    return regressions > 0
