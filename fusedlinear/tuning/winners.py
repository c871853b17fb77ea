"""Where `tune` keeps its winners: an SQLite database, which survives concurrent and killed writers.

Format 1 (`PRAGMA user_version`) has one table, `winners(gpu, triton, problem, plan)`. The last two are JSON.
The table may also hold entries for chains under an earlier kind of key, which chain_winners.py reads.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fusedlinear.planning import planner
from fusedlinear.planning.plans import Plan
from fusedlinear.planning.problem import Device, Problem, power_of_two
from fusedlinear.planning.resources import loads_wide
from fusedlinear.runtime import forward, routes
from fusedlinear.runtime.settings import warn_once
from fusedlinear.tuning import chain_winners

FORMAT = 1
SCHEMA = "CREATE TABLE winners (gpu, triton, problem, plan, PRIMARY KEY (gpu, triton, problem))"
LOCK_SECONDS = 60

# (gpu, triton, problem) to plan, for each file that has been read.
_loaded: dict[Path, dict[tuple[str, str, str], str]] = {}


def path() -> Path:
    folder = os.environ.get("FUSEDLINEAR_CACHE_DIR")
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(folder or os.path.join(cache, "fusedlinear")), "tuning.sqlite")


def _key(problem: Problem, device: Device) -> tuple[str, str, str]:
    from fusedlinear.runtime.triton.driver import VERSION

    # Of a layout, what matters to speed. Exact strides may follow the batch size.
    layouts = [
        [layout.dtype, [stride == 1 for stride in layout.strides], loads_wide(layout, width)]
        for layout, width in zip(problem.layouts, problem.widths, strict=False)
    ]
    sizes = [power_of_two(problem.rows), power_of_two(problem.groups), problem.widths]
    fields = [json.loads(problem.network.json), *sizes, problem.dtypes, problem.tf32, problem.order, layouts]
    return f"{device.name} ({device.multiprocessors} multiprocessors)", VERSION, json.dumps(fields)


def _text(plan: Plan) -> str:
    return json.dumps(
        [[each.values, type(each.step).__name__, dataclasses.asdict(each.step)] for each in plan],
        sort_keys=True,
    )


def _open(file: Path) -> closing[sqlite3.Connection]:
    if file.exists() and not file.is_file():  # reading a pipe would wait for ever
        raise OSError("it is not a regular file")
    return closing(sqlite3.connect(file, timeout=LOCK_SECONDS, isolation_level=None))


def _has_table(database: sqlite3.Connection) -> bool:
    """False for a new database. Raises unless it is new or of this format."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise sqlite3.DatabaseError(f"it has format {version}, from a later release")
    objects = database.execute("SELECT tbl_name, sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
    if version == 0 and not objects:
        return False
    # A view or a trigger under the table's name could run for ever, or drop what is written.
    if version != FORMAT or [sql for table, sql in objects if table.lower() == "winners"] != [SCHEMA]:
        raise sqlite3.DatabaseError("it does not hold the table of winners")
    return True


@contextmanager
def _warning_on_failure(file: Path) -> Iterator[None]:
    """Damage can surface as any exception: sqlite3 raises UnicodeDecodeError and MemoryError too."""
    try:
        yield
    except Exception as error:
        cause = f"the tuning file {file} cannot be used ({type(error).__name__}: {error})"
        warn_once(f"{cause}; what tune finds lasts only for this process", topic=str(file))


def _entries(file: Path) -> dict[tuple[str, str, str], str]:
    if file not in _loaded:
        entries = {}
        with _warning_on_failure(file):
            if file.exists():
                with _open(file) as database:
                    database.execute("BEGIN")  # another process may create the table between two reads
                    if _has_table(database):
                        rows = database.execute("SELECT gpu, triton, problem, plan FROM winners")
                        entries = {(gpu, triton, problem): plan for gpu, triton, problem, plan in rows}
        _loaded[file] = entries
    return _loaded[file]


def find(problem: Problem, device: Device) -> Plan | None:
    """The kept winner. The file only picks among the plans that are legal now, so it cannot make one up."""
    entries = _entries(path())
    if not entries:
        return None
    gpu, triton, _ = key = _key(problem, device)
    if key in entries:
        return next(
            (plan for plan in planner.short_list(problem, device) if _text(plan) == entries[key]), None
        )
    if (earlier := chain_winners.key(problem)) and (gpu, triton, earlier) in entries:
        return chain_winners.plan(problem, device, entries[gpu, triton, earlier])
    return None


def keep(problem: Problem, device: Device, plan: Plan) -> None:
    file, key = path(), _key(problem, device)
    _entries(file)[key] = _text(plan)
    with _warning_on_failure(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with _open(file) as database:
            database.execute("BEGIN IMMEDIATE")
            if not _has_table(database):
                database.execute(SCHEMA)
                database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?)", (*key, _text(plan)))
            database.execute("COMMIT")


@contextmanager
def on_trial(plans: dict[Problem, Plan]) -> Iterator[None]:
    """For the length of the block, `plans` stand in for the winners. Nothing is kept."""
    previous, forward.tuned_plan = forward.tuned_plan, lambda problem, device: plans.get(problem)
    routes.forget()
    try:
        yield
    finally:
        forward.tuned_plan = previous
        routes.forget()


forward.tuned_plan = find
