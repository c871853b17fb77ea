"""Exporters, tracers and picklers get from fused models and from our modules what they get from torch's."""

import copy
import io
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
from conversion_support import Policy, check, groups, mlp, net, rows
from test_fuse_packages import package
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import fusedlinear as fl
from fusedlinear.activations import TABLE

# Each model, and one of stock modules that computes the same.
TWINS = {
    "Sequential": (lambda: fl.fuse(mlp()), mlp),
    "own forward": (lambda: fl.fuse(Policy()), Policy),
    "FusedLinear": (
        lambda: fl.FusedLinear(4, 2, activation="relu"),
        lambda: nn.Sequential(nn.Linear(4, 2), nn.ReLU()),
    ),
    "FusedMLP": (lambda: fl.FusedMLP([4, 6, 5, 2], ["relu", "tanh"]), mlp),
}
each_twin = pytest.mark.parametrize("twins", TWINS.values(), ids=TWINS)


def on_fake_cuda(make):
    with FakeTensorMode(), torch.device("cuda"):
        return make().eval().requires_grad_(False), (rows(),)


@each_twin
def test_onnx_gets_torchs_operations_on_cuda(twins):
    package("onnxscript")

    def operations(make):
        program = torch.onnx.export(*on_fake_cuda(make), optimize=False, verbose=False)
        return [node.op_type for node in program.model.graph]

    ours, theirs = map(operations, twins)
    assert ours == theirs and "Gemm" in ours


def exported_layers(make):
    graph = torch.export.export(*on_fake_cuda(make)).graph
    return len(graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default))


def test_torchaos_quantiser_finds_every_layer_on_cuda():
    package("torchao.quantization.pt2e")
    try:
        for name, (ours, theirs) in TWINS.items():
            assert exported_layers(ours) == exported_layers(theirs) > 0, name
    finally:
        del sys.modules["torchao.quantization.pt2e"]  # other tests export our operator


@each_twin
def test_the_torch_backend_exports_plain_torch(twins):
    with fl.backend("torch"):
        assert exported_layers(twins[0]) == exported_layers(twins[1]) > 0


@each_twin
def test_flop_counters_count_as_for_torchs_modules(twins):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(rows())
        return counter.get_total_flops()

    ours, theirs = (make() for make in twins)
    assert flops(ours) == flops(theirs) > 0


@pytest.mark.parametrize("backward", [False, True])
def test_flop_counters_see_through_our_operators(backward):
    model, x = mlp(), rows()
    fields = ["relu", "tanh", "identity"], [], [True] * 3, False, False
    counts = []
    for run in (model, lambda x: torch.ops.fusedlinear.forward(x, list(model.parameters()), *fields)[0]):
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(backward):
            y = run(x)
            forward = counter.get_total_flops()
            if backward:
                y.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    theirs, ours = counts
    assert ours[0] == theirs[0] > 0
    assert theirs[1] <= ours[1] <= theirs[1] + theirs[0]  # a chain's backward pass repeats its forward pass


@pytest.mark.parametrize("name", TABLE)
def test_torchscript_compiles_our_modules_with_each_activation(name):
    model, x = fl.FusedMLP([4, 4, 3], nn.LeakyReLU(0.2), name), rows()
    if TABLE[name].elementwise:
        model = nn.Sequential(fl.FusedLinear(4, 4, activation=name), model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates TorchScript
        torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@each_twin
def test_jit_trace_records_torchs_operations_without_a_warning(twins):
    model, x = twins[0](), rows(7, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(model, rows())
    assert [each for each in caught if each.category is torch.jit.TracerWarning] == []
    assert "fusedlinear::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(x), model(x))


def test_our_modules_take_their_input_by_torchs_keyword():
    x = rows()
    for model in (make() for name, (make, _) in TWINS.items() if name != "own forward"):
        assert torch.equal(model(input=x), model(x))


# Pickles


@pytest.mark.parametrize("name", ["sequential", "policy", "ours"])
def test_a_model_stored_in_format_one_loads_fused(name):
    stored = torch.load(Path(__file__).parent / "stored" / "models-v1.pt", weights_only=False)
    model, x = stored["models"][name], stored["x"]
    torch.testing.assert_close(model(x), stored["outputs"][name])
    assert type(model) in (nn.Sequential, Policy) and check(model, x)
    assert not [key for module in model.modules() for key in vars(module) if "fusedlinear" in key]


def test_the_class_of_a_fused_model_is_the_users_and_pickles():
    assert pickle.loads(pickle.dumps(type(fl.fuse(Policy())))) is Policy


def test_cloudpickle_takes_a_local_class_and_its_fused_model():
    cloudpickle = package("cloudpickle")
    model, x = fl.fuse(net(lambda s, x: s.a(x).relu())), rows()
    expected = model(x)
    other = pickle.loads(cloudpickle.dumps(model))
    assert torch.equal(other(x), expected) and groups(other, x) and groups(fl.fuse(other), x)


def test_a_fused_model_loads_under_the_safe_globals_of_the_plain_one():
    model, file = fl.fuse(nn.Sequential(Policy())), io.BytesIO()
    torch.save(model, file)
    with torch.serialization.safe_globals([nn.Sequential, Policy, nn.Linear]):
        assert check(torch.load(io.BytesIO(file.getvalue())), rows())
    without_policy = torch.serialization.safe_globals([nn.Sequential, nn.Linear])
    with without_policy, pytest.raises(pickle.UnpicklingError, match="Policy"):
        torch.load(io.BytesIO(file.getvalue()))


def test_a_copy_of_the_attributes_runs_on_its_own_parameters():
    model, x = fl.fuse(Policy()), rows()
    other = object.__new__(Policy)
    vars(other).update(copy.deepcopy(dict(vars(model))))
    nn.init.zeros_(other.value.weight)
    assert torch.equal(other(x)[1], other.value.bias.expand(5, 1))


def test_a_module_that_refers_to_its_parent_is_copied_fused():
    model = net(lambda s, x: s.child(x), child=Policy())
    vars(model.child)["parent"] = [model]
    other = copy.deepcopy(fl.fuse(model))
    assert other.child.parent == [other] and check(other, rows())
