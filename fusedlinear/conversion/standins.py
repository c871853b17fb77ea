"""What a forward is given while it is traced. It never holds a real object, so it can change none."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.fx import Node

from fusedlinear.conversion.bytecode import Untraceable, unpacked_length


def refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise Untraceable(reason)

    return refuse


class Globals(dict[str, Any]):
    """The globals of a traced function: each name is looked up when it is used."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={"__import__": refusal("imports a module")})
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


class Opaque:
    """Hides its own attributes, which are kept in `_fl`, from the traced code."""

    __slots__ = ("_fl",)
    _fl: Any
    __setattr__ = __delattr__ = refusal("keeps a value on an object")
    __str__ = __repr__ = __format__ = refusal("turns an object into text")

    def __init__(self, *state: Any) -> None:
        object.__setattr__(self, "_fl", state)

    def __getattribute__(self, name: str) -> Any:
        if name == "_fl" or (name == "__class__" and not isinstance(sys._getframe(1).f_globals, Globals)):
            return object.__getattribute__(self, name)
        return self._fl[0].attribute(self, name)


class Symbol(Opaque):
    """A value known only at run time, as a tensor is. Its state: tracer, node, and how it was read."""

    __slots__ = ()
    __array_ufunc__ = None  # makes `numpy scalar * symbol` ask the symbol
    __bool__ = __contains__ = refusal("branches on a value that is known only when it runs")
    __int__ = __float__ = __index__ = __len__ = __hash__ = refusal("needs a number out of a tensor")

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        tracer, node, read = self._fl
        if read and hasattr(Tensor, read[1]) and "object" not in node_of(read[0]).meta:
            node.meta["was_method"] = True
            return tracer.emit(read[1], (read[0], *args), kwargs)
        return tracer.call_unseen(self, args, kwargs)

    def __iter__(self) -> Iterator[Symbol]:
        length = unpacked_length(sys._getframe(1))
        if length is None:
            raise Untraceable("loops over a value that is known only when it runs")
        items = self._fl[0].emit(unpack, (self, length), doubtful=is_doubtful(self))
        return iter([self._fl[0].item(items, index, self) for index in range(length)])

    def __getitem__(self, index: Any) -> Symbol:
        return self._fl[0].item(self, index, self)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._fl[0].emit(operator.setitem, (self, index, value))


def unpack(values: Any, length: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != length:
        raise ValueError(f"cannot unpack {len(items)} values into {length} names")
    return items


def node_of(symbol: Symbol) -> Node:
    return symbol._fl[1]


def is_doubtful(value: object) -> bool:
    """Whether `value` might be anything when the model runs, None included."""
    return isinstance(value, Symbol) and bool(node_of(value).meta.get("doubtful"))


def _operator(function: Callable[..., Any], order: int = 1) -> Callable[..., Symbol]:
    def method(self: Symbol, *other: Any) -> Symbol:
        if other and isinstance(other[0], list):  # `a_list += symbol` comes here too, and must change a_list
            raise Untraceable("does arithmetic on a list")
        return self._fl[0].emit(function, (self, *other)[::order])

    return method


_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", *_BINARY):
    setattr(Symbol, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    setattr(Symbol, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
    setattr(Symbol, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), -1))


class StandIn(Opaque):
    """A module, function, class or other object. Its state: tracer, the object, and its variable."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fl[0].call(self, args, kwargs)

    def __eq__(self, other: object) -> bool:
        if type(real(self)).__eq__ is not object.__eq__ or isinstance(other, Symbol):
            raise Untraceable("compares objects")
        return self is other

    def __bool__(self) -> bool:
        if hasattr(type(real(self)), "__bool__"):
            raise Untraceable("branches on an object")
        return not hasattr(type(real(self)), "__len__") or len(self) > 0

    def __len__(self) -> int:
        return self.__len__()  # here and below, the attribute is the real class's method, traced

    def __iter__(self) -> Iterator[Any]:
        return self.__iter__()

    def __contains__(self, item: Any) -> bool:
        return self.__contains__(item) if hasattr(real(self), "__contains__") else item in list(self)

    def __getitem__(self, index: Any) -> Any:
        cls = type(real(self))
        if isinstance(index, slice) and cls.__getitem__ is nn.ModuleList.__getitem__:
            return tuple(self)[index]
        if isinstance(index, slice) and cls.__getitem__ is nn.Sequential.__getitem__:
            if self._fl[0].method(cls, "forward") is not nn.Sequential.forward:
                raise Untraceable("slices a subclass of nn.Sequential")
            return _SequentialSlice(tuple(self)[index])
        return self.__getitem__(index)


def real(value: Any) -> Any:
    return value._fl[1] if isinstance(value, StandIn) else value


class _SequentialSlice(tuple[Any, ...]):
    def __call__(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


_changes = refusal("changes a list or a dict that outlives the call")


class HeldList(list[Any]):
    """A copy of a list that outlives the call."""

    append = extend = insert = pop = remove = clear = sort = reverse = _changes
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _changes


class HeldDict(dict[Any, Any]):
    """A copy of a dict that outlives the call."""

    update = setdefault = pop = popitem = clear = __setitem__ = __delitem__ = __ior__ = _changes
