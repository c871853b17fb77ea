"""The ways of writing layers, chains and gated layers that `fuse` takes."""

import functools
import math
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conversion_support import MLP, POLICY, Policy, check, groups, mlp, net, rows
from torch import nn

import fusedlinear as fl
from fusedlinear.activations import TABLE, recognise

MODULES = [kind.module(*([] if kind.elementwise else [-1])) for kind in TABLE.values() if kind.module]
MODULES += [nn.GELU("tanh"), nn.LeakyReLU(0.2, True), nn.ELU(0.5), nn.Softplus(2, 5), fl.Sine(30.0)]
FUNCTIONS = [(name, function) for name, kind in TABLE.items() for function in kind.functions]


@pytest.mark.parametrize("activation", MODULES, ids=str)
def test_every_activation_module_joins_its_layers(activation):
    model = fl.fuse(nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3, bias=False), activation))
    assert check(model, rows(2, 3, 4)) == [f"relu {recognise(activation)}"]


@pytest.mark.parametrize(
    ("name", "function"), FUNCTIONS, ids=[f"{n}-{i}" for i, (n, _) in enumerate(FUNCTIONS)]
)
def test_every_activation_function_joins_its_layer(name, function):
    axis = () if TABLE[name].elementwise else (-1,)
    model = fl.fuse(net(lambda self, x: function(self.a(x), *axis)))
    assert check(model, rows()) == [str(recognise(name))]


def in_place_with_the_result_dropped(self, x):
    h = self.a(x)
    F.relu(h, inplace=True)
    h = self.b(h)
    h.mul_(3).sin_()
    return h


def layers_of_two_branches_in_turn(self, x):
    first, second = self.a(x), self.b(x)
    return self.c(first.relu()), second.tanh()


def unpacked_shapes_and_keywords(self, x):
    count, width = x.shape
    h = F.silu(self.a(x.view(count, width)))
    left, right = h[:, :2], h[:, 2:]
    return {"sum": left + right, "both": [left[..., :1], right / math.sqrt(width)], "count": len(x)}


def gelu_by_power(z):
    return 0.5 * z * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (z + 0.044715 * torch.pow(z, 3.0))))


def gelu_by_products(z):
    return z * 0.5 * (1 + (0.7978845608 * z * (1 + 0.044715 * z * z)).tanh())


SWIGLU = ["linear, silu, linear, mul, linear"]
SPELLINGS = {
    "functions": (lambda s, x: torch.sigmoid(s.c(F.relu(s.b(F.relu(s.a(x)))))), ["relu relu sigmoid"]),
    "methods": (lambda s, x: s.b(s.a(x).tanh()).sigmoid_(), ["tanh sigmoid"]),
    "positional scalars": (
        lambda s, x: F.elu(s.b(F.leaky_relu(s.a(x), 0.2, True)), 2),
        ["leaky_relu(0.2) elu(2)"],
    ),
    "keyword scalars": (lambda s, x: F.softplus(s.a(x), threshold=3), ["softplus(1, 3)"]),
    "approximate": (lambda s, x: F.gelu(s.a(x), approximate="tanh"), ["gelu_tanh"]),
    "module made on the spot": (lambda s, x: nn.Sigmoid()(s.a(x)), ["sigmoid"]),
    "no activation between": (lambda s, x: s.b(s.a(x)), ["identity identity"]),
    "dropped results": (in_place_with_the_result_dropped, ["relu sin(3)"]),
    "branches": (layers_of_two_branches_in_turn, ["linear, linear, relu, linear, tanh"]),
    "structures": (unpacked_shapes_and_keywords, ["linear, silu, slice, slice, add, div"]),
    "F.linear": (lambda s, x: F.linear(x, s.a.weight, bias=s.b.bias).relu(), ["relu"]),
    "masked weight": (lambda s, x: F.linear(x, s.a.weight * s.b.weight, s.a.bias).relu(), ["relu"]),
    "mm": (lambda s, x: (x.mm(s.a.weight) + s.a.bias).relu(), ["relu"]),
    "mm alone": (lambda s, x: s.a.bias + torch.mm(x, s.a.weight), ["identity"]),
    "@ on a transpose": (
        lambda s, x: (x @ s.a.weight.T + s.a.bias).tanh() @ s.b.weight.t(),
        ["tanh identity"],
    ),
    "torch.add": (lambda s, x: torch.add(torch.matmul(x, s.a.weight), s.a.bias).tanh(), ["tanh"]),
    "addmm": (lambda s, x: torch.addmm(s.a.bias, x, s.a.weight).relu(), ["relu"]),
    "sine": (lambda s, x: torch.sin(30 * s.b(torch.sin(s.a(x) * 30.0))), ["sin(30) sin(30)"]),
    "gelu by power": (lambda s, x: s.b(gelu_by_power(s.a(x))), ["gelu_tanh identity"]),
    "gelu by products": (lambda s, x: gelu_by_products(s.a(x)), ["gelu_tanh"]),
    "gelu by erf": (lambda s, x: (z := s.a(x)) * 0.5 * (1 + torch.erf(z / math.sqrt(2))), ["gelu"]),
    "swish": (lambda s, x: (z := s.a(x)) * z.sigmoid(), ["silu"]),
    "swiglu": (lambda s, x: s.c(F.silu(s.a(x)) * s.b(x)), SWIGLU),
    "geglu, up first": (lambda s, x: s.b(x) * gelu_by_power(s.a(x)), ["gated gelu_tanh"]),
    "glu in place": (lambda s, x: s.b(x).mul_(s.a(x).sigmoid()), ["gated sigmoid"]),
    "gate on another input": (lambda s, x: F.silu(s.a(x)) * s.b(x + 1), ["linear, silu, add, linear, mul"]),
    "softmax between layers": (
        lambda s, x: s.b(s.a(x).softmax(-1)).relu(),
        ["linear, softmax, linear, relu"],
    ),
    "idle dropout": (
        lambda s, x: s.b(F.dropout(F.dropout(s.a(x), 0.0).relu(), training=False)),
        ["relu identity"],
    ),
}


@pytest.mark.parametrize(("forward", "expected"), SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(forward, expected):
    assert check(fl.fuse(net(forward)), rows()) == expected


LOOK_ALIKES = {
    "scaled addmm": (lambda s, x: torch.addmm(s.a.bias, x, s.a.weight, beta=2).relu(), []),
    "scaled bias": (
        lambda s, x: torch.add(x @ s.a.weight, s.a.bias, alpha=2).relu(),
        ["linear, add_scaled, relu"],
    ),
    "residual": (lambda s, x: (x @ s.a.weight + x).relu(), ["linear, add, relu"]),
    "subtracted bias": (lambda s, x: (x @ s.a.weight - s.a.bias).relu(), ["linear, sub, relu"]),
    "softmax over rows": (lambda s, x: s.a(x).softmax(0), []),
    "softmax to float64": (lambda s, x: s.a(x).softmax(-1, torch.float64), []),
    "quick gelu": (lambda s, x: (z := s.a(x)) * torch.sigmoid(1.702 * z), ["linear, mul, sigmoid, mul"]),
    "gelu with four digits": (
        lambda s, x: 0.5 * (z := s.a(x)) * (1 + torch.tanh(0.7979 * (z + 0.044715 * z**3))),
        ["linear, mul, pow, mul, add, mul, tanh, add, mul"],
    ),
    "shifted sine": (lambda s, x: torch.sin(30 * s.a(x) + 1), ["linear, mul, add, sin(1)"]),
    "learned frequency": (lambda s, x: torch.sin(s.b.bias * s.a(x)), ["linear, mul, sin(1)"]),
    "active dropout": (lambda s, x: F.dropout(s.a(x)).relu(), []),
    "lone layer": (lambda s, x: s.a(x), []),
}


@pytest.mark.parametrize(("forward", "expected"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes_are_not_taken_for_a_bias_or_a_named_activation(forward, expected):
    assert check(fl.fuse(net(forward)), rows()) == expected


def test_a_frequency_from_numpy():
    assert len(check(fl.fuse(net(lambda s, x: torch.sin(np.sqrt(4) * s.a(x)))), rows())) == 1


def test_a_gate_of_one_column_broadcasts():
    model = fl.fuse(net(lambda s, x: s.a(x).sigmoid() * s.b(x), a=nn.Linear(4, 1)))
    assert len(check(model, rows())) == 1


class HandWritten(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        x = x.mm(self.w)
        return x + self.b.expand_as(x)


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer1, self.layer2 = HandWritten(3, 4), HandWritten(4, 1)

    def forward(self, x):
        return self.layer2(torch.sigmoid(self.layer1(x)))


def test_hand_written_perceptron_is_one_call_and_keeps_its_names(backend):
    model = fl.fuse(Perceptron().to(backend.device))
    assert check(model, rows(5, 3).to(backend.device)) == ["sigmoid identity"]
    assert list(model.state_dict()) == ["layer1.w", "layer1.b", "layer2.w", "layer2.b"]


def test_demand_regressor_trains_along_torchs_loss_curve():
    def losses(convert):
        torch.manual_seed(1)
        layers = [nn.Linear(3, 10), nn.Sigmoid(), nn.Linear(10, 5), nn.Sigmoid(), nn.Linear(5, 1)]
        model = net(lambda s, x: s.body(x), body=nn.Sequential(*layers))
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), rows(64, 3)
        convert(model)
        curve = []
        for _ in range(30):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x.to(model.a.weight)), x.sum(1, keepdim=True).to(model.a.weight))
            loss.backward()
            optimizer.step()
            curve.append(loss.detach())
        return torch.stack(curve), model

    (ours, model), (peer, _), (exact, _) = map(losses, (fl.fuse, lambda m: m, nn.Module.double))
    assert fl.accuracy.violation(ours, peer, exact, exact) is None
    assert ours[-1] < ours[0]
    with torch.no_grad():
        assert groups(model, rows(64, 3)) == ["sigmoid sigmoid identity"]


def test_lenet_head_with_softmax_over_axis_one(backend):
    model = net(
        lambda s, x: F.softmax(s.c(F.relu(s.b(F.relu(s.a(x.view(x.size(0), -1)))))), dim=1),
        a=nn.Linear(400, 120),
        b=nn.Linear(120, 84),
        c=nn.Linear(84, 10),
    )
    # A row's gradient error is mostly one rounding inside softmax, so a norm is steady only over many rows.
    assert check(fl.fuse(model.to(backend.device)), rows(64, 16, 5, 5).to(backend.device)) == [
        "relu relu softmax"
    ]


def test_two_heads_on_one_trunk(backend):
    assert check(fl.fuse(Policy().to(backend.device)), rows().to(backend.device)) == POLICY


def test_gated_block(backend):
    model = fl.fuse(net(SPELLINGS["swiglu"][0]).to(backend.device))
    assert check(model, rows().to(backend.device)) == SWIGLU


def test_softmax_over_axis_one_leaves_the_chain_when_that_is_not_the_last_axis():
    model = fl.fuse(nn.Sequential(*mlp(), nn.Softmax(1)))
    assert check(model, rows()) == ["relu tanh softmax"]
    assert check(model, rows(2, 3, 4)) == MLP


def test_a_bias_of_one_row_fuses_except_where_it_adds_an_axis():
    model = fl.fuse(net(lambda s, x: (x @ s.a.weight + s.row).tanh(), row=nn.Parameter(rows(1, 4))))
    assert check(model, rows()) == ["tanh"]
    assert check(model, rows(4)) == []


def test_a_constant_with_ten_digits_is_not_taken_for_gelu_in_float64():
    assert groups(fl.fuse(net(SPELLINGS["gelu by products"][0])).double(), rows().double()) == [
        "linear, mul, mul, mul, mul, add, mul, tanh, add, mul"
    ]
    assert groups(fl.fuse(net(SPELLINGS["gelu by power"][0])).double(), rows().double()) == [
        "gelu_tanh identity"
    ]


def test_sequential_subclasses_nesting_and_identity():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(OrderedDict(fc=nn.Linear(4, 4), norm=nn.Identity(), act=nn.SiLU()))

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = fl.fuse(nn.Sequential(Block(), Block(), nn.LayerNorm(4), Residual(Block(), nn.Linear(4, 4))))
    assert check(model, rows()) == ["linear, silu, linear, silu, layer_norm, linear, silu, linear, add"]


def by_index(self, x):
    for index in range(len(self.layers) - 1):
        x = self.layers[index](x).relu()
    return self.layers[-1](x)


def by_slice(self, x):
    for layer in self.layers[:-1]:
        x = layer(x).relu()
    return self.layers[-1](x)


def by_identity(self, x):
    for layer in self.layers:
        x = layer(x)
        if layer is not self.layers[-1]:
            x = x.relu()
    return x


def by_children(self, x):
    for index, layer in enumerate(self.layers.children()):
        x = layer(x).relu() if isinstance(layer, nn.Linear) and index < 2 else layer(x)
    return x


def by_name(self, x):
    return functools.reduce(
        lambda h, name: getattr(self.layers, name)(h.relu() if name > "0" else h), "012", x
    )


@pytest.mark.parametrize("container", [nn.ModuleList, lambda layers: nn.Sequential(*layers)])
@pytest.mark.parametrize("forward", [by_index, by_slice, by_identity, by_children, by_name])
def test_loops_over_layers(forward, container):
    model = fl.fuse(net(forward, layers=container([nn.Linear(4, 4) for _ in range(3)])))
    assert check(model, rows()) == ["relu relu identity"]


def test_parameter_lists_module_dicts_and_settings_objects():
    def forward(self, x, head="left"):
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = self.settings.activation(x @ weight + bias)
        return self.heads[head](x)

    model = net(
        forward,
        weights=nn.ParameterList([rows(4, 4), rows(4, 4)]),
        biases=nn.ParameterList([rows(4), rows(4)]),
        heads=nn.ModuleDict({"left": nn.Linear(4, 1), "right": nn.Sequential(nn.Linear(4, 2), nn.Tanh())}),
        settings=SimpleNamespace(activation=functools.partial(F.leaky_relu, negative_slope=0.5)),
    )
    assert check(fl.fuse(model), rows()) == ["leaky_relu(0.5) leaky_relu(0.5) identity"]
    assert check(model, rows(), head="right") == ["leaky_relu(0.5) leaky_relu(0.5) tanh"]


def test_a_child_that_branches_on_a_value_is_fused_and_so_is_what_follows():
    encoder = net(
        lambda s, x: s.body(x) if x.sum() > -100 else x, body=nn.Sequential(nn.Linear(4, 4), nn.ELU())
    )

    def forward(self, x):
        h = self.encoder(x)
        for index in range(self.depth):
            h = (self.a, self.b)[index](h).relu()
        return h

    assert check(fl.fuse(net(forward, encoder=encoder, depth=2)), rows()) == ["elu(1)", "relu relu"]


def test_methods_beside_forward_are_fused():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)

        def decode(self, z):
            return self.up(z).sigmoid()

        def forward(self, x):
            return self.decode(self.down(x)) if x.dim() == 2 else x

    model = fl.fuse(Autoencoder())
    assert groups(model.decode, rows(5, 2)) == ["sigmoid"]
    assert check(model, rows()) == ["identity sigmoid"]


def test_lazy_layers_fuse_once_they_have_their_shapes():
    model = fl.fuse(nn.Sequential(nn.LazyLinear(3), nn.ReLU(), nn.LazyLinear(2)))
    model(rows())
    assert check(model, rows()) == ["relu identity"]


def test_derivatives_taken_inside_forward():
    def forward(self, x):
        u = self.b(self.a(x).tanh())
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0]

    assert check(fl.fuse(net(forward)), rows()) == ["tanh identity"]
