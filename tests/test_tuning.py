"""`tune` with a supplied clock, and the file of winners."""

import copy
import os
import random
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing

import pytest
import torch
from torch import nn

import fusedlinear as fl
from fusedlinear.integration.dispatch import record, run_network
from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import READ, Elementwise
from fusedlinear.planning import planner
from fusedlinear.planning.plans import describe
from fusedlinear.planning.problem import H100
from fusedlinear.runtime import routes
from fusedlinear.runtime.forward import chosen_plan
from fusedlinear.tuning import search as tuning
from fusedlinear.tuning import winners
from support import ROOT, assert_accurate, make, problem_for, python

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDLINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fusedlinear.measuring.timing.FEWEST_SAMPLES", 2)


class Clock:
    """Each plan takes a second a call, but the one whose place in the short list is `fastest`."""

    def __init__(self, monkeypatch, fastest, wrong=False):
        self.now, self.plan, build = 0.0, None, tuning.plan_route

        def plan_route(problem, plan, facts, *rest, **keywords):
            route = build(problem, plan, facts, *rest, **keywords)
            self.problem, self.facts, self.plan = problem, facts, fastest(planner.short_list(problem, facts))

            def run(tensors):
                self.now += 0.5 if plan == self.plan else 1.0
                outputs = route.run(tensors)
                return [*outputs[:-1], outputs[-1] + 1] if wrong and plan == self.plan else outputs

            return route._replace(run=run)

        monkeypatch.setattr(tuning, "plan_route", plan_route)

    def __call__(self):
        return self.now


def _last_kernel_plan(plans):
    return [plan for plan in plans if "torch" not in str(plan).lower()][-1]


def _model(device):
    return fl.FusedMLP([8, 16, 4], device=device, dtype=torch.float16), torch.randn(
        40, 8, device=device
    ).half()


def _served(model, x):
    with torch.no_grad(), record() as calls:
        y = model(x)
    assert_accurate(make([8, 16, 4])[0], x, list(model.parameters()), y)
    return calls[0].plan


def test_the_winner_serves_nearby_row_counts_and_later_processes(kernels, monkeypatch):
    (model, x), clock = _model(kernels.device), Clock(monkeypatch, _last_kernel_plan)
    default = _served(model, x)
    (winner,) = fl.tune(model, x, clock=clock)
    assert (winner.seconds, winner.torch_seconds) == (0.5, 1.0)
    assert _served(model, x) == winner.plan == describe(clock.problem, clock.plan) != default
    winners._loaded.clear()
    routes.forget()
    assert _served(model, x[:33]) == winner.plan
    assert _served(model, x[:5]) != winner.plan
    assert winners.find(clock.problem, clock.facts._replace(name="another GPU")) is None
    monkeypatch.setattr("fusedlinear.runtime.triton.driver.VERSION", "0.0")
    assert winners.find(clock.problem, clock.facts) is None


def test_torch_wins_where_it_is_fastest_but_not_under_triton(kernels, monkeypatch):
    clock = Clock(monkeypatch, lambda plans: next(p for p in plans if str(p).count("TorchStep") == 2))
    model, x = _model(kernels.device)
    fl.tune(model, x, clock=clock)
    assert chosen_plan("auto", clock.problem, clock.facts) == planner.torch_plan(clock.problem)
    assert _served(model, x).startswith("chain")


def test_a_wrong_plan_cannot_win(kernels, monkeypatch):
    (model, x), clock = _model(kernels.device), Clock(monkeypatch, _last_kernel_plan, wrong=True)
    with pytest.warns(RuntimeWarning, match="tune leaves out"):
        fl.tune(model, x * 0, clock=clock)
    assert winners.find(clock.problem, clock.facts) != clock.plan


def test_the_model_and_the_random_state_stay_as_they_were(kernels, monkeypatch):
    model = nn.Sequential(fl.FusedLinear(8, 8, activation="relu"), nn.BatchNorm1d(8), nn.Dropout()).to(
        kernels.device
    )
    x = torch.randn(4, 8, device=kernels.device)
    model(x).sum().backward()
    before = copy.deepcopy((model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()))
    with torch.autocast(kernels.device.type, torch.float16):
        (winner,) = fl.tune(model, x, clock=Clock(monkeypatch, _last_kernel_plan))
    assert "float16" in winner.problem
    after = model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


class TwoHeads(nn.Module):
    """Two inputs, a buffer with a leading axis, a norm, a join and two outputs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.rand(1, 5) + 0.5)
        self.body, self.norm = nn.Linear(8, 16), nn.LayerNorm(16)
        self.mean, self.value = nn.Linear(16, 4), nn.Linear(16, 1)

    def forward(self, state, action):
        h = self.norm(self.body(torch.cat([state / self.spread.sqrt(), action], -1))).tanh()
        return self.mean(h), self.value(h)


class Members(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Parameter(torch.randn(3, 8, 16) / 3),
            nn.Parameter(torch.randn(3, 16, 4) / 4),
        )

    def forward(self, x):
        return (x @ self.first).tanh() @ self.second


# name: (the model, the shapes of its inputs, how `tune` names the problem)
NETWORKS = {
    "two heads": (TwoHeads, [(2, 3, 5), (2, 3, 3)], "8-16-4 + 16-1 float32, 6 rows"),
    "an ensemble": (Members, [(3, 8)], "8-16-4 float32, 9 rows"),
    "convolutions": (
        lambda: nn.Sequential(nn.Conv1d(8, 16, 1), nn.GELU(), nn.Conv1d(16, 4, 1)),
        [(2, 8, 3)],
        "8-16-4 float32, 6 rows",
    ),
}


@pytest.mark.parametrize(("build", "shapes", "name"), NETWORKS.values(), ids=NETWORKS)
def test_any_network_is_tuned_and_its_winner_serves_it(kernels, monkeypatch, build, shapes, name):
    plain, inputs = build().to(kernels.device), [torch.randn(each, device=kernels.device) for each in shapes]
    model, clock = fl.fuse(copy.deepcopy(plain)), Clock(monkeypatch, _last_kernel_plan)
    monkeypatch.setattr(tuning, "CHECKED_ROWS", 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # no plan is left out
        (winner,) = fl.tune(model, *inputs, clock=clock)
    assert (winner.problem, winner.seconds) == (name, 0.5)
    winners._loaded.clear()
    assert winners.find(clock.problem, clock.facts) == clock.plan != planner.plan(clock.problem, clock.facts)
    with torch.no_grad(), record() as calls:
        torch.testing.assert_close(model(*inputs), plain(*inputs))
    assert [call.plan for call in calls] == [winner.plan] == [describe(clock.problem, clock.plan)]


def test_a_plan_that_is_wrong_in_its_last_output_alone_cannot_win(kernels, monkeypatch):
    model, clock = fl.fuse(TwoHeads().to(kernels.device)), Clock(monkeypatch, _last_kernel_plan, wrong=True)
    with pytest.warns(RuntimeWarning, match="tune leaves out"):
        fl.tune(model, *(torch.zeros(3, width, device=kernels.device) for width in (5, 3)), clock=clock)
    assert winners.find(clock.problem, clock.facts) != clock.plan


def test_a_network_with_no_product_and_a_mask_for_a_result_is_tuned(kernels, monkeypatch):
    network = Network.of(2, 2, [Stage(Elementwise("gt", (READ, READ)), (0, 1))], [2])
    tensors = list(torch.randn(2, 40, 8, device=kernels.device))
    clock = Clock(monkeypatch, _last_kernel_plan)
    (winner,) = fl.tune(lambda: run_network(network, tensors), clock=clock)
    assert (winner.problem, winner.seconds) == ("rowwise 8 bool, 40 rows", 0.5)
    mask = tensors[0] > 0
    assert tuning._fault(~mask, mask, mask, mask) == "320 of its 320 discrete values are wrong"


def test_a_winner_is_served_as_it_was_timed_even_if_it_spills(kernels, monkeypatch):
    monkeypatch.setattr("fusedlinear.runtime.triton.steps.spilled_bytes", lambda *_: 1000)
    model, x = _model(kernels.device)
    assert "chain" not in _served(model, x)
    clock = Clock(monkeypatch, lambda plans: [each for each in plans if len(each) == 1][-1])
    (winner,) = fl.tune(model, x, clock=clock)
    assert _served(model, x) == winner.plan and winner.plan.startswith("chain of 2")


def test_with_no_gpu_there_is_nothing_to_tune(capsys):
    assert fl.tune(*_model("cpu")) == []
    assert "nothing to tune" in capsys.readouterr().err
    assert not winners.path().exists()


def _problem(width=8):
    return problem_for(*make([width, 8], 64, dtype=torch.float16))


def test_a_file_of_format_1_opens(monkeypatch):
    monkeypatch.setattr("fusedlinear.runtime.triton.driver.VERSION", "3.6.0")
    _write_format_1()
    assert str(winners.find(_problem(), H100)[0].step) == "tiled 64x16x16"
    assert winners.find(_problem(16), H100) == planner.torch_plan(_problem(16))


def _write_format_1(script=""):
    with closing(sqlite3.connect(winners.path())) as database:
        database.executescript((ROOT / "tests/stored/tuning-v1.sql").read_text() + script)


def _warnings_of_a_find_and_two_keeps():
    """(what was found, the warnings). Whatever the file holds, what is kept must last for the process."""
    plan = planner.torch_plan(_problem())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = winners.find(_problem(), H100)
        winners.keep(_problem(), H100, plan)
        winners.keep(_problem(16), H100, plan)
    assert winners.find(_problem(), H100) == plan
    return found, [str(warning.message) for warning in caught]


WRONG_CONTENT = {
    "newer": "PRAGMA user_version = 2",
    "negative format": "PRAGMA user_version = -1",
    "no table": "DROP TABLE winners",
    "other columns": "ALTER TABLE winners RENAME plan TO other",
    "another program's": "ALTER TABLE winners RENAME TO other; PRAGMA user_version = 0",
    "a trigger": "CREATE TRIGGER t BEFORE INSERT ON winners BEGIN SELECT RAISE(IGNORE); END",
    "a view": "DROP TABLE winners; CREATE VIEW winners (gpu, triton, problem, plan) AS SELECT 1, 2, 3, 4",
}


@pytest.mark.parametrize("fault", ["not a database", "not UTF-8", "unwritable", *WRONG_CONTENT])
def test_a_file_that_cannot_be_used_costs_one_warning(fault, monkeypatch):
    file = winners.path()
    _write_format_1(WRONG_CONTENT.get(fault, ""))
    if fault == "not a database":
        file.write_bytes(b"not a database" * 100)
    elif fault == "not UTF-8":
        file.write_bytes(file.read_bytes().replace(b"CREATE", b"CR\xffATE"))
    elif fault == "unwritable":  # root may write anywhere, but not below a file
        monkeypatch.setenv("FUSEDLINEAR_CACHE_DIR", str(file))
    content = file.read_bytes()
    found, (message,) = _warnings_of_a_find_and_two_keeps()
    assert found is None and str(file) in message
    assert file.read_bytes() == content


@pytest.mark.parametrize("create", [os.mkdir, os.mkfifo])
def test_a_folder_or_a_pipe_in_the_files_place_costs_one_warning(create):
    create(winners.path())
    found, (message,) = _warnings_of_a_find_and_two_keeps()
    assert found is None and "not a regular file" in message


NO_PLANS = [
    "NULL",
    "7",
    "x'ff'",
    "'[['",
    "'[]'",
    """'[["ChainStep", {"depth": 1}]]'""",
    """replace(plan, '"m": 64', '"m": 63')""",
    """replace(plan, '"depth": 1', '"depth": 2')""",
]


@pytest.mark.parametrize("plan", NO_PLANS)
def test_an_entry_that_is_no_legal_plan_is_passed_over_and_replaced(plan, monkeypatch):
    monkeypatch.setattr("fusedlinear.runtime.triton.driver.VERSION", "3.6.0")
    _write_format_1(f"UPDATE winners SET plan = {plan}")
    assert _warnings_of_a_find_and_two_keeps() == (None, [])
    winners._loaded.clear()
    assert winners.find(_problem(), H100) == planner.torch_plan(_problem())


def test_random_damage_costs_at_most_one_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("fusedlinear.runtime.triton.driver.VERSION", "3.6.0")
    _write_format_1()
    whole, legal = winners.path().read_bytes(), [None, *planner.short_list(_problem(), H100)]
    used, generator, warned = [at for at, byte in enumerate(whole) if byte], random.Random(0), 0
    for trial in range(100):
        damaged = bytearray(whole[: generator.randrange(len(whole))] if trial % 10 == 0 else whole)
        for at in generator.sample(used, 3):
            damaged[at : at + 1] = generator.randbytes(1)
        monkeypatch.setenv("FUSEDLINEAR_CACHE_DIR", str(tmp_path / str(trial)))
        winners.path().parent.mkdir()
        winners.path().write_bytes(damaged)
        found, messages = _warnings_of_a_find_and_two_keeps()
        assert found in legal and len(messages) <= 1
        warned += len(messages)
    assert warned > 50


WRITER = """
import sys
from test_tuning import H100, _problem, planner, winners
for width in range(int(sys.argv[1]), 4000, 2):
    winners.keep(_problem(width), H100, planner.torch_plan(_problem(width)))
    print(width, flush=True)
"""


@pytest.mark.slow
def test_writers_that_race_and_are_killed_lose_no_entry():
    path = python("-c", "import os; print(os.environ['PYTHONPATH'])").stdout.strip()
    options = {"env": {**os.environ, "PYTHONPATH": path}, "stdout": subprocess.PIPE, "text": True}
    writers = [
        subprocess.Popen([sys.executable, "-Werror::RuntimeWarning", "-c", WRITER, start], **options)
        for start in "12"
    ]
    written = [int(writer.stdout.readline()) for writer in writers for _ in range(20)]
    for writer in writers:
        writer.kill()
        written += map(int, writer.stdout.read().split())
        writer.communicate()
    assert all(winners.find(_problem(width), H100) is not None for width in written)
