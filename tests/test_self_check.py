"""The self-check passes right kernels, and retires wrong ones."""

import math
import random
import re
import warnings
from functools import partial

import pytest
import torch

import fusedlinear as fl
from fusedlinear.planning import planner
from fusedlinear.planning.problem import Layout
from fusedlinear.runtime import routes
from fusedlinear.runtime.forward import plan_route
from support import (
    DTYPES,
    ELEMENTWISE,
    assert_accurate,
    assert_gradients_accurate,
    device_facts,
    fused,
    make,
    plain,
    problem_for,
)


@pytest.fixture
def steps(kernels, self_check_on):
    from fusedlinear.runtime.triton import steps

    return steps


def _plant(steps, monkeypatch, fault):
    """Every forward kernel runs as `fault(run, tensors)`."""
    for runner in (steps.LayerRunner, steps.ChainRunner):

        def faulty(self, tensors, call=runner.__call__):
            return fault(partial(call, self), tensors)

        monkeypatch.setattr(runner, "__call__", faulty)


@pytest.fixture
def broken(steps, monkeypatch):
    """Every forward kernel adds 1 to its last element."""

    def add_one(run, tensors):
        outputs = run(tensors)
        outputs[0].view(-1)[-1] += 1
        return outputs

    _plant(steps, monkeypatch, add_one)


def _as_auto(spec, x, params):
    """The kernels' route with torch ops to fall back on, as the default backend has it."""
    problem, facts = problem_for(spec, x, params), device_facts(x.device)
    plan = planner.plan(problem, facts, planner.Limits(kernels_only=True))
    return plan_route(problem, plan, facts, planner.Limits(), [x, *params])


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
                assert_accurate(spec, x, params, route.run([x, *params])[0])
            assert route.describe()[0] == "torch"
    (warning,) = caught
    assert device_facts(x.device).name in str(warning.message)
    assert f"torch {torch.__version__}" in str(warning.message)


def test_during_capture_an_unchecked_kernel_gives_way(steps, kernels, launches, monkeypatch):
    spec, x, params = make([8, 8], activation="tanh", device=kernels.device)
    route = _as_auto(spec, x, params)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "_capturing", lambda device: True)
        assert torch.equal(route.run([x, *params])[0], plain(spec, x, params))
        with pytest.raises(RuntimeError, match="CUDA graph capture"):
            fused(spec, x, params)
    assert not launches
    route.run([x, *params])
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


def _run(spec, x, params, training=False):
    y = fused(spec, x, [param.requires_grad_(training) for param in params])
    if training:
        y.backward(torch.randn_like(y))


def _without(place, index=...):
    """A fault: the kernel reads zeros at `index` of x (place 0) or of a parameter (place 1 and on)."""

    def spoil(tensors):
        tensors = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).copy_(t) for t in tensors
        ]
        tensors[place][index] = 0
        return tensors

    return spoil


LAST_COLUMN = (..., -1)
DEEP, NARROW, WIDE = [32, 64, 64, 64, 16], [3, 10, 5, 1], [11008, 32]
FORWARD_FAULTS = {
    "a sigmoid chain ignores x": (DEEP, "sigmoid", _without(0)),
    "a sigmoid chain ignores a column of x": (DEEP, "sigmoid", _without(0, LAST_COLUMN)),
    "a sigmoid chain ignores a block of a weight": (DEEP, "sigmoid", _without(3, (slice(8), slice(16)))),
    "a sigmoid chain ignores a hidden bias": (DEEP, "sigmoid", _without(4)),
    "a sigmoid chain ignores the last row of x": (DEEP, "sigmoid", _without(0, -1)),
    "a narrow chain ignores its first bias": (NARROW, "sigmoid", _without(2)),
    "a narrow chain ignores one element of a bias": (NARROW, "relu", _without(2, -1)),
    "a narrow chain ignores one element of a weight": (NARROW, "tanh", _without(1, (-1, -1))),
    "the longest chain ignores a column of x": ([16] * 17, "sigmoid", _without(0, LAST_COLUMN)),
    "a wide layer ignores its last 64 inputs": (WIDE, "relu", _without(0, (..., slice(-64, None)))),
    "a wide layer ignores its last input": (WIDE, "relu", _without(0, LAST_COLUMN)),
}


@pytest.mark.emulated
@pytest.mark.parametrize(("widths", "activation", "fault"), FORWARD_FAULTS.values(), ids=FORWARD_FAULTS)
def test_a_forward_kernel_that_ignores_part_of_its_data_fails(
    steps, kernels, monkeypatch, widths, activation, fault
):
    _plant(steps, monkeypatch, lambda run, tensors: run(fault(tensors)))
    with pytest.raises(RuntimeError, match="self-check found an error"):
        _run(*make(widths, 32, activation, torch.bfloat16, kernels.device))


BACKWARD_FAULTS = {
    "ignores x": ("sigmoid", _without(1)),
    "ignores a column of x": ("relu", _without(1, LAST_COLUMN)),
    "ignores its first bias": ("sigmoid", _without(3)),
    "ignores a column of the gradient": ("tanh", _without(0, LAST_COLUMN)),
    "ignores the last row of the gradient": ("relu", _without(0, -1)),
}


@pytest.mark.emulated
@pytest.mark.parametrize(("activation", "fault"), BACKWARD_FAULTS.values(), ids=BACKWARD_FAULTS)
def test_a_backward_kernel_that_ignores_part_of_its_data_fails(
    steps, kernels, monkeypatch, activation, fault
):
    """Only the parameters' gradients are wanted, so a fault in one row is diluted by all the others."""
    call = steps.ChainBackwardRunner.__call__

    def faulty(runner, grad, x, params):
        grad, x, *params = fault([grad, x, *params])
        return call(runner, grad, x, params)

    monkeypatch.setattr(steps.ChainBackwardRunner, "__call__", faulty)
    with pytest.raises(RuntimeError, match=r"backward on chip.*self-check found an error"):
        _run(*make([8, 16, 16, 4], 9, activation, torch.bfloat16, kernels.device), training=True)


@pytest.mark.emulated
@pytest.mark.parametrize("which", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("kernel", "widths"), [("tiled_layer", [256, 64]), ("chain", DEEP), ("chain_backward", [16] * 4)]
)
@pytest.mark.parametrize(
    "instruction", [r"(?:wgmma\.mma_async|mma)\.sync", r"ex2\.approx"], ids=["mma", "ex2"]
)
def test_a_kernel_that_lacks_one_instruction_fails(
    emulator, steps, kernels, monkeypatch, instruction, kernel, widths, which
):
    """These widths leave no padding, whose instructions could go unmissed."""

    def edit(ptx):
        if f".entry {kernel}(" not in ptx:
            return ptx
        found = list(re.finditer(rf"\b{instruction}[^;]*;", ptx))[which]
        return ptx[: found.start()] + ptx[found.end() :]

    monkeypatch.setattr(emulator, "edit", edit)
    with pytest.raises(RuntimeError, match="self-check found an error"):
        _run(
            *make(widths, 32, "sigmoid", torch.bfloat16, kernels.device), training=kernel == "chain_backward"
        )


def _random_call(seed, device):
    """A layer or a chain, with any activations, and x in any layout."""
    choose = random.Random(seed).choice
    depth, widest = choose([1, 2, 3, 4]), choose([3, 16, 32, 64])
    widths = [choose(range(1, widest + 1)) for _ in range(depth + 1)]
    activations = [choose([*ELEMENTWISE, "relu", fl.Sine(30.0)]) for _ in range(depth)]
    dtype = choose([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    spec, x, params = make(widths, 70, activations, dtype, device, bias=choose([True, True, False]))
    layouts = [x, x, x.T.contiguous().T, x.repeat(2, 3)[::2, ::3], x[:1].expand_as(x)]
    return spec, choose([*layouts, x.as_strided(x.shape, (1, 1))]), params


@pytest.mark.emulated
@pytest.mark.parametrize("seed", range(12))
def test_right_kernels_of_random_shapes_pass_forward_and_backward(steps, kernels, seed):
    spec, x, params = _random_call(seed, kernels.device)
    y = fused(spec, x.requires_grad_(seed % 3 > 0), [param.requires_grad_() for param in params])
    (y.sum() if seed % 2 else y.square().sum()).backward()  # the gradient of a plain sum has strides of 0
    assert set(steps.verdicts.values()) == {None}


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    "strides", [(1, 777), (1040, 1), (96, 3), (2, 1000), (4096, 16), (0, 2), (24, 0)], ids=str
)
def test_a_stand_in_keeps_the_alignment_of_strides_and_does_not_overlap(steps, strides):
    small = steps.self_check.small_layout(Layout("float16", strides), (67, 20), 20).strides
    assert [(min(s, 2), math.gcd(s, 16)) for s in small] == [(min(s, 2), math.gcd(s, 16)) for s in strides]
    addresses = {row * small[0] + column * small[1] for row in range(67) for column in range(20)}
    assert len(addresses) == (67 if strides[0] else 1) * (20 if strides[1] else 1)
