"""Sorts the axes of a call's tensors into the three that kernels know: groups, rows and features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Linear
from fusedlinear.runtime.fit import Unfit


class ScatteredRows(Unfit):
    """No two strides step through the rows. Those of contiguous copies of the inputs may."""


class Axes(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis of size 1

    @staticmethod
    def broadcast(sizes: Sequence[int], strides: Sequence[int], rank: int) -> Axes:
        missing = rank - len(sizes)
        own = (stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True))
        return Axes((1,) * missing + tuple(sizes), (0,) * missing + tuple(own))

    def without(self, axis: int) -> Axes:
        return Axes(*(each[:axis] + each[axis + 1 :] for each in self))


class Strides(NamedTuple):
    group: int
    row: int  # for a weight, between its outputs
    column: int


def output_format(network: Network, x: Tensor) -> torch.memory_format:
    """Contiguous, or channels-last after such a first input."""
    is_channels_last = network.axis == -3 and x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()
    return torch.channels_last if is_channels_last else torch.contiguous_format


class Geometry:
    """For tensors that have passed `check_shapes`. Axes are numbered with the features left out."""

    def __init__(self, network: Network, tensors: Sequence[Tensor]) -> None:
        self._network, self._tensors = network, tensors
        self._read = {at for stage in network.stages for at in stage.reads if at < network.tensors}
        self._weights = {params[0]: op for op, _, params in network.stages if isinstance(op, Linear)}
        self._stacked = [at for at, op in self._weights.items() if op.stacked]
        params = {at for stage in network.stages for at in stage.params}
        if any(at in self._weights or network.axis != -1 for at in self._read & params):
            raise Unfit("a tensor is both a parameter and a row value")

        self._rank = max(tensors[at].dim() for at in (*self._read, *self._stacked))
        self._features = self._rank + network.axis  # so many axes come before them
        self._axes = [self._axes_of(at) for at in range(network.tensors)]
        self._sizes = [max(sizes) for sizes in zip(*(each.sizes for each in self._axes), strict=True)]
        is_channels_last = self._rank == 4 and output_format(network, tensors[0]) == torch.channels_last
        self._features_in_memory = len(self._sizes) if is_channels_last else self._features

        # A tile's rows share their weights. Of the axes that allow that, the longest makes the fullest tiles.
        merged = self._merged_axes()
        shared = [axes for axes in merged if not any(self._stride(at, axes) for at in self._stacked)]
        self._row_axes = max(shared, key=self._size, default=[])
        others = [axes for axes in merged if axes is not self._row_axes]
        if len(others) > 1:
            raise ScatteredRows("no two strides step through its rows")
        self._group_axes = others[0] if others else []
        self.rows, self.groups = self._size(self._row_axes), self._size(self._group_axes)

    def _axes_of(self, at: int) -> Axes:
        tensor = self._tensors[at]
        if at in self._read:
            return Axes.broadcast(tensor.shape, tensor.stride(), self._rank).without(self._features)
        if at in self._stacked:
            return Axes.broadcast((*tensor.shape[:-2], 1), (*tensor.stride()[:-2], 0), self._rank - 1)
        return Axes.broadcast((), (), self._rank - 1)

    def _merged_axes(self) -> list[list[int]]:
        """The axes in lists, each of which every tensor and the outputs step through by one stride."""
        merged: list[list[int]] = []
        for axis, size in enumerate(self._sizes):
            if size == 1:
                continue
            outer = merged[-1][-1] if merged else None
            if (
                outer is not None
                and not outer < self._features_in_memory <= axis
                and all(each.strides[outer] == each.strides[axis] * size for each in self._axes)
            ):
                merged[-1].append(axis)
            else:
                merged.append([axis])
        return merged

    def _size(self, axes: Sequence[int]) -> int:
        return math.prod(self._sizes[at] for at in axes)

    def _stride(self, at: int, axes: Sequence[int]) -> int:
        return self._axes[at].strides[axes[-1]] if axes else 0

    @property
    def order(self) -> tuple[str, ...]:
        """Of an output's axes in memory, outermost first."""
        places = {
            "groups": min(self._group_axes, default=-2),
            "rows": min(self._row_axes, default=-1),
            "features": self._features_in_memory - 0.5,
        }
        return tuple(sorted(places, key=places.__getitem__))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of an output of width 1."""
        return (*self._sizes[: self._features], 1, *self._sizes[self._features :])

    def strides(self, at: int, width: int) -> Strides:
        """An axis of size 1 may have any stride, so it is given that of a dense matrix."""
        tensor = self._tensors[at]
        if at in self._weights:
            outputs, features = (-2, -1) if at in self._stacked else (0, 1)
            row = tensor.stride(outputs) if tensor.shape[outputs] > 1 else width
        else:
            features = self._network.axis if at in self._read else 0
            is_single_row = not self._row_axes and at < self._network.inputs
            row = width if is_single_row else self._stride(at, self._row_axes)
        return Strides(self._stride(at, self._group_axes), row, tensor.stride(features) if width > 1 else 1)
