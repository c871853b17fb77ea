"""The matcher: join a graph's layers into chains and gated layers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from torch.fx import Graph, Node

from fusedlinear.activations import IDENTITY
from fusedlinear.conversion.match.layers import Layer, Operand, activated, layer_at
from fusedlinear.conversion.match.needs import Needs, both
from fusedlinear.conversion.match.nodes import is_harmless, is_private, operands, operation, thread_overwrites
from fusedlinear.spec import Spec


@dataclass(frozen=True)
class Group:
    """Layers that one fused call replaces. The call stands where `result` stood."""

    layers: tuple[Layer, ...]
    product: Node | None = None  # of a gated layer's two halves

    @property
    def x(self) -> Node:
        return self.layers[0].x

    @property
    def nodes(self) -> list[Node]:
        nodes = {node for layer in self.layers for node in layer.nodes}
        return sorted(nodes | {self.result})

    @property
    def result(self) -> Node:
        return self.product or self.layers[-1].result

    @property
    def spec(self) -> Spec:
        activations = tuple(layer.activation for layer in self.layers)
        return Spec(activations, tuple(layer.bias is not None for layer in self.layers), bool(self.product))

    @property
    def params(self) -> list[Operand]:
        return [operand for layer in self.layers for operand in (layer.weight, layer.bias) if operand]

    @property
    def needs(self) -> Needs | None:
        widens = self.layers[0 if self.product else -1].widens
        return reduce(both, [layer.needs for layer in self.layers], Needs(autocast=False) if widens else None)


def _is_sound(group: Group) -> bool:
    """Whether the group's inner values have no other reader, and its work can move to its last node."""
    nodes = group.nodes
    members = set(nodes)
    if nodes[-1] is not group.result or any(operand.node in members for operand in group.params):
        return False
    node = nodes[0]
    while node is not group.result:
        if node not in members and not is_harmless(node):
            return False
        node = node.next
    return is_private(members, group.result)


def _gated(gate: Layer, layers: Iterable[Layer]) -> Group | None:
    if gate.activation == IDENTITY or not gate.activation.kind.elementwise or len(gate.result.users) != 1:
        return None
    (product,) = gate.result.users
    factors = list(operands(product, "mul"))
    for up in layers:
        fits = up.x is gate.x and up.activation == IDENTITY and str(up.shape) == str(gate.shape)
        if fits and factors in ([gate.result, up.result], [up.result, gate.result]):
            return Group((gate, up), product)
    return None


def _next_layer(chain: Sequence[Layer], free: Iterable[Layer]) -> Layer | None:
    if not chain[-1].activation.kind.elementwise:
        return None
    readers = (layer for layer in free if layer.x is chain[-1].result)
    return next((layer for layer in readers if _is_sound(Group((*chain, layer)))), None)


def find_groups(graph: Graph, *, unconditional: bool = False) -> list[Group]:
    """The groups worth a fused call. With `unconditional`, only such as have no needs."""
    thread_overwrites(graph)
    bare: dict[Layer, Layer] = {}  # each layer that is still free: the same without its activation
    taken: set[Node] = set()
    for layer in filter(None, map(layer_at, graph.nodes)):
        for form in (activated(layer), layer):
            if (
                taken.isdisjoint(form.nodes)
                and _is_sound(Group((form,)))
                and not (unconditional and form.needs)
            ):
                taken.update(form.nodes)
                bare[form] = layer
                break

    groups = []
    for gate in list(bare):
        group = _gated(gate, bare) if gate in bare else None
        if group and _is_sound(group) and not (unconditional and group.needs):
            groups.append(group)
            for layer in group.layers:
                del bare[layer]

    free = list(bare)
    while free:
        chain = [free.pop(0)]
        while following := _next_layer(chain, free):
            free.remove(following)
            chain.append(following)
        if unconditional and chain[-1].widens:
            chain[-1] = bare[chain[-1]]
        group = Group(tuple(chain))
        # torch already adds the bias inside a lone F.linear or addmm.
        adds_bias = chain[0].bias is not None and any(operation(n) in ("mm", "matmul") for n in group.nodes)
        if len(chain) > 1 or chain[0].activation != IDENTITY or adds_bias:
            groups.append(group)
    return groups
