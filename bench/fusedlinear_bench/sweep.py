"""Run many cases, keeping each row as it finishes."""

from __future__ import annotations

import _thread
import gc
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fusedlinear.measuring.devices import Cpu
from fusedlinear_bench import ahead, provenance
from fusedlinear_bench.cases import Case
from fusedlinear_bench.ceilings import copy_bandwidth, matmul_rate
from fusedlinear_bench.contenders import COMPILED, OURS, unfit
from fusedlinear_bench.errors import describe
from fusedlinear_bench.measure import first_call, marking, measure
from fusedlinear_bench.results import OK, WRONG, Entry, Results, Row, save
from fusedlinear_bench.scoring import score, summarise

# The file is rewritten after every row until that takes this long, then for at most this share of the time.
SLOW_SAVE_SECONDS, SAVING_SHARE = 0.1, 0.05


class Stop(KeyboardInterrupt):
    """Ends a sweep as Ctrl-C does: no `except Exception` inside torch catches it."""


class OutOfTime(Stop):
    def __str__(self) -> str:
        return "The time budget is spent"


class DeviceLost(Stop):
    def __str__(self) -> str:
        return f"The GPU can no longer be used by this process ({self.args[0]})"


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raise OutOfTime after `seconds`, even inside a long compile, and Stop on SIGTERM."""
    if threading.current_thread() is not threading.main_thread():  # only it can take signals
        yield
        return
    expired = threading.Event()

    def stop(*_: object) -> None:
        raise OutOfTime if expired.is_set() else Stop

    def expire() -> None:
        expired.set()
        _thread.interrupt_main(signal.SIGTERM)

    timer = threading.Timer(min(seconds or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), expire)
    timer.daemon = True
    previous = signal.signal(signal.SIGTERM, stop)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGTERM, previous)


@dataclass
class Sweep:
    results: Results
    path: Path
    device: Cpu
    seconds: float
    # Told the steps done (-1 while compiling ahead), the steps in all, and what is running now.
    progress: Callable[[int, int, str], None] = lambda done, total, stage: None
    commit: str | None = field(default_factory=provenance.commit)

    def __post_init__(self) -> None:
        self.places = {row.case: at for at, row in enumerate(self.results.rows)}
        self.next_save = 0.0
        self.first_calls: dict[tuple[Case, str], float] = {}  # of the contenders that were compiled ahead

    def steps(self, cases: Sequence[Case], names: Sequence[str]) -> list[tuple[Case, Sequence[str]]]:
        """What is left to do. Compiling is slow, so every case gets a row without it first."""
        quick = [name for name in names if name not in COMPILED]
        new = [(case, quick) for case in cases if case not in self.places]
        return [*new, *((case, names) for case in cases if self._lacks(case, names, quick))]

    def _row(self, case: Case) -> Row | None:
        return self.results.rows[self.places[case]] if case in self.places else None

    def _lacks(self, case: Case, names: Sequence[str], quick: Sequence[str] = ()) -> bool:
        row = self._row(case)
        return (row is None or row.status == OK) and bool(set(names) - set(row.contenders if row else quick))

    def run(
        self, cases: Sequence[Case], names: Sequence[str], budget: float | None, jobs: int | None = None
    ) -> KeyboardInterrupt | None:
        """Measure what `results` lacks. Returns what stopped the sweep early, if anything did."""
        steps, end = self.steps(cases, names), self.device.clock() + (budget or float("inf"))

        def announce(done: int, case: Case, stage: str) -> None:
            if self.device.clock() >= end:
                raise OutOfTime
            self.progress(done, len(steps), f"{case}: {stage}")

        self.results.complete = False
        self._save()
        try:
            with deadline(budget):
                if jobs:
                    self.progress(-1, len(steps), f"compiling in {jobs} processes:")
                    self._compile_ahead(
                        [case for case in cases if self._lacks(case, names)], names, jobs, budget
                    )
                for done, (case, wanted) in enumerate(steps):
                    if self._lacks(case, wanted):
                        self._step(case, wanted, partial(announce, done, case))
        except KeyboardInterrupt as stop:
            return stop
        finally:
            self.results.complete = not self.steps(cases, names)
            self._save()
        return None

    def _compile_ahead(
        self, cases: list[Case], names: Sequence[str], jobs: int, budget: float | None
    ) -> None:
        machine = self.results.machine
        calls = {
            (case, name): partial(first_call, case, name, self.device, machine.backend, machine.tf32)
            for name in (OURS, *(name for name in names if name in COMPILED))
            for case in cases
            if not unfit(name, case, self.device)
        }
        self.first_calls = ahead.in_parallel(calls, jobs, budget)

    def _step(self, case: Case, names: Sequence[str], announce: Callable[[str], None]) -> None:
        announce("setting up")
        self._ceilings(case.dtype)
        earlier, backend = self._row(case), self.results.machine.backend
        # Contenders are only ever compared within one interleaved timing, so earlier ones run again.
        names = list(dict.fromkeys([*(earlier.contenders if earlier else ()), *names]))
        row = measure(case, names, self.device, backend, self.seconds, announce)
        row.commit = self.commit
        for name, entry in row.contenders.items():  # the first call on record is the one that compiled
            entry.first_call_seconds = self.first_calls.get((case, name), entry.first_call_seconds)
        if earlier and row.status not in (OK, WRONG):
            row, note, status = earlier, row.note, row.status
            row.contenders |= {name: Entry(status, note) for name in names if name not in row.contenders}
        elif earlier:
            for name, entry in earlier.contenders.items():  # the second time, nothing is cold
                row.contenders[name].first_call_seconds = entry.first_call_seconds
        score(row, self.device, backend, self.results.ceilings)

        at = self.places.setdefault(case, len(self.results.rows))
        self.results.rows[at : at + 1] = [row]
        if self.device.clock() >= self.next_save:
            self._save()
        if self.device.kind == "cuda" or row.status != OK or set(names) & set(COMPILED):
            gc.collect()  # tracebacks and graphs hold memory in cycles, and must not die inside a capture
        try:
            self.device.release()
        except RuntimeError as error:  # after an illegal access, every later CUDA call fails
            raise DeviceLost(describe(error)) from None

    def _ceilings(self, dtype: str) -> None:
        ceilings = self.results.ceilings
        with marking(Entry()), self.device.current():  # a row without them only lacks its share of the floor
            if "bandwidth" not in ceilings:
                ceilings["bandwidth"] = copy_bandwidth(self.device)
            if dtype not in ceilings:
                ceilings[dtype] = matmul_rate(self.device, dtype)

    def _save(self) -> None:
        start = self.device.clock()
        self.results.summary = summarise(self.results.rows)
        save(self.results, self.path)
        took = self.device.clock() - start
        self.next_save = start + took / SAVING_SHARE * (took > SLOW_SAVE_SECONDS)
