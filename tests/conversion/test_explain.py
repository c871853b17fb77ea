"""`explain` says what is fused, by which route, and why the rest is not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conversion_support import Policy, groups, mlp, net, rows
from fusedlinear.integration.dispatch import record
from test_fuse_coverage import Perceptron
from torch import nn
from torch.nn.utils import parametrizations

import fusedlinear as fl


def fused(report):
    return [(row.layers, row.computes) for row in report.fused]


def reasons(report):
    return {row.layers[0]: row.detail for row in report.left_alone}


def test_a_group_has_its_layers_widths_route_and_plan(backend):
    model, x = fl.fuse(mlp().to(backend.device)), rows().to(backend.device)
    with record() as calls:
        model(x)
    report = fl.explain(model, x)
    assert [row[:4] for row in report.fused] == [(("0", "2", "4"), "4-6-5-2 relu, tanh", *calls[0][3:5])]
    assert not report.left_alone and not report.is_preview


def test_a_model_that_is_not_fused_gets_a_preview_and_stays_so():
    model = Policy()
    report = fl.explain(model, rows())
    assert fused(report) == [(("fc1", "fc2"), "4-8-8 relu, tanh"), (("scores",), "8-3 softmax")]
    assert report.fused[0].detail.endswith("ends because its result has more than one reader")
    assert reasons(report) == {"value": "no activation and no other layer follows"}
    assert "what fl.fuse(model) would do" in str(report)
    assert type(model) is Policy and groups(model, rows()) == []


def test_our_modules_and_functions_are_reported():
    def forward(self, x):
        return fl.linear(self.mlp(self.layer(self.layer(x))), self.a.weight.T, None, "gelu")

    model = net(forward, layer=fl.FusedLinear(4, 4, activation="relu"), mlp=fl.FusedMLP([4, 8, 4]))
    report = fl.explain(model, rows())
    assert fused(report) == [
        (("layer",), "4-4 relu"),
        (("mlp.0", "mlp.2"), "4-8-4 relu"),
        (("a",), "4-4 gelu"),
    ]
    assert [row.calls for row in report.fused] == [2, 1, 1]
    assert not report.is_preview and reasons(report) == dict.fromkeys("bc", "no traced code calls it")
    report = fl.explain(fl.gated_linear, rows(), rows(3, 4), rows(3, 4), activation="relu")
    assert fused(report) == [(("(unnamed weight)",) * 2, "4-3 gated by relu")]


def test_hand_written_weights_go_by_their_own_names():
    assert fused(fl.explain(Perceptron(), rows(5, 3))) == [(("layer1.w", "layer2.w"), "3-4-1 sigmoid")]


def branches(self, x):
    return self.a(x).relu() if x.sum() > -100 else x


def keeps(self, x):
    self.kept = self.a(x).relu()
    return self.kept


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


def then(self, x):
    return self.then(self.a(x))


LINE = branches.__code__.co_firstlineno + 1
REASONS = {
    f"Net.forward branches on a value that is known only when it runs (test_explain.py:{LINE})": net(
        branches
    ),
    "Net.forward keeps a value on an object": net(keeps),
    "its result has more than one reader": net(lambda s, x: (z := s.a(x), z.relu())),
    "dropout follows, which is active in training mode": net(lambda s, x: F.dropout(s.a(x)).relu()),
    "Mish follows, which does not fuse": net(then, then=nn.Mish()),
    "BatchNorm1d follows, which does not fuse": net(then, then=nn.BatchNorm1d(4)),
    "ReLU follows, and it has a hook": net(then, then=hooked(nn.ReLU())),
    "it has a hook": net(then, a=hooked(nn.Linear(4, 4)), then=nn.ReLU()),
    "its weight is parametrised": net(
        then, a=parametrizations.spectral_norm(nn.Linear(4, 4)), then=nn.ReLU()
    ),
    "not reached by this call, or ruled out by": net(lambda s, x: s.a(x).softmax(0)),
}


@pytest.mark.parametrize(("reason", "model"), REASONS.items(), ids=range(len(REASONS)))
def test_a_layer_left_alone_has_its_reason(reason, model):
    assert reasons(fl.explain(fl.fuse(model), rows()))["a"].startswith(reason)


def test_reasons_beyond_the_layer():
    model = nn.Sequential(fl.fuse(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), mlp())
    assert set(reasons(fl.explain(model, rows())).values()) == {"fl.fuse has not been applied to it"}
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert set(reasons(fl.explain(model, rows())).values()) == {"a hook is registered for all modules"}
    model = fl.FusedMLP([4, 4, 4])
    hooked(model.layers[1])
    assert all("hooked or wrapped" in reason for reason in reasons(fl.explain(model, rows())).values())


def test_the_reasons_are_those_of_the_given_call():
    model = fl.fuse(net(lambda s, x, raw=False: s.a(x) if raw else s.a(x).relu(), b=None, c=None))
    model(rows()), model(rows(), raw=True)
    assert not fl.explain(model, rows()).left_alone
    assert list(reasons(fl.explain(model, rows(), raw=True))) == ["a"]


def test_the_model_and_the_random_state_stay_as_they_were():
    model, x = fl.fuse(nn.Sequential(mlp(), nn.BatchNorm1d(2), nn.Dropout())), rows()
    model(x).sum().backward()

    def state():
        return [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]

    before = copy.deepcopy(state())
    assert fl.explain(model, x).fused
    assert all(map(torch.equal, state(), before))


def test_a_failing_or_lazy_model_is_left_as_it_was():
    model = mlp()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fl.explain(model, rows(5, 3))
    assert type(model) is nn.Sequential
    with pytest.raises(ValueError, match="lazy parameters"):
        fl.explain(nn.LazyLinear(2), rows())


def test_a_compiled_model_is_explained_as_it_runs_eagerly():
    assert len(fl.explain(torch.compile(fl.fuse(mlp()), backend="eager"), rows()).fused) == 1


def test_the_table_fits_the_terminal_and_folds_repeated_blocks(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4)) for _ in range(12)))
    report = fl.explain(model, rows())
    assert capsys.readouterr().out == ""
    fl.explain(model, rows())
    assert capsys.readouterr().out == f"{report}\n"
    assert "*.0 (12 alike)" in str(report) and "12 layers in 12 fused groups; 0 left alone." in str(report)
    assert max(map(len, str(report).splitlines())) <= 80
    assert str(fl.explain(nn.ReLU(), rows())) == "No linear layer was found."
