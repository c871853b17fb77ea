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
from fusedlinear.integration.dispatch import record
from fusedlinear.planning import planner
from fusedlinear.planning.plans import describe
from fusedlinear.planning.problem import H100
from fusedlinear.runtime import routes
from fusedlinear.runtime.forward import chosen_plan
from fusedlinear.runtime.problems import problem_of
from fusedlinear.tuning import search as tuning
from fusedlinear.tuning import winners
from support import ROOT, assert_accurate, make, python

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDLINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "ROUNDS", 1)


class Clock:
    """Each plan takes a second a call, but the one whose place in the short list is `fastest`."""

    def __init__(self, monkeypatch, fastest, wrong=False):
        self.now, self.plan, build = 0.0, None, tuning.plan_route

        def plan_route(problem, plan, facts, *rest, **keywords):
            route = build(problem, plan, facts, *rest, **keywords)
            self.problem, self.facts, self.plan = problem, facts, fastest(planner.short_list(problem, facts))

            def run(x, params):
                self.now += 0.5 if plan == self.plan else 1.0
                return (route.run(x, params)[0] + (wrong and plan == self.plan),)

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
    assert_accurate(calls[0].spec, x, calls[0].params, y)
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


def test_with_no_gpu_there_is_nothing_to_tune(capsys):
    assert fl.tune(*_model("cpu")) == []
    assert "nothing to tune" in capsys.readouterr().err
    assert not winners.path().exists()


def _problem(width=8):
    return problem_of(*make([width, 8], 64, dtype=torch.float16))


def test_a_file_of_format_1_opens(monkeypatch):
    monkeypatch.setattr("fusedlinear.runtime.triton.driver.VERSION", "3.6.0")
    _write_format_1()
    assert str(winners.find(_problem(), H100)[0]) == "tiled 64x16x16"
    assert winners.find(_problem(16), H100) == planner.torch_plan(_problem(16))


def _write_format_1(script=""):
    with closing(sqlite3.connect(winners.path())) as database:
        database.executescript((ROOT / "tests/tuning-v1.sql").read_text() + script)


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


@pytest.mark.parametrize("plan", ["NULL", "7", "x'ff'", "'[['", """replace(plan, '"m": 64', '"m": 63')"""])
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
