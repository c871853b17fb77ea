"""One case: check every contender, then time them in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

import fusedlinear as fl
from fusedlinear.integration import dispatch
from fusedlinear.measuring.devices import Call, Cpu, Cuda
from fusedlinear.measuring.failures import on_failure
from fusedlinear.measuring.timing import Timer, interleave, loop_seconds, wall_timer
from fusedlinear_bench import contenders
from fusedlinear_bench.cases import Case
from fusedlinear_bench.checking import Reference
from fusedlinear_bench.contenders import CAPTURED, COMPILED, OUR_NAMES, OURS, OURS_CAPTURED, REPLAYED
from fusedlinear_bench.errors import describe
from fusedlinear_bench.results import FAILED, OK, OUT_OF_MEMORY, SKIPPED, WRONG, Entry, Row
from fusedlinear_bench.workload import Workload, build, bytes_needed, nbytes, tensors

WARM_BYTES = 2**20  # operands this small are a latency problem, and stay in cache in real use too
GRAPH_SECONDS, MOST_GRAPH_CALLS = 2e-3, 100  # enough work in a graph to drown the cost of its launch
CUDA_GRAPH_WARMUPS = 2  # Inductor records its graph on the second call and replays it from the third


def marking(record: Entry | Row) -> AbstractContextManager[None]:
    """Turn an exception into a mark on `record`, so that the sweep goes on."""

    def mark(error: Exception) -> None:
        exhausted = isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(
            words in str(error) for words in ("can't allocate memory", "not enough memory", "out of memory")
        )
        record.status, record.note = OUT_OF_MEMORY if exhausted else FAILED, describe(error)

    return on_failure(mark)


@contextmanager
def precision(tf32: bool) -> Iterator[None]:
    """Allow TF32 for every contender, if `tf32` says so."""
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
def conditions(case: Case, names: Sequence[str], device: Cpu, backend: str) -> Iterator[None]:
    """The settings under which these contenders are built and called."""
    with (
        device.current(),
        torch.set_grad_enabled(case.train),
        fl.backend(backend),
        contenders.compiling(device) if set(names) & set(COMPILED) else nullcontext(),
    ):
        yield


def served(calls: Sequence[dispatch.Call]) -> tuple[str, str]:
    """The route and plan of a whole forward pass."""
    routes = sorted({part for call in calls for part in call.route.split("+")}, reverse=True)
    return "+".join(routes) or "unfused", "; ".join(dict.fromkeys(call.plan for call in calls))


def warm_up(name: str, call: Call, device: Cpu) -> float:
    """Bring a new contender to the state in which it is timed. Returns the first call's seconds."""
    first = loop_seconds(call, 1, device)
    for _ in range(CUDA_GRAPH_WARMUPS * (name in REPLAYED)):
        call()
    return first


def first_call(case: Case, name: str, device: Cpu, backend: str, tf32: bool) -> float:
    """The seconds of one contender's first call, which leaves its kernels in Triton's cache."""
    with precision(tf32), conditions(case, [name], device, backend):
        return warm_up(name, contenders.make(name, build(case, device.device), device), device)


def rotation(workload: Workload, device: Cuda) -> list[Workload]:
    """Enough copies that each has left the GPU's L2 cache when its turn comes again."""
    size = workload.operand_bytes
    count = 1 if size < WARM_BYTES else math.ceil(2 * device.cache_bytes / size)
    return [workload, *(workload.clone() for _ in range(count - 1))]


def _device_timer(name: str, call: Call, copies: list[Workload], device: Cuda, wall: float) -> Timer:
    calls = [call, *(contenders.make(name, copy, device) for copy in copies[1:])]
    calls *= math.ceil(min(MOST_GRAPH_CALLS, GRAPH_SECONDS / wall) / len(calls))
    replay = device.graph_seconds(calls)
    return Timer(replay, len(calls), replay())


def _guarded(entry: Entry, sample: Callable[[], float]) -> float:
    with marking(entry):
        return sample()
    return math.nan


def _prepare(row: Row, workload: Workload, device: Cpu, announce: Callable[[str], None]) -> dict[str, Call]:
    """The contenders whose results are right. None, unless eager and the library are among them."""
    calls, reference = {}, None
    for name, entry in row.contenders.items():
        if entry.status == SKIPPED:
            continue
        announce(name)
        with marking(entry):
            call = contenders.make(name, workload, device)
            entry.first_call_seconds = warm_up(name, call, device)
            if name == OURS:
                with dispatch.record() as recorded:
                    row.bytes = workload.operand_bytes + nbytes(tensors(call()))
                row.route, row.plan = served(recorded)
            reference = reference or Reference(workload)
            entry.error, entry.gradient_error, fault = reference.check(call, name in OUR_NAMES)
            if fault:
                entry.status, entry.note = WRONG, fault
            else:
                entry.peak_bytes = None if name in REPLAYED else device.peak_bytes(call)
                calls[name] = call
        if name in ("eager", OURS) and entry.status != OK:
            return {}
    return calls


def _time(row: Row, workload: Workload, calls: dict[str, Call], device: Cpu, seconds: float) -> None:
    timers: dict[tuple[str, str], Timer] = {}
    for name, call in calls.items():
        with marking(row.contenders[name]):
            timers[name, "wall"] = wall_timer(call, device, seconds)
    if isinstance(device, Cuda):
        copies = rotation(workload, device)
        row.cache = "warm" if workload.operand_bytes < WARM_BYTES else "rotating"
        for name, clock in [key for key in timers if key[0] not in REPLAYED]:
            with marking(capture := Entry()):
                wall = timers[name, clock].estimate
                timers[name, "device"] = _device_timer(name, calls[name], copies, device, wall)
            if capture.note:  # a model that cannot be captured still has its wall time
                row.contenders[name].note = f"no device time: {capture.note}"
    for key, timer in timers.items():
        timers[key] = timer._replace(sample=partial(_guarded, row.contenders[key[0]], timer.sample))
    # A clock at a time: a contender should not inherit the power draw of another's graph replay.
    for wanted in dict.fromkeys(clock for _, clock in timers):
        chosen = {name: timer for (name, clock), timer in timers.items() if clock == wanted}
        for name, timing in interleave(chosen, seconds).items():
            setattr(row.contenders[name], wanted, timing)


def measure(
    case: Case,
    names: Sequence[str],
    device: Cpu,
    backend: str,
    seconds: float,
    announce: Callable[[str], None] = lambda stage: None,
) -> Row:
    """A row with the raw figures of the contenders `names`, eager first. A failure is marked, not raised."""
    row = Row(case)
    # Recording Inductor's graphs frees cuBLAS's workspaces, which a graph captured earlier would still use.
    for name in sorted(names, key=lambda name: name in CAPTURED):
        reason = contenders.unfit(name, case, device)
        row.contenders[name] = Entry(SKIPPED, reason) if reason else Entry()
    with marking(row), conditions(case, names, device, backend):
        # Linux grants a larger request than it can meet, and kills the process later.
        if device.memory_bytes and (needed := bytes_needed(case)) > device.memory_bytes:
            raise MemoryError(f"needs about {needed >> 30} GiB; the device has {device.memory_bytes >> 30}")
        workload = build(case, device.device)
        if calls := _prepare(row, workload, device, announce):
            row.flops = workload.flops()
            announce("timing")
            _time(row, workload, calls, device, seconds)

    for name, entry in row.contenders.items():
        vital = name in ("eager", OURS) or (name == OURS_CAPTURED and entry.status == WRONG)
        if vital and row.status == OK and entry.status != OK:
            row.status, row.note = entry.status, f"{name}: {entry.note}"
    for entry in row.contenders.values():
        if entry.status == OK and entry.wall is None:
            entry.status, entry.note = SKIPPED, "the case stopped before it was timed"
    return row
