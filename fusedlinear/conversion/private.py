"""The converter's uses of private torch APIs. tests/conversion/test_torch_internals.py pins each."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, _symbolic_trace

REPLICATE = "_replicate_for_data_parallel"
CALL_IMPLEMENTATION = "_call_impl"  # the method of nn.Module that runs the hooks and the forward
LEAVE_VMAP = "_remove_batch_dim"  # what Dynamo's graphs call on each result of `vmap`
PURE_PRIVATE_FUNCTIONS = ("_weight_norm",)  # of the torch module; `weight_norm` puts it in graphs

# A number that changes whenever the dict does.
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
# Truthy while torch.compile would trace the next Python frame.
dynamo_callback: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def children(module: nn.Module) -> Iterable[nn.Module]:
    """In order. Unlike `module.children()`, it repeats a child that is there twice."""
    return module.__dict__["_modules"].values()


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The dicts that hold the module's hooks."""
    return [
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]


def tensor_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a name such as `weight` is looked up, in order."""
    return [vars(module), module._parameters, module._buffers]


def is_exported_or_traced() -> bool:
    """Whether torch.export or torch.fx is running the model to record it."""
    return torch.compiler.is_exporting() or _symbolic_trace.is_fx_symbolic_tracing()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def transform_depth() -> int:
    """How many of torch.func's transforms are active."""
    return torch._C._functorch.get_dynamic_layer_stack_depth()


def leave_transforms(depth: int) -> None:
    torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def unbatched(tensor: Tensor) -> Tensor:
    """The whole tensor beneath `vmap`'s batched wrappers."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def autocast_widens(operator: str) -> bool:
    """Whether autocast on CUDA changes the dtype of this aten operator's result."""
    names = [f"aten::{operator}"] if hasattr(torch.ops.aten, operator) else []
    return any(
        torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        for name in names
        for key in ("AutocastCUDA", "AutocastCPU")
    )


def enters_autocast(node: Node) -> bool:
    """Whether this node of a dynamo graph opens an autocast region."""
    return node.target is torch.amp.autocast_mode._enter_autocast


def needlessly_symbolic(value: object) -> float | None:
    """The value of a float that is symbolic because of `dynamic=True`, and not because it has changed."""
    if isinstance(value, torch.SymFloat) and not torch._dynamo.config.assume_static_by_default:
        return value.node.hint  # type: ignore[return-value]
    return None


def size_formula(size: int | torch.SymInt) -> int | str:
    """A size as its number, or as text if it may change. Comparing symbolic sizes would add guards."""
    if isinstance(size, int):
        return size
    formula = size.node.expr
    return int(formula) if formula.is_number else str(formula)


def example_size(size: int | torch.SymInt) -> int:
    """What a size or a stride was in the call that was traced, with no guard on it."""
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return sys.maxsize if hint is None else int(hint)


def passes_a_float(node: Node) -> bool:
    """Whether this input of a Dynamo graph is a Python float, as a float64 CPU tensor with no axes."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_module_state(node: Node) -> bool:
    """Whether this input of a Dynamo graph is held by a module, as a parameter or a buffer is."""
    if node.op not in ("placeholder", "get_attr"):
        return False
    origin = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", "")
    is_held = "._buffers[" in origin or "._parameters[" in origin or origin.startswith("L['self']")
    return is_held or isinstance(node.meta.get("example_value"), nn.Parameter)


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    """Compile as torch.compile's default backend would, given its `mode` and `options`."""
    wrapper = torch._TorchCompileInductorWrapper(settings.get("mode"), settings.get("options"), None)
    return wrapper(graph, inputs)


def uncompiled() -> AbstractContextManager[Any]:
    """A block in which compiled modules and functions run eagerly."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def without_compile(model: Callable[..., Any]) -> Callable[..., Any]:
    """What was given to torch.compile, if that made `model`."""
    if isinstance(model, nn.Module):
        return model._modules.get("_orig_mod", model)  # type: ignore[return-value]
    is_wrapper = getattr(model, "_torchdynamo_wrapper_id", None) == id(model)  # `wraps` copies the attributes
    return model._torchdynamo_orig_callable if is_wrapper else model  # type: ignore[attr-defined]


def compile_backend_of(model: Callable[..., Any]) -> object:
    """The backend that was named to `torch.compile(model)` or `model.compile()`, or None."""
    function = model
    if isinstance(model, nn.Module):
        function = model._compiled_call_impl or vars(model).get("forward", model)
    if getattr(function, "_torchdynamo_wrapper_id", None) != id(function):
        return None
    backend = getattr(inspect.getclosurevars(function).nonlocals.get("self"), "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    return getattr(backend, "compiler_fn", None)


def is_profiling() -> bool:
    """Whether torch's profiler is running. There can be only one."""
    return torch.autograd._profiler_enabled()


def profiler_events(call: Callable[[], object]) -> list[list[tuple[int, str | None]]]:
    """For each thread, (handle, name) at the start of each op in `call`, and (handle, None) at its end.

    The public profiler writes to stderr at each start and stop, and takes over the GPU's tracing interface.
    """
    api: Any = torch._C._profiler
    torch.autograd._enable_profiler_legacy(
        api.ProfilerConfig(api.ProfilerState.CPU, *[False] * 5, api._ExperimentalConfig())
    )
    try:
        call()
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    return [
        [
            (each.handle(), each.name() if each.kind() == "push" else None)
            for each in events
            if each.kind() in ("push", "pop")
        ]
        for events in threads
    ]


def _add_transform(context: Any) -> None:
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    transform, backend = context.get_local("transform").as_python_constant(), output.compiler_fn
    if not (output.export or torch.compiler.is_exporting() or hasattr(backend, "transform")):

        def transform_and_compile(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
            transform(graph)
            return backend(graph, inputs)

        transform_and_compile.transform = transform  # type: ignore[attr-defined]
        output.compiler_fn = transform_and_compile


def transform_traced_graph(transform: Callable[[torch.fx.GraphModule], object]) -> None:
    """From code that torch.compile is tracing: have `transform` edit the graph before the backend sees it."""
    if torch.compiler.is_compiling():  # False during our own captures
        from torch._dynamo.comptime import comptime

        comptime(_add_transform)
