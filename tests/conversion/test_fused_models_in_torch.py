"""A fused model is a full citizen of PyTorch."""

import copy
import gc
import io
import pickle
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conversion_support import (
    MLP,
    POLICY,
    Policy,
    assert_accurate,
    check,
    groups,
    mlp,
    net,
    rows,
    tensors,
    widened,
)
from torch import func, nn
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fusedlinear as fl

both_kinds = pytest.mark.parametrize(
    ("make", "expected"), [(mlp, MLP), (Policy, POLICY)], ids=["mlp", "policy"]
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def assert_same_use(use, model, *inputs):
    """`use(model, *inputs)` gives what it gives for the unfused model."""
    plain = fl.unfuse(copy.deepcopy(model))
    peer, exact = use(plain, *inputs), use(copy.deepcopy(plain).double(), *widened(inputs))
    assert_accurate(tensors(use(model, *inputs)), tensors(peer), tensors(exact))


def our_nodes(graph):
    return [node for node in graph.nodes if str(node.target).startswith("fusedlinear.")]


@both_kinds
def test_one_full_graph_serves_every_batch_size(make, expected):
    model, counter = fl.fuse(make()), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for count in (3, 9, 20):
        assert_same_use(lambda m, x: (compiled if m is model else m)(x), model, rows(count, 4))
        assert groups(model, rows(count, 4)) == expected
    assert counter.frame_count == 1


def test_a_compiled_model_follows_mode_and_attributes():
    model, x = (
        fl.fuse(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1), nn.Dropout(1.0), nn.Linear(4, 2))),
        rows(),
    )
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for training, slope in ((True, 0.1), (False, 0.1), (False, 0.5)):
        model.train(training)[1].negative_slope = slope
        assert_same_use(lambda m, x: (compiled if m is model else m)(x), model, x)


def test_equal_blocks_compiled_one_by_one_share_their_graph():
    counter = CompileCounter()
    for block in (fl.fuse(Policy()) for _ in range(3)):
        block.compile(backend=counter, fullgraph=True)
        block(rows())
    assert counter.frame_count == 1


def test_compile_with_a_graph_break_inside_a_fused_forward(capsys):
    def forward(self, x):
        h = self.a(x).relu()
        print("between")
        return self.b(h).tanh()

    model = fl.fuse(net(forward))
    compiled = torch.compile(model, backend="eager")
    assert_same_use(lambda m, x: (compiled if m is model else m)(x), model, rows())
    assert capsys.readouterr().out == "between\n" * 3


@both_kinds
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(make, expected, strict):
    model = fl.fuse(make())
    program = torch.export.export(
        model, (rows(),), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict
    )
    assert list(program.state_dict) == list(model.state_dict())
    assert_same_use(lambda m, x: (program.module() if m is model else m)(x), model, rows(9, 4))
    assert groups(model, rows()) == expected


@pytest.mark.parametrize("strict", [False, True])
def test_export_on_cuda_has_our_operator_for_our_modules_and_plain_torch_for_a_fused_model(strict):
    with FakeTensorMode(), torch.device("cuda"):
        model = nn.Sequential(fl.FusedMLP([4, 4, 4]), fl.fuse(Policy())).requires_grad_(False)
        x = rows()
    assert len(our_nodes(torch.export.export(model, (x,), strict=strict).graph)) == 1


def call_with(model, parameters, x):
    return tensors(func.functional_call(model, parameters, (x,)))[0]


def doubled(model):
    return {name: 2 * parameter.detach() for name, parameter in model.named_parameters()}


TRANSFORMS = {
    "functional_call": lambda m, x: call_with(m, doubled(m), x),
    "per-sample gradients": lambda m, x: func.vmap(
        func.grad(lambda p, row: call_with(m, p, row[None])[0, 0]), (None, 0)
    )(doubled(m), x),
    "ensemble": lambda m, x: func.vmap(lambda p: call_with(m, p, x))(func.stack_module_state([m, m])[0]),
    "jacrev": lambda m, x: func.jacrev(m)(x),
    "jvp": lambda m, x: func.jvp(m, (x,), (x.cos(),)),
    "hessian": lambda m, x: func.hessian(lambda x: tensors(m(x))[0][0, 0])(x),
    "checkpoint": lambda m, x: gradients(m, checkpoint(m, x, use_reentrant=False)),
    "reentrant checkpoint": lambda m, x: gradients(
        m, checkpoint(m, x.clone().requires_grad_(), use_reentrant=True)
    ),
    "inference mode": lambda m, x: torch.inference_mode()(m)(x),
}


def gradients(model, outputs):
    model.zero_grad()
    sum(output.square().sum() for output in tensors(outputs)).backward()
    return [parameter.grad for parameter in model.parameters()]


@both_kinds
@pytest.mark.parametrize("use", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(make, expected, use):
    model = fl.fuse(make())
    assert_same_use(use, model, rows())
    assert groups(model, rows()) == expected


@both_kinds
@pytest.mark.parametrize("name", ["functional_call", "checkpoint", "reentrant checkpoint", "inference mode"])
def test_a_model_stays_fused_under(make, expected, name):
    assert groups(TRANSFORMS[name], fl.fuse(make()), rows())[: len(expected)] == expected


def test_a_checkpoint_repeats_a_debugged_forward_on_a_thread_with_no_debugger():
    def forward(self, x):  # fused, this saves other tensors
        return (z := self.a(x)) * torch.sigmoid(z)

    model, previous = fl.fuse(net(forward)), sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        y = checkpoint(model, rows(500, 4), use_reentrant=False)
    finally:
        sys.settrace(previous)
    assert groups(y.sum().backward) == [] and groups(model, rows())


def test_checkpointing_inside_a_fused_forward():
    model = net(lambda s, x: checkpoint(s.body, s.a(x).relu(), use_reentrant=False), body=mlp())
    assert check(fl.fuse(model), rows())[:1] == MLP


@both_kinds
def test_fusing_on_the_meta_device(make, expected):
    with torch.device("meta"):
        model = fl.fuse(make())
        assert tensors(model(rows()))[0].is_meta
    model.to_empty(device="cpu").load_state_dict(make().state_dict())
    assert check(model, rows()) == expected


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@both_kinds
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_is_fused_and_has_its_own_parameters(make, expected, duplicate):
    model, x = fl.fuse(make()), rows()
    before = tensors(model(x))[0]
    other = duplicate(model)
    assert torch.equal(tensors(other(x))[0], before)
    nn.init.zeros_(next(other.parameters()))
    assert check(other, x) == expected
    assert torch.equal(tensors(model(x))[0], before)
    assert type(fl.unfuse(other)) is type(make())


def replica_of(module):
    """What nn.DataParallel makes for each device: a copy of `__dict__`, with plain tensors as parameters."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child))
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, 2 * parameter)
    return replica


@both_kinds
def test_replicas_run_on_their_own_tensors(make, expected):
    model = fl.fuse(make())
    assert_same_use(lambda m, x: gradients(m, replica_of(m)(x)), model, rows())
    assert all(groups(replica_of(model), rows()) == expected for _ in range(20))


def test_threads_may_make_the_first_call_together():
    model, inputs = fl.fuse(Policy()), [rows() for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: (groups(model, x), model(x)[1]), inputs))
    assert all(
        fused == POLICY and torch.equal(y, model(x)[1]) for (fused, y), x in zip(results, inputs, strict=True)
    )


def test_a_fused_model_keeps_no_tensor_alive():
    model, x = fl.fuse(Policy()), rows()
    model(x)
    references = [weakref.ref(each) for each in (model, model.fc1.weight, x)]
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@both_kinds
def test_torch_fx_sees_the_users_modules(make, expected):
    assert torch.fx.symbolic_trace(fl.fuse(make())).code == torch.fx.symbolic_trace(make()).code


@both_kinds
@pytest.mark.parametrize("name", ["script", "trace"])
def test_torchscript(make, expected, name):
    if not hasattr(torch.jit, name):
        pytest.skip(f"this torch has no torch.jit.{name}")

    def use(model, x):
        return (torch.jit.script(model) if name == "script" else torch.jit.trace(model, x))(x)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_same_use(use, fl.fuse(make()), rows())
