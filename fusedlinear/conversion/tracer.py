"""Trace one module's forward into an fx graph, on stand-ins.

torch.fx's own tracer runs the forward on the real module: it repeats side effects, freezes Python state
without a record, and patches nn.Module for all threads. Here the forward reaches state only through
`StateReader`, and whatever cannot be traced stays in the graph as a call, or ends the trace.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.fx.node import map_aggregate

from fusedlinear.activations import TABLE
from fusedlinear.conversion import builtin
from fusedlinear.conversion.bytecode import Untraceable, audit, place
from fusedlinear.conversion.guards import is_constant
from fusedlinear.conversion.outline import Outline
from fusedlinear.conversion.private import has_stock_call
from fusedlinear.conversion.standins import (
    Globals,
    HeldList,
    Opaque,
    StandIn,
    Symbol,
    is_doubtful,
    node_of,
    real,
)
from fusedlinear.conversion.state import StateReader
from fusedlinear.private import is_untouched

MOST_NODES = 20_000  # a longer graph takes seconds to write, and comes from an unrolled loop
_NEVER_NONE = frozenset({"shape", "dtype", "device", "ndim", "data", "T", "mT"})


def describe(error: Exception) -> str:
    """Why a trace ended, with the line of the user's code. It completes "its forward ..."."""
    reason = str(error) if isinstance(error, Untraceable) else f"raises {type(error).__name__} when traced"
    frames = [
        each for each in traceback.walk_tb(error.__traceback__) if isinstance(each[0].f_globals, Globals)
    ]
    return (
        f"{reason} ({place(frames[-1][0].f_code, frames[-1][1])})" if frames and reason[-1] != ")" else reason
    )


def _package(function: object) -> str:
    owner = getattr(function, "__objclass__", function)
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return leaves


class Tracer(StateReader):
    """`only` limits the children to trace into, by id."""

    def __init__(
        self, only: Collection[int] | None = None, hopeful: bool = False, live_floats: bool = False
    ) -> None:
        super().__init__(hopeful, live_floats)
        self.only = only
        self.modules: tuple[nn.Module, ...] = ()  # the children whose forwards are running
        self.visit = 0  # counts the calls of children made by the traced forward itself
        self.idle: set[int] = set()  # children that did nothing, as nn.Identity
        self.unseen: dict[int, str] = {}  # children that stayed calls, and why

    def trace(self, module: nn.Module, cls: type, method: str, call: Outline) -> None:
        """Fill the graph from `cls.method`. The guards read the variables `module`, `args` and `kwargs`."""
        args, kwargs = self.lift_argument(call[0], "args"), self.lift_argument(call[1], "kwargs")
        result = self.inline(self.method(cls, method), self.lift(module, "module"), *args, **kwargs)
        if any(container in self.reach for container in self.containers.values()):
            raise Untraceable("reads a container that a hook or another module may change")
        self.graph.output(self._lower(result, (list, dict)))
        for node in reversed(self.graph.nodes):
            if node.meta.get("was_method") and not node.users:
                self.graph.erase_node(node)

    # Recording.

    def _lower(self, value: Any, lists: tuple[type, ...]) -> Any:
        """`value` as a node's argument. Mutable containers are copied, so only those in `lists` may go."""
        cls = type(value)
        if cls is Symbol:
            return node_of(value)
        if cls is StandIn:
            return node_of(self.symbol(value._fl[2]))
        if is_constant(value) or any(value is kind for kind in (bool, int, float)):
            return value
        if cls is slice:
            return slice(*self._lower((value.start, value.stop, value.step), ()))
        if cls is tuple or (cls in lists and cls is not dict):
            return (tuple if cls is tuple else list)(self._lower(item, lists) for item in value)
        if cls in lists and all(map(is_constant, value)):
            return {key: self._lower(item, lists) for key, item in value.items()}
        raise Untraceable(
            f"hands on a {cls.__name__.removeprefix('Held').lower()} that other code may change"
        )

    def emit(self, target: Any, args: Any, kwargs: Any = None, *, doubtful: bool = False) -> Symbol:
        """Record a call of a function, or of the method `target` of the first argument."""
        if len(self.graph.nodes) > MOST_NODES:
            raise Untraceable(f"runs over {MOST_NODES} operations")
        seen = target not in ("__call__", operator.setitem)
        lists = (list, dict, HeldList) if seen else ()  # torch only reads the lists that it is given
        named = {key: self._lower(arg, lists) for key, arg in (kwargs or {}).items()}
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(op, target, self._lower(tuple(args), lists), named, name="n")
        node.meta.update(modules=self.modules, visit=self.visit, doubtful=doubtful)
        if doubtful:
            self.doubts.append("")
        return Symbol(self, node, None)

    def item(self, items: Symbol, index: Any, origin: Symbol) -> Symbol:
        # A function's tuple may hold None, as that of torch.autograd.grad does.
        node = node_of(origin)
        from_function = node.op == "call_function" and _package(node.target) == "torch"
        doubtful = is_doubtful(origin) or (from_function and isinstance(index, int))
        return self.emit(operator.getitem, (items, index), doubtful=doubtful)

    def attribute(self, owner: Symbol | StandIn, name: str) -> Any:
        if isinstance(owner, StandIn):
            return self.read_attribute(owner, name)
        node = node_of(self.emit(getattr, (owner, name)))
        if name not in _NEVER_NONE and not callable(getattr(Tensor, name, None)):
            self.doubts.append(name)
            node.meta["doubtful"] = True
        if "object" in node_of(owner).meta:
            node.meta["object"] = node_of(owner).meta["object"]
        return Symbol(self, node, (owner, name))

    # Calls.

    def call(self, callee: StandIn, args: Any, kwargs: Any) -> Any:
        function, leaves = real(callee), _leaves((args, kwargs))
        if isinstance(function, nn.Module):
            return self._call_module(callee, args, kwargs)
        if builtin.is_pure(function) and all(map(is_constant, leaves)):
            return function(*args, **kwargs)
        if any(function is kind.module for kind in TABLE.values()) and all(map(is_constant, leaves)):
            return self.fixed(function(*args, **kwargs))  # as in `nn.ReLU()(x)`
        package = _package(function)
        if builtin.is_pure(function) or package == "torch":
            if not any(isinstance(leaf, StandIn) for leaf in leaves):
                return self.emit(function, args, kwargs, doubtful=all(map(is_constant, leaves)))
        elif isinstance(function, FunctionType):
            if package != "fusedlinear" or function.__module__ == "fusedlinear.activations":
                return self.call_function(
                    function, args, kwargs, lambda: self.call_unseen(callee, args, kwargs)
                )
        elif callee._fl[2] not in self.guards.namespace:  # an instance of a class written in Python
            return self.read_attribute(callee, "__call__")(*args, **kwargs)
        return self.call_unseen(callee, args, kwargs)

    def call_unseen(self, callee: Opaque, args: Any, kwargs: Any) -> Symbol:
        """Leave a call in the graph as it is. It may do anything to what it can reach."""
        for leaf in _leaves((callee, args, kwargs)):
            self.reach.add_call(node_of(leaf).meta.get("object") if isinstance(leaf, Symbol) else real(leaf))
        return self.emit("__call__", (callee, *args), kwargs, doubtful=True)

    def call_function(self, function: FunctionType, args: Any, kwargs: Any, unseen: Callable[[], Any]) -> Any:
        """Trace into `function`, or else give what `unseen` gives."""
        try:
            with self._undone_on_failure():
                return self.inline(function, *args, **kwargs)
        except Exception:
            if args and self._is_own(args[0]):
                raise
        return unseen()

    def _is_own(self, value: Any) -> bool:
        """Whether `value` is the module being traced. Once unseen code has had it, nothing more can fuse."""
        return isinstance(value, StandIn) and (
            real(value) is self.modules[-1] if self.modules else value._fl[2] == "module"
        )

    def _call_module(self, callee: StandIn, args: Any, kwargs: Any) -> Any:
        _, module, variable = callee._fl
        untouched = self.hopeful or is_untouched(module)
        self.guards.require(f"{'' if untouched else 'not '}{self.guards.name(is_untouched)}({variable})")
        if not untouched:
            reason = "its forward has been replaced" if "forward" in vars(module) else "it has a hook"
        elif not has_stock_call(type(module)):
            reason = "it has its own __call__"
        elif module in self.reach:
            reason = "a hook or an untraceable call before it may change it"
        elif self.only is not None and id(module) not in self.only:
            reason = "it has no part in a group"
            self.guards.require_same(f"{variable}.training", module.training)  # in eval mode it may have one
        else:
            outer, length = self.modules, len(self.graph.nodes)
            self.visit += not outer
            try:
                with self._undone_on_failure():
                    self.modules = (*outer, module)
                    result = self.inline(self.method(type(module), "forward"), callee, *args, **kwargs)
                if len(self.graph.nodes) == length:
                    self.idle.add(id(module))
                return result
            except Exception as error:
                reason = f"its forward {describe(error)}"
            finally:
                self.modules = outer
        self.unseen.setdefault(id(module), reason)
        result = self.call_unseen(callee, args, kwargs)
        node_of(result).meta["module"] = module
        return result

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        records: list[dict[Any, Any]] = [self.guards.steps, self.lifted, self.containers]
        lengths, nodes, doubts = [len(record) for record in records], len(self.graph.nodes), len(self.doubts)
        try:
            yield
        except Exception:
            for record, length in zip(records, lengths, strict=True):
                while len(record) > length:
                    record.popitem()
            while len(self.graph.nodes) > nodes:
                self.graph.erase_node(next(iter(reversed(self.graph.nodes))))
            del self.doubts[doubts:]
            raise

    def inline(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """Run a copy of `function` whose globals, closure and defaults are stand-ins."""
        code, own = function.__code__, self.guards.name(function)
        tests = audit(code)
        cells = [
            cell if name == "__class__" else CellType(self._outer(cell.cell_contents, source))
            for index, (name, cell) in enumerate(
                zip(code.co_freevars, function.__closure__ or (), strict=True)
            )
            for source in [f"{own}.__closure__[{index}].cell_contents"]
        ]
        copy = FunctionType(
            code, Globals(lambda name: self._global(function, name)), None, None, tuple(cells)
        )
        for kind in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, kind)
            plain = all(map(is_constant, defaults.values() if isinstance(defaults, dict) else defaults or ()))
            setattr(copy, kind, defaults if plain else self.lift(defaults, f"{own}.{kind}"))

        start = len(self.doubts)
        result = copy(*args, **kwargs)
        doubts, given = self.doubts[start:], any(map(is_doubtful, _leaves((args, kwargs))))
        if (tests.others and (doubts or given)) or (tests.arguments and given):
            raise Untraceable(f"tests with `is` what may come from an untraceable call ({place(code, None)})")
        if tested := tests.attributes.intersection(doubts):
            raise Untraceable(
                f"tests `{min(tested)}`, which is known only when it runs ({place(code, None)})"
            )
        return result

    def _outer(self, value: Any, source: str) -> Any:
        """A variable outside the function, which unseen code may have changed."""
        if not (callable(value) or isinstance(value, ModuleType)):
            if self.reach.any_call:
                raise Untraceable("reads an outer variable after an untraceable call")
            self.reach.add_global(value)
        return self.lift(value, source)

    def _global(self, function: FunctionType, name: str) -> Any:
        names = function.__globals__
        if name not in names:
            return builtin.look_up(self, name)
        home = sys.modules.get(names.get("__name__", ""))
        if home is not None and vars(home) is names:
            return self.read_global(self.fixed(home), name)
        return self._outer(names[name], f"{self.guards.name(names)}[{name!r}]")
