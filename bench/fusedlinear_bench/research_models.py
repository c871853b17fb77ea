"""MLP-heavy research models, written from scratch with torch alone.

Widths are the public models' defaults or their usual configurations. Spellings that matter to a tracer (shape
tests, in-place biases, base classes) follow the originals on purpose. Call `.eval()` first for inference.
"""

from __future__ import annotations

import abc
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MakeModule: TypeAlias = Callable[..., nn.Module]
MakeInputs: TypeAlias = Callable[..., tuple[Tensor, ...]]


class Model(NamedTuple):
    build: MakeModule
    make_inputs: MakeInputs  # takes `rows`, whose default is the field's usual batch
    note: str  # the field, and the public model that it follows


def stack(
    widths: Sequence[int],
    act: MakeModule = nn.ReLU,
    last: MakeModule | None = None,
    norm: MakeModule | None = None,
) -> nn.Sequential:
    """Linear, norm and activation for each hidden width, then a bare Linear and `last`."""
    parts: list[nn.Module] = []
    for at, (a, b) in enumerate(pairwise(widths), 2):
        parts.append(nn.Linear(a, b))
        if at < len(widths):
            parts += [norm(b), act()] if norm else [act()]
    return nn.Sequential(*parts, *([last()] if last else []))


def linears(pairs: Iterable[tuple[int, int]], wrap: MakeModule = lambda layer: layer) -> nn.ModuleList:
    return nn.ModuleList(wrap(nn.Linear(a, b)) for a, b in pairs)


def octaves(x: Tensor, count: int) -> Tensor:
    """x, then the sine and cosine of x at each doubling of frequency: one small op apiece."""
    return torch.cat([x] + [wave(x * 2.0**k) for k in range(count) for wave in (torch.sin, torch.cos)], -1)


# Neural fields


class SkipTrunk(nn.Module):
    """Eight ReLU layers of 256, with the input joined on again after the fifth."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = linears([(width, 256)] + [(256 + width * (i == 5), 256) for i in range(1, 8)])

    def forward(self, code: Tensor) -> Tensor:
        h = code
        for i, layer in enumerate(self.layers):
            h = F.relu(layer(torch.cat([code, h], -1) if i == 5 else h))
        return h


class Radiance(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = SkipTrunk(63)
        self.density, self.feature, self.shade, self.colour = linears(
            [(256, 1), (256, 256), (283, 128), (128, 3)]
        )

    def forward(self, points: Tensor, directions: Tensor) -> Tensor:
        h = self.trunk(octaves(points, 10))
        seen = torch.cat([self.feature(h), octaves(directions, 4)], -1)
        return torch.cat([self.colour(F.relu(self.shade(seen))), self.density(h)], -1)


class Wave(nn.Module):
    def __init__(self, omega: float) -> None:
        super().__init__()
        self.omega = omega

    def forward(self, z: Tensor) -> Tensor:
        return torch.sin(self.omega * z)


class HyperLinear(nn.Linear):
    """Takes its weights from a dict, so that a hypernetwork may supply them."""

    def forward(self, x: Tensor, given: dict[str, nn.Parameter] | None = None) -> Tensor:
        given = OrderedDict(self.named_parameters()) if given is None else given
        w = given["weight"]
        z = x.matmul(w.permute(*range(len(w.shape) - 2), -1, -2))
        z += given["bias"].unsqueeze(-2)
        return z


def siren(layer: type[nn.Linear]) -> nn.Sequential:
    parts: list[nn.Module] = []
    for a, b in pairwise([2, 256, 256, 256, 256, 1]):
        parts += [linear := layer(a, b), Wave(30.0)]
        bound = 1 / a if a == 2 else math.sqrt(6 / a) / 30
        nn.init.uniform_(linear.weight, -bound, bound)
    return nn.Sequential(*parts[:-1])


class ShapeDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs = [(259, 512), (512, 512), (512, 512), (512, 253)] + [(512, 512)] * 4
        self.hidden, self.out, self.drop_code = linears(pairs, nn.utils.weight_norm), nn.Linear(512, 1), False

    def forward(self, query: Tensor) -> Tensor:
        h = query
        if query.shape[1] > 3 and self.drop_code:
            h = F.dropout(h, 0.2, self.training)
        for i, layer in enumerate(self.hidden):
            h = F.dropout(F.relu(layer(torch.cat([h, query], 1) if i == 4 else h)), 0.2, self.training)
        return torch.tanh(self.out(h))


# Physics-informed networks


class BurgersResidual(nn.Module):
    """Needs gradients enabled: it differentiates the net twice by its input."""

    def __init__(self) -> None:
        super().__init__()
        self.net = stack([2, 20, 20, 20, 1], nn.Tanh)

    def forward(self, xt: Tensor) -> Tensor:
        with torch.enable_grad():
            xt = xt.detach().requires_grad_()
            u = self.net(xt)
            (du,) = torch.autograd.grad(u.sum(), xt, create_graph=True)
            (ddu,) = torch.autograd.grad(du[:, 0].sum(), xt, create_graph=True)
            return du[:, 1:] + u * du[:, :1] - 0.01 / math.pi * ddu[:, :1]


class BranchAndTrunk(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch, self.trunk = stack([100, 40, 40]), stack([1, 40, 40])
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, functions: Tensor, places: Tensor) -> Tensor:
        return torch.einsum("fk,pk->fp", self.branch(functions), F.relu(self.trunk(places))) + self.offset


# Reinforcement learning


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = stack([17, 64, 64, 6], nn.Tanh), stack([17, 64, 64, 1], nn.Tanh)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(obs), self.critic(obs)


class TwoHeadActor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = stack([17, 256, 256], last=nn.ReLU)
        self.mean, self.spread = linears([(256, 6), (256, 6)])

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        h = self.body(obs)
        return self.mean(h), self.spread(h).clamp(-20, 2)


class Locomotion(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.randn(1, 48))
        self.register_buffer("spread", torch.rand(1, 48) + 0.5)
        self.net = stack([48, 512, 256, 128, 12], nn.ELU)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net((obs - self.centre) / (self.spread + 1e-2))


class NormMish(nn.Linear):
    def __init__(self, a: int, b: int, act: nn.Module | None = None) -> None:
        super().__init__(a, b)
        self.norm, self.act = nn.LayerNorm(b), act or nn.Mish()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(super().forward(x)))


class SoftmaxInEights(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], -1, 8).softmax(-1).view(*x.shape)


class MappedCritics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        members = [
            nn.Sequential(NormMish(518, 512), NormMish(512, 512), nn.Linear(512, 101)) for _ in range(5)
        ]
        stacked, _ = torch.func.stack_module_state(members)
        self.names, self.stacked, self.template = (
            list(stacked),
            nn.ParameterList(stacked.values()),
            members[0],
        )

    def forward(self, z: Tensor) -> Tensor:
        def one(*values: Tensor) -> Tensor:
            return torch.func.functional_call(self.template, dict(zip(self.names, values, strict=True)), (z,))

        return torch.vmap(one)(*self.stacked)


class MemberLinear(nn.Module):
    """One (in, out) matrix for each member of an ensemble."""

    def __init__(self, members: int, a: int, b: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, a, b) / math.sqrt(a))
        self.bias = nn.Parameter(torch.randn(members, 1, b) / 10)

    def forward(self, x: Tensor) -> Tensor:
        return x.matmul(self.weight) + self.bias


def ensemble(members: int, widths: Sequence[int], act: MakeModule) -> nn.Sequential:
    parts = [part for a, b in pairwise(widths) for part in (MemberLinear(members, a, b), act())]
    return nn.Sequential(*parts[:-1])


# Graphs, point clouds and molecules


class MeshStep(nn.Module):
    """One of the fifteen rounds of message passing."""

    def __init__(self) -> None:
        super().__init__()
        self.on_edges, self.on_nodes = (
            stack([a, 128, 128, 128, 128], last=lambda: nn.LayerNorm(128)) for a in (384, 256)
        )

    def forward(self, nodes: Tensor, edges: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        messages = self.on_edges(torch.cat([nodes[source], nodes[target], edges], -1))
        gathered = torch.zeros_like(nodes).index_add(0, target, messages)
        return nodes + self.on_nodes(torch.cat([nodes, gathered], -1)), edges + messages


class PointClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(a, b, 1) for a, b in [(3, 64), (64, 128), (128, 1024)])
        self.norms = nn.ModuleList(nn.BatchNorm1d(b) for b in (64, 128, 1024))
        self.head = stack([1024, 512, 256, 40], norm=nn.BatchNorm1d)

    def forward(self, cloud: Tensor) -> Tensor:
        for i, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            cloud = norm(conv(cloud))
            cloud = F.relu(cloud) if i < 2 else cloud
        return F.log_softmax(self.head(cloud.max(2)[0]), dim=1)


class ElementEnergy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = linears([(1008, 256), (256, 192), (192, 160)]), nn.Linear(160, 1)

    def forward(self, h: Tensor) -> Tensor:
        for layer in self.hidden:
            h = F.celu(layer(h), alpha=0.1)
        energy = self.out(h)
        if torch.compiler.is_compiling():  # the original takes a detour when it is compiled
            energy = energy.clone()
        return energy


# Tables and recommenders


class TableResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(8, 192)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm1d(192), nn.Linear(192, 384), nn.ReLU(), nn.Dropout(0.15), nn.Linear(384, 192)
            )
            for _ in range(2)
        )
        self.last = nn.Sequential(nn.BatchNorm1d(192), nn.ReLU(), nn.Linear(192, 1))

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        for block in self.blocks:
            h = h + block(h)
        return self.last(h)


class RankOneLinear(nn.Module):
    """32 members share a matrix, and each scales its inputs and outputs."""

    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(b, a) / math.sqrt(a))
        self.before, self.after, self.bias = (nn.Parameter(torch.randn(32, n)) for n in (a, b, b))

    def forward(self, x: Tensor) -> Tensor:
        return ((x * self.before) @ self.weight.T) * self.after + self.bias


class TableEnsemble(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(part for a in (8, 512, 512) for part in (RankOneLinear(a, 512), nn.ReLU(), nn.Dropout(0.1)))
        )
        self.heads = MemberLinear(32, 512, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.heads(self.body(x[:, None].expand(-1, 32, -1)).transpose(0, 1)).transpose(0, 1)


# Flows, ODEs, diffusion and operators


class Masked(nn.Linear):
    mask: Tensor

    def __init__(self, a: int, b: int) -> None:
        super().__init__(a, b)
        self.register_buffer("mask", (torch.rand(b, a) < 0.5).float())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.mask * self.weight, self.bias)


def conditioner(layer: MakeModule, inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(layer(inputs, 64), nn.ReLU(), layer(64, 64), nn.ReLU(), layer(64, outputs))


class SpiralField(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = stack([2, 50, 2], nn.Tanh)

    def forward(self, y: Tensor) -> Tensor:
        return self.net(y**3)


class ActionDenoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.clock, self.net = stack([16, 32, 16], nn.Mish), stack([39, 256, 256, 256, 6], nn.Mish)

    def forward(self, action: Tensor, step: Tensor, state: Tensor) -> Tensor:
        angles = step * torch.exp(torch.arange(8, device=step.device) * (-math.log(1e4) / 7)).to(step.dtype)
        return self.net(
            torch.cat([action, self.clock(torch.cat([angles.sin(), angles.cos()], -1)), state], 1)
        )


class ChannelMixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Conv1d(64, 128, 1), nn.Conv1d(128, 1, 1)

    def forward(self, field: Tensor) -> Tensor:
        size = list(field.shape)
        return self.down(F.gelu(self.up(field.reshape(*size[:2], -1)))).reshape(size[0], 1, *size[2:])


# Sparse autoencoders and transformer blocks


class Dictionary(abc.ABC, nn.Module):
    """ABC comes first, as in the original."""


class ReluDictionary(Dictionary):
    def __init__(self) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(512))
        self.encoder, self.decoder = nn.Linear(512, 8192), nn.Linear(8192, 512, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(nn.ReLU()(self.encoder(x - self.centre))) + self.centre


class PostNormFeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net, self.norm = stack([768, 3072, 768], nn.GELU), nn.LayerNorm(768, eps=1e-12)

    def forward(self, h: Tensor) -> Tensor:
        return self.norm(self.net(h) + h)


def matrices(usual: int, *widths: int) -> MakeInputs:
    return lambda rows=usual: tuple(torch.randn(rows, width) for width in widths)


def links(nodes: int, each: int) -> tuple[Tensor, ...]:
    return tuple(torch.randint(nodes, (2, nodes * each)))


def mesh(rows: int = 1920) -> tuple[Tensor, ...]:
    return torch.randn(rows, 128), torch.randn(6 * rows, 128), *links(rows, 6)


MODELS: dict[str, Model] = {
    "nerf": Model(
        Radiance, matrices(65536, 3, 3), "neural field; nerf-pytorch's NeRF with its positional encoding"
    ),
    "nerfacto_colour": Model(
        lambda: stack([63, 64, 64, 3], last=nn.Sigmoid),
        matrices(196608, 63),
        "neural field; nerfstudio's MLP as a colour head",
    ),
    "siren_meta": Model(
        lambda: siren(HyperLinear),
        matrices(262144, 2),
        "neural field; the official SIREN's BatchLinear layers",
    ),
    "deepsdf": Model(
        ShapeDecoder, matrices(262144, 259), "neural field; DeepSDF's decoder with weight_norm and a skip"
    ),
    "pinn": Model(
        lambda: stack([2, 20, 20, 20, 1], nn.Tanh), matrices(25600, 2), "PINN; DeepXDE's FNN for Burgers"
    ),
    "pinn_residual": Model(
        BurgersResidual, matrices(2540, 2), "PINN; the same FNN with first and second input derivatives"
    ),
    "deeponet": Model(
        BranchAndTrunk, matrices(1024, 100, 1), "operator learning; DeepXDE's Cartesian DeepONet"
    ),
    "ppo": Model(ActorCritic, matrices(64, 17), "RL; the PPO policies of SB3 and CleanRL"),
    "sac_actor": Model(TwoHeadActor, matrices(256, 17), "RL; SB3's SAC and TQC actor, two heads on one body"),
    "locomotion": Model(Locomotion, matrices(4096, 48), "RL; rsl-rl's actor with normalised observations"),
    "torchrl": Model(
        lambda: stack([17, 32, 32, 32, 6], nn.Tanh), matrices(256, 17), "RL; torchrl's MLP at depth 3"
    ),
    "tdmpc2_dynamics": Model(
        lambda: nn.Sequential(NormMish(518, 512), NormMish(512, 512), NormMish(512, 512, SoftmaxInEights())),
        matrices(512, 518),
        "model-based RL; TD-MPC2's NormedLinear and SimNorm",
    ),
    "tdmpc2_q": Model(
        MappedCritics, matrices(512, 518), "model-based RL; TD-MPC2's five Q networks under vmap"
    ),
    "mbpo": Model(
        lambda: ensemble(7, [23, 200, 200, 200, 200, 36], nn.SiLU),
        matrices(16384, 23),
        "model-based RL; mbrl-lib's GaussianMLP",
    ),
    "pyg_mlp": Model(
        lambda: stack([16, 64, 64, 8], norm=nn.BatchNorm1d),
        matrices(16384, 16),
        "graphs; torch_geometric's MLP, BatchNorm by default",
    ),
    "meshgraphnet": Model(MeshStep, mesh, "simulation and weather; one MeshGraphNets block"),
    "pointnet": Model(
        PointClassifier,
        lambda rows=32: (torch.randn(rows, 3, 1024),),
        "point clouds; PointNet without its T-Net (a row is a cloud)",
    ),
    "ani": Model(
        ElementEnergy,
        matrices(4096, 1008),
        "ML potentials; TorchANI's AtomicNetwork at ANI-2x's hydrogen widths",
    ),
    "rtdl_resnet": Model(TableResNet, matrices(8192, 8), "tabular; rtdl's ResNet"),
    "tabm": Model(TableEnsemble, matrices(1024, 8), "tabular; TabM's BatchEnsemble"),
    "maf": Model(lambda: conditioner(Masked, 8, 6), matrices(8192, 8), "flows; zuko's MaskedMLP"),
    "neural_ode": Model(SpiralField, matrices(20, 2), "neural ODEs; the vector field of torchdiffeq's demo"),
    "diffusion_policy": Model(
        ActionDenoiser, matrices(256, 6, 1, 17), "diffusion policies; Diffusion-QL's Mish MLP"
    ),
    "channel_mlp": Model(
        ChannelMixer,
        lambda rows=32: (torch.randn(rows, 64, 64, 64),),
        "neural operators; neuraloperator's ChannelMLP (a row is a field)",
    ),
    "sae": Model(ReluDictionary, matrices(4096, 512), "interpretability; dictionary_learning's AutoEncoder"),
    "bert_ffn": Model(PostNormFeedForward, matrices(1024, 768), "language; BERT-base's feed-forward block"),
}
