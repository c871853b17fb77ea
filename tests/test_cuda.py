"""What only a GPU can show: graphs, streams, threads, a second device, and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusedlinear as fl
from forms import FORMS, assert_ran
from fusedlinear.integration.dispatch import record
from fusedlinear.planning.plans import TorchStep
from support import (
    DTYPES,
    assert_accurate,
    assert_gradients_accurate,
    assert_within,
    fused,
    make,
    plain,
    run_plan,
)

pytestmark = [pytest.mark.cuda, pytest.mark.kernels]
# test_forms.py checks, with no GPU, that an H100 takes these forms.
CALLS = pytest.mark.parametrize(
    "form", [pytest.param(FORMS[name], id=name) for name in ("64-chain", "tma", "tma-staged")]
)


def fused_in(form, spec, x, params):
    with record() as calls:
        y = fused(spec, x, params)
    assert_ran(form, *calls, full=True)
    return y


@CALLS
@pytest.mark.parametrize("warm", [True, False])
def test_a_call_is_captured_in_a_graph(kernels, form, warm):
    spec, x, params = form.make("cuda", full=True)
    if warm:
        fused(spec, x, params)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused_in(form, spec, x, params)
    x.normal_()
    graph.replay()
    assert_accurate(spec, x, params, y)


def test_torch_ops_are_captured_in_place_of_a_kernel_that_is_not_yet_checked(self_check_on, launches):
    form = FORMS["64-chain"]
    spec, x, params = form.make("cuda", full=True)
    plain(spec, x, params)  # cuBLAS makes its handle
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused(spec, x, params)
    assert launches == []
    x.normal_()
    graph.replay()
    assert_accurate(spec, x, params, y)
    assert_accurate(spec, x, params, fused_in(form, spec, x, params))
    assert "chain" in launches


@CALLS
def test_a_side_stream_is_followed(kernels, form):
    spec, x, params = form.make("cuda", full=True)
    fused(spec, x, params)
    busy = torch.randn(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        busy @ busy @ busy
        y = fused_in(form, spec, x.normal_(), params)
    torch.cuda.synchronize()
    assert_accurate(spec, x, params, y)


@CALLS
def test_threads_on_a_cold_cache(kernels, form):
    call = form.make("cuda", full=True)

    def work(_):
        with fl.backend("triton"):
            return fused_in(form, *call)

    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(work, range(8)):
            assert_accurate(*call, y)


@CALLS
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(kernels, form):
    for _ in range(2):
        assert_gradients_accurate(*form.make("cuda:1", full=True))
    assert torch.cuda.current_device() == 0


def _peak(work):
    work()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("widths", [[32, 64, 64, 64, 16], [64, 128, 128, 128, 16]], ids=str)
def test_a_chain_needs_only_its_output_and_trains_in_no_more_than_eagers_memory(kernels, widths):
    spec, x, params = make(widths, 2**18, dtype=torch.bfloat16, device="cuda")
    assert _peak(lambda: fused(spec, x, params)) == 2**18 * widths[-1] * 2
    params = [param.requires_grad_() for param in params]
    ours, eager = (
        _peak(lambda f=f: torch.autograd.grad(f(spec, x, params).sum(), params)) for f in (fused, plain)
    )
    assert ours <= eager


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_torchs_gemm_route_is_accurate_and_keeps_nan(activation, dtype):
    spec, x, params = make([1024, 1024], 64, activation, dtype, "cuda")
    x[3, 5] = torch.nan
    assert_accurate(spec, x, params, run_plan((TorchStep(),), spec, x, params)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hidden_softplus_that_autocast_widens_reaches_the_next_kernel(dtype):
    spec, x, params = make([512, 64, 64, 8], 1024, "softplus", dtype, "cuda")
    with torch.autocast("cuda", torch.bfloat16):
        ours, peer = (f(spec, x, [p.requires_grad_() for p in params]) for f in (fused, plain))
    assert_within(ours, peer, plain(spec, x.double(), [param.double() for param in params]))
