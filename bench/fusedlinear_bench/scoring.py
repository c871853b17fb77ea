"""From raw times to rates, speed-ups, targets and the summary."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fusedlinear.measuring.devices import Cpu
from fusedlinear_bench.contenders import OURS, OURS_CAPTURED, RIVALS, lineup, unfit
from fusedlinear_bench.results import CLOCKS, OK, Outcome, Row
from fusedlinear_bench.suites import MEAN_TARGETS, TARGETS, Target, suite

LEVEL_SHARE, LEVEL_SECONDS = 0.05, 3e-6  # "never slower" allows the larger of these
FIRST_CALL_SECONDS = {"layer": 2, "chain": 5, "nerf": 8}


def _median(row: Row, name: str, clock: str) -> float | None:
    timing = row.timing(name, clock)
    return timing.median if timing and row.entry(name).status == OK else None


def _speedups(row: Row, clock: str, ours: float) -> dict[str, float]:
    speedups = {}
    for rival, names in RIVALS.items():
        if times := {name: seconds for name in names if (seconds := _median(row, name, clock))}:
            fastest = min(times, key=times.__getitem__)
            speedups[rival] = times[fastest] / ours
            if rival == "best":
                row.best_peer[clock] = fastest
    graph, captured = _median(row, "graph", clock), _median(row, OURS_CAPTURED, clock)
    return speedups | ({"graph": graph / captured} if graph and captured else {})


def label(target: Target) -> str:
    if target.against == "memory":
        return "no more memory than eager"
    if target.against == "floor":
        return f"{target.goal:g}x the floor's speed"
    return f"{target.goal:g}x {target.against} ({target.clock})"


def _judge(row: Row, target: Target, device: Cpu) -> Outcome:
    if target.against == "memory":
        ours, eager = row.entry(OURS).peak_bytes, row.entry("eager").peak_bytes
        measured = eager / ours if ours and eager else None
    elif target.against == "floor":
        measured = row.floor_share if row.clock == target.clock else None
    else:
        measured = row.speedup(target.against, target.clock)
    met = None if measured is None else measured >= target.goal
    if met and target.against == "best":  # a miss stands whoever else runs; a win needs every peer
        everyone = lineup(["compile", "cublaslt"] if device.kind == "cuda" else ["compile"], device)
        if any(row.entry(name).status != OK and not unfit(name, row.case, device) for name in everyone):
            met = None
    return Outcome(label(target), measured, met)


def score(row: Row, device: Cpu, backend: str, ceilings: Mapping[str, float]) -> None:
    """Fill in everything that follows from a row's raw figures."""
    if row.status != OK:
        return
    targets = TARGETS.get(device.kind, {}).get(row.case, ())
    times = {clock: seconds for clock in CLOCKS if (seconds := _median(row, OURS, clock))}
    row.clock = targets[0].clock if targets and targets[0].clock in times else "wall"
    row.speedups = {clock: _speedups(row, clock, seconds) for clock, seconds in times.items()}

    seconds, flops, moved = times[row.clock], row.flops or 0, row.bytes or 0
    row.rows_per_second = row.case.rows / seconds
    row.tflops, row.gigabytes_per_second = flops / seconds / 1e12, moved / seconds / 1e9
    if "bandwidth" in ceilings and row.case.dtype in ceilings:
        row.floor_share = max(moved / ceilings["bandwidth"], flops / ceilings[row.case.dtype]) / seconds

    row.targets = [_judge(row, target, device) for target in targets]
    if backend == "auto" and (eager := _median(row, "eager", "wall")):
        level = times["wall"] <= eager + max(LEVEL_SHARE * eager, LEVEL_SECONDS)
        row.targets.append(Outcome("never slower than eager (wall)", eager / times["wall"], level))
    first = row.entry(OURS).first_call_seconds
    kind = ("layer" if len(row.case.widths) == 2 else "chain") if targets else row.case.research_name
    limit = FIRST_CALL_SECONDS.get(kind or "")
    if limit and device.kind == "cuda" and not row.case.train and first is not None:
        row.targets.append(Outcome(f"first call under {limit} s", first, first < limit))


def mean_outcomes(rows: Sequence[Row], kind: str) -> list[Outcome]:
    """For each suite that has a target for its geometric mean, and whose every case is among `rows`."""
    by_case, outcomes = {row.case: row for row in rows}, []
    for name, target in MEAN_TARGETS.get(kind, {}).items():
        members = [by_case[case] for case in suite(name, kind) if case in by_case]
        ratios = [ratio for row in members if (ratio := row.speedup(target.against, target.clock))]
        if len(ratios) < len(suite(name, kind)):
            continue
        mean = statistics.geometric_mean(ratios)
        met: bool | None = mean >= target.goal
        if (
            met
            and target.against == "best"
            and not all(row.speedup("compile", target.clock) for row in members)
        ):
            met = None
        outcomes.append(Outcome(f"{name}: {label(target)} on geometric mean", mean, met))
    return outcomes


def is_loss(ratio: float) -> bool:
    return round(ratio, 2) < 1  # as it is printed


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    """For each clock and rival: the geometric mean of the speed-ups, the worst, and how many are losses."""
    summary: dict[str, Any] = {}
    for clock in CLOCKS:
        for rival in ("eager", "best", "graph"):
            if found := [(ratio, at) for at, row in enumerate(rows) if (ratio := row.speedup(rival, clock))]:
                worst, at = min(found)
                summary.setdefault(clock, {})[rival] = {
                    "geometric_mean": statistics.geometric_mean(ratio for ratio, _ in found),
                    "worst": worst,
                    "worst_case": str(rows[at].case),
                    "losses": sum(is_loss(ratio) for ratio, _ in found),
                    "rows": len(found),
                }
    return summary
