"""One capture of a function: Dynamo's rewrite of it, with the fused graph inside, and when that is right."""

from __future__ import annotations

import dis
import re
import weakref
from collections.abc import Callable, Iterable
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fusedlinear.conversion import stock
from fusedlinear.conversion.capture import dynamo, graph, identity
from fusedlinear.conversion.capture.calls import Signature
from fusedlinear.conversion.capture.methods import Captures
from fusedlinear.conversion.notes import CANNOT_BE_CAPTURED, note

LAYERS_TO_REPAY_GUARDS = 3  # checking a graph's guards takes about as long as calling two or three modules
MOST_BREAKS = 4  # a `while` loop on a value would nest a new continuation at each turn
# After these graph breaks the rewritten function goes on as the user's would. Others may look at its frame,
# as a debugger does, and would miss the variables that only the graph has.
HARMLESS_BREAKS = re.compile(
    r"data.dependent|generic_jump|dynamic shape operator|item\(|tolist"
    r"|autograd|requires_grad_|print|logg|numpy",
    re.IGNORECASE,
)
# `vmap` and `functional_call` use these, whose try statements hand each error of a graph on unchanged.
_MANAGER = type(contextmanager(iter)(()))
HARMLESS_HANDLERS = frozenset(
    each.__code__ for each in (update_wrapper, _MANAGER.__enter__, _MANAGER.__exit__)
)
FRAME_READERS = frozenset(
    ("breakpoint", "set_trace", "embed", "locals", "vars", "eval", "exec", "_getframe", "currentframe")
)

# Equal blocks, and copies of a model, share their programs. A program lives as long as a module that uses it.
_shared: weakref.WeakSet[Program] = weakref.WeakSet()


def program_for(
    function: FunctionType, scope: dict[str, Any], history: dict[Any, Any], breaks: int
) -> Program:
    """A program that fits the frame variables `scope`. Raises if there is none, and Dynamo can make none."""
    with dynamo.LOCK:
        for program in _shared:
            if program.signature.describes(function) and program.fits(scope):
                return program
        with dynamo.collected():
            try:
                program, failure = Program(function, scope, history, breaks), None
            except Exception as error:  # its traceback would keep Dynamo's objects from being collected
                failure = str(error) or type(error).__name__
        if failure is not None:
            raise RuntimeError(failure)
        if not program.fits(scope):
            raise RuntimeError("it reads something that is new at each call")
        if not program.continuations:  # a continuation counts its captures, and that count is per module
            _shared.add(program)
        return program


class Program:
    """Traces `function` on the frame variables `scope`, up to its end or its first graph break."""

    def __init__(
        self, function: FunctionType, scope: dict[str, Any], history: dict[Any, Any], breaks: int
    ) -> None:
        """`breaks` counts the graph breaks that came before `function`, if it is a continuation."""
        self.signature = Signature(function)
        self._findings = graph.Findings()
        trace = dynamo.trace(function, scope, history, self._fuse)
        weakref.finalize(self, _call_all, trace.remove_globals).atexit = False
        self._code, self._check = trace.code, trace.check

        # Guards of our own. Dynamo's know some objects only by id, and trust classes and aliases to stay.
        self._check_identity = identity.guard(trace.read, scope, function.__globals__)
        self._dead: list[object] = []
        self._watchers = [weakref.ref(each, self._dead.append) for each in trace.guarded_objects]
        roots = [value for value in scope.values() if isinstance(value, nn.Module)]
        classes = (type(module) for root in roots for module in root.modules())
        self._bindings = (
            self._findings.bindings + stock.class_bindings(classes) + stock.Bindings(trace.methods)
        )

        # Completes "the method ...".
        self.refusal = self._findings.refusal or _refusal(trace, self._findings, breaks)
        self.is_used = self.refusal is None and bool(self._findings.has_groups or trace.continuations)
        # A closure may hold the model, so a function that has one is rewritten again at each call.
        self.run = None if function.__closure__ else self.rewritten(function)
        self.continuations = []
        for name, rest in trace.continuations.items() if self.is_used else ():
            self.continuations.append(continuation := Continuation(rest, breaks + 1))
            function.__globals__[name] = weakref.proxy(continuation)

    @property
    def repays_its_guards(self) -> bool:
        """Whether it beats the user's code even where a fused call is no quicker than torch's own ops."""
        guarded_parts = 2 if self.continuations else 1
        return self.is_used and self._findings.layers >= LAYERS_TO_REPAY_GUARDS * guarded_parts

    @property
    def has_fused(self) -> bool:
        """Whether it or a continuation has fused a group. A continuation that is not yet traced counts."""
        parts = (each.captures.has_fused or not each.captures.has_tried for each in self.continuations)
        return self.is_used and (self._findings.has_groups or any(parts))

    def _fuse(self, module: GraphModule) -> Callable[..., Any]:
        run_graph, self._findings = graph.fuse(module)
        return run_graph

    def rewritten(self, function: FunctionType) -> FunctionType:
        """What to call in the place of `function`."""
        run = FunctionType(
            self._code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        run.__kwdefaults__ = function.__kwdefaults__
        return run

    def fits(self, scope: dict[str, Any]) -> bool:
        return (
            not self._dead
            and self._check(scope)
            and self._bindings.hold()
            and (self._check_identity is None or self._check_identity(scope))
        )

    def explain(self, function: FunctionType, scope: dict[str, Any]) -> None:
        """Tell `explain` what this call leaves alone."""
        if self.refusal is not None:
            owner = next((value for value in scope.values() if isinstance(value, nn.Module)), None)
            note("declined", owner, f"{function.__qualname__} {self.refusal}")
            return
        for kind, expression, reason in self._findings.notes:
            with suppress(NameError):  # a few of Dynamo's expressions use helpers of its own
                note(kind, eval(str(expression), {"L": scope, "G": function.__globals__}), reason)


class Continuation:
    """Stands for the rest of a function after a graph break, and captures that in its turn."""

    def __init__(self, rest: FunctionType, breaks: int) -> None:
        self._rest, self.captures = rest, Captures(breaks=breaks)
        self._takes_closure = dynamo.makes_continuation(rest)

    def __call__(self, *args: Any) -> Any:
        if self._takes_closure:
            return partial(self._resume, self._rest(*args))
        return self.captures.call(self._rest, args, {})

    def _resume(self, rest: FunctionType, *args: Any) -> Any:
        return self.captures.call(rest, args, {})


def _refusal(trace: dynamo.Trace, findings: graph.Findings, breaks: int) -> str | None:
    """Why the user's function should run in the place of this trace, or None."""
    if any(_has_try_statement(code) for code in trace.user_code if code not in HARMLESS_HANDLERS):
        return f"{CANNOT_BE_CAPTURED}: it has a try statement, whose handler a graph would skip"
    if trace.graph_break is None:
        return None
    if breaks >= MOST_BREAKS:
        return f"needs a tensor's value more than {MOST_BREAKS} times"
    if not HARMLESS_BREAKS.search(trace.graph_break):
        return f"{CANNOT_BE_CAPTURED}: {trace.graph_break.strip().splitlines()[0]}"
    if not FRAME_READERS.isdisjoint(trace.user_code[0].co_names if trace.user_code else ()):
        return f"{CANNOT_BE_CAPTURED}: it may read its own frame"
    # A first part with no layers, such as a check of the input, is worth running for what follows it.
    if not findings.has_groups and (findings.layers or not trace.continuations):
        return "has nothing to fuse before it needs a tensor's value"
    return None


def _has_try_statement(code: CodeType) -> bool:
    """A `with` block has a handler too, but one that starts differently."""
    return any(
        first.opname == "SETUP_FINALLY"  # Python 3.10
        or (first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START")
        for first, second in pairwise(dis.get_instructions(code))
    )


def _call_all(functions: Iterable[Callable[[], None]]) -> None:
    for function in functions:
        function()
