"""results.csv: one line for each row, with every contender's figures."""

from __future__ import annotations

import csv
import io
from dataclasses import asdict
from pathlib import Path

from fusedlinear_bench.files import replace_file
from fusedlinear_bench.results import CLOCKS, Results, Row

CSV_NAME = "results.csv"
FORMULA_STARTS = ("=", "+", "-", "@")
ROW_FIELDS = ("status", "route", "clock", "rows_per_second", "tflops", "gigabytes_per_second", "floor_share")
ENTRY_FIELDS = ("peak_bytes", "first_call_seconds", "error", "gradient_error", "status", "note")


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        return "x".join(map(str, value))  # a spreadsheet would read 5-9-2 as a date
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS):
        return "'" + value
    return f"{value:.6g}" if isinstance(value, float) else value


def _line(row: Row, results: Results) -> dict[str, object]:
    line: dict[str, object] = asdict(row.case) | {name: getattr(row, name) for name in ROW_FIELDS}
    if row.case.model:
        line |= dict.fromkeys(("activation", "output_activation", "bias", "gated"))
    for clock in CLOCKS:
        line |= {f"{clock}_vs_{rival}": row.speedup(rival, clock) for rival in ("eager", "best")}
        line[f"{clock}_best_peer"] = row.best_peer.get(clock)
    line["wall_vs_graph"] = row.speedup("graph", "wall")
    line["targets_missed"] = "; ".join(outcome.target for outcome in row.targets if outcome.met is False)
    line |= {"note": row.note, "plan": row.plan, "commit": row.commit, "machine": str(results.machine)}
    for name, entry in row.contenders.items():
        for clock in CLOCKS:
            timing = row.timing(name, clock)
            line[f"{name}_{clock}_us"] = timing and timing.median * 1e6
            line[f"{name}_{clock}_spread"] = timing and timing.spread
        line |= {f"{name}_{field}": getattr(entry, field) for field in ENTRY_FIELDS}
    return {key: _cell(value) for key, value in line.items()}


def write_csv(results: Results, folder: Path) -> None:
    lines = [_line(row, results) for row in results.rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for line in lines for key in line)))
    writer.writeheader()
    writer.writerows(lines)
    replace_file(folder / CSV_NAME, text.getvalue().encode())
