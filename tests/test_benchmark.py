"""`fl.benchmark`, with a supplied clock, a stand-in for Inductor, and a pretend GPU."""

import copy
import itertools
import random
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fusedlinear as fl
from bench.bench_doubles import PretendGpu, SteadyCpu
from fusedlinear.benchmarking import run
from fusedlinear.integration.dispatch import record
from fusedlinear.integration.owner import owner_of
from fusedlinear.planning import planner
from fusedlinear.runtime.settings import state
from fusedlinear.tuning import search, winners
from support import python

COMPILE = torch.compile
TICKETS = itertools.count()
ON_A_CPU = ["as written", "fused", "torch.compile"]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """torch.compile runs Dynamo, and then `backend`. `options` has what each was asked for."""
    doubles = SimpleNamespace(device=SteadyCpu(), backend="eager", options=[])

    def compile_quickly(function, options):
        doubles.options.append(options)
        return COMPILE(function, backend=doubles.backend)

    monkeypatch.setattr(torch, "compile", compile_quickly)
    monkeypatch.setattr(run, "timing_device", lambda device: doubles.device)
    monkeypatch.setattr(run, "SECONDS", 0.01)
    monkeypatch.setattr("fusedlinear.measuring.timing.FEWEST_SAMPLES", 2)
    return doubles


def mlp(*between):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), *between, nn.Linear(16, 4))


class Wrapped(nn.Module):
    """An MLP, called by `function(self, *inputs)`."""

    def __init__(self, function):
        super().__init__()
        self.net, self.function = mlp(), function

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(8, 16), nn.Linear(16, 4)

    def act(self, observation, model=1.0):
        return self.out(self.hidden(observation["state"]).tanh()) * model


def ticket():
    """State that is not the model's, so that nothing puts it back."""
    return torch.compiler.disable(TICKETS.__next__)()


def assert_all_right(report, most_error=1e-6):
    assert [(row.name, row.status, row.note) for row in report.rows] == [(n, "ok", "") for n in ON_A_CPU]
    assert all(row.seconds and row.error <= most_error for row in report.rows)


def test_it_prints_one_table_and_shows_its_progress(capsys):
    fl.benchmark(mlp().eval(), torch.randn(32, 8))
    printed, progress = capsys.readouterr()
    heading, _, *rows = printed.split("\n\n")[0].splitlines()
    assert heading.split() == ["time", "speed-up", "peak", "memory", "error"]
    assert [row.split("  ")[0] for row in rows] == ON_A_CPU and "50 ms" in rows[0] and "1.00x" in rows[0]
    assert "eval mode, without gradients" in printed and "in float64" in printed and "need a CUDA" in printed
    assert all(name in progress for name in ON_A_CPU) and "timing" in progress


def test_a_report_that_is_kept_has_each_contenders_own_figures(stand_ins, capsys):
    clock = stand_ins.device.clock

    def slow(graph, inputs):
        def call(*tensors):
            clock.now += 3 * clock.tick
            return graph(*tensors)

        return call

    stand_ins.backend = slow
    report = fl.benchmark(mlp(), torch.randn(32, 8))
    assert capsys.readouterr().out == ""
    assert_all_right(report)
    assert [row.speedup for row in report.rows] == pytest.approx([1, 1, 0.25])
    assert report["as written"].peak_bytes == 2 * 32 * 16 * 4  # the hidden sums and their activations
    assert report["as written"].error > 0


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("is_bound_first", [False, True])
def test_a_method_is_fused_in_one_row_only_and_stays_as_it_was(is_fused, is_bound_first):
    policy, observation = Policy(), {"state": torch.randn(32, 8)}
    early = policy.act
    if is_fused:
        fl.fuse(policy)
    attributes = vars(policy)
    with record() as calls:
        report = fl.benchmark(early if is_bound_first else policy.act, observation, model=2.0)
    assert_all_right(report)
    assert calls and vars(policy) is attributes and bool(owner_of(policy)) == is_fused
    with record() as calls:
        policy.act(observation)
    assert len(calls) == is_fused


def test_as_written_is_not_fused_even_if_the_model_is():
    model, seen = fl.fuse(mlp()), set()

    @torch.compiler.disable
    def watch(module, inputs):
        seen.add((state.backend, bool(owner_of(module))))

    model.register_forward_pre_hook(watch)
    fl.benchmark(model, torch.randn(32, 8))
    assert seen == {("torch", False), ("auto", True)}


def test_a_model_in_training_mode_and_the_random_states_stay_as_they_were(stand_ins):
    model, x = mlp(nn.BatchNorm1d(16), nn.Dropout()), torch.randn(32, 8)
    pending = model(x).sum()

    def everything():
        return model.state_dict(), torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]

    before = copy.deepcopy(everything())
    report = fl.benchmark(model, x)
    assert_all_right(report)
    assert "training mode" in report.caption and "as written" in report.caption
    assert stand_ins.options == [{"fallback_random": True}]
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert model.training and torch.is_grad_enabled()
    pending.backward()


@dataclass
class Step:
    scores: torch.Tensor
    name: str = "step"


RESULTS = {
    "a dict": lambda y: {"y": y, "more": [y.sum(), None]},
    "integers": lambda y: y.argmax(-1),
    "a Python integer": lambda y: int(y.argmax()),
    "an array": lambda y: y.numpy(),
    "a dataclass": Step,
    "a distribution": lambda y: torch.distributions.Normal(y, 1.0, validate_args=False),
    "a sample": lambda y: y + torch.randn_like(y),
    "infinities": lambda y: y.masked_fill(y < 0, -torch.inf),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_any_result_is_checked(kind):
    model = Wrapped(lambda self, x, finish: finish(self.net(x)))
    assert_all_right(fl.benchmark(model, torch.randn(32, 8), RESULTS[kind]))


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda y, best: (y * 1.01, best), "an element is off"),
        (lambda y, best: (y * torch.nan, best), "an element is off"),
        (lambda y, best: (y, best + 1), "32 of its 32 discrete values"),
        (lambda y, best: (y[1:], best), "shapes differ"),
        (lambda y, best: (y.double(), best), "dtypes differ"),
    ],
)
def test_a_wrong_result_is_marked_and_not_timed(stand_ins, spoil, fault):
    stand_ins.backend = lambda graph, inputs: lambda *tensors: spoil(*graph(*tensors))
    report = fl.benchmark(Wrapped(lambda self, x: (y := self.net(x), y.argmax(-1))), torch.randn(32, 8))
    row = report["torch.compile"]
    assert (row.status, row.seconds) == ("wrong", None) and fault in row.note and fault in repr(report)
    assert report["fused"].seconds


@pytest.mark.parametrize("good_calls", [0, 2, 4])  # it fails at once, when its timer is set, or in a sample
def test_a_contender_that_fails_is_a_marked_row(stand_ins, good_calls):
    allowed = iter([1] * good_calls)
    stand_ins.backend = lambda graph, inputs: lambda *tensors: 1 / next(allowed, 0) and graph(*tensors)
    report = fl.benchmark(mlp(), torch.randn(32, 8))
    assert [row.status for row in report.rows] == ["ok", "ok", "failed"]
    assert "torch.compile: ZeroDivisionError" in repr(report) and report["fused"].speedup


def test_ctrl_c_stops_it_and_leaves_the_model_fused(stand_ins):
    def interrupt(*tensors):
        raise KeyboardInterrupt

    stand_ins.backend, model = lambda graph, inputs: interrupt, fl.fuse(mlp())
    with pytest.raises(KeyboardInterrupt):
        fl.benchmark(model, torch.randn(32, 8))
    assert owner_of(model) and state.backend == "auto" and torch.is_grad_enabled()


def test_every_call_gets_the_inputs_as_they_were_given():
    def edit(self, x, cache):
        cache.steps.append(x.mul_(2))
        return self.net(x) * (1,)[len(cache.steps) - 1]

    x, cache = torch.ones(32, 8), SimpleNamespace(steps=[])
    assert_all_right(fl.benchmark(Wrapped(edit), x, cache=cache))
    assert x.eq(1).all() and cache.steps == []


def test_a_model_that_differentiates_runs_with_gradients():
    def slope(self, x):
        return torch.autograd.grad(self.net(x.requires_grad_()).sum(), x)[0]

    x = torch.randn(32, 8)
    report = fl.benchmark(Wrapped(slope), x)
    assert_all_right(report)
    assert "with gradients" in report.caption and not x.requires_grad


def test_a_training_step_is_timed_and_leaves_the_weights_as_they_were():
    class Learner(Policy):
        def step(self, x):
            loss = self.act({"state": x}).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss

    learner = Learner()
    learner.optimizer = torch.optim.SGD(learner.parameters(), 0.1, momentum=0.9)
    before = copy.deepcopy(learner.state_dict())
    assert_all_right(fl.benchmark(learner.step, torch.randn(32, 8)))
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)
    assert not learner.optimizer.state and learner.out.weight.grad is None


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_model_with_a_scripted_part_is_fused_around_it():
    assert_all_right(fl.benchmark(mlp(torch.jit.script(nn.Linear(16, 16))), torch.randn(32, 8)))


def test_a_model_that_cannot_be_copied_is_compared_with_itself():
    model = mlp()
    model.lock = threading.Lock()
    report = fl.benchmark(model, torch.randn(32, 8))
    assert_all_right(report)
    assert "against the model as written" in report.caption and report["as written"].error == 0


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda y: None, "no numbers"),
        (lambda y: y + ticket(), "changes from call to call"),
    ],
)
def test_it_says_when_it_cannot_check(finish, reason):
    report = fl.benchmark(Wrapped(lambda self, x: finish(self.net(x))), torch.randn(32, 8))
    assert all(row.seconds and row.error is None and reason in row.note for row in report.rows)


@pytest.mark.filterwarnings("error:fusedlinear")
def test_it_says_when_nothing_was_fused():
    assert "nothing was fused" in fl.benchmark(nn.Embedding(4, 2), torch.arange(4))["fused"].note


def test_bad_arguments_and_the_models_own_errors_are_raised():
    with pytest.raises(TypeError, match="model is a function; expected a torch"):
        fl.benchmark(lambda x: x, torch.ones(1))
    with pytest.raises(ValueError, match="on meta; expected the CPU or one CUDA device"):
        fl.benchmark(mlp().to("meta"), torch.ones(1, 8, device="meta"))
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="outside your own profile"):
        fl.benchmark(mlp(), torch.ones(1, 8))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        fl.benchmark(mlp(), torch.ones(1, 7))
    assert caught.value.__context__ is None


class Broken(nn.Module):
    """torch.compile keeps its results for this on the code of `forward`, because of the graph break."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        y = self.net(x)
        torch._dynamo.graph_break()
        return y


@pytest.mark.parametrize("earlier_compiles", [0, 1, 2])
def test_the_users_compiles_are_kept_and_their_limit_is_not_used_up(earlier_compiles):
    torch.compiler.reset()
    graphs, model = [], Broken()
    compiled = COMPILE(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    inputs = [torch.randn(5, 8), torch.randn(3, 5, 8)]
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for x in inputs[:earlier_compiles]:
            compiled(x)
        assert_all_right(fl.benchmark(model, torch.randn(32, 8)))
        assert len(graphs) == earlier_compiles
        for x in inputs:
            compiled(x)
    assert len(graphs) == 2
    assert "SymInt" not in str(graphs[0].graph)  # it has not learnt that the rows vary


def test_on_a_gpu_autocast_is_timed_with_and_without_fuse(stand_ins):
    stand_ins.device = PretendGpu()
    report = fl.benchmark(mlp(), torch.randn(32, 8))
    errors = {row.name: row.error for row in report.rows if row.seconds}
    assert list(errors)[:4] == ["as written", "fused", "fused, tuned", "torch.compile"]
    assert 1e-4 < errors["as written, bf16 autocast"] < 1e-2 and 1e-4 < errors["fused, bf16 autocast"] < 1e-2
    assert "need a CUDA" not in report.caption
    assert len(fl.benchmark(mlp().bfloat16(), torch.randn(32, 8).bfloat16()).rows) == 4


def test_autocast_is_marked_if_it_ruins_the_result_and_unchecked_if_the_model_draws(stand_ins):
    stand_ins.device, x = PretendGpu(), torch.randn(32, 8)
    report = fl.benchmark(Wrapped(lambda self, x: self.net(x).mul(300).sin()), x)
    assert [row.status for row in report.rows] == ["ok"] * 4 + ["wrong"] * 2
    row = fl.benchmark(mlp(nn.Dropout()), x)["fused, bf16 autocast"]
    assert row.seconds and row.error is None and "not checked" in row.note


def test_inside_autocast_the_next_call_still_trains():
    model, x = mlp(), torch.randn(32, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_all_right(fl.benchmark(model, x), most_error=1e-2)
        model(x).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def test_the_tuned_row_runs_its_winner_and_nothing_is_kept(kernels, stand_ins, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDLINEAR_CACHE_DIR", str(tmp_path))
    gpu = stand_ins.device = PretendGpu()
    gpu.device = kernels.device

    def not_the_planners(task, clock):
        plans = planner.short_list(task.problem, task.facts)
        return next(plan for plan in plans if len(plan) == 2 and "Torch" not in str(plan)), None

    monkeypatch.setattr(search, "fastest", not_the_planners)
    model, x = mlp().to(kernels.device).half(), torch.randn(32, 8, device=kernels.device).half()
    with record() as calls:
        report = fl.benchmark(model, x)
    assert [row.status for row in report.rows] == ["ok"] * 4
    assert len({call.plan for call in calls}) == 2
    with torch.no_grad(), record() as later:
        fl.fuse(model)(x)
    assert later[0].plan == calls[0].plan
    assert not list(tmp_path.iterdir()) and not any(winners._loaded.values())


def test_importing_the_library_imports_no_compiler_and_no_rich():
    python("-c", "import sys, fusedlinear; assert not {'triton', 'torch._dynamo', 'rich'} & set(sys.modules)")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_with_no_stand_in_every_row_is_right(device, monkeypatch):
    monkeypatch.undo()
    report = fl.benchmark(mlp(nn.Dropout()).to(device), torch.randn(32, 8, device=device))
    assert all(row.status == "ok" and row.peak_bytes for row in report.rows), report
