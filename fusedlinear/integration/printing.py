"""The reports of `explain` and `benchmark` print themselves if nothing else would."""

from __future__ import annotations

import dis
from types import FrameType


def drops_result(frame: FrameType) -> bool:
    """Whether `frame` throws away the result of the call that it is making."""
    following = next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return following.opname == "POP_TOP"
