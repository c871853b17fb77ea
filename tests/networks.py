"""Networks written by hand or drawn from a seed, and the accuracy promise for them."""

import math
import random
import zlib
from typing import NamedTuple

import torch

from fusedlinear.integration.dispatch import run_network
from fusedlinear.network.accuracy import magnitudes
from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import PARAM, READ, Elementwise, Join, Linear, Outer, Reduce, Slice
from fusedlinear.network.stages.reduce import REDUCTIONS
from fusedlinear.network.twin import twin, twin_in
from fusedlinear.planning.plans import ChainStep
from support import assert_within

INPUT, CONSTANT, STAGE = range(3)  # in the order in which a network numbers its values


class Value(NamedTuple):
    kind: int
    number: int
    width: int


class Param(NamedTuple):
    """Marks an argument as a stage's parameter, where a bare Value is a read."""

    value: Value


class Draft:
    """Collects stages, and makes random tensors for them. `finish` gives (network, tensors)."""

    def __init__(self, rows=(19,), dtype=torch.float32, device="cpu", axis=-1):
        self.rows, self.dtype, self.device, self.axis = rows, dtype, device, axis
        self._made = {}

    def _add(self, kind, content, width):
        value = Value(kind, len(self._made), width)
        self._made[value] = content
        return value

    def given(self, tensor, kind=INPUT):
        """A tensor of the call, as it is."""
        return self._add(kind, tensor, tensor.shape[self.axis] if tensor.dim() >= -self.axis else 1)

    def input(self, width, rows=None, dtype=None):
        shape = list(self.rows if rows is None else rows)
        shape.insert(len(shape) + 1 + self.axis, width)
        return self.given(torch.randn(shape).to(self.device, dtype or self.dtype))

    def constant(self, tensor):
        return self.given(tensor.to(self.device, self.dtype), CONSTANT)

    def features(self, width):
        """A positive number for each feature, to be read."""
        return self.constant(torch.rand(width, *[1] * (-self.axis - 1)) + 0.5)

    def vector(self, width):
        """The same as a parameter."""
        return Param(self.constant(torch.rand(width) + 0.5))

    def number(self, value):
        """One that is passed by value."""
        return self.given(torch.tensor(value, dtype=torch.float64), CONSTANT)

    def stage(self, op, reads, params=()):
        width = op.width([each.width for each in reads], [self._made[each].shape for each in params])
        return self._add(STAGE, (op, reads, params), width)

    def linear(self, x, width, bias=True):
        weight = torch.randn(width, x.width, *[1] * (-self.axis - 1)) / math.sqrt(x.width)
        params = [weight, torch.randn(width) / 2] if bias else [weight]
        return self.stage(Linear(), [x], [self.constant(each) for each in params])

    def stacked(self, x, width, members):
        weight = self.constant(torch.randn(*members, width, x.width) / math.sqrt(x.width))
        bias = self.constant(torch.randn(*members, 1, width) / 2)
        return self.apply("add", self.stage(Linear(stacked=True), [x], [weight]), bias)

    def apply(self, name, *arguments):
        """An entry of FUNCTIONS or of REDUCTIONS."""
        markers = tuple({Value: READ, Param: PARAM}.get(type(each), each) for each in arguments)
        reads = [each for each in arguments if isinstance(each, Value)]
        params = [each.value for each in arguments if isinstance(each, Param)]
        return self.stage((Reduce if name in REDUCTIONS else Elementwise)(name, markers), reads, params)

    def layer_norm(self, x):
        return self.apply("layer_norm", x, self.vector(x.width), self.vector(x.width), 1e-5)

    def join(self, *parts):
        return self.stage(Join(), parts)

    def slice(self, x, start, stop, step=1):
        return self.stage(Slice(start, stop, step), [x])

    def outer(self, a, b):
        return self.stage(Outer(), [a, b])

    def finish(self, *outputs):
        needed = set(outputs)
        for value in reversed(self._made):
            if value in needed and value.kind == STAGE:
                needed.update(*self._made[value][1:])
        number = {value: at for at, value in enumerate(sorted(needed))}
        tensors = [self._made[value] for value in number if value.kind != STAGE]
        stages = [
            Stage(op, tuple(map(number.get, reads)), tuple(map(number.get, params)))
            for op, reads, params in (self._made[value] for value in number if value.kind == STAGE)
        ]
        inputs = sum(value.kind == INPUT for value in number)
        outputs = [number[value] for value in dict.fromkeys(outputs)]
        return Network.of(inputs, len(tensors), stages, outputs, self.axis), tensors


SMOOTH = ["tanh", "sigmoid", "silu", "gelu", "cos", "mish", "softsign", "atan"]


class RandomDraft(Draft):
    """Every kind of stage in any wiring. Each function is continuous, so a rounding never changes much."""

    def __init__(self, seed, widths, members=(), **options):
        super().__init__(**options)
        torch.manual_seed(seed)
        self._random, self._widths, self._members = random.Random(seed), widths, members
        self._values = [self.input(self._width()) for _ in range(self._random.choice([1, 1, 2, 3]))]

    def _width(self):
        return self._random.choice(self._widths)

    def _earlier(self, *widths):
        fitting = [each for each in self._values if not widths or each.width in widths]
        return self._random.choice(fitting)

    def layer(self, x, width=None):
        width = width or self._width()
        if self._members and self._random.random() < 0.7:
            return self.stacked(x, width, self._members)
        return self.linear(x, width, bias=self._random.random() < 0.8)

    def _activation(self, x):
        choices = [
            *([name] for name in SMOOTH),
            ["relu"],
            ["sin", 2.0],
            ["leaky_relu", 0.2],
            ["clamp", -0.7, None],
        ]
        name, *numbers = self._random.choice(choices)
        return self.apply(name, x, *numbers)

    def _scaled(self, x):
        other = self._random.choice([self.features(x.width), self.features(1), self.number(0.75), 1.5])
        return self.apply(self._random.choice(["mul", "add", "div"]), x, other)

    def _combined(self, x):
        return self.apply(self._random.choice(["add", "mul", "maximum"]), x, self._earlier(x.width, 1))

    def _residual(self, x):
        return self.apply("add", x, self.layer(self._activation(self.layer(x)), x.width))

    def _gated(self, x):
        if x.width % 2:
            return self.apply("mul", x, self.apply("sigmoid", self.layer(x, 1)))
        half = x.width // 2
        return self.apply("mul", self.slice(x, 0, half), self.apply("sigmoid", self.slice(x, half, x.width)))

    def _joined(self, x):
        parts = [x, *(self._earlier() for _ in range(self._random.choice([1, 1, 2])))]
        self._random.shuffle(parts)
        return self.join(*parts) if sum(each.width for each in parts) <= 3 * max(self._widths) else x

    def _sliced(self, x):
        start = self._random.randrange(x.width // 2 + 1) % x.width
        return self.slice(
            x, start, self._random.randint(start + 1, x.width), self._random.choice([1, 1, 2, 3])
        )

    def _encoded(self, x):
        few = self.slice(x, 0, min(x.width, 3))
        # The sine of an unbounded square would magnify one rounding, ours or torch's, beyond all the others.
        angles = self.outer(few, self._random.choice([self.features(4), self.apply("softsign", few)]))
        return self.join(
            few, self.apply("sin", angles, 1.0), self.apply("cos", angles), self.apply("sin", few, 3.0)
        )

    def _normalised(self, x):
        choices = [["softmax"], ["log_softmax"], ["normalize", 0.1]]
        if self.axis == -1:
            vectors = self.vector(x.width), self.vector(x.width)
            choices += [
                ["layer_norm", *vectors, 0.1],
                ["layer_norm", None, None, 0.1],
                ["rms_norm", vectors[0], 0.1],
            ]
        name, *others = self._random.choice(choices)
        return self.apply(name, x, *others)

    def _statistic(self, x):
        name, *others = self._random.choice([["mean"], ["norm"], ["amax"], ["amin"], ["var", 0]])
        statistic = self.apply(name, x, *others)
        return self._random.choice([statistic, self.apply("sub", x, statistic)])

    def grown(self, moves, layers=True):
        """(network, tensors) after so many moves, with up to three outputs."""
        choices = [self._activation, self._scaled, self._combined, self._joined, self._sliced, self._encoded]
        choices += [self._normalised, self._statistic]
        choices += [self.layer, self.layer, self._residual, self._gated] if layers else []
        for move in range(moves):
            x = self._values[-1] if self._random.random() < 0.8 else self._earlier()
            self._values.append((self.layer if layers and move == 1 else self._random.choice(choices))(x))
        last = self.layer(self._values[-1]) if layers else self._activation(self._values[-1])
        stages = [each for each in self._values if each.kind == STAGE]
        return self.finish(
            last, *self._random.sample(stages, min(self._random.choice([0, 1, 2]), len(stages)))
        )


def assert_right(network, tensors, ours=None):
    """That `ours`, by default from an ordinary call, keeps the accuracy promise."""
    with torch.no_grad():
        ours = run_network(network, tensors) if ours is None else ours
        peers = twin(network)(tensors)
        with torch.autocast(tensors[0].device.type, enabled=False):
            exact, sizes = twin_in(network, torch.float64)(tensors), magnitudes(network, tensors)
    for value, y, peer, right, size in zip(network.outputs, ours, peers, exact, sizes, strict=True):
        what = f"{network.stage(value).op} (value {value})"
        if peer.dtype == torch.bool:
            assert y.dtype == torch.bool and torch.equal(y, peer), what
        else:
            assert_within(y, peer, right, size, what)


def in_nan_buffer(tensor, offset=1):
    """The same values, with NaN before and after every line of them."""
    if not tensor.dim() or not tensor.is_floating_point():
        return tensor
    buffer = tensor.new_full([size + offset + 2 for size in tensor.shape], math.nan)
    return buffer[tuple(slice(offset, offset + size) for size in tensor.shape)].copy_(tensor)


class ChainForm(NamedTuple):
    step: ChainStep
    dtype: torch.dtype
    widths: list[int]
    rows: int


NARROW, WIDE = [1, 3, 8, 17, 32, 40], [1, 5, 24, 70, 96, 130]
CHAIN_FORMS = {
    "resident": ChainForm(ChainStep(rows=64, chunk=128, warps=4, resident=True), torch.bfloat16, NARROW, 70),
    "chunked": ChainForm(
        ChainStep(rows=64, chunk=32, warps=4, arithmetic="split"), torch.float32, NARROW, 67
    ),
    "streamed": ChainForm(
        ChainStep(rows=64, chunk=256, warps=4, streamed=32, stages=2), torch.float16, WIDE, 19
    ),
    "16-row": ChainForm(
        ChainStep(rows=16, chunk=256, warps=8, streamed=32, stages=2), torch.bfloat16, WIDE, 19
    ),
    "vector": ChainForm(
        ChainStep(rows=1, chunk=32, warps=4, arithmetic="vector", streamed=32), torch.float32, WIDE, 3
    ),
    "scalar": ChainForm(
        ChainStep(rows=512, chunk=1, warps=4, arithmetic="scalar"), torch.float32, [1, 2, 3, 5], 37
    ),
    "streamed scalar": ChainForm(
        ChainStep(rows=256, chunk=1, warps=4, arithmetic="scalar", streamed=1),
        torch.bfloat16,
        [1, 2, 4, 6],
        37,
    ),
    "collected": ChainForm(
        ChainStep(rows=64, chunk=256, warps=4, streamed=64, stages=2), torch.float16, [3, 200, 256], 19
    ),
    "rowwise": ChainForm(ChainStep(rows=32, chunk=128, warps=4, streamed=32), torch.float16, WIDE, 37),
}


def random_call(form, seed, device):
    """(step, network, tensors). Seeds take turns: dense rows, strided ones, an ensemble, a convolution."""
    step, dtype, widths, rows = CHAIN_FORMS[form]
    layouts = [{"rows": (rows,)}] * 2 + [
        {"rows": (2, rows), "members": (2,)},
        {"rows": (2, rows), "axis": -2},
    ]
    own_seed = zlib.crc32(f"{form} {seed}".encode())
    draft = RandomDraft(own_seed, widths, dtype=dtype, device=device, **layouts[seed % 4])
    network, tensors = draft.grown(8, layers=form != "rowwise")
    return step, network, list(map(in_nan_buffer, tensors)) if seed % 4 == 1 else tensors
