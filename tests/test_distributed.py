"""DDP, FSDP2 and tensor parallelism give plain torch's results and gradients, over gloo on loopback.

Two processes run every case once. Each test then reads its own outcome.
"""

import copy
import json
import os
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fusedlinear as fl
from fusedlinear.accuracy import violation
from fusedlinear.integration.dispatch import record

pytestmark = pytest.mark.skipif(
    not (dist.is_available() and dist.is_gloo_available()), reason="this build of torch has no gloo"
)

RANKS = 2


class Block(nn.Module):
    """A gated layer and its projection, in torch ops or through our functions."""

    def __init__(self, functional=False):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4)
        self.functional = functional

    def forward(self, x):
        if not self.functional:
            return self.down(F.silu(self.gate(x)) * self.up(x)).tanh()
        h = fl.gated_linear(x, self.gate.weight, self.up.weight, self.gate.bias, self.up.bias)
        return fl.linear(h, self.down.weight, self.down.bias, "tanh")


class Chain(nn.Sequential):
    def forward(self, x):
        return fl.mlp(x, [self[0].weight, self[2].weight], [self[0].bias, self[2].bias], "tanh")


def sequential(cls=nn.Sequential):
    return cls(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def fused_linears():
    return nn.Sequential(fl.FusedLinear(4, 8, activation="tanh"), nn.Identity(), fl.FusedLinear(8, 4))


# Each model has the parameter names of its plain twin.
MODELS = {
    "fused Sequential": (lambda: fl.fuse(sequential()), sequential),
    "fused block": (lambda: fl.fuse(Block()), Block),
    "FusedLinear": (fused_linears, sequential),
    "FusedMLP": (lambda: fl.FusedMLP([4, 8, 4], "tanh"), sequential),
    "linear and gated_linear": (lambda: Block(functional=True), Block),
    "mlp": (lambda: sequential(Chain), sequential),
}


def layers(model):
    """The layers that are split by output column, and the last one, which is split by input."""
    *columns, row = [name for name, child in model.named_children() if hasattr(child, "weight")]
    return columns, row


def ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model, mesh):
    return torch.distributed.fsdp.fully_shard(model, mesh=mesh)


def fsdp_by_layer(model, mesh):
    columns, row = layers(model)
    for name in (*columns, row):
        fsdp(getattr(model, name), mesh)
    return fsdp(model, mesh)


def fsdp_then_fuse(model, mesh):
    return fl.fuse(fsdp(fl.unfuse(model), mesh))


def parallel_styles(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    columns, row = layers(model)
    return parallelize_module(
        model, mesh, {name: ColwiseParallel() for name in columns} | {row: RowwiseParallel()}
    )


def dtensors(model, mesh):
    """Sharded parameters and a replicated input, with no hook on any layer."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    columns, row = layers(model)
    for name in (*columns, row):
        layer = getattr(model, name)
        for part, placement in (("weight", Shard(1)), ("bias", Replicate())):
            sharded = distribute_tensor(getattr(layer, part), mesh, [placement if name == row else Shard(0)])
            setattr(layer, part, nn.Parameter(sharded))
    model.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], mesh, [Replicate()]))
    model.register_forward_hook(lambda _, args, y: y.full_tensor())
    return model


# strategy: (how it wraps, whether the ranks see different rows, the models, those that stay fused)
FUSED, WITH_LINEARS = ["fused Sequential", "fused block"], ["fused Sequential", "fused block", "FusedMLP"]
STRATEGIES = {
    "DDP": (ddp, True, MODELS, MODELS),
    "FSDP2": (fsdp, True, MODELS, MODELS),
    "FSDP2 by layer": (fsdp_by_layer, True, [*WITH_LINEARS, "FusedLinear"], ["FusedLinear"]),
    "FSDP2 before fuse": (fsdp_then_fuse, True, FUSED, FUSED),
    "parallelize_module": (parallel_styles, False, WITH_LINEARS, []),
    "DTensor": (dtensors, False, MODELS, MODELS.keys() - {"fused block"}),
}
CASES = [(strategy, model) for strategy, (_, _, models, _) in STRATEGIES.items() for model in models]


def train(model, x):
    """The outputs and gradients of two steps, as whole tensors."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        y = model(x)
        y.square().mean().backward()
        results += [
            y,
            *(p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()),
        ]
        results = [result.detach().clone() for result in results]
        optimizer.step()
    return results


def run_case(strategy, name, mesh):
    (wrap, splits_rows, _, stay_fused), (make, make_plain) = STRATEGIES[strategy], MODELS[name]
    torch.manual_seed(0)
    model, plain, x = make(), make_plain(), torch.randn(RANKS, 16, 4)[dist.get_rank() * splits_rows]
    model.load_state_dict(plain.state_dict())
    exact = train(wrap(copy.deepcopy(plain).double(), mesh), x.double())
    peer = train((fsdp if wrap is fsdp_then_fuse else wrap)(plain, mesh), x)
    with record() as calls:
        ours = train(wrap(model, mesh), x)
    assert bool(calls) == (name in stay_fused), f"{len(calls)} fused calls"
    for got, expected, truth in zip(ours, peer, exact, strict=True):
        assert (problem := violation(got, expected, truth, truth.abs().max())) is None, problem


def run_rank(rank, folder):
    import torch.distributed.fsdp

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    mesh, outcomes = dist.device_mesh.init_device_mesh("cpu", (RANKS,)), []
    for case in CASES:
        try:
            run_case(*case, mesh)
            outcomes.append("passed")
        except Exception:
            outcomes.append(traceback.format_exc())
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # the two ranks share the CPU, whatever the machine has
        patch.setenv("FUSEDLINEAR_BACKEND", "auto")
        torch.multiprocessing.spawn(run_rank, (folder,), RANKS)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    return dict(zip(CASES, zip(*ranks, strict=True), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=": ".join)
def test_results_and_gradients_are_plain_torchs(outcomes, case):
    for outcome in outcomes[case]:
        assert outcome == "passed", outcome
