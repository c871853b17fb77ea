"""What a call computes, apart from its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from fusedlinear.activations import Activation

T = TypeVar("T")


class Spec(NamedTuple):
    """Linear layers, each with its activation.

    They run one after another, or, if `gated`, both read x and their results are multiplied.
    Parameters travel beside a spec as one flat sequence: each layer's weight, then its bias if it has one.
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

    def section(self, start: int, stop: int) -> tuple[Spec, slice]:
        """The spec of layers `start` to `stop`, and where their parameters lie."""
        if self.gated:
            return self, slice(None)
        where = slice(start + sum(self.biased[:start]), stop + sum(self.biased[:stop]))
        return Spec(self.activations[start:stop], self.biased[start:stop]), where
