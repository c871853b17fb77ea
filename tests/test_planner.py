"""The planner's promises, on each GPU's facts. Nothing is compiled here."""

from dataclasses import replace
from itertools import chain, pairwise

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dry_gpu import GPUS
from fusedlinear.activations import resolve
from fusedlinear.integration.dispatch import record
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.planning import planner
from fusedlinear.planning.chain_candidates import WIDEST, chain_steps
from fusedlinear.planning.costs import microseconds, torch_fuses
from fusedlinear.planning.planner import Limits
from fusedlinear.planning.plans import ChainStep, LayerStep, TorchStep, describe
from fusedlinear.planning.problem import H100, Device
from fusedlinear.planning.rates import rates
from fusedlinear.planning.resources import shared_bytes
from fusedlinear.runtime.problems import problem_of
from fusedlinear.runtime.support import kernel_device
from support import assert_accurate, make

DEVICES = [Device(name, *facts) for name, facts in GPUS.items() if facts[0] >= 80]
devices, dtypes = st.sampled_from(DEVICES), st.sampled_from(["float16", "bfloat16", "float32", "float64"])
widths = st.one_of(st.integers(1, 300), st.integers(1, 8192), st.sampled_from([64, 256, 1024, 4096, 11008]))
activations = st.sampled_from([None, "relu", "gelu"])


def problem(sizes, rows, dtype="bfloat16", activation="relu", gated=False, tf32=False):
    shapes = [sizes, sizes] if gated else list(pairwise(sizes))
    layers = Chain((resolve(activation),) * len(shapes), (True,) * len(shapes), gated)
    sizes = [(2, sizes[0]), *(size for k, n in shapes for size in ((n, k), (n,)))]
    tensors = [torch.empty(size, dtype=getattr(torch, dtype), device="meta") for size in sizes]
    return replace(problem_of(network_of(layers), tensors, dtype), rows=rows, tf32=tf32)


def steps_of(case, device, kernels_only=False):
    return [launch.step for launch in planner.plan(case, device, Limits(kernels_only))]


@pytest.mark.slow
@settings(max_examples=600, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(devices, st.tuples(widths, widths), dtypes, activations, st.booleans(), st.booleans())
def test_batch_sizes_up_to_5000_cost_at_most_8_compiles(
    device, sizes, dtype, activation, gated, kernels_only
):
    variants = set()
    for power in range(14):
        case = problem(sizes, 2**power, dtype, activation, gated)
        for values, _, step in planner.plan(case, device, Limits(kernels_only)):
            if isinstance(step, LayerStep):
                variants.add(
                    (values, replace(step, splits=min(step.splits, 2)))
                )  # the count is not compiled in
                variants.update([(values, "finish")] * (step.splits > 1), [("stage", step.k)] * step.staged)
            elif isinstance(step, ChainStep):
                variants.add((values, step))
    assert len(variants) <= 8


@settings(max_examples=200)
@given(devices, st.lists(widths, min_size=2, max_size=7), st.integers(0, 24), dtypes)
def test_every_plan_covers_the_layers_and_fits(device, sizes, power, dtype):
    whole = problem(sizes, 2**power, dtype)
    plans = planner.short_list(whole, device)
    assert planner.torch_plan(whole) in plans
    assert TorchStep() not in steps_of(whole, device, True)
    for plan in plans:
        assert sorted(at for launch in plan for at in launch.values) == [
            at for at, _ in whole.network.numbered()
        ]
        for launch in plan:
            section, step = launch.section(whole), launch.step
            assert step == TorchStep() or shared_bytes(section, step, device) <= device.shared_bytes


@settings(max_examples=200)
@given(devices, widths, st.lists(st.integers(1, 256), min_size=2, max_size=8), st.integers(0, 24))
def test_a_16_bit_chain_of_eight_layers_up_to_256_wide_is_one_launch_unless_a_cut_is_far_faster(
    device, inputs, sizes, power
):
    case = problem([min(inputs, WIDEST), *sizes], 2**power)
    one_launch = min(microseconds(case, step, device) for step in chain_steps(case, device))
    plan = planner.plan(case, device, Limits(kernels_only=True))
    assert len(plan) == 1 or 1.5 * planner.estimate(case, plan, device) < one_launch


@pytest.mark.parametrize(
    ("sizes", "dtype", "is_scalar"),
    [
        ([3, 10, 5, 1], "bfloat16", True),
        ([2, 20, 20, 20, 1], "float32", True),
        ([2, 20, 20, 20, 1], "bfloat16", False),
    ],
)
def test_tiny_networks_leave_the_tensor_cores_only_where_padding_costs_more(sizes, dtype, is_scalar):
    (step,) = steps_of(problem(sizes, 2**20, dtype, activation="tanh"), H100)
    assert (step.arithmetic == "scalar") == is_scalar


@pytest.mark.parametrize("sizes", [[128, 128, 128], [64, 128, 128, 16], [64] * 7], ids=str)
def test_float32_chains_up_to_128_wide_are_one_launch_on_an_h100(sizes):
    assert len(steps_of(problem(sizes, 2**18, "float32"), H100, True)) == 1


@pytest.mark.parametrize(("spilled", "compiles", "is_chain"), [(128, 1, True), (129, 2, False)])
def test_a_chain_that_spills_steps_down_at_most_twice(kernels, monkeypatch, spilled, compiles, is_chain):
    asked = []
    monkeypatch.setattr(
        "fusedlinear.runtime.triton.steps.spilled_bytes", lambda runner, _: asked.append(runner) or spilled
    )
    with record() as calls:
        assert_accurate(*make([16, 64, 8], 40, dtype=torch.float16, device=kernels.device))
    assert 1 <= len(asked) <= compiles
    assert (calls[0].route, "chain" in calls[0].plan) == ("triton", is_chain)


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_float32_is_split_only_where_that_can_win(device):
    (step,) = steps_of(problem([4096, 4096], 4096, "float32"), device)
    assert (step == TorchStep()) == (device.capability in (89, 120))
    assert step == TorchStep() or (step.arithmetic, step.staged) == ("split", True)


@pytest.mark.parametrize(
    "case", [problem([4096, 4096], 4096, activation=None), problem([4096, 4096], 4096, "float32", tf32=True)]
)
def test_torchs_gemm_is_taken_where_it_should_win(case):
    assert describe(case, planner.plan(case, H100)) == "torch GEMM"


@settings(max_examples=300)
@given(
    devices,
    st.tuples(*[st.one_of(widths, st.integers(8192, 2**20))] * 2),
    st.integers(0, 31),
    dtypes,
    st.booleans(),
    st.booleans(),
)
def test_scratch_memory_is_bounded_at_any_size(device, sizes, power, dtype, gated, tf32):
    case = problem(sizes, 2**power, dtype, gated=gated, tf32=tf32 and dtype == "float32")
    for launch in chain.from_iterable(planner.short_list(case, device)):
        if isinstance(step := launch.step, LayerStep):
            rows, parts = step.largest_pass(section := launch.section(case))
            assert all(step.bytes_for(section, min(rows, case.rows), len(part)) <= 256e6 for part in parts)
            assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), sizes[1]]
            assert len(parts) == 1 or all(part.start % 256 == 0 and len(part) > 256 for part in parts)


@pytest.mark.parametrize(("sizes", "rows"), [([4096, 4096], 2**21), ([8192, 28672], 4096)])
def test_many_rows_or_a_large_weight_keep_the_split_and_say_so(sizes, rows):
    case = problem(sizes, rows, "float32")
    assert "split staged (2 launches in each of up to" in describe(case, planner.plan(case, H100))


@pytest.mark.parametrize(
    ("name", "capability", "in_doubt"),
    [
        ("NVIDIA H100 80GB HBM3", 90, False),
        ("NVIDIA GH200 480GB", 90, False),
        ("NVIDIA A100-SXM4-40GB", 80, False),
        ("NVIDIA H20-3e", 90, False),
        ("NVIDIA GeForce RTX 4090", 89, False),
        ("NVIDIA L40S", 89, True),
        ("NVIDIA RTX A3000", 86, True),
        ("NVIDIA Graphics Device", 90, True),
        ("Orin", 87, True),
    ],
)
def test_a_cards_rates_are_known_by_its_name(name, capability, in_doubt):
    assert rates(H100._replace(name=name, capability=capability)).in_doubt == in_doubt


@pytest.mark.parametrize("name", ["NVIDIA H20", "NVIDIA Graphics Device"])
def test_float32_is_left_to_torch_on_a_hopper_card_that_may_have_slow_tensor_cores(name):
    case = problem([4096, 4096], 4096, "float32")
    assert steps_of(case, H100._replace(name=name, multiprocessors=78)) == [TorchStep()]


def test_an_unknown_card_gets_a_single_layers_kernel_only_with_a_clear_margin():
    device, taken, close = H100._replace(name="NVIDIA Graphics Device"), 0, 0
    for inputs in (16, 64, 256, 1024, 4096):
        for rows in (1, 256, 2**16):
            case = problem([inputs, 1024], rows, activation="gelu")
            (ours,) = steps_of(case, device, True)
            gain = microseconds(case, TorchStep(), device) / microseconds(case, ours, device)
            assert steps_of(case, device) == [ours if gain > 1.3 else TorchStep()]
            taken, close = taken + (gain > 1.3), close + (1 < gain <= 1.3)
    assert taken and close


@pytest.mark.kernels
def test_a_generation_without_plans_is_left_to_torch(pretend):
    pretend(name="NVIDIA Thor", capability=110)
    x = torch.ones(2, 2, device="cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(RuntimeError, match="no plans for NVIDIA Thor, which is sm_110"):
        kernel_device("triton", [x])


def test_few_outputs_and_many_inputs_are_shared_out_and_say_so():
    case = problem([32768, 128], 8)
    assert (
        "split-K" in (text := describe(case, planner.plan(case, H100, Limits(kernels_only=True))))
        and "2 launches" in text
    )


def test_float32_gelu_is_kept_from_cublaslts_coarse_tanh():
    assert [torch_fuses(problem([8, 8], 8, dtype, "gelu_tanh")) for dtype in ("float16", "float32")] == [
        True,
        False,
    ]


def test_cublaslt_never_stands_in_for_more_than_one_layer():
    cases = problem([8, 8], 8), problem([8, 8, 8], 8), problem([8, 8], 8, gated=True)
    assert [torch_fuses(case) for case in cases] == [True, False, False]
