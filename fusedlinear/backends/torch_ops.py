"""Plain torch ops: the route for whatever the kernels do not take, and the twin they are checked against."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fusedlinear.spec import Spec


def forward(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    pairs = spec.pairs(params)
    if spec.gated:
        return spec.activations[0].apply(F.linear(x, *pairs[0])) * F.linear(x, *pairs[1])
    for (weight, bias), activation in zip(pairs, spec.activations, strict=True):
        x = activation.apply(F.linear(x, weight, bias))
    return x
