"""Numbers the terms that spellings give, and so makes a network of them. Both kinds of capture end here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages.spelling import Operand, Term


def assemble(
    terms: Mapping[Any, Term], outputs: Sequence[Any], axis: int, follows_batch: Callable[[Operand], bool]
) -> tuple[Network, list[Operand]]:
    """The network and its tensors. `terms` is keyed by the source that each computes, in graph order."""
    parts = [part for term in terms.values() for part in term.walk()]

    def from_outside(part: Term) -> list[Operand]:
        return [each for each in part.reads if isinstance(each, Operand) and each.source not in terms]

    reads = [each for part in parts for each in from_outside(part)]
    inputs = sorted(dict.fromkeys(filter(follows_batch, reads)), key=lambda each: -each.rank)
    inputs = inputs or [max(reads, key=lambda each: each.rank)]  # such as a table of learned codes
    # A tensor that is both a read and a parameter is passed twice, since it may be laid out in two ways.
    tensors = {(each, True): None for each in inputs}
    for part in parts:
        tensors |= {(each, True): None for each in from_outside(part)}
        tensors |= {(each, False): None for each in part.params}
    numbers = {key: at for at, key in enumerate(tensors)}
    stages: list[Stage] = []
    values: dict[Any, int] = {}

    def value_of(read: Operand | Term) -> int:
        if isinstance(read, Operand):
            return values[read.source] if read.source in terms else numbers[read, True]
        sources = tuple(map(value_of, read.reads))
        if read.op is None:
            return sources[0]
        stages.append(Stage(read.op, sources, tuple(numbers[each, False] for each in read.params)))
        return len(tensors) + len(stages) - 1

    for source, term in terms.items():
        values[source] = value_of(term)
    network = Network.of(len(inputs), len(tensors), stages, [values[each] for each in outputs], axis)
    return network, [operand for operand, _ in tensors]
