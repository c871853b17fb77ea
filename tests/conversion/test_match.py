"""The kinds of stage that the matcher finds, where a network ends, and that its twin is the user's code."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from conversion_support import (
    assert_accurate,
    check,
    check_inference,
    describe,
    groups,
    net,
    rows,
    tensors,
    widened,
)
from torch import nn

import fusedlinear as fl
from fusedlinear.conversion.explain import operations
from fusedlinear.integration import dispatch
from fusedlinear.integration.dispatch import record
from fusedlinear.network.graph import Network
from fusedlinear.network.stages.elementwise import FUNCTIONS


def model_of(forward, **members):
    vectors = {name: nn.Parameter(torch.rand(4) + 0.5) for name in ("gain", "shift")}
    return fl.fuse(net(forward, **vectors, **members))


def rms_norm_by_hand(self, x):
    h = self.a(x)
    wide = h.to(torch.float32 if h.dtype != torch.float64 else h.dtype)
    return self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(h)


def film(self, x):
    scale, shift = self.a(x).chunk(2, dim=-1)
    return torch.addcmul(shift, self.b(x)[:, :2], 1 + scale)


def residual_in_place(self, x):
    h = self.a(x)
    h += self.b(x).relu_() * h.sigmoid()
    return h


def encoding(self, x):
    angles = (2 * math.pi * x)[..., None] * self.gain[:2]
    return torch.cat([angles.sin().flatten(-2), angles.cos().reshape(len(x), -1)], -1) @ self.wide


def components(self, x):
    u, v, *_ = self.a(x).unbind(-1)
    return torch.stack([u * v, u.exp()], dim=-1)


def reshaped_rows(self, x):
    h = self.a(x.view(-1, 4)).view(*x.shape).tanh()
    return self.b(h.reshape(-1, 4)).view(x.shape) + x


KINDS = {
    "snake": (
        lambda s, x: (z := s.a(x)) + (s.gain.exp() * z).sin().square() / s.gain.exp(),
        "linear, exp, mul, sin(1), square, exp, div, add",
    ),
    "input scaling": (lambda s, x: s.a((x - s.shift) / (s.gain + 1)), "sub, add, div, linear"),
    "numbers on the left": (
        lambda s, x: 2 ** (1 - s.a(x)) + 1 / (2 + x * x),
        "linear, sub, pow, mul, add, div, add",
    ),
    "keywords": (
        lambda s, x: torch.rsub(s.a(x).clip(min=-1).add(x, alpha=2).sub(other=x, alpha=3), 1),
        "linear, clamp, add_scaled, add_scaled, sub",
    ),
    "where": (lambda s, x: torch.where((z := s.a(x)) > 0, z, 0.1 * z), "linear, mul, gt, where"),
    "where as a method": (lambda s, x: (z := s.a(x)).where(z <= x, x), "linear, le, where"),
    "masks": (lambda s, x: ((z := s.a(x)) * (z > 0)).masked_fill(x < 0, 2.0), "linear, gt, mul, lt, where"),
    "two tensors": (lambda s, x: torch.max(s.a(x), x).lerp(x, 0.25), "linear, maximum, lerp"),
    "layer norm": (lambda s, x: s.b(F.layer_norm(s.a(x), (4,), s.gain)), "linear, layer_norm, linear"),
    "rms norm": (lambda s, x: s.a(F.rms_norm(x, [4], eps=1e-5)), "rms_norm, linear"),
    "rms norm by hand": (rms_norm_by_hand, "linear, pow, mean, add, rsqrt, mul, mul"),
    "layer norm by hand": (
        lambda s, x: ((z := s.a(x)) - z.mean(1, True)) / z.std(dim=-1, unbiased=False, keepdim=True),
        "linear, mean, sub, std, div",
    ),
    "norms": (
        lambda s, x: F.normalize(s.a(x)) * x.norm(dim=-1, keepdim=True),
        "linear, normalize, norm, mul",
    ),
    "no keepdim": (lambda s, x: s.a(x).sum(axis=-1).sigmoid(), "linear, sum, sigmoid"),
    "axis put back": (lambda s, x: (z := s.a(x)) / z.exp().sum(-1)[:, None], "linear, exp, sum, div"),
    "squeezed head": (lambda s, x: s.one(x).squeeze(-1).tanh(), "tanh"),
    "film": (film, "linear, slice, slice, linear, slice, add, addcmul"),
    "skip": (lambda s, x: torch.hstack([x, s.a(x), x, x]) @ s.wide, "linear, cat, linear"),
    "split": (lambda s, x: torch.concat(s.a(x).split([1, 3], 1)[::-1], 1), "linear, slice, slice, cat"),
    "strided slices": (
        lambda s, x: (z := s.a(x))[..., ::2] * z.narrow(1, -2, 2),
        "linear, slice, slice, mul",
    ),
    "components": (components, "linear, slice, slice, mul, exp, cat"),
    "glu": (lambda s, x: F.glu(s.a(x)), "linear, slice, slice, sigmoid, mul"),
    "residual in place": (residual_in_place, "linear, linear, relu, sigmoid, mul, add"),
    "encoding": (encoding, "mul, outer product, sin(1), cos, cat, linear"),
    "siblings": (lambda s, x: (s.a(x).relu(), s.b(x).tanh()), "linear, relu, linear, tanh"),
    "einsum": (lambda s, x: torch.einsum("...i,oi->...o", x, s.a.weight).relu(), "relu"),
    "stacked": (lambda s, x: (x @ s.stack).relu() @ s.stack.mT, "linear, relu, linear"),
    "stacked by einsum": (
        lambda s, x: torch.einsum("ebi,eoi->ebo", torch.einsum("bi,eio->ebo", x, s.stack).tanh(), s.stack),
        "linear, tanh, linear",
    ),
    "stacked by baddbmm": (
        lambda s, x: torch.baddbmm(s.stack[:, :1], x.expand(3, -1, -1), s.stack).tanh(),
        "linear, add, tanh",
    ),
}


def model_of_kind(forward):
    weights = {"wide": nn.Parameter(rows(16, 2)), "stack": nn.Parameter(rows(3, 4, 4))}
    return model_of(forward, one=nn.Linear(4, 1), **weights)


def stays_outside_in_training(forward):
    return not {"chunk", "split", "unbind", "glu", "baddbmm"}.isdisjoint(forward.__code__.co_names)


def training_operations(model, x):
    def step():
        torch.autograd.grad([y.sum() for y in tensors(model(x))], [*model.parameters()], allow_unused=True)

    step()
    return operations.count(step).total()


@pytest.mark.parametrize(("forward", "expected"), KINDS.values(), ids=KINDS)
def test_each_kind_is_one_call_at_any_batch_size(forward, expected):
    model = model_of_kind(forward)
    for count in (5, 7):
        if stays_outside_in_training(forward):
            check(model, rows(count, 4))
            assert check_inference(model, rows(count, 4)) == [expected]
        else:
            assert check(model, rows(count, 4)) == [expected]


@pytest.mark.parametrize("name", [name for name in KINDS if stays_outside_in_training(KINDS[name][0])])
def test_a_training_step_takes_no_more_operations_than_eager(name):
    model = model_of_kind(KINDS[name][0])
    with record():  # or so small a call would run as written
        assert training_operations(model, rows()) <= training_operations(
            fl.unfuse(copy.deepcopy(model)), rows()
        )


def late_residual(self, x, write=False, late=False):
    h = self.b(self.a(x).relu())
    total = h.cumsum(0)
    if write:
        x.add_(1)
    return total, h + (total if late else x)


@pytest.mark.parametrize(
    ("keywords", "moves"), [({}, True), ({"write": True}, False), ({"late": True}, False)]
)
def test_a_late_sum_joins_a_closed_group_only_if_its_operands_are_there(keywords, moves):
    expected = "linear, relu, linear, add" if moves else "relu identity"
    assert check_inference(model_of(late_residual), rows(), **keywords) == [expected]
    if not keywords.get("write"):
        assert check(model_of(late_residual), rows(), **keywords) == [expected]


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_keeps_its_dtypes_under_autocast(name):
    assert_same_under_autocast(model_of_kind(KINDS[name][0]), rows())


def assert_same_under_autocast(model, x):
    plain = fl.unfuse(copy.deepcopy(model))
    with torch.no_grad():
        exact = copy.deepcopy(plain).double()(widened(x))
        with torch.autocast("cpu", torch.bfloat16):
            ours, peer = model(x.clone()), plain(x.clone())
    assert_accurate(tensors(ours), tensors(peer), tensors(exact))


POINTWISE = [name for name in FUNCTIONS if hasattr(torch.Tensor, f"{name}_") and name != "relu"]
POINTWISE = [name for name in POINTWISE if "{1}" not in FUNCTIONS[name].formula or name == "sin"]


def test_every_unary_function_is_found_as_a_function_and_in_place():
    def forward(self, x):
        z = self.a(x).sigmoid()
        return [(getattr(torch, name)(z), getattr(z * 1, f"{name}_")()) for name in POINTWISE]

    model, x = model_of(forward), rows()
    with torch.no_grad(), record() as calls:
        ours = model(x)
        assert_accurate(
            tensors(ours), tensors(forward(model, x)), tensors(forward(model.double(), x.double())), 4
        )
    (call,) = calls
    names = [stage.op.name for stage in call.network.stages[2:]]
    assert names == [each for name in POINTWISE for each in (name, "mul", name)]
    assert Network.from_json(call.network.json) is call.network


def view_then_overwrite(self, x):
    h = self.a(x)
    part = h[:, :2]
    h.mul_(2)
    return part, self.b(h).relu()


def overwrite_without_gradients(self, x):
    h = self.a(x)
    with torch.no_grad():
        h.mul_(2)
    return h + 1


def overwrite_an_input(self, x):
    h = self.a(x + 0).tanh() + x
    x.mul_(2)
    return h + x


def overwrite_what_a_network_read(self, x):
    h = x.exp().neg()
    y = self.a(x).tanh() + h
    h.mul_(2)
    return h.cumsum(0), y


def change_a_shape_in_place(self, x):
    h = self.a(x).softmax(0)
    return h.t_()


ENDS = {
    "lone layers": (lambda s, x: (s.a(x), s.b(x), s.c(x)), []),
    "only views follow": (lambda s, x: s.a(x)[:, :2].unsqueeze(0), []),
    "attention": (lambda s, x: ((y := x.view(5, 2, 2)) @ y.mT).softmax(-1) @ y, []),
    "a sum over rows": (lambda s, x: s.b(s.a(x).relu().sum(0)).tanh(), ["relu", "tanh"]),
    "a join of rows": (lambda s, x: torch.cat([s.a(x).relu(), x]), ["relu"]),
    "more rows": (lambda s, x: s.a(x).relu() + x[:, None], ["relu"]),
    "a result as a weight": (lambda s, x: F.linear(x, s.a(x).relu()).tanh(), ["relu", "tanh"]),
    "a maximum with ties": (lambda s, x: (s.a(x) * 0).max(-1).values, ["linear, mul"]),
    "an integer operand": (lambda s, x: s.a(x).relu() * torch.arange(4), ["relu"]),
    "a mask that is returned": (lambda s, x: ((m := (z := s.a(x).tanh()) > 0), z * m), ["tanh"]),
    "a slice read on both sides": (
        lambda s, x: ((p := s.a(x)[:, :2]).exp(), p),
        ["linear, slice, exp"],
    ),
    "a view that sees a write": (view_then_overwrite, ["relu"]),
    "a write without gradients": (overwrite_without_gradients, []),
    "a write to an input": (overwrite_an_input, ["add, linear, tanh, add"]),
    "a write to what was read": (overwrite_what_a_network_read, ["linear, tanh, add"]),
    "a shape changed in place": (change_a_shape_in_place, []),
}


@pytest.mark.parametrize(("forward", "expected"), ENDS.values(), ids=ENDS)
def test_where_a_network_ends(forward, expected):
    model = model_of(forward)
    if forward is change_a_shape_in_place:  # autograd refuses it
        with torch.no_grad():
            assert groups(model, x := rows()) == expected
            assert torch.equal(model(x), forward(model, x))
    else:
        assert check(model, rows()) == expected


def test_rows_may_be_reshaped_inside_a_network():
    model = model_of(reshaped_rows)
    for shape in ((2, 3, 4), (5, 6, 4)):
        assert check(model, rows(*shape)) == ["linear, tanh, linear, add"]


def test_a_channels_first_norm_joins_its_convolutions():
    def forward(self, x):
        h = self.up(x)
        centred = h - h.mean(1, keepdim=True)
        return self.down(torch.cat([centred * self.gain[:, None, None], x], 1))

    model = model_of(forward, up=nn.Conv2d(3, 4, 1), down=nn.Conv2d(7, 2, 1, padding="same"))
    assert check(model, rows(2, 3, 4, 4)) == ["linear, mean, sub, mul, cat, linear"]


def test_outputs_have_the_strides_of_the_users_code(monkeypatch):
    run = dispatch.run_network
    monkeypatch.setattr(dispatch, "run_network", lambda *args: [y.contiguous() for y in run(*args)])
    model = model_of(lambda s, x: (x.transpose(0, 1) + s.a(x.transpose(0, 1))).transpose(0, 1).view(-1))
    assert check(model, rows(2, 3, 4)) == ["linear, add"]


def test_a_float_that_changes_makes_no_new_network():
    model = model_of(lambda s, x, t: t * s.a(x) / (1 + t) - t)
    check(model, rows(), 0.5)
    with record() as calls:
        for t in (0.25, 0.125, 3.0):
            assert check(model, rows(), t) == ["linear, mul, div, sub"]
            model(rows(), t)
    assert len({call.network for call in calls}) == 1 and len(calls) >= 3


def test_only_the_tensors_that_follow_the_batch_are_inputs():
    model = model_of(lambda s, x, y: s.a(x - s.centre) * y)
    model.register_buffer("centre", rows(1, 4))
    for count in (1, 5):
        with record() as calls:
            model(x := rows(count, 4), y := rows(count, 1))
        ((network, given),) = [(call.network, call.tensors) for call in calls]
        assert list(map(id, given[: network.inputs])) == [id(x), id(y)]


def test_a_failure_under_vmap_leaves_no_transform_behind():
    def forward(self, x, index):
        return torch.vmap(lambda w: F.linear(x, w).relu()[index])(self.stack)

    model = model_of_kind(forward)
    assert groups(model, rows(), torch.tensor([1])) == ["relu"]
    with pytest.raises(IndexError):
        model(rows(), torch.tensor([9]))
    assert groups(model, rows(), torch.tensor([1])) == ["relu"]


STEPS = [
    *[lambda s, a, b: s.a(a), lambda s, a, b: s.b(a).tanh_(), lambda s, a, b: a @ s.c.weight.T + s.shift] * 2,
    lambda s, a, b: a + b,
    lambda s, a, b: a * b.sigmoid(),
    lambda s, a, b: F.mish(a) * s.gain,
    lambda s, a, b: (a * 2).add_(b).mul_(0.25),
    lambda s, a, b: F.layer_norm(a, (4,), s.gain, s.shift, 0.1),
    lambda s, a, b: a.softmax(-1),
    lambda s, a, b: a - b.mean(-1).unsqueeze(-1),
    lambda s, a, b: a - b.mean(0),
    lambda s, a, b: torch.cat([a[..., 1:], b[..., :1]], -1),
    lambda s, a, b: torch.cat(a.chunk(2, -1)[::-1], -1),
    lambda s, a, b: torch.stack([each * 0.5 for each in a.unbind(-1)], -1),
    lambda s, a, b: (a[..., :2, None] * b[..., None, 2:]).cos().flatten(-2),
    lambda s, a, b: s.b(a.reshape(-1, 4)).view(b.shape),
    lambda s, a, b: a.flip(-1),
    lambda s, a, b: a.clone(),
    lambda s, a, b: a.detach(),
    lambda s, a, b: a.transpose(0, -2).contiguous().transpose(0, -2),
    lambda s, a, b: F.dropout(a, 0.5, s.training),
]


def run_steps(self, x):
    values = [x, x]
    for step, first, second in self.steps:
        values.append(STEPS[step](self, values[first], values[second]))
    return self.a(values[-1]).tanh(), [values[at] for at in self.kept]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    draw = random.Random(seed)
    earlier = [-1, -1, -1, -2, 0]
    steps = [(draw.randrange(len(STEPS)), draw.choice(earlier), draw.choice(earlier)) for _ in range(14)]
    model = model_of(run_steps, steps=steps, kept=draw.sample(range(16), 2))
    leading = draw.choice([(), (3,)])
    for count in (5, 6):
        check(model, rows(count, *leading, 4))
    assert check_inference(model, rows(5, *leading, 4))
    assert_same_under_autocast(model.eval(), rows(7, *leading, 4))


def test_a_float_that_changes_goes_through_the_compile_backend():
    model, x, seen = net(lambda s, x, t: (1 - t) * s.a(x)), rows(), []

    def backend(module, inputs):
        seen.extend(map(describe, fl.conversion.match.rewrite.fuse_graph(module).networks))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    for t in (0.5, 0.25, 0.125):
        torch.testing.assert_close(compiled(x, t), model(x, t))
    assert set(seen) == {"linear, mul"}
