"""The captures of one method of one module: which serves a call, and when to make another."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fusedlinear.conversion.notes import listener, note
from fusedlinear.conversion.private import is_exported_or_traced
from fusedlinear.runtime.private import function_modes_on, has_global_hooks, intercepted, only_default_device

if TYPE_CHECKING:
    from fusedlinear.conversion.capture.program import Program

MOST_CAPTURES = 12  # a method whose state changes more often than this is not traced again
MOST_FRUITLESS = 3  # captures of one kind of call, with nothing to fuse in any
CANNOT_BE_CAPTURED = "cannot be captured"
_PLAIN = (Tensor, int, float, str, type(None))
_monitoring = getattr(sys, "monitoring", None)  # debuggers may use it from Python 3.12 on

# Equal blocks, and copies of a model, share their programs. A program lives as long as a module that uses it.
_programs: WeakSet[Program] = WeakSet()


class GraphFailed(Exception):
    """A graph raised before it had changed anything, so the user's code can run in its place."""


def reason_to_stand_aside() -> str | None:
    """Why any fused method must run as it was written just now, or None."""
    if intercepted() or (function_modes_on() and not only_default_device()):
        return "a transform, a mode, a tracer or an exporter needs to see each operation"
    if has_global_hooks():
        return "a hook is registered for all modules"
    return None


def _are_plain(values: Iterable[object]) -> bool:
    return all(_are_plain(v) if isinstance(v, (tuple, list)) else isinstance(v, _PLAIN) for v in values)


class Signature:
    """Gives a call's arguments the names that its frame would, several times as fast as `inspect` does."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.code = function, function.__code__
        self.defaults, self.keyword_defaults = function.__defaults__, function.__kwdefaults__
        names, self._rest, self._keywords = inspect.getargs(self.code)
        self._names, self._positional = frozenset(names), names[: self.code.co_argcount]
        self._defaults = dict(zip(reversed(self._positional), reversed(self.defaults or ()), strict=False))
        self._cells = list(zip(self.code.co_freevars, function.__closure__ or (), strict=True))
        self._is_simple = not (self._rest or self._keywords or self._cells or self.keyword_defaults)

    def describes(self, function: Any) -> bool:
        """False once the function has been replaced, or edited in place as a notebook's autoreload does."""
        return (
            function is self.function
            and function.__code__ is self.code
            and function.__defaults__ is self.defaults
            and function.__kwdefaults__ is self.keyword_defaults
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The frame's variables. Arguments that do not fit raise later, when a function is called on them."""
        scope = self._defaults.copy()
        scope.update(zip(self._positional, args))  # noqa: B905 (passing `strict` costs as much as the rest)
        if self._is_simple:
            return scope | kwargs if kwargs else scope
        scope.update(self.keyword_defaults or ())
        scope.update((name, value) for name, value in kwargs.items() if name in self._names)
        if self._rest:
            scope[self._rest] = args[len(self._positional) :]
        if self._keywords:
            scope[self._keywords] = {name: value for name, value in kwargs.items() if name not in self._names}
        for name, cell in self._cells:
            try:  # noqa: SIM105
                scope[name] = cell.cell_contents
            except ValueError:  # a variable of the enclosing function that is not assigned yet
                pass
        return scope


class Captures:
    def __init__(self, plain_arguments: bool = False) -> None:
        self._plain_arguments = plain_arguments
        self._reset(None)

    def _reset(self, signature: Signature | None) -> None:
        self._signature = signature
        self._programs: tuple[Program, ...] = ()  # newest first
        self._declined: dict[Hashable, str] = {}  # by kind of call, why it is not traced again
        self._fruitless: Counter[Hashable] = Counter()
        self._history: dict[Any, Any] = {}  # Dynamo's record of the sizes and numbers that have varied

    def for_replica(self) -> Captures:
        return self

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], uncaptured: Any = None
    ) -> Any:
        """`function(*args, **kwargs)`: by a program if one fits or can be made, or else by `uncaptured`."""
        uncaptured = uncaptured or function
        signature = self._signature
        if signature is None or not signature.describes(function):
            if type(function) is not FunctionType:
                return uncaptured(*args, **kwargs)
            self._reset(signature := Signature(function))

        reason = None
        if sys.gettrace() or (_monitoring and _monitoring.get_tool(_monitoring.DEBUGGER_ID)):
            reason = "runs under a debugger or a tracing tool"
        elif self._plain_arguments and not _are_plain((*args[1:], *kwargs.values())):
            reason = "has attention and takes an object, such as a cache"
        else:
            scope = signature.bind(args, kwargs)
            for program in self._programs:
                if program.fits(scope):
                    break
            else:
                program, reason = self._find(signature, scope, args, kwargs)  # type: ignore[assignment]
            if program is not None:
                if listener.notes is not None:
                    program.explain(scope, args[0])
                if program.run is not None:
                    try:
                        return program.run(*args, **kwargs)
                    except GraphFailed:
                        pass  # outside this block, so that the user sees one traceback: their own

        if reason is not None and listener.notes is not None:
            note("declined", args[0], f"{function.__qualname__} {reason}")
        try:
            return uncaptured(*args, **kwargs)
        except Exception:
            # A capture that failed on a bad call says nothing about good ones.
            if reason is not None and reason.startswith(CANNOT_BE_CAPTURED):
                self._declined.pop(_kind_of_call(args, kwargs), None)
            raise

    def _find(
        self, signature: Signature, scope: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Program | None, str | None]:
        """Another module's program for this call, or a new one; or else the reason why there is none."""
        kind = _kind_of_call(args, kwargs)
        if kind in self._declined:
            return None, self._declined[kind]
        if is_exported_or_traced():
            return None, "is being exported or traced"
        if len(self._programs) >= MOST_CAPTURES:
            return None, f"reads state that has changed {MOST_CAPTURES} times; fuse the model again"
        modules = [value for value in scope.values() if isinstance(value, nn.Module)]
        if any(nn.parameter.is_lazy(param) for module in modules for param in module.parameters()):
            return None, "has lazy layers that have yet to learn their shapes"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None, "is first called inside a CUDA graph capture"

        try:
            from fusedlinear.conversion.capture import program as programs  # imports Dynamo, in seconds

            with programs.LOCK:
                shared = (each for each in _programs if each.signature.describes(signature.function))
                program = next((each for each in shared if each.fits(scope)), None)
                program = program or programs.Program(signature, scope, self._history)
                _programs.add(program)
        except Exception as error:
            self._declined[kind] = f"{CANNOT_BE_CAPTURED}: {_first_line(error)}"
            return None, self._declined[kind]

        self._programs = (program, *self._programs)
        if all(each.run is None for each in self._programs):
            self._fruitless[kind] += 1
            if self._fruitless[kind] == MOST_FRUITLESS:
                self._declined[kind] = program.refusal or "had nothing to fuse in its first calls"
        return program, None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _kind_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What is cheap to read, and most often decides whether a capture succeeds."""
    training = bool(args) and isinstance(args[0], nn.Module) and args[0].training
    return training, torch.is_grad_enabled(), *map(type, (*args[1:], *kwargs.values())), *kwargs
