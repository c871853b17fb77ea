"""Reads each node of a graph as stages, where a kind of stage has a spelling for it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusedlinear.conversion.match.nodes import (
    Call,
    call_of,
    example,
    is_pure,
    shape_of,
    write_to_a_new_tensor,
)
from fusedlinear.conversion.private import (
    autocast_widens,
    enters_autocast,
    is_module_state,
    needlessly_symbolic,
    size_formula,
)
from fusedlinear.network.stages import SPELLINGS, Elementwise, Linear, Slice
from fusedlinear.network.stages.elementwise import COMPARISONS
from fusedlinear.network.stages.spelling import Operand, Shape, Term
from fusedlinear.runtime.private import TRACING_TYPES, any_autocast

_PLAIN = (Tensor, nn.Parameter, *TRACING_TYPES)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# In-place calls that change a tensor's shape. Dynamo's example of that tensor then shows only the last one.
_RESHAPE_IN_PLACE = (
    *("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "resize", "resize_as"),
    *("as_strided", "set"),
)
# Each is one torch op but several stages. In training torch runs the stages one by one, which is slower.
_ONE_OPERATION = ("glu", "addmm", "baddbmm")


@dataclass(frozen=True)
class Step:
    """Nodes that `term` computes. They are adjacent, and only the last is read by any other."""

    nodes: tuple[Node, ...]
    term: Term
    result: Operand  # as the user's code has it

    @property
    def shape(self) -> Shape:
        """Of the stage's result."""
        return self.result.viewed(self.term.view).shape

    @property
    def is_view(self) -> bool:
        return self.term.op is None or isinstance(self.term.op, Slice)

    @property
    def layers(self) -> list[Term]:
        return [term for term in self.term.walk() if isinstance(term.op, Linear)]

    @property
    def inputs(self) -> list[Node]:
        return [each for node in self.nodes for each in node.all_input_nodes if each not in self.nodes]

    def can_take(self, source: Step) -> bool:
        """Whether it uses the result of `source` only as a read, and in the shape that its stage gives it."""
        node = source.nodes[-1]
        views = {each.view for each in self.term.operands() if each.source is node}
        is_param = any(each.source is node for term in self.term.walk() for each in term.params)
        return views == {source.term.view} and not is_param


class Steps(dict[Node, Step]):
    """The steps of a graph, each under its last node."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        # Work may move only within a stretch of nodes that change no tensor and no mode.
        self.stretch: dict[Node, int] = {}
        self.weights: set[Node] = set()
        self._autocast = any_autocast() or any(map(enters_autocast, graph.nodes))
        self._comparisons: dict[Node, Term] = {}
        self._pieces: dict[Node, list[Term]] = {}
        self._reshaped = {
            id(example(node))
            for node in graph.nodes
            if (call := call_of(node)) and call.in_place and call.name in _RESHAPE_IN_PLACE
        }
        stretch = 0
        for node in graph.nodes:
            self.stretch[node] = stretch
            inputs = node.all_input_nodes
            if is_module_state(node) or (inputs and self.weights.issuperset(inputs)):
                self.weights.add(node)
            if not self._read(node) and not is_pure(node):
                stretch += 1

    def cover(self, nodes: Iterable[Node], term: Term) -> None:
        """Make one step of several nodes, of which nothing else reads any but the last."""
        *inner, last = sorted(
            {each for node in nodes for each in (self[node].nodes if node in self else [node])}
        )
        for node in inner:
            self.pop(node, None)
            last.prepend(node)
        self[last] = Step((*inner, last), term, self[last].result)

    def _operand(self, node: Node, tensor: object) -> Operand | None:
        if not isinstance(tensor, Tensor) or type(tensor) not in _PLAIN or id(tensor) in self._reshaped:
            return None
        if tensor.layout != torch.strided or tensor.is_nested:
            return None
        held = self[node].term.view if node in self else None
        return Operand(node, shape_of(tensor), tensor.dtype, tensor.device, node in self.weights, held=held)

    def _argument(self, node: Node) -> Any:
        """What a spelling gets for `node`. Raises LookupError if no stage can take it."""
        held = example(node)
        if node in self._comparisons and len(node.users) == 1:
            return self._comparisons[node]
        if isinstance(held, torch.SymFloat):
            number = needlessly_symbolic(held)
            return Operand(node, (), torch.float64, is_number=True) if number is None else number
        if isinstance(held, (torch.SymInt, torch.Size)):
            return size_formula(held) if isinstance(held, torch.SymInt) else tuple(map(size_formula, held))
        operand = self._operand(node, held)
        if operand is None or operand.dtype not in _FLOATS:
            raise LookupError(node)
        return operand

    def _spell(self, node: Node, call: Call, result: Any) -> Any:
        spelling = SPELLINGS.get(f"{call.home}.{call.name}") or SPELLINGS.get(call.name)
        if spelling is None:
            return None
        try:
            args, kwargs = map_arg((call.args, call.kwargs), self._argument)
            inspect.signature(spelling).bind(result, *args, **kwargs)
        except (LookupError, TypeError):
            return None
        comparisons = [each for each in node.all_input_nodes if each in self._comparisons]
        if comparisons and (call.name not in ("where", "masked_fill", "mul", "to", "type", "float", "half")):
            return None
        return spelling(result, *args, **kwargs)

    def _read(self, node: Node) -> bool:
        """Add the step for `node`, if it has one."""
        call, held = call_of(node), example(node)
        if call is None:
            return False
        if isinstance(held, (tuple, list)):
            return self._read_pieces(node, call)
        result = self._operand(node, held)
        if result is None:
            return False
        if call.name == "getitem" and call.args[0] in self._pieces:
            term = self._pieces[call.args[0]][call.args[1]]
        else:
            term = self._spell(node, call, result)
        if term is None or (
            call.name in _ONE_OPERATION and held.requires_grad and not isinstance(term.op, Linear)
        ):
            return False
        compared = [each for each in node.all_input_nodes if each in self._comparisons]
        if any(self.stretch[each] != self.stretch[node] for each in compared):
            return False
        if result.dtype not in _FLOATS:
            is_comparison = isinstance(term.op, Elementwise) and term.op.name in COMPARISONS
            if is_comparison and not call.in_place:
                reads = tuple(self._argument(each.source) for each in term.operands())  # without their views
                self._comparisons[node] = Term(term.op, reads)
            return False
        if call.in_place and not self._take_in_place(node, call, term, result):
            return False
        self[node] = Step((node,), term, result)
        self.cover([*compared, node], term)
        return True

    def _read_pieces(self, node: Node, call: Call) -> bool:
        """A tuple of slices stands for the tensor that they are cut from."""
        results = [self._operand(node, each) for each in example(node)]
        if (
            call.name not in ("split", "split_with_sizes", "chunk", "unbind")
            or not results
            or None in results
        ):
            return False
        # The backward pass of a split is one operation, where that of slices is two for each.
        if example(node)[0].requires_grad:
            return False
        terms = self._spell(node, call, results)
        if terms is None:
            return False
        (whole,) = terms[0].reads
        self[node] = Step((node,), Term(None, (whole,), axis=terms[0].axis), replace(whole, source=node))
        self._pieces[node] = [replace(term, reads=(self[node].result,)) for term in terms]
        return True

    def _take_in_place(self, node: Node, call: Call, term: Term, result: Operand) -> bool:
        """Whether nothing can tell this in-place call from one that makes a new tensor."""
        target = call.args[0] if call.args else None
        if not isinstance(target, Node) or target not in self:
            return False
        if term.op is None:  # such as an idle dropout, which writes nothing
            return True
        # The other form might promote to another dtype.
        if any(each.dtype != result.dtype and not each.is_number for each in term.operands()):
            return False
        if self._autocast and result.dtype.itemsize < 4 and autocast_widens(call.name):
            return False
        base: Any = target
        while self[base].is_view:
            base = self[base].term.operands()[0].source
            if base not in self or len(base.users) > 1:
                return False
        earlier = [user for user in target.users if user < node]
        may_alias = any(user not in self or self[user].is_view for user in earlier)
        if may_alias or self.stretch[base] != self.stretch[node]:
            return False
        target.replace_all_uses_with(node, lambda user: user > node)
        if earlier:  # they may move past this call, even if it stays outside every network
            write_to_a_new_tensor(node, call)
        return True
