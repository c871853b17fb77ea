"""General networks under autograd, and as the operator that torch.compile and torch.export record."""

import io
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch import nn

from fusedlinear.integration.dispatch import run_network
from fusedlinear.network.twin import twin, twin_in
from networks import Draft, RandomDraft, assert_right
from support import interpreted

f32, f64 = torch.float32, torch.float64
LAYOUTS = [{}, {"rows": (2, 9), "members": (2,)}, {"rows": (2, 3, 2), "axis": -3}]


def _leaves(tensors):
    return [each.detach().requires_grad_(each.dim() > 0) for each in tensors]


def _derivatives(function, tensors, order):
    """Of a loss on the outputs, then of a loss on those derivatives, and so on."""
    leaves = _leaves(tensors)
    found, wanted = function(leaves), [each for each in leaves if each.requires_grad]
    for remaining in reversed(range(order)):
        loss = sum(each.sin().mean() for each in found)
        found = torch.autograd.grad(loss, wanted, create_graph=remaining > 0, materialize_grads=True)
    return found


def _assert_derivatives_right(function, network, tensors, order):
    ours, peers = _derivatives(function, tensors, order), _derivatives(twin(network), tensors, order)
    exact = _derivatives(twin_in(network, f64), [each.double() for each in tensors], order)
    _assert_as_close(ours, peers, exact, f32)


def _assert_as_close(ours, peers, exact, dtype):
    """A small gradient's error in torch may be tiny by chance, so a few roundings are allowed beside it."""
    for gradient, peer, right in zip(ours, peers, exact, strict=True):
        assert gradient.dtype == peer.dtype and gradient.shape == peer.shape
        allowed = 4 * (peer - right).norm() + 16 * torch.finfo(dtype).eps * right.norm()
        assert (gradient - right).norm() <= allowed


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("seed", range(6))
def test_gradients_are_right_to_any_order(kernels, seed, order):
    network, tensors = RandomDraft(seed, [1, 5, 8, 20], device=kernels.device).grown(7)
    _assert_derivatives_right(lambda leaves: run_network(network, leaves), network, tensors, order)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=["ensemble", "convolution"])
def test_gradients_of_other_layouts_are_right(kernels, layout):
    network, tensors = RandomDraft(0, [5, 8], device=kernels.device, **layout).grown(7)
    _assert_derivatives_right(lambda leaves: run_network(network, leaves), network, tensors, 2)


@pytest.mark.parametrize("seed", range(3))
def test_gradients_under_autocast_are_as_right_as_torchs(kernels, seed):
    network, tensors = RandomDraft(seed, [5, 8, 20], rows=(70,), device=kernels.device).grown(7)
    in_autocast = torch.autocast(kernels.device.type, torch.float16)
    ours = _derivatives(in_autocast(partial(run_network, network)), tensors, 1)
    peers = _derivatives(in_autocast(twin(network)), tensors, 1)
    _assert_as_close(
        ours,
        peers,
        _derivatives(twin_in(network, f64), [each.double() for each in tensors], 1),
        torch.float16,
    )


def _chain(draft, x, widths, activation="tanh"):
    for width in widths[:-1]:
        x = draft.apply(activation, draft.linear(x, width))
    return draft.linear(x, widths[-1])


def _normalised(draft, x):
    hidden = draft.apply("gelu", draft.layer_norm(draft.linear(x, 16)))
    return draft.linear(draft.apply("tanh", draft.layer_norm(draft.linear(hidden, 16))), 1)


def _residual(draft, x):
    hidden = draft.apply("tanh", draft.linear(x, 16))
    return draft.linear(draft.apply("add", hidden, _chain(draft, hidden, [16, 16], "silu")), 1)


def _skip(draft, x):
    encoded = draft.join(x, draft.apply("sin", x, 2.0))
    return _chain(draft, draft.join(_chain(draft, encoded, [16, 16]), encoded), [16, 1])


def _gated(draft, x):
    return draft.linear(draft.apply("mul", draft.apply("silu", draft.linear(x, 16)), draft.linear(x, 16)), 1)


MODELS = {
    "chain": lambda draft, x: _chain(draft, x, [20, 20, 1]),
    "wide": lambda draft, x: _chain(draft, x, [136, 136, 1]),
    "normalised": _normalised,
    "residual": _residual,
    "skip": _skip,
    "gated": _gated,
}


def _step(function, leaves, is_pinn):
    (y,), (x, *params) = function(leaves), leaves
    if is_pinn:
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        y = y + torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0]
    torch.autograd.grad(y.square().mean(), params)


# The partial sums of a bias gradient, which do not grow with the rows. A kept activation would be 4 MB.
WORKSPACE = 400_000
FREE = {
    "alias", "as_strided", "contiguous", "detach", "detach_", "empty", "empty_like", "empty_strided",
    "expand", "linear", "matmul", "narrow", "new_empty", "reshape", "resolve_conj", "resolve_neg", "select",
    "slice", "t", "to", "transpose", "unsqueeze", "view", "view_as", "_unsafe_view", "result_type",
}  # fmt: skip


def _cost(call, launches):
    """(launches and torch operations that are neither views nor allocations, the peak of memory in bytes)"""

    def works(event):
        return event.name.startswith("aten::") and event.name.removeprefix("aten::") not in FREE

    def is_nested(event):
        return event.cpu_parent is not None and (works(event.cpu_parent) or is_nested(event.cpu_parent))

    call()
    launches.clear()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call()
    operations = len(launches) + sum(works(each) and not is_nested(each) for each in profile.events())
    changes = sorted(
        (each.start_ns(), each.nbytes())
        for each in profile.profiler.kineto_results.events()
        if each.name() == "[memory]"
    )
    return operations, max(accumulate(size for _, size in changes))


@pytest.mark.launches_nothing
@pytest.mark.parametrize("is_pinn", [False, True], ids=["plain", "pinn"])
@pytest.mark.parametrize("model", MODELS)
def test_no_training_step_takes_more_operations_or_memory_than_eagers(
    kernels, launches, monkeypatch, model, is_pinn
):
    if interpreted():  # it copies every tensor with torch ops, and the results do not matter here
        monkeypatch.setattr(
            "fusedlinear.runtime.triton.driver.Kernel._first_launch", lambda *_: launches.append("")
        )
    draft = Draft((16384,), torch.bfloat16, kernels.device)
    network, tensors = draft.finish(MODELS[model](draft, draft.input(2)))
    leaves = _leaves(tensors)
    leaves[0].requires_grad_(is_pinn)
    eager = _cost(lambda: _step(twin(network), leaves, is_pinn), launches)
    ours = _cost(lambda: _step(partial(run_network, network), leaves, is_pinn), launches)
    assert ours[0] <= eager[0] and ours[1] <= eager[1] + (WORKSPACE if launches else 0)


def _two_heads(draft):
    """One of its outputs is a view of another in torch."""
    x = draft.input(4)
    hidden = draft.apply("tanh", _chain(draft, draft.join(x, draft.apply("cos", x)), [8, 8]))
    y = draft.linear(draft.apply("softmax", hidden), 3)
    return draft.finish(y, draft.slice(y, 0, 2), draft.apply("mean", hidden))


@pytest.mark.parametrize("case", ["inference", "training", "autocast", "channels last"])
def test_the_operator_passes_opcheck(kernels, case):
    layout = LAYOUTS[2] if case == "channels last" else {}
    network, tensors = _two_heads(Draft(device=kernels.device, **layout))
    if layout:
        tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    arguments = (
        _leaves(tensors) if case == "training" else tensors,
        network.json,
        torch.bfloat16 if case == "autocast" else None,
    )
    torch.library.opcheck(torch.ops.fusedlinear.network.default, arguments)
    assert not layout or torch.ops.fusedlinear.network(*arguments)[0].stride(1) == 1


class Model(nn.Module):
    def __init__(self, network, tensors):
        super().__init__()
        self.network, self.params = network, nn.ParameterList(tensors[1:])

    def forward(self, x):
        return tuple(run_network(self.network, [x, *self.params]))


@pytest.mark.parametrize("autocast", [False, True])
def test_an_exported_network_is_one_operator_that_saves_loads_and_takes_any_rows(kernels, autocast):
    network, tensors = _two_heads(Draft(device=kernels.device))
    with torch.no_grad(), torch.autocast(kernels.device.type, torch.bfloat16, autocast):
        program = torch.export.export(
            Model(network, tensors), (tensors[0],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        )
    assert str(program.graph).count("fusedlinear.network") == 1
    torch.export.save(program, file := io.BytesIO())
    loaded, x = torch.export.load(file).module(), tensors[0][:7]
    with torch.no_grad():
        results = loaded(x)
    with torch.autocast(kernels.device.type, torch.bfloat16, autocast):
        assert_right(network, [x, *tensors[1:]], results)


@pytest.mark.parametrize("seed", range(2))
def test_a_compiled_operator_trains(kernels, seed):
    network, tensors = RandomDraft(seed, [5, 8], device=kernels.device).grown(6)
    text = network.json
    function = torch.compile(
        lambda leaves: torch.ops.fusedlinear.network(leaves, text, None), backend="aot_eager", fullgraph=True
    )
    _assert_derivatives_right(function, network, tensors, 1)
