"""torch.compile, torch.export and the operators that they see."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import fusedlinear as fl
from fusedlinear.integration import ops
from stale_parameters import EDITS, assert_differentiates_the_forward_pass
from support import assert_accurate, assert_gradients_accurate, fused, make, plain

FORMS = pytest.mark.parametrize(
    ("widths", "options"),
    [
        ([5, 7], {"activation": "relu"}),
        ([5, 7], {"activation": torch.nn.LeakyReLU(0.2), "bias": False}),
        ([5, 7], {"activation": "silu", "gated": True}),
        ([5, 7, 6, 3], {"activation": "tanh", "output": "log_softmax"}),
        ([5, 7, 300, 3], {"activation": "gelu"}),
    ],
    ids=["layer", "scalars", "gated", "chain", "cut"],
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.slow
@FORMS
def test_one_full_graph_serves_every_batch_size(backend, widths, options):
    counter = CompileCounterWithBackend("aot_eager")
    spec, _, params = make(widths, device=backend.device, **options)
    compiled = torch.compile(lambda x, params: fused(spec, x, params), backend=counter, fullgraph=True)
    for rows in (9, 20, 40):
        x = torch.randn(rows, widths[0], device=backend.device)

        def function(_, x, params):
            torch._dynamo.mark_dynamic(x, 0)
            return compiled(x, list(params))

        assert_gradients_accurate(spec, x, params, function=function)
        with torch.no_grad():
            assert_accurate(spec, x, params, function(spec, x, params))
    assert counter.frame_count == 2  # with gradients and without


@pytest.mark.parametrize("dynamic", [True, None])
def test_modules_compile_under_autocast(backend, dynamic):
    model = torch.nn.Sequential(fl.FusedMLP([4, 8, 8], fl.Sine(2.0)), fl.FusedLinear(8, 3, activation="elu"))
    model, x = model.to(backend.device), torch.randn(6, 4, device=backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        y = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)(x)
        torch.testing.assert_close(y, model(x))
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and all(
        param.grad.dtype == torch.float32 for param in model.parameters()
    )


def test_inductor_runs_the_kernels(kernels, launches):
    model, x = fl.FusedMLP([4, 8, 3], device=kernels.device), torch.randn(6, 4, device=kernels.device)
    with torch.no_grad():
        y = torch.compile(model, fullgraph=True)(x)
        assert launches == ["chain"]
        assert torch.equal(y, model(x))


def test_torch_func_inside_a_compiled_function():
    spec, x, params = make([5, 7, 3], 4, "tanh")
    ours = torch.compile(
        torch.func.jacrev(lambda x: fused(spec, x, params)), backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(ours(x), torch.func.jacrev(lambda x: plain(spec, x, params))(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_differentiated(backend, strict):
    model = torch.nn.Sequential(
        fl.FusedLinear(4, 8, activation="gelu"), fl.FusedMLP([8, 8, 3], "relu", "softmax")
    )
    model, x, file = model.to(backend.device), torch.randn(6, 4, device=backend.device), io.BytesIO()
    with torch.no_grad():
        program = torch.export.export(
            model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict
        )
    torch.export.save(program, file)
    file.seek(0)
    x = torch.randn(11, 4, device=backend.device, requires_grad=True)
    found = [
        (y := each(x), torch.autograd.grad(y.square().sum(), x))
        for each in (torch.export.load(file).module(), model)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("strict", [False, True])
def test_fake_cuda_tensors_trace_to_the_operator(strict):
    with FakeTensorMode(), torch.no_grad():
        model, x = fl.FusedMLP([4, 8, 3], device="cuda"), torch.empty(6, 4, device="cuda")
        y = model(x)
    assert (y.shape, y.device.type) == ((6, 3), "cuda")
    with torch.no_grad():
        graph = torch.export.export(model, (x,), strict=strict).graph
    assert [node.target for node in graph.nodes].count(torch.ops.fusedlinear.forward.default) == 1


@pytest.mark.slow
@FORMS
@pytest.mark.parametrize("keep_sums", [False, True])
def test_opcheck_forward(backend, widths, options, keep_sums):
    spec, x, params = make(widths, (2, 3), device=backend.device, **options)
    keep_sums &= spec.depth == 1 and spec.activations[0].kind.saves == "sum"
    arguments = (
        x.requires_grad_(),
        [param.requires_grad_() for param in params],
        *ops._fields(spec),
        keep_sums,
    )
    assert set(torch.library.opcheck(torch.ops.fusedlinear.forward, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ([5, 7], {"activation": "gelu"}),
        ([5, 7], {"activation": "silu", "gated": True}),
        ([5, 7, 3], {"activation": "tanh", "output": "softmax"}),
        ([5, 7, 3], {"activation": "elu", "output": "log_softmax"}),
    ],
    ids=["layer", "gated", "softmax", "log_softmax"],
)
def test_an_operator_traced_for_inference_has_right_gradients(backend, widths, options):
    spec, x, params = make(widths, (2, 3), device=backend.device, **options)
    assert_gradients_accurate(spec, x, params, function=ops.forward)


def test_opcheck_chain_backward(backend):
    spec, x, params = make([5, 7, 3], (2, 3), device=backend.device)
    arguments = (torch.randn_like(x[..., :3]), x, params, *ops._fields(spec), [True, True, False, True, True])
    assert set(torch.library.opcheck(torch.ops.fusedlinear.chain_backward, arguments).values()) == {"SUCCESS"}


def test_opcheck_snapshot():
    params = [torch.randn(3, 4).T, torch.randn(1).expand(4), torch.randn(8)[::2]]
    assert set(torch.library.opcheck(torch.ops.fusedlinear.snapshot, (params,)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_chain_differentiates_the_forward_pass_that_ran(kernels, launches, compiler):
    compiled = torch.compile(lambda spec, x, params: fused(spec, x, params), backend=compiler, fullgraph=True)
    for edit in EDITS.values():
        assert_differentiates_the_forward_pass(
            compiled, edit, *make([5, 7, 3], 9, "tanh", device=kernels.device)
        )
    assert launches == ["chain", "chain_backward"] * len(EDITS)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("widths", "output"), [([5, 7], None), ([5, 7, 3], "softmax")], ids=str)
def test_the_operator_differentiates_the_forward_pass_that_ran(kernels, widths, output, order, edit):
    call = make(widths, 9, "gelu", device=kernels.device, output=output)
    assert_differentiates_the_forward_pass(ops.forward, edit, *call, order=order)


def test_the_operator_lets_the_input_of_frozen_weights_be_edited_in_place(kernels):
    spec, x, params = make([5, 7, 5], device=kernels.device)
    x.requires_grad_()
    state = x.clone()
    state += ops.forward(spec, state, params)
    expected = x + plain(spec, x, params)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (state, expected)))
