"""Says once that `fuse` has found nothing to speed up. Most models show that only at their first call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch import nn

from fusedlinear.conversion.notes import listener
from fusedlinear.conversion.stock import is_our_module
from fusedlinear.integration.owner import owner_of
from fusedlinear.runtime.settings import warn_once


class _Verdict:
    """Shared by the outermost fused modules of one model."""

    def __init__(self, model: nn.Module) -> None:
        self._name = type(model).__name__
        owners = filter(None, map(owner_of, model.modules()))
        self._routes = WeakSet(route for owner in owners for route in owner.routes.values())
        self.waiting: set[int] = set()  # the ids of those modules that have yet to be called

    def warn_if_nothing_fused(self) -> None:
        # A block that has had only tiny inputs has not been traced, and may yet fuse.
        may_gain = (
            each.has_fused or (each.skips_tiny_inputs and not each.has_tried) for each in self._routes
        )
        if not self.waiting and not any(may_gain):
            warn_once(f"fuse has found nothing to speed up in this {self._name}; fl.explain says why")


class _FirstCall:
    """Stands in for the route of `forward` until that has tried to fuse, and so costs later calls nothing."""

    def __init__(self, route: Any, verdict: _Verdict) -> None:
        self._route, self._verdict = route, verdict

    def __getattr__(self, name: str) -> Any:
        return getattr(self._route, name)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A call under `explain` does not count, nor does a lazy layer's first, which cannot fuse.
        counts = listener.notes is None and not any(map(nn.parameter.is_lazy, args[0].parameters()))
        result = self._route.call(function, args, kwargs)
        owner = owner_of(args[0])
        if counts and self._route.has_tried and owner and "forward" in owner.routes:
            owner.routes["forward"] = self._route
            self._verdict.waiting.discard(id(args[0]))
            self._verdict.warn_if_nothing_fused()
        return result


def _outermost(model: nn.Module) -> Iterable[nn.Module]:
    inner: set[nn.Module] = set()
    for module in model.modules():
        if module not in inner and (owner := owner_of(module)):
            yield module
            if "forward" in owner.routes:
                inner.update(module.modules())


def expect_a_gain(model: nn.Module) -> None:
    """Have a freshly fused model warn, now or after its first calls, if nothing in it fuses."""
    if any(is_our_module(cls) for module in model.modules() for cls in type(module).__mro__):
        return
    verdict = _Verdict(model)
    for module in _outermost(model):
        verdict.waiting.add(id(module))
        routes = owner_of(module).routes  # type: ignore[union-attr]
        if "forward" in routes:  # another method, such as one that sets modes, says little of the model
            routes["forward"] = _FirstCall(routes["forward"], verdict)
    verdict.warn_if_nothing_fused()
