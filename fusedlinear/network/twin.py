"""A network in plain torch ops: the route for whatever the kernels do not take, and their reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import Elementwise, Op
from fusedlinear.network.stages.base import TorchForm
from fusedlinear.network.stages.elementwise import CASTS

Function: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from a call's tensors to its outputs


def _may_overwrite(network: Network, value: int, reader: int) -> bool:
    """Whether `reader` is the last to need the memory of `value`."""
    source = network.stage(value)
    if (
        source is None
        or source.op.is_view
        or value in network.outputs
        or network.readers[value][-1] != reader
    ):
        return False
    return not any(network.producer(each).op.is_view for each in network.readers[value])


def overwrites(network: Network, value: int) -> bool:
    """Whether `twin_in_place` computes `value` in the memory of its first read, if their shapes agree."""
    op, reads, _ = network.producer(value)
    return op.in_place_form() is not None and _may_overwrite(network, reads[0], value)


def _overwriting(stage: Stage, axis: int) -> TorchForm:
    plain, in_place = stage.op.torch_form(axis), stage.op.in_place_form()
    assert in_place is not None

    def call(first: Tensor, *others: Tensor) -> Tensor:
        fits = first.is_floating_point() and all(
            other.dtype == first.dtype and other.shape == first.shape[first.dim() - other.dim() :]
            for other in others
        )
        return in_place(first, *others) if fits else plain(first, *others)

    is_activation = isinstance(stage.op, Elementwise) and stage.op.activation is not None
    return in_place if is_activation else call


def write_function(network: Network, forms: Sequence[TorchForm]) -> Function:
    """Straight-line code that applies `forms`, one for each stage, and frees each value after its last use.

    On a few rows, a loop over the stages would take as long as the operations themselves.
    """
    lines = ["".join(f"v{at}, " for at in range(network.tensors)) + "= tensors"]
    for value, stage in network.numbered():
        lines.append(f"v{value} = f{value}({', '.join(f'v{at}' for at in stage.reads + stage.params)})")
        for source in dict.fromkeys(stage.reads):
            if (
                source >= network.tensors
                and source not in network.outputs
                and network.readers[source][-1] == value
            ):
                lines.append(f"del v{source}")
    lines.append("return " + "".join(f"v{at}, " for at in network.outputs))
    namespace: dict[str, Any] = {f"f{value}": form for value, form in enumerate(forms, network.tensors)}
    exec(compile("def twin(tensors):\n    " + "\n    ".join(lines), "<fusedlinear twin>", "exec"), namespace)
    return namespace["twin"]


@functools.lru_cache(maxsize=4096)
def twin(network: Network) -> Function:
    """The same torch ops that the user's code would run, so autograd, autocast and transforms act alike."""
    return write_function(network, [stage.op.torch_form(network.axis) for stage in network.stages])


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def form_in(op: Op, dtype: torch.dtype, axis: int = -1) -> TorchForm:
    """A stage's torch form where every number is to have one dtype, so that even a cast gives that."""
    if isinstance(op, Elementwise) and op.name in (*CASTS, "where"):
        form = op.torch_form(axis) if op.name == "where" else torch.clone
        return lambda *tensors: form(*tensors).to(dtype)
    return op.torch_form(axis)


def twin_in(network: Network, dtype: torch.dtype) -> Function:
    """The network with all of its tensors and values in `dtype`. In float64 it is the exact result."""
    function = write_function(network, [form_in(stage.op, dtype, network.axis) for stage in network.stages])
    return lambda tensors: function([in_dtype(each, dtype) for each in tensors])


def forms_in_place(network: Network) -> list[TorchForm]:
    """For plain tensors with no gradients and no autocast: stages overwrite what is no longer needed."""
    return [
        _overwriting(stage, network.axis) if overwrites(network, value) else stage.op.torch_form(network.axis)
        for value, stage in network.numbered()
    ]


@functools.lru_cache(maxsize=4096)
def twin_in_place(network: Network) -> Function:
    return write_function(network, forms_in_place(network))
