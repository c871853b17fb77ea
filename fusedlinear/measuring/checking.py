"""Whether a result is about right. network/accuracy.py has the stricter promise for one fused call."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

PEER_SLACK = 4  # times eager's own error, so that only a result that is far off is marked
STEADY_ELEMENTS = 256  # over fewer elements, torch's worst error is too noisy to compare with
MOST_FLIPPED = 0.01  # of discrete results, beyond torch's: those near a tie flip by rounding alone
EDGE_SHARE = 1 / 16  # of a sample, at each end


def sampled(count: int, most: int) -> Tensor:
    """All of a few indices; of many, both ends, where tiles are ragged, and a seeded draw between."""
    if count <= most:
        return torch.arange(count)
    edge = int(most * EDGE_SHARE)
    with torch.device("cpu"):  # the generator's, whatever the user's default device
        between = torch.randint(count, (most - 2 * edge,), generator=torch.Generator().manual_seed(0))
        return torch.cat([torch.arange(edge), between, torch.arange(count - edge, count)]).unique()


def flat(values: Sequence[Tensor]) -> Tensor:
    return torch.cat([value.detach().flatten() for value in values])


def norm(value: Tensor) -> float:
    return float(value.double().norm())


def rms(value: Tensor) -> float:
    return norm(value) / math.sqrt(max(1, value.numel()))


def relative_error(value: Tensor, exact: Tensor) -> float | None:
    """The error's norm over the exact result's, where that is finite. None if the error is not finite."""
    finite = exact.isfinite()
    error = norm((value.double() - exact)[finite]) / (norm(exact[finite]) or 1.0)
    return error if math.isfinite(error) else None


def far_off(value: Tensor, eager: Tensor, exact: Tensor, eps: float) -> str | None:
    """A fault if `value` misses `exact` by much more than `eager` does, and by half a dtype's digits."""
    finite = eager.isfinite() & exact.isfinite()
    if not finite.any():
        return None
    worst, eagers = (float((each - exact)[finite].abs().max()) for each in (value, eager))
    allowed = PEER_SLACK * eagers + math.sqrt(eps) * rms(exact[finite])
    return None if worst <= allowed else f"an element is off by {worst:.3g}, eager's worst by {eagers:.3g}"


def flipped(value: Tensor, eager: Tensor, exact: Tensor, share: float = MOST_FLIPPED) -> str | None:
    """As `far_off`, for integers and truth values."""
    wrong, allowed = int((value != exact).sum()), 2 * int((eager != exact).sum()) + 1
    if wrong > allowed + share * value.numel():
        return f"{wrong} of its {value.numel()} discrete values are wrong"
    return None
