"""What `benchmark` found."""

from __future__ import annotations

import io
from dataclasses import dataclass

from fusedlinear.integration.preserve import preserved
from fusedlinear.measuring.units import ABSENT, duration, size

OK, WRONG, FAILED = "ok", "wrong", "failed"
TABLE_WIDTH = 80


@dataclass
class Row:
    name: str
    status: str = OK  # a row that is WRONG or FAILED has no time
    note: str = ""
    seconds: float | None = None  # the median wall time of one call
    speedup: float | None = None  # the time as written over this one
    peak_bytes: int | None = None  # beyond the model and its inputs
    error: float | None = None  # the error's norm over the reference's; of integers, the share that differ

    def cells(self) -> list[str]:
        return [
            self.name,
            duration(self.seconds) if self.status == OK else self.status,
            ABSENT if self.speedup is None else f"{self.speedup:.2f}x",
            size(self.peak_bytes),
            ABSENT if self.error is None else f"{self.error:.1e}" if self.error else "0",
        ]


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table, and `report["fused"]` is the row of that name."""

    rows: list[Row]
    caption: str

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    @preserved(None)  # rich draws from Python's random module
    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table

        figures = [Column(each, justify="right") for each in ("time", "speed-up", "peak memory", "error")]
        table, text = Table("", *figures, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), io.StringIO()
        for row in self.rows:
            table.add_row(*row.cells())
        Console(file=text, width=TABLE_WIDTH, color_system=None, force_jupyter=False).print(table)
        notes = [f"{row.name}: {row.note}" for row in self.rows if row.note]
        return "\n".join([text.getvalue(), self.caption, *notes])
