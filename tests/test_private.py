"""What the library relies on in torch's private API."""

import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from fusedlinear.runtime import private


def test_transforms_and_modes_are_seen():
    seen = []

    def look(x=None):
        seen.append((private.transformed(), private.intercepted()))
        return x

    look()
    torch.func.vmap(look)(torch.ones(2))
    with forward_ad.dual_level():
        look()
    with FlopCounterMode(display=False):
        look()
    assert seen == [(False, False), (True, True), (True, True), (False, True)]


def test_fake_tensors_are_tracing_types():
    with FakeTensorMode():
        assert type(torch.ones(1)) in private.TRACING_TYPES


def test_autocast_and_the_matmul_precision_are_seen(tf32):
    assert not private.any_autocast()
    with torch.autocast("cpu"):
        assert private.any_autocast()
    assert private.cuda_matmul_precision() == "tf32"


def test_gradients_without_memory_are_seen():
    seen, x = [], torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: seen.append(private.has_memory(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False] and private.has_memory(x) and not private.has_memory(torch._efficientzerotensor(2))


def test_addmm_activation_is_a_relu_layer():
    x, layer = torch.randn(3, 4), nn.Linear(4, 5).requires_grad_(False)
    torch.testing.assert_close(private.addmm_activation(layer.bias, x, layer.weight, False), layer(x).relu())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    assert (
        private.linear_parameters(model) == ([model[0].weight], (False,)) and not private.has_global_hooks()
    )
    with getattr(model[0], f"register_{kind}_hook")(print):
        assert not private.is_untouched(model[0]) and private.linear_parameters(model) is None
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert private.has_global_hooks()


def test_the_metadata_guard_sees_each_change_and_keeps_nothing_alive():
    tensor = torch.ones(4, 4)
    check, alive = private.metadata_guard([tensor]), weakref.ref(tensor)
    negated = torch.ones(4, 4)._neg_view()
    others = [tensor.T, tensor[:2], tensor.view(torch.int32), tensor.to("meta"), tensor[None], negated]
    assert check(torch.zeros(4, 4)) and not any(map(check, others))
    del tensor, others
    assert alive() is None


def test_own_parameters_follow_a_parametrisation():
    layer = nn.Linear(2, 2)
    assert private.own_parameters(layer) == (layer.weight, layer.bias)
    nn.utils.parametrizations.weight_norm(layer)
    assert torch.equal(private.own_parameters(layer)[0], layer.weight)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_linear_is_a_layer_and_can_be_turned_off():
    x, layer = torch.randn(3, 4), nn.Linear(4, 5).requires_grad_(False)
    assert private.has_onednn_linear(x.dtype)
    torch.testing.assert_close(private.onednn_linear(x, layer.weight, layer.bias, "tanh"), layer(x).tanh())
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert not private.has_onednn_linear(x.dtype)
    assert private.onednn_precision() == torch.backends.mkldnn.matmul.fp32_precision


def test_copies_are_exact_and_separate():
    tensors = [torch.tensor([-0.0, 1e-45, float("inf")]), torch.randn(3, 2).T.half()]
    found = private.copies(tensors)
    torch.testing.assert_close(list(found), tensors, rtol=0, atol=0, check_stride=True)
    assert all(copy.data_ptr() != tensor.data_ptr() for copy, tensor in zip(found, tensors, strict=True))


def test_copy_each_casts():
    targets, sources = [torch.empty(3).half(), torch.empty(2, 2).half()], [torch.randn(3), torch.randn(2, 2)]
    private.copy_each(targets, sources)
    torch.testing.assert_close(targets, [source.half() for source in sources], rtol=0, atol=0)


def test_below_autograd_nothing_is_recorded():
    x = torch.ones(2, requires_grad=True)
    with private.below_autograd():
        assert x.sin().grad_fn is None


def test_traced_code_is_told_so_and_a_constant_is_computed_outside_the_trace():
    constant = private.constant_when_traced(lambda: private.is_traced())
    compiled = torch.compile(
        lambda x: (x + 1, private.is_traced(), constant()), backend="eager", fullgraph=True
    )
    assert compiled(torch.ones(1))[1:] == (True, False) and not private.is_traced()


def test_a_version_counter_can_be_put_back():
    tensor = torch.ones(1)
    before = private.version(tensor)
    assert private.version(tensor.add_(1)) == before + 1
    private.set_version(tensor, before)
    assert private.version(tensor) == before
    with torch.inference_mode():
        assert private.version(torch.ones(1)) is None
