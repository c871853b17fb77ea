"""The default backend's mix of kernels and torch's GEMM. With no GPU, the interpreter stands in for one."""

import pytest
import torch

from fusedlinear.integration.dispatch import record
from fusedlinear.planning import planner
from fusedlinear.planning.plans import TorchStep
from fusedlinear.runtime import support, torch_ops
from support import assert_accurate, assert_gradients_accurate, assert_within, fused, make, plain

pytestmark = pytest.mark.kernels
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def forget_plans():
    for function in vars(planner).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture(autouse=True)
def torch_wins_wide_layers(monkeypatch):
    estimate = planner.microseconds

    def microseconds(problem, step, device):
        if max(problem.widths) <= 256:
            return estimate(problem, step, device)
        return 0.0 if step == TorchStep() else 1e6

    monkeypatch.setattr(planner, "microseconds", microseconds)
    monkeypatch.setattr(support, "_serves", lambda backend, x: True)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize(
    ("widths", "gated", "route"),
    [([8, 300, 16, 16, 4], False, "triton+torch"), ([8, 300], False, "torch"), ([8, 300], True, "torch")],
    ids=["mixed", "layer", "gated"],
)
def test_torchs_gemm_runs_where_it_wins_and_the_route_says_so(
    launches, widths, gated, route, activation, dtype
):
    spec, x, params = make(widths, (2, 9), activation, dtype, DEVICE, gated=gated)
    with record() as calls:
        assert_accurate(spec, x.transpose(0, 1), params)
        assert_gradients_accurate(spec, x.transpose(0, 1), params)
    assert [(call.route, "torch GEMM" in call.plan) for call in calls] == [(route, True)] * 2
    assert launches == ([] if route == "torch" else ["chain", "chain", *launches[2:]])


@pytest.mark.parametrize("training", [False, True])
def test_a_mixed_route_under_autocast(launches, training):
    spec, x, params = make([8, 300, 16, 16, 4], 40, "tanh", device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16), record():  # unrecorded, a small CPU call takes a short cut
        ours, peer = (f(spec, x, [p.requires_grad_(training) for p in params]) for f in (fused, plain))
    assert_within(ours, peer, plain(spec, x.double(), [param.double() for param in params]))
    assert launches == ["chain"]


@pytest.mark.parametrize("rows", [(), (5,), (2, 3)], ids=str)
def test_cublaslts_layer_takes_any_leading_shape(rows):
    spec, x, params = make([8, 12], rows, device=DEVICE)
    assert_accurate(spec, x, params, torch_ops.infer_in_gemm(False, [x, *params])[0])
