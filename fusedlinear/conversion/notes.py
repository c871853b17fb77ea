"""What the fused methods tell `explain` about the layers that they did not fuse."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Literal, NamedTuple

from torch import nn

CANNOT_BE_CAPTURED = "cannot be captured"
NOTHING_FOLLOWS = "no activation and no other layer follows"
ACTIVE_DROPOUT = "dropout follows, which is active in training mode"


class Note(NamedTuple):
    # "alone": the subject, a weight or a layer, is not fused. "ends": a group ends with this weight.
    # "declined": a method of the subject, a module, ran as it was written.
    kind: Literal["alone", "ends", "declined"]
    subject: object
    reason: str


class _Listener(threading.local):
    notes: list[Note] | None = None


listener = _Listener()


@contextmanager
def collecting() -> Iterator[list[Note]]:
    previous = listener.notes
    notes = listener.notes = []
    try:
        yield notes
    finally:
        listener.notes = previous


def note(kind: Literal["alone", "ends", "declined"], subject: object, reason: str) -> None:
    if listener.notes is not None:
        listener.notes.append(Note(kind, subject, reason))


@contextmanager
def watching_layers(model: nn.Module) -> Iterator[list[nn.Linear]]:
    """Collects each nn.Linear whose own forward runs. A hook would keep the layer from being fused."""
    if sys.getprofile() is not None:  # a profiler written in C cannot be put back, so any layer may have run
        yield [module for module in model.modules() if isinstance(module, nn.Linear)]
        return
    called: list[nn.Linear] = []
    code = nn.Linear.forward.__code__

    def watch(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code is code:
            called.append(frame.f_locals[code.co_varnames[0]])

    sys.setprofile(watch)
    try:
        yield called
    finally:
        sys.setprofile(None)


@contextmanager
def unwatched() -> Iterator[None]:
    """Without the watch of `watching_layers`, which makes a trace several times slower."""
    watch = sys.getprofile()
    if getattr(watch, "__module__", None) != __name__:
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watch)
