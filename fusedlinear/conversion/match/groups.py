"""Gathers a graph's steps into groups, each of which one call computes.

A group starts at a layer and grows forwards, in the graph's order, by each step that reads it over the same
rows. It closes before the first other node that reads it, and before any node that may change a tensor or
a mode. Its call goes there. It then grows backwards, by the steps that prepare its inputs.
Last, an elementwise step that no group has taken moves back into a closed one, if all that it reads is there.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedlinear.conversion.match.nodes import is_pure
from fusedlinear.conversion.match.steps import Step, Steps
from fusedlinear.conversion.match.tidy import size_inputs
from fusedlinear.network.stages import Elementwise, Linear
from fusedlinear.network.stages.spelling import Shape

MOST_STEPS = 256  # the layers of a deep model, or of an unrolled loop, would take long to plan as one


def rows_of(shape: Shape, axis: int) -> Shape:
    """The shape without its features."""
    return shape if len(shape) < -axis else (*shape[:axis], *shape[len(shape) + axis + 1 :])


def is_one_row(shape: Shape, axis: int) -> bool:
    return set(rows_of(shape, axis)) <= {1}


def _reshapes_rows(step: Step) -> bool:
    return step.term.op is None and step.term.operands()[0].shape != step.shape


@dataclass(eq=False)
class Group:
    axis: int
    steps: dict[Node, Step]
    before: Any = None  # the node before which its call goes, once it has closed

    @property
    def nodes(self) -> set[Node]:
        return {node for step in self.steps.values() for node in step.nodes}

    @property
    def rows(self) -> set[Shape]:
        """The shapes that its rows take. There are several only if it reshapes them."""
        return {rows_of(step.shape, self.axis) for step in self.steps.values() if step.layers}

    def exposed(self) -> list[Node]:
        """The steps that are needed outside, in order. Views among them stay in the graph, after the call."""
        inside, found = self.nodes, set()
        for node in sorted(self.steps, reverse=True):
            views = (user for user in node.users if user in found and self.steps[user].is_view)
            if not inside.issuperset(node.users) or any(views):
                found.add(node)
        return sorted(found)

    def outputs(self) -> list[Node]:
        return [node for node in self.exposed() if not self.steps[node].is_view]

    def needed(self) -> dict[Node, Step]:
        """The steps that its outputs depend on, in order."""
        found: set[Any] = set(self.outputs())
        for node in sorted(self.steps, reverse=True):
            if node in found:
                found.update(each.source for each in self.steps[node].term.operands())
        return {node: self.steps[node] for node in sorted(self.steps) if node in found}

    def is_flat(self) -> bool:
        """Whether it reshapes its rows on the way. The network then has them all along one axis."""
        return any(map(_reshapes_rows, self.needed().values()))

    def saves_an_operation(self) -> bool:
        steps = [step for step in self.needed().values() if not step.is_view]
        return any(step.layers for step in steps) and sum(len(step.nodes) for step in steps) > 1


class _Grouping:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._sizes = steps, size_inputs(steps.graph)
        self._open: dict[Node, Group] = {}  # by the last node of each of their steps
        self._taken: set[Node] = set()
        self.closed: list[Group] = []
        covered = {node for step in steps.values() for node in step.nodes[:-1]}
        for node in steps.graph.nodes:
            if node in steps:
                self._add(steps[node])
            elif node not in covered:
                self._close(self._read_by(node.all_input_nodes if is_pure(node) else self._open), node)
        self._take_leftovers()

    def _read_by(self, inputs: Iterable[Node]) -> list[Group]:
        return list(dict.fromkeys(self._open[node] for node in inputs if node in self._open))

    def _can_flatten(self, step: Step) -> bool:
        """Whether it means the same with all its rows along one axis, and its shape can be restored."""
        unknown = [size for size in step.result.shape if isinstance(size, str) and size not in self._sizes]
        if (
            len(unknown) > 1
            or 0 in step.shape
            or any(each.op == Linear(stacked=True) for each in step.layers)
        ):
            return False
        shapes = [each.shape for each in step.term.operands()]
        return step.term.op is None or all(
            each[:-1] == step.shape[:-1] or is_one_row(each, -1) for each in shapes
        )

    def _can_share(self, steps: list[Step]) -> bool:
        if len(steps) > MOST_STEPS:
            return False
        return not any(map(_reshapes_rows, steps)) or all(map(self._can_flatten, steps))

    def _continues(self, step: Step, group: Group) -> bool:
        sources = [group.steps[node] for node in step.inputs if node in group.steps]
        rows = rows_of(step.shape, group.axis)
        return step.term.axis in (None, group.axis) and all(
            step.can_take(source) and (step.term.op is None or rows_of(source.shape, group.axis) == rows)
            for source in sources
        )

    def _add(self, step: Step) -> None:
        joined: list[Group] = []
        members, read = [step], self._read_by(step.inputs)
        for group in read:
            fits = self._continues(step, group) and all(group.axis == each.axis for each in joined)
            if fits and self._can_share([*members, *group.steps.values()]):
                joined.append(group)
                members += group.steps.values()
        self._close([group for group in read if group not in joined], step.nodes[0])
        if joined or step.layers:
            axis: Any = joined[0].axis if joined else step.term.axis
            group = Group(axis, {each.nodes[-1]: each for each in members})
            self._open.update(dict.fromkeys(group.steps, group))

    def _are_siblings(self, first: Group, second: Group) -> bool:
        """Whether one call for both would read an input once in the place of twice."""
        if (first.axis, first.rows) != (second.axis, second.rows):
            return False
        ours, theirs = (
            {
                each.source
                for step in group.steps.values()
                for each in step.term.operands()
                if not each.is_weight
            }
            for group in (first, second)
        )
        gains = first.saves_an_operation() or second.saves_an_operation()
        return (
            bool(ours & theirs) and gains and self._can_share([*first.steps.values(), *second.steps.values()])
        )

    def _close(self, groups: list[Group], before: Node) -> None:
        merged: list[Group] = []
        for group in groups:
            for node in group.steps:
                del self._open[node]
            self._taken.update(group.steps)
            sibling = next((each for each in merged if self._are_siblings(each, group)), None)
            if sibling is None:
                merged.append(group)
            else:
                sibling.steps |= group.steps
        for group in merged:
            group.before = before
            self._grow_backwards(group)
            self.closed.append(group)

    def _can_precede(self, step: Step, group: Group) -> bool:
        node, inside = step.nodes[-1], group.nodes
        if node in self._taken or step.layers or step.term.axis not in (None, group.axis):
            return False
        if self._steps.stretch[node] != self._steps.stretch[group.before]:
            return False
        if not all(each.can_take(step) for each in group.steps.values() if node in each.inputs):
            return False
        # For its other readers it becomes an output, so they must come after the call.
        others = [user for user in node.users if user not in inside]
        if others and (min(others) < group.before or rows_of(step.shape, group.axis) not in group.rows):
            return False
        return self._can_share([step, *group.needed().values()])

    def _grow_backwards(self, group: Group) -> None:
        waiting = {node for step in group.steps.values() for node in step.inputs} - group.steps.keys()
        added = []
        while waiting:
            waiting.remove(node := max(waiting))
            if (step := self._steps.get(node)) and self._can_precede(step, group):
                group.steps[node] = step
                added.append(node)
                waiting.update(step.inputs)
        for node in reversed(added):  # a view of an input costs nothing outside
            step = group.steps[node]
            if step.is_view and step.term.operands()[0].source not in group.steps:
                del group.steps[node]
        self._taken.update(group.steps)

    def _take_leftovers(self) -> None:
        homes = {node: at for at, group in enumerate(self.closed) for node in group.steps}
        for node in sorted(self._steps.keys() - self._taken):
            step = self._steps[node]
            sources = [homes[each] for each in step.inputs if each in homes]
            if not sources or not isinstance(step.term.op, Elementwise):
                continue
            group = self.closed[max(sources)]  # the other calls come before this one's
            exists = all(each in homes or each < group.before for each in step.inputs)
            is_unchanged = self._steps.stretch[node] == self._steps.stretch[group.before]
            fits = self._continues(step, group) and self._can_share([step, *group.steps.values()])
            if exists and is_unchanged and fits and group.before < step.nodes[0]:
                group.steps[node], homes[node] = step, max(sources)


def find_groups(steps: Steps) -> list[Group]:
    """Each layer's group, in the order of their calls."""
    return _Grouping(steps).closed
