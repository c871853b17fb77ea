"""Every elementwise function and every reduction, at ordinary and at extreme values."""

import math

import pytest
import torch

from fusedlinear.integration.dispatch import run_network
from fusedlinear.network.activations import TABLE
from fusedlinear.network.stages.elementwise import CASTS, FUNCTIONS, POWERS
from fusedlinear.network.stages.reduce import REDUCTIONS
from fusedlinear.network.twin import twin, twin_in
from fusedlinear.planning.plans import ChainStep, LayerStep
from networks import Draft, assert_right, in_nan_buffer
from support import run_step

pytestmark = pytest.mark.emulated
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ROWWISE = ChainStep(rows=4, chunk=32, warps=4)
FLUSHED = 100 * torch.finfo(torch.float32).tiny  # a factor below float32's normal numbers may become 0
INF, NAN = math.inf, math.nan
EXTREMES = [0.0, 1e-30, 1e-7, 1e-3, 0.5, 1.0, 2.5, 3.0, 7.0, 20.0, 50.0, 88.0, 1e4, 1e30, INF]
EXTREMES = [*EXTREMES, *(-each for each in EXTREMES), 0.3, NAN]

# The arguments of each function that takes more than x. "x", "y" and "z" are reads, and "p" a parameter.
ARGUMENTS = {
    **{name: [("x", *[0.7] * len(kind.scalars))] for name, kind in TABLE.items() if kind.scalars},
    **{name: [("x", "y"), ("x", 0.3), (0.3, "x")] for name in ("add", "sub", "mul")},
    **{name: [("x", "y"), ("x", 0.5)] for name in ("div", "gt", "ge", "lt", "le")},
    **{name: [("x", "y")] for name in ("maximum", "minimum", "atan2")},
    **{name: [("x", "y", "z", 0.3)] for name in ("addcmul", "addcdiv")},
    **{name: [("x", 0.3)] for name in ("celu", "softshrink", "hardshrink")},
    "pow": [("x", "y"), (1.7, "x"), *(("x", each) for each in (*POWERS, 0, 1, 5, 1.3))],
    "add_scaled": [("x", "y", 0.3)],
    "clamp": [("x", -0.3, 0.7), ("x", None, 0.3), ("x", 0.3, None), ("x", "y", "z")],
    "lerp": [("x", "y", "z"), ("x", "y", 0.3)],
    "hardtanh": [("x", -0.3, 0.7)],
    "threshold": [("x", 0.5, 0.3)],
    "prelu": [("x", "p")],
    "batch_norm": [("x", "p", "p", "p", "p", 1e-3), ("x", "p", "p", None, None, 1e-3)],
    "where": [("mask", "x", "y"), ("mask", 0.3, "x"), ("mask", "x", -INF)],
    "layer_norm": [("x", "p", "p", 1e-5), ("x", None, None, 1e-5)],
    "rms_norm": [("x", "p", 1e-5), ("x", None, 1e-5)],
    "normalize": [("x", 1e-3)],
    **{name: [("x", 0), ("x", 1)] for name in ("var", "std")},
}


def _every_call(draft, names, **reads):
    def operand(argument):
        return draft.vector(reads["x"].width) if argument == "p" else reads.get(argument, argument)

    return [
        draft.apply(name, *map(operand, each)) for name in names for each in ARGUMENTS.get(name, [("x",)])
    ]


def _all_functions(x, y, z):
    draft = Draft(dtype=x.dtype, device=x.device)
    reads = dict(zip(("x", "y", "z", "mask"), map(draft.given, (x, y, z, z > 0)), strict=True))
    return draft.finish(*_every_call(draft, FUNCTIONS, **reads))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_is_right(kernels, dtype):
    network, tensors = _all_functions(*(2 * torch.randn(3, 9, 32)).to(kernels.device, dtype))
    assert_right(network, tensors, run_step(ROWWISE, network, tensors))


def _assert_each_element_is_right(network, tensors, results):
    """The rule allows every element torch's worst error, which beside 1e30 would let anything pass."""
    peers, exact, faults = twin(network)(tensors), twin_in(network, torch.float64)(tensors), []
    # An exponential or a sine magnifies one float32 rounding of its argument.
    nudged = twin_in(network, torch.float64)([tensors[0].double() * (1 + 2**-23), *tensors[1:]])
    for value, ours, peer, right, near in zip(network.outputs, results, peers, exact, nudged, strict=True):
        assert ours.dtype == peer.dtype
        info = torch.finfo(ours.dtype if ours.is_floating_point() else torch.float32)
        ours, peer, right = ours.double(), peer.double(), right.double()
        allowed = 2 * (peer - right).abs().nan_to_num(0, 0) + 8 * info.eps * right.abs() + FLUSHED
        allowed += info.tiny * info.eps
        if network.stage(value).op.name in ("sigmoid", "silu", "sin"):
            allowed += 2 * (near - right).abs()
        is_right = (ours - right).abs() <= allowed.nan_to_num(0, 0)
        for reference in (peer, right):
            is_right |= (ours == reference) | (ours.isnan() & reference.isnan())
        for place in map(tuple, (~is_right).nonzero()[:3].tolist()):
            given = [each[place].item() for each in tensors[: network.inputs]]
            faults.append(f"{network.stage(value).op!r} of {given}: {ours[place]}, not {peer[place]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_is_right_at_extreme_values(kernels, dtype):
    x = torch.tensor(EXTREMES).to(kernels.device, dtype).repeat(len(EXTREMES), 1)
    network, tensors = _all_functions(x, x.T.contiguous(), torch.full_like(x, 0.25))
    _assert_each_element_is_right(network, tensors, run_step(ROWWISE, network, tensors))


def test_every_function_has_the_digits_of_float64_after_a_layer(kernels):
    draft = Draft((3,), torch.float64, kernels.device)
    x, y, z = draft.linear(draft.input(5), 8), draft.input(8), draft.input(8)
    names = [name for name in FUNCTIONS if name not in CASTS]
    calls = _every_call(draft, names, x=x, y=y, z=z, mask=draft.apply("gt", z, 0.1))
    network, tensors = draft.finish(*calls)
    results = run_step(LayerStep(m=1, n=8, k=8, warps=1, stages=1, arithmetic="vector"), network, tensors)
    for value, ours, right in zip(network.outputs, results, twin(network)(tensors), strict=True):
        name = repr(network.stage(value).op)
        torch.testing.assert_close(ours, right, rtol=1e-12, atol=1e-14, equal_nan=True, msg=name)


def _all_reductions(x):
    draft = Draft(dtype=x.dtype, device=x.device)
    return draft.finish(*_every_call(draft, REDUCTIONS, x=draft.given(x)))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    ("dtype", "width"), [*zip(DTYPES, (37, 50, 3), strict=True), (torch.float32, 1)], ids=str
)
@pytest.mark.parametrize("centre", [-100, 0, 100])
def test_padding_never_enters_a_reduction(kernels, dtype, width, centre):
    """Zeros would be the largest or the least of these rows, and move every mean and variance."""
    x = in_nan_buffer((centre + 4 * torch.randn(67, width)).to(kernels.device, dtype))
    network, tensors = _all_reductions(x)
    assert_right(network, tensors, run_step(ROWWISE, network, tensors))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_of_extreme_rows_are_torchs(kernels, dtype):
    x = torch.randn(9, 37)
    x[0, 36], x[1, 0], x[2, 5], x[3], x[4], x[5, :36] = NAN, INF, -INF, -INF, 0, -INF
    network, tensors = _all_reductions(x.to(kernels.device, dtype))
    results, peers = run_step(ROWWISE, network, tensors), twin(network)(tensors)
    for value, ours, peer in zip(network.outputs, results, peers, strict=True):
        tolerance, name = 16 * torch.finfo(dtype).eps, repr(network.stage(value).op)
        torch.testing.assert_close(ours, peer, rtol=tolerance, atol=tolerance, equal_nan=True, msg=name)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_a_variance_with_no_degrees_of_freedom_is_infinite(kernels):
    draft = Draft(device=kernels.device)
    assert run_network(*draft.finish(draft.apply("var", draft.input(2), 3)))[0].isposinf().all()
