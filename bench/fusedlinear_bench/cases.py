"""What one row of a benchmark computes."""

from __future__ import annotations

from dataclasses import dataclass

from fusedlinear.activations import TABLE, Activation
from fusedlinear.network.chain import Chain

DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
MODES = ("infer", "train")
BUILT_IN = "fusedlinear_bench.models:"
RESEARCH = "research/"  # before a name in research_models.MODELS; no module's name has a slash


def activation_of(text: str) -> Activation:
    """The activation that `name` or `name:scalar` stands for."""
    name, *given = text.split(":")
    defaults = list(TABLE[name].scalars.values())
    return Activation(name, (*map(float, given), *defaults[len(given) :]))


@dataclass(frozen=True)
class Case:
    """A layer (two widths), an MLP (more), a gated layer with an optional layer after it, or a model."""

    rows: int
    widths: tuple[int, ...] = ()
    activation: str = "relu"  # after a single layer, between an MLP's layers, or on the gate
    output_activation: str = "identity"  # after an MLP's last layer
    dtype: str = "float32"
    mode: str = "infer"
    bias: bool = True
    gated: bool = False
    model: str | None = None  # package.module:factory or research/name; it stands in for the widths
    input_shape: tuple[int, ...] = ()  # of one row of the model's input
    vocab: int | None = None  # the model takes token ids below this

    @property
    def train(self) -> bool:
        return self.mode == "train"

    @property
    def research_name(self) -> str | None:
        """Of a research model, which makes its own inputs."""
        return self.model.removeprefix(RESEARCH) if self.model and self.model.startswith(RESEARCH) else None

    @property
    def activations(self) -> tuple[Activation, ...]:
        """One for each step from a width to the next."""
        hidden = len(self.widths) - 2
        names = [self.activation] * hidden + [self.output_activation] if hidden else [self.activation]
        return tuple(map(activation_of, names))

    @property
    def spec(self) -> Chain:
        """The library's description of the call; of the first of the two calls in a gated block."""
        activations = (self.activations[0], activation_of("identity")) if self.gated else self.activations
        return Chain(activations, (self.bias,) * len(activations), self.gated)

    @property
    def workload(self) -> str:
        """Everything but the row count, in a few words."""
        if self.research_name:
            words = [self.research_name]
        elif self.model:
            words = [self.model.removeprefix(BUILT_IN), "x".join(map(str, self.input_shape))]
            words += [f"vocab {self.vocab}"] * bool(self.vocab)
        else:
            last = "" if self.output_activation == "identity" else f">{self.output_activation}"
            words = ["-".join(map(str, self.widths)), *["gated"] * self.gated, self.activation + last]
            words += ["no-bias"] * (not self.bias)
        return " ".join([*words, DTYPES.get(self.dtype, self.dtype), *["train"] * self.train])

    def __str__(self) -> str:
        return f"{self.workload}, {self.rows} row{'s' * (self.rows != 1)}"
