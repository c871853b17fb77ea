"""`explain` says what is fused, by which route, and why the rest is not."""

import copy
import cProfile
import random
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from conversion_support import Policy, groups, mlp, net, rows
from test_fuse_coverage import Perceptron
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedlinear as fl
from fusedlinear.integration.dispatch import record


def fused(report):
    return [(row.layers, row.computes) for row in report.fused]


def reasons(report):
    return {row.layers[0]: row.detail for row in report.left_alone}


def test_a_group_has_its_layers_widths_route_and_plan(backend):
    model, x = fl.fuse(mlp().to(backend.device)), rows().to(backend.device)
    with record() as calls:
        model(x)
    report = fl.explain(model, x)
    assert [row[:4] for row in report.fused] == [
        (("0", "2", "4"), "4-6-5-2 relu, tanh", calls[0].route, calls[0].plan)
    ]
    assert not report.left_alone and not report.is_preview


def test_a_model_that_is_not_fused_gets_a_preview_and_stays_so():
    model = Policy()
    report = fl.explain(model, rows())
    assert fused(report) == [(("fc1", "fc2", "scores", "value"), "4-8-8-3, 8-1 relu, tanh, softmax")]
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
    assert not report.left_alone  # b and c are never called
    report = fl.explain(fl.gated_linear, rows(), rows(3, 4), rows(3, 4), activation="relu")
    assert fused(report) == [(("(unnamed weight)",) * 2, "4-3 gated by relu")]


def test_a_group_says_why_it_ends():
    model = net(lambda s, x: s.b(s.a(x).relu()).cumsum(1))
    assert (
        fl.explain(model, rows()).fused[0].detail.endswith("ends because cumsum follows, which does not fuse")
    )


def test_convolutions_and_ensembles_have_names_and_widths():
    model = nn.Sequential(nn.Conv1d(3, 5, 1), nn.BatchNorm1d(5), nn.Conv1d(5, 2, 1)).eval()
    assert fused(fl.explain(model, rows(2, 3, 4))) == [(("0", "2"), "3-5-2 batch_norm")]
    for forward in (
        lambda s, x: (x @ s.w.mT).relu(),
        lambda s, x: torch.vmap(lambda w: F.linear(x, w).relu())(s.w),
    ):
        assert fused(fl.explain(net(forward, w=nn.Parameter(rows(7, 3, 4))), rows())) == [
            (("w",), "4-3 relu")
        ]


def test_hand_written_weights_go_by_their_own_names():
    assert fused(fl.explain(Perceptron(), rows(5, 3))) == [(("layer1.w", "layer2.w"), "3-4-1 sigmoid")]


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


def then(self, x):
    return self.then(self.a(x))


def in_sequence(layer, following):
    return nn.Sequential(OrderedDict(a=layer, then=following))


def draws(self, x):
    return self.a(x).relu() * random.random()


REASONS = {
    "draws cannot be captured: it draws from Python's random module": net(draws),
    "no activation and no other layer follows": net(lambda s, x: s.a(x)),
    "dropout follows, which is active in training mode": net(lambda s, x: F.dropout(s.a(x)).relu()),
    "Softmin follows, which does not fuse": in_sequence(nn.Linear(4, 4), nn.Softmin(1)),
    "BatchNorm1d follows, which does not fuse": net(then, then=nn.BatchNorm1d(4)),
    "ReLU follows, and it has a hook": in_sequence(nn.Linear(4, 4), hooked(nn.ReLU())),
    "it has a hook": in_sequence(hooked(nn.Linear(4, 4)), nn.ReLU()),
    "softmax follows, over other rows or along another axis": net(lambda s, x: s.a(x).softmax(0)),
}


@pytest.mark.parametrize(("reason", "model"), REASONS.items(), ids=range(len(REASONS)))
def test_a_layer_left_alone_has_its_reason(reason, model):
    assert reasons(fl.explain(fl.fuse(model), rows()))["a"].startswith(reason)


@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, parametrizations.spectral_norm, lambda m: prune.identity(m, "weight")],
    ids=["weight norm", "spectral norm", "pruning"],
)
def test_a_derived_weight_goes_by_the_name_of_its_layer(wrap):
    report = fl.explain(net(then, a=wrap(nn.Linear(4, 4)), then=nn.ReLU()), rows())
    assert [row.layers for row in report.fused + report.left_alone] == [("a",)]


def test_a_bound_method_has_the_names_of_its_module():
    for model in (Policy(), fl.fuse(Policy())):
        assert fl.explain(model.forward, rows()).fused[0].layers == ("fc1", "fc2", "scores", "value")


def test_a_running_profiler_survives_a_capture_and_explain():
    with cProfile.Profile() as profile:
        assert groups(fl.fuse(net(then, then=nn.ReLU())), rows())
        assert list(reasons(fl.explain(net(then, then=nn.Softmax(0), b=None, c=None), rows()))) == ["a"]
        hooked(nn.ReLU())
    assert any(entry.code is hooked.__code__ for entry in profile.getstats())


def test_reasons_beyond_the_layer():
    model = nn.Sequential(fl.fuse(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), mlp())
    assert set(reasons(fl.explain(model, rows())).values()) == {"no fused forward calls it"}
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert set(reasons(fl.explain(model[0], rows())).values()) == {"a hook is registered for all modules"}
    model = fl.FusedMLP([4, 4, 4])
    hooked(model.layers[1])
    assert ["hooked or wrapped" in each for each in reasons(fl.explain(model, rows())).values()] == [True] * 2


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
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout()) for _ in range(12)))
    report = fl.explain(model, rows())
    assert capsys.readouterr().out == ""
    fl.explain(model, rows())
    assert capsys.readouterr().out == f"{report}\n"
    assert "*.0 (12 alike)" in str(report) and "12 layers in 12 fused groups; 0 left alone." in str(report)
    assert max(map(len, str(report).splitlines())) <= 80
    assert str(fl.explain(nn.ReLU(), rows())) == "No linear layer was found."
