"""One case: every contender computes the same function, is checked, and is timed fairly."""

from dataclasses import replace

import pytest
import torch
from bench_doubles import PretendGpu, SteadyCpu

from fusedlinear.activations import TABLE
from fusedlinear.measuring.devices import Cuda
from fusedlinear.measuring.timing import Timer, Timing, interleave, wall_timer
from fusedlinear_bench import contenders, suites
from fusedlinear_bench.cases import Case
from fusedlinear_bench.checking import Reference
from fusedlinear_bench.measure import conditions, measure, rotation
from fusedlinear_bench.results import Entry, Row
from fusedlinear_bench.scoring import mean_outcomes, score, summarise
from fusedlinear_bench.workload import build, bytes_needed

CPU = torch.device("cpu")
NAMES = ["eager", "fused", "cublaslt"]
MLP = Case(33, (5, 9, 2))
KINDS = [
    *(Case(9, (7, 5), name) for name in TABLE),
    Case(1, (3, 10, 1), "elu:0.5", "sigmoid", "bfloat16", bias=False),
    Case(700, (6, 9, 4), "relu", "log_softmax", "float16", "train"),
    Case(9, (6, 9, 4), "step", dtype="float64", mode="train"),
    Case(9, (6, 9), "silu", gated=True),
    Case(9, (6, 9, 4), "gelu", "tanh", mode="train", gated=True, bias=False),
]
MODELS = {case.model: replace(case, rows=1, dtype="float32") for case in suites.suite("models")}


def run(case, names=NAMES, device=None):
    return measure(case, names, device or SteadyCpu(), "auto", 0.01)


def tamper(monkeypatch, victim, change):
    """Pass the result of one contender through `change`."""
    make = contenders.make

    def tampered(name, workload, device):
        call = make(name, workload, device)
        return (lambda: change(call())) if name == victim else call

    monkeypatch.setattr(contenders, "make", tampered)


@pytest.mark.parametrize("case", KINDS, ids=str)
def test_every_contender_computes_the_same_function(case):
    row = run(case)
    assert (row.status, row.note, row.route) == ("ok", "", "torch")
    assert row.entry("fused").error < 8 * torch.finfo(getattr(torch, case.dtype)).eps
    fits = case.activation == "relu" and not case.train
    assert row.entry("cublaslt").status == ("ok" if fits else "skipped")


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("case", MODELS.values(), ids=str)
def test_whole_models_are_timed_through_fuse(case, mode):
    row = run(replace(case, mode=mode))
    assert (row.status, row.note, row.route) == ("ok", "", "torch")
    assert row.flops > 0


# Several inputs, integer inputs, weight_norm, vmap, and a forward pass that differentiates.
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("name", ["diffusion_policy", "meshgraphnet", "deepsdf", "tdmpc2_q", "pinn_residual"])
def test_research_models_are_checked_and_timed_on_their_own_inputs(name, mode):
    case = Case(64, model=f"research/{name}", mode=mode)
    row = run(case)
    assert (row.status, row.note, row.route) == ("ok", "", "torch")
    assert row.flops > 0 and row.bytes > bytes_needed(case) / 3 > 0


def test_a_clone_of_a_trained_workload_shares_no_memory():
    workload = build(Case(2, model="research/deepsdf", mode="train"), torch.device("cpu"))
    (expected,), _ = workload.call(workload.model)()
    clone = workload.clone()
    for tensor in (*workload.inputs, *workload.model.parameters()):
        tensor.detach().zero_()
    assert torch.equal(clone.call(clone.model)()[0][0], expected)


def test_a_model_with_nothing_to_fuse_says_so():
    assert run(Case(2, model="torch.nn:Tanh", input_shape=(3,))).route == "unfused"


def test_work_and_traffic_are_counted_from_the_shapes():
    row, step = run(MLP), run(replace(MLP, mode="train"))
    parameters = 5 * 9 + 9 + 9 * 2 + 2
    assert (row.flops, row.bytes) == (2 * 33 * (45 + 18), 4 * (33 * 5 + parameters + 33 * 2))
    assert (step.flops, step.bytes) == (2 * 33 * (2 * 45 + 3 * 18), row.bytes + 4 * (parameters + 33 * 2))
    assert row.entry("eager").peak_bytes == 4 * 33 * 9 * 2  # the hidden sums and their activations


def spoil_last(y):
    y[-1, -1] += 1e-4
    return y


@pytest.mark.parametrize(
    "change", [spoil_last, lambda y: y * torch.nan, lambda y: y.half().float(), lambda y: y.double()]
)
def test_a_wrong_result_of_ours_is_marked_and_not_timed(monkeypatch, change):
    tamper(monkeypatch, "fused", change)
    row = run(replace(MLP, rows=5000))
    assert row.status == "wrong"
    assert row.entry("fused").wall is None


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.02), ("bfloat16", 1.5), ("float32", torch.nan)])
def test_a_wrong_gradient_is_marked(monkeypatch, dtype, factor):
    tamper(monkeypatch, "fused", lambda step: (step[0], (step[1][0] * factor, *step[1][1:])))
    row = run(Case(2000, (8, 16, 4), dtype=dtype, mode="train"))
    assert row.status == "wrong"
    assert "the gradient of 0.weight" in row.note


def test_a_sum_that_rounds_to_the_other_side_of_the_kink_is_no_fault():
    workload = build(Case(4, (1, 3), mode="train"), CPU)
    layer = workload.model[0]
    torch.nn.init.ones_(layer.weight)
    torch.nn.init.ones_(layer.bias)
    workload.inputs[0][0] = -1 + 2**-24  # the sum is one rounding above zero
    reference = Reference(workload)
    verdict = reference.check(workload.call(lambda x: torch.relu(layer(x) - 2**-23)), ours=True)
    assert verdict.gradient_error > 0.05
    assert verdict.fault is None


@pytest.mark.parametrize(("factor", "status"), [(1 + 1e-5, "ok"), (1.1, "wrong")])
def test_a_peer_may_round_differently_but_not_be_far_off(monkeypatch, factor, status):
    tamper(monkeypatch, "cublaslt", lambda y: y * factor)
    row = run(MLP)
    assert (row.status, row.entry("cublaslt").status) == ("ok", status)
    assert row.entry("cublaslt").error == pytest.approx(factor - 1, rel=0.05)


@pytest.mark.parametrize("good_calls", [0, 3, 5])  # it fails at once, in calibration, or between samples
def test_a_failing_peer_is_marked_without_paths_and_the_row_stands(monkeypatch, good_calls):
    left = iter(range(good_calls))

    def fail(y):
        if next(left, None) is None:
            raise RuntimeError("cannot open /home/someone/cache/kernel.so")
        return y

    tamper(monkeypatch, "cublaslt", fail)
    row = run(MLP)
    assert row.status == "ok" and row.entry("fused").wall.samples == 5
    peer = row.entry("cublaslt")
    assert (peer.status, peer.note, peer.wall) == ("failed", "RuntimeError: cannot open kernel.so", None)


def test_an_interrupt_that_breaks_a_clean_up_is_still_an_interrupt(monkeypatch):
    def interrupted(y):
        try:
            raise KeyboardInterrupt
        finally:
            raise RuntimeError("the capture was invalidated")

    tamper(monkeypatch, "cublaslt", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(MLP)


@pytest.mark.parametrize("memory", [2**30, None])  # refused beforehand, or by the allocator
def test_a_case_too_large_for_memory_is_marked(memory):
    device = SteadyCpu()
    device.memory_bytes = memory
    assert run(Case(2**50, (64, 64)), device=device).status == "out of memory"


def test_contenders_take_turns_and_an_outlier_moves_neither_median_nor_spread():
    order, values = [], {"a": iter([1, 2, 3, 4, 500]), "b": iter([2] * 5)}
    timers = {key: Timer(lambda key=key: order.append(key) or next(values[key]), 1, 1.0) for key in values}
    timings = interleave(timers, 1.0)
    assert "".join(order) == "abbaabbaab"
    assert timings == {"a": Timing(3, 2 / 3, 5, 1), "b": Timing(2, 0, 5, 1)}


def test_a_wall_sample_loops_over_short_calls_and_waits_for_the_device():
    device, queued = SteadyCpu(), []
    device.clock.tick = 0

    def finish():
        device.clock.now += sum(queued)
        queued.clear()

    device.synchronize = finish
    timer = wall_timer(lambda: queued.append(1e-4), device, 0.3)
    assert (timer.calls, timer.sample()) == (200, pytest.approx(1e-4))


def test_device_time_rotates_inputs_and_weights_beyond_the_cache():
    gpu, case = PretendGpu(), Case(256, (512, 256))
    row = run(case, contenders.lineup(["graph"], gpu), gpu)
    assert row.cache == "rotating"
    assert [name for name, entry in row.contenders.items() if entry.device] == ["eager", "fused"]
    for calls in gpu.graphs:
        inputs = {call.args[0].data_ptr() for call in calls}
        weights = {next(call.func.parameters()).data_ptr() for call in calls}
        assert len(inputs) == len(weights) == 4
    assert len(rotation(build(MLP, CPU), gpu)) == 1


def test_a_contender_that_cannot_be_captured_keeps_its_wall_time():
    gpu = PretendGpu()
    gpu.graph_seconds = lambda calls: 1 / 0
    entry = run(MLP, device=gpu).entry("fused")
    assert entry.wall and not entry.device and entry.note.startswith("no device time")


def test_compile_stands_for_the_variants_that_the_device_can_run():
    assert contenders.lineup(["compile"], SteadyCpu()) == ["eager", "fused", "compile-plain"]
    chosen = [contenders.compile_options(name) for name in contenders.lineup(["compile"], PretendGpu())[2:]]
    switches = {(bool(o.get("triton.cudagraphs")), o["triton.enable_persistent_tma_matmul"]) for o in chosen}
    assert len(switches) == 4 and all(options["max_autotune"] for options in chosen)


@pytest.mark.slow
def test_every_case_of_a_long_sweep_is_compiled_and_its_copies_are_not(monkeypatch):
    graphs, real = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def compile_with_count(model, dynamic, options):
        real(model, options=options)  # torch checks the options' names here
        return real(model, dynamic=dynamic, backend=count)

    monkeypatch.setattr(torch, "compile", compile_with_count)
    cases = [replace(MLP, rows=rows) for rows in range(1, 10)] + [Case(256, (512, 256))]
    rows = [run(case, ["eager", "fused", "compile-plain"], PretendGpu()) for case in cases]
    assert [row.entry("compile-plain").note for row in rows] == [""] * 10
    assert len(graphs) == 10


def test_passing_the_recompile_limit_is_an_error_not_a_fallback():
    with conditions(MLP, ["compile-plain"], SteadyCpu(), "auto"):
        compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            [compiled(torch.ones(size)) for size in range(1, 20)]


def timed(case, device, **seconds):
    entries = {
        name.replace("_", "-"): Entry(wall=Timing(2 * value, 0, 5, 1), device=Timing(value, 0, 5, 1))
        for name, value in seconds.items()
    }
    row = Row(case, flops=4 * 10**9, bytes=10**9, contenders=entries)
    score(row, device, "auto", {"bandwidth": 2e12, case.dtype: 1e14})
    return row


def test_figures_follow_from_the_times_on_the_targets_clock():
    row = timed(suites.NARROW[1], PretendGpu(), fused=1e-3, eager=6e-3, cublaslt=2e-3)
    assert (row.clock, row.best_peer["device"]) == ("device", "cublaslt")
    assert row.speedups["device"] == pytest.approx({"eager": 6, "best": 2})
    assert (row.tflops, row.gigabytes_per_second, row.floor_share) == pytest.approx((4, 1000, 0.5))
    assert [(each.target, each.met) for each in row.targets[:2]] == [
        ("5x best (device)", False),
        ("5x eager (device)", True),
    ]


def test_a_win_over_the_best_peer_is_open_until_every_peer_is_timed():
    times = {"fused": 1e-3, "eager": 6e-3, "cublaslt": 5.5e-3}
    assert timed(suites.NARROW[1], PretendGpu(), **times).targets[0].met is None
    times |= dict.fromkeys(contenders.COMPILED, 5.5e-3)
    assert timed(suites.NARROW[1], PretendGpu(), **times).targets[0].met is True


def test_a_suites_geometric_mean_is_judged_once_all_of_it_is_timed():
    def outcomes(cases, **times):
        rows = [timed(case, PretendGpu(), fused=1 + 3 * (at % 2), **times) for at, case in enumerate(cases)]
        return [(each.measured, each.met) for each in mean_outcomes(rows, "cuda")]

    cases = suites.suite("research")
    assert outcomes(cases[1:], eager=6) == []
    assert outcomes(cases, eager=6) == [(pytest.approx(3), None)]
    assert outcomes(cases, eager=6, compile_plain=5) == [(pytest.approx(2.5), True)]
    assert outcomes(cases, eager=3) == [(pytest.approx(1.5), False)]


@pytest.mark.parametrize(
    ("ours", "eager", "met"), [(6e-6, 5e-6, True), (7e-6, 5e-6, False), (1.04, 1, True), (1.06, 1, False)]
)
def test_never_slower_allows_five_percent_or_three_microseconds(ours, eager, met):
    assert [each.met for each in timed(MLP, SteadyCpu(), fused=ours, eager=eager).targets] == [met]


def test_the_summary_has_the_geometric_mean_and_the_worst_row():
    rows = [timed(replace(MLP, rows=n), SteadyCpu(), fused=1, eager=eager) for n, eager in ((1, 8), (2, 0.5))]
    assert summarise([*rows, Row(MLP, "failed")])["wall"]["eager"] == {
        "geometric_mean": pytest.approx(2),
        "worst": 0.5,
        "worst_case": "5-9-2 relu fp32, 2 rows",
        "losses": 1,
        "rows": 2,
    }


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_gpu_gives_wall_device_and_captured_times(mode):
    gpu = Cuda(0)
    row = run(Case(2**14, (32, 64, 16), mode=mode), contenders.lineup(["cublaslt", "graph"], gpu), gpu)
    assert (row.status, row.note) == ("ok", "")
    for name in ("eager", "fused"):
        assert row.entry(name).device and row.entry(name).peak_bytes, row.entry(name).note
    for name in ("graph", "fused-graph"):
        assert row.entry(name).wall, row.entry(name).note


def test_graphs_are_captured_by_hand_only_after_inductor_has_recorded_its_own(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    gpu, order = PretendGpu(), []
    row = measure(MLP, contenders.lineup(["graph", "compile-graphs"], gpu), gpu, "auto", 0.01, order.append)
    assert order == ["eager", "fused", "compile-graphs", "graph", "fused-graph", "timing"]
    assert row.entry("compile-graphs").wall and not row.entry("compile-graphs").device
