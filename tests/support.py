"""Random calls, and the accuracy promise as assertions."""

import math
import subprocess
import sys
from itertools import compress, pairwise
from os import environ, pathsep
from pathlib import Path

import torch
import torch.nn.functional as F

import fusedlinear as fl
from fusedlinear import accuracy
from fusedlinear.activations import TABLE, resolve
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.planning import planner, plans
from fusedlinear.runtime.forward import Builder, chosen_plan
from fusedlinear.runtime.problems import problem_of
from fusedlinear.runtime.support import kernel_device

ROOT = Path(__file__).parent.parent
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
ELEMENTWISE = [name for name, kind in TABLE.items() if kind.elementwise]

# Written apart from the library's table, so that a wrong entry there shows.
PLAIN = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "softplus": F.softplus,
    "sin": lambda z, frequency: torch.sin(frequency * z),
    "step": lambda z: (
        torch.where(z.isnan(), z.detach(), (z >= 0).to(z.dtype)) + z.nan_to_num(0, 0, 0).sign() * 0
    ),
    "softmax": lambda z: z.softmax(-1),
    "log_softmax": lambda z: z.log_softmax(-1),
}


def interpreted():
    """Whether kernels run in Triton's interpreter. On a GPU and in the emulator they are compiled."""
    return environ.get("TRITON_INTERPRET") == "1"


def plain(spec, x, params):
    """What nn.Linear and torch's activations give."""
    results = []
    for (weight, bias), activation in zip(spec.pairs(params), spec.activations, strict=True):
        z = F.linear(results[-1] if results and not spec.gated else x, weight, bias)
        results.append(PLAIN[activation.name](z, *activation.scalars))
    return results[0] * results[1] if spec.gated else results[-1]


def fused(spec, x, params):
    """The same through the public function that fits."""
    weights, biases = zip(*spec.pairs(params), strict=True)
    *hidden, last = spec.activations
    if spec.gated:
        return fl.gated_linear(x, *weights, *biases, hidden[0])
    if not hidden and last.kind.elementwise:
        return fl.linear(x, weights[0], biases[0], last)
    return fl.mlp(x, weights, biases, hidden, last)


def make(
    widths, rows=37, activation="relu", dtype=torch.float32, device="cpu", output=None, bias=True, gated=False
):
    """(spec, x, params) with sums near 1. `rows` may be a leading shape."""
    shapes = [widths, widths] if gated else list(pairwise(widths))
    names = activation if isinstance(activation, list) else [activation] * max(len(shapes) - 1, 1)
    activations = tuple(resolve(name, output=True) for name in [*names, output][: len(shapes)])
    biased = tuple(bias) if isinstance(bias, list) else (bias,) * len(shapes)
    params = []
    for (k, n), each, flag in zip(shapes, activations, biased, strict=True):
        params += [torch.randn(n, k) / math.sqrt(max(k, 1)) / each.gain] + [
            torch.randn(n) / 2 / each.gain
        ] * flag
    x = torch.randn(*(rows if isinstance(rows, tuple) else (rows,)), widths[0])
    return (
        Chain(activations, biased, gated),
        x.to(device, dtype),
        [param.to(device, dtype) for param in params],
    )


def clear_rows(spec, x, params, names):
    """Which rows keep every sum off the kinks of the `names`d activations, with a last axis of 1."""
    margin = min(2 * torch.finfo(x.dtype).eps, 0.004) + 1e-5
    state, clear = x.detach().double(), torch.ones_like(x[..., :1], dtype=torch.bool)
    for (weight, bias), activation in list(zip(spec.pairs(params), spec.activations, strict=True))[
        : spec.depth
    ]:
        z = F.linear(state, weight.double(), None if bias is None else bias.double())
        if activation.name in names:
            clear &= (z.abs() > margin).all(-1, keepdim=True)
        state = activation.apply(z)
    return clear


def assert_within(ours, peer, exact, magnitude=0.0, what="result"):
    fault = accuracy.violation(ours, peer, exact, magnitude)
    assert fault is None, f"{what}: {fault}"


def assert_accurate(spec, x, params, ours=None):
    with torch.no_grad():
        ours = fused(spec, x, params) if ours is None else ours
        peer, exact = plain(spec, x, params), plain(spec, x.double(), [param.double() for param in params])
        if any(each.name == "step" for each in spec.activations[:-1]) or x.dtype != torch.float64:
            clear = clear_rows(spec, x, params, ["step"])
            ours, peer, exact = (torch.where(clear, value, 0) for value in (ours, peer, exact))
    assert_within(ours, peer, exact, accuracy.magnitude(spec, x, params))


def gradients(function, spec, tensors, grad, wanted=None):
    wanted = wanted or [True] * len(tensors)
    leaves = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(tensors, wanted, strict=True)]
    y = function(spec, leaves[0], leaves[1:])
    return y, torch.autograd.grad(y, [leaf for leaf in leaves if leaf.requires_grad], grad)


def _summed_terms(spec, tensors, grad):
    """The gradients of the same layers with no activations, and with every term made positive."""
    linear = spec._replace(activations=(resolve(None),) * len(spec.activations))
    gain = math.prod(each.gain for each in spec.activations)
    return gradients(plain, linear, [tensor.abs() for tensor in tensors], gain * grad.abs())[1]


def gradient_magnitudes(spec, x, params, grad):
    """The size of what each gradient's accumulator adds up: `accuracy.magnitude`, for the backward pass.

    Each layer is taken alone, with its true input and output gradient, so the bound does not grow with depth.
    In float64 torch is the reference, and its error cannot stand for that of the other layers.
    """
    carries = x.dtype == torch.float64
    x, grad, *params = (tensor.detach().double() for tensor in (x, grad, *params))
    if carries:
        return _summed_terms(spec, [x, *params], grad)
    layers, states = [spec.section(at, at + 1) for at in range(spec.depth)], [x.requires_grad_()]
    for layer, where in layers:
        states.append(plain(layer, states[-1], params[where]))
    grads = torch.autograd.grad(states[-1], states[1:], grad)
    sizes = [
        _summed_terms(layer, [state, *params[where]], state_grad)
        for (layer, where), state, state_grad in zip(layers, states[:-1], grads, strict=True)
    ]
    return [sizes[0][0], *(size for each in sizes for size in each[1:])]


def assert_gradients_accurate(spec, x, params, wanted=None, grad=None, function=fused):
    tensors, wanted = [x, *params], wanted or [True] * (1 + len(params))
    if grad is None:
        clear = clear_rows(spec, x, params, [name for name, kind in TABLE.items() if kind.kinked])
        grad = torch.randn_like(plain(spec, x, params)) * clear
    y, ours = gradients(function, spec, tensors, grad, wanted)
    assert_accurate(spec, x, params, y.detach())
    peer = gradients(plain, spec, tensors, grad, wanted)[1]
    exact = gradients(plain, spec, [tensor.double() for tensor in tensors], grad.double(), wanted)[1]
    sizes = compress(gradient_magnitudes(spec, x, params, grad), wanted)
    for index, values in enumerate(zip(ours, peer, exact, sizes, strict=True)):
        assert_within(*values, what=f"gradient {index}")


def device_facts(device):
    """Of the GPU that runs the kernels, whether it is real, emulated or the interpreter's stand-in."""
    return kernel_device("triton", [torch.ones(1, device=device)])


def planned(spec, x, params, facts):
    """The text of the plan that the `triton` backend would take on that GPU. Nothing is compiled."""
    problem = problem_for(spec, x, params)
    return plans.describe(problem, chosen_plan("triton", problem, facts))


def problem_for(spec, x, params, keep_sums=False):
    return problem_of(network_of(spec, keep_sums), [x, *params])


def run_step(step, network, tensors, multiprocessors=None):
    """The outputs of a pinned step. Few `multiprocessors` make persistent programs take several tiles."""
    facts, problem = kernel_device("triton", tensors), problem_of(network, tensors)
    facts = facts._replace(multiprocessors=multiprocessors or facts.multiprocessors)
    builder = Builder(facts, planner.Limits(kernels_only=True), steps_down=0)
    return builder.route(problem, plans.whole(problem, step), tensors).run(tensors)


def run_plan(plan, spec, x, params, multiprocessors=None, keep_sums=False):
    """(output, *sums) of a chain by the one step in `plan`."""
    (step,) = plan
    return run_step(step, network_of(spec, keep_sums), [x, *params], multiprocessors)


def python(*arguments, cwd=None, check=True, **variables):
    """Run Python on this checkout in a process of its own. A variable given as None is unset."""
    path = pathsep.join(str(ROOT / folder) for folder in (".", "kernels", "bench", "tests"))
    env = {
        name: value
        for name, value in {**environ, "PYTHONPATH": path, **variables}.items()
        if value is not None
    }
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=env, cwd=cwd, text=True, capture_output=True
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done
