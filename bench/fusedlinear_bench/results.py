"""results.json: its records, and how they are saved and opened.

Stored files must open whole in every later release. Within a version, only add fields that have defaults.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fusedlinear.measuring.timing import Timing
from fusedlinear_bench.cases import Case
from fusedlinear_bench.errors import UsageError
from fusedlinear_bench.files import replace_file

FORMAT, VERSION = "fusedlinear-bench", 1
FILE_NAME = "results.json"
CLOCKS = ("wall", "device")
OK, SKIPPED, WRONG, FAILED, OUT_OF_MEMORY = "ok", "skipped", "wrong", "failed", "out of memory"


@dataclass
class Entry:
    """One contender on one case."""

    status: str = OK
    note: str = ""
    wall: Timing | None = None
    device: Timing | None = None
    peak_bytes: int | None = None
    first_call_seconds: float | None = None
    error: float | None = None
    gradient_error: float | None = None


@dataclass
class Outcome:
    """How a row fared against one target. `met` is None if a peer that could change it was not timed."""

    target: str
    measured: float | None
    met: bool | None


@dataclass
class Row:
    case: Case
    status: str = OK
    note: str = ""
    route: str = ""
    plan: str = ""
    commit: str | None = None
    clock: str = "wall"  # the one that the rates, the table and the charts use
    cache: str = "warm"  # or "rotating": the operands behind device time
    flops: int | None = None
    bytes: int | None = None
    rows_per_second: float | None = None
    tflops: float | None = None
    gigabytes_per_second: float | None = None
    floor_share: float | None = None
    speedups: dict[str, dict[str, float]] = field(default_factory=dict)  # by clock, then rival
    best_peer: dict[str, str] = field(default_factory=dict)  # by clock
    targets: list[Outcome] = field(default_factory=list)
    contenders: dict[str, Entry] = field(default_factory=dict)

    def entry(self, name: str) -> Entry:
        return self.contenders.get(name) or Entry(SKIPPED)

    def timing(self, name: str, clock: str | None = None) -> Timing | None:
        return self.entry(name).device if (clock or self.clock) == "device" else self.entry(name).wall

    def speedup(self, rival: str, clock: str | None = None) -> float | None:
        return self.speedups.get(clock or self.clock, {}).get(rival)


@dataclass
class Machine:
    """Everything but the code under test that makes two runs comparable or not."""

    kind: str  # "cuda", "cpu" or "interpreter"
    device: str
    processor: str
    threads: int
    system: str
    backend: str
    tf32: bool
    versions: dict[str, str | None]

    def differences(self, other: Machine) -> list[str]:
        mine, theirs = ({**asdict(machine), **machine.versions} for machine in (self, other))
        keys = [key for key in mine if key not in ("versions", "fusedlinear")]
        return [f"{key}: {mine[key]} -> {theirs.get(key)}" for key in keys if mine[key] != theirs.get(key)]

    def __str__(self) -> str:
        where = self.device if self.kind == "cuda" else f"CPU: {self.device}, {self.threads} thread(s)"
        if self.kind == "interpreter":
            where = f"Triton's interpreter, whose times say nothing of a GPU, on a {where}"
        return f"{where}; torch {self.versions.get('torch')}; backend {self.backend}" + "; TF32" * self.tf32


@dataclass
class Results:
    machine: Machine
    started: str
    commit: str | None
    request: dict[str, Any]  # the options, for --resume
    complete: bool = False
    ceilings: dict[str, float] = field(default_factory=dict)  # bytes/s as "bandwidth", operations/s by dtype
    rows: list[Row] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)


def save(results: Results, path: Path) -> None:
    document = {"format": FORMAT, "version": VERSION, **vars(results)}
    replace_file(path, json.dumps(document, indent=1, default=vars, allow_nan=False).encode() + b"\n")


def _records(document: dict[str, Any], source: str) -> Results:
    try:
        import pydantic  # only reading needs it, so a machine that lacks it can still measure
    except ImportError:
        raise UsageError(f"reading {source} needs pydantic: pip install pydantic") from None
    try:
        # From JSON text, because strict mode takes an object for a dataclass only there.
        return pydantic.TypeAdapter(Results).validate_json(json.dumps(document), strict=True)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
        found = "missing" if fault["type"] == "missing" else f"{fault['input']!r:.40} ({fault['msg']})"
        raise UsageError(f"{source} is damaged: {place.lstrip('.')} is {found}") from None


def parse(content: bytes, source: str) -> Results:
    """Read the content of a results file. Errors call it `source`."""
    try:
        document = json.loads(content)
    except ValueError as error:
        raise UsageError(f"{source} is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f"{source} is not a results file of {FORMAT}")
    if document.get("version") != VERSION:
        raise UsageError(
            f"{source} has format version {document.get('version')}; this release reads {VERSION}"
        )
    return _records(document, source)


def load(path: Path) -> Results:
    """Open a results file, or the one in a folder."""
    path = path / FILE_NAME if path.is_dir() else path
    return parse(path.read_bytes(), str(path))
