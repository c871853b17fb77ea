"""`benchmark`: check each contender, then time them in turn."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from fusedlinear.benchmarking.contenders import Contender, Subject, Variant, lineup
from fusedlinear.benchmarking.reference import Reference
from fusedlinear.benchmarking.report import FAILED, WRONG, Report, Row
from fusedlinear.benchmarking.values import leaves
from fusedlinear.conversion.private import is_profiling
from fusedlinear.integration.dispatch import record
from fusedlinear.integration.owner import module_of
from fusedlinear.integration.preserve import preserved
from fusedlinear.integration.printing import drops_result
from fusedlinear.measuring.devices import Cpu, timing_device
from fusedlinear.measuring.failures import on_failure
from fusedlinear.measuring.timing import Timer, interleave, loop_seconds, wall_timer

SECONDS = 0.5  # spent timing each contender
NOTE_LENGTH = 200


def _announce(step: str) -> None:
    """Plain lines, because the thread that redraws a progress bar would disturb the timing."""
    print(f"fl.benchmark: {step}", file=sys.stderr, flush=True)


def _marking_failure(row: Row) -> AbstractContextManager[None]:
    def mark(error: Exception) -> None:
        row.status, row.note = FAILED, " ".join(f"{type(error).__name__}: {error}".split())[:NOTE_LENGTH]

    return on_failure(mark)


def _device(subject: Subject) -> Cpu:
    held = [
        *subject.module.parameters(),
        *subject.module.buffers(),
        *leaves([subject.inputs, subject.keywords]),
    ]
    others = {each.device for each in held if isinstance(each, torch.Tensor) and not each.is_cpu}
    if len(others) > 1 or any(each.type != "cuda" for each in others):
        names = ", ".join(sorted(map(str, others)))
        raise ValueError(f"the model or its inputs are on {names}; expected the CPU or one CUDA device")
    return timing_device(others.pop() if others else torch.device("cpu"))


def _checked(row: Row, variant: Variant, subject: Subject, device: Cpu, reference: Reference) -> Contender:
    """Build the contender, and fill in all of its row but the time."""
    contender = Contender(variant, subject, device, reference.draws)
    with contender.installed(), subject.preserved(), ExitStack() as stack:
        calls = stack.enter_context(record()) if variant.is_fused else None
        contender.call()  # the first call captures and compiles
    values, row.peak_bytes = reference.run(contender)
    row.error, fault = reference.check(values, variant.autocast)
    if fault:
        row.status, row.note = WRONG, fault
    elif calls == []:
        row.note = "nothing was fused; fl.explain says why"
    elif reason := reference.why_unchecked(variant.autocast):
        row.note = f"its values are not checked, because {reason}"
    return contender


def _timer(row: Row, contender: Contender, subject: Subject, device: Cpu, edits_inputs: bool) -> Timer:
    def on_fresh_inputs() -> float:
        with preserved(None, subject.inputs, subject.keywords):
            return loop_seconds(contender.call, 1, device)

    with contender.installed():
        if edits_inputs:
            timer = Timer(on_fresh_inputs, 1, on_fresh_inputs())
        else:
            contender.call()
            timer = wall_timer(contender.call, device, SECONDS)
    warm_up = on_fresh_inputs if edits_inputs else contender.call

    def sample() -> float:
        with _marking_failure(row), contender.installed():
            warm_up()  # another contender has had the model and the caches
            return timer.sample()
        return math.nan

    return timer._replace(sample=sample)


def _caption(subject: Subject, device: Cpu, reference: Reference) -> str:
    mode = "training" if subject.module.training else "eval"
    gradients = "with gradients" if subject.needs_gradients else "without gradients"
    lines = [
        f"One call on {device.name}, in {mode} mode, {gradients}.",
        f"Errors are against the model {'in float64' if reference.is_float64 else 'as written'}.",
    ]
    if device.kind != "cuda":
        lines.append("The fused kernels need a CUDA GPU, so these times say nothing about them.")
    return "\n".join(lines)


def _measure(subject: Subject, device: Cpu) -> Report:
    _announce("running the model")
    reference, variants = Reference(subject, device), lineup(subject, device)
    rows, contenders, timers = {variant.name: Row(variant.name) for variant in variants}, {}, {}
    for number, variant in enumerate(variants, 1):
        wait = ", which can take minutes" if variant.is_compiled or variant.is_tuned else ""
        _announce(f"preparing {number} of {len(variants)}: {variant.name}{wait}")
        with _marking_failure(row := rows[variant.name]):
            contender = _checked(row, variant, subject, device, reference)
            if row.status != WRONG:
                contenders[variant.name] = contender

    # Only now, because timed calls may change the model's state, from which each check has to start.
    _announce("timing")
    for name, contender in contenders.items():
        with _marking_failure(rows[name]):
            timers[name] = _timer(rows[name], contender, subject, device, reference.edits_inputs)
    timings = interleave(timers, SECONDS) if timers else {}
    as_written = timings.get(variants[0].name)
    for name, timing in timings.items():
        rows[name].seconds = timing.median
        rows[name].speedup = as_written.median / timing.median if as_written else None
    return Report(list(rows.values()), _caption(subject, device, reference))


def benchmark(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Report:
    """Check and time `model(*inputs, **keywords)` as written, fused, and under torch.compile.

    On a GPU it is also tuned, and run under bfloat16 autocast. `model` is a module or a method of one.
    The report prints as a table, and does so at once if the caller drops it. The model, the inputs, the
    random state, torch.compile's caches in memory and the tuning file stay as they were.
    """
    if (module := module_of(model)) is None:
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module or a method of one")
    if is_profiling():
        raise RuntimeError("a profiler would distort the times; call benchmark outside your own profile")
    subject = Subject(module, model, inputs, keywords)
    with subject.preserved(), ExitStack() as stack:
        device = _device(subject)
        from fusedlinear.conversion.capture.dynamo import compiles_forgotten  # imports Dynamo, in seconds

        stack.enter_context(compiles_forgotten())
        # Inside the user's autocast, weights that were cast without gradients would serve their next call.
        stack.callback(torch.clear_autocast_cache)
        report = _measure(subject, device)
    if drops_result(sys._getframe(1)):
        print(report)
    return report
