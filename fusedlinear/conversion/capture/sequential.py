"""A Sequential's forward, with each run of stock modules as one fused call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlinear.conversion import stock
from fusedlinear.conversion.capture import layers
from fusedlinear.conversion.capture.layers import DROPOUTS, LAYERS, MODULES, TENSOR_NAMES, Reading, obstacle
from fusedlinear.conversion.notes import (
    ACTIVE_DROPOUT,
    IN_TRAINING_MODE,
    NOTHING_FOLLOWS,
    Note,
    listener,
    note,
)
from fusedlinear.conversion.private import (
    CALL_IMPLEMENTATION,
    children,
    dict_version,
    hook_tables,
    tensor_tables,
)
from fusedlinear.integration.dispatch import run_network
from fusedlinear.integration.owner import owner_of
from fusedlinear.network.stages.spelling import Term

Step = Callable[[Any], Any]  # a module, or a run of them

FORWARD = nn.Sequential.forward
_ITER = nn.Sequential.__iter__
NOT_A_LAYER = "it is no matrix product of its input's features"


def is_plain_sequential(cls: type) -> bool:
    return getattr(cls, "forward", None) is FORWARD and cls.__iter__ is _ITER  # type: ignore[attr-defined]


def _is_transparent(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but call its children in turn."""
    cls, owner = type(module), owner_of(module)
    if not is_plain_sequential(cls) or obstacle(module) or not stock.class_bindings([cls]).are_stock():
        return False
    if getattr(cls, CALL_IMPLEMENTATION) is not getattr(nn.Module, CALL_IMPLEMENTATION):
        return False
    return owner is None or not getattr(owner.routes.get("forward"), "captures", None)


def table_of(layer: nn.Module, name: str) -> dict[str, Any]:
    """Where a weight or a bias is kept. A replica's is an attribute, and a frozen one may be a buffer."""
    return next((table for table in tensor_tables(layer) if name in table), vars(layer))


def _tensor_names(module: nn.Module) -> list[str]:
    return [name for name in MODULES.get(type(module), ()) if name in TENSOR_NAMES]


def _call_each(steps: Iterable[Step], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


class Guard:
    """Tells whether some modules are as they were: their classes, attributes, parameters and hooks."""

    def __init__(self, modules: Sequence[nn.Module], bindings: stock.Bindings) -> None:
        self._modules, self._bindings = modules, bindings
        self._classes = list(map(type, modules))
        stock_modules = [each for each in modules if type(each) in MODULES or isinstance(each, nn.Sequential)]
        # A hooked module is called, not fused, so it may change: pruning sets a new weight at every call.
        self._obstructed = [each for each in stock_modules if obstacle(each)]
        free = [each for each in stock_modules if not obstacle(each)]
        self._hooks = [table for each in free for table in hook_tables(each)]
        self._attributes = list(map(vars, free))
        self._slots = [(table_of(each, name), name) for each in free for name in _tensor_names(each)]
        tables = (*self._attributes, *(table for table, _ in self._slots))
        self._tables = list({id(table): table for table in tables}.values())
        self._versions = list(map(dict_version, self._tables))
        self._contents = self._read()
        # Kept alive so that their ids are not reused. Tensors need not be: each call reads them afresh.
        self._values = [
            v for each in self._attributes for v in dict.values(each) if not isinstance(v, Tensor)
        ]

    def _read(self) -> list[object]:
        return [
            *chain.from_iterable(map(dict.keys, self._attributes)),
            *map(id, chain.from_iterable(map(dict.values, self._attributes))),
            *[(name in table, getattr(table.get(name), "shape", None)) for table, name in self._slots],
        ]

    def holds(self) -> bool:
        if (versions := list(map(dict_version, self._tables))) != self._versions:
            if self._read() != self._contents:  # a change may have been undone, as by `eval()` and `train()`
                return False
            self._versions = versions
        return (
            not any(self._hooks)
            and list(map(type, self._modules)) == self._classes
            and (not self._obstructed or all(map(obstacle, self._obstructed)))
            and self._bindings.hold()
        )


class Run:
    """Adjacent modules that one fused call replaces."""

    def __init__(self, modules: Sequence[nn.Module], terms: dict[int, Term]) -> None:
        """`terms` are those of some of `modules`, by position."""
        self._modules = [modules[position] for position in terms]
        self._network, slots = layers.network_for(terms)
        self._tables = [table_of(modules[position], name) for position, name in slots]
        self._names = [name for _, name in slots]

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return _call_each(self._modules, x)
        return run_network(self._network, (x, *map(getitem, self._tables, self._names)))[0]


def _why_it_ends(following: nn.Module) -> str:
    name = type(following).__name__
    if type(following) in MODULES and (reason := obstacle(following)):
        return f"{name} follows, and {reason}"
    if type(following) in DROPOUTS:
        return ACTIVE_DROPOUT
    is_training_norm = following.training and "training" in MODULES.get(type(following), ())
    return f"{name} follows, which {IN_TRAINING_MODE if is_training_norm else 'does not fuse'}"


class _Cut(NamedTuple):
    steps: list[Step]
    notes: list[Note]  # for `explain`


class Stretch:
    """Adjacent stock modules. Where they are cut into runs may depend on the input's rank and dtype."""

    def __init__(
        self, modules: list[nn.Module], readings: list[Reading], following: nn.Module | None
    ) -> None:
        self._modules, self._readings, self._following = modules, readings, following
        self._cuts: dict[tuple[Any, ...], _Cut] = {}
        self.has_fused = False
        # A GLU's slices have fixed bounds, which go stale if a weight is resized through `.data`.
        self._has_glu = any(each.function == "glu" for each in readings)

    def cut(self, rank: int = layers.ANY_RANK, dtype: torch.dtype = torch.float32) -> _Cut:
        modules = self._modules
        steps: dict[int, Step] = dict(enumerate(modules))
        notes = [Note("alone", each, NOT_A_LAYER) for each in modules if type(each) in LAYERS]
        for terms in layers.cut(self._readings, rank, dtype):
            held = [modules[position] for position in terms if type(modules[position]) in LAYERS]
            following = [*modules, self._following][max(terms) + 1]
            end = None if following is None else _why_it_ends(following)
            if held and sum(term.op is not None for term in terms.values()) > 1:
                steps = {at: step for at, step in steps.items() if at not in terms}
                steps[min(terms)] = Run(modules, terms).__call__  # a bound method is quicker to call
                self.has_fused = True
                notes += [Note("ends", held[-1], end)] if end else []
            else:  # torch already adds a lone layer's bias inside its product
                notes += [Note("alone", each, end or NOTHING_FOLLOWS) for each in held]
        return _Cut([steps[at] for at in sorted(steps)], notes)

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return _call_each(self._modules, x)
        key: tuple[Any, ...] = (x.dim(), x.dtype)
        if self._has_glu:
            if list(map(layers.read, self._modules)) != self._readings:
                return _call_each(self._modules, x)
            key += (torch.is_grad_enabled(),)
        if (found := self._cuts.get(key)) is None:
            found = self._cuts[key] = self.cut(x.dim(), x.dtype if x.is_floating_point() else torch.float32)
        if listener.notes is not None:
            listener.notes += found.notes
        return _call_each(found.steps, x)


class Plan:
    """The steps of a Sequential's forward. It must not refer to the Sequential itself, which holds it."""

    def __init__(self, sequence: nn.Module) -> None:
        self._children = tuple(children(sequence))
        self._nested: list[tuple[nn.Module, tuple[nn.Module, ...]]] = []
        modules = list(self._flattened(self._children))
        self.steps: list[Step] = []
        self.notes: list[Note] = []
        self.stretches: list[Stretch] = []
        nested = [each for each, _ in self._nested]
        bindings, stop = stock.class_bindings(map(type, nested)), 0
        for is_stock, readings in groupby(map(layers.read, modules), lambda reading: reading is not None):
            stretch: Any = list(readings)
            start, stop = stop, stop + len(stretch)
            taken = modules[start:stop]
            if is_stock and any(type(each) in LAYERS for each in taken):
                bindings += self._add(taken, stretch, modules[stop] if stop < len(modules) else None)
            else:
                self.steps += taken
                self.notes += [
                    Note("alone", each, reason)
                    for each in taken
                    if type(each) in LAYERS and (reason := obstacle(each))
                ]
        self._guard = Guard([*modules, *nested], bindings)

    def _add(
        self, modules: list[nn.Module], readings: list[Reading], following: nn.Module | None
    ) -> stock.Bindings:
        """Add the steps for adjacent stock modules. Returns what must stay unpatched."""
        bindings = stock.class_bindings(map(type, modules))
        bindings += stock.function_bindings(each.function for each in readings)
        self.stretches.append(stretch := Stretch(modules, readings, following))
        steps: list[Step]
        if not bindings.are_stock():
            steps, notes = [*modules], [Note("alone", each, stock.PATCHED) for each in modules]
        elif any(each.depends_on_input for each in readings):
            steps, notes = [stretch.__call__], []
        else:
            steps, notes = stretch.cut()
        self.notes += notes
        # An earlier step may run the user's code and change these modules, so check them again after it.
        self.steps += [_guarded(steps, modules, bindings)] if self.steps and steps != modules else steps
        return bindings

    def _flattened(self, modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
        for module in modules:
            if _is_transparent(module):
                self._nested.append((module, tuple(children(module))))
                yield from self._flattened(children(module))
            else:
                yield module

    def describes(self, sequence: nn.Module) -> bool:
        for module, held in self._nested:
            if tuple(children(module)) != held:
                return False
        return tuple(children(sequence)) == self._children and self._guard.holds()


def _guarded(steps: list[Step], modules: list[nn.Module], bindings: stock.Bindings) -> Step:
    guard = Guard(modules, bindings)
    return lambda x: _call_each(steps if guard.holds() else modules, x)


class Reader:
    """Serves the forward of one Sequential. If it holds the user's modules, `captures` gets the first try."""

    def __init__(self, captures: Any = None) -> None:
        self.captures = captures
        self.skips_tiny_inputs = False
        self._plans: dict[bool, Plan] = {}  # by `training`

    @property
    def has_tried(self) -> bool:
        return bool(self._plans) or (self.captures is not None and self.captures.has_tried)

    @property
    def has_fused(self) -> bool:
        is_captured = self.captures is not None and self.captures.has_fused
        return is_captured or any(each.has_fused for plan in self._plans.values() for each in plan.stretches)

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], may_capture: bool = True
    ) -> Any:
        if function is not FORWARD or type(args[0]).__iter__ is not _ITER:
            return function(*args, **kwargs)
        if self.captures is not None and may_capture:
            return self.captures.call(function, args, kwargs, self._forward)
        if len(args) == 2 and not kwargs:  # Python is quicker without the stars
            return self._forward(args[0], args[1])
        return self._forward(*args, **kwargs)

    def read(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call under `vmap`, which Dynamo cannot enter."""
        return self.call(function, args, kwargs, may_capture=False)

    def _forward(self, sequence: nn.Module, input: Any) -> Any:
        plan = self._plans.get(sequence.training)
        if plan is None or not plan.describes(sequence):
            if plan is not None:
                self._plans = {}  # the other mode's plan may hold on to layers that are gone
            plan = self._plans[sequence.training] = Plan(sequence)
        if listener.notes is not None:
            for each in plan.notes:
                note(*each)
        for step in plan.steps:
            input = step(input)
        return input

    def for_replica(self) -> Reader:
        return Reader(self.captures)
