"""The accuracy promise as a rule that can be checked. Tests, `tune` and the benchmark all use it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.chain import Chain

ACCUMULATOR_ROUNDINGS = 4  # without them torch fails against itself with its sums reordered
LARGE_OUTPUT = 4096  # elements from which the norm of an error is steady enough to compare


def magnitude(spec: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """`|x| @ |W|.T + |b|` of the last layer in float64: the size of what its accumulator adds up.

    In float64 torch is the reference, and its error cannot stand for that of the earlier layers. There their
    sums are carried along too.
    """
    carries, x = x.dtype == torch.float64 and not spec.gated, x.detach().double()
    sizes: list[Tensor] = []
    for pair, activation in zip(spec.pairs(params), spec.activations, strict=True):
        weight, *bias = [p.detach().double() for p in pair if p is not None]
        terms = x.abs() + sizes[-1] if carries and sizes else x.abs()
        sizes.append(activation.gain * F.linear(terms, weight.abs(), *[b.abs() for b in bias]))
        if not spec.gated:
            x = activation.apply(F.linear(x, weight, *bias))
    return sizes[0].clamp(min=1) * sizes[1] if spec.gated else sizes[-1]


def violation(ours: Tensor, peer: Tensor, exact: Tensor, magnitude: Tensor | float = 0.0) -> str | None:
    """How `ours` breaks the promise, or None if it keeps it.

    `peer` is torch's result on the same device and dtype, and `exact` the float64 result.
    """
    if ours.shape != peer.shape or ours.dtype != peer.dtype:
        return f"got {ours.dtype} {tuple(ours.shape)}, torch gives {peer.dtype} {tuple(peer.shape)}"
    output = torch.finfo(ours.dtype)
    accumulator = torch.finfo(torch.promote_types(ours.dtype, torch.float32))
    ours, peer, exact = ours.detach().double(), peer.detach().double(), exact.detach()

    # Where torch is not finite we give the same, or the exact result that its intermediate overflowed on.
    same = (ours == peer) | (ours.isnan() & peer.isnan())
    judged = peer.isfinite() & exact.isfinite()
    if (~same & ~(ours.isfinite() & exact.isfinite()) & (ours != exact)).any():
        return "NaN or infinity differs from torch's"
    if not judged.any():
        return None

    error, peer_error = ((value - exact)[judged].abs() for value in (ours, peer))
    rounding = output.eps / 2 * exact.abs().clamp(min=output.tiny)
    summing = ACCUMULATOR_ROUNDINGS * accumulator.eps / 2 * torch.as_tensor(magnitude).to(exact)
    allowed = 2 * peer_error.max() + (rounding + summing.nan_to_num(0, 0, 0))[judged]
    if (error > allowed).any():
        worst = (error - allowed).argmax()
        return f"an element is off by {error[worst]:.3g}, where {allowed[worst]:.3g} is allowed"
    # In float64 the peer is the reference, and has no error of its own to compare with.
    if output.bits < 64 and error.numel() >= LARGE_OUTPUT and error.norm() > 2 * peer_error.norm():
        return f"the error's norm is {error.norm():.3g}, torch's is {peer_error.norm():.3g}"
    return None
