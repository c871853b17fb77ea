"""`explain` says what is fused, by which route, and why the rest is not."""

import copy
import cProfile
import random
import re
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from conversion_support import Policy, groups, mlp, net, rows
from test_fuse_coverage import Perceptron
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedlinear as fl
from fusedlinear.conversion import compile_graph, verdict
from fusedlinear.integration.dispatch import record
from fusedlinear_bench.research_models import MODELS


def fused(report):
    return [(row.layers, row.computes) for row in report.fused]


def reasons(report):
    return {row.layers[0]: row.detail for row in report.left_alone}


def test_a_group_has_its_layers_widths_route_and_plan(backend):
    model, x = fl.fuse(mlp().to(backend.device)), rows().to(backend.device)
    with record() as calls:
        model(x)
    report = fl.explain(model, x)
    assert fused(report) == [(("0", "2", "4"), "4-6-5-2 relu, tanh")]
    assert report.is_h100_plan or report.fused[0][2:4] == calls[0][2:]
    assert not report.left_alone and not report.is_preview


def test_a_model_that_is_not_fused_gets_a_preview_and_stays_so():
    model = Policy()
    report = fl.explain(model, rows())
    assert fused(report) == [(("fc1", "fc2", "scores", "value"), "4-8-8-3, 8-1 relu, tanh, softmax")]
    assert report.is_preview and "after fl.fuse(model)" in str(report)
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
        assert list(reasons(fl.explain(net(then, then=nn.Softmax(0)), rows()))) == ["a"]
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


def test_attentions_layers_say_so():
    def forward(self, x, cache=None):
        return self.a(x) @ self.b(x).T

    model = type("Attention", (type(net(forward)),), {})()
    model.a, model.b = nn.Linear(4, 4), nn.Linear(4, 4)
    report = fl.explain(model, rows())
    assert reasons(report) == dict.fromkeys("ab", "it is part of attention, which does not fuse")
    assert "a, b (2 alike): 4-4 [left alone]" in str(report)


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


def test_the_report_fits_the_terminal_and_folds_repeated_blocks(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout()) for _ in range(12)))
    report = fl.explain(model, rows())
    assert capsys.readouterr().out == ""
    fl.explain(model, rows())
    assert capsys.readouterr().out == f"{report}\n"
    assert "*.0 (12 alike)" in str(report) and "model.eval() would" in str(report)
    assert max(map(len, str(report).splitlines())) <= 80 and len(str(report).splitlines()) < 10
    assert str(fl.explain(nn.ReLU(), rows())) == "No linear layer ran among its 1 operation."


def test_nothing_is_written_to_stderr(capfd):
    assert fl.explain(mlp(), rows()).fused
    assert capfd.readouterr() == ("", "")


def test_operations_are_counted_as_written_and_as_fused(backend):
    model, x = (
        net(lambda s, x: s.b(s.a(x).relu()).t().cumsum(1)).to(backend.device),
        rows().to(backend.device),
    )
    with torch.no_grad():
        reports = fl.explain(model, x), fl.explain(fl.fuse(model), x)
    for report in reports:
        assert (report.operations_before, report.operations["cumsum"]) == (4, 1)
        assert report.operations_after == (2 if report.fused[0].route == "triton" else 4)


@torch.no_grad()
@pytest.mark.parametrize("check", ["0", "1"])
def test_a_first_call_counts_neither_its_planning_nor_its_self_check(kernels, launches, monkeypatch, check):
    monkeypatch.setenv("FUSEDLINEAR_SELF_CHECK", check)
    model = fl.FusedMLP([7 + int(check), 19, 3], "tanh", device=kernels.device, dtype=torch.float16)
    x = torch.randn(40, model.widths[0], device=kernels.device, dtype=torch.float16)
    assert fl.explain(model, x).operations_after == 1
    assert (len(launches) == 1) == (check == "0")


def on_h100(model, *shape, dtype=torch.float32):
    with fl.backend("auto"):
        return fl.explain(model.to("meta", dtype), torch.empty(shape, device="meta", dtype=dtype))


@torch.no_grad()
def test_a_cut_has_its_launches_its_cause_and_a_remedy_that_works():
    model = fl.FusedMLP([64, 256, 256, 256, 256, 4])
    report = on_h100(model, 65536, 64)
    assert report.is_h100_plan and "the plan that an H100 would take" in report.summary()
    assert report.operations_before == 9 and 1 < report.operations_after < 9
    detail = report.fused[0].detail
    assert detail.startswith("64-256") and "cut because" in detail
    assert "bfloat16 would make this one launch" in detail
    report = on_h100(model, 65536, 64, dtype=torch.bfloat16)
    assert report.operations_after == 1 and re.fullmatch(
        r"chain of 5, \d+ rows a tile[\w ]*", report.fused[0].detail
    )


def test_with_gradients_the_plan_is_that_of_training():
    assert "backward on chip" in on_h100(mlp(), 65536, 4).fused[0].detail
    normed = nn.Sequential(mlp(), nn.LayerNorm(2), nn.Linear(2, 2))
    report = on_h100(normed, 65536, 4)
    assert report.operations_after == 4  # a snapshot, the chain, the norm and the last layer
    assert "torch differentiates layer_norm" in report.fused[0].detail
    assert report.fused[0].detail.endswith("torch.no_grad() would make this one launch")


def test_a_model_that_differentiates_twice_is_planned_on_torch_ops():
    model = MODELS["pinn_residual"].build()
    report = on_h100(model, 2540, 2)
    assert report.operations_after == report.operations_before and report.fused[0].route == "torch"


@torch.no_grad()
def test_weight_norm_has_its_cost():
    layers = {name: parametrizations.weight_norm(nn.Linear(4, 4, bias=False)) for name in "ab"}
    report = fl.explain(net(lambda s, x: s.b(s.a(x).relu()), **layers), rows())
    assert fused(report) == [(("a", "b"), "4-4-4 relu")] and not report.left_alone
    assert "would save 2 operations" in str(report)


def test_masked_tied_and_lent_weights_leave_no_false_rows():
    masked = MODELS["maf"].build()
    tied = net(lambda s, x: s.b(s.a(x).relu()))
    tied.b.weight = tied.a.weight

    def lend(self, x):
        return torch.vmap(lambda w: torch.func.functional_call(self.a, {"weight": w}, x).relu())(self.w)

    lent = net(lend, w=nn.Parameter(rows(3, 4, 4)))
    for model, width, layers in ((masked, 8, ("0", "2", "4")), (tied, 4, ("a", "a")), (lent, 4, ("w",))):
        report = fl.explain(model, rows(5, width))
        assert [row.layers for row in report.fused + report.left_alone] == [layers]


def test_a_lone_convolution_or_ensemble_layer_has_a_row():
    assert list(reasons(fl.explain(nn.Sequential(nn.Conv1d(3, 5, 1)), rows(2, 3, 4)))) == ["0"]
    model = net(lambda s, x: torch.bmm(x, s.w), w=nn.Parameter(rows(2, 4, 3)))
    assert list(reasons(fl.explain(model, rows(2, 5, 4)))) == ["w"]


@pytest.mark.parametrize("target", ["module", "method", "in place"])
def test_the_compile_backend_is_explained(target):
    def forward(self, x):
        h = self.b(self.a(x).relu()) * random.random()  # which `fuse` would not capture
        return self.c(h.cumsum(0))

    model = net(forward)
    if target == "in place":
        model.compile(backend=compile_graph)
    else:
        model = torch.compile(model if target == "module" else model.forward, backend=compile_graph)
    report = fl.explain(model, rows())
    assert report.is_compiled and not report.is_preview
    assert [row.layers for row in report.fused] == [("a", "b")]
    assert reasons(report) == {"c": "no activation and no other layer follows"}


def test_inputs_stay_as_they_were():
    x, history = rows(), []
    before = x.clone()
    assert fl.explain(net(lambda s, x, seen: seen.append(1) or s.a(x.mul_(2)).relu()), x, history).fused
    assert torch.equal(x, before) and not history


def test_torchs_profiler_is_not_disturbed():
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="outside your own profile"):
        fl.explain(mlp(), rows())


@pytest.fixture
def verdicts(monkeypatch):
    given = []
    monkeypatch.setattr(verdict, "warn_once", given.append)
    return given


def test_fuse_says_once_that_it_has_found_nothing(verdicts):
    fl.fuse(nn.Conv1d(3, 3, 3))
    assert len(verdicts) == 1 and "nothing to speed up in this Conv1d" in verdicts.pop()
    for model in (net(then, then=net(lambda s, x: s.a(x.cumsum(0)))), nn.Sequential(nn.Linear(4, 4))):
        assert not fl.explain(model, rows()).fused
        assert not fl.explain(fl.fuse(model), rows()).fused
        fl.fuse(model)
        assert not verdicts
        model(rows()), model(rows())
        assert len(verdicts) == 1 and type(model).__name__ in verdicts.pop()


def test_a_method_that_computes_nothing_gives_no_verdict(verdicts):
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = mlp()

        def set_training_mode(self, mode):
            self.actor.train(mode)

        def forward(self, x):
            return self.actor(x)

    agent = fl.fuse(Agent())
    agent.set_training_mode(False)
    agent(rows())
    assert not verdicts


def test_fuse_is_silent_if_any_part_gains(verdicts):
    blocks = fl.fuse(nn.ModuleList([nn.Sequential(nn.Linear(4, 4)), mlp()]))
    for model in (*blocks, fl.fuse(net(draws, a=mlp())), fl.fuse(Policy()), fl.fuse(fl.FusedMLP([4, 4, 4]))):
        model(rows())
    fl.fuse(net(lambda s, x: s.a(x).relu() if x.isfinite().all() else x))(rows())
    lazy = fl.fuse(nn.Sequential(nn.LazyLinear(4), nn.ReLU()))
    lazy(rows()), lazy(rows())
    assert not verdicts
