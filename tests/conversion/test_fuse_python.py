"""Awkward but ordinary Python means the same with `fuse` as without.

Each scenario takes the converter, builds and uses a model, and returns what a user would see.

PYTEST_DONT_REWRITE: the forwards' `assert` statements must be Python's own.
"""

import abc
import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import os
import random
import sys
import threading
import time
import traceback
import types
import typing
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from conversion_support import mlp, net, rows
from torch import nn
from torch.utils._pytree import tree_flatten

import fusedlinear as fl
from fusedlinear.integration.dispatch import record

SCENARIOS = []


def scenario(function=None, *, fuses=True):
    """With `fuses`, the scenario must also make a fused call."""
    if function is None:
        return functools.partial(scenario, fuses=fuses)
    SCENARIOS.append(pytest.param(function, fuses, id=function.__name__))
    return function


may_be_left_alone = scenario(fuses=False)


def assert_same_with_fuse(use):
    """Returns whether anything was fused."""
    seen = []
    for convert in (lambda model: model, fl.fuse):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        with record() as calls:
            seen.append(tree_flatten((use(convert), random.random(), torch.rand(()))))
    (expected, expected_layout), (got, layout) = seen
    assert layout == expected_layout
    for ours, theirs in zip(got, expected, strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, (torch.Tensor, float)):
            torch.testing.assert_close(ours, theirs)
            assert getattr(ours, "requires_grad", None) == getattr(theirs, "requires_grad", None)
        else:
            assert ours == theirs, (ours, theirs)
    return bool(calls)


def thrice(model, *args, **kwargs):
    return [model(rows(), *args, **kwargs) for _ in range(3)]


class Block(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.b(self.a(x).relu())


# Classes


@scenario
def first_base_with_slots(convert):
    class Abstract(abc.ABC, Block):
        pass

    class Generic(typing.Generic[typing.TypeVar("T")], Block):
        pass

    return convert(nn.Sequential(Abstract(), Generic(), nn.ReLU(), nn.Linear(4, 2)))(rows())


@scenario
def comparison_of_types(convert):
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x) if type(layer) == Block else layer(x)  # noqa: E721
        return x

    return convert(net(forward, layers=nn.ModuleList([Block(), nn.Linear(4, 4), Block()])))(rows())


@may_be_left_alone
def counter_on_the_class(convert):
    class Counting(Block):
        step = 0

        def forward(self, x):
            type(self).step += 1
            return super().forward(x) * self.step

    model = convert(Counting())
    seen = thrice(model), Counting.step
    Counting.step = 0
    return seen, model.step


@scenario
def super_of_the_own_class(convert):
    class Longer(Block):
        def forward(self, x):
            return self.a(super(self.__class__, self).forward(x)).relu()

    return convert(Longer())(rows())


@scenario
def hasattr_and_getattr_on_children(convert):
    def forward(self, x):
        extra = 0
        for layer in self.layers:
            x = layer(x)
            if hasattr(layer, "kl"):
                extra = extra + layer.kl
        return x + extra + getattr(self.layers[2], "aux_loss", 0.0)

    model = convert(net(forward, layers=nn.ModuleList([Block(), nn.ReLU(), nn.BatchNorm1d(4)])))
    first = model(rows())
    model.layers[0].kl = rows()
    second = model(rows())
    model.layers[2].aux_loss = 2.0
    return first, second, model(rows())


@scenario
def forward_bound_again_as_by_a_mixed_precision_wrapper(convert):
    model = convert(Block())
    model.forward = types.MethodType(torch.no_grad()(model.forward.__func__), model)
    return model(rows())


@scenario
def the_self_of_a_bound_method(convert):
    model = convert(Block())
    return model(rows()), list(model.forward.__self__.parameters()), model.forward.__self__.training


@scenario
def weight_kept_as_a_buffer(convert):
    model = convert(mlp())
    first, weight = model(rows()), model[0].weight.detach()
    del model[0].weight
    model[0].register_buffer("weight", weight * 2)
    second = model(rows())
    model[0].weight = weight * 3
    return first, second, model(rows())


# Identity and containers


class Settings(typing.NamedTuple):
    norm: object = None
    mask: object = None


@scenario
def is_none_on_fields_and_properties(convert):
    class Configured(Block):
        causal = property(lambda self: self.settings.mask)
        norm_bias = property(lambda self: self.norm.bias)

        def forward(self, x, options):
            y = self.norm(super().forward(x))
            y = F.normalize(y) if self.settings.norm is not None else y
            y = y.clamp(-0.1, 0.1) if options.clip is True else y
            y = y if self.causal is None else y.cumsum(0)
            return y if self.norm_bias is None else y * 2

    model = convert(Configured(settings=Settings(), norm=nn.LayerNorm(4, bias=False)))
    first = model(rows(), argparse.Namespace(clip=True))
    model.settings = Settings(1, 1)
    return first, model(rows(), argparse.Namespace(clip=False))


@scenario
def item_is_true(convert):
    def forward(self, x):
        y = self.a(x).relu()
        return torch.nan_to_num(y) if torch.isnan(y).any().item() is True else y

    model = convert(net(forward))
    return model(rows() * torch.nan), model(rows())


@scenario
def order_and_type_of_a_set(convert):
    def forward(self, x):
        h = self.a(x).tanh()
        return torch.cat([h * scale for scale in self.scales], 1) * isinstance(self.scales, (list, set))

    model = convert(net(forward, scales={1, 2, 4, 8, 16, 32}))
    first = model(rows())
    model.scales.remove(4), model.scales.add(3)
    return first, model(rows())


@may_be_left_alone
def order_of_a_set_made_in_the_forward(convert):
    return convert(net(lambda s, x: torch.cat([s.a(x).tanh() * k for k in {32, 1, 8, 2}])))(rows())


@scenario
def order_of_a_dict(convert):
    model = convert(net(lambda s, x, parts: s.a(x).relu() @ torch.cat(list(parts.values()), 1)))
    first, second = rows(4, 1), rows(4, 1)
    return model(rows(), {"a": first, "b": second}), model(rows(), {"b": second, "a": first})


@scenario
def one_tensor_as_two_arguments(convert):
    model, x = convert(net(lambda s, x, y: s.a(x).relu() + (x is y))), rows()
    return model(x, x), model(x, x.clone()), model(x, x)


@scenario
def weights_tied_after_the_first_call(convert):
    model = convert(net(lambda s, x: s.a(x).relu() + (s.a.weight is s.b.weight)))
    first = model(rows())
    model.b.weight = model.a.weight
    return first, model(rows())


@scenario
def numbers_of_each_type(convert):
    model = convert(net(lambda s, x, k: (s.a(x).relu() * k, torch.arange(3) * k, k // 2, k % 3, k + 1)))
    return [model(rows(), k) for k in (1, True, 2, -7, 1.0, 0.1, -7.5, np.float32(2), np.int64(3))]


@scenario
def minus_zero(convert):
    model = convert(net(lambda s, x: (s.a(x).relu() + 1) / s.scale, scale=0.0))
    return [model(rows()) for model.scale in (0.0, -0.0, 0.0, -0.0)]


@scenario
def arithmetic_on_numbers_that_change(convert):
    def forward(self, x, step, t):
        return self.a(x).relu() * min(1.0, step / 3) + round(t) + int(t), t**2, divmod(step, 2), f"{step}"

    model = convert(net(forward))
    return [model(rows(), step, step + 0.5) for step in range(-2, 5)]


@scenario
def dataclass_as_a_result(convert):
    @dataclasses.dataclass
    class Result:
        y: torch.Tensor
        extras: list = dataclasses.field(default_factory=list)

    results = thrice(convert(net(lambda s, x: Result(s.a(x).relu()))))
    return [each.y for each in results], results[1].extras is results[2].extras


# State outside tensors


def noisy(draw):
    """A scenario whose forward adds `draw()`, where `draw` is made afresh by the given function."""
    return lambda convert: thrice(convert(net(lambda s, x: s.a(x).tanh() + s.draw(), draw=draw())))


class Noise(enum.Enum):
    GAUSS = 1

    def draw(self):
        return torch.randn(()).item()


class Cached:
    @functools.lru_cache  # noqa: B019
    def method(self):
        return torch.randn(4)

    @functools.cached_property
    def value(self):
        return torch.randn(4)


def marked_constant():
    return random.gauss(0, 1)


SOURCES = {
    "enum method": lambda: Noise.GAUSS.draw,
    "random": lambda: lambda: random.random(),
    "random, in order": lambda: lambda: random.gauss(0, 1) + 2 * random.random() + 3 * random.randint(0, 9),
    "random.sample": lambda: lambda: random.sample(range(100), 2)[0],
    "own generator": lambda: lambda generator=random.Random(1): generator.random(),  # noqa: B008
    "numpy": lambda: lambda: np.random.rand(),
    "torch generator": lambda: functools.partial(torch.randn, 4, generator=torch.Generator().manual_seed(1)),
    "manual_seed": lambda: lambda: torch.manual_seed(3) and torch.randn(4),
    "lru_cache": lambda: functools.lru_cache(lambda: torch.randn(4)),
    "cached method": lambda: lambda cached=Cached(): cached.method(),  # noqa: B008
    "cached_property": lambda: lambda cached=Cached(): cached.value,  # noqa: B008
    "marked constant": lambda: torch.compiler.assume_constant_result(marked_constant),
    "counter": lambda: lambda counter=itertools.count(): next(counter),  # noqa: B008
    "cycle": lambda: lambda values=itertools.cycle([1, 2]): next(values),  # noqa: B008
    "iterator": lambda: lambda values=iter([1, 2, 3]): next(values),  # noqa: B008
    "range iterator": lambda: lambda values=iter(range(9)): next(values),  # noqa: B008
    "tuple iterator": lambda: lambda values=iter((1, 2, 3)): next(values),  # noqa: B008
    "generator": lambda: lambda values=(k for k in range(9)): next(values),
    "deque": lambda: lambda values=collections.deque([1, 2, 3]): values.popleft(),
    "bounded deque": lambda: lambda last=collections.deque(maxlen=2): last.append(1) or len(last),
    "defaultdict": lambda: lambda seen=collections.defaultdict(int): seen[len(seen)] + len(seen),
    "array": lambda: lambda total=np.zeros(1): float(total.__iadd__(1)[0]),  # noqa: B008
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_what_differs_from_call_to_call_still_does_and_what_is_cached_stays_so(source):
    assert_same_with_fuse(noisy(source))


@may_be_left_alone
def clock(convert):
    stamps = [
        stamp for _, stamp in thrice(convert(net(lambda s, x: (s.a(x).relu(), time.perf_counter_ns()))))
    ]
    return len(set(stamps))


@may_be_left_alone
def environment_context_variable_and_thread_local(convert):
    variable, local = contextvars.ContextVar("scale", default=1), threading.local()
    reads = [lambda: len(os.getenv("SCALE", "")), lambda: "SCALE" in os.environ]
    reads += [lambda: len(os.environ.get("SCALE", "")), variable.get, lambda: getattr(local, "scale", 1)]
    models = [convert(net(lambda s, x: s.a(x).relu() * s.read(), read=read)) for read in reads]
    first = [model(rows()) for model in models]
    variable.set(2)
    local.scale = 3
    with mock.patch.dict(os.environ, SCALE="long"):
        return first, [model(rows()) for model in models]


@scenario
def list_on_the_class(convert):
    class Base(Block):
        losses: typing.ClassVar = []

    class Router(Base):
        def forward(self, x):
            self.losses.append(x.square().mean())
            return x

    class Outer(Base):
        def forward(self, x):
            return self.router(super().forward(x)), sum(self.losses)

    model = convert(Outer(router=Router()))
    return [Base.losses.clear() or model(rows()) for _ in range(3)]


CONTEXT = types.SimpleNamespace(scale=0.0)


@may_be_left_alone
def global_object_that_is_also_an_attribute(convert):
    def observe(self, x):
        CONTEXT.scale = x.abs().max().item()
        return x

    CONTEXT.scale = 0.0
    model = net(
        lambda s, x: s.observer(s.a(x).relu()) * s.context.scale, observer=net(observe), context=CONTEXT
    )
    return thrice(convert(model))


@scenario
def second_hook_on_a_hooked_child(convert):
    model = convert(net(lambda s, x: s.norm(s.a(x).relu()) + s.kept, norm=nn.LayerNorm(4), kept=rows()))
    model.norm.register_forward_hook(lambda *_: None)
    model(rows())
    model.norm.register_forward_hook(lambda _, __, y: setattr(model, "kept", y))
    return thrice(model)


@may_be_left_alone
def callback(convert):
    def forward(self, x, report):
        y = self.a(x).relu()
        report(y)
        return y * self.scale

    model = convert(net(forward, scale=1.0))
    return thrice(model, lambda y: setattr(model, "scale", y.abs().max().item()))


def test_a_list_that_a_collective_fills(process_group):
    def forward(self, x):
        sizes = [0]
        dist.all_gather_object(sizes, x.shape[0])
        return self.a(x).tanh() * sum(sizes)

    assert_same_with_fuse(lambda convert: convert(net(forward))(rows()))


@may_be_left_alone
def one_object_under_two_names(convert):
    def forward(self, x, state, other):
        state["count"] += 1
        self.settings.count += 1
        return self.a(x).relu() * other["count"] * self.child.settings.count

    first, second = ({"count": 0} for _ in range(2))
    model = convert(net(forward, settings=types.SimpleNamespace(count=0), child=Block()))
    model.child.settings = types.SimpleNamespace(count=0)
    apart = thrice(model, first, second)
    model.child.settings = model.settings
    return apart, thrice(model, first, first)


@may_be_left_alone
def objects_that_become_one_and_change_no_guarded_value(convert):
    def forward(self, x, written, read):
        written.append(1)
        return self.a(x).relu() * len(read)

    model, both = convert(net(forward)), []
    return model(rows(), [], []), model(rows(), both, both), model(rows(), [], [])


@may_be_left_alone
def child_that_becomes_shared(convert):
    def remember(self, x):
        self.last = self.a(x).relu()
        return self.last

    class Remembers(Block):
        forward = remember

    model = net(lambda s, x: s.first(x) + s.second.last, first=Remembers(), second=Remembers())
    model.first.last, model.second.last = rows(), rows()
    apart = convert(model)(rows())
    model.second = model.first
    return apart, model(rows())


@may_be_left_alone
def objects_compared_by_identity(convert):
    model = convert(net(lambda s, x, layer: s.a(x).relu() + (layer is s.b)))
    return [model(rows(), layer) for layer in (model.c, model.b, model.c)]


@may_be_left_alone
def attribute_written_through_the_dict(convert):
    def forward(self, x):
        self.__dict__["count"] += 1
        return self.a(x).relu() * self.count, sorted(vars(self))

    return thrice(convert(net(forward, count=0)))


@may_be_left_alone
def attributes_of_tensors(convert):
    def forward(self, x):
        y = self.a(x).relu() * getattr(self.a.weight, "scale", 1)
        y.label = "hidden"
        return y

    model = convert(net(forward))
    results = [model(rows())]
    results += [model(rows()) for model.a.weight.scale in (2, 3)]
    return results, [y.label for y in results]


@may_be_left_alone
def gradient_of_a_parameter(convert):
    model = convert(net(lambda s, x: s.a(x).relu() + (0 if s.a.bias.grad is None else s.a.bias.grad)))
    results = [model(rows())]
    results[0].sum().backward()
    results.append(model(rows()))
    model.zero_grad()
    return results, model(rows())


@may_be_left_alone
def arrays_and_scalars_edited_in_place(convert):
    def forward(self, x):
        return self.a(x).relu() * torch.tensor(self.array).float() * self.scalar + self.values[0]

    model = convert(net(forward, array=np.ones(4), scalar=torch.tensor(1.0), values=[1.0]))
    first = model(rows())
    model.array += 1
    model.scalar += 1
    model.values[0] = 3.0
    return first, model(rows())


@may_be_left_alone
def constant_tensor_edited_by_the_caller(convert):
    model = convert(net(lambda s, x: (s.a(x).relu(), torch.tensor([1.0]), torch.tensor(2), [])))
    _, vector, scalar, items = model(rows())
    vector += 1
    scalar += 1
    items.append(1)
    return model(rows())


@may_be_left_alone
def method_of_a_helper_object_replaced(convert):
    class Scaler:
        def apply(self, x):
            return x * 2

        __call__ = apply

    model = convert(net(lambda s, x: s.scaler(s.scaler.apply(s.a(x).relu())), scaler=Scaler()))
    results = [model(rows())]
    for name in ("apply", "__call__"):
        setattr(Scaler, name, lambda self, x: x + 1)
        results.append(model(rows()))
    model.scaler.apply = torch.neg
    return results, model(rows())


@may_be_left_alone
def parameters_listed_in_the_forward(convert):
    model = convert(net(lambda s, x: s.a(x).relu() + sum(p.sum() for p in s.parameters() if p.requires_grad)))
    results = [model(rows())]
    model.extra = nn.Linear(2, 2)
    results.append(model(rows()))
    model.b.requires_grad_(False)
    return results, model(rows())


@may_be_left_alone
def sizes_and_strides_that_vary(convert):
    def forward(self, x):
        h = self.a(x).relu()
        return h[: len(x) // 2], h.squeeze(), x.is_contiguous(), x.storage_offset(), x.shape, len(x) ** 0.5

    model = convert(net(forward))
    return [model(x) for x in (rows(2, 4), rows(3, 4), rows(4, 4)[1:], rows(4, 3).T, rows(1, 4), rows(0, 4))]


@may_be_left_alone
def offset_of_a_slice(convert):
    model = convert(net(lambda s, x: (s.a(x).relu(), x.storage_offset(), x.is_leaf, x.grad_fn is None)))
    leaf = rows(9, 4).requires_grad_()
    return model(leaf[:5]), model(leaf[4:]), model(rows().requires_grad_())


@may_be_left_alone
def input_edited_in_place(convert):
    def forward(self, x):
        x.unsqueeze_(0).mul_(2)
        return self.a(x).relu(), x

    model, inputs = convert(net(forward)), [rows() for _ in range(3)]
    return [(model(x)[1] is x, x) for x in inputs]


@may_be_left_alone
def derivative_by_an_input_that_the_forward_marks(convert):
    def forward(self, x):
        x.requires_grad_(True)
        u = self.b(self.a(x).tanh())
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0]

    model, x = convert(net(forward)), rows()
    sum([model(x), model(x), *thrice(model)]).sum().backward()
    return x.requires_grad, x.grad, model.a.weight.grad


@may_be_left_alone
def mode_switched_and_weights_frozen_in_the_forward(convert):
    def forward(self, x):
        self.drop.train(not self.drop.training)
        self.b.weight.requires_grad = not self.b.weight.requires_grad
        return self.b(self.drop(self.a(x).relu()))

    model = convert(net(forward, drop=nn.Dropout()))
    return thrice(model), model.drop.training, model.b.weight.requires_grad


@may_be_left_alone
def hook_that_removes_itself(convert):
    model = convert(Block())
    handle = model.a.register_forward_hook(lambda _, __, y: handle.remove() or -y)
    return thrice(model)


# Code that changes


def doubled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


def edit_in_place(function):
    """As a notebook's autoreload does."""
    function.__code__ = (lambda self, x: self.a(x).tanh() + x).__code__


def shift(x, by=1):
    return x + by


def layered():
    """A model of new classes, which a test may edit."""

    class Child(Block):
        scale = 1
        offset = property(lambda self: 1)

        def finish(self, x):
            return shift(x)

        def forward(self, x):
            return self.finish(self.act(self.b(F.gelu(self.a(x).relu())))) * self.scale + self.offset

    class Parent(Block):
        def forward(self, x):
            return torch.cos(self.a(self.child(x)).sigmoid()).exp()

    return Parent(child=Child(act=nn.Tanh()))


EDITS = {
    "forward, in place": lambda patch, m: edit_in_place(type(m).forward),
    "child's forward, in place": lambda patch, m: edit_in_place(type(m.child).forward),
    "helper method, in place": lambda patch, m: edit_in_place(type(m.child).finish),
    "forward": lambda patch, m: patch(type(m), "forward", doubled(type(m).forward)),
    "child's forward": lambda patch, m: patch(type(m.child), "forward", Block.forward),
    "child's class": lambda patch, m: setattr(m.child, "__class__", Block),
    "forward of one child": lambda patch, m: setattr(m.child, "forward", doubled(m.child.forward)),
    "forward of one layer": lambda patch, m: setattr(m.a, "forward", doubled(m.a.forward)),
    "helper method": lambda patch, m: patch(type(m.child), "finish", lambda self, x: -x),
    "helper of one child": lambda patch, m: setattr(m.child, "finish", torch.neg),
    "class attribute": lambda patch, m: patch(type(m.child), "scale", 2),
    "class attribute, shadowed": lambda patch, m: setattr(m.child, "scale", 2),
    "property": lambda patch, m: patch(type(m.child), "offset", property(lambda self: 2)),
    "global function": lambda patch, m: patch(sys.modules[__name__], "shift", torch.neg),
    "default argument": lambda patch, m: patch(shift, "__defaults__", (2,)),
    "weight, shadowed": lambda patch, m: vars(m.a).update(weight=rows(4, 4)),
    "child, shadowed": lambda patch, m: vars(m.child).update(act=nn.Sigmoid()),
    "F.linear": lambda patch, m: patch(F, "linear", doubled(F.linear)),
    "F.gelu": lambda patch, m: patch(F, "gelu", torch.abs),
    "torch.tanh": lambda patch, m: patch(torch, "tanh", torch.abs),
    "torch.cos": lambda patch, m: patch(torch, "cos", torch.sin),
    "Tensor.sigmoid": lambda patch, m: patch(torch.Tensor, "sigmoid", doubled(torch.abs)),
    "Tensor.exp": lambda patch, m: patch(torch.Tensor, "exp", doubled(torch.abs)),
    "Linear.__call__": lambda patch, m: patch(nn.Linear, "__call__", doubled(nn.Linear.__call__)),
    "Module._call_impl": lambda patch, m: patch(nn.Module, "_call_impl", doubled(nn.Module._call_impl)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_code_that_is_edited_after_a_capture_is_followed(edit):
    def use(convert):
        model, x = convert(layered()), rows()
        before = model(x)
        with contextlib.ExitStack() as patches:
            edit(lambda *args: patches.enter_context(mock.patch.object(*args)), model)
            after = model(x)
        assert not torch.equal(before, after)
        return before, after, model(x)

    assert assert_same_with_fuse(use)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "make", [mlp, lambda: net(lambda s, x: s.body(x), body=mlp())], ids=["read", "traced"]
)
@pytest.mark.parametrize(
    ("owner", "name"), [(F, "linear"), (F, "relu"), (torch, "relu"), (nn.Linear, "__call__")]
)
def test_a_patch_on_torch_is_applied_once(owner, name, make, when):
    def use(convert):
        model = convert(make())
        first = model(rows()) if when == "after" else None
        with mock.patch.object(owner, name, doubled(getattr(owner, name))):
            patched = model(rows())
        return first, patched, model(rows())

    assert_same_with_fuse(use)


@may_be_left_alone
def decorated_forward_edited_in_place(convert):
    model = convert(net(torch.no_grad()(lambda self, x: self.a(x).relu())))
    first = model(rows())
    edit_in_place(type(model).forward.__wrapped__)
    return first, model(rows())


# Autograd and modes


@may_be_left_alone
def tensor_subclass(convert):
    class Halving(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result / 2 if function is F.linear else result

    models = convert(Block()), convert(mlp())
    results = [model(x) for model in models for x in (rows(), rows().as_subclass(Halving))]
    return [(type(y).__name__, y.as_subclass(torch.Tensor)) for y in results]


@may_be_left_alone
def range_for_the_profiler(convert):
    def forward(self, x):
        with torch.profiler.record_function("block"):
            return self.a(x).relu()

    model = convert(net(forward))
    model(rows())
    with torch.autograd.profiler.profile() as profile:
        model(rows())
    return [event.name for event in profile.function_events].count("block")


@may_be_left_alone
def hooks_on_tensors_and_retained_gradients(convert):
    def hooks(self, x):
        h = self.a(x)
        h.register_hook(lambda grad: self.seen.append(grad) or grad * 2)
        return self.b(h.relu())

    def retains(self, x):
        self.kept = self.a(x).relu()
        self.kept.retain_grad()
        return self.b(self.kept)

    first, second = convert(net(hooks, seen=[])), convert(net(retains))
    sum(thrice(first) + thrice(second)).sum().backward()
    return first.seen, first.a.weight.grad, second.kept.grad


@may_be_left_alone
def backward_hook_on_a_layer(convert):
    model, seen = convert(Block()), []
    model(rows())
    model.b.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs))
    model(rows()).sum().backward()
    return seen


@may_be_left_alone
def autograd_function(convert):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: -grad)

    model = convert(net(lambda s, x: s.b(Reverse.apply(s.a(x).tanh())).tanh()))
    model(rows()).sum().backward()
    with torch.no_grad():
        return model.a.weight.grad, model(rows())


@may_be_left_alone
def edits_through_data(convert):
    def forward(self, x):
        y = self.a(x).relu()
        self.a.weight.data.mul_(0.5)
        self.b.weight.data = self.b.weight.data * 2
        return self.b(y).tanh()

    model = convert(net(forward))
    sum(thrice(model)).sum().backward()
    return list(model.parameters()), model.a.weight.grad, model.b.weight.grad


@may_be_left_alone
def parameter_made_at_the_first_call(convert):
    def forward(self, x):
        if self.late is None:
            self.late = nn.Linear(4, 4)
            self.register_buffer("first", x.mean(0))
        return self.late(self.a(x).relu()) + self.first

    model = convert(net(forward, late=None))
    return thrice(model), model.state_dict()


@scenario
def modes_of_the_caller(convert):
    def forward(self, x):
        flags = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.compiler.is_compiling()
        return self.a(x).relu(), torch.ones(1), torch.get_default_dtype(), flags

    model, x, seen = convert(net(forward)), rows(), []
    for mode in (contextlib.nullcontext(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            seen.append(model(x))
    with torch.device("meta"):
        seen.append(model(x)[1].device)
    torch.set_default_dtype(torch.float64)
    try:
        return seen, model(x)
    finally:
        torch.set_default_dtype(torch.float32)


@scenario
def inference_mode_is_not_no_grad(convert):
    model, x = convert(net(lambda s, x: (s.a(x).relu(), torch.is_inference_mode_enabled()))), rows()
    with torch.no_grad():
        first = model(x)
    with torch.inference_mode():
        return first, model(x), convert(mlp())(x)


@may_be_left_alone
def mode_blocks_around_a_branch_on_a_value(convert):
    def forward(self, x, mode):
        with mode():
            h = self.a(x).relu()
            if h.sum() > 0:
                h = self.b(h).tanh()
        return h, self.c(x).relu(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    modes = torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")
    return [thrice(convert(net(forward)), mode) for mode in modes]


@scenario
def decorated_forward(convert):
    return thrice(convert(net(torch.no_grad()(lambda s, x: s.a(x).relu()))))


@scenario
def closure_after_a_branch_on_a_value(convert):
    class Checked(Block):
        def forward(self, x):
            scale, x = x.shape[0], self.b(x).relu()
            assert x.isfinite().all()
            return [super().forward(x), *[self.a(x).tanh() * scale * k for k in (1, 2)]]

    model = convert(Checked())
    return [model(rows(count, 4)) for count in (2, 3, 4)], copy.deepcopy(model)(rows())


@may_be_left_alone
def warnings_and_logs(convert):
    def forward(self, x):
        h = self.a(x).relu()
        logger.warning("%d rows", len(x))
        warnings.warn("careful", stacklevel=1)
        return h

    logger, records = logging.Logger("model"), []
    logger.addHandler(handler := logging.Handler())
    handler.emit = records.append
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        thrice(convert(net(forward)))
    return [(str(each.message), each.lineno) for each in caught], [each.getMessage() for each in records]


# Errors and debuggers


def failure_of(call):
    """The error's type and message, and the lines of this file in its traceback."""
    with pytest.raises(Exception) as raised:
        call()
    frames = traceback.extract_tb(raised.tb)
    return raised.type, str(raised.value), [frame.line for frame in frames if frame.filename == __file__]


@scenario
def errors_of_shapes_values_and_asserts(convert):
    def forward(self, x, index, divisor):
        assert x.dim() == 2, "a matrix, please"
        self.calls += 1
        return self.a(x).relu()[index] * (1 / divisor)

    model, good, bad = convert(net(forward, calls=0)), torch.tensor([0]), torch.tensor([9])
    results = [model(rows(), good, divisor) for divisor in (2, 3)]
    calls = [(rows(4), good, 2), (rows(5, 3), good, 2), (rows(), bad, 2), (rows(), good, 0), (rows(),)]
    return results, [failure_of(lambda: model(*args)) for args in calls], model.calls  # noqa: B023


@may_be_left_alone
def handler_of_an_error_that_depends_on_values(convert):
    def forward(self, x, index):
        self.total.data.add_(1)
        h = F.dropout(self.a(x).relu())
        try:
            return h[index]
        except IndexError:
            return -h

    model = convert(net(forward, total=nn.Buffer(torch.zeros(1))))
    return [model(rows(), torch.tensor([index])) for index in (0, 9)], model.total


WRITES = {
    "in place": lambda s, x: s.total.add_(1),
    "data": lambda s, x: s.total.data.add_(1),
    "item": lambda s, x: s.total.__setitem__(0, s.total[0] + 1),
    "out": lambda s, x: torch.add(s.total, 1, out=s.total),
    "statistics": lambda s, x: F.batch_norm(x, s.total, torch.ones(4), training=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_before_an_error_happens_once_and_the_users_line_is_shown(write):
    def forward(self, x, index):
        write(self, x)
        return self.a(x).relu()[index]

    def use(convert):
        model = convert(net(forward, total=nn.Buffer(torch.zeros(4))))
        with pytest.raises(IndexError) as raised:
            model(rows(), torch.tensor([9]))
        assert "return self.a(x).relu()[index]" in "".join(traceback.format_exception(raised.value))
        return model.total

    assert_same_with_fuse(use)


@scenario
def line_breakpoint(convert):
    def tracer(frame, event, argument):
        if frame.f_code is Block.forward.__code__:
            seen.append(frame.f_locals["x"])

    model, seen, previous = convert(Block()), [], sys.gettrace()
    model(rows())
    sys.settrace(tracer)
    try:
        return model(rows()), seen
    finally:
        sys.settrace(previous)


@may_be_left_alone
def variables_at_a_breakpoint(convert):
    def peek():
        frame = sys._getframe(1)
        seen.append((frame.f_code.co_name, sorted(frame.f_locals)))

    def calls_a_helper(self, x):
        h = self.a(x)
        g = h.relu()
        peek()
        return self.b(g)

    def branches_first(self, x):
        h = self.a(x)
        g = h.relu()
        if g.sum() > 0:
            breakpoint()
        return self.b(g)

    seen = []
    with mock.patch.object(sys, "breakpointhook", peek):
        return [convert(net(forward))(rows()) for forward in (calls_a_helper, branches_first)], seen


@pytest.mark.parametrize(("use", "fuses"), SCENARIOS)
def test_scenario(use, fuses):
    fused = assert_same_with_fuse(use)
    assert fused or not fuses
