"""One of Dynamo's graphs, fused and made into a plain function that fails as the user's code would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from fusedlinear.conversion import stock
from fusedlinear.conversion.capture import dynamo
from fusedlinear.conversion.capture.calls import GraphFailed
from fusedlinear.conversion.match.rewrite import fuse_graph
from fusedlinear.conversion.notes import Note
from fusedlinear.conversion.private import leave_transforms, transform_depth
from fusedlinear.runtime.settings import state

BEYOND_TENSOR_OPS = "has a checkpoint, an autocast block, an autograd.Function, a transform or a collective"
OPERATION_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError, AssertionError)


class Findings(NamedTuple):
    """What `fuse` found in a graph. The defaults are those of a function with no tensor operations."""

    layers: int = 0
    has_groups: bool = False
    bindings: stock.Bindings = stock.Bindings()  # of the torch functions that the graph stands for
    notes: tuple[Note, ...] = ()  # for `explain`; each subject is the expression for a weight
    refusal: str | None = None  # why the graph must not run; completes "the method ..."


def fuse(module: GraphModule) -> tuple[Callable[..., Any], Findings]:
    """The function to call in the graph's place, and what was found in it."""
    graph = module.graph
    if any(map(dynamo.is_beyond_tensor_ops, graph.nodes)):
        return module, Findings(refusal=BEYOND_TENSOR_OPS)
    changes_inputs = dynamo.changes_inputs(graph)
    before = _calls(graph)
    outcome = fuse_graph(module)
    has_groups = bool(outcome.networks)
    notes = tuple(
        Note(each.kind, origin, each.text)
        for each in outcome.reasons
        if (origin := dynamo.origin(each.weight))
    )

    # Dynamo takes torch's functions for constants, so a later patch on one would go unseen.
    functions = stock.function_bindings(name for op, name in before.values() if op == "call_function")
    # A fused call also skips whatever the operations that it replaces would have called.
    after = _calls(graph)
    replaced = {call for node, call in before.items() if after.get(node) != call}
    skipped = stock.function_bindings(name.rstrip("_") for _, name in replaced)
    skipped += stock.function_bindings(name for op, name in replaced if op == "call_function")
    skipped += stock.function_bindings([name for op, name in replaced if op == "call_method"], [torch.Tensor])
    skipped += stock.function_bindings(["linear"] if has_groups else [])
    refusal = None if skipped.are_stock() else f"is left alone: {stock.PATCHED}"
    findings = Findings(outcome.layers, has_groups, functions + skipped, notes, refusal)
    return _as_function(graph, changes_inputs), findings


def _calls(graph: Graph) -> dict[str, tuple[str, str]]:
    """By node name, the kind of call and the name of the function or method."""
    calls = (node for node in graph.nodes if node.op.startswith("call"))
    return {node.name: (node.op, getattr(node.target, "__name__", str(node.target))) for node in calls}


def _as_function(graph: Graph, changes_inputs: bool) -> Callable[..., Any]:
    # The GraphModule would keep its fake tensors alive, and calling it costs more than a small graph does.
    source = graph.python_code("self")
    namespace = source.globals.copy()
    exec(compile(source.src, "<fused graph>", "exec"), namespace)
    forward = namespace.pop("forward")
    user_lines = {node.name: node.stack_trace for node in graph.nodes if node.op.startswith("call")}
    grad_enabled, transforms = torch.is_grad_enabled(), transform_depth()

    def run_graph(*inputs: Any) -> Any:
        try:
            return forward(None, *inputs)
        except BaseException as error:
            torch.set_grad_enabled(grad_enabled)  # as leaving the user's `with torch.no_grad()` would
            leave_transforms(transforms)  # as leaving their `vmap` would
            if not isinstance(error, OPERATION_ERRORS):  # an interrupt, or the signal that ends a checkpoint
                raise
            # Dynamo replays Python side effects after the graph, so none has happened yet and the user's
            # code can run instead. Under the triton backend that would hide our own errors.
            if not changes_inputs and state.backend != "triton":
                raise GraphFailed from None
            done = error.__traceback__.tb_next.tb_frame.f_locals  # type: ignore[union-attr]
            lines = next((lines for name, lines in user_lines.items() if name not in done), "")
            raise error from RuntimeError(f"the error below comes from:\n{lines}")

    return run_graph
