"""Models from public research code become a few networks, and give torch's results."""

import copy

import pytest
import torch
from conversion_support import assert_accurate, check, tensors, widened

import fusedlinear as fl
from fusedlinear.integration.dispatch import record
from fusedlinear.network.stages import Linear
from fusedlinear_bench.research_models import MODELS

# The layers in each call. What parts them is a gather, a maximum over points, or a product of two results.
LAYERS = {
    "nerf": [12],
    "nerfacto_colour": [3],
    "siren_meta": [5],
    "deepsdf": [9],
    "pinn": [4],
    "pinn_residual": [4],
    "deeponet": [2, 3],
    "ppo": [6],
    "sac_actor": [4],
    "locomotion": [4],
    "torchrl": [4],
    "tdmpc2_dynamics": [3],
    "tdmpc2_q": [3],
    "mbpo": [5],
    "pyg_mlp": [3],
    "meshgraphnet": [4, 4],
    "pointnet": [3, 3],
    "ani": [4],
    "rtdl_resnet": [6],
    "tabm": [3, 1],
    "maf": [3],
    "neural_ode": [2],
    "diffusion_policy": [6],
    "channel_mlp": [2],
    "sae": [2],
    "bert_ffn": [2],
}
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")


def built(name):
    torch.manual_seed(0)
    return MODELS[name].build()


@pytest.mark.parametrize("name", MODELS)
def test_inference_takes_few_calls(name):
    model, inputs = fl.fuse(built(name).eval()), MODELS[name].make_inputs(3)
    with torch.no_grad():
        with record() as calls:
            ours = tensors(model(*inputs))
        peer, exact = built(name).eval()(*inputs), built(name).eval().double()(*widened(inputs))
    assert_accurate(ours, tensors(peer), tensors(exact))
    layers = [sum(isinstance(stage.op, Linear) for stage in call.network.stages) for call in calls]
    assert layers == LAYERS[name]


@pytest.mark.parametrize("name", ["nerf", "sac_actor", "mbpo", "pyg_mlp", "rtdl_resnet", "maf", "tabm"])
def test_training_gives_torchs_gradients(name):
    assert check(fl.fuse(built(name)), *MODELS[name].make_inputs(3))


def test_an_ensemble_under_vmap_trains():
    plain, inputs = built("tdmpc2_q"), MODELS["tdmpc2_q"].make_inputs(3)
    models = (
        (fl.fuse(copy.deepcopy(plain)), inputs),
        (plain, inputs),
        (copy.deepcopy(plain).double(), widened(inputs)),
    )
    with record() as calls:
        gradients = [torch.autograd.grad(model(*x).square().sum(), [*model.stacked]) for model, x in models]
    assert_accurate(*gradients)
    assert len(calls) == 1
