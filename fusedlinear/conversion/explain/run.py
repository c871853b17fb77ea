"""Runs a model as written and fused, and leaves it as it was."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fusedlinear.conversion.backend import compile_graph
from fusedlinear.conversion.explain import launches, operations, rows
from fusedlinear.conversion.explain.report import Report
from fusedlinear.conversion.install import install_all, unfuse
from fusedlinear.conversion.match.rewrite import fuse_graph
from fusedlinear.conversion.notes import collecting, note
from fusedlinear.conversion.private import compile_backend_of, is_profiling, uncompiled, without_compile
from fusedlinear.integration.autograd import needs_gradients
from fusedlinear.integration.dispatch import record
from fusedlinear.integration.owner import module_of, owner_of
from fusedlinear.integration.preserve import preserved
from fusedlinear.integration.printing import drops_result
from fusedlinear.network.graph import Network
from fusedlinear.network.twin import twin
from fusedlinear.runtime.routes import Route, torch_route
from fusedlinear.runtime.settings import state


@contextmanager
def _fused_for_now(model: nn.Module) -> Iterator[bool]:
    """Fuse a model that has no fused part, for the length of the block. Gives whether that changed it."""
    if any(map(owner_of, model.modules())):
        yield False
        return
    try:
        install_all(model)
        yield any(map(owner_of, model.modules()))
    finally:
        unfuse(model)


def _as_written(call: Callable[[], object]) -> tuple[Counter[str], rows.Called]:
    """Its operations, and the layers that it calls. A hook on all modules keeps everything from fusing."""
    called: rows.Called = {}
    with (
        nn.modules.module.register_module_forward_pre_hook(lambda module, _: rows.add_call(called, module)),
        record(lambda route, network, tensors: torch_route(twin(network), "as written")),
    ):
        return operations.count(call), called


def _without_inductor(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Our torch.compile backend, but for the rest of the graph, which runs as it is."""
    places = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    reasons = [each for each in fuse_graph(module).reasons if each.weight in places]

    def run(*arguments: Any) -> Any:
        for kind, weight, text in reasons:
            note(kind, arguments[places[weight]], text)
        return module.forward(*arguments)

    return run


def _for_warming_up(route: Route, network: Network, tensors: Sequence[Tensor]) -> Route:
    """Inference needs no launch yet. A training route has to learn whether it is differentiated twice."""
    return route if needs_gradients(tensors) else torch_route(twin(network), "warming up")


def _has_no_gpu(root: nn.Module, inputs: Sequence[object]) -> bool:
    is_meta = any(isinstance(each, Tensor) and each.is_meta for each in (*inputs, *root.parameters()))
    return state.backend == "auto" and (is_meta or not torch.cuda.is_available())


def _report(model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
    is_compiled, plain = compile_backend_of(model) is compile_graph, without_compile(model)
    if (root := module_of(plain)) is None:
        root = nn.Module()
    unchanged = partial(preserved, root, inputs, keywords)
    with unchanged(), uncompiled():
        before, called = _as_written(partial(plain, *inputs, **keywords))

    is_h100_plan = _has_no_gpu(root, (*inputs, *keywords.values()))
    substitute = launches.OnH100() if is_h100_plan else launches.explained
    stance = torch.compiler.set_stance(force_backend=_without_inductor) if is_compiled else uncompiled()
    with stance, _fused_for_now(nn.Module() if is_compiled else root) as is_preview:
        if is_preview and plain is not root:  # the method was bound before there was a fused one
            plain = getattr(root, plain.__name__, plain)
        call = partial(model if is_compiled else plain, *inputs, **keywords)
        with unchanged(), record(substitute if is_h100_plan else _for_warming_up), collecting():
            call()  # a first call also captures
        with unchanged(*called), record(substitute) as calls, collecting() as notes:
            after = operations.count(call)
            fused, left_alone = rows.find(root, calls, notes, called)
    return Report(fused, left_alone, is_preview, is_h100_plan, is_compiled, before.total(), after)


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Report:
    """Count the operations of `model(*inputs, **keywords)` before and after fusing, and show each launch.

    With no GPU, it shows the plan that an H100 would take. The report prints at once if the caller
    drops it. The model, the inputs and the random state stay as they were.
    """
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module or a function")
    if is_profiling():
        raise RuntimeError(
            "explain counts operations with torch's profiler; call it outside your own profile"
        )
    report = _report(model, inputs, keywords)
    if drops_result(sys._getframe(1)):
        print(report)
    return report
