"""`activation=` takes any function or module."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from conversion_support import assert_accurate, describe, groups, net, rows
from torch import nn

import fusedlinear as fl
from fusedlinear.integration.dispatch import record


class Snake(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, z):
        return z + torch.sin(self.alpha * z) ** 2 / self.alpha


SNAKE = "mul, sin(1), pow, div, add"


def test_a_stock_activation_fuses_again_once_its_patch_is_gone(monkeypatch):
    layer, x = fl.FusedLinear(5, 7, activation=nn.Mish()), torch.randn(2, 3, 4, 5)
    fl.linear(x, layer.weight, None, F.mish)  # tables of torch's functions are made at the first capture
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "mish", lambda z, inplace=False: z * 0)
        assert not layer(x).any()
    monkeypatch.setattr("fusedlinear.conversion.capture.dynamo.trace", None)  # Dynamo is not needed
    with record() as calls:
        assert layer(x).any()
    assert [str(stage.op) for stage in calls[0].network.stages][1:] == ["mish"]


def sequential_like(model, *activations):
    parts = [each for pair in zip(model.layers, activations, strict=True) for each in pair]
    return copy.deepcopy(nn.Sequential(*parts))


def assert_same(model, plain, x):
    """In outputs and gradients. Returns the calls of `model`."""

    def results(each, x):
        y = each(x)
        return [y, *torch.autograd.grad(y.square().sum(), list(each.parameters()))]

    with record() as calls:
        ours = results(model, x)
    exact = results(copy.deepcopy(plain).double(), x.double())
    assert_accurate(ours, results(plain, x), exact, max(float(each.detach().abs().max()) for each in exact))
    return [describe(call.network) for call in calls]


def test_snake_with_learned_parameters_is_one_call_with_the_sequentials_keys():
    snakes = [Snake(6), Snake(5)]
    model = fl.FusedMLP([4, 6, 5, 2], snakes, "tanh")
    plain = sequential_like(model, *snakes, nn.Tanh())
    assert list(model.state_dict()) == list(plain.state_dict())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for count in (5, 9):
            assert assert_same(each, plain, rows(count, 4)) == [
                f"linear, {SNAKE}, linear, {SNAKE}, linear, tanh"
            ]


def test_a_layer_registers_its_activation():
    model = fl.FusedLinear(4, 3, activation=Snake(3))
    assert list(model.state_dict()) == ["weight", "bias", "activation.alpha"]
    plain = nn.Sequential(nn.Linear(4, 3), Snake(3))
    plain.load_state_dict(dict(zip(plain.state_dict(), model.state_dict().values(), strict=True)))
    assert assert_same(model, plain, rows()) == [f"linear, {SNAKE}"]


@pytest.mark.parametrize("named", ["gelu_tanh", "softplus", "identity", fl.Sine(2.0)], ids=str)
def test_stock_modules_mix_with_named_activations(named):
    stock = [nn.PReLU(6), nn.LayerNorm(5)]
    model = fl.FusedMLP([4, 6, 5, 5, 2], [*stock, named], "softmax")
    modules = {"gelu_tanh": nn.GELU("tanh"), "softplus": nn.Softplus(), "identity": nn.Identity()}
    plain = sequential_like(model, *stock, modules.get(named, named), nn.Softmax(-1))
    assert len(assert_same(model, plain, rows())) == 1


@pytest.mark.parametrize(
    ("activation", "stages"),
    [(nn.Mish(), "mish"), (F.mish, "mish"), (lambda z: z.relu().square(), "relu, square")],
    ids=["module", "function", "lambda"],
)
def test_the_functions_take_callables(activation, stages):
    x, a, b, bias = rows(), rows(4, 4), rows(4, 4), rows(4)
    with record() as calls:
        ours = [
            fl.linear(x, a, bias, activation),
            fl.mlp(x, [a, b], [bias, None], activation),
            fl.gated_linear(x, a, b, bias, activation=activation),
        ]

    def plain(x, a, b, bias):
        h = activation(F.linear(x, a, bias))
        return [h, F.linear(h, b), h * F.linear(x, b)]

    exact = plain(*(each.double() for each in (x, a, b, bias)))
    assert_accurate(ours, plain(x, a, b, bias), exact, float(exact[1].abs().max()))
    expected = [f"linear, {stages}{rest}" for rest in ("", ", linear", ", linear, mul")]
    assert [describe(call.network) for call in calls] == expected


def test_a_subclass_and_a_softmax_over_rows_mean_what_they_compute():
    class Shifted(nn.ReLU):
        def forward(self, z):
            return super().forward(z) + 1

    x, weight = rows(), rows(3, 4)
    for activation in (Shifted(), nn.Softmax(0)):
        torch.testing.assert_close(
            fl.mlp(x, [weight], output_activation=activation), activation(x @ weight.T)
        )


def test_a_lambda_made_anew_reads_its_closure_at_each_call():
    x, weight = rows(), rows(3, 4)
    for scale in range(1, 20):
        with record() as calls:
            y = fl.linear(x, weight, None, lambda z: z.tanh() * (scale / 4))  # noqa: B023
        torch.testing.assert_close(y, (x @ weight.T).tanh() * (scale / 4))
        assert [describe(call.network) for call in calls] == ["linear, tanh, mul"]


def test_a_callable_that_cannot_be_captured_runs_once_for_each_layer():
    seen = []

    def through_numpy(z):
        seen.append(z.shape)
        return torch.from_numpy(z.numpy().cumsum(-1))

    x, weights = rows(), [rows(3, 4), rows(2, 3)]
    y = fl.mlp(x, weights, activation=through_numpy)
    torch.testing.assert_close(y, (x @ weights[0].T).cumsum(-1) @ weights[1].T)
    assert seen == [(5, 3)]


def test_a_hook_on_the_activation_and_a_replaced_child_are_seen():
    model, x = fl.FusedMLP([4, 4, 2], nn.Mish()), rows()
    model(x)
    model.get_submodule("1").register_forward_hook(lambda _, args, y: y * 2)
    assert_same(model, sequential_like(model, model.get_submodule("1"), nn.Identity()), x)
    setattr(model, "1", nn.Softsign())
    assert assert_same(model, sequential_like(model, nn.Softsign(), nn.Identity()), x) == [
        "linear, softsign, linear"
    ]


def test_a_warm_mlp_reads_its_parameters_and_scalars_at_each_call():
    model, x = fl.FusedMLP([4, 4, 4, 2], [celu := nn.CELU(), prelu := nn.PReLU()]), rows()
    changes = [
        lambda: setattr(celu, "alpha", 0.25),
        lambda: setattr(prelu, "weight", nn.Parameter(torch.full((1,), 0.75))),
        lambda: setattr(model.layers[0], "bias", None),
        lambda: model.layers[1].weight.data.mul_(2),
    ]
    for change in changes:
        model(x)
        change()
        for _ in range(2):
            assert len(assert_same(model, sequential_like(model, celu, prelu, nn.Identity()), x)) == 1
    with pytest.raises(ValueError, match="weight has shape"):
        model(rows(5, 3))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    gone = weakref.ref(model)
    torch.compiler.reset()
    model = None
    gc.collect()
    assert gone() is None


def test_it_works_inside_a_fused_forward_and_under_torchs_tools():
    layer, x = fl.FusedLinear(4, 4, activation=Snake(4)), rows()
    expected = layer.activation(F.linear(x, layer.weight, layer.bias))
    model = fl.fuse(net(lambda s, x: s.a(s.layer(x)), layer=layer))
    assert groups(model, x) == [f"linear, {SNAKE}, linear"]
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for each in (compiled, torch.vmap(layer), torch.export.export(layer, (x,)).module()):
        torch.testing.assert_close(each(x), expected)


@pytest.mark.parametrize("activation", ["snake", "softmax", nn.Mish, 3], ids=str)
def test_what_is_neither_a_name_nor_a_callable_is_refused(activation):
    with pytest.raises(ValueError, match=r"activation is .*; expected None, one of identity, relu"):
        fl.FusedLinear(4, 4, activation=activation)


@pytest.mark.parametrize("activation", [nn.Mish(), torch.cos], ids=["module", "function"])
def test_a_bad_shape_is_still_named(activation):
    with pytest.raises(ValueError, match=r"weight has shape \(3, 5\)"):
        fl.linear(rows(), rows(3, 5), None, activation)
