"""Routes, and the cache that takes a warm call straight to its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlinear.private import any_autocast, cuda_matmul_precision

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
forget = _routes.clear


def lookup(
    choose: Callable[..., Route], context: tuple[Any, ...], x: Tensor, params: Sequence[Tensor]
) -> Route:
    """`choose(*context, x, params)`, made once for all calls that it would answer alike.

    The key holds whatever an argument check, the planner or a compiled kernel may rest on. It leaves out the
    row count but for its power of two.
    """
    dtype, width = x.dtype, x.shape[-1]
    key = (
        choose,
        context,
        dtype,
        x.device,
        width,
        (2 * (x.numel() // (width or 1)) - 1).bit_length() if x.numel() else None,
        x.is_contiguous() or (x.shape, x.stride()),
        x.data_ptr() & 15,
        x.is_neg(),
        dtype is torch.float32 and cuda_matmul_precision(),
        any_autocast()
        and torch.is_autocast_enabled(x.device.type)
        and torch.get_autocast_dtype(x.device.type),
        *[
            (p.shape, p.is_contiguous() or p.stride(), p.dtype, p.device, p.data_ptr() & 15, p.is_neg())
            for p in params
        ],
    )
    route = _routes.get(key)
    if route is None:
        route = choose(*context, x, params)
        if len(_routes) >= MOST_ROUTES:
            forget()
        _routes[key] = route
    return route
