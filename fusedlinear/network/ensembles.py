"""A network under `vmap`, as one network whose rows have a further axis."""

from __future__ import annotations

import functools

from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import PARAM, Elementwise, Join, Linear, Op, Reduce
from fusedlinear.network.stages.elementwise import ADD, MULTIPLY


@functools.lru_cache(maxsize=1024)
def for_ensemble(network: Network, mapped: tuple[bool, ...]) -> Network | None:
    """`network` where inputs and `mapped` tensors have the members along a first axis, if it has that form.

    torch's layers and norms take no stack of vectors, so those become stages of their own.
    """
    members = {at for at, is_mapped in enumerate(mapped) if is_mapped or at < network.inputs}
    stages: list[Stage] = []
    number = list(range(network.tensors))

    def add(op: Op, *reads: int, params: tuple[int, ...] = ()) -> int:
        stages.append(Stage(op, reads, params))
        return network.tensors + len(stages) - 1

    if network.axis != -1:
        return None
    for op, own_reads, params in network.stages:
        if isinstance(op, Join) and any(members.isdisjoint(network.ancestors(at)) for at in own_reads):
            return None  # `torch.cat` does not broadcast
        reads = [number[at] for at in own_reads]
        if isinstance(op, Elementwise) and params:  # their parameters apply along axis 1, which would shift
            return None
        if members.isdisjoint(params):
            value = add(op, *reads, params=params)
        elif isinstance(op, Linear):
            value = add(Linear(stacked=op.stacked or params[0] in members), *reads, params=params[:1])
            for bias in params[1:]:
                value = add(ADD, value, bias)
        elif isinstance(op, Reduce):
            value = add(
                Reduce(op.name, tuple(None if each == PARAM else each for each in op.arguments)), *reads
            )
            vectors = iter(params)
            for argument, affine in zip(op.arguments[1:-1], (MULTIPLY, ADD), strict=False):
                value = add(affine, value, next(vectors)) if argument == PARAM else value
        number.append(value)
    return Network.of(network.inputs, network.tensors, stages, [number[at] for at in network.outputs])
