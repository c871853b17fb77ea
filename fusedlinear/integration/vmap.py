"""A call under `torch.vmap`, served as one call whose rows have the mapped axis too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from fusedlinear.integration.autograd import needs_gradients
from fusedlinear.network.ensembles import for_ensemble
from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Linear
from fusedlinear.runtime.checks import autocast_dtype


def _member_rank(network: Network, ranks: Sequence[int]) -> int:
    """The rank of one member's outputs, from the ranks of its tensors."""
    return max(
        ranks[at]
        for op, reads, params in network.stages
        for at in (reads + params if op == Linear(stacked=True) else reads)
        if at < network.tensors
    )


def serve_ensemble(
    serve: Callable[[Network, Sequence[Tensor]], Sequence[Tensor]],
    network: Network,
    tensors: list[Tensor],
    mapped: list[bool],
) -> list[tuple[Tensor, bool]] | None:
    """For `below_vmap`: each output and whether it has the mapped axis, or None to leave it to torch."""
    if needs_gradients(tensors):
        return None
    if not any(mapped):
        return [(y, False) for y in serve(network, tensors)]
    ranks = [each.dim() - is_mapped for each, is_mapped in zip(tensors, mapped, strict=True)]
    rank, x = _member_rank(network, ranks), tensors[0]
    has_members = [is_mapped or at < network.inputs for at, is_mapped in enumerate(mapped)]
    for at, each in enumerate(tensors):
        if has_members[at] and not ranks[at] and each.dtype != x.dtype:
            return None  # a 0-d tensor that gains an axis would change type promotion
        if has_members[at] and ranks[at] > rank:
            return None  # a weight for each single row is no matrix product of rows
    # Below `vmap` torch takes a layer apart before autocast sees it, and gives other dtypes than outside.
    ensemble = None if autocast_dtype(x.device) else for_ensemble(network, tuple(mapped))
    if ensemble is None:
        return None

    members, aligned = len(tensors[mapped.index(True)]), list(tensors)
    for at, each in enumerate(tensors):
        if has_members[at]:
            each = each if mapped[at] else each.expand(members, *each.shape)
            aligned[at] = each[(slice(None), *[None] * (rank - ranks[at]))]
    return [(y, y.dim() > rank) for y in serve(ensemble, aligned)]
