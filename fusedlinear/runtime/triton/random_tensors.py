"""Random values for the self-check and `tune`, and tensors that hold them in a given layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlinear.planning.problem import Layout
from fusedlinear.runtime.problems import torch_dtype

GRADIENT_SIZE = 1 / 16  # so that a sum over all rows stays within float16's range


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of memory from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def laid_out(values: Tensor, layout: Layout) -> Tensor:
    """`values` in `layout`, with NaN in its gaps. Along a stride of 0 the first value stands for all."""
    shape, offset = values.shape, int(not layout.aligned)
    layout = layout._replace(strides=layout.strides[-values.dim() :])
    extent = offset + _extent(shape, layout.strides)
    memory = values.new_full((extent,), math.nan, dtype=torch.float32).to(torch_dtype(layout.dtype))
    tensor = memory.as_strided(shape, layout.strides, offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    tensor[distinct] = values[distinct].to(tensor.dtype)
    return tensor


class Random:
    """Values from a generator of their own. They are float64 unless a layout or a tensor says otherwise."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.float64)

    def near_one(self, *shape: int) -> Tensor:
        """Of either sign, and between 0.5 and 1.5 in size: a zero would hide what it multiplies."""
        values = torch.rand(shape, generator=self._generator, device=self.device, dtype=torch.float64) * 2 - 1
        return values + torch.copysign(values.new_tensor(0.5), values)

    def like(self, tensor: Tensor, scale: float) -> Tensor:
        """Normal values with the dtype, strides and alignment of `tensor`."""
        offset = tensor.data_ptr() % 16 // tensor.element_size()
        memory = tensor.new_empty(offset + _extent(tensor.shape, tensor.stride()))
        memory.normal_(std=scale, generator=self._generator)
        return memory.as_strided(tensor.shape, tensor.stride(), offset)

    def choices(self, rows: Tensor, count: int) -> Tensor:
        return rows[torch.randint(len(rows), (count,), generator=self._generator, device=self.device)]

    def gradient(self, layout: Layout, rows: int, width: int) -> Tensor:
        return laid_out(GRADIENT_SIZE * self.near_one(rows, width), layout)
