"""The captures of one method of one module: which serves a call, and when to make another."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fusedlinear.conversion.capture.calls import GraphFailed, Signature, are_plain, kind_of_call
from fusedlinear.conversion.notes import CANNOT_BE_CAPTURED, listener, note
from fusedlinear.conversion.private import in_backward_pass, is_exported_or_traced
from fusedlinear.integration.dispatch import FEW_ELEMENTS
from fusedlinear.runtime.settings import state

if TYPE_CHECKING:
    from fusedlinear.conversion.capture.program import Program

MOST_CAPTURES = 12  # a method whose state changes more often than this is not traced again
MOST_FRUITLESS = 3  # a kind of call is not traced again after this many captures that fused nothing
_monitoring = getattr(sys, "monitoring", None)  # debuggers may use it from Python 3.12 on


class Captures:
    def __init__(self, *, plain_arguments: bool = False, is_block: bool = False, breaks: int = 0) -> None:
        """With `plain_arguments`, a call that passes an object, such as attention's cache, is left alone.

        `is_block` says that the module is part of a larger network, whose work pushes the guards out of the
        processor's caches between calls. They then cost more than a capture saves on a tiny input.

        The rest of a method has captures of its own after each graph break, and `breaks` counts those.
        """
        self._plain_arguments, self._is_block, self._breaks = plain_arguments, is_block, breaks
        self._debugged = False
        self._reset(None)

    def _reset(self, signature: Signature | None) -> None:
        self._signature = signature
        # The first capture settles this for good, so that a repeated call takes the same path.
        self.skips_tiny_inputs = self._is_block
        self._programs: tuple[Program, ...] = ()  # newest first
        self._declined: dict[Hashable, str] = {}  # by kind of call, why it is not traced again
        self._fruitless: Counter[Hashable] = Counter()
        self._history: dict[Any, Any] = {}  # Dynamo's record of the sizes and numbers that have varied

    @property
    def has_tried(self) -> bool:
        return bool(self._programs or self._declined)

    @property
    def has_fused(self) -> bool:
        return any(program.has_fused for program in self._programs)

    def for_replica(self) -> Captures:
        return self

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], uncaptured: Any = None
    ) -> Any:
        """`function(*args, **kwargs)`: by a program if one fits or can be made, or else by `uncaptured`."""
        signature = self._signature
        if signature is None or not signature.describes(function):
            if type(function) is not FunctionType:
                return (uncaptured or function)(*args, **kwargs)
            self._reset(signature := Signature(function))

        debugged = bool(sys.gettrace() or (_monitoring and _monitoring.get_tool(_monitoring.DEBUGGER_ID)))
        # A checkpoint's recomputation must take the same path as its forward pass. On CUDA it runs in
        # another thread, which the debugger does not trace, so keep the forward pass's answer.
        if debugged is not self._debugged and not in_backward_pass():
            self._debugged = debugged

        found: Program | str  # or the reason why there is none
        if self._debugged:
            found = "runs under a debugger or a tracing tool"
        elif self._plain_arguments and not are_plain((*args[1:], *kwargs.values())):
            found = "has attention and takes an object, such as a cache"
        else:
            scope = signature.bind(function, args, kwargs)
            for found in self._programs:
                if found.fits(scope):
                    break
            else:
                found = self._find(function, scope, kind_of_call(args, kwargs))
                if self.skips_tiny_inputs and len(args) > 1 and is_tiny(args[1]):
                    found = "has a tiny input"

        if isinstance(found, str):
            if listener.notes is not None and args:
                note("declined", args[0], f"{function.__qualname__} {found}")
        else:
            if listener.notes is not None:
                found.explain(function, scope)
            if found.is_used:
                try:
                    return (found.run or found.rewritten(function))(*args, **kwargs)
                except GraphFailed:
                    pass  # the user's code runs outside this block, so that they see one traceback: their own
        try:
            return (uncaptured or function)(*args, **kwargs)
        except Exception:
            # A capture that failed on a bad call says nothing about good ones.
            if isinstance(found, str) and found.startswith(CANNOT_BE_CAPTURED):
                self._declined.pop(kind_of_call(args, kwargs), None)
            raise

    def _find(self, function: FunctionType, scope: dict[str, Any], kind: Hashable) -> Program | str:
        """Another module's program for this call, or a new one; or else the reason why there is none."""
        if kind in self._declined:
            return self._declined[kind]
        if len(self._programs) >= MOST_CAPTURES:
            return f"reads state that has changed {MOST_CAPTURES} times; fuse the model again"
        if reason := _reason_to_wait(scope):
            return reason
        try:
            from fusedlinear.conversion.capture.program import program_for  # imports Dynamo, in seconds

            program = program_for(function, scope, self._history, self._breaks)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self._declined[kind] = f"{CANNOT_BE_CAPTURED}: {first_line}"
            return self._declined[kind]

        if not self._programs and not self._breaks:
            self.skips_tiny_inputs |= not program.repays_its_guards
        if program not in self._programs:  # another thread may have been quicker
            self._programs = (program, *self._programs)
        if not any(each.is_used for each in self._programs):
            self._fruitless[kind] += 1
            if self._fruitless[kind] == MOST_FRUITLESS:
                self._declined[kind] = program.refusal or "had nothing to fuse in its first calls"
        return program


def is_tiny(x: object) -> bool:
    """Whether Python overhead dominates a call on `x`. Never once CUDA is in use: `x` may be moved there."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.numel() <= FEW_ELEMENTS
        and state.backend == "auto"
        and state.calls is None
        and not torch.cuda.is_initialized()
    )


def _reason_to_wait(scope: dict[str, Any]) -> str | None:
    """Why this call cannot be traced, although a later one may be."""
    if is_exported_or_traced():
        return "is being exported or traced"
    modules = [value for value in scope.values() if isinstance(value, nn.Module)]
    if any(nn.parameter.is_lazy(param) for module in modules for param in module.parameters()):
        return "has lazy layers that have yet to learn their shapes"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "is first called inside a CUDA graph capture"
    return None
