"""Compiling in parallel ahead of timing."""

import multiprocessing
import os
import time
from functools import partial

import pytest
from ahead_jobs import meet

from fusedlinear_bench import ahead, suites


@pytest.fixture(autouse=True)
def triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def test_calls_run_at_the_same_time_in_processes_of_their_own(tmp_path):
    found = ahead.in_parallel({name: partial(meet, tmp_path, name, 3) for name in "abc"}, 3, budget=300)
    assert len({os.getpid(), *found.values()}) == 4


def test_a_call_that_raises_or_crashes_costs_only_its_own_result():
    calls = {"raises": partial(int, "x"), "crashes": partial(os._exit, 1), "works": partial(int, "7")}
    assert ahead.in_parallel(calls, 1, None) == {"works": 7}


def test_the_budget_ends_every_process():
    assert ahead.in_parallel({name: partial(time.sleep, 600) for name in "abc"}, 2, budget=0.1) == {}
    assert multiprocessing.active_children() == []


def test_tritons_cache_is_shared_and_inductors_picks_are_thrown_away(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    triton, inductor = map(
        ahead.in_parallel({name: partial(os.getenv, name) for name in names}, 2, None).get, names
    )
    assert triton == os.environ["TRITON_CACHE_DIR"] == str(tmp_path / ".triton" / "cache")
    assert inductor != str(tmp_path) and not os.path.exists(inductor)


def test_every_headline_case_has_targets():
    assert set(suites.suite("headline")) <= set(suites.TARGETS["cuda"])
