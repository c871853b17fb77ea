"""Ways to change parameters between a forward pass and its backward pass."""

import torch

from support import plain


def _adam(params, **options):
    for param in params:
        param.grad = torch.ones_like(param)
    torch.optim.Adam(params, 0.5, **options).step()


def _replace_data(params):
    for param in params:
        param.data = torch.ones_like(param)


# Only the first moves the version counters.
EDITS = {
    "Adam": _adam,
    "fused Adam": lambda params: _adam(params, fused=True),
    "data edited": lambda params: [param.data.sign_() for param in params],
    "data replaced": _replace_data,
}


def assert_differentiates_the_forward_pass(function, edit, spec, x, params, order=1):
    """Whatever `edit` does to the parameters after the forward pass, the gradients must stay the same."""

    def gradients(function, edit):
        leaves = [param.detach().clone().requires_grad_() for param in params]
        loss = function(spec, x, leaves).square().sum()
        edit(leaves)
        for _ in range(order - 1):
            loss = sum(grad.sin().sum() for grad in torch.autograd.grad(loss, leaves, create_graph=True))
        return torch.autograd.grad(loss, leaves)

    # A stale parameter is off by about 1. Accuracy has tests of its own.
    expected = gradients(plain, lambda leaves: None)
    torch.testing.assert_close(gradients(function, edit), expected, rtol=1e-3, atol=1e-3)
