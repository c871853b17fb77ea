"""The choice of backend, and warnings that are given once."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

BACKENDS = ("auto", "triton", "torch")
LAUNCH = "fusedlinear::launch"  # the profiler's event for a kernel of ours, by which `explain` counts them
SETUP = "fusedlinear::setup"  # and for work that only a first call does, which it leaves out


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend = os.environ.get("FUSEDLINEAR_BACKEND") or "auto"
        self.calls: list[Any] | None = None  # filled while `dispatch.record` is open
        self.substitute: Any = None  # and that block's replacement for routes, if it has one


state = _ThreadState()


def check_backend(name: str, argument: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"{argument} is {name!r}; expected one of {', '.join(BACKENDS)}")


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose this thread's backend for the length of a `with` block.

    "auto" takes the fastest right route, "triton" the kernels or an error, "torch" torch ops.
    """
    check_backend(name, "backend")
    previous, state.backend = state.backend, name
    try:
        # A CUDA backward pass would otherwise recompute checkpoints in a thread with another backend.
        with nullcontext() if name == "auto" else torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        state.backend = previous


_warned: set[str] = set()


def setting_up() -> AbstractContextManager[object]:
    return nullcontext() if state.calls is None else torch.profiler.record_function(SETUP)


def warn_once(message: str, topic: str | None = None) -> None:
    """Warn unless this `topic`, by default the message itself, has had its warning."""
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        warnings.warn(f"fusedlinear: {message}", RuntimeWarning, stacklevel=2)
