"""What the backward pass saves, higher derivatives, autocast and training."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fusedlinear as fl
from fusedlinear.integration.dispatch import record
from stale_parameters import EDITS, assert_differentiates_the_forward_pass
from support import ELEMENTWISE, assert_accurate, assert_gradients_accurate, assert_within, fused, make, plain

FORMS = pytest.mark.parametrize(
    ("widths", "gated"),
    [([5, 7], False), ([5, 7], True), ([5, 7, 6, 3], False)],
    ids=["layer", "gated", "chain"],
)


def _saved(spec, x, params):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        y = fused(spec, x, params)
    return y, {tensor.data_ptr() for tensor in saved}


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh"])
def test_only_what_the_wanted_gradients_need_is_saved(kernels, activation):
    spec, x, (weight, bias) = make([5, 7], 4, activation, device=kernels.device)
    y, saved = _saved(spec, x, [weight, bias.requires_grad_()])
    assert saved == {y.data_ptr()}
    y, saved = _saved(spec, x, [weight.detach().requires_grad_(), bias])
    assert saved == {y.data_ptr(), x.data_ptr()}
    y, saved = _saved(spec, x.requires_grad_(), [weight, bias])
    assert saved == {y.data_ptr(), weight.data_ptr()}


def test_a_narrow_chain_saves_no_hidden_state(kernels):
    spec, x, params = make([5, 32, 32, 3], dtype=torch.bfloat16, device=kernels.device)
    y = fused(spec, x, [param.requires_grad_() for param in params])
    saved_x, *snapshot = y.grad_fn.saved_tensors
    assert saved_x.data_ptr() == x.data_ptr()
    torch.testing.assert_close(snapshot, params, rtol=0, atol=0)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_chain_differentiates_the_forward_pass_that_ran(kernels, launches, order, edit):
    call = make([5, 7, 6, 3], 9, "tanh", device=kernels.device)
    assert_differentiates_the_forward_pass(fused, edit, *call, order=order)
    assert launches[0] == "chain" and "chain_backward" in launches


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("gated", [False, True])
def test_a_layer_differentiates_the_forward_pass_that_ran(kernels, gated, edit):
    call = make([5, 7], 9, "gelu", device=kernels.device, gated=gated)
    assert_differentiates_the_forward_pass(fused, edit, *call)


def test_a_derived_bias_can_be_edited_in_place_before_a_second_derivative(backend):
    spec, x, (weight, bias, *rest) = make([5, 7, 3], 9, "tanh", device=backend.device)
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]

    def gradients(function):
        derived = bias * 2
        y = function(spec, x, [weight, derived, *rest])
        derived.mul_(3)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves)

    torch.testing.assert_close(gradients(fused), gradients(plain))


@FORMS
def test_under_autocast_the_input_can_be_edited_in_place(backend, widths, gated):
    spec, x, params = make(widths, 9, "tanh", device=backend.device, gated=gated)
    leaves = [param.requires_grad_() for param in params]

    def gradients(edit):
        state = x.clone()
        with torch.autocast(backend.device.type, torch.bfloat16):
            y = fused(spec, state, params)
        edit(state)
        return torch.autograd.grad(y.sum(), leaves)

    torch.testing.assert_close(gradients(torch.Tensor.zero_), gradients(lambda state: None), rtol=0, atol=0)


@FORMS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_gradient_has_memory_of_its_own(kernels, widths, gated, dtype):
    spec, x, params = make(widths, 9, dtype=dtype, device=kernels.device, gated=gated)
    fused(spec, x, [param.requires_grad_() for param in params]).sum().backward()
    assert [param.grad.untyped_storage().nbytes() for param in params] == [param.nbytes for param in params]


def test_the_derivative_and_the_bias_gradient_are_one_launch(kernels, launches):
    assert_gradients_accurate(*make([5, 7], 300, "gelu", device=kernels.device))
    assert launches[1:] == ["sum_gradients"]


@FORMS
@pytest.mark.parametrize("index", range(3))
def test_any_one_gradient_alone(backend, widths, gated, index):
    spec, x, params = make(widths, 9, "elu", device=backend.device, gated=gated)
    assert_gradients_accurate(spec, x, params, [at == index for at in range(1 + len(params))])


@pytest.mark.parametrize("activation", [name for name in ELEMENTWISE if name != "step"])
@pytest.mark.parametrize("gated", [False, True])
def test_third_derivatives_in_float64(backend, activation, gated):
    spec, x, params = make([3, 4], 2, activation, torch.float64, backend.device, gated=gated)
    leaves = [tensor.requires_grad_() for tensor in (x, *params)]

    def derivatives(function):
        loss, found = function(spec, x, params).sin().sum(), []
        for _ in range(3):
            grads = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
            loss, found = sum(grad.sin().sum() for grad in grads), [*found, *grads]
        return found

    torch.testing.assert_close(derivatives(fused), derivatives(plain), rtol=1e-9, atol=1e-9)


def test_a_loss_on_the_second_derivative_of_a_tanh_net(backend):
    spec, x, params = make([2, 20, 20, 1], 50, "tanh", device=backend.device)

    def residual_gradients(function, dtype):
        point, *weights = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, *params)]
        u = function(spec, point, weights)
        (first,) = torch.autograd.grad(u.sum(), point, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), point, create_graph=True)
        loss = (first[:, 1] - second[:, 0] + u[:, 0]).square().mean()
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, weights)])

    exact = residual_gradients(plain, torch.float64)
    assert_within(
        residual_gradients(fused, torch.float32), residual_gradients(plain, torch.float32), exact, exact.abs()
    )


@FORMS
def test_batched_gradients(backend, widths, gated):
    spec, x, params = make(widths, 2, "tanh", device=backend.device, gated=gated)
    params[0].requires_grad_()
    found = [
        torch.autograd.functional.jacobian(lambda x, f=function: f(spec, x, params), x, vectorize=True)
        for function in (fused, plain)
    ]
    torch.testing.assert_close(*found)


TRANSFORMS = {
    "vmap": torch.func.vmap,
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum()),
    "jacrev": torch.func.jacrev,
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (torch.ones_like(x),)),
    "hessian": torch.func.hessian,
    "jacfwd of jacfwd": lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
}


@pytest.mark.launches_nothing
@FORMS
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func(backend, widths, gated, transform):
    spec, x, params = make(widths, 2, "tanh", device=backend.device, gated=gated)
    ours = transform(lambda x: fused(spec, x, params))
    if backend.name == "triton" and transform is not torch.func.vmap:
        with pytest.raises(RuntimeError, match=r"torch\.func"):
            ours(x)
    else:
        torch.testing.assert_close(ours(x), transform(lambda x: plain(spec, x, params))(x))


@FORMS
def test_one_vmap_without_gradients_is_one_launch(kernels, launches, widths, gated):
    spec, x, params = make(widths, (3, 2), "tanh", device=kernels.device, gated=gated)
    assert_accurate(spec, x, params, torch.func.vmap(lambda x: fused(spec, x, params))(x))
    assert len(launches) == 1


@pytest.mark.kernels
def test_a_chain_that_was_differentiated_twice_runs_on_torch_ops_from_then_on(launches, monkeypatch):
    monkeypatch.setattr("fusedlinear.runtime.support._serves", lambda backend, x: True)
    spec, x, params = make([2, 8, 8, 1], 9, "tanh", device="cuda" if torch.cuda.is_available() else "cpu")
    leaves = [each.requires_grad_() for each in (x, *params)]

    def derivatives(function):
        (slope,) = torch.autograd.grad(function(spec, x, params).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves[:-1])

    with record() as calls:
        for _ in range(3):
            torch.testing.assert_close(derivatives(fused), derivatives(plain))
    assert ([call.route for call in calls], launches) == (["triton", "torch", "torch"], ["chain"])


@pytest.mark.launches_nothing
@FORMS
def test_tangents_are_never_dropped(backend, widths, gated):
    spec, x, params = make(widths, 2, "tanh", device=backend.device, gated=gated)
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        if backend.name == "triton":
            with pytest.raises(RuntimeError, match="forward-mode"):
                fused(spec, dual, params)
        else:
            torch.testing.assert_close(
                *(forward_ad.unpack_dual(f(spec, dual, params)) for f in (fused, plain))
            )


@pytest.mark.parametrize("activation", [None, "elu"])
@FORMS
def test_the_output_can_be_edited_in_place(backend, widths, gated, activation):
    def edited(*arguments):
        return fused(*arguments).add_(1).sub_(1)

    spec, x, params = make(widths, (2, 3), activation, device=backend.device, gated=gated)
    leaves = [tensor.requires_grad_() for tensor in (x, *params)]
    torch.testing.assert_close(
        *(torch.autograd.grad(f(spec, x, params).sum(), leaves) for f in (edited, plain))
    )


def test_the_input_of_frozen_weights_can_be_edited_in_place(backend):
    spec, x, params = make([5, 7, 5], device=backend.device)
    x.requires_grad_()

    def residual(function):
        state = x.clone()
        state += function(spec, state, params)
        return torch.autograd.grad(state.sum(), x)

    torch.testing.assert_close(residual(fused), residual(plain))


@FORMS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ["tanh", "softplus"])
def test_autocast_gives_the_dtypes_of_nn_linear(backend, widths, gated, dtype, activation):
    spec, x, params = make(
        [8 * width for width in widths], 70, activation, device=backend.device, gated=gated
    )
    grad = torch.randn_like(plain(spec, x, params)).to(dtype)

    def results(function, *tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.autocast(backend.device.type, dtype):
            with torch.no_grad():
                inferred = function(spec, leaves[0], leaves[1:])
            y = function(spec, leaves[0], leaves[1:])
        return inferred, y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))

    exact = results(plain, *(tensor.to(dtype).double() for tensor in (x, *params)))
    for values in zip(results(fused, x, *params), results(plain, x, *params), exact, strict=True):
        assert_within(*values)
    assert fused(spec, x, params).dtype == torch.float32


def test_a_chain_under_autocast_is_still_one_launch(kernels, launches):
    model = fl.FusedMLP([5, 32, 3], device=kernels.device)
    with torch.no_grad(), torch.autocast(kernels.device.type, torch.bfloat16):
        assert model(torch.randn(9, 5, device=kernels.device)).dtype == torch.bfloat16
    assert launches == ["chain"]


@FORMS
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, widths, gated, reentrant):
    spec, x, params = make(widths, 9, "gelu", device=backend.device, gated=gated)
    leaves = [tensor.requires_grad_() for tensor in (x, *params)]
    checkpoint(lambda x: fused(spec, x, params), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(
        [t.grad for t in leaves], torch.autograd.grad(plain(spec, x, params).sum(), leaves)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_follows_torchs_loss_curve(backend, dtype):
    reference = nn.Sequential(nn.Linear(3, 10), nn.Sigmoid(), nn.Linear(10, 5), nn.Sigmoid(), nn.Linear(5, 1))
    model = fl.FusedMLP([3, 10, 5, 1], "sigmoid")
    model.load_state_dict(reference.state_dict())
    x = torch.randn(60, 3, device=backend.device)
    target = x[:, :1] - x[:, 1:2].abs()

    def losses(model):
        model = copy.deepcopy(model).to(backend.device)
        optimizer, curve = torch.optim.Adam(model.parameters(), 0.05), []
        for _ in range(25):
            with torch.autocast(backend.device.type, torch.bfloat16, dtype == torch.bfloat16):
                loss = (model(x) - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        return curve

    ours = losses(model)
    assert ours[-1] < ours[0] / 2
    assert ours == pytest.approx(losses(reference), rel=math.sqrt(torch.finfo(dtype).eps))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("only_first_weight", [False, True])
def test_a_backward_kernel_that_spills_gives_way_to_its_halves(
    kernels, launches, monkeypatch, autocast, only_first_weight
):
    from fusedlinear.runtime.triton.chain_backward import ChainBackwardRunner

    monkeypatch.setattr(ChainBackwardRunner, "spilled_bytes", lambda runner, tensors: 1000)
    dtype = torch.float32 if autocast else torch.float16
    spec, x, params = make([5, 12, 9, 7, 6, 8, 3], 70, "tanh", dtype, kernels.device)
    leaves = [param.requires_grad_() for param in params[: 1 if only_first_weight else None]]

    def gradients(function, x, params, leaves):
        with torch.autocast(kernels.device.type, torch.float16, autocast):
            y = function(spec, x, params)
        return torch.autograd.grad(y.double().square().sum(), leaves)

    wide = [param.detach().double().requires_grad_() for param in params]
    found = [gradients(f, x, params, leaves) for f in (fused, plain)] + [
        gradients(plain, x.double(), wide, wide[: len(leaves)])
    ]
    assert_within(*(torch.cat([each.flatten() for each in grads]) for grads in found))
    # Twice in halves makes four parts, and those that spill even then are kept.
    assert launches.count("chain_backward") == 4
