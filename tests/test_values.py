"""Results of layers, gated layers and chains against torch and float64."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fusedlinear as fl
from fusedlinear.integration.dispatch import record
from fusedlinear.planning.plans import LayerStep
from fusedlinear.runtime import routes
from fusedlinear.runtime.support import kernel_device
from support import (
    DTYPES,
    ELEMENTWISE,
    assert_accurate,
    assert_gradients_accurate,
    fused,
    make,
    plain,
    run_plan,
)

SIXTEEN_AND_32 = DTYPES[:3]
FORMS = {"layer": ([24, 40], False), "gated": ([24, 40], True), "chain": ([24, 40, 20, 5], False)}


def form(name, **options):
    widths, gated = FORMS[name]
    return make(widths, gated=gated, **options)


def test_worked_example(backend):
    weight = torch.tensor([[1.0, 0, -1], [2, 1, 0]], device=backend.device)
    bias, x = weight.new_tensor([0.5, -1]), weight.new_tensor([[1, 2, 3]])
    assert fl.linear(x, weight, bias).tolist() == [[-1.5, 3.0]]
    assert fl.linear(x, weight, bias, "ReLU").tolist() == [[0, 3]]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [((1, 1, -2), [0, 0, 0, 1]), ((2, 2, -1), [0, 1, 1, 1]), ((2, -4, 1), [1, 0, 1, 0])],
)
def test_step_makes_logic_gates(backend, weights, expected):
    x = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 1]], dtype=torch.float64, device=backend.device)
    assert fl.linear(x, x.new_tensor([weights]), activation="step").flatten().tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_two_step_layers_make_xor_and_nand(backend, dtype):
    x = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]], dtype=dtype, device=backend.device)
    weights = [x.new_tensor([[1, 1], [1, 1]]), x.new_tensor([[1, -1], [0, -1]])]
    y = fl.mlp(x, weights, [x.new_tensor([-1, -2]), x.new_tensor([-1, 0])], "step", "step")
    assert y.T.tolist() == [[0, 1, 1, 0], [1, 1, 1, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ELEMENTWISE)
def test_each_activation_and_its_gradients(backend, activation, dtype):
    assert_gradients_accurate(*make([48, 72], 70, activation, dtype, backend.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ELEMENTWISE)
def test_each_activation_inside_a_chain(backend, activation, dtype):
    assert_gradients_accurate(
        *make([20, 32, 10, 32], 130, activation, dtype, backend.device, output=activation)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu", "relu", "sigmoid", "step", None])
def test_gated_layers_and_their_gradients(backend, activation, dtype):
    assert_gradients_accurate(*make([40, 72], 70, activation, dtype, backend.device, gated=True))


@pytest.mark.parametrize(
    "activation", [nn.LeakyReLU(0.2), nn.ELU(0.5), nn.Softplus(100, 10), fl.Sine(30.0)], ids=repr
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_modules_scalars_are_used(backend, activation, dtype):
    spec, x, params = make([16, 24], 20, activation, dtype, backend.device)
    assert torch.equal(plain(spec, x, params), activation(nn.functional.linear(x, *params)))
    assert_gradients_accurate(spec, x, params)


@pytest.mark.parametrize("dtype", SIXTEEN_AND_32)
@pytest.mark.parametrize("output", ["softmax", "log_softmax"])
@pytest.mark.parametrize("widths", [[400, 120, 84, 10], [9, 100], [9, 20, 300]], ids=str)
def test_softmax_on_the_output(backend, widths, output, dtype):
    spec, x, params = make(
        widths, 9, output if len(widths) == 2 else "relu", dtype, backend.device, output=output
    )
    assert_accurate(spec, x, params)
    assert_gradients_accurate(spec, x, params)


def _relaid(tensor, how):
    """The same values (if expanded, the first row's) in another layout, with NaN all around them."""
    if how == "dense" or tensor.dim() == 0:
        return tensor
    if how == "expanded":
        return tensor[:1].expand_as(tensor)
    if how == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if how == "offset":
        return torch.cat([nan := tensor.new_full((1,), torch.nan), tensor.flatten(), nan])[1:-1].view_as(
            tensor
        )
    step = 2 if how == "strided" else 1
    buffer = tensor.new_full([step * size + 16 for size in tensor.shape], torch.nan)
    return buffer[tuple(slice(8, 8 + step * size, step) for size in tensor.shape)].copy_(tensor)


LAYOUTS = ["dense", "transposed", "sliced", "strided", "expanded", "offset"]


@pytest.mark.parametrize("how", LAYOUTS[1:])
@pytest.mark.parametrize("name", FORMS)
def test_any_layout_after_a_dense_call_of_the_same_shapes(backend, name, how):
    spec, x, params = form(name, activation="silu", dtype=torch.float16, device=backend.device)
    assert_accurate(spec, x, params)
    x, params = _relaid(x, how), [_relaid(param, how) for param in params]
    assert_accurate(spec, x, params)
    assert_gradients_accurate(spec, x, params, grad=_relaid(torch.randn_like(plain(spec, x, params)), how))


@pytest.mark.parametrize("name", FORMS)
def test_a_sums_gradient_has_stride_zero(backend, name):
    spec, x, params = form(name, activation="tanh", device=backend.device)
    assert_gradients_accurate(spec, x, params, grad=x.new_ones(()).expand_as(plain(spec, x, params)))


widths = st.one_of(st.integers(1, 70), st.sampled_from([2, 63, 64, 128, 200, 256, 479]))
leading = st.one_of(st.tuples(st.integers(1, 200)), st.lists(st.integers(1, 5), max_size=3).map(tuple))


@pytest.mark.parametrize("depths", [(1, 1), (2, 4)], ids=["layers", "chains"])
@given(data=st.data())
def test_random_shapes_strides_and_dtypes(backend, depths, data):
    torch.manual_seed(0)
    depth = data.draw(st.integers(*depths))

    def draw(strategy, count):
        return data.draw(st.lists(strategy, min_size=count, max_size=count))

    gated = depth == 1 and data.draw(st.booleans())
    names, dtype = draw(st.sampled_from(ELEMENTWISE), depth), data.draw(st.sampled_from(DTYPES))
    rows = data.draw(leading if dtype in DTYPES[1:3] else st.tuples(st.integers(1, 12)))
    biased = draw(st.booleans(), depth + gated)
    spec, x, params = make(
        draw(widths, depth + 1), rows, names, dtype, backend.device, bias=biased, gated=gated
    )
    x, *params = map(_relaid, (x, *params), draw(st.sampled_from(LAYOUTS), 1 + len(params)))
    assert_accurate(spec, x, params)


@pytest.mark.parametrize("rows", [(), (3,), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_any_leading_shape(backend, name, rows):
    spec, x, params = form(name, rows=rows, activation="tanh", device=backend.device)
    assert fused(spec, x, params).shape == (*rows, FORMS[name][0][-1])
    assert_gradients_accurate(spec, x, params)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("activation", ["sigmoid", "gelu"])
@pytest.mark.parametrize(
    ("rows", "widths"), [(0, [3, 4]), (2, [0, 4]), (2, [3, 0]), ((2, 0), [3, 4, 5]), (2, [3, 0, 5])]
)
def test_empty_tensors_forward_and_backward(backend, rows, widths, activation):
    spec, x, params = make(widths, rows, activation, device=backend.device)
    assert torch.equal(fused(spec, x, params), plain(spec, x, params))
    leaves = [tensor.requires_grad_() for tensor in (x, *params)]
    ours, theirs = (
        torch.autograd.grad(function(spec, x, params).sum(), leaves) for function in (fused, plain)
    )
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("dtype", SIXTEEN_AND_32)
@pytest.mark.parametrize(
    "widths", [[5, 300, 7, 9, 3], [48] * 21, [600, 130, 40, 3], [7, 256, 256, 2]], ids=len
)
def test_no_width_or_depth_is_refused(backend, widths, dtype):
    assert_gradients_accurate(*make(widths, 5, "tanh", dtype, backend.device))


@pytest.mark.parametrize("name", FORMS)
def test_the_same_call_gives_the_same_bits(backend, name):
    spec, x, params = form(name, rows=300, activation="gelu", dtype=torch.bfloat16, device=backend.device)
    leaves = [tensor.requires_grad_() for tensor in (x, *params)]
    runs = [(y := fused(spec, x, params), *torch.autograd.grad(y.square().sum(), leaves)) for _ in range(3)]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


@pytest.mark.parametrize("name", FORMS)
def test_weights_are_read_live(backend, name):
    spec, x, params = form(name, device=backend.device)
    before = fused(spec, x, params)
    params[0].data.copy_(torch.randn_like(params[0]))
    assert not torch.equal(fused(spec, x, params), before)
    assert_accurate(spec, x, params)


# name: (step, widths, gated, rows, the bound on scratch memory, passes)
PASSES = {
    "rows": (LayerStep(64, 64, 32, 4, 3, "split", staged=True), [32, 40], False, 150, 21_000, 3),
    "outputs": (LayerStep(64, 64, 32, 4, 3, "split", staged=True), [32, 777], False, 3, 280_000, 2),
    "both, tma": (
        LayerStep(128, 64, 32, 8, 3, "split", tma=True, staged=True),
        [32, 780],
        True,
        131,
        221_200,
        4,
    ),
    "split-K": (LayerStep(16, 32, 32, 4, 3, "split", splits=2), [64, 40], False, 35, 6_000, 3),
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", PASSES)
def test_a_layer_beyond_its_scratch_memory_runs_in_passes(kernels, launches, monkeypatch, name):
    step, widths, gated, rows, bound, passes = PASSES[name]
    spec, x, params = make(widths, (1, rows), "silu", device=kernels.device, gated=gated)
    if step.tma and kernel_device("triton", [x, *params]).capability < 90:
        pytest.skip("this GPU has no TMA")
    monkeypatch.setattr("fusedlinear.planning.plans.MOST_SCRATCH_BYTES", bound)
    held, most_held, new_empty = [], 0, torch.Tensor.new_empty

    def allocate(*arguments, **options):
        nonlocal most_held
        tensor = new_empty(*arguments, **options)
        if tensor.shape != (1, rows, widths[1]):  # not the output
            held.append((weakref.ref(tensor), tensor.nbytes))
            most_held = max(most_held, sum(size for alive, size in held if alive() is not None))
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", allocate)
    y, *sums = run_plan((step,), spec, x, params, keep_sums=True)
    assert len(launches) == 2 * passes and 0 < most_held <= bound
    assert_accurate(spec, x, params, y)
    for z, pair in zip(sums, spec.pairs(params), strict=True):
        assert_accurate(make([1, 1], activation=None)[0], x, pair, z)


def test_a_sliced_input_keeps_its_route_over_nearby_row_counts(backend):
    spec, x, params = make([24, 8], 64, device=backend.device)
    x = _relaid(x, "sliced")
    with record():  # or so small a call on the CPU would take no route
        for rows in (40, 64, 33):
            assert_accurate(spec, x[:rows], params)
    assert len(routes._routes) == 1
