"""Tools that hook activations or wrap weights get what they would from the equal Sequential."""

import copy

import pytest
import torch
from conversion_support import groups, net, rows
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import fusedlinear as fl
from fusedlinear.conversion.custom import as_module
from fusedlinear.network.activations import IDENTITY, TABLE, Activation


def plain():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))


def layers():
    torch.manual_seed(1)
    hidden = [fl.FusedLinear(*widths, activation="relu") for widths in ((4, 6), (6, 5))]
    return nn.Sequential(*hidden, fl.FusedLinear(5, 2))


def whole():
    torch.manual_seed(1)
    return fl.FusedMLP([4, 6, 5, 2])


EQUALS = {
    "FusedMLP": whole,
    "FusedLinear": layers,
    "fused Sequential": lambda: fl.fuse(plain()),
    "fused forward": lambda: fl.fuse(net(lambda s, x: s.a(x), a=plain(), b=None, c=None)),
}


def attribution(model, x):
    """As captum's DeepLift: `apply` finds the activations, and hooks change their gradients."""
    handles, x = [], x.clone().requires_grad_()

    def hook(module):
        if type(module) is nn.ReLU:
            handles.append(module.register_full_backward_hook(lambda _, before, after: (after[0] / 2,)))

    model.apply(hook)
    (gradient,) = torch.autograd.grad(model(x).sum(), x)
    for handle in handles:
        handle.remove()
    return gradient


@pytest.mark.parametrize("build", EQUALS.values(), ids=EQUALS)
def test_hooks_on_activations_are_called_until_they_are_removed(build):
    model, x = build(), rows()
    before = groups(model, x)
    torch.testing.assert_close(attribution(model, x), attribution(plain(), x))
    assert groups(model, x) == groups(copy.deepcopy(model), x) == before
    assert len(model.state_dict()) == 6


@pytest.mark.parametrize("build", EQUALS.values(), ids=EQUALS)
def test_expanded_weights_give_each_samples_gradient(build):
    """opacus calls this function of torch's."""
    models, x = (build(), plain()), rows(512, 4)
    for model in models:
        model(x)
        call_for_per_sample_grads(model)(x).square().sum().backward()
    torch.testing.assert_close(*([each.grad_sample for each in model.parameters()] for model in models))


@pytest.mark.parametrize("name", [name for name in TABLE if name not in (IDENTITY.name, "step")])
def test_each_named_activation_has_an_equal_module(name):
    """torch has none for the step function."""
    activation, x = Activation(name, (0.5, 2.0)[: len(TABLE[name].scalars)]), 3 * rows()
    assert torch.equal(as_module(activation)(x), activation.apply(x))
