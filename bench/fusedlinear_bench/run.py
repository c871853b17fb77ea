"""The `run` command: options in, a folder of results out."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from fusedlinear import settings
from fusedlinear_bench import grid, provenance, report
from fusedlinear_bench.charts import CHART_NAMES, write_charts
from fusedlinear_bench.contenders import default_peers, lineup
from fusedlinear_bench.devices import open_device
from fusedlinear_bench.errors import UsageError
from fusedlinear_bench.options import GRID, from_table, parse
from fusedlinear_bench.results import FAILED, FILE_NAME, WRONG, Results, load
from fusedlinear_bench.spreadsheet import CSV_NAME, write_csv
from fusedlinear_bench.sweep import DeviceLost, OutOfTime, Sweep

DEFAULT_SECONDS = 0.3
INTERRUPTED = 130
DERIVED_FILES = (CSV_NAME, *CHART_NAMES)


def layered(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`over` wins. If it names what to run, nothing that `base` named is run."""
    if over.keys() & {*grid.SOURCES, "grid"}:
        dropped = {*grid.SOURCES, "grid", *(() if "model" in over else grid.MODEL_KEYS)}
        base = {key: value for key, value in base.items() if key not in dropped}
    elif "grid" in base:
        axes = {key: value for key, value in over.items() if key in GRID}
        base = base | {"grid": [table | axes for table in base["grid"]]}
    return base | over


def claim(folder: Path, names: tuple[str, ...], overwrite: bool, advice: str = "") -> None:
    """Make `folder` ready for files of these names, replacing none unless asked to."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; --out takes a folder")
    for path in (folder / name for name in names):
        if path.exists() and not overwrite:
            raise UsageError(f"{path} exists; {advice}replace it with --overwrite, or choose another --out")
        path.unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def export(results: Results, folder: Path) -> None:
    if results.rows:
        write_csv(results, folder)
        write_charts(results, folder)


@contextmanager
def _precision(tf32: bool) -> Iterator[None]:
    if not tf32:
        yield
        return
    matmul = torch.backends.cuda.matmul  # unlike fp32_precision, this leaves the older getters working
    previous, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = previous


@contextmanager
def _progress(sweep: Sweep) -> Iterator[None]:
    """A bar on a terminal, and a line for each step in a log."""
    console = Console(stderr=True, markup=False, highlight=False)
    stage = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = BarColumn(16), MofNCompleteColumn(), TimeElapsedColumn(), stage
    # No refresh thread: it would take the interpreter lock in the middle of a timed loop.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        expand=True,
        disable=not console.is_terminal,
    ) as bar:
        task, logged = bar.add_task("", total=None), set()

        def update(done: int, total: int, text: str) -> None:
            bar.update(task, completed=done, total=total, description=text, refresh=True)
            if not console.is_terminal and done not in logged:
                logged.add(done)
                console.print(f"[{done + 1}/{total}] {text.rpartition(':')[0]}", soft_wrap=True)

        sweep.progress = update
        yield


def run(options: dict[str, Any], resume: bool, overwrite: bool, console: Console) -> int:
    if resume and "out" not in options:
        raise UsageError("--resume needs --out, the folder of the sweep to continue")
    folder = Path(options.get("out") or f"out/bench-{datetime.now():%Y%m%d-%H%M%S}").expanduser()
    path = folder / FILE_NAME
    earlier = load(path) if resume and path.exists() else None
    if earlier:
        options = layered(from_table(earlier.request, str(path)), options)
    backend = options.get("backend") or parse("backend", settings.state.backend, "FUSEDLINEAR_BACKEND")
    device = open_device(options.get("device"), backend)
    cases = grid.expand(options, device.kind)
    names = lineup(options.get("peers") or default_peers(device, quick=grid.is_default(options)), device)

    with _precision(options.get("tf32", False)):
        machine, commit = provenance.describe_machine(device, backend), provenance.commit()
        if not earlier:
            claim(folder, (FILE_NAME, *DERIVED_FILES), overwrite, "continue it with --resume, ")
        elif differences := earlier.machine.differences(machine):
            raise UsageError(f"cannot resume {path}, which was measured otherwise ({'; '.join(differences)})")
        elif earlier.commit != commit:
            console.print(f"This sweep began at commit {earlier.commit}; new rows are from {commit}.")
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        results = earlier or Results(machine, started, commit, {})
        results.request = {key: value for key, value in options.items() if key not in ("out", "budget")}
        sweep = Sweep(results, path, device, options.get("seconds", DEFAULT_SECONDS), commit=commit)
        with _progress(sweep):
            stop = sweep.run(cases, names, options.get("budget"))

    export(results, folder)
    report.show(results, console)
    console.print(f"Results are in {folder}", soft_wrap=True)
    if stop is not None:
        console.print(f"{str(stop) or 'Interrupted'}. To continue:")
        console.print(f"  fusedlinear-bench run --resume --out {shlex.quote(str(folder))}", soft_wrap=True)
    if stop is not None and not isinstance(stop, (OutOfTime, DeviceLost)):
        return INTERRUPTED
    return int(isinstance(stop, DeviceLost) or any(row.status in (WRONG, FAILED) for row in results.rows))
