"""Hand real Python state to traced code: as a stand-in, with the guard that keeps the trace true."""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, fx, nn

from fusedlinear.conversion.builtin import is_transparent
from fusedlinear.conversion.bytecode import Untraceable
from fusedlinear.conversion.guards import Guards, dotted, is_constant
from fusedlinear.conversion.private import CHILD_STORE, TENSOR_STORES
from fusedlinear.conversion.reach import Reach
from fusedlinear.conversion.standins import HeldDict, HeldList, StandIn, Symbol, real

MOST_ITEMS = 1024  # each item of a container costs a guard at every call
_LIBRARIES = ("torch", "math", "numpy", "fusedlinear")  # whose constants no model changes
_ABSENT = object()

# Each method that `fuse` installed, and the class whose method it stands for.
FUSED_METHODS: WeakKeyDictionary[Any, type] = WeakKeyDictionary()


def class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)


class StateReader:
    """The half of the tracer that reads. `source` is always an expression that finds the value again."""

    def __init__(self, hopeful: bool, live_floats: bool) -> None:
        self.hopeful = hopeful  # ignore hooks and assume eval mode
        self.live_floats = live_floats  # read the float attributes of the user's classes at each call
        self.graph = fx.Graph()
        self.guards = Guards()
        self.reach = Reach()
        self.lifted: dict[int | str, Any] = {}  # stand-ins by the id of their object, symbols by variable
        self.containers: dict[int, object] = {}  # the mutable ones that were copied
        self.doubts: list[str] = []  # for each doubtful value, the attribute that it came from or ""

    def emit(self, target: Any, args: Any, kwargs: Any = None, *, doubtful: bool = False) -> Symbol:
        raise NotImplementedError

    def call_function(self, function: FunctionType, args: Any, kwargs: Any, unseen: Any) -> Any:
        raise NotImplementedError

    def symbol(self, source: str, **meta: Any) -> Symbol:
        variable = self.guards.read(source)
        if variable not in self.lifted:
            node = self.graph.create_node("placeholder", variable)
            node.meta.update(meta)
            self.lifted[variable] = Symbol(self, node, None)
        return self.lifted[variable]

    def fixed(self, value: object) -> StandIn:
        """The stand-in of a function, class or Python module, which is the same object in every replica."""
        return self.lifted.setdefault(id(value), StandIn(self, value, self.guards.name(value)))

    def lift_argument(self, outline: Any, source: str) -> Any:
        if outline is Tensor:
            return self._tensor(None, source)
        if isinstance(outline, type):
            self.guards.require(f"type({self.guards.read(source)}) is {self.guards.name(outline)}")
            if issubclass(outline, fx.Proxy):
                raise Untraceable("is being traced by torch.fx")
            return self.symbol(source, doubtful=outline not in (int, float))
        if is_constant(outline):
            return self.lift(outline, source)
        return self._container(outline, source, self.lift_argument)

    def lift(self, value: Any, source: str) -> Any:
        guards, cls = self.guards, type(value)
        if is_constant(value):
            guards.require_equal(source, value)
            return value
        if issubclass(cls, Tensor):
            return self._tensor(value, source)
        if cls in (tuple, list, dict, OrderedDict):
            if cls is not tuple:
                self.containers[id(value)] = value
            return self._container(value, source, self.lift)
        if cls in (set, frozenset) and all(map(is_constant, value)):
            self.containers[id(value)] = value
            guards.require(f"{source} == {guards.name(frozenset(value))}")
            return frozenset(value)
        if cls is partial:
            guards.require_same(source, value)
            parts = [
                self.lift(getattr(value, part), f"{source}.{part}") for part in ("func", "args", "keywords")
            ]
            return partial(parts[0], *parts[1], **parts[2])
        bound_to = getattr(value, "__self__", None) if "method" in cls.__name__ else None
        is_bound = bound_to is not None and not isinstance(bound_to, ModuleType)
        is_code = issubclass(cls, (type, ModuleType, FunctionType)) or (
            callable(value) and not _is_plain(value)
        )
        if is_code and not is_bound and not issubclass(cls, nn.Module):
            guards.require_same(source, value)
            return value if is_transparent(value) else self.fixed(value)
        variable = guards.read(source)
        if id(value) in self.lifted:
            if variable != (first := self.lifted[id(value)]._fl[2]):
                guards.require(f"{variable} is {first}")
            return self.lifted[id(value)]
        guards.require_type(variable, value)
        if issubclass(cls, nn.Module) or (_is_plain(value) and not is_bound):
            return self.lifted.setdefault(id(value), StandIn(self, value, variable))
        return self.symbol(variable, doubtful=True, object=value)

    def _tensor(self, value: Any, source: str) -> Symbol:
        variable = self.guards.read(source)
        registered = source.rpartition("[")[0].endswith(TENSOR_STORES)
        self.guards.require(
            f"{variable} is not None" if registered else f"isinstance({variable}, {self.guards.name(Tensor)})"
        )
        return self.symbol(
            variable, is_tensor=True, example_value=None if nn.parameter.is_lazy(value) else value
        )

    def _container(self, value: Any, source: str, lift: Any) -> Any:
        guards, variable = self.guards, self.guards.read(source)
        if variable not in ("args", "kwargs"):
            guards.require_type(variable, value)
        if len(value) > MOST_ITEMS:
            raise Untraceable(f"reads a {type(value).__name__} of over {MOST_ITEMS} items")
        if not isinstance(value, dict):
            guards.require(f"len({variable}) == {len(value)}")
            items = [lift(item, f"{variable}[{index}]") for index, item in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else HeldList(items)
        if not all(map(is_constant, value)):
            raise Untraceable("reads a dict whose keys are objects")
        keys = "".join(f"{guards.name(key)}, " for key in value)
        guards.require(f"tuple({variable}) == ({keys})" if keys else f"not {variable}")
        return HeldDict({key: lift(item, f"{variable}[{guards.name(key)}]") for key, item in value.items()})

    def read_late(self, owner: Any, name: str) -> Symbol:
        """Read an attribute at this point of the call, not at its start."""
        found = self.emit(getattr, (owner, name), doubtful=True)
        self.doubts.append(name)
        return found

    def read_global(self, owner: StandIn, name: str) -> Any:
        """An attribute of a Python module, a class or a function, which any code may rebind."""
        value = getattr(real(owner), name, _ABSENT)
        source = dotted(owner._fl[2], name)
        if value is _ABSENT:
            self.guards.require(f"not hasattr({owner._fl[2]}, {name!r})")
            raise AttributeError(name)
        if not (callable(value) or isinstance(value, ModuleType)):
            home = getattr(real(owner), "__name__", "").partition(".")[0]
            if self.reach.any_call and home not in _LIBRARIES:
                return self.read_late(owner, name)
            self.reach.add_global(value)
        return self.lift(value, source)

    def method(self, cls: type, name: str) -> FunctionType:
        """The class's Python function `name`, as the user wrote it."""
        function = class_attribute(cls, name)
        if not isinstance(function, FunctionType):
            raise Untraceable(f"needs {cls.__name__}.{name}, which is not a Python function")
        self.guards.require_same(dotted(self.guards.name(cls), name), function)
        return self.method(FUSED_METHODS[function], name) if function in FUSED_METHODS else function

    def read_attribute(self, owner: StandIn, name: str) -> Any:
        _, value, variable = owner._fl
        cls, guards = type(value), self.guards
        if name == "__class__":
            return self.fixed(cls)
        if not _is_plain(value):
            if issubclass(cls, nn.Module):
                raise Untraceable(f"reads from a {cls.__name__}, which has its own attribute access")
            return self.read_global(owner, name)
        if value in self.reach:
            return self.read_late(owner, name)
        if self.hopeful and name == "training":
            return False

        shared, own = class_attribute(cls, name), vars(value)
        if isinstance(shared, property) and isinstance(shared.fget, FunctionType):
            guards.require_same(dotted(guards.name(cls), name), shared)
            return self.call_function(shared.fget, (owner,), {}, lambda: self._unseen_read(owner, name))
        if isinstance(shared, FunctionType) and name not in own:
            if not name.startswith("__"):  # Python looks these up on the class alone
                guards.require(f"{name!r} not in {variable}.__dict__")
            function = self.method(cls, name)
            return lambda *args, **kwargs: self.call_function(
                function, (owner, *args), kwargs, lambda: self._unseen_read(owner, name)(*args, **kwargs)
            )
        if hasattr(type(shared), "__get__") and not isinstance(shared, (staticmethod, FunctionType)):
            return self._unseen_read(owner, name)
        if (
            self.live_floats
            and type(own.get(name)) is float
            and cls.__module__.partition(".")[0] not in _LIBRARIES
        ):
            guards.require_type(guards.read(dotted(variable, name)), own[name])
            return self.symbol(dotted(variable, name))
        if name in own or shared is not _ABSENT:
            return self.lift(getattr(value, name), dotted(variable, name))
        fallback = class_attribute(cls, "__getattr__")
        if fallback is class_attribute(nn.Module, "__getattr__"):
            for store in (*TENSOR_STORES, CHILD_STORE):
                if name in own[store]:
                    return self.lift(own[store][name], f"{variable}.{store}[{name!r}]")
        elif fallback is not _ABSENT:
            raise Untraceable(f"reads from a {cls.__name__}, which has its own attribute access")
        guards.require(f"not hasattr({variable}, {name!r})")
        raise AttributeError(name)

    def _unseen_read(self, owner: StandIn, name: str) -> Symbol:
        self.reach.add_call(real(owner))
        return self.read_late(owner, name)


def _is_plain(value: object) -> bool:
    """Whether `value` is an instance whose attributes are found in the ordinary way."""
    cls = type(value)
    if cls is SimpleNamespace:
        return True
    written_in_python = all(base is object or base.__module__ != "builtins" for base in cls.__mro__)
    ordinary = class_attribute(cls, "__getattribute__") is object.__getattribute__
    return written_in_python and ordinary and hasattr(value, "__dict__")
