"""torch's own modules as stages, read from their attributes with no tracing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlinear.conversion.notes import HAS_A_HOOK
from fusedlinear.conversion.private import hook_tables
from fusedlinear.conversion.terms import assemble
from fusedlinear.network.activations import Sine
from fusedlinear.network.graph import Network
from fusedlinear.network.stages import SPELLINGS, Linear
from fusedlinear.network.stages.spelling import Operand, Term

_CONVOLUTION = ("weight", "bias", "stride", "padding", "dilation", "groups")
_BATCH_NORM = ("F.batch_norm", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
DROPOUTS: dict[type, str] = {
    nn.Dropout: "dropout",
    nn.Dropout1d: "dropout1d",
    nn.Dropout2d: "dropout2d",
    nn.Dropout3d: "dropout3d",
    nn.AlphaDropout: "alpha_dropout",
    nn.FeatureAlphaDropout: "feature_alpha_dropout",
}
LAYERS: dict[type, tuple[str, ...]] = {
    nn.Linear: ("linear", "weight", "bias"),
    nn.Conv1d: ("conv1d", *_CONVOLUTION),
    nn.Conv2d: ("conv2d", *_CONVOLUTION),
    nn.Conv3d: ("conv3d", *_CONVOLUTION),
}
# The spelling that each class's forward calls, and the attributes that it passes after its input.
MODULES: dict[type, tuple[str, ...]] = {
    **LAYERS,
    **{cls: (name, "p", "training") for cls, name in DROPOUTS.items()},
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _BATCH_NORM),
    **dict.fromkeys((nn.Hardtanh, nn.ReLU6), ("hardtanh", "min_val", "max_val")),
    nn.LayerNorm: ("layer_norm", "normalized_shape", "weight", "bias", "eps"),
    nn.RMSNorm: ("rms_norm", "normalized_shape", "weight", "eps"),
    nn.Softmax: ("softmax", "dim"),
    nn.LogSoftmax: ("log_softmax", "dim"),
    nn.GLU: ("glu", "dim"),
    nn.PReLU: ("prelu", "weight"),
    nn.CELU: ("celu", "alpha"),
    nn.ELU: ("elu", "alpha"),
    nn.GELU: ("gelu", "approximate"),
    nn.Hardshrink: ("hardshrink", "lambd"),
    nn.Hardsigmoid: ("hardsigmoid",),
    nn.Hardswish: ("hardswish",),
    nn.Identity: ("identity",),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.LogSigmoid: ("logsigmoid",),
    nn.Mish: ("mish",),
    nn.ReLU: ("relu",),
    nn.RReLU: ("rrelu", "lower", "upper", "training"),
    nn.SELU: ("selu",),
    nn.Sigmoid: ("sigmoid",),
    nn.SiLU: ("silu",),
    nn.Softplus: ("softplus", "beta", "threshold"),
    nn.Softshrink: ("softshrink", "lambd"),
    nn.Softsign: ("softsign",),
    nn.Tanh: ("tanh",),
    nn.Tanhshrink: ("tanhshrink",),
    nn.Threshold: ("threshold", "threshold", "value"),
    Sine: ("Sine.sin", "frequency"),
}
TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")
_RANKS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
_UNKNOWN = "unknown"  # stands for a size that only a call will show
ANY_RANK = 5  # stands for the rank where nothing depends on it; enough for a Conv3d


def obstacle(module: nn.Module) -> str | None:
    """Why a module of a stock class has to be called, or None."""
    if any(hook_tables(module)):
        return HAS_A_HOOK
    return "its forward has been replaced" if "forward" in vars(module).keys() else None  # noqa: SIM118


class Held(NamedTuple):
    """A tensor among a module's attributes."""

    name: str
    shape: tuple[int, ...]


class Reading(NamedTuple):
    """The call that a module makes. It holds no tensor."""

    spelling: str
    arguments: tuple[Any, ...] = ()
    in_place: bool = False
    ranks: tuple[int, ...] = ()  # the only ones that the module accepts, if it checks

    @property
    def function(self) -> str:
        return self.spelling.rpartition(".")[2]

    @property
    def depends_on_input(self) -> bool:
        """Whether its stages depend on the input's rank or dtype, or on a width."""
        if self.function in ("softmax", "log_softmax"):
            return self.arguments != (-1,)
        return self.function in ("batch_norm", "prelu", "glu", "rms_norm")


def read(module: nn.Module) -> Reading | None:
    """None for a module that is not stock, or that has to be called."""
    if type(module) not in MODULES or obstacle(module):
        return None
    spelling, *names = MODULES[type(module)]
    arguments = []
    for name in names:
        value = getattr(module, name)
        if name in TENSOR_NAMES and isinstance(value, Tensor):
            value = Held(name, tuple(value.shape))
        elif value is not None and (name in TENSOR_NAMES or not isinstance(value, (int, float, str, tuple))):
            return None  # such as a learned slope
        arguments.append(value)
    in_place = bool(vars(module).get("inplace")) and type(module) not in DROPOUTS
    return Reading(spelling, tuple(arguments), in_place, _RANKS.get(type(module), ()))


def term_for(reading: Reading, position: int, x: Operand) -> tuple[Term, Operand] | None:
    """The stages of the module at `position`, and their result. Its tensors are named (position, name)."""
    if reading.ranks and x.rank not in reading.ranks:
        return None
    arguments: list[Any] = [
        Operand((position, each.name), each.shape, x.dtype, is_weight=True) if type(each) is Held else each
        for each in reading.arguments
    ]
    shape = list(x.shape)
    if reading.function == "glu":
        if torch.is_grad_enabled():  # torch's own takes fewer operations to train than its stages would
            return None
        if (axis := x.axis(arguments[0])) is None or not isinstance(shape[axis], int) or shape[axis] % 2:
            return None
        shape[axis] //= 2
    term = SPELLINGS[reading.spelling](replace(x, shape=tuple(shape)), x, *arguments)
    if not isinstance(term, Term) or x.rank < -(term.axis or 0):
        return None
    # Track (input width, output width): the twin does not check a norm's `normalized_shape`.
    widths = None
    if isinstance(term.op, Linear):
        widths = term.params[0].shape[1::-1]
    elif reading.function in ("layer_norm", "rms_norm"):
        widths = arguments[0] * 2
    if widths is not None and term.axis is not None:
        if shape[term.axis] not in (widths[0], _UNKNOWN):
            return None
        shape[term.axis] = widths[1]
    return term, replace(x, source=position, shape=tuple(shape))


def unknown_input(rank: int, dtype: torch.dtype) -> Operand:
    return Operand("input", (_UNKNOWN,) * rank, dtype)


def network_for(terms: dict[int, Term]) -> tuple[Network, list[tuple[int, str]]]:
    """The network whose result is the last term's, and (position, name) of each tensor after its input."""
    axis = next(term.axis for term in terms.values() if term.axis is not None)
    network, operands = assemble(terms, [max(terms)], axis, lambda read: not read.is_weight)
    sources: Any = [each.source for each in operands[1:]]
    return network, sources


def cut(readings: Sequence[Reading], rank: int, dtype: torch.dtype) -> Iterator[dict[int, Term]]:
    """Each longest run of modules whose features lie along one axis, as terms by position."""
    terms: dict[int, Term] = {}
    x = unknown_input(rank, dtype)
    for position, reading in enumerate(readings):
        found = term_for(reading, position, x)
        axes = {term.axis for term in terms.values()} - {None}
        if terms and (found is None or (axes and found[0].axis not in (*axes, None))):
            yield terms
            terms = {}
        overwrites_input = reading.in_place and not any(term.op for term in terms.values())
        if found is None or overwrites_input:
            terms, x = {}, unknown_input(rank, dtype)
        else:
            terms[position], x = found
    if terms:
        yield terms
