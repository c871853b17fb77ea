"""The `run` command: options in, a folder of results out."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from fusedlinear.runtime import settings
from fusedlinear_bench import grid, provenance, report
from fusedlinear_bench.charts import CHART_NAMES, write_charts
from fusedlinear_bench.contenders import default_peers, lineup
from fusedlinear_bench.devices import open_device
from fusedlinear_bench.errors import UsageError
from fusedlinear_bench.measure import precision
from fusedlinear_bench.options import GRID, from_table, parse
from fusedlinear_bench.results import FAILED, FILE_NAME, WRONG, Results, load
from fusedlinear_bench.spreadsheet import CSV_NAME, write_csv
from fusedlinear_bench.sweep import DeviceLost, OutOfTime, Sweep

DEFAULT_SECONDS = 0.3
INTERRUPTED = 130
DERIVED_FILES = (CSV_NAME, *CHART_NAMES)
LOCK_NAME = ".lock"
UNSTORED = ("out", "budget", "jobs")  # options of one sitting, which --resume does not take over


def layered(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`over` wins. If it names what to run, nothing that `base` named is run."""
    if over.keys() & {*grid.SOURCES, "grid"}:
        dropped = {*grid.SOURCES, "grid", *(() if "model" in over else grid.MODEL_KEYS)}
        base = {key: value for key, value in base.items() if key not in dropped}
    elif "grid" in base:
        axes = {key: value for key, value in over.items() if key in GRID}
        base = base | {"grid": [table | axes for table in base["grid"]]}
    return base | over


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other commands from writing to it. The lock ends with its process."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; --out takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK_NAME).acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"another run is writing to {folder}; wait for it, or choose another --out"
        ) from None
    with held:
        yield


def claim(folder: Path, names: tuple[str, ...], overwrite: bool, advice: str = "") -> None:
    """Make a locked `folder` ready for files of these names, replacing none unless asked to."""
    for path in (folder / name for name in names):
        if path.exists() and not overwrite:
            raise UsageError(f"{path} exists; {advice}replace it with --overwrite, or choose another --out")
        path.unlink(missing_ok=True)


def export(results: Results, source: Path, folder: Path, console: Console) -> None:
    """Write the files that follow from `results`, which are stored at `source`."""
    if not results.rows:
        return
    write_csv(results, folder)
    if find_spec("matplotlib"):
        write_charts(results, folder)
    else:
        command = ["fusedlinear-bench", "report", str(source), "--out", str(folder), "--overwrite"]
        console.print("The charts need matplotlib, which the extra `charts` installs. To draw them:")
        console.print("  pip install matplotlib")
        console.print(f"  {shlex.join(command)}\n", soft_wrap=True)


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
            bar.update(task, completed=max(done, 0), total=total, description=text, refresh=True)
            if not console.is_terminal and done not in logged:
                logged.add(done)
                console.print(f"[{done + 1}/{total}] {text.rpartition(':')[0]}", soft_wrap=True)

        sweep.progress = update
        yield


def run(options: dict[str, Any], resume: bool, overwrite: bool, console: Console) -> int:
    with ExitStack() as locks:
        return _run(options, resume, overwrite, console, locks)


def _run(options: dict[str, Any], resume: bool, overwrite: bool, console: Console, locks: ExitStack) -> int:
    if resume and "out" not in options:
        raise UsageError("--resume needs --out, the folder of the sweep to continue")
    folder = Path(options.get("out") or f"out/bench-{datetime.now():%Y%m%d-%H%M%S}").expanduser()
    path = folder / FILE_NAME
    earlier = None
    if resume and path.exists():
        locks.enter_context(locked(folder))  # before reading, or rows saved in between would be lost
        earlier = load(path)
        options = layered(from_table(earlier.request, str(path)), options)
    elif resume and not options.keys() & {*grid.SOURCES, "grid"}:
        raise UsageError(f"there is no {path} to resume; check --out, or name the cases of a new sweep")
    backend = options.get("backend") or parse("backend", settings.state.backend, "FUSEDLINEAR_BACKEND")
    device = open_device(options.get("device"), backend)
    cases = grid.expand(options, device.kind)
    names = lineup(options.get("peers") or default_peers(device, quick=grid.is_default(options)), device)

    with precision(options.get("tf32", False)):
        machine, commit = provenance.describe_machine(device, backend), provenance.commit()
        if not earlier:
            locks.enter_context(locked(folder))
            claim(folder, (FILE_NAME, *DERIVED_FILES), overwrite, "continue it with --resume, ")
        elif differences := earlier.machine.differences(machine):
            raise UsageError(f"cannot resume {path}, which was measured otherwise ({'; '.join(differences)})")
        elif earlier.commit != commit:
            console.print(f"This sweep began at commit {earlier.commit}; new rows are from {commit}.")
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        results = earlier or Results(machine, started, commit, {})
        results.request = {key: value for key, value in options.items() if key not in UNSTORED}
        sweep = Sweep(results, path, device, options.get("seconds", DEFAULT_SECONDS), commit=commit)
        with _progress(sweep):
            stop = sweep.run(cases, names, options.get("budget"), options.get("jobs"))

    export(results, path, folder, console)
    report.show(results, console)
    console.print(f"Results are in {folder}", soft_wrap=True)
    if stop is not None:
        console.print(f"{str(stop) or 'Interrupted'}. To continue:")
        console.print(f"  fusedlinear-bench run --resume --out {shlex.quote(str(folder))}", soft_wrap=True)
    if stop is not None and not isinstance(stop, (OutOfTime, DeviceLost)):
        return INTERRUPTED
    return int(isinstance(stop, DeviceLost) or any(row.status in (WRONG, FAILED) for row in results.rows))
