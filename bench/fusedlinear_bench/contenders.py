"""The library and its peers, each as a callable of no arguments over a workload's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedlinear as fl
from fusedlinear.measuring.devices import Call, Cpu, Cuda
from fusedlinear.runtime.private import addmm_activation
from fusedlinear_bench.cases import Case
from fusedlinear_bench.workload import Gated, Workload, copied

OUR_NAMES = OURS, OURS_CAPTURED = "fused", "fused-graph"
CAPTURED = ("graph", OURS_CAPTURED)
COMPILED = ("compile-plain", "compile-graphs", "compile-tma", "compile-tma-graphs")
PEERS = ("eager", "cublaslt", "compile", "graph", *COMPILED)
# What each speed-up is taken against: the fastest of these.
RIVALS = {"eager": ("eager",), "best": ("eager", "cublaslt", *COMPILED), "compile": COMPILED}
# These replay a CUDA graph, so they cannot be captured again, and a pool hides the memory that they use.
REPLAYED = (*CAPTURED, "compile-graphs", "compile-tma-graphs")


def default_peers(device: Cpu, quick: bool) -> list[str]:
    peers = ["eager", "cublaslt", "graph"] if device.kind == "cuda" else ["eager"]
    return peers if quick else [*peers, "compile"]


def lineup(peers: Collection[str], device: Cpu) -> list[str]:
    """The contenders that `peers` asks for. Eager always runs: every result is checked against it."""
    names = ["eager", OURS]
    for peer in peers:
        if peer == "compile":
            names += [name for name in COMPILED if not _lacking(name, device)]
        else:
            names += [peer, OURS_CAPTURED] if peer == "graph" else [peer]
    return list(dict.fromkeys(names))


def _lacking(name: str, device: Cpu) -> str | None:
    if name in REPLAYED and device.kind != "cuda":
        return "needs CUDA"
    return "needs a GPU with TMA" if "tma" in name and not device.has_tma else None


def _epilogues(device: Cpu) -> tuple[str, ...]:
    return ("relu", "gelu_tanh") if device.kind == "cuda" else ("relu",)


def unfit(name: str, case: Case, device: Cpu) -> str | None:
    """Why this contender cannot run this case here, or None."""
    if name == "cublaslt":
        if case.train:
            return "has no backward"
        if case.model or case.gated or not any(each.name in _epilogues(device) for each in case.activations):
            return "does not compute this function"
    return _lacking(name, device)


class FusedGated(nn.Module):
    def __init__(self, plain: Gated, case: Case) -> None:
        super().__init__()
        layers = [plain.gate, plain.up, *plain.rest[:1]]
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        self.gated: tuple[Any, ...] = (*weights[:2], *biases[:2], case.activations[0])
        self.down: tuple[Any, ...] = (*weights[2:], *biases[2:], case.activations[-1])
        self.has_down = len(layers) == 3

    def forward(self, x: Tensor) -> Tensor:
        x = fl.gated_linear(x, *self.gated)
        return fl.mlp(x, self.down[:1], self.down[1:2], None, self.down[2]) if self.has_down else x


def fused(workload: Workload) -> nn.Module:
    """The library's form of the workload, holding the same Parameter objects."""
    case, plain = workload.case, workload.model
    if case.model:
        return fl.fuse(copied(plain, shared=[*plain.parameters(), *plain.buffers()]))
    if isinstance(plain, Gated):
        return FusedGated(plain, case)
    *hidden, last = case.activations
    module: nn.Module
    if hidden or not last.kind.elementwise:
        module = fl.FusedMLP(case.widths, hidden, last, case.bias, "meta")
    else:
        module = fl.FusedLinear(case.widths[0], case.widths[1], case.bias, "meta", activation=last)
        plain = plain.get_submodule("0")
    module.load_state_dict(plain.state_dict(keep_vars=True), assign=True)
    return module


def _cublaslt(workload: Workload, device: Cpu) -> Callable[[Tensor], Tensor]:
    layers = []
    pairs = workload.case.spec.pairs(list(workload.model.parameters()))
    for (weight, bias), activation in zip(pairs, workload.case.activations, strict=True):
        joined = activation.name in _epilogues(device)
        zeros = weight.new_zeros(len(weight)) if joined else None  # the op insists on a bias
        layers.append((weight, zeros if bias is None else bias, activation, joined))

    def forward(x: Tensor) -> Tensor:
        for weight, bias, activation, joined in layers:
            if joined and bias is not None:
                x = addmm_activation(bias, x, weight, activation.name != "relu")
            else:
                x = activation.apply(F.linear(x, weight, bias))
        return x

    return forward


def compile_options(name: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options  # slow to import

    return {
        **list_mode_options("max-autotune" if name in REPLAYED else "max-autotune-no-cudagraphs"),
        "triton.enable_persistent_tma_matmul": "tma" in name,
        # These two only silence the autotuner's tables.
        "max_autotune_report_choices_stats": False,
        "autotune_num_choices_displayed": 0,
    }


@contextmanager
def compiling(device: Cpu) -> Iterator[None]:
    """Dynamo as in a fresh process, and raising where it would fall back to eager unannounced."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    torch.compiler.reset()
    # On a CPU, max-autotune has no matmul of its own to offer unless the weights are frozen.
    with (
        dynamo.patch(fail_on_recompile_limit_hit=True, suppress_errors=False),
        inductor.patch(freezing=device.kind != "cuda" and not torch.is_grad_enabled()),
    ):
        yield


def make(name: str, workload: Workload, device: Cpu) -> Call:
    forward: Callable[..., Any] = workload.model
    if name in OUR_NAMES:
        forward = fused(workload)
    elif name == "cublaslt":
        forward = _cublaslt(workload, device)
    elif name in COMPILED:
        forward = torch.compile(workload.model, dynamic=False, options=compile_options(name))
    call = workload.call(forward)
    return device.captured(call) if isinstance(device, Cuda) and name in CAPTURED else call
