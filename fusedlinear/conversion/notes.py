"""What the fused methods tell `explain` about the layers that they did not fuse."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

CANNOT_BE_CAPTURED = "cannot be captured"
NOTHING_FOLLOWS = "no activation and no other layer follows"
ACTIVE_DROPOUT = "dropout follows, which is active in training mode"
IN_TRAINING_MODE = "does not fuse in training mode"
HAS_A_HOOK = "it has a hook"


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
