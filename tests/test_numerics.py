"""Edges of arithmetic: float32 on tensor cores, non-finite values, and the tails of activations."""

import math

import pytest
import torch

import fusedlinear as fl
from fusedlinear.activations import resolve
from fusedlinear.planning import planner
from fusedlinear.planning.planner import Limits
from fusedlinear.planning.plans import ChainStep, LayerStep
from fusedlinear.runtime.forward import plan_route
from support import (
    DTYPES,
    ELEMENTWISE,
    PLAIN,
    assert_accurate,
    assert_within,
    device_facts,
    fused,
    make,
    plain,
    problem_for,
    run_plan,
)

FLOAT32_STEPS = {
    "inline": LayerStep(32, 32, 64, 4, 3, "split"),
    "staged": LayerStep(64, 64, 32, 4, 3, "split", staged=True),
    "vector": LayerStep(1, 8, 256, 4, 1, "vector"),
    "chain": ChainStep(64, 64, 4, "split", streamed=64),
}
each_float32_step = pytest.mark.parametrize("step", FLOAT32_STEPS.values(), ids=FLOAT32_STEPS)


@pytest.mark.parametrize("rows", [1, 20, 200])
def test_float32_is_not_tf32(backend, rows):
    x, one = torch.full((rows, 1), 2049.0, device=backend.device), torch.ones(1, 1, device=backend.device)
    assert (fl.linear(x, one) == 2049).all()
    assert (fl.mlp(x, [one, one]) == 2049).all()


@pytest.mark.emulated
@each_float32_step
def test_pieces_add_up_to_every_bit(kernels, step):
    spec, x, _ = make([16, 16], 8, None, device=kernels.device, bias=False)
    x *= 10.0 ** torch.linspace(-28, 36, 16, device=x.device)
    x[0, :2] = x.new_tensor([1, -1]) * torch.finfo(x.dtype).max
    assert torch.equal(run_plan((step,), spec, x, [torch.eye(16, device=x.device)])[0], x)


@each_float32_step
def test_badly_scaled_columns_keep_their_small_terms(kernels, step):
    spec, x, (weight, bias) = make(
        [96, 64], 64 if step.arithmetic == "split" else 3, None, device=kernels.device
    )
    scale = torch.logspace(-6, 6, 96, device=x.device)
    x, params = x * scale, [weight / scale, bias]
    assert_accurate(spec, x, params, run_plan((step,), spec, x, params)[0])


# name: (step, inputs, rows, outputs)
LONG_SUMS = {
    "inline": (FLOAT32_STEPS["inline"], 16384, 8, 16),
    "staged": (FLOAT32_STEPS["staged"], 16384, 8, 16),
    "tma": (LayerStep(64, 64, 32, 4, 3, "split", tma=True, staged=True), 8192, 64, 64),
    "plain": (LayerStep(64, 64, 16, 4, 3), 4096, 64, 64),
    "chain": (ChainStep(64, 64, 4, "split", streamed=32), 8192, 64, 64),
    "split-K": (LayerStep(16, 32, 32, 4, 3, "split", splits=250), 16384, 4, 32),
}


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("form", LONG_SUMS)
def test_a_long_sum_of_positive_terms_does_not_drift(kernels, form):
    step, inputs, rows, outputs = LONG_SUMS[form]
    spec, x, params = make([inputs, outputs], rows, None, device=kernels.device)
    if form == "tma" and device_facts(x.device).capability < 90:
        pytest.skip("this GPU has no TMA")
    x, params = x.abs(), [param.abs() for param in params]
    ours, exact = run_plan((step,), spec, x, params)[0], plain(spec, x.double(), [p.double() for p in params])
    assert_accurate(spec, x, params, ours)
    # Whatever torch's own error: a single run over these sums is off by about twice this.
    assert (ours - exact).norm() < 1.2 * torch.finfo(x.dtype).eps * exact.norm()


def _truncating_product(a, b, total):
    """A tensor core's sum: exact products, 16 at a time, rounded toward zero."""
    for start in range(0, a.shape[1], 16):
        exact = total.double() + a[:, start : start + 16].double() @ b[start : start + 16].double()
        total = exact.float()
        total = torch.where(total.abs() > exact.abs(), total.nextafter(torch.zeros(())), total)
    return total


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tensor cores truncate")
def test_the_split_survives_tensor_cores_that_truncate(kernels, monkeypatch):
    from triton.runtime import interpreter

    def create_dot(builder, a, b, total, *_):
        result = _truncating_product(*(torch.from_numpy(each.data.copy()) for each in (a, b, total)))
        return interpreter.TensorHandle(result.numpy(), total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)
    spec, x, params = make([2048, 64], 64, None)
    x, params = x.abs(), [param.abs() for param in params]
    exact = plain(spec, x.double(), [param.double() for param in params])
    assert_accurate(spec, x, params, run_plan((FLOAT32_STEPS["staged"],), spec, x, params)[0])
    # Added up inside them, even exact products drift.
    inside = _truncating_product(x, params[0].T, params[1].expand(64, 64))
    assert (inside - exact).norm() > 4 * (plain(spec, x, params) - exact).norm()


@pytest.mark.emulated
@each_float32_step
def test_infinities_in_float32_operands_make_what_torch_makes(kernels, step):
    spec, x, (weight, bias) = make([20, 12], 6, None, device=kernels.device)
    x[0, 3], x[1, 4], x[2, 5], x[3, 6], x[3, 7] = math.inf, -math.inf, math.nan, math.inf, math.inf
    weight[0, 3], weight[1, 3], weight[2, 3], weight[3, 9], x[4, 9] = 0, 1, -math.inf, math.inf, 0.5
    assert_accurate(spec, x, [weight, bias], run_plan((step,), spec, x, [weight, bias])[0])


@pytest.mark.parametrize("rows", [20, 100])
@pytest.mark.parametrize("widths", [[256, 96], [48, 64, 64]], ids=["layer", "chain"])
def test_allowed_tf32_is_rounded_not_truncated(kernels, tf32, widths, rows):
    spec, x, params = make(widths, rows, None, device=kernels.device)
    problem = problem_for(spec, x, params)
    plans = [p for p in planner.short_list(problem, device_facts(x.device)) if "tf32" in str(p[0].step)]
    routes = [plan_route(problem, p, device_facts(x.device), Limits(True), [x, *params]) for p in plans[:2]]
    exact = plain(spec, x.double(), [param.double() for param in params])
    errors = [(route.run([x, *params])[0] - exact).norm() / exact.norm() for route in routes]
    # One product is off by 2.9e-4 with rounded operands, and by 7.7e-4 with truncated ones.
    assert errors and all(1e-4 < error < 3.3e-4 * math.sqrt(spec.depth) for error in errors)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh", "step", "sin"])
@pytest.mark.parametrize("widths", [[7, 5], [7, 10, 5, 3]], ids=["layer", "chain"])
def test_a_non_finite_input_stays_in_its_row(backend, widths, activation, value, dtype):
    spec, x, params = make(widths, 6, activation, dtype, backend.device)
    clean = fused(spec, x, params)
    x[2, 1] = value
    ours = fused(spec, x, params)
    assert torch.equal(ours.isnan(), plain(spec, x, params).isnan())
    assert torch.equal(ours[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_padding_makes_no_nan_in_a_chain_or_its_gradients(kernels, dtype):
    spec, x, params = make([7, 10, 5, 3], 70, "tanh", dtype, kernels.device)
    x[2, 1] = math.inf
    step = ChainStep(64, 64, 4, "split" if dtype == torch.float32 else "native", resident=True)
    assert_accurate(spec, x, params, run_plan((step,), spec, x, params)[0])
    leaves = [tensor.requires_grad_() for tensor in (x, *params)]
    ours, theirs = (
        torch.autograd.grad(function(spec, x, params).sum(), leaves) for function in (fused, plain)
    )
    assert all(torch.equal(a.isnan(), b.isnan()) for a, b in zip(ours, theirs, strict=True))


def _at_sums(sums, activation, dtype, device):
    """(value, gradient) of ours, of torch and in float64, where a layer's sums are exactly `sums`."""
    z = torch.as_tensor(sums, dtype=torch.float64).to(device, dtype)[:, None]
    activation, results = resolve(activation), []
    for function, x in (
        (lambda x: fl.linear(x, x.new_ones(1, 1), None, activation), z.clone()),
        (lambda x: PLAIN[activation.name](x, *activation.scalars), z.clone()),
        (lambda x: PLAIN[activation.name](x, *activation.scalars), z.double().clone()),
    ):
        y = function(x.requires_grad_())
        results.append((y.detach(), *torch.autograd.grad(y.sum(), x)))
    return results


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ELEMENTWISE)
@pytest.mark.parametrize(
    "sums", [[50, -50], [1e4, -1e4], torch.linspace(-9, 9, 60).tolist()], ids=["50", "1e4", "9"]
)
def test_large_sums_do_not_overflow(backend, sums, activation, dtype):
    size = torch.tensor(sums, dtype=torch.float64, device=backend.device).abs()[:, None]
    if (activation, dtype) == ("gelu_tanh", torch.float64):
        size = size**2  # the reference itself cancels here: it multiplies 1 - tanh^2 by a cubic
    for ours, peer, exact in zip(*_at_sums(sums, activation, dtype, backend.device), strict=True):
        assert ours.isfinite().all()
        assert_within(ours, peer, exact, size.clamp(1, 50))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("activation", "sums"),
    [
        ("tanh", [1e-20, -1e-6, 1e-3]),
        ("elu", [-1e-20, -1e-6, -1e-3, -7, -30]),
        ("softplus", [-1e-6, -17, -30, -60]),
        ("sigmoid", [-20, -60]),
        ("silu", [1e-20, -20]),
        ("sin", [1e-20, -1e-6, 1e-3, 0.02]),
    ],
)
def test_small_results_keep_their_digits(backend, activation, sums, dtype):
    ours, _, exact = _at_sums(sums, activation, dtype, backend.device)
    for found, right in zip(ours, exact, strict=True):
        # The exponential of a sum of 60 magnifies one float32 rounding 60 times.
        limit = 2 * torch.finfo(dtype).eps + 60 * torch.finfo(torch.float32).eps
        assert ((found - right).abs() <= limit * right.abs()).all()


def _angles_of_every_size(count, dtype):
    """Of both signs, from 1 up to the largest that `dtype` holds, in random order."""
    sizes = 2 ** torch.linspace(0, math.log2(torch.finfo(dtype).max) - 1e-3, count, dtype=torch.float64)
    return (sizes * torch.randn(count).sign())[torch.randperm(count)]


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_sine_and_its_derivative_are_right_at_angles_of_every_size(kernels, dtype):
    angles = torch.cat([_angles_of_every_size(500, dtype), torch.tensor([math.inf, -math.inf, math.nan])])
    for ours, peer, exact in zip(*_at_sums(angles, "sin", dtype, kernels.device), strict=True):
        assert_within(ours, peer, exact, 1.0)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_a_hidden_sine_is_right_at_angles_of_every_size(kernels, dtype):
    x = _angles_of_every_size(64 * 16, dtype).view(64, 16).to(kernels.device, dtype)
    spec, eye = make([16, 16, 16], activation="sin", bias=False)[0], torch.eye(16).to(x)
    step = ChainStep(64, 64, 4, "split" if dtype == torch.float32 else "native", resident=True)
    assert_within(run_plan((step,), spec, x, [eye, eye])[0], x.sin(), x.double().sin(), 1.0)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("hidden", [False, True], ids=["output", "hidden"])
@pytest.mark.parametrize(
    ("activation", "scale"),
    [("sigmoid", 3), ("tanh", 0.5), ("tanh", 3), ("silu", 3), ("sin", 3), ("sin", 2**22)],
)
def test_exact_sums_leave_an_activation_as_accurate_as_torchs(kernels, activation, scale, hidden, dtype):
    """torch's product has no error here, so the activation's own must pass the rule for norms."""
    x = (torch.randn(256, 16) * min(scale, torch.finfo(dtype).max / 8)).to(kernels.device, dtype)
    spec = make([16] * (2 + hidden), activation=activation, bias=False)[0]
    params = [torch.eye(16).to(x)] * spec.depth
    step = ChainStep(64, 64, 4, "split" if dtype == torch.float32 else "native")
    assert_accurate(spec, x, params, run_plan((step,), spec, x, params)[0])


def test_a_hidden_sigmoid_keeps_small_results(backend):
    one = torch.ones(1, 1, dtype=torch.bfloat16, device=backend.device)
    y = fl.mlp(-20 * one, [one, one], activation="sigmoid")
    assert y.item() == torch.sigmoid(-20 * one).item() > 0


def test_the_two_gelus_are_not_mixed_up(backend):
    values = [_at_sums([2.7, -2.7], name, torch.float32, backend.device) for name in ("gelu", "gelu_tanh")]
    for (ours, _), _, (exact, _) in values:
        assert (ours - exact).abs().max() < 1e-6
    assert (values[0][0][0] - values[1][0][0]).abs().min() > 4e-4
