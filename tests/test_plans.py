"""Every plan that the planner may pick or that `tune` may time, pinned and run."""

from dataclasses import replace

import pytest
import torch

import fusedlinear as fl
from forms import FORMS, form_of
from fusedlinear.planning.chain_candidates import chain_steps
from fusedlinear.planning.layer_candidates import layer_steps
from fusedlinear.planning.plans import LayerStep, describe_step
from fusedlinear.planning.problem import H100
from support import (
    assert_accurate,
    assert_gradients_accurate,
    assert_within,
    device_facts,
    fused,
    make,
    plain,
    problem_for,
    run_plan,
)

CUDA = torch.cuda.is_available()
bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

# name: (widths, dtype, the rows that are planned for, options). Few rows are run: a plan takes any number.
PROBLEMS = {
    "aligned": ([136, 328], bf16, 2**14, {}),
    "in-by-out": ([136, 328], f16, 2**14, {}),
    "odd": ([63, 200], bf16, 2**15, {}),
    "odd-wide": ([479, 264], f16, 2**14, {}),
    "two-inputs": ([2, 37], bf16, 2**15, {}),
    "few-rows": ([2100, 40], bf16, 8, {}),
    "few-rows-float32": ([2100, 24], f32, 2, {}),
    "long-float32": ([2100, 24], f32, 64, {}),
    "float32": ([100, 136], f32, 2**15, {}),
    "float64": ([50, 40], f64, 64, {}),
    "gated": ([72, 200], bf16, 2**14, {"gated": True}),
    "gated-few-rows": ([2048, 40], f16, 32, {"gated": True}),
    "gated-float32": ([40, 72], f32, 2**15, {"gated": True}),
    "tiny-chain": ([3, 10, 5, 1], f16, 2**20, {}),
    "narrow-chain": ([31, 64, 64, 3], bf16, 2**20, {}),
    "128-chain": ([64, 128, 100, 16], f16, 2**20, {}),
    "256-chain": ([63, 256, 200, 4], f16, 2**20, {}),
    "streamed-chain": ([300, 128, 70], f16, 2**20, {}),
    "float32-chain": ([17, 64, 40, 6], f32, 64, {}),
    "float32-streamed-chain": ([300, 70, 6], f32, 64, {}),
}

# Their candidates hold the forms that test_forms.py lacks, because only `tune` or a whole GPU takes them.
OTHER_FORMS = ["odd-wide", "few-rows", "few-rows-float32", "long-float32", "tiny-chain"]


def _steps(name, spec, x, params, facts=None):
    problem = replace(problem_for(spec, x, params), rows=PROBLEMS[name][2])
    facts = facts or device_facts(x.device)
    steps = chain_steps(problem, facts)
    if spec.depth == 1:  # the interpreter has no pipeline, so there its depth changes nothing
        found = layer_steps(problem, facts, thorough=True)
        steps += found if CUDA else {str(step): step for step in found}.values()
    assert steps
    return steps


def _call(name, device, rows, activation):
    widths, dtype, _, options = PROBLEMS[name]
    spec, x, params = make(widths, rows, activation, dtype, device, **options)
    if name == "in-by-out":
        params[0] = params[0].T.contiguous().T
    return spec, x, params


def _rows(step):
    height = step.m if isinstance(step, LayerStep) else step.rows
    return 2 * height + 3 if height > 1 else 3


def test_no_form_of_plan_is_left_out_of_the_compiled_tests():
    found = {}
    for name in PROBLEMS:
        call = _call(name, "cpu", 1, "relu")
        found[name] = {form_of(describe_step(problem_for(*call), step)) for step in _steps(name, *call, H100)}
    tested = {form.on_h100 for form in FORMS.values()}.union(*(found[name] for name in OTHER_FORMS))
    assert set().union(*found.values()) - tested == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.forms, pytest.mark.emulated] if name in OTHER_FORMS else [])
        for name in PROBLEMS
    ],
)
def test_every_candidate_is_accurate(kernels, name):
    spec, x, params = _call(name, kernels.device, 259, "gelu")
    for step in _steps(name, spec, x, params):
        rows = x[: _rows(step)]
        assert_accurate(spec, rows, params, run_plan((step,), spec, rows, params, multiprocessors=2)[0])


@pytest.mark.parametrize("name", ["aligned", "few-rows", "gated", "gated-few-rows", "gated-float32"])
def test_every_layer_candidate_keeps_its_sums(kernels, name):
    spec, x, params = _call(name, kernels.device, 40, "silu")
    for step in _steps(name, spec, x, params):
        if isinstance(step, LayerStep):
            y, *sums = run_plan((step,), spec, x, params, keep_sums=True)
            assert_accurate(spec, x, params, y)
            for z, pair in zip(sums, spec.pairs(params), strict=True):
                assert_accurate(make([1, 1], activation=None)[0], x, pair, z)


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_candidate_is_exact_on_small_integers(kernels, name):
    """On a GPU, many times over many tiles: a race or an assembler fault shows as a wrong integer."""
    spec, x, params = _call(name, kernels.device, 20011 if CUDA and PROBLEMS[name][2] > 64 else 5, "relu")
    for tensor in (x, *params):  # sparse enough that every sum fits bfloat16's 8 bits
        density = 1.0 if tensor is x else min(1.0, 4 / tensor.shape[-1])
        tensor.copy_(torch.randint_like(tensor, -1, 2) * (torch.rand_like(tensor) < density))
    exact = plain(spec, x.double(), [param.double() for param in params])
    assert 0 < exact.abs().max() <= 256
    for step in _steps(name, spec, x, params):
        for _ in range(10 if CUDA else 1):
            assert torch.equal(run_plan((step,), spec, x, params)[0].double(), exact), step


@pytest.mark.slow
@pytest.mark.parametrize("wanted", ["all", "weights", "biases", "first", "x and first"])
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [([31, 64, 64, 3], bf16), ([64, 128, 100, 16], f16), ([2, 20, 20, 20, 1], f32)],
    ids=str,
)
def test_a_chains_backward_pass_runs_on_chip(kernels, launches, widths, dtype, wanted):
    spec, x, params = make(widths, 1100, "relu" if dtype == f16 else "tanh", dtype, kernels.device)
    flags = {
        "all": [True] * (1 + len(params)),
        "weights": [False] + [param.dim() == 2 for param in params],
        "biases": [False, True] + [param.dim() == 1 for param in params[1:]],
        "first": [False, True] + [False] * (len(params) - 1),
        "x and first": [True, True] + [False] * (len(params) - 1),
    }[wanted]
    assert_gradients_accurate(spec, x, params, flags)
    assert "chain_backward" in launches or device_facts(kernels.device).capability // 10 not in (9, 10)


@pytest.mark.parametrize("depth", [1, 4, 12])
def test_the_gradient_bound_refuses_an_error_of_tf32s_size(depth):
    spec, x, params = make([64] * (depth + 1), 300, "tanh")

    def rounds_gradients(spec, x, params):
        for tensor in (x, *params):
            if tensor.requires_grad:
                tensor.register_hook(lambda grad: grad * (1 + 3e-4 * torch.randn_like(grad)))
        return plain(spec, x, params)

    # A bias, because outputs too small for the rule on norms rest on this bound alone.
    wanted = [False, False, True] + [False] * (len(params) - 2)
    assert_gradients_accurate(spec, x, params, wanted, function=plain)
    with pytest.raises(AssertionError, match="an element is off"):
        assert_gradients_accurate(spec, x, params, wanted, function=rounds_gradients)


@pytest.mark.parametrize(
    ("widths", "dtype", "gated"),
    [
        ([63, 40], bf16, False),
        ([64, 40], f16, True),
        ([3, 10, 5, 1], f32, False),
        ([17, 256, 256, 6], f32, False),
        ([384, 128, 128, 128], bf16, False),
        ([9, 200, 256, 30, 7, 64, 100, 16, 2], f16, False),
    ],
    ids=str,
)
def test_inference_is_one_launch(kernels, launches, widths, dtype, gated):
    assert_accurate(*make(widths, 2, "relu", dtype, kernels.device, gated=gated))
    assert len(launches) == 1


@pytest.mark.parametrize("widths", [[16, 16], [16, 32, 8]], ids=["layer", "chain"])
def test_offsets_beyond_32_bits(kernels, widths):
    """The rows lie 2^30 elements apart. Pages that are never touched take no memory on a CPU."""
    spec, rows, params = make(widths, 3, dtype=f16, device=kernels.device)
    x = rows.new_empty(2**31 + 16).as_strided((3, 16), (2**30, 1)).copy_(rows)
    assert_accurate(spec, x, params)


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("widths", [[64, 64], [64, 64, 64], [8, 512]], ids=str)
def test_more_than_2_31_elements_and_65535_row_tiles(widths):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of free GPU memory")
    spec, last, params = make(widths, 130, dtype=f16, device="cuda")
    x = last.new_zeros(2**31 // max(widths) + 130, widths[0])
    x[-130:] = last
    with fl.backend("triton"):
        y = fused(spec, x, params)[-130:]
    assert_within(y, plain(spec, last, params), plain(spec, last.double(), [p.double() for p in params]))
