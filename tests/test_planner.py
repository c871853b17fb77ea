"""The planner's promises, on each GPU's facts. Nothing is compiled here."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dry_gpu import GPUS
from fusedlinear.activations import resolve
from fusedlinear.planning import planner
from fusedlinear.planning.costs import shared_bytes, torch_fuses
from fusedlinear.planning.plans import ChainStep, LayerStep, TorchStep, describe, sections
from fusedlinear.planning.problem import BYTES, H100, Device, Layer, Layout, Problem

DEVICES = [Device(name, *facts) for name, facts in GPUS.items() if facts[0] >= 80]
devices, dtypes = st.sampled_from(DEVICES), st.sampled_from(list(BYTES))
widths = st.one_of(st.integers(1, 300), st.integers(1, 8192), st.sampled_from([64, 256, 1024, 4096, 11008]))
activations = st.sampled_from([None, "relu", "gelu"])


def problem(sizes, rows, dtype="bfloat16", activation="relu", gated=False, **fields):
    shapes = [sizes, sizes] if gated else zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
    layers = [Layer(k, n, resolve(activation), Layout(dtype, (k, 1)), Layout(dtype, (1,))) for k, n in shapes]
    return Problem(rows, dtype, Layout(dtype, (sizes[0], 1)), tuple(layers), gated, **fields)


@settings(max_examples=600)
@given(devices, st.tuples(widths, widths), dtypes, activations, st.booleans(), st.booleans())
def test_batch_sizes_up_to_5000_cost_at_most_8_compiles(
    device, sizes, dtype, activation, gated, kernels_only
):
    variants = set()
    for power in range(14):
        (step,) = planner.plan(problem(sizes, 2**power, dtype, activation, gated), device, kernels_only)
        if isinstance(step, LayerStep):
            variants.add(replace(step, splits=min(step.splits, 2)))  # the count is not compiled in
            variants.update(["finish"] * (step.splits > 1), [("stage", step.k)] * step.staged)
        elif isinstance(step, ChainStep):
            variants.add(step)
    assert len(variants) <= 8


@settings(max_examples=200)
@given(devices, st.lists(widths, min_size=2, max_size=7), st.integers(0, 24), dtypes)
def test_every_plan_covers_the_layers_and_fits(device, sizes, power, dtype):
    whole = problem(sizes, 2**power, dtype)
    plans = planner.short_list(whole, device)
    assert planner.torch_plan(whole) in plans
    assert TorchStep() not in planner.plan(whole, device, True)
    for plan in plans:
        assert sum(step.depth for step in plan) == whole.depth
        for section, step, _ in sections(whole, plan):
            assert step == TorchStep() or shared_bytes(section, step, device) <= device.shared_bytes


@settings(max_examples=200)
@given(devices, widths, st.lists(st.integers(1, 256), min_size=2, max_size=8), st.integers(0, 24))
def test_a_16_bit_chain_of_eight_layers_up_to_256_wide_is_one_launch(device, inputs, sizes, power):
    assert len(planner.plan(problem([min(inputs, 8192), *sizes], 2**power), device, True)) == 1


@pytest.mark.parametrize("sizes", [[128, 128, 128], [64, 128, 128, 16], [64] * 7], ids=str)
def test_float32_chains_that_would_spill_without_warpgroups_are_cut(sizes):
    a100, case = Device("a100", *GPUS["a100"]), problem(sizes, 2**18, "float32")
    assert len(planner.plan(case, H100, True)) == 1 < len(planner.plan(case, a100, True))


def test_plans_avoid_what_old_tritons_build_badly_for_blackwell():
    def text(case, gpu, **quirks):
        return describe(case, planner.plan(case, Device(gpu, *GPUS[gpu], **quirks), True))

    chain, layer = problem([784, 128, 10], 2**18, "float32"), problem([1024, 4096], 8192)
    assert "chain of 2" in text(chain, "b200")
    assert "chain of 2" not in text(chain, "b200", hoards_tensor_memory=True)
    assert "tma" in text(layer, "rtx5090")
    assert "tma" not in text(layer, "rtx5090", emulates_tma=True)


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_float32_is_split_only_where_that_can_win(device):
    (step,) = planner.plan(problem([4096, 4096], 4096, "float32"), device)
    assert (step == TorchStep()) == (device.capability in (89, 120))
    assert step == TorchStep() or (step.arithmetic, step.staged) == ("split", True)


@pytest.mark.parametrize(
    "case", [problem([4096, 4096], 4096, activation=None), problem([4096, 4096], 4096, "float32", tf32=True)]
)
def test_torchs_gemm_is_taken_where_it_should_win(case):
    assert describe(case, planner.plan(case, H100)) == "torch GEMM"


def test_few_outputs_and_many_inputs_are_shared_out_and_say_so():
    case = problem([32768, 128], 8)
    assert "split-K" in (text := describe(case, planner.plan(case, H100, True))) and "2 launches" in text


def test_float32_gelu_is_kept_from_cublaslts_coarse_tanh():
    assert [torch_fuses(problem([8, 8], 8, dtype, "gelu_tanh")) for dtype in ("float16", "float32")] == [
        True,
        False,
    ]


def test_cublaslt_never_stands_in_for_more_than_one_layer():
    cases = problem([8, 8], 8), problem([8, 8, 8], 8), problem([8, 8], 8, gated=True)
    assert [torch_fuses(case) for case in cases] == [True, False, False]
