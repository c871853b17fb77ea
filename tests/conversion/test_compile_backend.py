"""torch.compile(model, backend="fusedlinear"): the same matcher on dynamo's graphs."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conversion_support import MLP, assert_accurate, describe, mlp, net, rows, tensors
from test_fuse_coverage import LOOK_ALIKES, SPELLINGS, Perceptron
from test_fuse_packages import gpt2, tokens
from test_fuse_safety import TWO_READERS
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fusedlinear as fl
from fusedlinear.conversion import backend
from fusedlinear.conversion.match.rewrite import fuse_graph
from fusedlinear.integration import dispatch


@pytest.fixture
def fused_calls(monkeypatch):
    """The calls that the backend's graphs make, when they are run or traced."""
    calls, run = [], dispatch.run_network

    def counted(network, tensors):
        calls.append(describe(network))
        return run(network, tensors)

    monkeypatch.setattr(dispatch, "run_network", counted)
    torch.compiler.reset()
    return calls


def without_inductor(module, inputs):
    backend.fuse_graph(module)
    return module.forward


def assert_compiles_to_the_same(model, x, backend=without_inductor, **settings):
    results = []
    for each in (torch.compile(model, backend=backend, **settings), model, copy.deepcopy(model).double()):
        torch.manual_seed(0)
        results.append(
            tensors(each(x.to(next(each.parameters()).dtype, copy=True) if x.is_floating_point() else x))
        )
    assert_accurate(*results)


CASES = SPELLINGS | TWO_READERS | LOOK_ALIKES


@pytest.mark.parametrize(("forward", "expected"), CASES.values(), ids=CASES)
def test_the_backend_finds_what_fuse_does(fused_calls, forward, expected):
    assert_compiles_to_the_same(net(forward), rows())
    assert fused_calls == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_hand_written_layers(fused_calls, dynamic):
    assert_compiles_to_the_same(Perceptron(), rows(5, 3), dynamic=dynamic)
    assert fused_calls == ["sigmoid identity"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_gpt2s_reshaping_layers(fused_calls, dynamic):
    assert_compiles_to_the_same(gpt2().transformer.h[0].mlp, rows(2, 3, 16), dynamic=dynamic)
    assert fused_calls == ["gelu_tanh identity"]


def test_a_symbolic_float_is_guarded_once_it_is_fused(fused_calls):
    model = net(lambda s, x: torch.sin(s.frequency * s.a(x)), frequency=2.0)
    for model.frequency in (2.0, 3.0):
        assert_compiles_to_the_same(model, rows(), dynamic=True)
    assert fused_calls == ["sin(2)", "sin(3)"]


def test_a_float_that_keeps_changing_becomes_a_tensor(fused_calls):
    model = net(lambda s, x: torch.sin(s.frequency * s.a(x)), frequency=2.0)
    for model.frequency in (2.0, 3.0, 4.0):
        assert_compiles_to_the_same(model, rows())
    assert fused_calls == ["sin(2)", *["linear, mul, sin(1)"] * 2]


def test_a_whole_gpt2(fused_calls):
    assert_compiles_to_the_same(gpt2(), tokens())
    assert sum("layer_norm, linear, gelu_tanh, linear, add" in each for each in fused_calls) == 2


def with_control_flow(self, x):
    if x.dim() == 1:
        x = x[None]
    self.kept = h = self.b(self.a(x).relu()).tanh()
    return self.c(h).sigmoid() if h.sum() > -100 else h


def test_control_flow(fused_calls):
    model = net(with_control_flow)
    assert_compiles_to_the_same(model, rows(4))
    assert fused_calls == ["relu tanh", "sigmoid"]
    assert model.kept.shape == (1, 4)


def test_softmax_and_integers_are_judged_by_the_graphs_tensors(fused_calls):
    model = net(lambda s, x: s.b(s.a(x).relu()).softmax(1))
    assert_compiles_to_the_same(model, rows())
    assert_compiles_to_the_same(model, rows(2, 3, 4))
    assert fused_calls == ["relu softmax", "relu identity"]
    whole = torch.compile(lambda x: F.linear(x, x).relu(), backend=without_inductor)(-torch.eye(2).long())
    assert (whole.tolist(), len(fused_calls)) == ([[1, 0], [0, 1]], 2)


def test_an_autocast_region_keeps_the_users_dtypes(fused_calls):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            h = self.a(x)
            inside = (x @ self.b.weight + self.b.bias).relu(), self.c(x).tanh()
        return h.relu(), inside

    assert_compiles_to_the_same(net(forward), rows())
    assert fused_calls == ["linear, linear, add, relu, linear, tanh"]


def test_checkpointed_parts_are_fused(fused_calls):
    assert_compiles_to_the_same(net(lambda s, x: checkpoint(s.m, x, use_reentrant=False), m=mlp()), rows())
    assert fused_calls == MLP


def test_on_cuda_a_group_becomes_our_operator(fused_calls):
    with FakeTensorMode(), torch.device("cuda"):
        model, x = mlp().requires_grad_(False), rows()
    module = torch._dynamo.export(model)(x).graph_module
    fuse_graph(module)
    graph = torch.export.export(module, (x,)).graph
    assert sum(str(node.target).startswith("fusedlinear.") for node in graph.nodes) == 1


def test_by_name_through_inductor_with_gradients(fused_calls):
    model, x = mlp(), rows()
    compiled = torch.compile(model, backend="fusedlinear", fullgraph=True, options={"max_autotune": False})
    exact = copy.deepcopy(model).double()
    results = [
        [y, *torch.autograd.grad(y.square().sum(), list(each.parameters()))]
        for each, y in ((model, compiled(x)), (model, model(x)), (exact, exact(x.double())))
    ]
    assert_accurate(*results)
    assert set(fused_calls) == set(MLP)


def test_the_name_needs_no_entry_point_if_dynamo_is_imported_first():
    script = (
        "import importlib.metadata as m; m.entry_points = lambda **_: m.EntryPoints()\n"
        "import torch._dynamo, fusedlinear; print(torch._dynamo.lookup_backend('fusedlinear').__name__)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(fl.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "compile_graph\n", done.stderr
