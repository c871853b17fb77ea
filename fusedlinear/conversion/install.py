"""`fuse` and `unfuse`.

A fused module is the same object with the same attributes. Its class becomes a subclass whose methods pick
a program, so replicas and copies run on their own parameters, as a bound method on the instance would not.
"""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from fusedlinear.conversion.analysis import Subject, promising_methods
from fusedlinear.conversion.codegen import MISS
from fusedlinear.conversion.outline import Outline, outline
from fusedlinear.conversion.private import at_compile_time, outside_dynamo
from fusedlinear.conversion.programs import MOST_PROGRAMS, Program, Programs, write_program
from fusedlinear.conversion.state import FUSED_METHODS
from fusedlinear.modules import FusedLinear, FusedMLP
from fusedlinear.private import has_global_hooks

M = TypeVar("M", bound=nn.Module)

PROGRAMS = "_fusedlinear_programs"  # the one attribute that a fused module gains: Programs by method


class Fused:
    """The first base of a fused module's class. It makes the class act as the user's in every other way."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keeps the subclass out of the registries that the user's class may fill."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(model)(...)`, which slicing a Sequential does, builds the user's class."""
        if (args or kwargs) and _is_ours(cls):
            return unfused_class(cls)(*args, **kwargs)
        return object.__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls, reduced = type(self), super().__reduce_ex__(2)
        if _is_ours(cls) and reduced[:2] == (copyreg.__newobj__, (cls,)):  # type: ignore[attr-defined]
            return _revive, (unfused_class(cls), _fused_methods(cls)), *reduced[2:]
        return reduced

    def __prepare_scriptable__(self: Any) -> Any:
        """TorchScript compiles the class's source, so it needs the user's class."""
        unfuse(self)
        prepare = getattr(unfused_class(type(self)), "__prepare_scriptable__", None)
        return self if prepare is None else prepare(self)


def _is_ours(cls: type) -> bool:
    """Whether we made `cls` itself. FSDP and parametrizations may put their own subclass on top of it."""
    return Fused in cls.__bases__


def unfused_class(cls: type) -> Any:
    return next((base.__bases__[1] for base in cls.__mro__ if _is_ours(base)), cls)


def _fused_methods(cls: type) -> tuple[str, ...]:
    ours = next(filter(_is_ours, cls.__mro__))
    return tuple(name for name, value in vars(ours).items() if callable(value) and value in FUSED_METHODS)


def _revive(cls: Any, methods: tuple[str, ...]) -> nn.Module:
    return object.__new__(_fused_class(cls, methods))


def _program_for_dynamo(module: nn.Module, request: tuple[str, Outline]) -> Program:
    method, call = request
    return write_program(Subject(module, unfused_class(type(module)), method), [(call, False)])[0]


def _fused_method(cls: type[nn.Module], name: str) -> Callable[..., Any]:
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        state, result = self.__dict__, MISS
        if PROGRAMS not in state or has_global_hooks():
            pass
        elif is_dynamo_compiling():
            request = name, outline((args, kwargs), keep_integers=False)
            result = at_compile_time(_program_for_dynamo, self, request)(self, args, kwargs)
        else:
            programs = state[PROGRAMS][name]
            for program in programs.written:
                result = program(self, args, kwargs)
                if result is not MISS:
                    return result
            if len(programs.written) < MOST_PROGRAMS:
                program = outside_dynamo(Programs.add)(programs, Subject(self, cls, name), args, kwargs)
                result = program(self, args, kwargs)
        return getattr(cls, name)(self, *args, **kwargs) if result is MISS else result

    # Dynamo counts recompiles by code object, so each method gets its own.
    method.__code__ = method.__code__.replace(co_name=name)
    FUSED_METHODS[functools.update_wrapper(method, getattr(cls, name))] = cls
    return method


@functools.cache
def _fused_class(cls: type[nn.Module], methods: tuple[str, ...]) -> type[nn.Module]:
    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: _fused_method(cls, name) for name in methods}
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (Fused, cls), members)


def can_be_fused(module: nn.Module) -> bool:
    """Whether there are tensors under the module, and we may subclass its class."""
    # Parametrizations, GraphModules and TorchScript manage the class of their module themselves.
    if parametrize.is_parametrized(module) or isinstance(module, (fx.GraphModule, torch.jit.ScriptModule)):
        return False
    is_layer = type(module) in (nn.Linear, FusedLinear, FusedMLP)
    return not is_layer and any(True for _ in chain(module.parameters(), module.buffers()))


def _modules(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    return list(model.modules())


def fuse(model: M) -> M:
    """Make `model` run its linear layers, chains and gated layers as fused calls. In place; returns it.

    Its modules, parameters and state_dict stay as they are. `explain` shows what was fused.
    """
    for module in _modules(unfuse(model)):
        cls: Any = type(module)
        if not issubclass(cls, Fused) and can_be_fused(module):
            methods = outside_dynamo(promising_methods)(module, cls)
            if methods:
                object.__setattr__(module, "__class__", _fused_class(cls, methods))
        if isinstance(module, Fused):
            vars(module)[PROGRAMS] = {name: Programs() for name in _fused_methods(type(module))}
    return model


def unfuse(model: M) -> M:
    """Undo `fuse`. In place; returns the model."""
    for module in _modules(model):
        # Under another library's subclass ours has to stay. With no programs it runs the user's code.
        vars(module).pop(PROGRAMS, None)
        if _is_ours(type(module)):
            object.__setattr__(module, "__class__", unfused_class(type(module)))
    return model
