"""The plain kinds of network: a chain of layers with named activations, and a gated layer.

They are what `linear`, `mlp` and `gated_linear` compute, and the only ones whose backward pass has kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from fusedlinear.network.activations import IDENTITY, Activation
from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import Elementwise, Linear, Reduce
from fusedlinear.network.stages.elementwise import MULTIPLY

T = TypeVar("T")


class Chain(NamedTuple):
    """Linear layers, each with its activation.

    They run one after another, or, if `gated`, both read x and their results are multiplied.
    Parameters travel beside a chain as one flat sequence: each layer's weight, then its bias if it has one.
    """

    activations: tuple[Activation, ...]
    biased: tuple[bool, ...]
    gated: bool = False

    @property
    def depth(self) -> int:
        return 1 if self.gated else len(self.activations)

    def pairs(self, params: Sequence[T]) -> list[tuple[T, T | None]]:
        """(weight, bias) for each layer."""
        pairs, at = [], 0
        for biased in self.biased:
            pairs.append((params[at], params[at + 1] if biased else None))
            at += 2 if biased else 1
        return pairs

    def section(self, start: int, stop: int) -> tuple[Chain, slice]:
        """The chain of layers `start` to `stop`, and where their parameters lie."""
        if self.gated:
            return self, slice(None)
        where = slice(start + sum(self.biased[:start]), stop + sum(self.biased[:stop]))
        return Chain(self.activations[start:stop], self.biased[start:stop]), where


@functools.lru_cache(maxsize=4096)
def network_of(chain: Chain, keep_sums: bool = False) -> Network:
    """Its tensors are x and the parameters. With `keep_sums`, each layer's sum follows the result."""
    tensors = 1 + len(chain.biased) + sum(chain.biased)
    stages: list[Stage] = []
    sums, results = [], [0]

    def add(stage: Stage) -> int:
        stages.append(stage)
        return tensors + len(stages) - 1

    for pair, activation in zip(chain.pairs(range(1, tensors)), chain.activations, strict=True):
        params = tuple(at for at in pair if at is not None)
        value = add(Stage(Linear(), (0 if chain.gated else results[-1],), params))
        sums.append(value)
        if activation != IDENTITY:
            op = Elementwise.of(activation) if activation.kind.elementwise else Reduce(activation.name)
            value = add(Stage(op, (value,)))
        results.append(value)
    result = add(Stage(MULTIPLY, tuple(results[1:]))) if chain.gated else results[-1]
    return Network.of(1, tensors, stages, (result, *sums) if keep_sums else (result,))


class Found(NamedTuple):
    """A chain inside a network."""

    chain: Chain
    tensors: tuple[int, ...]  # the values that are its x and its parameters
    values: tuple[int, ...]  # its stages; the last holds its result


def _sole_reader(network: Network, value: int) -> tuple[int, Stage] | None:
    reader = network.sole_reader(value)
    return None if reader is None else (reader, network.producer(reader))


def _layer(network: Network, value: int) -> Found:
    """The layer whose product is `value`, with the named activation that alone reads it."""
    _, reads, params = network.producer(value)
    activation, values = IDENTITY, [value]
    if (
        (reader := _sole_reader(network, value))
        and isinstance(op := reader[1].op, Elementwise)
        and op.activation
    ):
        activation, values = op.activation, [value, reader[0]]
    return Found(Chain((activation,), (len(params) == 2,)), reads + params, tuple(values))


def _joined(first: Found, second: Found, product: int | None = None) -> Found:
    activations, biased = (
        first.chain.activations + second.chain.activations,
        first.chain.biased + second.chain.biased,
    )
    values = first.values + second.values + (() if product is None else (product,))
    return Found(Chain(activations, biased, product is not None), first.tensors + second.tensors[1:], values)


def chains_in(network: Network) -> Iterator[Found]:
    """The longest chains and the gated layers. Together they hold every plain Linear stage once."""
    if network.axis != -1:
        return
    layers = {value: _layer(network, value) for value, stage in network.numbered() if stage.op == Linear()}
    by_result = {layer.values[-1]: value for value, layer in layers.items()}
    while layers:
        found = layers.pop(min(layers))
        reader = _sole_reader(network, found.values[-1])
        if reader and reader[1].op == MULTIPLY:
            others = [by_result.get(at) for at in reader[1].reads if at != found.values[-1]]
            other = layers.get(others[0]) if others and others[0] is not None else None
            if other and other.tensors[0] == found.tensors[0] and _sole_reader(network, other.values[-1]):
                gate, up = (found, other) if other.chain.activations == (IDENTITY,) else (other, found)
                if up.chain.activations == (IDENTITY,):
                    del layers[other.values[0]]
                    yield _joined(gate, up, reader[0])
                    continue
        while reader and reader[0] in layers:
            found = _joined(found, layers.pop(reader[0]))
            reader = _sole_reader(network, found.values[-1])
        yield found
