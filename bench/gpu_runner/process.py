"""A stage's processes, which end together and never outlive the command."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_runner import ROOT

# A watcher kills the stage's process group when its standard input closes. That happens however the command
# ends, SIGKILL included, so no stage is left to hold the GPU while the next command times something.
WATCHED = 'exec 3<&0; (trap "" INT; read -r _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'


def send(process: subprocess.Popen[bytes], number: signal.Signals) -> None:
    """Signal every process of a stage."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


@contextmanager
def started(
    command: Sequence[str], environment: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["/bin/sh", "-c", WATCHED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=environment,
            preexec_fn=os.setpgrp,
        ) as process,
    ):
        try:
            yield process
        finally:
            send(process, signal.SIGKILL)
