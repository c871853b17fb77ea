"""Compile in many processes at once, so that the one process that times finds Triton's cache full."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

BUDGET_SHARE = 0.4  # of a time budget, at most; timing needs the rest
CALL_SECONDS = 600.0  # with no budget, the calls are taken to hang if none ends for this long

Key = TypeVar("Key")
Result = TypeVar("Result")


def _work(call: Callable[[], object], sender: Connection, scratch: str) -> None:
    # Inductor picks kernels by timing them, and here the GPU is shared. Its picks go to a folder that is
    # thrown away, so the peer picks again on a quiet GPU, among kernels that are compiled by then.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"  # by default, each process would take every core
    # The process that times meets the same error, and reports it.
    with suppress(Exception, KeyboardInterrupt), redirect_stdout(None):
        sender.send(call())


def _end(process: BaseProcess, receiver: Connection) -> None:
    process.kill()
    process.join()
    receiver.close()


def in_parallel(
    calls: Mapping[Key, Callable[[], Result]], jobs: int, budget: float | None
) -> dict[Key, Result]:
    """Make each call in a process of its own, in order and `jobs` at a time, within a share of `budget`.

    A call that raises, crashes or runs out of time has no result. No process outlives this function.
    """
    # Unless this is set, Inductor moves Triton's cache into its own folder.
    home = Path(os.environ.get("TRITON_HOME") or Path.home())
    os.environ.setdefault("TRITON_CACHE_DIR", str(home / ".triton" / "cache"))

    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    end = None if budget is None else time.monotonic() + BUDGET_SHARE * budget
    waiting = list(calls)
    running: dict[Connection, tuple[Key, BaseProcess]] = {}
    results: dict[Key, Result] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    key = waiting.pop(0)
                    receiver, sender = context.Pipe(duplex=False)
                    process: BaseProcess = context.Process(target=_work, args=(calls[key], sender, scratch))
                    process.start()
                    running[receiver] = key, process
                    sender.close()  # so that the death of the process shows as the end of the pipe
                seconds = CALL_SECONDS if end is None else min(CALL_SECONDS, end - time.monotonic())
                ready = wait(list(running), seconds) if seconds > 0 else []
                if not ready:
                    break
                for receiver in [receiver for receiver in running if receiver in ready]:
                    key, process = running[receiver]
                    with suppress(EOFError):
                        results[key] = receiver.recv()
                    _end(process, receiver)
                    del running[receiver]
        finally:
            for receiver, (_, process) in running.items():
                _end(process, receiver)
    return results
