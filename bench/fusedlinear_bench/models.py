"""Whole models in plain torch, written as people write them, to be timed through `fuse`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def regressor() -> nn.Module:
    return nn.Sequential(nn.Linear(3, 10), nn.Sigmoid(), nn.Linear(10, 5), nn.Sigmoid(), nn.Linear(5, 1))


def lenet() -> nn.Module:
    """Convolutions, which are left alone, and a dense head."""
    features = [
        nn.Conv2d(1, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10), nn.Softmax(-1)]
    return nn.Sequential(*features, nn.Flatten(), *head)


class Policy(nn.Module):
    """An actor and a critic that read the same observation."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (6, 1)
        )

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(observation), self.critic(observation)


class RadianceField(nn.Module):
    """Eight layers with a skip connection, then a density and a view-dependent colour."""

    POSITION, DIRECTION, WIDTH, SKIP = 63, 27, 256, 4

    def __init__(self) -> None:
        super().__init__()
        inputs = [self.POSITION] + [self.WIDTH + self.POSITION * (at == self.SKIP) for at in range(7)]
        self.trunk = nn.ModuleList(nn.Linear(width, self.WIDTH) for width in inputs)
        self.density = nn.Linear(self.WIDTH, 1)
        self.view = nn.Linear(self.WIDTH + self.DIRECTION, 128)
        self.colour = nn.Linear(128, 3)

    def forward(self, x: Tensor) -> Tensor:
        position, direction = x[..., : self.POSITION], x[..., self.POSITION :]
        hidden = position
        for at, layer in enumerate(self.trunk):
            hidden = F.relu(layer(hidden))
            if at == self.SKIP:
                hidden = torch.cat([position, hidden], -1)
        colour = torch.sigmoid(self.colour(F.relu(self.view(torch.cat([hidden, direction], -1)))))
        return torch.cat([colour, self.density(hidden)], -1)


class DecoderBlock(nn.Module):
    """Causal attention and a SwiGLU feed-forward layer."""

    WIDTH, HEADS, HIDDEN = 512, 8, 1376

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(self.WIDTH), nn.LayerNorm(self.WIDTH)
        self.qkv = nn.Linear(self.WIDTH, 3 * self.WIDTH, bias=False)
        self.out = nn.Linear(self.WIDTH, self.WIDTH, bias=False)
        self.gate = nn.Linear(self.WIDTH, self.HIDDEN, bias=False)
        self.up = nn.Linear(self.WIDTH, self.HIDDEN, bias=False)
        self.down = nn.Linear(self.HIDDEN, self.WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        hidden = self.feed_norm(x)
        return x + self.down(F.silu(self.gate(hidden)) * self.up(hidden))
