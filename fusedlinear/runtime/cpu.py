"""Networks on the CPU in torch ops. Inference runs in blocks of rows whose hidden state stays in cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Elementwise, Linear
from fusedlinear.network.twin import Function, forms_in_place, overwrites, twin, twin_in_place, write_function
from fusedlinear.planning.problem import Problem, power_of_two
from fusedlinear.runtime import onednn
from fusedlinear.runtime.problems import Unfit, has_plain_rows, problem_of
from fusedlinear.runtime.routes import Route, by_exact_shapes, torch_route
from fusedlinear.runtime.torch_ops import matrix

BLOCK_BYTES = 2**20  # a thread's share of a block's widest value: about a core's L2 cache
LEAST_BLOCK_ROWS = 1024  # fewer would not repay a pass over the weights
WIDEST = 1024  # beyond this the products outweigh all that blocks can save
MOST_OVERSIZE = 4  # a block may be this many times too large, if that keeps it in one piece of memory
# oneDNN builds a kernel for each row count, so it is given only round counts: see `onednn.round_down`.
CUT_COST = 8  # a remainder is cut to a round count if it has this many times the least rows that oneDNN takes
LEAST_CUT_ROWS = 128  # and at least this many, since the rest takes another pass over the weights
COPY_TERMS = 24  # multiply-adds' worth of time that oneDNN must save to repay the copy of an output element


class _Layer(NamedTuple):
    """A stage that oneDNN could take."""

    value: int
    weight: int
    tanh: int | None  # the stage that alone reads it, if oneDNN could take that too


def _layers(network: Network) -> Iterator[_Layer]:
    for value, stage in network.numbered():
        if stage.op == Linear() and network.axis == -1:
            reader = network.sole_reader(value)
            is_tanh = reader is not None and network.producer(reader).op == Elementwise("tanh")
            # An output keeps torch's tanh, and with it the relative accuracy of its smallest values.
            yield _Layer(
                value, stage.params[0], reader if is_tanh and reader not in network.outputs else None
            )


@functools.lru_cache(maxsize=1024)
def _twin_with_onednn(network: Network) -> Function:
    forms = forms_in_place(network)
    for value, _, tanh in _layers(network):
        forms[value - network.tensors] = partial(onednn.layer, tanh is not None)
        if tanh is not None:
            forms[tanh - network.tensors] = lambda y: y
    return write_function(network, forms)


def _empty_output(block: Tensor, axis: int, size: int) -> Tensor:
    """Memory for a whole output, of which `block` is a part along `axis`."""
    shape = list(block.shape)
    shape[axis] = size
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = layouts.get(block.dim(), torch.contiguous_format)
    if block.is_contiguous() or not block.is_contiguous(memory_format=layout):
        layout = torch.contiguous_format
    return torch.empty(shape, dtype=block.dtype, device=block.device, memory_format=layout)


def _run_in_blocks(
    function: Function, cut: Collection[int], axis: int, sizes: Sequence[int], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Splits the tensors at the places `cut` into `sizes` along `axis`. Each block gets the others whole."""
    blocks = [
        each.split(list(sizes), axis) if at in cut else [each] * len(sizes) for at, each in enumerate(tensors)
    ]
    outputs: list[Tensor] = []
    start = 0
    for size, block in zip(sizes, zip(*blocks, strict=True), strict=True):
        results = function(block)
        outputs = outputs or [_empty_output(each, axis, sum(sizes)) for each in results]
        for at, output in enumerate(outputs):
            output.narrow(axis, start, size).copy_(results[at])
        del results  # so that the next block reuses this memory, which is in cache
        start += size
    return outputs


class _Blocks:
    """What the two ways of cutting rows share. Sizes follow the thread count, so each call works them out."""

    def __init__(self, problem: Problem, tensors: Sequence[Tensor], reason: str) -> None:
        network, widths = problem.network, problem.widths
        self._network, self._reason, self._block_rows = network, reason, 0
        widest = max(widths[network.tensors :])
        self._row_bytes = widest * tensors[0].element_size()
        allocated = sum(
            widths[value]
            for value, stage in network.numbered()
            if not (stage.op.is_view or overwrites(network, value))
        )
        output_width = sum(widths[at] for at in network.outputs)
        # Blocks keep the hidden values out of memory, and pay for that with a copy of the outputs.
        self._saves_traffic = widest <= WIDEST and allocated >= 2 * output_width
        saved = [
            onednn.saved_terms(tensors[weight].shape, tanh is not None, tensors[weight].dtype)
            for _, weight, tanh in _layers(network)
        ]
        self._repays_copy = sum(saved) >= COPY_TERMS * output_width
        # For each thread, the rows from which oneDNN takes a layer.
        self._onednn_rows = onednn.LEAST_TERMS / max(saved) if any(saved) else math.inf
        self._twin, self._with_onednn = twin_in_place(network), _twin_with_onednn(network)

    def _function(self, rows: int) -> Function:
        return self._with_onednn if rows >= self._onednn_rows * torch.get_num_threads() else self._twin

    def may_gain(self, rows: int) -> bool:
        """Whether up to `rows` rows, on any number of threads, could run faster than on the twin."""
        return rows >= self._onednn_rows or (self._saves_traffic and rows > LEAST_BLOCK_ROWS)

    def _most_rows(self) -> int:
        return max(power_of_two(torch.get_num_threads() * BLOCK_BYTES // self._row_bytes), LEAST_BLOCK_ROWS)

    def describe(self) -> tuple[str, str]:
        return "torch", self._reason + (f"; blocks of {self._block_rows} rows" if self._block_rows else "")


class _PlainRows(_Blocks):
    """The inputs have the same rows, which are taken as one axis."""

    def _sizes(self, rows: int) -> list[int]:
        """Whole blocks, then round counts of rows while oneDNN repays them, then the rest."""
        most, least = self._most_rows(), self._onednn_rows * torch.get_num_threads()
        if not self._saves_traffic and not (self._repays_copy and most >= least):
            return [rows]
        sizes, rest = [most] * (rows // most), rows % most
        least_cut = max(CUT_COST * least, LEAST_CUT_ROWS) if self._repays_copy else math.inf
        while rest:
            sizes.append(onednn.round_down(rest) if rest >= least_cut else rest)
            rest -= sizes[-1]
        return sizes

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        leading = tensors[0].shape[:-1]
        sizes = self._sizes(leading.numel())
        if len(sizes) == 1:
            self._block_rows = 0
            return self._function(sizes[0])(tensors)
        self._block_rows = sizes[0]
        matrices = [matrix(each) if each.dim() > 2 else each for each in tensors]
        outputs = _run_in_blocks(self._function(sizes[0]), range(self._network.inputs), -2, sizes, matrices)
        # Autograd restricts what may later be done in place to a view, so an output must not count as one.
        return [each.view(*leading, each.shape[1]).detach() for each in outputs]


class _BroadcastRows(_Blocks):
    """The rows lie along several axes, as in an ensemble or a convolution, and are cut along one of them."""

    def __init__(self, problem: Problem, tensors: Sequence[Tensor], reason: str) -> None:
        super().__init__(problem, tensors, reason)
        assert problem.shape is not None
        self._sizes = {axis: size for axis, size in enumerate(problem.shape, -len(problem.shape)) if size > 1}
        self._rows = math.prod(problem.shape)
        stages = self._network.stages
        self._read = {at for stage in stages for at in stage.reads if at < len(tensors)}
        self._stacked = {stage.params[0] for stage in stages if stage.op == Linear(stacked=True)}

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        most, network, self._block_rows = self._most_rows(), self._network, 0
        if self._rows <= most or not self._saves_traffic:
            return self._function(self._rows)(tensors)
        outer_first = (
            axis for axis, size in self._sizes.items() if self._rows // size <= MOST_OVERSIZE * most
        )
        axis = next(outer_first, max(self._sizes, key=self._sizes.__getitem__))
        size = self._sizes[axis]
        having_rows = self._read | self._stacked if axis < -2 else self._read
        cut = {at for at in having_rows if tensors[at].dim() >= -axis and tensors[at].shape[axis] == size}
        if any(cut.isdisjoint(network.ancestors(output)) for output in network.outputs):
            return self._function(self._rows)(tensors)
        step = onednn.round_down(max(most * size // self._rows, 1))
        self._block_rows = step * self._rows // size
        sizes = [min(step, size - start) for start in range(0, size, step)]
        return _run_in_blocks(self._function(self._rows), cut, axis, sizes, tensors)


def _route(network: Network, reason: str, tensors: Sequence[Tensor]) -> Route:
    whole, inputs = torch_route(twin_in_place(network), reason), tensors[: network.inputs]
    is_plain = has_plain_rows(network, tensors)
    if not all(each.is_cpu and each.numel() for each in tensors):
        return whole
    rows = max(
        (each.numel() // each.shape[network.axis] for each in inputs if each.dim() >= -network.axis),
        default=1,
    )
    if power_of_two(rows) < (onednn.LEAST_ROWS if is_plain else LEAST_BLOCK_ROWS):
        return whole
    if any(at < network.inputs for stage in network.stages for at in stage.params):
        return whole
    try:  # Only shapes matter here. If they fit, each row is computed by itself; if not, torch has the error.
        problem = problem_of(network, [torch.empty(each.shape, device="meta") for each in tensors], "float32")
    except Unfit:
        return whole
    blocks = (_PlainRows if is_plain else _BroadcastRows)(problem, tensors, reason)
    return Route(blocks.run, blocks.describe) if blocks.may_gain(problem.rows * problem.groups) else whole


def route(network: Network, tensors: Sequence[Tensor], reason: str) -> Route:
    """For a call with no gradients and no autocast. `reason` says why no kernel runs it."""
    choose = partial(_route, network, reason)
    return choose(tensors) if has_plain_rows(network, tensors) else by_exact_shapes(choose, network.inputs)


@functools.lru_cache(maxsize=1024)
def _twin_for_training(network: Network) -> Function:
    forms = [stage.op.torch_form(network.axis) for stage in network.stages]
    for value, (op, reads, _) in network.numbered():
        source, activation = network.stage(reads[0]), op.activation if isinstance(op, Elementwise) else None
        is_sole_reader = network.sole_reader(reads[0]) == value
        if (
            source
            and source.op == Linear()
            and is_sole_reader
            and activation
            and activation.kind.saves == "output"
        ):
            forms[value - network.tensors] = activation.apply_in_place
    return write_function(network, forms)


def training_route(network: Network, tensors: Sequence[Tensor], reason: str) -> Route:
    """An activation overwrites a layer's sums if no derivative reads them. That saves memory on many rows.

    With more than two axes the sums are a view, whose gradient autograd would then have to copy.
    """
    gains = all(each.dim() <= 2 for each in tensors) and tensors[0].shape[:-1].numel() > LEAST_BLOCK_ROWS
    return torch_route(_twin_for_training(network) if gains else twin(network), reason)
