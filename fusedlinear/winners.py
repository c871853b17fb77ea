"""Where `tune` keeps its winners: an SQLite database, which survives concurrent and killed writers.

Format 1 (`PRAGMA user_version`) has one table, `winners(gpu, triton, problem, plan)`. The last two are JSON.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from fusedlinear.planning import planner
from fusedlinear.planning.costs import loads_wide
from fusedlinear.planning.plans import Plan
from fusedlinear.planning.problem import Device, Layout, Problem
from fusedlinear.settings import warn_once

FORMAT = 1
LOCK_SECONDS = 60

# (gpu, triton, problem) to plan, for each file that has been read.
_loaded: dict[Path, dict[tuple[str, str, str], str]] = {}


def path() -> Path:
    folder = os.environ.get("FUSEDLINEAR_CACHE_DIR")
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(folder or os.path.join(cache, "fusedlinear")), "tuning.sqlite")


def _key(problem: Problem, device: Device) -> tuple[str, str, str]:
    from fusedlinear.backends.triton.driver import VERSION

    def kind(layout: Layout, width: int) -> list[object]:
        """What matters to speed. Exact strides may follow the batch size."""
        return [layout.dtype, [stride == 1 for stride in layout.strides], loads_wide(layout, width)]

    layers = [
        [
            each.inputs,
            each.outputs,
            str(each.activation),
            each.bias is not None,
            kind(each.weight, each.inputs),
        ]
        for each in problem.layers
    ]
    x = kind(problem.x, problem.layers[0].inputs)
    fields = [problem.rows, problem.dtype, problem.tf32, problem.gated, problem.keep_sums, x, layers]
    return f"{device.name} ({device.multiprocessors} multiprocessors)", VERSION, json.dumps(fields)


def _text(plan: Plan) -> str:
    return json.dumps([[type(step).__name__, dataclasses.asdict(step)] for step in plan], sort_keys=True)


def _format(database: sqlite3.Connection) -> int:
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise sqlite3.DatabaseError(f"it has format {version}, from a later release")
    return int(version)


def _complain(file: Path, error: Exception) -> None:
    message = f"the tuning file {file} cannot be used ({error}); what tune finds lasts only for this process"
    warn_once(message, topic=str(file))


def _entries(file: Path) -> dict[tuple[str, str, str], str]:
    if file not in _loaded:
        entries = {}
        try:
            if file.exists():
                with closing(sqlite3.connect(file, timeout=LOCK_SECONDS)) as database:
                    if _format(database):
                        rows = database.execute("SELECT gpu, triton, problem, plan FROM winners")
                        entries = {(gpu, triton, problem): plan for gpu, triton, problem, plan in rows}
        except (sqlite3.Error, OSError) as error:
            _complain(file, error)
        _loaded[file] = entries
    return _loaded[file]


def find(problem: Problem, device: Device) -> Plan | None:
    """The kept winner. The file only picks among the plans that are legal now, so it cannot make one up."""
    entries = _entries(path())
    text = entries.get(_key(problem, device)) if entries else None
    if text is None:
        return None
    return next((plan for plan in planner.short_list(problem, device) if _text(plan) == text), None)


def keep(problem: Problem, device: Device, plan: Plan) -> None:
    file, key = path(), _key(problem, device)
    _entries(file)[key] = _text(plan)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(file, timeout=LOCK_SECONDS, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            if not _format(database):
                database.execute(
                    "CREATE TABLE winners (gpu, triton, problem, plan, PRIMARY KEY (gpu, triton, problem))"
                )
                database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?)", (*key, _text(plan)))
            database.execute("COMMIT")
    except (sqlite3.Error, OSError) as error:
        _complain(file, error)
