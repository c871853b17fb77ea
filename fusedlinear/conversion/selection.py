"""Which methods of a model are worth capturing. Nothing is traced here, and each module is read once."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fusedlinear.conversion.capture.sequential import is_plain_sequential
from fusedlinear.conversion.stock import is_our_module

# Modules that have weights but are no part of an MLP. So are wide convolutions, and attention by its name.
OTHER_NETWORKS = (
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase),
)
ATTENTION = re.compile("attention|attn", re.IGNORECASE)
CACHE = re.compile("cache|past")  # in the name of an argument of attention
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# Beyond this many modules, a network of another kind takes longer to trace than its few layers can repay.
MOST_MIXED_MODULES = 64


class Contents(NamedTuple):
    """What lies under a module, or under some of its members."""

    modules: int = 0
    matrices: int = 0  # that may be the weights of linear layers
    own_layers: int = 0  # those that the module's own code must apply, as no child with a forward does
    other_networks: int = 0
    attention: int = 0
    user_modules: int = 0  # whose forward is not torch's own

    @property
    def is_mlp(self) -> bool:
        return not (self.other_networks or self.attention)

    @property
    def is_worth_capturing(self) -> bool:
        if self.is_mlp:
            return self.matrices > 0
        # One layer beside attention is a language model's head, which has nothing to fuse with.
        return self.modules <= MOST_MIXED_MODULES and self.own_layers > min(self.attention, 1)


class Choice(NamedTuple):
    captured: bool  # by Dynamo; otherwise the method is a Sequential's forward, which is read directly
    plain_arguments: bool = False  # capture only calls without objects, such as attention's cache


class Method(NamedTuple):
    names: frozenset[str]  # of the attributes and globals in its code
    takes_cache: bool  # a key-value cache, whose length differs at each call


def _total(parts: Iterable[Contents]) -> Contents:
    return Contents(*map(sum, zip(*parts, strict=True)))


def _is_matrix(name: str, value: object) -> bool:
    """Whether it may be the weight of a layer, of an ensemble's layers or of a 1x1 convolution."""
    if not isinstance(value, Tensor):
        return False
    if nn.parameter.is_lazy(value) or value.dim() == 2:
        return True
    is_one_vector = sum(size > 1 for size in value.shape) < 2 and name != "weight"  # such as (1, channels, 1)
    return not is_one_vector and (value.dim() == 3 or set(value.shape[2:]) == {1})


def _is_other_network(module: nn.Module) -> bool:
    if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        return set(module.kernel_size) != {1} or set(module.stride) != {1} or module.groups != 1
    return isinstance(module, OTHER_NETWORKS)


def _is_torchs(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _capturable_methods(cls: type[nn.Module]) -> dict[str, Method]:
    """By name, the methods that take an argument."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    methods = {}
    for name, function in members.items():
        if not isinstance(function, FunctionType) or name.startswith("__"):
            continue
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        is_generator = function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        takes_arguments = code.co_argcount + code.co_kwonlyargcount > 1 or code.co_flags & inspect.CO_VARARGS
        # Of torch's own methods, only a transformer layer's feed-forward block has layers to fuse.
        if takes_arguments and not is_generator and (name == "_ff_block" or not _is_torchs(function)):
            arguments = inspect.getargs(code).args
            methods[name] = Method(frozenset(_names_in(code)), any(map(CACHE.search, arguments)))
    return methods


class Survey:
    """Remembers each module and class that it has read."""

    def __init__(self) -> None:
        self._contents: dict[int, Contents] = {}
        self._methods: dict[type, dict[str, Method]] = {}

    def _members(self, module: nn.Module) -> dict[str, Contents]:
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        members = {
            name: Contents(matrices=1, own_layers=1)
            for name, value in (*tensors, *vars(module).items())
            if _is_matrix(name, value)
        }
        return members | {name: self._as_member(child) for name, child in module.named_children()}

    def _as_member(self, module: nn.Module) -> Contents:
        if id(module) not in self._contents:
            self._contents[id(module)] = Contents()  # a module may hold its own parent
            inside = Contents(other_networks=1)
            if not _is_other_network(module):
                inside = _total(self._members(module).values())
            forward = inspect.getattr_static(type(module), "forward")  # a scripted class's would raise
            is_layer_or_list = isinstance(module, CONTAINERS) or not inside.modules
            self._contents[id(module)] = inside._replace(
                modules=inside.modules + 1,
                own_layers=inside.own_layers if is_layer_or_list else 0,
                attention=inside.attention + bool(ATTENTION.search(type(module).__name__)),
                user_modules=inside.user_modules + (not _is_torchs(forward)),
            )
        return self._contents[id(module)]

    def is_mlp(self, module: nn.Module) -> bool:
        return self._as_member(module).is_mlp

    def choices(self, module: nn.Module) -> dict[str, Choice]:
        """By name, the methods of `module` to replace."""
        cls = type(module)
        if is_our_module(cls) or isinstance(module, (fx.GraphModule, torch.jit.ScriptModule)):
            return {}
        if cls not in self._methods:
            self._methods[cls] = _capturable_methods(cls)
        members, choices = self._members(module), {}
        for name, method in self._methods[cls].items():
            used = _total(part for key, part in members.items() if name == "forward" or key in method.names)
            has_attention = bool(used.attention or ATTENTION.search(cls.__name__))
            if used.is_worth_capturing and not (has_attention and method.takes_cache):
                choices[name] = Choice(captured=True, plain_arguments=has_attention)
        if is_plain_sequential(cls) and (whole := _total(members.values())).matrices:
            choices["forward"] = Choice(captured=whole.is_mlp and whole.user_modules > 0)
        replaced = vars(module).keys()  # by the user, on this instance
        return {name: choice for name, choice in choices.items() if name not in replaced}
