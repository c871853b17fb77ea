"""The runtime's uses of private torch APIs. tests/test_private.py pins the behaviour of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils._device import DeviceContext

# What stands in for a plain tensor while torch traces a program.
TRACING_TYPES = (FakeTensor, FunctionalTensor)

_functorch_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
# torch.backends.cuda.matmul.fp32_precision, in a quarter of the time.
cuda_matmul_precision: Callable[[], str] = partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
onednn_precision: Callable[[], str] = partial(torch._C._get_fp32_precision_getter, "mkldnn", "matmul")
function_modes_on: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
without_function_modes = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowAutograd  # operators called inside skip their autograd kernels
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled


def _is_traced() -> bool:
    return True


def is_traced() -> bool:
    """Whether Dynamo is tracing the caller: for torch.compile, or for `fuse`, unlike `is_compiling`."""
    return False


is_traced._torchdynamo_inline = _is_traced  # type: ignore[attr-defined]


def constant_when_traced(function: Callable[[], bool]) -> Callable[[], bool]:
    """`torch.compiler.assume_constant_result`, without the import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def show_flop_counters(operator: str, plain: Callable[..., object]) -> None:
    """Under FlopCounterMode, run `plain` for `operator`. The public way to register would import Triton."""

    def rule(
        mode: Any, _: object, types: object, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        with mode:
            return plain(*args, **kwargs)

    class Rules(dict[type, Any]):
        def get(self, mode: type, default: Any = None) -> Any:
            return rule if mode.__module__ == "torch.utils.flop_counter" else super().get(mode, default)

    torch._library.simple_registry.singleton.find(operator).torch_dispatch_rules._data = Rules()


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as activation checkpointing, sees each tensor that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def release_saved_tensors(ctx: Any) -> None:
    """Inside a backward pass, drop the node's references to what it saved, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def only_vmap() -> bool:
    """Whether one `vmap`, and no other transform, mode or tracer, is active."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    is_vmap = len(levels) == 1 and levels[0].key() == torch._C._functorch.TransformType.Vmap
    return is_vmap and not (
        forward_ad._current_level >= 0 or _dispatch_modes() or _jit_tracing() or function_modes_on()
    )


def below_vmap(
    function: Callable[[list[Tensor], list[bool]], Sequence[tuple[Tensor, bool]] | None],
    tensors: Sequence[Tensor],
) -> list[Tensor] | None:
    """Call `function` outside the innermost `vmap`, on plain tensors and whether each is mapped (axis 0).

    It gives its results the same way, or None.
    """
    level = torch._C._functorch.current_level()
    unwrapped = [torch._C._functorch._unwrap_batched(tensor, level) for tensor in tensors]
    with temporarily_pop_interpreter_stack():
        plain = [tensor.movedim(axis, 0) if axis else tensor for tensor, axis in unwrapped]
        results = function(plain, [axis is not None for _, axis in unwrapped])
    if results is None:
        return None
    return [torch._C._functorch._add_batch_dim(y, 0, level) if is_mapped else y for y, is_mapped in results]


def version(tensor: Tensor) -> int | None:
    """How often autograd has seen `tensor` changed in place. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, count: int | None) -> None:
    if count is not None:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def transformed() -> bool:
    """Whether torch.func or forward-mode AD is active."""
    return _functorch_active() or forward_ad._current_level >= 0


def intercepted() -> bool:
    """Whether a transform, a dispatch mode or torch.jit.trace needs to see every operation."""
    return _functorch_active() or forward_ad._current_level >= 0 or _dispatch_modes() > 0 or _jit_tracing()


def only_default_device() -> bool:
    """Whether a default device, as set by `torch.set_default_device`, is the one kind of function mode on."""
    modes = torch.overrides._get_current_function_mode_stack()
    return function_modes_on() and all(type(mode) is DeviceContext for mode in modes)


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that its arguments have the type, dtype, device, shape, strides and flags of `tensors`.

    It keeps no tensor alive, and takes a seventh of the time of reading those from Python.
    """
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def own_parameters(module: nn.Module) -> tuple[Tensor, Tensor | None]:
    """`module.weight, module.bias`, by the short way unless pruning or a parametrisation has moved them."""
    attributes = module.__dict__
    own = attributes["_parameters"]
    if "weight" in own and "bias" in own and "weight" not in attributes and "bias" not in attributes:
        return own["weight"], own["bias"]
    return module.weight, module.bias  # type: ignore[return-value]


def has_memory(tensor: Tensor) -> bool:
    """False for two stand-ins that autograd makes: a batch of gradients, and zeros that take no memory."""
    return not (torch._C._functorch.is_legacy_batchedtensor(tensor) or tensor._is_zerotensor())


def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """On CUDA, dense tensors of one dtype are copied in one launch. torch 2.11 has no `_foreach_clone`."""
    return torch._foreach_mul(list(tensors), 1)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`target.copy_(source)` for each pair. On CUDA, one launch if each list is dense and of one dtype."""
    torch._foreach_copy_(targets, sources)


def addmm_activation(bias: Tensor, x: Tensor, weight: Tensor, gelu: bool) -> Tensor:
    """cuBLASLt's own fused layer: ReLU, or tanh-GELU on CUDA. It has no backward."""
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=gelu)


def has_onednn_linear(dtype: torch.dtype) -> bool:
    """Whether this build, this processor and the user's settings allow `onednn_linear` in `dtype`."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """oneDNN's fused layer on the CPU. It has no backward, and would be very slow on a strided weight."""
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(
        x.contiguous(), weight.contiguous(), bias, activation, [], ""
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_untouched(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's forward and nothing else, global hooks aside."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def linear_parameters(parent: nn.Module) -> tuple[list[Tensor], tuple[bool, ...]] | None:
    """The flat parameters of `parent`'s children, and which have a bias.

    None unless every child is an untouched nn.Linear. Attribute access on modules costs five times this.
    """
    params, biased = [], []
    for child in parent._modules.values():
        if type(child) is not nn.Linear or not is_untouched(child):
            return None
        weight, bias = own_parameters(child)
        params.append(weight)
        biased.append(bias is not None)
        if bias is not None:
            params.append(bias)
    return params, tuple(biased)
