"""A fused method's programs: each is a trace written as Python, behind the guards that make it true."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from fusedlinear.conversion.analysis import Subject, analyse, narrowed
from fusedlinear.conversion.codegen import write
from fusedlinear.conversion.outline import Outline, outline

Program = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

MOST_PROGRAMS = 12  # a method whose state changes more often than this is not traced again
RESTLESS = 4  # programs, after which a float such as an annealed temperature is suspected


def write_program(subject: Subject, attempts: list[tuple[Outline, bool]]) -> tuple[Program, Outline]:
    """The program of the first (call, live_floats) that finds a group, or one that runs the user's code."""
    for call, live_floats in attempts:
        found = analyse(subject, call, live_floats=live_floats)
        if found.groups:
            found = narrowed(subject, call, found)
            break
    return write(found.tracer.guards, found.tracer.graph, found.groups, subject.cls, subject.method), call


class Programs:
    """Newest first. A copy starts with none, and writes its own when it is called."""

    def __init__(self) -> None:
        self.written: tuple[Program, ...] = ()
        self.last_call: Outline | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()

    def add(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """Write a program for this call, which holds as few numbers fixed as will do."""
        general, exact = (outline((args, kwargs), keep_integers) for keep_integers in (False, True))
        calls = [general] if general == exact else [general, exact]
        floats = (True, False) if len(self.written) >= RESTLESS else (False,)
        program, self.last_call = write_program(subject, [(call, live) for live in floats for call in calls])
        self.written = (program, *self.written)
        return program
