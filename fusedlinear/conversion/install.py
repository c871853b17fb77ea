"""`fuse` and `unfuse`. A fused module keeps its class, and gains methods of its own that pick a route."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn

from fusedlinear.conversion import programs
from fusedlinear.conversion.capture.methods import Captures, is_tiny
from fusedlinear.conversion.capture.sequential import Reader, is_plain_sequential
from fusedlinear.conversion.match.rewrite import fuse_graph
from fusedlinear.conversion.notes import note
from fusedlinear.conversion.private import REPLICATE, dynamo_callback, transform_traced_graph
from fusedlinear.conversion.selection import Survey
from fusedlinear.conversion.verdict import expect_a_gain
from fusedlinear.integration.owner import Attributes, Owner, owner_of
from fusedlinear.runtime.private import (
    function_modes_on,
    has_global_hooks,
    intercepted,
    is_traced,
    only_default_device,
    only_vmap,
)

M = TypeVar("M", bound=nn.Module)

# One for each method of a class, because torch.compile counts recompiles by code object.
_fused_methods: WeakValueDictionary[tuple[int, str], Callable[..., Any]] = WeakValueDictionary()


def _fused_method(written: Callable[..., Any], name: str) -> Callable[..., Any]:
    """What takes the place of the method `name`. It has the signature and the docstring of `written`."""

    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(owner) is not Owner:  # bound to a module again, as copies and mixed-precision wrappers do
            module, owner = owner, None if is_traced() else owner_of(owner)
        elif (module := owner.reference()) is None:
            module = owner.module()
        function = getattr(type(module), name)
        if is_traced():
            transform_traced_graph(fuse_graph)
        elif intercepted() or (function_modes_on() and not only_default_device()):
            reader = owner and owner.routes.get(name)
            if hasattr(reader, "read") and only_vmap() and not (has_global_hooks() or dynamo_callback()):
                return reader.read(function, (module, *args), kwargs)
            note("declined", module, "a transform, a mode, a tracer or an exporter must see each operation")
        elif owner is not None and (route := owner.routes.get(name)) is not None:
            if route.skips_tiny_inputs and args and is_tiny(args[0]):
                pass  # the guards would cost more than fusing saves
            elif has_global_hooks():
                note("declined", module, "a hook is registered for all modules")
            elif not dynamo_callback():  # if set, torch.compile skipped this frame and will trace the next
                return route.call(function, (module, *args), kwargs)
        return function(module, *args, **kwargs)

    if (found := _fused_methods.get((id(written), name))) is None:
        method.__code__ = method.__code__.replace(co_name=name)
        found = _fused_methods[id(written), name] = functools.update_wrapper(method, written, updated=())
    return found


def _install(module: nn.Module, routes: dict[str, Captures | Reader]) -> None:
    attributes = Attributes(vars(module), Owner(module, routes))
    for name in routes:
        attributes.add_method(name, _fused_method(getattr(type(module), name), name))
    # torch and the standard library look these up on the instance.
    attributes.add_method("__reduce_ex__", _reduce)
    attributes.add_method("__prepare_scriptable__", _prepare_scriptable)
    attributes.add_method(REPLICATE, _replicate)
    object.__setattr__(module, "__dict__", attributes)


def _remove(module: nn.Module) -> None:
    if (owner := owner_of(module)) is not None:
        owner.routes = {}  # a method that someone has kept now runs as written
        object.__setattr__(module, "__dict__", vars(module).copy())


def _routes(module: nn.Module, survey: Survey, is_block: bool = False) -> dict[str, Captures | Reader]:
    routes: dict[str, Captures | Reader] = {}
    for name, choice in survey.choices(module).items():
        if name == "forward" and is_plain_sequential(type(module)):
            routes[name] = Reader(Captures() if choice.captured else None)
        else:
            routes[name] = Captures(plain_arguments=choice.plain_arguments, is_block=is_block)
    return routes


def _reduce(owner: Owner, protocol: int) -> Any:
    module = owner.module()
    cls = type(module)
    reduced = cls.__reduce_ex__(module, max(protocol, 2))
    if reduced[:2] != (copyreg.__newobj__, (cls,)):  # type: ignore[attr-defined]
        return reduced  # the class has its own way to be rebuilt
    return _revive, (cls, tuple(owner.routes)), *reduced[2:]


def _revive(cls: type[nn.Module], methods: tuple[str, ...]) -> nn.Module:
    """An empty module that fuses itself once it has its state. Pickled models name this function.

    The methods to fuse are chosen afresh, since the class may have changed since it was stored.
    """
    module = object.__new__(cls)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        vars(module).pop(programs.ATTRIBUTE, None)
        if owner_of(module) is None and (routes := _routes(module, Survey())):
            _install(module, routes)

    vars(module)["__setstate__"] = set_state
    return module


# It builds no class that the user has not allowed, so `torch.load(weights_only=True)` may call it.
torch.serialization.add_safe_globals([_revive, programs.Programs])


def _replicate(owner: Owner) -> nn.Module:
    """nn.DataParallel makes new replicas at every step, so they share the original's captures."""
    module = owner.module()
    replica = getattr(type(module), REPLICATE)(module)
    _install(
        replica,
        {name: route.for_replica() for name, route in owner.routes.items() if name not in vars(replica)},
    )
    return replica


def _prepare_scriptable(owner: Owner) -> nn.Module:
    """TorchScript compiles the source of the methods that it finds on the instance."""
    module = unfuse(owner.module())
    return module.__prepare_scriptable__() if hasattr(module, "__prepare_scriptable__") else module  # type: ignore[operator]


def _modules(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    return list(model.modules())


def install_all(model: nn.Module) -> None:
    modules, survey = _modules(model), Survey()
    # Everything that runs the user's code, and so could raise, comes before the first change.
    chosen = [(module, _routes(module, survey, not survey.is_mlp(model))) for module in modules]
    for module, routes in chosen:
        _remove(module)
        if routes:
            _install(module, routes)


def fuse(model: M) -> M:
    """Make `model` run its linear layers, and the work around them, as fused calls. In place; returns it.

    Its modules, classes, parameters and state_dict stay as they are. `explain` shows what was fused.
    """
    install_all(model)
    expect_a_gain(model)
    return model


def unfuse(model: M) -> M:
    """Undo `fuse`. In place; returns the model."""
    for module in _modules(model):
        _remove(module)
    return model
