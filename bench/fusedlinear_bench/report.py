"""Results as text for a terminal."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fusedlinear.measuring.timing import Timing
from fusedlinear.measuring.units import ABSENT, duration, number, size
from fusedlinear_bench.contenders import OUR_NAMES, OURS
from fusedlinear_bench.results import OK, OUT_OF_MEMORY, SKIPPED, Results, Row
from fusedlinear_bench.scoring import is_loss, mean_outcomes, summarise

MOST_TABLE_ROWS = 500
NOISY = 0.25
GAP, WRAP_AT = 2, 26  # characters between columns, and in a workload before it may wrap
RIVAL_NAMES = {"eager": "eager", "best": "best peer", "graph": "graph"}


def row_count(rows: int) -> str:
    return f"2^{rows.bit_length() - 1}" if rows > 2**16 and rows.bit_count() == 1 else str(rows)


def mark(row: Row) -> str:
    """A failed row's status, short enough for a cell."""
    return "OOM" if row.status == OUT_OF_MEMORY else row.status


def _small(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else number(value and round(value, 3))


def _rate(value: float | None) -> str:
    if value is None:
        return ABSENT
    unit, scale = next((pair for pair in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if value >= pair[1]), ("", 1))
    return number(value / scale) + unit


def _median(timing: Timing | None) -> str:
    return duration(timing.median if timing else None)


def _ratio(value: float | None) -> Text:
    if value is None:
        return Text(ABSENT)
    return Text(f"v {value:.2f}x", "red") if is_loss(value) else Text(f"{value:.2f}x", "green")


def table(columns: Sequence[str], lines: Iterable[Sequence[str | Text]], left: Sequence[str] = ()) -> Table:
    """Figures are never cut short or wrapped; the columns named in `left` hold text, which may wrap."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        wraps = column in left
        made.add_column(column, justify="left" if wraps else "right", no_wrap=not wraps, overflow="fold")
    for line in lines:
        made.add_row(*line)
    return made


def _verdict(row: Row) -> Text:
    met = {outcome.met for outcome in row.targets}
    return (
        Text("missed", "red") if False in met else Text("open" if None in met else "met" if met else ABSENT)
    )


def _speed(row: Row) -> dict[str, str | Text]:
    timing = row.timing(OURS)
    return {
        "workload": row.case.workload,
        "rows": row_count(row.case.rows),
        "fused": _median(timing) + "*" * (row.clock == "device")
        if row.status == OK
        else Text(mark(row), "bold red"),
        "+-": f"{timing.spread:.0%}" if timing else ABSENT,
        "eager": _median(row.timing("eager")),
        "vs eager": _ratio(row.speedup("eager")),
        "vs best": _ratio(row.speedup("best")),
        "best peer": row.best_peer.get(row.clock, ABSENT),
        "vs graph": _ratio(row.speedup("graph", "wall")),
        "route": row.route.replace("triton+torch", "mixed") or ABSENT,
        "target": _verdict(row),
    }


def _detail(row: Row) -> dict[str, str | Text]:
    ours = row.entry(OURS)
    return {
        "wall": _median(ours.wall),
        "device": _median(ours.device),
        "rows/s": _rate(row.rows_per_second),
        "TFLOP/s": _small(row.tflops),
        "GB/s": _small(row.gigabytes_per_second),
        "floor": ABSENT if row.floor_share is None else f"{row.floor_share:.0%}",
        "memory": size(ours.peak_bytes),
        "first": duration(ours.first_call_seconds),
        "error": ABSENT if ours.error is None else f"{ours.error:.0e}",
    }


def _numbered(lines: list[dict[str, str | Text]], width: int, spare: Sequence[str]) -> Table:
    """Without empty columns, and without as many of the `spare` ones, in order, as it takes to fit."""
    lines = [{"#": str(at)} | line for at, line in enumerate(lines, 1)]
    shown = {
        key: GAP + min(WRAP_AT, max(len(key), *(len(line[key]) for line in lines)))
        for key in lines[0]
        if any(str(line[key]) != ABSENT for line in lines)
    }
    for key in spare:
        if sum(shown.values()) - GAP > width:
            shown.pop(key, None)
    return table(list(shown), ([line[key] for key in shown] for line in lines), left=["workload"])


def _notes(rows: Sequence[Row]) -> list[str]:
    notes, missed, noisy = [], defaultdict(list), []
    for at, row in enumerate(rows, 1):
        if row.status != OK:
            notes.append(f"#{at} {row.status}: {row.note}")
            continue
        for name, entry in row.contenders.items():
            if entry.note and entry.status != SKIPPED:
                notes.append(f"#{at} {name}{'' if entry.status == OK else ' ' + entry.status}: {entry.note}")
        for outcome in row.targets:
            if outcome.met is False:
                missed[outcome.target].append(f"#{at}={outcome.measured:.2f}")
        if any(timing and timing.spread > NOISY for timing in map(row.timing, row.contenders)):
            noisy.append(f"#{at}")
    notes += [f'Missed "{target}": {", ".join(where)}' for target, where in missed.items()]
    if noisy:
        notes.append(f"A spread over {NOISY:.0%} suggests a busy machine: {', '.join(noisy)}")
    skips = Counter(
        (name, entry.note)
        for row in rows
        for name, entry in row.contenders.items()
        if row.status == OK and entry.status == SKIPPED and name not in OUR_NAMES
    )
    return notes + [f"{name} skipped {count} row(s): it {why}" for (name, why), count in skips.items()]


def _tables(rows: Sequence[Row], console: Console) -> None:
    alone = all(peer == "eager" for row in rows for peer in row.best_peer.values())
    speeds = [_speed(row) | dict.fromkeys(["vs best", "best peer"] * alone, ABSENT) for row in rows]
    first = _numbered(speeds, console.width, ["best peer", "vs graph", "eager", "target"])
    console.print(first)
    legend = "Times are median wall time a call" + ", or device time (*)" * any(
        r.clock == "device" for r in rows
    )
    legend += "; +- is the interquartile range; v marks a loss."
    if "open" in map(str, first.columns[-1].cells):
        legend += " A target is open until every peer that it names has been timed."
    console.print(legend, style="dim")
    if any(row.status == OK for row in rows):
        console.print("", _numbered([_detail(row) for row in rows], console.width, ["rows/s"]), sep="\n")
    if notes := _notes(rows):
        console.print("", *notes, sep="\n")


def show(results: Results, console: Console) -> None:
    rows = results.rows
    console.print(f"{results.machine}\n", style="bold")
    if len(rows) > MOST_TABLE_ROWS:
        console.print(f"{len(rows)} rows are too many to print; results.csv has them all.")
    elif rows:
        _tables(rows, console)

    peers = dict.fromkeys(
        name for row in rows for name, entry in row.contenders.items() if entry.wall and name not in OUR_NAMES
    )
    lines: list[list[str | Text]] = [
        [
            f"{RIVAL_NAMES[rival]}, {clock}",
            _ratio(of["geometric_mean"]),
            f"{of['losses']} of {of['rows']}",
            _ratio(of["worst"]),
            of["worst_case"],
        ]
        for clock, rivals in summarise(rows).items()
        for rival, of in rivals.items()
        if rival != "best" or len(peers) > 1
    ]
    if lines:
        columns = ["against", "geometric mean", "losses", "worst", "worst row"]
        console.print("", table(columns, lines, left=["worst row"]), sep="\n")
    for outcome in mean_outcomes(rows, results.machine.kind):
        verdict = {True: "met", False: "missed", None: "open"}[outcome.met]
        console.print(f"Target for {outcome.target}: {verdict} at {outcome.measured:.2f}x.")
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row.status for row in rows).items())
    console.print(f"\nRows: {counts or 'none'}. Peers timed: {', '.join(peers) or 'none'}.")
    if results.machine.kind == "cuda" and "H100" not in results.machine.device:
        console.print("The GPU targets were set for an H100.")
    if not results.complete:
        console.print("The sweep is not finished.")
