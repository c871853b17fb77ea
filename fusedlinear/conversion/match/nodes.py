"""What a node of a graph calls, however it was spelled, and what is known of its result."""

from __future__ import annotations

import inspect
import operator
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusedlinear.conversion.private import PURE_PRIVATE_FUNCTIONS, size_formula
from fusedlinear.network.stages.spelling import Shape

_NUMBERS = (torch.Size, torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lshift", "rshift", "xor")
_IN_PLACE_OPERATORS = {f"i{name}": name for name in (*_AUGMENTED, "and", "or")}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "split_size": "sizes", "split_size_or_sections": "sizes"}
_HOMES = {"torch": torch, "F": F, "special": torch.special, "linalg": torch.linalg, "Tensor": Tensor}
# These may update running statistics or a table, which their names do not show.
_WRITERS = ("batch_norm", "instance_norm", "embedding", "fused_moving_avg")


def _functions() -> dict[int, tuple[str, str, object]]:
    """torch's public functions and Python's operators, each after its home and its name there.

    They are known by id, because some that have different names, such as `mm` and `spmm`, compare equal.
    """
    # Dynamo writes a tensor's `.T` and `.mT` as one of these.
    others = {"getattr": getattr, "T": torch.ops.aten.numpy_T, "mT": torch.ops.aten.mT}
    found = {id(function): ("torch", name, function) for name, function in others.items()}
    for home, module in {"operator": operator, **_HOMES}.items():
        # Some of torch's attributes import a package when they are first read.
        for name in dir(module) if module is Tensor else list(vars(module)):
            is_public = not name.startswith("_") or name in PURE_PRIVATE_FUNCTIONS
            if is_public and inspect.isroutine(function := getattr(module, name)):
                found.setdefault(id(function), (home, name, function))
    return found


_FUNCTIONS = _functions()


class Call(NamedTuple):
    home: str  # "operator", or a key of _HOMES
    name: str  # of the form that writes to a new tensor
    args: tuple[Any, ...]  # without `inplace`
    kwargs: dict[str, Any]
    in_place: bool  # it writes to its first argument, and returns that


def call_of(node: object) -> Call | None:
    """None for anything but a call of a torch function, a Tensor method or an operator."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method" and hasattr(Tensor, str(node.target)):
        home, name = "Tensor", str(node.target)
    elif node.op == "call_function" and id(node.target) in _FUNCTIONS:
        home, name, _ = _FUNCTIONS[id(node.target)]
    else:
        return None
    args, kwargs = node.args, {_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}
    if home == "operator" or name.startswith("__"):
        name = name.strip("_")
        in_place = name in _IN_PLACE_OPERATORS or name in ("setitem", "delitem")
        return Call("operator", _IN_PLACE_OPERATORS.get(name, name), args, kwargs, in_place)
    in_place = bool(kwargs.pop("inplace", False)) or name.endswith("_")
    if isinstance(node.target, FunctionType):
        names = list(inspect.signature(node.target).parameters)[: len(args)]
        if "inplace" in names:
            args, in_place = args[: names.index("inplace")], in_place or bool(args[names.index("inplace")])
    return Call(home, name.removesuffix("_"), args, kwargs, in_place)


def name_of(node: object) -> str | None:
    """The name of a call that overwrites nothing."""
    call = call_of(node)
    return call.name if call and not call.in_place else None


def write_to_a_new_tensor(node: Node, call: Call) -> None:
    """Turn an in-place call into its other form."""
    node.args, node.kwargs = call.args, {key: value for key, value in node.kwargs.items() if key != "inplace"}
    if node.op == "call_method" and call.home == "Tensor":
        node.target = call.name
    else:
        home = _HOMES.get(call.home, operator)
        node.op, node.target = "call_function", getattr(home, call.name, None) or getattr(F, call.name)


def example(value: object) -> Any:
    """Something like what the node `value` will hold, where the graph knows it."""
    return value.meta.get("example_value") if isinstance(value, Node) else None


def shape_of(tensor: Tensor) -> Shape:
    return tuple(map(size_formula, tensor.shape))


def is_pure(node: Node) -> bool:
    """Whether work may move past `node`: it changes no tensor and no mode."""
    held = example(node)
    if node.op in ("placeholder", "get_attr"):
        return True
    call = call_of(node)
    if call is None:
        return isinstance(held, _NUMBERS) and all(
            isinstance(example(each), _NUMBERS) for each in node.all_input_nodes
        )
    if isinstance(held, _NUMBERS):
        return True
    if call.in_place or call.kwargs.get("out") is not None:
        return False
    if call.name == "embedding" and call.home == "F":
        return call.kwargs.get("max_norm", (*call.args, None, None, None, None)[3]) is None
    if any(each in call.name for each in _WRITERS) or (call.name.startswith("_") and call.home != "torch"):
        return False
    return isinstance(held, (Tensor, tuple, list))  # what switches a mode returns nothing
