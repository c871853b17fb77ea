"""One capture of a function: Dynamo's rewrite of it, with the fused graph inside, and when that is right."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fusedlinear.conversion import stock
from fusedlinear.conversion.capture import dynamo
from fusedlinear.conversion.capture.methods import Captures, GraphFailed, Signature
from fusedlinear.conversion.match.nodes import PRODUCTS, operation
from fusedlinear.conversion.match.reasons import Reason, reasons
from fusedlinear.conversion.match.rewrite import fuse_graph
from fusedlinear.conversion.notes import note
from fusedlinear.integration.dispatch import run_for_fuse
from fusedlinear.network.activations import TABLE
from fusedlinear.runtime.settings import state

LOCK = dynamo.LOCK
# After these graph breaks the rewritten function goes on as the user's would. Others may look at its frame,
# as a debugger does, and would miss the variables that only the graph has.
HARMLESS_BREAKS = re.compile(
    r"data.dependent|generic_jump|dynamic shape operator|item\(|tolist"
    r"|autograd|requires_grad_|print|logg|numpy",
    re.IGNORECASE,
)


class Graph:
    """A fused graph as a plain function, which fails as the user's code would."""

    def __init__(self, module: GraphModule) -> None:
        nodes = [node for node in module.graph.nodes if node.op.startswith("call")]
        inputs = module.graph.find_nodes(op="placeholder")
        self._overwrites = any(map(dynamo.was_overwritten, inputs))
        self._grad_enabled = torch.is_grad_enabled()
        self._user_lines = {node.name: node.stack_trace for node in nodes}
        # The module would keep its fake tensors alive, and calling it costs more than a small graph does.
        source = module.graph.python_code("self")
        namespace = source.globals.copy()
        exec(compile(source.src, "<fused graph>", "exec"), namespace)
        self._forward = namespace.pop("forward")

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self._forward(None, *inputs)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            torch.set_grad_enabled(self._grad_enabled)
            # Dynamo makes Python's side effects after the graph. The triton backend's errors are ours.
            if not self._overwrites and state.backend != "triton":
                raise GraphFailed from None
            done = error.__traceback__.tb_next.tb_frame.f_locals  # type: ignore[union-attr]
            lines = next((lines for name, lines in self._user_lines.items() if name not in done), "")
            raise error from RuntimeError(f"the error below comes from:\n{lines}")


class Program:
    """Traces `signature.function` on the frame variables `scope`. Raises if Dynamo cannot."""

    def __init__(self, signature: Signature, scope: dict[str, Any], history: dict[Any, Any]) -> None:
        self.signature = signature
        self.run: Callable[..., Any] | None = None  # None where the user's own code is the better choice
        self.refusal: str | None = None  # completes "the method ..."
        self._bindings: stock.Bindings = stock.Bindings()
        self._reasons: list[tuple[str, Reason]] = []  # each with the expression for its weight
        self._groups = self._products = 0
        self._dead_objects: list[object] = []
        failure, profiler = None, sys.getprofile()
        with dynamo.collected():
            sys.setprofile(None)  # `explain` watches the calls of layers that way
            try:
                self._adopt(dynamo.trace(signature.function, scope, history, self._fuse), scope)
            except Exception as error:  # its traceback would keep Dynamo's objects from being collected
                failure = str(error) or type(error).__name__
            finally:
                sys.setprofile(profiler)
        if failure is not None:
            raise RuntimeError(failure)

    def _fuse(self, module: GraphModule) -> Callable[..., Any]:
        graph = module.graph
        if any(
            node.op in ("get_attr", "call_module") or dynamo.is_beyond_tensor_ops(node)
            for node in graph.nodes
        ):
            self.refusal = "has a checkpoint, an autocast block, a transform or a collective"
            return module
        self._products = sum(operation(node) in PRODUCTS for node in graph.nodes)
        # Dynamo takes torch's functions for constants, and a fused call skips even those that they call.
        calls = [node for node in graph.nodes if node.op == "call_function"]
        self._bindings += stock.function_bindings(getattr(node.target, "__name__", "") for node in calls)
        methods = [node.target for node in graph.nodes if node.op == "call_method"]
        bypassed = stock.function_bindings([name for name in methods if name in TABLE], [torch.Tensor])
        found = [(dynamo.origin(reason.weight), reason) for reason in reasons(graph)]
        self._reasons = [(origin, reason._replace(weight=None)) for origin, reason in found if origin]
        specs = fuse_graph(module, run_for_fuse)
        self._groups = len(specs)
        activations = [activation for spec in specs for activation in spec.activations]
        bypassed += stock.function_bindings(["linear", *stock.activation_names(activations)])
        self._bindings += bypassed
        if not bypassed.are_stock():
            self.refusal = f"is left alone: {stock.PATCHED}"
        return Graph(module)

    def _adopt(self, trace: dynamo.Trace, scope: dict[str, Any]) -> None:
        function = self.signature.function
        self._check = trace.check
        dead = self._dead_objects
        self._watchers = [
            weakref.ref(value, dead.append) for ref in trace.guarded_objects if (value := ref()) is not None
        ]
        weakref.finalize(self, _call_all, trace.remove_globals).atexit = False
        roots = [value for value in scope.values() if isinstance(value, nn.Module)]
        self._bindings += stock.class_bindings(type(each) for root in roots for each in root.modules())

        continuations = {
            name: each for name, each in trace.new_globals.items() if dynamo.is_continuation(each)
        }
        if trace.graph_break and not HARMLESS_BREAKS.search(trace.graph_break):
            self.refusal = f"cannot be captured: {trace.graph_break.strip().splitlines()[0]}"
        # A first part with no layers, such as a check of the input, is worth running for what follows it.
        if self.refusal is None and (self._groups or (continuations and not self._products)):
            self.run = FunctionType(
                trace.code, function.__globals__, None, function.__defaults__, function.__closure__
            )
            self.run.__kwdefaults__ = function.__kwdefaults__
            self._continuations = [Continuation(each) for each in continuations.values()]
            for name, continuation in zip(continuations, self._continuations, strict=True):
                function.__globals__[name] = weakref.proxy(continuation)
        elif self.refusal is None and trace.graph_break:
            self.refusal = "has nothing to fuse before it needs a tensor's value"

    def fits(self, scope: dict[str, Any]) -> bool:
        return not self._dead_objects and self._check(scope) and self._bindings.hold()

    def explain(self, scope: dict[str, Any], module: object) -> None:
        if self.refusal is not None:
            note("declined", module, f"{self.signature.function.__qualname__} {self.refusal}")
        for origin, reason in self._reasons:
            with suppress(NameError):  # a few of Dynamo's expressions use helpers of its own
                weight = eval(origin, {"L": scope, "G": self.signature.function.__globals__})
                note(reason.kind, weight, reason.text)


class Continuation:
    """The rest of a function after a graph break, captured in its turn."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self._captures = function, Captures()

    def __call__(self, *args: Any) -> Any:
        return self._captures.call(self._function, args, {})


def _call_all(functions: Iterable[Callable[[], None]]) -> None:
    for function in functions:
        function()
