"""Where a network may be cut into launches."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Join, Linear, Outer, Reduce, Slice


class Block(NamedTuple):
    """Stages that stay together. A launch takes one or more adjacent blocks."""

    values: tuple[int, ...]
    is_product: bool = False
    is_epilogue: bool = False  # elementwise stages that follow the product before them


class Section(NamedTuple):
    values: tuple[int, ...]
    outputs: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def blocks(network: Network) -> tuple[Block, ...]:
    """The network's blocks, ordered so that elementwise stages lie beside a product they can fuse with.

    What follows from a product comes right after it. What needs no product, or joins values, waits until one
    reads it. Stages of parameters alone are in no block: each launch that reads one computes it.
    """
    stages = dict(network.numbered())
    on_rows = set(range(network.inputs))
    after_product: set[int] = set()
    waits: set[int] = set()
    for value, (op, reads, _) in stages.items():
        if isinstance(op, Linear) or not on_rows.isdisjoint(reads) or value in network.outputs:
            on_rows.add(value)
        if isinstance(op, Linear) or not after_product.isdisjoint(reads):
            after_product.add(value)
        is_wiring = isinstance(op, (Join, Slice, Outer))
        if not isinstance(op, Linear) and (is_wiring or not (waits & after_product).isdisjoint(reads)):
            waits.add(value)
    remaining = [value for value in stages if value in on_rows]
    found: list[Block] = []

    def take(values: list[int], **kind: bool) -> None:
        if values:
            found.append(Block(tuple(values), **kind))
            remaining[:] = [value for value in remaining if value not in values]

    def needed_by(value: int) -> list[int]:
        ancestors = network.ancestors(value)
        return [each for each in remaining if each in ancestors]

    for product in [value for value in stages if isinstance(stages[value].op, Linear)]:
        take(needed_by(product)[:-1])
        take([product], is_product=True)
        # First the elementwise stages that it allows, and then the reductions with what follows from them.
        for may_reduce in (False, True):
            ready: list[int] = []
            for value in remaining:
                op = stages[value].op
                if value not in after_product or value in waits or isinstance(op, Linear):
                    continue
                missing = [each for each in needed_by(value)[:-1] if each not in ready]
                if after_product.isdisjoint(missing) and (may_reduce or not isinstance(op, Reduce)):
                    ready += [*missing, value]
            take(ready, is_epilogue=not may_reduce)
    take(list(remaining))
    return tuple(found)


def section(network: Network, start: int, stop: int) -> Section:
    """The stages of blocks `start` to `stop`, and those of them that anything else needs."""
    every = blocks(network)
    own = {value for block in every[start:stop] for value in block.values}
    placed = {value for block in every for value in block.values}
    outputs = [
        value
        for value in sorted(own)
        if value in network.outputs or not own.issuperset(network.readers[value])
    ]
    values, waiting = set(own), list(own)
    while waiting:
        for read in network.producer(waiting.pop()).reads:
            if read >= network.tensors and read not in placed and read not in values:
                values.add(read)
                waiting.append(read)
    return Section(tuple(sorted(values)), network.outputs if len(own) == len(placed) else tuple(outputs))
