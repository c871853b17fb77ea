"""The two files that a command leaves: an archive of everything, and a short summary."""

from __future__ import annotations

import io
import json
import re
import tarfile
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fusedlinear_bench.files import replace_file
from gpu_runner.stages import PROBE

FORMAT, VERSION = "fusedlinear-gpu", 1
MANIFEST_FILE, SUMMARY_FILE, MACHINE_FILE = "manifest.json", "summary.txt", "machine.json"
RESULTS_FILE, PLANNER_FILE = "results.json", "planner.json"
# A stage is UNFINISHED while it runs, so that stays on record if the command is killed.
NOT_RUN, UNFINISHED, OUT_OF_TIME, PASSED, FAILED = "not run", "unfinished", "out of time", "passed", "failed"
MOST_NAMED = 10  # failures of one stage, in the summary
TEST_LINE = re.compile(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) (\S.*?) *$", re.MULTILINE)  # of `pytest -v -n N`
TEST_COUNT = re.compile(r"workers? \[(\d+) items?\]")


@dataclass
class StageRecord:
    state: str = NOT_RUN
    seconds: float = 0


@dataclass
class Manifest:
    name: str
    rehearsal: bool
    started: str
    stages: dict[str, StageRecord] = field(default_factory=dict)


def _json(files: dict[str, bytes], name: str) -> Any:
    """None if a stage has not written the file, or not all of it."""
    with suppress(KeyError, ValueError):
        return json.loads(files[name])
    return None


def _counted(outcomes: dict[str, str], good: tuple[str, ...], total: str) -> list[str]:
    counts = ", ".join(f"{count} {word}" for word, count in Counter(outcomes.values()).items())
    bad = [f"{word}: {name}" for name, word in outcomes.items() if word not in good]
    more = [f"and {len(bad) - MOST_NAMED} more"] if len(bad) > MOST_NAMED else []
    return [f"{total}: {counts or 'none finished'}", *bad[:MOST_NAMED], *more]


def _tests(log: str) -> list[str]:
    """Read from the lines that pytest prints as it goes, because a killed run prints no total."""
    if not (collected := TEST_COUNT.search(log)):
        return []
    outcomes = {name: word.lower() for word, name in TEST_LINE.findall(log)}
    return _counted(outcomes, ("passed", "skipped", "xfail"), f"{collected[1]} tests")


def _rows(results: dict[str, Any], rehearsal: bool) -> list[str]:
    rows = results["rows"]
    outcomes = {f"#{at} {row['note']}": row["status"] for at, row in enumerate(rows, 1)}
    lines = _counted(outcomes, ("ok",), "rows" if results["complete"] else "rows of an unfinished sweep")
    compiled = sum("compile" in row["speedups"].get("wall", {}) for row in rows)
    lines.append(f"{compiled} timed against torch.compile")
    for clock, rivals in {} if rehearsal else results["summary"].items():
        lines += [
            f"{clock} time against {rival}: {of['geometric_mean']:.2f}x on geometric mean of {of['rows']}, "
            f"{of['worst']:.2f}x at worst ({of['worst_case']})"
            for rival, of in rivals.items()
        ]
    return lines


def summarise(manifest: Manifest, files: dict[str, bytes]) -> str:
    lines = [f".ci/gpu {manifest.name}, started {manifest.started}"]
    if manifest.rehearsal:
        lines.append("A REHEARSAL: no GPU was used.")
    if machine := _json(files, f"{PROBE}/{MACHINE_FILE}"):
        lines.append(f"{machine['description']}; commit {machine['commit'] or 'not recorded'}")
    for name, record in manifest.stages.items():
        lines.append(f"{name}: {record.state}" + (f", {record.seconds:.0f} s" if record.seconds else ""))
        details = _tests(files.get(f"{name}.log", b"").decode(errors="replace"))
        if results := _json(files, f"{name}/{RESULTS_FILE}"):
            details += _rows(results, manifest.rehearsal)
        if planner := _json(files, f"{name}/{PLANNER_FILE}"):
            timed = {row["problem"]: "timed" if row.get("gap") else "failed" for row in planner["rows"]}
            details += _counted(timed, ("timed",), "problems")
        lines += [f"  {line}" for line in details]
    return "\n".join(lines) + "\n"


def paths(out: Path, name: str) -> tuple[Path, Path]:
    """The archive and the summary of a command."""
    return out / f"{name}.tar.gz", out / f"{name}.txt"


def write(manifest: Manifest, work: Path, out: Path) -> str:
    """Replace both files from `work`, where a stage may still be writing. Returns the summary."""
    files = {}
    for path in sorted([*work.glob("*.log"), *work.glob("*/[!.]*")]):
        with suppress(FileNotFoundError):  # a draft that has just been renamed
            files[path.relative_to(work).as_posix()] = path.read_bytes()
    summary = summarise(manifest, files)
    files[SUMMARY_FILE] = summary.encode()
    files[MANIFEST_FILE] = json.dumps({"format": FORMAT, "version": VERSION, **asdict(manifest)}).encode()

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    archive_path, summary_path = paths(out, manifest.name)
    replace_file(archive_path, packed.getvalue())
    replace_file(summary_path, files[SUMMARY_FILE])
    return summary


def read(path: Path) -> dict[str, bytes]:
    """Every file of an archive by its name. Nothing is unpacked onto the disk."""
    with tarfile.open(path) as tar:
        return {
            member.name: file.read()
            for member in tar
            if member.isfile() and (file := tar.extractfile(member))
        }
