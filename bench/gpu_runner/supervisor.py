"""Run stages against a deadline, and keep the archive up to date meanwhile."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from gpu_runner import archive, process
from gpu_runner.archive import FAILED, OUT_OF_TIME, PASSED, UNFINISHED, Manifest, StageRecord
from gpu_runner.stages import PROBE, Setting, Stage

POLL_SECONDS = 0.1
ARCHIVE_SECONDS = 3.0  # between two versions of the archive: the most that SIGKILL can lose
GRACE_SECONDS = 10.0  # for an interrupted stage to print its report
SHOWN_LINES = 50  # of the end of each stage's log
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _environment(scratch: Path, rehearsal: bool) -> dict[str, str]:
    environment = dict(os.environ, PYTHONUNBUFFERED="1", COLUMNS="130")
    # The planner's own picks are under test, not what was once tuned or chosen on this runner.
    environment["FUSEDLINEAR_CACHE_DIR"] = str(scratch)
    for name in ("FUSEDLINEAR_BACKEND", "TRITON_INTERPRET"):
        environment.pop(name, None)
    if rehearsal:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return environment


class Supervisor:
    """One command. It imports no torch, so the first archive is on disk at once."""

    def __init__(
        self, name: str, stages: Mapping[str, Stage], out: Path, peers: str, rehearsal: bool
    ) -> None:
        self.stages, self.out, self.peers = stages, out, peers
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.manifest = Manifest(name, rehearsal, started, {stage: StageRecord() for stage in stages})
        self.stopped_by: int | None = None

    def run(self, seconds: float) -> int:
        """The exit code: 0 if every stage passed, 128 plus the number of a signal that came, or else 1."""
        end = time.monotonic() + seconds
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as scratch:
            environment = _environment(Path(scratch), self.manifest.rehearsal)
            names = list(self.stages)
            for at, name in enumerate(names):
                # Time that a stage leaves unused passes to the later ones.
                share = self.stages[name].weight / sum(self.stages[later].weight for later in names[at:])
                self._run_stage(name, share * (end - time.monotonic()), Path(work), environment)
                if self.stopped_by or (name == PROBE and self.manifest.stages[name].state != PASSED):
                    break
            summary = archive.write(self.manifest, Path(work), self.out)
        print(f"== summary\n{summary}The archive is {archive.paths(self.out, self.manifest.name)[0]}")
        if self.stopped_by:
            return 128 + self.stopped_by
        return int(any(record.state != PASSED for record in self.manifest.stages.values()))

    def _note_signal(self, number: int, frame: object) -> None:
        self.stopped_by = number

    def _run_stage(self, name: str, seconds: float, work: Path, environment: Mapping[str, str]) -> None:
        record, log, start = self.manifest.stages[name], work / f"{name}.log", time.monotonic()
        (work / name).mkdir()
        command = self.stages[name].command(
            Setting(work / name, seconds, self.peers, self.manifest.rehearsal)
        )
        print(f"== {name}, for at most {seconds:.0f} s", flush=True)

        def save() -> None:
            record.seconds = time.monotonic() - start
            archive.write(self.manifest, work, self.out)

        record.state, next_save = UNFINISHED, start
        with process.started(command, environment, log) as running:
            while running.poll() is None and not self.stopped_by and time.monotonic() < start + seconds:
                if time.monotonic() >= next_save:
                    save()
                    next_save = time.monotonic() + ARCHIVE_SECONDS
                time.sleep(POLL_SECONDS)
            if running.returncode is not None:
                record.state = PASSED if running.returncode == 0 else FAILED
            else:
                record.state = UNFINISHED if self.stopped_by else OUT_OF_TIME
                save()  # whoever sent a signal may not wait for the stage's report
                process.send(running, signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    running.wait(GRACE_SECONDS)
        save()
        print(*log.read_text("utf-8", "replace").splitlines()[-SHOWN_LINES:], sep="\n", flush=True)
