"""The network: stages over rows, each reading the call's tensors or earlier stages."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from fusedlinear.network.stages import KINDS, Op

JSON_VERSION = 1


class Stage(NamedTuple):
    op: Op
    reads: tuple[int, ...]  # values
    params: tuple[int, ...] = ()  # tensors of the call


class Part(NamedTuple):
    """Some stages of a network as a network of their own."""

    network: Network
    tensors: tuple[int, ...]  # the values of the whole that are its tensors
    outputs: tuple[int, ...]  # and those that are its outputs


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """Values are numbered: first the call's tensors, then each stage's result. Make one with `Network.of`.

    A value has its features along `axis`, and its other axes are the rows. All of them broadcast together, as
    in torch. Each Linear stage and each output spans all the rows. A tensor with no such axis has width 1.

    The first `inputs` tensors are those whose size follows the batch. The others are weights, per-feature
    operands and scalars. A scalar that changes from call to call is a float64 CPU tensor with no axes.
    """

    inputs: int
    tensors: int
    stages: tuple[Stage, ...]
    outputs: tuple[int, ...]  # results of stages, each at most once
    axis: int = -1  # counted from the end: -2 for Conv1d's layout, -3 for Conv2d's

    @staticmethod
    def of(
        inputs: int, tensors: int, stages: Sequence[Stage], outputs: Sequence[int], axis: int = -1
    ) -> Network:
        """The one object for this network, so that a call hashes and compares it by its address."""
        return _interned(inputs, tensors, tuple(stages), tuple(outputs), axis)

    def numbered(self) -> Iterator[tuple[int, Stage]]:
        """Each stage with the number of its result."""
        return enumerate(self.stages, self.tensors)

    def stage(self, value: int) -> Stage | None:
        """The stage that computes `value`, or None for a tensor of the call."""
        return self.producer(value) if value >= self.tensors else None

    def producer(self, value: int) -> Stage:
        """The stage that computes `value`, which must not be a tensor of the call."""
        return self.stages[value - self.tensors]

    @functools.cached_property
    def readers(self) -> list[list[int]]:
        """For each value, the stages that take it, as a read or as a parameter."""
        readers: list[list[int]] = [[] for _ in range(self.tensors + len(self.stages))]
        for value, stage in self.numbered():
            for source in dict.fromkeys(stage.reads + stage.params):
                readers[source].append(value)
        return readers

    def sole_reader(self, value: int) -> int | None:
        """The one stage that takes `value`, if nothing else needs it: no other stage, and no caller."""
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def ancestors(self, value: int) -> frozenset[int]:
        """`value` and every value that it is computed from."""
        return self._ancestors[value]

    @functools.cached_property
    def _ancestors(self) -> list[frozenset[int]]:
        found = [frozenset({at}) for at in range(self.tensors)]
        for value, stage in self.numbered():
            found.append(frozenset({value}).union(*(found[at] for at in stage.reads + stage.params)))
        return found

    def widths(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """Of every value, from the shapes of the call's tensors."""
        widths = [shape[self.axis] if len(shape) >= -self.axis else 1 for shape in shapes]
        for op, reads, params in self.stages:
            widths.append(op.width([widths[at] for at in reads], [tuple(shapes[at]) for at in params]))
        return widths

    def part(self, values: Collection[int], outputs: Sequence[int] | None = None) -> Part:
        """The stages that compute `values`. By default its outputs are those that anything else needs."""
        inside = sorted(values)
        stages = [self.producer(value) for value in inside]
        if outputs is None:
            members = set(inside)
            outputs = [
                each for each in inside if each in self.outputs or not members.issuperset(self.readers[each])
            ]
        taken = dict.fromkeys(at for stage in stages for at in stage.reads + stage.params if at not in values)
        inputs = [at for at in taken if not self.inputs <= at < self.tensors]
        tensors = (*inputs, *(at for at in taken if self.inputs <= at < self.tensors))
        number = {value: at for at, value in enumerate((*tensors, *inside))}.__getitem__
        stages = [
            Stage(op, tuple(map(number, reads)), tuple(map(number, params))) for op, reads, params in stages
        ]
        network = Network.of(len(inputs), len(tensors), stages, tuple(map(number, outputs)), self.axis)
        return Part(network, tensors, tuple(outputs))

    @functools.cached_property
    def json(self) -> str:
        """The form that exported programs and tuning files store. Later releases must go on reading it."""
        stages = [
            [type(op).__name__, dataclasses.asdict(op), reads, params] for op, reads, params in self.stages
        ]
        fields = {"inputs": self.inputs, "tensors": self.tensors, "outputs": self.outputs, "axis": self.axis}
        return json.dumps({"version": JSON_VERSION, **fields, "stages": stages}, separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> Network:
        fields = json.loads(text)
        if (version := fields.pop("version")) != JSON_VERSION:
            raise ValueError(f"the network has format {version}, from a later release of fusedlinear")
        fields["stages"] = [
            Stage(
                KINDS[kind](**{name: _frozen(value) for name, value in op.items()}),
                tuple(reads),
                tuple(params),
            )
            for kind, op, reads, params in fields["stages"]
        ]
        return Network.of(**fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Network.of, (self.inputs, self.tensors, self.stages, self.outputs, self.axis)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


# Bounded, because a number in a stage may differ at every call. A network that is made anew only plans anew.
_interned = functools.lru_cache(maxsize=16384)(Network)
