"""A network under `vmap`, as one network whose rows have a further axis."""

from __future__ import annotations

import functools

from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import PARAM, READ, Elementwise, Linear, Reduce

ADD, MULTIPLY = Elementwise("add", (READ, READ)), Elementwise("mul", (READ, READ))


@functools.lru_cache(maxsize=1024)
def for_ensemble(network: Network, mapped: tuple[bool, ...]) -> Network | None:
    """`network` where each `mapped` tensor has the members along a first axis, or None if it has no such form.

    torch's layers and norms take no stack of vectors, so those become stages of their own.
    """
    if network.axis != -1:
        return None
    stages: list[Stage] = []
    number = list(range(network.tensors))

    def add(*stage: object) -> int:
        stages.append(Stage(*stage))  # type: ignore[arg-type]
        return network.tensors + len(stages) - 1

    for op, reads, params in network.stages:
        reads = tuple(number[at] for at in reads)
        if isinstance(op, Elementwise) and params:  # these tell the features' axis by the rank
            return None
        if not any(mapped[at] for at in params):
            value = add(op, reads, params)
        elif isinstance(op, Linear):
            value = add(Linear(stacked=op.stacked or mapped[params[0]]), reads, params[:1])
            value = add(ADD, (value, params[1])) if params[1:] else value
        elif isinstance(op, Reduce):
            value = add(
                Reduce(op.name, tuple(None if each == PARAM else each for each in op.arguments)), reads
            )
            vectors = iter(params)
            for argument, affine in zip(op.arguments[1:-1], (MULTIPLY, ADD), strict=False):
                value = add(affine, (value, next(vectors))) if argument == PARAM else value
        number.append(value)
    return Network.of(network.inputs, network.tensors, stages, [number[at] for at in network.outputs])
