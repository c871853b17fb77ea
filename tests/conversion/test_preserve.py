"""`explain` and `tune` run a model, and leave all of it as it was."""

import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from conversion_support import Policy, mlp, net, rows
from torch import nn

import fusedlinear as fl

pytestmark = pytest.mark.parametrize("inspect", [fl.explain, fl.tune])


@dataclasses.dataclass(slots=True)
class Statistics:
    calls: int = 0


class Restless(nn.Module):
    """Changes every kind of state at each call, and its result depends on all of it."""

    def __init__(self):
        super().__init__()
        self.body, self.table = mlp(), nn.Embedding(5, 4, max_norm=0.1)
        self.register_buffer("mean", torch.zeros(4))
        self.ready, self.statistics, self.history = False, Statistics(), {"sums": collections.deque()}
        self.array, self.plain = np.zeros(1), torch.zeros(1)
        self.generators = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, x):
        if not self.ready:
            self.mean.copy_(x.mean(0))
            self.ready, self.late = True, nn.Linear(4, 4)
        self.statistics.calls += 1
        self.history["sums"].append(x.sum())
        self.array += 1
        self.plain += 1
        self.body[0].weight.data = self.body[0].weight.data * 2
        counts = self.statistics.calls + len(self.history["sums"]) + self.array[0] + self.plain
        first, second, third = self.generators
        own = first.random() + second.random() + torch.rand(1, generator=third)
        noise = own + random.random() + np.random.rand() + torch.rand(1)
        return self.body(self.late(x - self.mean) + self.table(torch.arange(5))) + counts + noise


@pytest.mark.parametrize("convert", [lambda model: model, fl.fuse], ids=["plain", "fused"])
def test_the_next_call_is_as_if_it_were_the_first(inspect, convert):
    def first_call(look):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, x = convert(Restless()), rows()
        before = copy.deepcopy(model.state_dict()), list(vars(model))
        look(model, x + 100)
        torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
        assert list(vars(model)) == before[1]
        return model(x)

    assert torch.equal(first_call(inspect), first_call(lambda *_: None))


def test_a_backward_pass_that_is_still_to_come_stays_valid(inspect):
    def forward(self, x):
        self.scale.mul_(2)
        return self.a(x).relu() * self.scale

    model = fl.fuse(net(forward, scale=nn.Buffer(torch.ones(4))))
    loss = model(rows()).sum()
    expected = torch.autograd.grad(loss, model.a.weight, retain_graph=True)
    inspect(model, rows())
    torch.testing.assert_close(torch.autograd.grad(loss, model.a.weight), expected, rtol=0, atol=0)


def test_a_model_that_raises_is_put_back_too(inspect):
    model = Restless()
    with pytest.raises(RuntimeError):
        inspect(model, rows(3, 4))
    assert not model.ready and not model.mean.any()


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (1,))
    fully_shard(model.fc2, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, shard], ids=["DDP", "FSDP2"])
def test_distributed_training_goes_on_as_it_would_have(inspect, wrap, process_group):
    def train(look):
        torch.manual_seed(0)
        model, x, losses = wrap(fl.fuse(Policy())), rows(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            look(model, x)
            optimizer.zero_grad()
            losses.append(sum(y.square().sum() for y in model(x)))
            losses[-1].backward()
            optimizer.step()
        return losses

    torch.testing.assert_close(train(inspect), train(lambda *_: None))
