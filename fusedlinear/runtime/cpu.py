"""Inference on the CPU in torch ops."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.twin import twin_in_place
from fusedlinear.runtime.routes import Route, torch_route


def route(network: Network, tensors: Sequence[Tensor], reason: str) -> Route:
    return torch_route(twin_in_place(network), reason)
