"""The self-check passes right kernels, and retires wrong ones."""

import warnings

import pytest
import torch

from fusedlinear.backends import routes
from fusedlinear.backends.forward import plan_route
from fusedlinear.backends.problems import problem_of
from fusedlinear.backends.support import kernel_device
from fusedlinear.planning import planner
from support import DTYPES, assert_accurate, assert_gradients_accurate, fused, make, plain


@pytest.fixture
def steps(kernels, monkeypatch):
    from fusedlinear.backends.triton import steps

    monkeypatch.setenv("FUSEDLINEAR_SELF_CHECK", "1")
    monkeypatch.setattr(steps, "verdicts", {})
    return steps


@pytest.fixture
def broken(steps, monkeypatch):
    """Every forward kernel adds 1 to its last element."""
    build = steps._forward_runner

    def build_broken(*arguments):
        runner = build(*arguments)

        def run(x, params):
            outputs = runner(x, params)
            outputs[0].view(-1)[-1] += 1
            return outputs

        return run

    monkeypatch.setattr(steps, "_forward_runner", build_broken)


def _as_auto(spec, x, params):
    """The kernels' route with torch ops to fall back on, as the default backend has it."""
    problem, facts = problem_of(spec, x, params), kernel_device("triton", x, params)
    return plan_route(problem, planner.plan(problem, facts, True), facts, x.device, strict=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["relu", "step", "sigmoid"])
@pytest.mark.parametrize(
    ("widths", "gated"), [([20, 600], False), ([20, 30], True), ([9, 32, 20, 4], False)], ids=str
)
def test_right_kernels_pass(steps, kernels, widths, gated, activation, dtype):
    spec, x, params = make(widths, 6, activation, dtype, kernels.device, gated=gated)
    assert_gradients_accurate(spec, x.T.contiguous().T, params)
    assert set(steps.verdicts.values()) == {None}


def test_it_runs_once_and_leaves_the_random_state_alone(steps, kernels, launches):
    spec, x, params = make([8, 8], 9, dtype=torch.float16, device=kernels.device)
    state = torch.get_rng_state(), torch.get_device_module(kernels.device).get_rng_state() if x.is_cuda else x
    fused(spec, x, params)
    routes.forget()
    fused(spec, x[:5], params)
    assert len(launches) == 3
    assert torch.equal(state[0], torch.get_rng_state())
    assert not x.is_cuda or torch.equal(state[1], torch.cuda.get_rng_state())


def test_a_wrong_kernel_is_an_error_under_triton_even_on_zeros(broken, kernels):
    spec, x, params = make([8, 8], device=kernels.device)
    with pytest.raises(RuntimeError, match="self-check found an error"):
        fused(spec, x * 0, [param * 0 for param in params])


def test_a_wrong_kernel_is_retired_with_one_warning(broken, kernels):
    spec, x, params = make([8, 8, 8], device=kernels.device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for route in (_as_auto(spec, x, params), _as_auto(spec, x, params)):
            for _ in range(2):
                assert_accurate(spec, x, params, route.run(x, params)[0])
            assert route.describe()[0] == "torch"
    (warning,) = caught
    assert kernel_device("triton", x, params).name in str(warning.message)
    assert f"torch {torch.__version__}" in str(warning.message)


def test_during_capture_an_unchecked_kernel_gives_way(steps, kernels, launches, monkeypatch):
    spec, x, params = make([8, 8], activation="tanh", device=kernels.device)
    route = _as_auto(spec, x, params)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "_capturing", lambda device: True)
        assert torch.equal(route.run(x, params)[0], plain(spec, x, params))
        with pytest.raises(RuntimeError, match="CUDA graph capture"):
            fused(spec, x, params)
    assert not launches
    route.run(x, params)
    assert len(launches) == 2


@pytest.mark.parametrize("mode", ["autocast", "tf32"])
@pytest.mark.parametrize("widths", [[20, 40], [9, 32, 4]], ids=str)
def test_right_kernels_pass_at_lower_precision(steps, kernels, widths, mode, request):
    if mode == "tf32":
        request.getfixturevalue("tf32")
    spec, x, params = make(widths, 20, device=kernels.device)
    with torch.autocast(kernels.device.type, torch.bfloat16, mode == "autocast"):
        y = fused(spec, x, [param.requires_grad_() for param in params])
    y.sum().backward()
    assert list(steps.verdicts.values()) == [None, None]
