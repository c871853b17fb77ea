"""A Sequential's forward, with each run of stock layers and activations as one fused call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import getitem
from typing import Any

from torch import Tensor, nn

from fusedlinear.activations import IDENTITY, TABLE, Activation, recognise
from fusedlinear.checks import is_valid
from fusedlinear.conversion import stock
from fusedlinear.conversion.notes import ACTIVE_DROPOUT, NOTHING_FOLLOWS, listener, note
from fusedlinear.conversion.private import (
    CALL_IMPLEMENTATION,
    children,
    dict_version,
    hook_tables,
    tensor_tables,
)
from fusedlinear.dispatch import run_for_fuse
from fusedlinear.owner import owner_of
from fusedlinear.spec import Spec

Step = Callable[[Any], Any]  # a module, or a run of them

FORWARD = nn.Sequential.forward
_ITER = nn.Sequential.__iter__
SLOTS = ("weight", "bias")
DROPOUTS: dict[type, str] = {nn.Dropout: "dropout", nn.AlphaDropout: "alpha_dropout"}
SOFTMAXES = {kind.module: Activation(name) for name, kind in TABLE.items() if not kind.elementwise}
FUSABLE = frozenset((nn.Linear, *DROPOUTS, *(kind.module for kind in TABLE.values() if kind.module)))


def is_plain_sequential(cls: type) -> bool:
    return getattr(cls, "forward", None) is FORWARD and cls.__iter__ is _ITER  # type: ignore[attr-defined]


def _obstacle(module: nn.Module) -> str | None:
    """Why a module of a stock class has to be called, or None."""
    if any(hook_tables(module)):
        return "it has a hook"
    return "its forward has been replaced" if "forward" in vars(module).keys() else None  # noqa: SIM118


def _is_transparent(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but call its children in turn."""
    cls, owner = type(module), owner_of(module)
    if not is_plain_sequential(cls) or _obstacle(module) or not stock.class_bindings([cls]).are_stock():
        return False
    if getattr(cls, CALL_IMPLEMENTATION) is not getattr(nn.Module, CALL_IMPLEMENTATION):
        return False
    return owner is None or not isinstance(route := owner.routes.get("forward"), Reader) or not route.captures


def _table_of(layer: nn.Module, name: str) -> dict[str, Any]:
    """Where a weight or a bias is kept. A replica's is an attribute, and a frozen one may be a buffer."""
    return next((table for table in tensor_tables(layer) if name in table), vars(layer))


def _call_each(steps: Iterable[Step], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


class Guard:
    """Tells whether some modules are as they were: their classes, attributes, parameters and hooks."""

    def __init__(self, modules: Sequence[nn.Module], bindings: stock.Bindings) -> None:
        self._modules, self._bindings = modules, bindings
        self._classes = list(map(type, modules))
        stock_modules = [each for each in modules if type(each) in FUSABLE or isinstance(each, nn.Sequential)]
        # Those that are called anyway may change freely: pruning sets a new weight at every call.
        self._obstructed = [each for each in stock_modules if _obstacle(each)]
        free = [each for each in stock_modules if not _obstacle(each)]
        self._hooks = [table for each in free for table in hook_tables(each)]
        self._attributes = list(map(vars, free))
        layers = [each for each in free if type(each) is nn.Linear]
        self._slots = [(_table_of(layer, name), name) for layer in layers for name in SLOTS]
        tables = (*self._attributes, *(table for table, _ in self._slots))
        self._tables = list({id(table): table for table in tables}.values())
        self._versions = list(map(dict_version, self._tables))
        self._contents = self._read()
        # Kept so that their ids are not reused. A tensor's may be, since each call reads it afresh.
        self._values = [
            v for each in self._attributes for v in dict.values(each) if not isinstance(v, Tensor)
        ]

    def _read(self) -> list[object]:
        return [
            *chain.from_iterable(map(dict.keys, self._attributes)),
            *map(id, chain.from_iterable(map(dict.values, self._attributes))),
            *[(name in table, table.get(name) is None) for table, name in self._slots],
        ]

    def holds(self) -> bool:
        if (versions := list(map(dict_version, self._tables))) != self._versions:
            if self._read() != self._contents:  # a change may have been undone, as by `eval()` and `train()`
                return False
            self._versions = versions
        return (
            not any(self._hooks)
            and list(map(type, self._modules)) == self._classes
            and (not self._obstructed or all(map(_obstacle, self._obstructed)))
            and self._bindings.hold()
        )


class Run:
    """Adjacent modules that one fused call replaces."""

    def __init__(self, modules: list[nn.Module], activations: list[Activation], rank: int | None) -> None:
        """A softmax that counts its axis from the front is over the last one only at this `rank`."""
        self.modules, self._rank = modules, rank
        self.layers = [each for each in modules if isinstance(each, nn.Linear)]
        self._spec = Spec(tuple(activations), tuple(layer.bias is not None for layer in self.layers))
        slots = [(layer, name) for layer in self.layers for name in SLOTS if getattr(layer, name) is not None]
        self._tables = [_table_of(layer, name) for layer, name in slots]
        self._names = [name for _, name in slots]
        functions = [
            "linear",
            *stock.activation_names(activations),
            *(DROPOUTS.get(type(m), "") for m in modules),
        ]
        self.bindings = stock.class_bindings(map(type, modules)) + stock.function_bindings(functions)
        if rank is not None:
            softmax = next(at for at, each in enumerate(modules) if type(each) in SOFTMAXES)
            before = Run(modules[:softmax], [*activations[:-1], IDENTITY], None)
            self._at_other_ranks: Sequence[Step] = [before, *modules[softmax:]] if before.gains else modules

    @property
    def gains(self) -> bool:
        """torch already adds a lone layer's bias inside its product."""
        return self._spec.activations != (IDENTITY,)

    def __call__(self, x: Any) -> Any:
        params = list(map(getitem, self._tables, self._names))
        if self._rank is not None and not (isinstance(x, Tensor) and x.dim() == self._rank):
            return _call_each(self._at_other_ranks, x)
        try:
            return run_for_fuse(self._spec, x, params)
        except Exception:
            if is_valid(self._spec, x, params):
                raise
        # torch takes more than our functions do, such as integers, and has its own errors for the rest.
        return _call_each(self.modules, x)


def _activation(module: nn.Module) -> Activation | None:
    """What `module` computes, if it is a stock activation. One that hands back its input is the identity."""
    cls = type(module)
    if cls not in FUSABLE or _obstacle(module):
        return None
    if cls in DROPOUTS:
        return IDENTITY if not module.training or module.p == 0 else None
    if cls in SOFTMAXES:
        return SOFTMAXES[cls] if isinstance(module.dim, int) and module.dim >= -1 else None
    return recognise(module)


def _longest_run(modules: list[nn.Module], start: int) -> Run | None:
    activations: list[Activation] = []
    stop, rank = start, None
    for stop in range(start, len(modules) + 1):
        module = modules[stop] if stop < len(modules) else nn.Module()
        if type(module) is nn.Linear and not _obstacle(module):
            if activations and not activations[-1].kind.elementwise:
                break
            activations.append(IDENTITY)
        elif not activations or (found := _activation(module)) is None:
            break
        elif found != IDENTITY:
            if activations[-1] != IDENTITY:
                break
            activations[-1] = found
            if not found.kind.elementwise and module.dim != -1:
                rank = vars(module)["dim"] + 1
    return Run(modules[start:stop], activations, rank) if activations else None


def _why_it_ends(following: nn.Module) -> str:
    name = type(following).__name__
    if type(following) in FUSABLE and (obstacle := _obstacle(following)):
        return f"{name} follows, and {obstacle}"
    return ACTIVE_DROPOUT if type(following) in DROPOUTS else f"{name} follows, which does not fuse"


class Plan:
    """The steps of a Sequential's forward. It must not refer to the Sequential itself, which holds it."""

    def __init__(self, sequence: nn.Module) -> None:
        self._children = tuple(children(sequence))
        self._nested: list[tuple[nn.Module, tuple[nn.Module, ...]]] = []
        modules = list(self._flattened(self._children))
        self.steps: list[Step] = []
        self.notes: list[tuple[Any, ...]] = []
        nested = [each for each, _ in self._nested]
        bindings, start = stock.class_bindings(map(type, nested)), 0
        while start < len(modules):
            run = _longest_run(modules, start)
            taken = modules[start : start + 1] if run is None else run.modules
            start += len(taken)
            end = _why_it_ends(modules[start]) if start < len(modules) else None
            if run is not None and run.gains:
                bindings += run.bindings
            if run is not None and run.gains and run.bindings.are_stock():
                # An earlier step may be the user's code, and change what this one stands for.
                self.steps.append(_guarded(run) if self.steps else run.__call__)
                self.notes += [("ends", run.layers[-1], end)] if end else []
                continue
            self.steps += taken
            if run is not None:
                reason = stock.PATCHED if run.gains else end or NOTHING_FOLLOWS
                self.notes += [("alone", layer, reason) for layer in run.layers]
            elif type(taken[0]) is nn.Linear:
                self.notes.append(("alone", taken[0], _obstacle(taken[0])))
        self._guard = Guard([*modules, *nested], bindings)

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


def _guarded(run: Run) -> Step:
    guard = Guard(run.modules, run.bindings)
    return lambda x: run(x) if guard.holds() else _call_each(run.modules, x)


class Reader:
    """Serves the forward of one Sequential. If it holds the user's modules, `captures` gets the first try."""

    def __init__(self, captures: Any = None) -> None:
        self.captures = captures
        self.skips_tiny_inputs = False
        self._plans: dict[bool, Plan] = {}  # by `training`

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is not FORWARD or type(args[0]).__iter__ is not _ITER:
            return function(*args, **kwargs)
        if self.captures is not None:
            return self.captures.call(function, args, kwargs, self._forward)
        if len(args) == 2 and not kwargs:  # Python is quicker without the stars
            return self._forward(args[0], args[1])
        return self._forward(*args, **kwargs)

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
