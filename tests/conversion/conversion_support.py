"""What the converter's tests share: small models, and the comparison with the unfused model."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedlinear as fl
from fusedlinear import accuracy
from fusedlinear.integration.dispatch import record
from fusedlinear.network.chain import chains_in
from fusedlinear.network.stages import Linear


def net(forward, **members):
    """A module of a new class with this forward and these attributes. a, b and c are 4-to-4 layers."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in ({name: nn.Linear(4, 4) for name in "abc"} | members).items():
        setattr(model, name, member)
    return model


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))


MLP = ["relu tanh identity"]


class Policy(nn.Module):
    """A trunk and two heads, written as attributes."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(4, 8), nn.Linear(8, 8)
        self.scores, self.value = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        h = torch.tanh(self.fc2(self.fc1(x).relu()))
        return self.scores(h).softmax(1), self.value(h)


POLICY = ["linear, relu, linear, tanh, linear, softmax, linear"]


def rows(*shape):
    return torch.randn(*(shape or (5, 4)))


def describe(network):
    """A plain chain or a gated layer as its activations, and any other network as its stages."""
    last = network.stages[-1]
    if str(last.op).endswith("softmax") and len(network.outputs) == 1:
        body = describe(network.part(range(network.tensors, network.outputs[0])).network)
        if body.endswith("identity"):
            return body.removesuffix("identity") + str(last.op)
    for found in chains_in(network):
        if len(found.values) == len(network.stages) and len(network.outputs) == 1:
            chain = found.chain
            return "gated " * chain.gated + " ".join(map(str, chain.activations[: chain.depth]))
    return ", ".join(str(stage.op) for stage in network.stages)


def largest_sum(call):
    """The most that an accumulator of the call adds up, times what an activation magnifies it by."""
    values, sums, gains = [each.detach().double() for each in call.tensors], [0.0], [1.0]
    for op, reads, params in call.network.stages:
        form, operands = op.torch_form(call.network.axis), [values[at] for at in reads + params]
        values.append(form(*operands))
        if isinstance(op, Linear) and values[-1].numel():
            sums.append(float(form(*map(torch.abs, operands)).max()))
        elif getattr(op, "activation", None):
            gains.append(op.activation.gain)
    return max(sums) * max(gains)


def groups(function, *args, **kwargs):
    """The fused calls that `function` makes, each described."""
    with record() as calls:
        function(*args, **kwargs)
    return [describe(call.network) for call in calls]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _results(model, args, kwargs):
    """The outputs, and the gradients of the parameters and the inputs."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.is_floating_point()), (args, kwargs)
    )
    torch.manual_seed(0)
    copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))  # a forward may overwrite its input
    outputs = tensors(model(*copies[0], **copies[1]))
    losses = [
        (y * torch.linspace(1, 2, y.numel()).to(y).view(y.shape)).sum() for y in outputs if y.requires_grad
    ]
    leaves = [leaf for leaf in (*model.parameters(), *tensors((args, kwargs))) if leaf.requires_grad]
    return outputs, torch.autograd.grad(losses, leaves, allow_unused=True) if losses else []


def assert_accurate(ours, peer, exact, magnitude=1.0):
    """The project's tolerance rule, over lists of tensors."""
    for got, expected, truth in zip(ours, peer, exact, strict=True):
        if expected is None:
            assert got is None
        elif not expected.is_floating_point():
            assert torch.equal(got, expected)
        else:
            fault = accuracy.violation(got, expected, truth, magnitude)
            assert fault is None, f"{tuple(got.shape)}: {fault}"


def widened(tree):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def check(model, *args, **kwargs):
    """Assert that `model` gives its unfused copy's outputs and gradients. Returns its fused calls."""
    plain = fl.unfuse(copy.deepcopy(model))
    exact = _results(copy.deepcopy(plain).double(), *widened((args, kwargs)))
    peer = _results(plain, args, kwargs)
    with record() as calls:
        ours = _results(model, args, kwargs)
    with torch.no_grad():
        size = max(map(largest_sum, calls), default=0)
        steepest = max((float(each.abs().max()) for each in exact[1] if each is not None), default=0)
    assert_accurate(ours[0], peer[0], exact[0], size)
    assert_accurate(ours[1], peer[1], exact[1], max(size, 1) * steepest)
    return [describe(call.network) for call in calls]


@torch.no_grad()
def check_inference(model, *args, **kwargs):
    """As `check`, with gradients off."""
    return check(model, *args, **kwargs)
