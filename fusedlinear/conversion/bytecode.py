"""What a function's bytecode shows that running it on stand-ins cannot."""

from __future__ import annotations

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType

_REFUSED = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "assigns to a global"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a `with` or `try` block"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a `match` statement"),
}


class Untraceable(Exception):
    """The forward does something that a graph cannot repeat. The message completes "its forward ..."."""


@dataclass
class IdentityTests:
    """What a function compares with None, True or False by `is`. A stand-in cannot see that happen."""

    attributes: set[str] = field(default_factory=set)
    arguments: bool = False
    others: bool = False


def place(code: CodeType, line: int | None) -> str:
    return f"{Path(code.co_filename).name}:{line or code.co_firstlineno}"


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(maxsize=1024)
def audit(code: CodeType) -> IdentityTests:
    """The identity tests in `code` and the functions inside it. Raises for what must not be traced."""
    tests, steps = IdentityTests(), _instructions(code)
    stored = {
        name
        for step in steps
        if "STORE_FAST" in step.opname
        for name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
    }
    for at, step in enumerate(steps):
        reason = _REFUSED.get(step.opname)
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars:
            reason = "assigns to a nonlocal"
        first = at - 1  # where the tested value is loaded
        if step.opname == "IS_OP":
            if steps[first].opname == "LOAD_CONST":
                first -= 1
            elif _loads_member(steps[at - 3 : at]):
                continue
            else:
                reason = "compares two values with `is`"
        if reason:
            line = max(
                (n for offset, n in dis.findlinestarts(code) if n and offset <= step.offset), default=0
            )
            raise Untraceable(f"{reason} ({place(code, line)})")
        if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
            load, straight = steps[first], not any(s.is_jump_target for s in steps[first + 1 : at + 1])
            named = straight and isinstance(load.argval, str)
            if named and load.opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
                tests.attributes.add(load.argval)
            elif named and load.opname.startswith("LOAD_FAST") and load.argval not in stored:
                tests.arguments = True
            else:
                tests.others = True
    for inner in [audit(constant) for constant in code.co_consts if isinstance(constant, CodeType)]:
        tests.attributes |= inner.attributes
        tests.others |= inner.arguments or inner.others
    return tests


def _loads_member(steps: list[dis.Instruction]) -> bool:
    """Whether these load the like of `self.layers[-1]`. One module has one stand-in, so `is` holds."""
    names = [step.opname for step in steps]
    return names[:1] == ["LOAD_ATTR"] and isinstance(steps[1].argval, int) and names[2].startswith("BINARY")


def drops_result(frame: FrameType) -> bool:
    """Whether `frame` throws away the result of the call that it is making."""
    return (
        next(step for step in _instructions(frame.f_code) if step.offset > frame.f_lasti).opname == "POP_TOP"
    )


def unpacked_length(frame: FrameType) -> int | None:
    """n, if `frame` is now unpacking a value into n names."""
    step = [step for step in _instructions(frame.f_code) if step.offset <= frame.f_lasti][-1]
    return step.argval if step.opname == "UNPACK_SEQUENCE" else None
