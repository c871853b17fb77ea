"""A Sequential of torch's own modules is read with no tracing."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from conversion_support import assert_accurate, check, check_inference, groups, mlp, rows
from torch import nn
from torch.nn.modules import activation

import fusedlinear as fl
from fusedlinear.conversion.capture.layers import MODULES
from fusedlinear.integration.dispatch import record

ARGUMENTS = {
    nn.Threshold: (0.1, -2.0),
    nn.Softmax: (1,),
    nn.LogSoftmax: (-1,),
    nn.PReLU: (6,),
    nn.CELU: (0.5,),
}
ARGUMENTS |= dict.fromkeys((nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d), (6,))
NOT_POINTWISE = {"MultiheadAttention", "Softmax2d", "Softmin"}
BETWEEN_LAYERS = [getattr(nn, name) for name in activation.__all__ if name not in NOT_POINTWISE]
BETWEEN_LAYERS += [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d, nn.Dropout, nn.AlphaDropout, nn.Identity]


def shaken(model):
    """In evaluation mode, with statistics and gains that are not the neutral ones."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5)
    return fl.fuse(model.eval())


@pytest.mark.parametrize("cls", BETWEEN_LAYERS, ids=lambda cls: cls.__name__)
def test_every_stock_activation_and_norm_joins_its_layers(cls):
    assert cls in MODULES
    middle = cls(*ARGUMENTS.get(cls, ()))
    model = shaken(nn.Sequential(nn.Linear(4, 6), middle, nn.Linear(3 if cls is nn.GLU else 6, 2)))
    assert len(check_inference(model, 3 * rows())) == 1
    assert len(check(model, 3 * rows())) == (0 if cls is nn.GLU else 1)  # torch's trains in fewer operations


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pointwise_convolutions_join_their_norms(rank):
    conv, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm"))
    model = shaken(
        nn.Sequential(conv(3, 4, 1), norm(4), nn.PReLU(4), conv(4, 6, 1), nn.GLU(1), nn.Softmax(1))
    )
    expected = "linear, batch_norm, prelu, linear, slice, slice, sigmoid, mul, softmax"
    assert check_inference(model, rows(2, 3, *[4] * rank)) == [expected]
    assert check(model, rows(2, 3, *[4] * rank)) == ["linear, batch_norm, prelu, linear"]


@pytest.mark.parametrize(
    "options", [{"kernel_size": 3}, {"stride": 2}, {"padding": 1}, {"groups": 2}], ids=str
)
def test_other_convolutions_are_called(options):
    other = nn.Conv1d(4, 4, **{"kernel_size": 1} | options)
    model = fl.fuse(nn.Sequential(nn.Conv1d(3, 4, 1), nn.Tanh(), other, nn.Tanh()))
    assert check(model, rows(2, 3, 5)) == ["linear, tanh"]


def test_a_batch_norm_joins_only_in_evaluation_and_over_the_features():
    model = shaken(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 2), nn.Tanh()))
    assert check(model, rows()) == ["linear, tanh, batch_norm, linear, tanh"]
    assert check(model, rows(2, 4, 4)) == ["tanh", "tanh"]
    assert check(model.train(), rows()) == ["tanh", "tanh"]
    model[2].running_mean = model[2].running_var = None
    assert check(model.eval(), rows()) == ["tanh", "tanh"]


def test_what_precedes_the_first_layer_joins_unless_it_overwrites_the_input():
    model = fl.fuse(nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(4), nn.SiLU(True), nn.Linear(4, 2)))
    assert groups(model, x := rows()) == ["layer_norm, silu, linear"]
    assert x.min() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_rms_norm_takes_torchs_epsilon(dtype):
    model = nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 4, bias=False)).to(dtype)
    x = (rows() * 1e-6).to(dtype)
    expected = model(x)
    assert groups(fl.fuse(model), x) == ["rms_norm, linear"]
    torch.testing.assert_close(model(x), expected, atol=0, rtol=64 * torch.finfo(dtype).eps ** 0.9)


def test_a_norm_of_the_wrong_width_still_raises():
    model = fl.fuse(
        nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(5, elementwise_affine=False), nn.Linear(4, 4))
    )
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(rows())


def test_a_glu_follows_a_weight_that_is_resized():
    model = fl.fuse(nn.Sequential(nn.Linear(4, 4, bias=False), nn.GLU()))
    assert check_inference(model, rows())
    model[0].weight.data = rows(8, 4)
    check_inference(model, rows())


@torch.no_grad()
def test_a_sequential_under_vmap_is_one_call_for_all_members(backend):
    members, x = [mlp().to(backend.device) for _ in range(3)], rows().to(backend.device)
    stacked, _ = torch.func.stack_module_state(members)
    peer = torch.stack([member(x) for member in members])
    exact = torch.stack([copy.deepcopy(member).double()(x.double()) for member in members])
    template = fl.fuse(members[0])
    with record() as calls:
        ours = torch.vmap(lambda each: torch.func.functional_call(template, each, x))(stacked)
    assert_accurate([ours], [peer], [exact])
    assert len(calls) == 1 and (backend.name != "triton" or calls[0].route == "triton")


def test_stock_modules_need_no_dynamo():
    script = (
        "import sys, torch, fusedlinear as fl; from torch import nn\n"
        "from fusedlinear.integration.dispatch import record\n"
        "model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Mish(), nn.BatchNorm1d(4)).eval()\n"
        "with record() as calls:\n"
        "    fl.FusedMLP([4, 4, 4], nn.Mish())(fl.fuse(model)(torch.ones(2, 4)))\n"
        "print([len(call.network.stages) for call in calls], 'torch._dynamo' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "[4, 3] False\n", done.stderr
