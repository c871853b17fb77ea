"""The files in stored/ were written by commit 4d44bd4, and must keep their effect."""

import sqlite3
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F

import fusedlinear as fl
from fusedlinear.network.graph import Network
from fusedlinear.planning import planner
from fusedlinear.planning.problem import H100
from fusedlinear.runtime.forward import chosen_plan
from fusedlinear.runtime.problems import problem_of
from fusedlinear.tuning import winners
from support import ROOT, make, problem_for

STORED = ROOT / "tests/stored"


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDLINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fusedlinear.runtime.triton.driver.VERSION", "3.6.0")
    with closing(sqlite3.connect(winners.path())) as database:
        database.executescript((STORED / "tuning-v1.sql").read_text())


def _problem(widths, rows, activation="relu", dtype=torch.float16, keep_sums=False, **options):
    return problem_for(*make(widths, rows, activation, dtype, "meta", **options), keep_sums)


def _transposed():
    spec, x, (weight, bias) = make([136, 72], 20, dtype=torch.float16)
    return problem_for(spec, x, [weight.T.contiguous().T, bias])


def _under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return problem_for(*make([40, 24], 512))


def _chain(rows, warps, arithmetic="native"):
    return "ChainStep", {"rows": rows, "warps": warps, "arithmetic": arithmetic, "resident": False}


def _layer(m, n, k, stages):
    return "LayerStep", {"m": m, "n": n, "k": k, "stages": stages}


TORCH = "TorchStep", {}
# name: (the problem, the number of products and the step of each launch)
WINNERS = {
    "a chain": (
        lambda: _problem([31, 64, 64, 3], 2**18, fl.Sine(30.0), bias=[True, False, True]),
        [(3, _chain(64, 4))],
    ),
    "a softmax": (lambda: _problem([300, 128, 10], 4096, output="softmax"), [(2, _chain(128, 8))]),
    "one row": (lambda: _problem([17, 64, 6], 1, "tanh", torch.float32), [(2, _chain(1, 8, "vector"))]),
    "a cut": (lambda: _problem([1024, 1024, 64, 8], 4096), [(1, TORCH), (2, _chain(64, 4))]),
    "layers": (lambda: _problem([512] * 3, 256, "gelu"), [(1, _layer(32, 32, 256, 4))] * 2),
    "torch": (lambda: _problem([8, 16, 4], 64), [(1, TORCH)] * 2),
    "gated": (lambda: _problem([72, 200], 8192, "silu", gated=True), [(2, _layer(128, 64, 64, 2))]),
    "kept sums": (lambda: _problem([72, 200], 8192, "gelu", keep_sums=True), [(1, _layer(128, 128, 64, 2))]),
    "a transposed weight": (_transposed, [(1, _layer(32, 32, 64, 5))]),
    "autocast": (_under_autocast, [(1, _layer(32, 32, 64, 4))]),
}


@pytest.mark.kernels
@pytest.mark.parametrize(("build", "expected"), WINNERS.values(), ids=WINNERS)
def test_a_stored_winner_keeps_its_effect(tuning_file, build, expected):
    problem = build()
    plan = winners.find(problem, H100)
    assert plan == chosen_plan("auto", problem, H100)
    assert plan[-1].outputs == problem.network.outputs
    assert [value for launch in plan for value in launch.values] == [
        at for at, _ in problem.network.numbered()
    ]
    for launch, (products, (kind, fields)) in zip(plan, expected, strict=True):
        assert (len(launch.section(problem).products), type(launch.step).__name__) == (products, kind)
        assert {name: getattr(launch.step, name) for name in fields} == fields


@pytest.mark.kernels
def test_a_stored_winner_serves_no_other_problem(tuning_file):
    assert winners.find(_problem([72, 200], 8192, "gelu"), H100) is None
    assert winners.find(_problem([8, 16, 4], 64, "tanh"), H100) is None
    _, x, params = make([8, 16, 4], 64, dtype=torch.float16)
    chain = _problem([8, 16, 4], 64).network
    twice = [*chain.stages[:2], chain.stages[1]._replace(reads=(6,)), chain.stages[2]._replace(reads=(7,))]
    assert winners.find(problem_of(Network.of(1, 5, twice, [8]), [x, *params]), H100) is None


@pytest.mark.kernels
def test_a_new_winner_takes_precedence_and_removes_no_entry(tuning_file):
    def entries():
        with closing(sqlite3.connect(winners.path())) as database:
            return set(database.execute("SELECT * FROM winners"))

    before, problem = entries(), _problem([8, 16, 4], 64)
    plan = planner.plan(problem, H100, planner.Limits(kernels_only=True))
    winners.keep(problem, H100, plan)
    winners._loaded.clear()
    assert winners.find(problem, H100) == plan != planner.torch_plan(problem)
    assert before < entries()
    assert all(winners.find(build(), H100) for build, _ in WINNERS.values())


def _exported_model(x, params):
    """What the exported programs compute: a chain, a layer, a gated layer and a chain with a softmax."""

    def linear(name, x):
        return F.linear(x, params[f"{name}.weight"], params.get(f"{name}.bias"))

    h = linear("chain.2", torch.sin(2 * linear("chain.0", x))).tanh()
    h = F.gelu(linear("layer", h))
    h = F.silu(linear("gate", h)) * linear("up", h)
    return linear("head.2", F.silu(linear("head.0", h))).softmax(-1)


@pytest.mark.parametrize("purpose", ["inference", "training"])
def test_an_exported_program_loads_runs_and_differentiates(backend, purpose):
    program = torch.export.load(STORED / f"exported-{purpose}.pt2")
    assert sum(node.target == torch.ops.fusedlinear.forward.default for node in program.graph.nodes) == 4
    module = program.module().to(backend.device)
    params = dict(module.named_parameters())
    x = torch.randn(11, 3, device=backend.device, requires_grad=True)
    with torch.no_grad():
        torch.testing.assert_close(module(x), _exported_model(x, params))

    def derivatives(function):
        leaves = [x, *params.values()]
        first = torch.autograd.grad(function(x)[:, 0].sum(), leaves)
        (slope,) = torch.autograd.grad(function(x)[:, 0].sum(), x, create_graph=True)
        return first, torch.autograd.grad(slope.sum(), leaves)

    ours, expected = derivatives(module), derivatives(lambda x: _exported_model(x, params))
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)
