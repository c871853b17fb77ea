"""Run a user's model for inspection without changing it."""

from __future__ import annotations

import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedlinear.runtime.private import set_version, version

# Classes, code and a process's services belong to the program, even if a model refers to them.
_SHARED_TYPES = (type, ModuleType, FunctionType, MethodType)
_SHARED_PACKAGES = re.compile(
    r"(logging|threading|queue|multiprocessing|concurrent|fusedlinear|torch\.distributed)\b"
)
_UNSET = object()


def _keep_tensor(tensor: Tensor) -> Callable[[], None]:
    """The values wait on the host, so a model that fills its GPU can be inspected."""
    data, counter = tensor.data, version(tensor)
    is_plain = type(data) is Tensor and data.layout == torch.strided and not data.is_meta
    values = data.to("cpu", copy=True) if is_plain else None
    requires_grad, grad = tensor.requires_grad, tensor.grad if tensor.is_leaf else None

    def restore() -> None:
        if values is not None:
            with torch.inference_mode(data.is_inference()):
                if data.shape != values.shape or not torch.equal(data.cpu(), values):
                    data.resize_(values.shape).copy_(values)
                if not tensor.is_set_to(data):
                    tensor.data = data
        set_version(tensor, counter)  # a backward pass that is still to come stays valid
        if tensor.is_leaf:
            tensor.requires_grad, tensor.grad = requires_grad, grad

    return restore


def _keep_items(
    container: Any, items: Callable[[], list[Any]], refill: Callable[..., Any]
) -> Callable[[], None]:
    def flat(found: list[Any]) -> list[int]:
        return [id(part) for item in found for part in (item if isinstance(container, dict) else (item,))]

    before = items()

    def restore() -> None:
        if flat(items()) != flat(before):
            container.clear()
            refill(before)

    return restore


def _keep_slot(owner: object, slot: MemberDescriptorType) -> Callable[[], None]:
    before = getattr(owner, slot.__name__, _UNSET)

    def restore() -> None:
        if getattr(owner, slot.__name__, _UNSET) is not before:
            slot.__delete__(owner) if before is _UNSET else slot.__set__(owner, before)

    return restore


def _keep(value: Any, undo: ExitStack) -> Iterable[object]:
    """Have `undo` put back what `value` itself holds. Returns those things."""
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value):
            raise ValueError(
                "model has uninitialised lazy parameters; expected a model that has been called once"
            )
        undo.callback(_keep_tensor(value))
        return [value.grad] if value.is_leaf else []
    if isinstance(value, np.ndarray):
        if value.flags.writeable and not isinstance(value, np.memmap):
            undo.callback(np.copyto, value, value.copy())
        return []
    if isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, random.Random):
        with suppress(NotImplementedError):  # the system's generator has no state
            undo.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)

    held: list[object] = []
    if isinstance(value, dict):
        # A fused module's `__dict__` leaves our methods out of `items`, and they must stay.
        items = dict.items if type(value).__module__.startswith("fusedlinear") else type(value).items
        undo.callback(_keep_items(value, lambda: list(items(value)), lambda pairs: value.update(dict(pairs))))
        held += value.values()
    elif isinstance(value, (list, deque, set)):
        refill = value.update if isinstance(value, set) else value.extend
        undo.callback(_keep_items(value, lambda: list(value), refill))
        held += value
    elif isinstance(value, tuple):
        held += value
    is_shared = isinstance(value, _SHARED_TYPES) or _SHARED_PACKAGES.match(type(value).__module__)
    if isinstance(value, nn.Module) or not is_shared:
        held.append(getattr(value, "__dict__", None))
        for cls in type(value).__mro__:
            for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
                if isinstance(slot, MemberDescriptorType):
                    undo.callback(_keep_slot(value, slot))
                    held.append(getattr(value, slot.__name__, None))
    return held


def _reshard(model: nn.Module | None) -> None:
    """FSDP2 swaps parameters and frees their memory, so it has to put its own state back."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if model is not None and fsdp else ():
        if isinstance(module, fsdp.FSDPModule):  # type: ignore[union-attr]
            module.reshard()


@contextmanager
def preserved(model: nn.Module | None, *others: object) -> Iterator[None]:
    """When the block ends, put back all that the arguments hold, at any depth, and the random states."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        _reshard(model)
        waiting: list[object] = [model, *others]
        seen: dict[int, object] = {}
        while waiting:
            value = waiting.pop()
            if not isinstance(value, (int, float, str)) and id(value) not in seen:
                seen[id(value)] = value
                waiting += _keep(value, undo)
        undo.callback(_reshard, model)
        yield
