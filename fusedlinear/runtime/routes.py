"""Routes, and the cache that takes a warm call straight to its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlinear.runtime.checks import autocast_dtype
from fusedlinear.runtime.private import any_autocast, cuda_matmul_precision, metadata_guard
from fusedlinear.runtime.settings import setting_up

MOST_ROUTES = 8192  # strides may follow the batch size, so the cache needs a bound
MOST_SHAPES = 256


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
# A faster cache in front of `_routes`, keyed by the parameters' addresses: (guard on their metadata, route).
_recent: dict[Hashable, tuple[Callable[..., bool], Route]] = {}


def forget() -> None:
    _routes.clear()
    _recent.clear()


def by_exact_shapes(choose: Callable[[Sequence[Tensor]], Route], inputs: int) -> Route:
    """For problems whose strides and grid follow from every size: a route for each shape of the inputs."""
    routes: dict[Hashable, Route] = {}
    last: Route

    def run(tensors: Sequence[Tensor]) -> Any:
        nonlocal last
        key = tuple([(each.shape, each.stride()) for each in tensors[:inputs]])
        if (route := routes.get(key)) is None:
            if len(routes) >= MOST_SHAPES:
                routes.clear()
            with setting_up():
                route = routes[key] = choose(tensors)
        last = route
        return route.run(tensors)

    return Route(run, lambda: last.describe())


def _kind_of_input(tensor: Tensor, leading: torch.Size) -> Hashable:
    shape = tensor.shape
    layout = tensor.is_contiguous() or (tensor.stride(), len(shape) == 2 or shape)
    return (
        tensor.dtype,
        tensor.device,
        shape[-1:],
        shape[:-1] == leading,
        layout,
        tensor.data_ptr() & 15,
        tensor.is_neg(),
    )


def lookup(
    choose: Callable[..., Route], context: tuple[Any, ...], tensors: Sequence[Tensor], inputs: int = 1
) -> Route:
    """`choose(*context, tensors)`, made once for all calls that it would answer alike.

    The key holds whatever an argument check, the planner or a compiled kernel may depend on. The row count of
    the first `inputs` tensors enters only by its power of two.
    """
    x, params = tensors[0], tensors[inputs:]
    dtype, shape, size = x.dtype, x.shape, x.numel()
    width, rank = shape[-1], len(shape)
    call = (
        choose,
        context,
        dtype,
        x.device,
        width,
        rank,
        size and (2 * size // width - 1).bit_length(),
        x.is_contiguous() or (x.stride(), rank == 2 or shape),
        x.data_ptr() & 15,
        x.is_neg(),
        inputs > 1 and tuple([_kind_of_input(each, shape[:-1]) for each in tensors[1:inputs]]),
        cuda_matmul_precision(),
        torch.get_default_dtype(),  # the dtype of a bool mask times a Python float
        any_autocast() and autocast_dtype(x.device),
        *map(Tensor.data_ptr, params),
    )
    recent = _recent.get(call)
    if recent is not None and recent[0](*params):
        return recent[1]

    key = call[: len(call) - len(params)]
    key += tuple((p.shape, p.stride(), p.dtype, p.device, p.data_ptr() & 15, p.is_neg()) for p in params)
    with setting_up():
        route = _routes.get(key) or choose(*context, tensors)
    for cache in (_routes, _recent):
        if len(cache) >= MOST_ROUTES:
            cache.clear()
    _routes[key], _recent[call] = route, (metadata_guard(params), route)
    return route
