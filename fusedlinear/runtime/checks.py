"""Argument checks. Each error names the argument, what came and what fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedlinear.network.chain import Chain
from fusedlinear.runtime.private import metadata_guard

MOST_CHECKED = 1024  # a model may compute new parameters for each call


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that nn.Linear would give `tensor`, under autocast or not."""
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return (is_eligible and autocast_dtype(tensor.device)) or tensor.dtype


def _names(chain: Chain, index: int) -> tuple[str, str]:
    if chain.gated:
        return (("gate_weight", "gate_bias"), ("up_weight", "up_bias"))[index]
    return ("weight", "bias") if chain.depth == 1 else (f"weights[{index}]", f"biases[{index}]")


def _check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")


def _check_like_x(name: str, tensor: Tensor, x: Tensor) -> None:
    _check_is_tensor(name, tensor)
    if tensor.device != x.device:
        raise ValueError(f"{name} is on device {tensor.device}; expected {x.device}, where x is")
    if compute_dtype(tensor) != compute_dtype(x):
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {x.dtype}, the dtype of x")


def is_valid(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> bool:
    """Whether our functions take these arguments. torch takes more: integers, a broadcast bias."""
    try:
        check_call(chain, x, params)
    except Exception:
        return False
    return True


# By a chain and the identity of its first weight: a quick test that its parameters are still as checked.
_checked: dict[tuple[Chain, int], Callable[..., bool]] = {}


def has_valid_parameters(chain: Chain, tensors: Sequence[Tensor]) -> bool:
    """For a call on the CPU: whether the parameters, which follow x, pass `check_call` with some x."""
    key, params = (chain, id(tensors[1])), tensors[1:]
    if (guard := _checked.get(key)) is not None and guard(*params):
        return True
    if not (all(map(is_dense, params)) and is_valid(chain, tensors[0], params)):
        return False
    if len(_checked) >= MOST_CHECKED:
        _checked.clear()
    _checked[key] = metadata_guard(params)
    return True


def check_call(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> None:
    _check_is_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x has shape (); expected (*, in_features)")
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"x has dtype {x.dtype}; expected float32, float16, bfloat16 or float64")
    width, source = x.size(-1), "the last dimension of x"
    for index, (weight, bias) in enumerate(chain.pairs(params)):
        weight_name, bias_name = _names(chain, index)
        _check_like_x(weight_name, weight, x)
        if weight.dim() != 2 or weight.shape[1] != width:
            raise ValueError(
                f"{weight_name} has shape {tuple(weight.shape)}; "
                f"expected (out_features, {width}) to match {source}"
            )
        if chain.gated and weight.shape != params[0].shape:
            raise ValueError(
                f"{weight_name} has shape {tuple(weight.shape)}; "
                f"expected {tuple(params[0].shape)}, the shape of gate_weight"
            )
        if bias is not None:
            _check_like_x(bias_name, bias, x)
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"{bias_name} has shape {tuple(bias.shape)}; "
                    f"expected ({weight.shape[0]},) to match the rows of {weight_name}"
                )
        if not chain.gated:
            width, source = weight.shape[0], f"the rows of {weight_name}"
