"""A matrix product with an optional bias: a linear layer, a 1x1 convolution, or a layer of an ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.stages.base import Op, TorchForm

CONVOLUTIONS = {-2: F.conv1d, -3: F.conv2d, -4: F.conv3d}  # by the axis of the features


def _for_each_member(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.mT


@dataclass(frozen=True)
class Linear(Op):
    """Its parameters are a weight of (out, in) and perhaps a bias of (out,).

    Where features are not the last axis, the weight is a convolution's: (out, in, 1, ...).
    A `stacked` weight is (*members, out, in), broadcasts as in `torch.matmul`, and has no bias.
    """

    stacked: bool = False

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        return params[0][-2 if self.stacked else 0]

    def torch_form(self, axis: int) -> TorchForm:
        if self.stacked:
            return _for_each_member
        return F.linear if axis == -1 else CONVOLUTIONS[axis]

    def __str__(self) -> str:
        return "linear"
