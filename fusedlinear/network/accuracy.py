"""The accuracy promise as a rule that can be checked. Tests, `tune` and the benchmark all use it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlinear.network.activations import TABLE
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Elementwise, Linear, Op, Reduce
from fusedlinear.network.stages.base import TorchForm
from fusedlinear.network.stages.elementwise import MULTIPLY
from fusedlinear.network.twin import form_in, in_dtype

ACCUMULATOR_ROUNDINGS = 4  # allowed; without them, torch fails the rule once its own sums are reordered
NUDGE = 1e-9  # the step of a finite difference
LARGE_OUTPUT = 4096  # elements from which the norm of an error is steady enough to compare


def _carried(op: Op, axis: int, operands: list[Tensor], sizes: list[Tensor]) -> Tensor:
    """The size of a stage's result, from the sizes of its reads. They come first among its `operands`."""
    if isinstance(op, Elementwise) and op.activation:
        return op.activation.gain * sizes[0]
    if isinstance(op, Reduce) and op.name in TABLE:
        return sizes[0]
    if op == MULTIPLY and all(size.any() for size in sizes):  # a gate
        return sizes[0].clamp(min=1) * sizes[1]
    # Otherwise by a finite difference in each read. Signs alternate, since a norm cancels a uniform shift.
    form = form_in(op, torch.float64, axis)
    result = form(*operands).double()
    total = torch.zeros_like(result)
    for at, size in enumerate(sizes):
        if size.any():
            signs = (1 - torch.arange(size.numel(), device=size.device) % 2 * 2).view(size.shape)
            moved = form(*operands[:at], operands[at] + NUDGE * signs * size, *operands[at + 1 :])
            total += (moved.double() - result).abs() / NUDGE
    return total


def _summed(op: Op, form: TorchForm, x: Tensor, result: Tensor) -> Tensor | float:
    """The size of what a reduction's own accumulator adds up."""
    if not isinstance(op, Reduce):
        return 0.0
    if op.name in ("sum", "mean"):
        return form(x.abs())
    return result if op.name in ("norm", "var", "std") else 0.0  # their terms are all positive


def magnitudes(network: Network, tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each output, `|x| @ |W|.T + |b|` of the last layer before it, carried through the later stages.

    That is the size of what its accumulator adds up. A stage that follows no layer counts the size of its own
    result instead. In float64 torch is the reference, and its error cannot stand for that of earlier stages.
    There every layer's sums and every formula's intermediate results are carried along too.
    """
    carries = tensors[0].dtype == torch.float64
    values = [in_dtype(tensor.detach(), torch.float64) for tensor in tensors]
    sizes = [torch.zeros_like(value, dtype=torch.float64) for value in values]
    layers = {value for value, stage in network.numbered() if isinstance(stage.op, Linear)}
    for value, (op, reads, params) in network.numbered():
        form, operands = form_in(op, torch.float64, network.axis), [values[at] for at in reads + params]
        values.append(form(*operands))
        if isinstance(op, Linear):
            x, *others = map(torch.abs, operands)
            sizes.append(form(x + sizes[reads[0]] if carries else x, *others))
        else:
            carried = _carried(op, network.axis, operands, [sizes[at] for at in reads])
            is_formula = isinstance(op, Elementwise) and not op.activation and op != MULTIPLY
            follows_no_layer = layers.isdisjoint(network.ancestors(value))
            if op.instructions and (follows_no_layer or (carries and is_formula)):
                carried = carried + values[-1].double().abs()
            sizes.append(carried + _summed(op, form, operands[0], values[-1]))
    return [sizes[at] for at in network.outputs]


def magnitude(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    return magnitudes(network_of(chain), (x, *params))[0]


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
