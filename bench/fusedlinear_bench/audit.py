"""How far the planner's pick is from the best candidate: `python -m fusedlinear_bench.audit --out DIR`.

It times the short list of each listed workload and of random shapes, and eager beside it.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

import fusedlinear as fl
from fusedlinear.integration import dispatch
from fusedlinear.measuring import timing
from fusedlinear.measuring.devices import Call, Cpu
from fusedlinear.measuring.graphs import graph_seconds
from fusedlinear.network.twin import twin
from fusedlinear.planning import planner
from fusedlinear.planning.plans import describe
from fusedlinear.tuning import search as tuning
from fusedlinear_bench import ahead, contenders, suites, workload
from fusedlinear_bench.cases import Case
from fusedlinear_bench.devices import open_device
from fusedlinear_bench.files import replace_file

FORMAT = 1
SECONDS = 0.05  # of wall timing for each contender
GRAPH_CALLS = 4
# "Never slower than eager" allows the larger of these.
SLOWER_SHARE, SLOWER_SECONDS = 0.05, 3e-6


def audit(task: tuning.Task, device: Cpu) -> dict[str, Any]:
    """The wall time of each right plan, and of the whole public call and of eager."""
    problem, network = task.problem, task.problem.network
    plans = {plan: partial(route.run, task.tensors) for plan, route in tuning.right_plans(task)}
    calls: dict[Any, Call] = {
        **plans,
        "fused": partial(dispatch.run_network, network, task.tensors),
        "eager": partial(twin(network), task.tensors),
    }
    calls["fused"]()
    timers = {key: timing.wall_timer(call, device, SECONDS) for key, call in calls.items()}
    wall = {key: found.median for key, found in timing.interleave(timers, SECONDS).items()}
    pick = planner.plan(problem, task.facts)
    candidates = [
        {
            "plan": describe(problem, plan),
            "steps": repr(plan),
            "picked": plan == pick,
            "estimate": planner.estimate(problem, plan, task.facts) / 1e6,
            "wall": wall[plan],
            "device": graph_seconds([call] * GRAPH_CALLS)() if task.device.type == "cuda" else None,
        }
        for plan, call in plans.items()
    ]
    return {
        "problem": str(task),
        "gap": wall[pick] / min(wall[plan] for plan in plans) if pick in plans else None,
        "eager": wall["eager"],
        "fused": wall["fused"],
        "slower": wall["fused"] - wall["eager"] > max(SLOWER_SHARE * wall["eager"], SLOWER_SECONDS),
        "candidates": candidates,
    }


def summary(rows: Sequence[dict[str, Any]]) -> str:
    timed = [row for row in rows if row.get("gap")]
    if not timed:
        return "No plan was timed."
    worst = max(timed, key=lambda row: row["gap"])
    slower = [row["problem"] for row in timed if row["slower"]]
    return (
        f"{len(timed)} problems timed, {len(rows) - len(timed)} failed. The pick takes "
        f"{statistics.geometric_mean(row['gap'] for row in timed):.3f}x the best on geometric mean "
        f"(target 1.05x), and {worst['gap']:.2f}x at worst ({worst['problem']}).\n"
        f"Slower than eager: {'; '.join(slower) or 'none'}."
    )


def run(cases: Sequence[Case], device: Cpu, out: Path, seconds: float) -> list[dict[str, Any]]:
    """Writes `out` after each problem, and starts no case after `seconds`."""
    rows: list[dict[str, Any]] = []
    deadline = time.monotonic() + seconds
    for case in cases:
        if time.monotonic() > deadline:
            break
        built = workload.build(case, device.device)
        for task in tuning.tasks(contenders.fused(built), *built.inputs):
            try:
                with torch.no_grad():
                    row = audit(task, device)
            except RuntimeError as error:
                row = {"problem": str(task), "error": str(error)}
            rows.append(row)
            print(f"{row['problem']} on {task.facts.name}: {row.get('error') or row['gap']}", flush=True)
            document = {"format": FORMAT, "gpu": task.facts.name, "torch": torch.__version__, "rows": rows}
            replace_file(out, json.dumps(document, indent=1).encode())
    return rows


def _compile_candidates(case: Case, device: Cpu, backend: str) -> None:
    """Audit `case` only to leave its candidates in Triton's cache."""
    with tempfile.TemporaryDirectory() as scratch, fl.backend(backend):
        run([case], device, Path(scratch) / "planner.json", math.inf)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for planner.json")
    parser.add_argument("--seconds", type=float, default=400, help="start no case after this long")
    parser.add_argument("--jobs", type=int, default=0, help="first compile in this many processes")
    options = parser.parse_args(arguments)
    end = time.monotonic() + options.seconds
    if torch.cuda.is_available():
        names = ("chains", "layers", "latency", "wide-models", "gated", "research")
        listed = [case for name in names for case in suites.suite(name)]
        # In turn, so that a run that is cut off has seen both kinds.
        cases = [
            case for pair in zip_longest(listed, suites.random_cases(40, seed=1)) for case in pair if case
        ]
        backend = "auto"
    else:  # a rehearsal in Triton's interpreter, whose times say nothing of a GPU
        cases, backend = [Case(8, (16, 16), dtype="float16"), Case(8, (4, 16, 4), dtype="float16")], "triton"
    options.out.mkdir(parents=True, exist_ok=True)
    device = open_device(None, backend)
    if options.jobs > 0:
        calls = {case: partial(_compile_candidates, case, device, backend) for case in cases}
        ahead.in_parallel(calls, options.jobs, options.seconds)
    with fl.backend(backend):
        rows = run(cases, device, options.out / "planner.json", end - time.monotonic())
    print(summary(rows))
    return int(not rows or not all(row.get("gap") for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
