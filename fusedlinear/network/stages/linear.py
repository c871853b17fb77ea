"""A matrix product with an optional bias: a linear layer, a 1x1 convolution, or a layer of an ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.stages.base import Op, TorchForm
from fusedlinear.network.stages.elementwise import ADD, cast
from fusedlinear.network.stages.spelling import TRANSPOSED, VECTOR, Operand, Spelling, Term

CONVOLUTIONS = {-2: F.conv1d, -3: F.conv2d, -4: F.conv3d}  # by the axis of the features


def _for_each_member(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.mT


@dataclass(frozen=True)
class Linear(Op):
    """Its parameters are a weight of (out, in) and perhaps a bias of (out,).

    Where features are not the last axis, the weight is a convolution's: (out, in, 1, ...).
    A `stacked` weight is (*members, out, in), broadcasts as in `torch.matmul`, and has no bias.
    """

    stacked: bool = False

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        return params[0][-2 if self.stacked else 0]

    def torch_form(self, axis: int) -> TorchForm:
        if self.stacked:
            return _for_each_member
        return F.linear if axis == -1 else CONVOLUTIONS[axis]

    def __str__(self) -> str:
        return "linear"


def with_bias(product: Term, bias: Operand, result: Operand) -> Term | None:
    """`product + bias` as one stage, if the sum keeps the product's shape and `bias` is one row."""
    if product.op != Linear() or product.axis != -1 or len(product.params) != 1:
        return None
    one_row = (*[1] * (bias.rank - 1), product.params[0].shape[0])
    if bias.shape != one_row or bias.rank > result.rank:
        return None
    return replace(product, params=(*product.params, bias.viewed(VECTOR if bias.rank > 1 else None)))


def _linear(result: Operand, input: Operand, weight: Operand, bias: Operand | None = None) -> Term | None:
    if weight.rank != 2:
        return None
    product = Term(Linear(), (input,), (weight,), -1)
    return product if bias is None else with_bias(product, bias, result)


def _product(x: Operand, weight: Operand) -> Term | None:
    """`x @ weight.mT`, unless it is a product of two activations, such as attention's."""
    if weight.rank > 2:
        return Term(Linear(stacked=True), (x,), (weight,), -1) if weight.is_weight and x.rank > 1 else None
    is_static = all(isinstance(size, int) for size in weight.shape)
    return (
        Term(Linear(), (x,), (weight,), -1) if weight.is_weight or (is_static and not x.is_weight) else None
    )


def _matmul(result: Operand, input: Operand, other: Operand) -> Term | None:
    return _product(input, other.viewed(TRANSPOSED)) if other.rank > 1 else None


def _added_product(
    result: Operand, input: Operand, x: Operand, matrix: Operand, *, beta: Any = 1, alpha: Any = 1
) -> Term | None:
    product = _matmul(result, x, matrix)
    if product is None or (beta, alpha) != (1, 1):
        return None
    if layer := with_bias(product, input, result):
        return layer
    addend = input if input.dtype == result.dtype else cast(input, result.dtype)  # as autocast does
    return None if addend is None else Term(ADD, (product, addend), axis=-1)


def _einsum(result: Operand, equation: Any, *operands: Any) -> Term | None:
    """Such as "...i,oi->...o" for a layer, and "ebi,eio->ebo" or "bi,eio->ebo" for an ensemble."""
    if len(operands) == 1 and isinstance(operands[0], (tuple, list)):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return None
    given, out = equation.replace(" ", "").replace("...", ".").split("->")
    pairs = list(zip(given.split(","), operands, strict=True))
    for (of_x, x), (of_weight, weight) in (pairs, pairs[::-1]):
        members, matrix, summed, made = of_weight[:-2], of_weight[-2:], of_x[-1:], out[-1:]
        rows = out[len(members) : -1]
        letters = members + rows + summed + made
        if len(set(letters)) < len(letters) or "." in of_weight or not (summed and made):
            continue
        if matrix not in (made + summed, summed + made) or not out.startswith(members):
            continue
        if of_x[:-1] not in (rows, members + rows) or (members and (len(rows) != 1 or rows == ".")):
            continue
        weight = weight.viewed(TRANSPOSED if matrix == summed + made else None)
        if weight.shape[-1] == x.shape[-1] and (product := _product(x, weight)):
            return product
    return None


def _convolution(
    result: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Term | None:
    def is_all(sizes: Any, value: int) -> bool:
        return set(sizes if isinstance(sizes, (tuple, list)) else [sizes]) == {value}

    is_unpadded = isinstance(padding, str) or is_all(padding, 0)
    if not (is_all(weight.shape[2:], 1) and is_all(stride, 1) and is_unpadded and groups == 1):
        return None
    return Term(Linear(), (input,), (weight,) if bias is None else (weight, bias), 1 - weight.rank)


SPELLINGS: dict[str, Spelling] = {
    "linear": _linear,
    "einsum": _einsum,
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _added_product),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
}
