"""Routes, and the cache that takes a warm call straight to its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlinear.runtime.checks import compute_dtype
from fusedlinear.runtime.private import any_autocast, cuda_matmul_precision, metadata_guard

MOST_ROUTES = 8192  # strides may follow the batch size, so the cache needs a bound


class Route(NamedTuple):
    run: Callable[..., Any]
    describe: Callable[[], tuple[str, str]]  # ("triton", "torch" or "triton+torch"; the plan, or the reason)


def torch_route(run: Callable[..., Any], reason: str) -> Route:
    return Route(run, lambda: ("torch", reason))


def joined(routes: Sequence[Route]) -> tuple[str, str]:
    """The description of routes that run one after another."""
    names, plans = zip(*(route.describe() for route in routes), strict=True)
    return names[0] if len(set(names)) == 1 else "triton+torch", "; ".join(plans)


_routes: dict[Hashable, Route] = {}
# In front of them, by the parameters' addresses: a quick test that they have not changed, and their route.
_recent: dict[Hashable, tuple[Callable[..., bool], Route]] = {}


def forget() -> None:
    _routes.clear()
    _recent.clear()


def lookup(
    choose: Callable[..., Route], context: tuple[Any, ...], x: Tensor, params: Sequence[Tensor]
) -> Route:
    """`choose(*context, x, params)`, made once for all calls that it would answer alike.

    The key holds whatever an argument check, the planner or a compiled kernel may rest on. It leaves out the
    row count but for its power of two.
    """
    dtype, width, size = x.dtype, x.shape[-1], x.numel()
    call = (
        choose,
        context,
        dtype,
        x.device,
        width,
        size and (2 * size // width - 1).bit_length(),
        x.is_contiguous() or (x.stride(), x.dim() == 2 or x.shape),
        x.data_ptr() & 15,
        x.is_neg(),
        dtype is torch.float32 and cuda_matmul_precision(),
        any_autocast() and compute_dtype(x),
        *map(Tensor.data_ptr, params),
    )
    recent = _recent.get(call)
    if recent is not None and recent[0](*params):
        return recent[1]

    key = call[: len(call) - len(params)]
    key += tuple((p.shape, p.stride(), p.dtype, p.device, p.data_ptr() & 15, p.is_neg()) for p in params)
    route = _routes.get(key) or choose(*context, x, params)
    for cache in (_routes, _recent):
        if len(cache) >= MOST_ROUTES:
            cache.clear()
    _routes[key], _recent[call] = route, (metadata_guard(params), route)
    return route
