"""General networks against plain torch: in every form of step, over cuts, and on awkward tensors."""

import math

import pytest
import torch

import fusedlinear as fl
from fusedlinear.integration.dispatch import record, run_network
from fusedlinear.network.stages import Linear
from fusedlinear.network.twin import twin, twin_in
from fusedlinear.planning import planner, plans
from fusedlinear.planning.layer_candidates import layer_steps
from fusedlinear.planning.plans import ChainStep, LayerStep
from fusedlinear.planning.problem import H100
from fusedlinear.runtime.forward import Builder
from fusedlinear.runtime.problems import problem_of
from fusedlinear.runtime.support import kernel_device
from networks import CHAIN_FORMS, CONSTANT, Draft, RandomDraft, assert_right, in_nan_buffer, random_call
from support import assert_within, run_step

bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
COMPILED_TOO = pytest.param(0, marks=pytest.mark.emulated)


@pytest.mark.parametrize("seed", [COMPILED_TOO, *range(1, 8)])
@pytest.mark.parametrize("form", CHAIN_FORMS)
def test_a_random_network_is_right_in_one_launch(kernels, form, seed):
    step, network, tensors = random_call(form, seed, kernels.device)
    assert_right(network, tensors, run_step(step, network, tensors, multiprocessors=1))


def _layer_by_layer(network, tensors):
    """As after a chain has spilled twice."""
    problem, facts = problem_of(network, tensors), kernel_device("triton", tensors)
    limits = planner.Limits(kernels_only=True, registers=0)
    return Builder(facts, limits).route(problem, planner.plan(problem, facts, limits), tensors).run(tensors)


@pytest.mark.parametrize("seed", [COMPILED_TOO, *range(1, 10)])
def test_a_random_network_is_right_over_cuts(kernels, launches, seed):
    options = [{}, {"rows": (2, 9), "members": (2,)}, {"rows": (2, 3, 4), "axis": -3}][seed % 3]
    draft = RandomDraft(seed, [1, 8, 20, 40], dtype=[f16, bf16][seed % 2], device=kernels.device, **options)
    network, tensors = draft.grown(8)
    assert_right(network, tensors, _layer_by_layer(network, tensors))
    assert len(launches) > 1


def _wrapped_layer(draft, k, n, prologue=True):
    """Scaled inputs, then a gated layer with a residual, a scale for each row, and three outputs."""
    x, skip, scale = draft.input(k), draft.input(n), draft.input(1)
    if prologue:  # the cosine of the padding is not zero
        x = draft.apply("cos", draft.apply("mul", draft.apply("add", x, scale), draft.features(k)))
    gate, up = draft.apply("silu", draft.linear(x, n)), draft.linear(x, n, bias=False)
    y = draft.apply("addcmul", skip, gate, up, 0.5)
    y = draft.apply("mul", draft.apply("add", y, draft.features(n)), scale)
    return draft.finish(y, gate, draft.apply("mul", up, draft.number(1.5) if draft.dtype != f64 else 1.5))


TILE = {"m": 64, "n": 64, "k": 32, "warps": 4, "stages": 3}
SHORT = {"m": 16, "n": 32, "k": 32, "warps": 4, "stages": 3}
LAYER_FORMS = {
    "tiled": (LayerStep(**TILE), bf16),
    "split": (LayerStep(**SHORT, arithmetic="split"), f32),
    "float64": (LayerStep(m=32, n=32, k=16, warps=4, stages=3), f64),
    "vector": (LayerStep(m=1, n=8, k=128, warps=4, stages=1, arithmetic="vector"), f32),
    "tma": (LayerStep(**TILE, tma=True), f16),
    "staged": (LayerStep(**TILE, arithmetic="split", staged=True), f32),
    "tma staged": (LayerStep(**TILE, tma=True, staged=True), bf16),
    "split-K": (LayerStep(**SHORT, splits=2), f16),
}


def _skip_without_tma(step, device):
    if step.tma and kernel_device("triton", [torch.ones(1, device=device)]).capability < 90:
        pytest.skip("this GPU has no TMA")


@pytest.mark.emulated
@pytest.mark.parametrize("form", LAYER_FORMS)
def test_a_layer_is_right_with_a_prologue_and_an_epilogue(kernels, form):
    step, dtype = LAYER_FORMS[form]
    _skip_without_tma(step, kernels.device)
    draft, loads_by_tma = Draft((step.m + 2,), dtype, kernels.device), step.tma and not step.staged
    network, tensors = _wrapped_layer(draft, 72, step.n + 8, prologue=not loads_by_tma)
    tensors = tensors if loads_by_tma else list(map(in_nan_buffer, tensors))
    assert_right(network, tensors, run_step(step, network, tensors, multiprocessors=1))


@pytest.mark.parametrize(("k", "n"), [(1, 1), (1, 20), (20, 1), (20, 20)])
def test_a_layers_input_may_also_be_its_residual(kernels, k, n):
    draft = Draft(dtype=f16, device=kernels.device)
    x = draft.apply("cos", draft.input(k))
    y = draft.linear(x, n)
    network, tensors = draft.finish(draft.apply("add", y, x) if k in (1, n) else y)
    assert_right(network, tensors, run_step(LayerStep(**SHORT), network, tensors))


@pytest.mark.parametrize("form", ["tma staged", "split-K"])
def test_passes_move_every_tensor_of_a_prologue_and_an_epilogue(kernels, monkeypatch, form):
    step, dtype = LAYER_FORMS[form]
    _skip_without_tma(step, kernels.device)
    monkeypatch.setattr(plans, "MOST_SCRATCH_BYTES", 4096)
    network, tensors = _wrapped_layer(
        Draft((step.m + 2,), dtype, kernels.device), 40, 776 if step.tma else 40
    )
    assert step.passes(problem_of(network, tensors)) == (4 if step.tma else 2)
    assert_right(network, tensors, run_step(step, network, tensors, multiprocessors=1))


def test_tma_is_not_offered_a_matrix_of_another_dtype_or_unaligned_outputs():
    draft = Draft((4096,))
    x = draft.input(260)
    narrowed = draft.finish(draft.apply("float16", draft.linear(x, 260)))
    assert not any(step.tma for step in layer_steps(problem_of(*narrowed), H100, thorough=True))
    x = draft.input(256)
    with torch.autocast("cpu", bf16):
        residual = problem_of(*draft.finish(draft.apply("add", x, draft.linear(x, 256))))
    assert all(step.staged for step in layer_steps(residual, H100, thorough=True) if step.tma)


def _every_kind(draft, x=None, width=21):
    """A stage of each kind, whose padding would turn to NaN or infinity if it were left to itself."""
    x = x or draft.input(5)
    angles = draft.outer(draft.slice(x, 0, 3), draft.features(2))
    hidden = draft.linear(draft.join(x, draft.apply("cos", angles)), width)
    size = draft.apply("add", draft.apply("abs", hidden), draft.features(width))
    hidden = draft.apply("add", hidden, draft.apply("log", size))
    hidden = draft.layer_norm(hidden) if draft.axis == -1 else draft.apply("normalize", hidden, 1e-3)
    y = draft.linear(draft.join(hidden, draft.slice(x, 1, 5, 2)), 3)
    return draft.finish(draft.apply("softmax", y), draft.apply("amax", hidden))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("form", [form for form in CHAIN_FORMS if form != "rowwise"])
def test_a_nan_stays_in_its_row(kernels, form, bad):
    step, dtype, widths, _ = CHAIN_FORMS[form]
    network, tensors = _every_kind(Draft((3,), dtype, kernels.device), width=widths[-1] - 1)
    tensors[0][1, 4] = bad
    results = run_step(step, network, list(map(in_nan_buffer, tensors)))
    assert all(y[1].isnan().all() and y[::2].isfinite().all() for y in results)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(("rows", "width"), [((0,), 21), ((3, 0), 21), ((4,), 0)], ids=str)
def test_empty_tensors_give_torchs_result(backend, rows, width):
    draft = Draft(rows, device=backend.device)
    x = draft.input(5)
    y = draft.apply("sum", draft.join(draft.apply("softmax", draft.linear(x, width)), x))
    network, tensors = draft.finish(y)
    torch.testing.assert_close(run_network(network, tensors)[0], twin(network)(tensors)[0])


@pytest.mark.emulated
@pytest.mark.parametrize("step", [ChainStep(64, 32, 4), LayerStep(**SHORT)], ids=["chain", "layer"])
@pytest.mark.parametrize("far", range(3), ids=["groups", "rows", "columns"])
def test_offsets_beyond_32_bits_are_right(kernels, step, far):
    """The buffer is hardly touched, so on the CPU it takes no memory."""
    strides = [32, 8, 1]
    strides[far] = 2**30 + 16
    x = torch.empty(2**31 + 256, dtype=f16, device=kernels.device).as_strided((3, 3, 3), strides)
    draft = Draft(dtype=f16, device=kernels.device)
    x = draft.given(x.copy_(torch.randn(3, 3, 3)))
    network, tensors = draft.finish(draft.apply("add", draft.stacked(x, 3, (3,)), x))
    assert_right(network, tensors, run_step(step, network, tensors))


def _modulated(draft, x, condition):
    hidden = draft.apply("mul", draft.linear(draft.given(x), 8), draft.given(condition))
    return draft.finish(draft.linear(draft.apply("tanh", hidden), 3))


@pytest.mark.parametrize("shape", [(8,), (1, 1, 8), (4, 1, 8), (5, 8), (4, 5, 1), (5, 1), (1,), ()], ids=str)
def test_an_input_broadcasts_as_in_torch(kernels, shape):
    x, condition = (torch.randn(each).to(kernels.device, f16) for each in ((4, 5, 6), shape))
    assert_right(*_modulated(Draft(dtype=f16, device=kernels.device), x, condition))


def test_a_second_call_never_takes_the_first_ones_kernel_wrongly(kernels):
    def random(*shape):
        return torch.randn(shape).to(kernels.device, f16)

    network, (_, _, *params) = _modulated(Draft(dtype=f16, device=kernels.device), random(7, 6), random(7, 8))
    calls = [
        (random(7, 6), random(7, 8)),
        (random(5, 6), random(5, 8)),
        (random(5, 6), random(1, 8)),
        (random(7, 6), random(1, 8)),
        (random(7, 6), random(8)),
        (random(7, 6), random(7, 1)),
        (random(7, 6), random(1, 8).expand(7, 8)),
        (random(7, 6), random(8, 7).T),
        (random(7, 6), random(8, 9).T[:7]),
        (random(7, 6), random(57)[1:].view(7, 8)),
        (random(7, 9)[:, :6], random(7, 8)),
        (random(2, 3, 6), random(2, 3, 8)),
        (random(2, 3, 6), random(3, 2, 8).transpose(0, 1)),
        (random(3, 2, 6), random(2, 3, 8).transpose(0, 1)),
        (random(2, 3, 6), random(2, 1, 8)),
        (random(3, 2, 6), random(3, 1, 8)),
        (random(3, 2, 6), random(2, 8)),
        (random(1, 6), random(1, 8)),
        (random(6), random(8)),
    ]
    for x, condition in calls:
        assert_right(network, [x, condition, *params])


def test_a_weight_may_follow_the_batch(kernels):
    for rows in (7, 5):
        draft = Draft((rows,), f16, kernels.device)
        scores = draft.stage(Linear(), [draft.input(6)], [draft.input(6)])
        assert_right(*draft.finish(draft.apply("softmax", scores)))


@pytest.mark.parametrize("dtype", [bf16, f16], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_under_autocast_each_output_has_torchs_dtype(kernels, dtype, seed):
    network, tensors = RandomDraft(seed, [1, 8, 20, 300], device=kernels.device).grown(6)
    with torch.autocast(kernels.device.type, dtype):
        assert_right(network, tensors)


@pytest.mark.emulated
def test_dtypes_promote_as_in_torch(kernels):
    draft = Draft(dtype=f16, device=kernels.device)
    y = draft.linear(draft.input(6), 8)
    mask = draft.given(torch.randn(19, 1, device=kernels.device) > 0)
    exact = draft.given(torch.tensor(0.3, dtype=f64, device=kernels.device), CONSTANT)
    single = draft.given(torch.tensor(0.3, device=kernels.device), CONSTANT)
    outputs = [draft.apply("mul", y, each) for each in (draft.input(8, dtype=bf16), mask, single)]
    outputs += [draft.apply("sin", draft.apply("mul", y, exact), 1.0), draft.apply("gt", draft.input(8), 0.0)]
    assert_right(*draft.finish(*outputs, draft.join(y, mask, draft.input(2, dtype=f32))))


@pytest.mark.cuda  # the interpreter and the emulator divide exactly
def test_a_whole_quotient_is_not_rounded_down(kernels):
    draft = Draft(device=kernels.device)
    x = draft.given(torch.arange(1.0, 129, device=kernels.device).view(2, 64))
    network, tensors = draft.finish(draft.apply("floor", draft.apply("div", x, draft.input(64))))
    assert (run_network(network, [tensors[0], tensors[0].clone()])[0] == 1).all()


@pytest.mark.parametrize("step", [ChainStep(64, 32, 4), LayerStep(**SHORT)], ids=["chain", "layer"])
def test_changing_numbers_cause_no_compile(kernels, step):
    from fusedlinear.runtime.triton.source import _defined

    sources = []
    for slope, passed in [(0.1, 2.0), (0.2, 1.0), (0.3, 0.0)]:
        draft = Draft(dtype=f16, device=kernels.device)
        y = draft.apply("leaky_relu", draft.linear(draft.input(6), 8), slope)
        network, tensors = draft.finish(draft.apply("add", y, draft.number(passed)))
        assert_right(network, tensors, run_step(step, network, tensors))
        sources.append(_defined.cache_info().misses)
    assert len(set(sources)) == 1


def test_a_number_is_read_at_each_call(kernels):
    draft = Draft(dtype=f16, device=kernels.device)
    y = draft.apply("mul", draft.linear(draft.input(6), 8), draft.number(2.0))
    for network, tensors in (draft.finish(y), draft.finish(draft.linear(y, 4))):
        for value in (2.0, -3.0):
            next(each for each in tensors if not each.dim()).fill_(value)
            assert_right(network, tensors)


def _misfits(draft):
    x, one_row = draft.input(6), draft.input(6, rows=(1,))
    network, tensors = draft.finish(draft.layer_norm(draft.linear(x, 8)))
    for at, wrong in enumerate([(19, 7), (8, 6, 1), (9,), (1,), (8, 1)]):
        yield network, [*tensors[:at], tensors[0].new_ones(wrong), *tensors[at + 1 :]]
    yield network, [tensors[0].half(), *tensors[1:]]
    yield network, [each > 0 for each in tensors]
    for y in (
        draft.join(x, one_row),
        draft.join(x, draft.features(3)),
        draft.apply("add", x, draft.input(5)),
        draft.apply("add", x, draft.input(6, rows=(18,))),
        draft.apply("where", x, x, x),
        draft.apply("prelu", x, draft.vector(5)),
    ):
        yield draft.finish(draft.linear(y, 4))


@pytest.mark.launches_nothing
def test_what_does_not_fit_gives_torchs_own_error(kernels, monkeypatch):
    monkeypatch.setattr("fusedlinear.runtime.forward.refuse", lambda backend, reason: reason)  # as by default
    for network, tensors in _misfits(Draft(device=kernels.device)):
        with pytest.raises(RuntimeError) as expected:
            twin(network)(tensors)
        with pytest.raises(RuntimeError) as ours:
            run_network(network, tensors)
        assert str(ours.value) == str(expected.value)


@pytest.mark.launches_nothing
def test_what_kernels_would_compute_otherwise_is_left_to_torch(kernels):
    draft = Draft(device=kernels.device)
    x, one_row = draft.input(6), draft.apply("exp", draft.input(6, rows=(1,)))
    either = draft.apply("add", draft.apply("gt", x, 0.0), draft.apply("gt", x, 1.0))
    for call, reason in [
        (draft.finish(one_row, draft.apply("add", x, one_row)), "differ in their rows"),
        (draft.finish(draft.apply("mul", x, either)), "adds truth values"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            run_network(*call)


def _torch_operations(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("run", [run_network, _layer_by_layer], ids=["one launch", "cut"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions_keep_their_layout_with_no_copy(kernels, memory_format, run):
    draft = Draft(dtype=f16, device=kernels.device, axis=-3)
    y = draft.given(torch.randn(2, 6, 3, 2).to(kernels.device, f16, memory_format=memory_format))
    for width in (8, 4):
        y = draft.linear(draft.apply("tanh", y), width)
    network, tensors = draft.finish(y)
    results = []
    assert not {"aten::clone", "aten::contiguous"} & _torch_operations(
        lambda: results.extend(run(network, tensors))
    )
    assert results[0].is_contiguous(memory_format=memory_format)
    assert_right(network, tensors, results)


@pytest.mark.parametrize(
    "shape", [(5, 7), (3, 5, 1), (9, 5, 2), (5, 2, 3), (2, 5, 1, 1), (2, 5, 2, 3, 2)], ids=str
)
def test_convolutions_of_any_rank_are_right(kernels, shape):
    draft = Draft(dtype=f16, device=kernels.device, axis=shape.index(5) - len(shape))
    assert_right(*_every_kind(draft, draft.given(torch.randn(shape).to(kernels.device, f16))))


@pytest.mark.parametrize(
    ("rows", "members"), [((7,), (3,)), ((3, 7), (3,)), ((3, 1), (3,)), ((2, 3, 4), (2, 3))], ids=str
)
def test_an_ensemble_is_one_launch(kernels, launches, rows, members):
    draft = Draft(rows, f16, kernels.device)
    hidden = draft.layer_norm(draft.stacked(draft.input(6), 20, members))
    assert_right(*draft.finish(draft.stacked(draft.apply("relu", hidden), 2, members)))
    assert launches == ["chain"]


@pytest.mark.parametrize("mapped", ["parameters", "x", "all", "a bias", "nothing"])
def test_vmap_is_one_launch(kernels, launches, mapped):
    network, tensors = _every_kind(Draft((7,), device=kernels.device))
    every = range(network.tensors)
    places = {"parameters": every[1:], "x": [0], "all": every, "a bias": every[-1:], "nothing": []}[mapped]
    tensors = [
        torch.stack([each, 2 * each, each / 2], -1) if at in places else each
        for at, each in enumerate(tensors)
    ]

    def mapping(function):
        axes = [-1 if at in places else None for at in every]
        return torch.vmap(lambda _, tensors: tuple(function(tensors)), (0, axes))(torch.ones(3), tensors)

    with record() as calls:
        ours = mapping(lambda tensors: run_network(network, tensors))
    assert launches == ["chain"]
    torch.testing.assert_close(ours, mapping(twin(network)))
    with fl.backend("torch"):  # what a retired kernel gives way to
        assert_right(calls[0].network, calls[0].tensors)


@pytest.mark.launches_nothing
def test_vmap_under_autocast_has_torchs_dtypes(kernels, monkeypatch):
    monkeypatch.setattr(
        "fusedlinear.integration.dispatch.refuse", lambda backend, reason: reason
    )  # as by default
    network, (x, *params) = _every_kind(Draft((3, 7), device=kernels.device))
    with torch.autocast(kernels.device.type, f16):
        ours = torch.vmap(lambda x: tuple(run_network(network, [x, *params])))(x)
        torch.testing.assert_close(ours, torch.vmap(lambda x: twin(network)([x, *params]))(x))


@pytest.mark.emulated
def test_a_network_with_tf32_allowed_is_as_right_as_in_float16(kernels, tf32):
    network, tensors = _every_kind(Draft((70,), device=kernels.device))
    ours = run_step(ChainStep(rows=64, chunk=64, warps=4, arithmetic="tf32"), network, tensors)
    exact, halved = twin_in(network, f64)(tensors), twin_in(network, f16)(tensors)
    for y, peer, right in zip(ours, halved, exact, strict=True):
        assert_within(y, peer.float(), right)
