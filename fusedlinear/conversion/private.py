"""The converter's uses of private torch APIs. tests/conversion/test_torch_internals.py pins each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from itertools import count
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node

T = TypeVar("T")

# Where nn.Module keeps what is assigned to it. Reading these is ten times as fast as attribute access.
TENSOR_STORES = ("_parameters", "_buffers")
CHILD_STORE = "_modules"
_REGISTRY = "torch._dynamo.backends.registry"


def has_stock_call(cls: type) -> bool:
    """Whether calling an instance runs the hooks and `forward` as nn.Module does."""
    return all(getattr(cls, name) is getattr(nn.Module, name) for name in ("__call__", "_call_impl"))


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


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    """Compile as torch.compile's default backend would, given its `mode` and `options`."""
    wrapper = torch._TorchCompileInductorWrapper(settings.get("mode"), settings.get("options"), None)
    return wrapper(graph, inputs)


def outside_dynamo(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, kept from being compiled. Importing dynamo for this would import Triton."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def uncompiled() -> AbstractContextManager[Any]:
    """A block in which compiled modules and functions run eagerly."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


# Dynamo guards on what it reads. Each result has an attribute of its own here, which never changes.
_results = ModuleType("results")
_numbers = count()
_unclaimed: list[str] = []


def _evaluate(context: Any) -> None:
    function, argument = (context.get_local(name).as_python_constant() for name in ("function", "argument"))
    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value
    _unclaimed.append(f"result{next(_numbers)}")
    setattr(_results, _unclaimed[-1], function(module, argument))


def _claim() -> str:
    return _unclaimed.pop()


_claim._dynamo_marked_constant = True  # type: ignore[attr-defined]


def at_compile_time(function: Callable[[nn.Module, Any], T], module: nn.Module, argument: Any) -> T:
    """From code that dynamo is tracing: really call `function` on the real module and a constant."""
    from torch._dynamo.comptime import comptime

    comptime(_evaluate)
    return getattr(_results, _claim())


def announce_backend(name: str, location: str) -> None:
    """Make a torch.compile backend known with no installed entry point, and without importing dynamo."""

    def announce(registry: Any) -> None:
        registry._BACKENDS.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))

    class AfterImport:
        """Waits on sys.meta_path for dynamo's registry, and leaves once that is imported."""

        def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
            if fullname != _REGISTRY:
                return None
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            spec: Any = find_spec(fullname)
            execute = spec.loader.exec_module

            def execute_and_announce(module: ModuleType) -> None:
                del spec.loader.exec_module
                execute(module)
                announce(module)

            spec.loader.exec_module = execute_and_announce
            return spec

    if _REGISTRY in sys.modules:
        announce(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, AfterImport())
