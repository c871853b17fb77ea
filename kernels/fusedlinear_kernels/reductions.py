"""Two statistics of each row, from the tiles that hold it side by side. Padding never enters one."""

import triton
import triton.language as tl


@triton.jit
def _sum(tile, across):
    return tl.sum(tl.where(across[2][None, :], tile, 0.0), 1, keep_dims=True)


@triton.jit
def _total(tiles, spans):
    result = _sum(tiles[0], spans[0])
    for at in tl.static_range(1, len(tiles)):
        result += _sum(tiles[at], spans[at])
    return result


@triton.jit
def _largest(tiles, spans, SIGN: tl.constexpr):
    """Of SIGN times each element. It passes over NaN."""
    result = tl.full((1, 1), float("-inf"), tiles[0].dtype)
    for at in tl.static_range(len(tiles)):
        inside = tl.where(spans[at][2][None, :], tiles[at] * SIGN, float("-inf"))
        result = tl.maximum(result, tl.max(inside, 1, keep_dims=True))
    return result


@triton.jit
def sum_and_squares(tiles, spans, WIDTH: tl.constexpr):
    squares = ()
    for at in tl.static_range(len(tiles)):
        squares += (tiles[at] * tiles[at],)
    return _total(tiles, spans), _total(squares, spans)


@triton.jit
def mean_and_variance(tiles, spans, WIDTH: tl.constexpr):
    """In two passes, so that a large mean does not cancel the variance."""
    mean, centred = _total(tiles, spans) / WIDTH, ()
    for at in tl.static_range(len(tiles)):
        centred += (tiles[at] - mean,)
    return mean, sum_and_squares(centred, spans, WIDTH)[1] / WIDTH


@triton.jit
def peak_and_mass(tiles, spans, WIDTH: tl.constexpr):
    """The largest element, and the sum of exp(element - largest)."""
    peak, terms = _largest(tiles, spans, 1), ()
    for at in tl.static_range(len(tiles)):
        terms += (tl.exp(tiles[at] - peak),)
    return peak, _total(terms, spans)


@triton.jit
def largest_and_least(tiles, spans, WIDTH: tl.constexpr):
    """NaN if the row has one, as in torch."""
    nans = ()
    for at in tl.static_range(len(tiles)):
        nans += (tl.where(tiles[at] == tiles[at], 0.0, tiles[at]),)
    nan = _total(nans, spans)
    return _largest(tiles, spans, 1) + nan, nan - _largest(tiles, spans, -1)
