"""`fuse` and `unfuse`.

A fused module is the same object with the same attributes. Its class becomes a subclass whose forward picks
a program, so replicas and copies run on their own parameters, as a bound method on the instance would not.
"""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from fusedlinear.conversion.analysis import analyse, is_promising, narrowed
from fusedlinear.conversion.codegen import MISS, write
from fusedlinear.conversion.outline import Outline, outline
from fusedlinear.conversion.private import at_compile_time, outside_dynamo
from fusedlinear.conversion.state import FUSED_FORWARDS, class_attribute
from fusedlinear.modules import FusedLinear, FusedMLP
from fusedlinear.private import has_global_hooks

M = TypeVar("M", bound=nn.Module)
Program = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

MOST_PROGRAMS = 12  # a module whose state changes more often than this is not traced again
PROGRAMS = "_fusedlinear_programs"  # the one attribute that a fused module gains


class Programs:
    """A module's programs, newest first. A copy starts with none, and writes its own when it is called."""

    def __init__(self) -> None:
        self.written: tuple[Program, ...] = ()
        self.last_call: Outline | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()


class Fused:
    """The first base of a fused module's class. It makes the class act as the user's in every other way."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keeps the subclass out of the registries that the user's class may fill."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(model)(...)`, which slicing a Sequential does, builds the user's class."""
        if args or kwargs:
            return unfused_class(cls)(*args, **kwargs) if Fused in cls.__bases__ else object.__new__(cls)
        return object.__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls, reduced = type(self), super().__reduce_ex__(2)
        if Fused in cls.__bases__ and reduced[:2] == (copyreg.__newobj__, (cls,)):  # type: ignore[attr-defined]
            return _revive, (unfused_class(cls),), *reduced[2:]
        return reduced

    def __prepare_scriptable__(self) -> Any:
        """TorchScript compiles source, so it gets the user's class on the same state."""
        plain = object.__new__(unfused_class(type(self)))
        vars(plain).update({key: value for key, value in vars(self).items() if key != PROGRAMS})
        return plain.__prepare_scriptable__() if hasattr(plain, "__prepare_scriptable__") else plain


def unfused_class(cls: type) -> Any:
    return next((base.__bases__[1] for base in cls.__mro__ if Fused in base.__bases__), cls)


def _revive(cls: type[nn.Module]) -> nn.Module:
    return object.__new__(_fused_class(cls))


def _write_program(module: nn.Module, call: Outline) -> Program:
    cls = unfused_class(type(module))
    found = analyse(module, cls, call)
    if not found.groups:
        return write(found.tracer.guards, None, [], cls)
    found = narrowed(module, cls, call, found)
    return write(found.tracer.guards, found.tracer.graph, found.groups, cls)


def _add_program(programs: Programs, module: nn.Module, args: Any, kwargs: Any) -> Program:
    programs.last_call = call = outline((args, kwargs))
    program = _write_program(module, call)
    programs.written = (program, *programs.written)
    return program


@functools.cache
def _fused_class(cls: type[nn.Module]) -> type[nn.Module]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        programs, result = self.__dict__.get(PROGRAMS), MISS
        if programs is None or has_global_hooks():
            pass
        elif is_dynamo_compiling():
            call = outline((args, kwargs), keep_integers=False)
            result = at_compile_time(_write_program, self, call)(self, args, kwargs)
        else:
            for program in programs.written:
                result = program(self, args, kwargs)
                if result is not MISS:
                    return result
            if len(programs.written) < MOST_PROGRAMS:
                result = outside_dynamo(_add_program)(programs, self, args, kwargs)(self, args, kwargs)
        return cls.forward(self, *args, **kwargs) if result is MISS else result

    # Dynamo counts recompiles by code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    FUSED_FORWARDS[functools.update_wrapper(forward, cls.forward)] = cls
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls)(cls.__name__, (Fused, cls), {"forward": forward, **names})  # type: ignore[misc]


def has_forward(module: nn.Module) -> bool:
    forward = class_attribute(type(module), "forward")
    return isinstance(forward, FunctionType) and forward is not nn.Module.forward


def can_be_fused(module: nn.Module) -> bool:
    """Whether the module has a forward with weights under it, and a class that we may subclass."""
    # Parametrizations and GraphModules manage the class of their module themselves.
    managed = parametrize.is_parametrized(module) or isinstance(
        module, (fx.GraphModule, torch.jit.ScriptModule)
    )
    has_weights = any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)
    is_layer = type(module) in (nn.Linear, FusedLinear, FusedMLP)
    return has_forward(module) and has_weights and not managed and not is_layer


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def fuse(model: M) -> M:
    """Make `model` run its linear layers, chains and gated layers as fused calls. In place; returns it.

    Its modules, parameters and state_dict stay as they are. `explain` shows what was fused.
    """
    check_model(model)
    for module in model.modules():
        cls = type(module)
        if not issubclass(cls, Fused):
            if not (can_be_fused(module) and outside_dynamo(is_promising)(module, cls)):
                continue
            object.__setattr__(module, "__class__", _fused_class(cls))
        vars(module)[PROGRAMS] = Programs()
    return model


def unfuse(model: M) -> M:
    """Undo `fuse`. In place; returns the model."""
    check_model(model)
    for module in model.modules():
        vars(module).pop(PROGRAMS, None)
        # Under another library's subclass ours has to stay. With no programs it runs the user's forward.
        if Fused in type(module).__bases__:
            object.__setattr__(module, "__class__", unfused_class(type(module)))
    return model
