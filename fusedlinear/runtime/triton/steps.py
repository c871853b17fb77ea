"""Kernel runners as routes: on the right device, checked before their first use, retired if they fail."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlinear.network.activations import TABLE, Activation
from fusedlinear.network.chain import Chain
from fusedlinear.planning.plans import BackwardPlan, ChainStep, LayerStep, describe_step
from fusedlinear.planning.problem import Device, Layout, Problem
from fusedlinear.runtime import torch_ops
from fusedlinear.runtime.problems import torch_dtype
from fusedlinear.runtime.routes import Route
from fusedlinear.runtime.settings import setting_up, warn_once
from fusedlinear.runtime.triton import self_check, stand_ins
from fusedlinear.runtime.triton.chain import ChainRunner
from fusedlinear.runtime.triton.chain_backward import ChainBackwardRunner
from fusedlinear.runtime.triton.check_inputs import Inputs, coarse_dtype
from fusedlinear.runtime.triton.derivative import DerivativeRunner
from fusedlinear.runtime.triton.driver import VERSION, KernelError, on_device
from fusedlinear.runtime.triton.layer import LayerRunner
from fusedlinear.runtime.triton.random_tensors import Random, laid_out

# What each check found: None, or how the variant was wrong.
verdicts: dict[Hashable, str | None] = {}

KINKED = tuple(name for name, kind in TABLE.items() if kind.kinked)


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _guarded(
    runner: Callable[..., Any],
    fallback: Callable[..., Any] | None,
    check: partial[str | None],
    text: str,
    facts: Device,
    device: torch.device,
    variant: Hashable = None,
) -> Route:
    """A route that runs `check` before its first call, and switches to `fallback` if the kernel fails.

    With no `fallback`, a failure raises. Verdicts are cached by `variant`, or else by `check`'s arguments.
    """
    description = ("triton", text)
    serve: Callable[..., Any]
    key = (check.func, variant or check.args)

    def on_its_device(*arguments: Any) -> Any:
        if torch.cuda.current_device() == device.index:
            return runner(*arguments)
        with on_device(device):
            return runner(*arguments)

    def first(*arguments: Any) -> Any:
        nonlocal serve, description
        try:
            with on_device(device):
                if os.environ.get("FUSEDLINEAR_SELF_CHECK") != "0":
                    if key not in verdicts:
                        if _capturing(device):  # the check would have to wait for the GPU
                            if fallback is None:
                                raise KernelError(
                                    "its first call is inside a CUDA graph capture; call it once before"
                                )
                            return fallback(*arguments)
                        with setting_up(), torch.no_grad(), torch.autocast(device.type, enabled=False):
                            verdicts[key] = check()
                    if verdicts[key] is not None:
                        raise KernelError(f"its self-check found {verdicts[key]}")
                result = runner(*arguments)
        except KernelError as error:
            where = f"on {facts.name} with Triton {VERSION} and torch {torch.__version__}"
            message = f"the kernel ({text}) cannot be used {where}: {error}"
            if fallback is None:
                raise KernelError(message) from error
            warn_once(f"{message}. Torch ops take its place.", topic=str(key))
            serve, description = fallback, ("torch", f"retired {text}: {error}")
        else:
            serve = on_its_device if device.type == "cuda" and torch.cuda.device_count() > 1 else runner
            return result
        return fallback(*arguments)

    serve = first
    return Route(lambda *arguments: serve(*arguments), lambda: description)


def _with_one_multiprocessor(facts: Device) -> Device:
    """With one multiprocessor, persistent programs walk over several tiles of even a small input."""
    return facts._replace(multiprocessors=1)


def _check_rows(tile_rows: int) -> int:
    """More tiles than one multiprocessor holds at once, and a ragged last one."""
    return 13 * tile_rows + 3


def forward_runner(problem: Problem, step: LayerStep | ChainStep, facts: Device) -> LayerRunner | ChainRunner:
    return (
        LayerRunner(problem, step, facts)
        if isinstance(step, LayerStep)
        else ChainRunner(problem, step, facts)
    )


def spilled_bytes(runner: Any, tensors: Sequence[Tensor]) -> float:
    """The bytes that each thread of a chain's kernel spills. Infinite if it does not fit the GPU at all."""
    try:
        with on_device(tensors[0].device):
            return runner.spilled_bytes(tensors)
    except KernelError as error:
        return math.inf if error.lacks_resources else 0  # any other failure is reported by the first call


def _check_forward(
    problem: Problem, step: LayerStep | ChainStep, facts: Device, device: torch.device
) -> str | None:
    samples = ((tensors,) for tensors in Inputs(Random(device), problem, kinked=()).samples())
    runner = stand_ins.as_matrices(problem, forward_runner(problem, step, _with_one_multiprocessor(facts)))
    return self_check.mismatch(
        runner, stand_ins.forward_twin(problem), samples, torch.float64, coarse_dtype(problem)
    )


def forward_route(
    runner: LayerRunner | ChainRunner,
    problem: Problem,
    step: LayerStep | ChainStep,
    facts: Device,
    device: torch.device,
    fallback: Callable[..., Sequence[Tensor]] | None,
) -> Route:
    if isinstance(step, LayerStep):
        small = stand_ins.small_problem(problem, (2 * step.m + 3 if step.m > 1 else 3), narrow=True)
    else:
        small = stand_ins.small_problem(problem, _check_rows(step.rows), narrow=False)
    # Networks that differ only in their numbers share a kernel, and so a verdict.
    variant = (
        runner.source,
        small.layouts,
        small.widths,
        small.dtypes,
        small.shape,
        small.order,
        step,
        facts,
        device,
    )
    check = partial(_check_forward, small, step, facts, device)
    return _guarded(runner, fallback, check, describe_step(problem, step), facts, device, variant)


def _check_derivative(
    activation: Activation,
    n: int,
    grad: Layout,
    wanted: tuple[bool, ...],
    facts: Device,
    device: torch.device,
) -> str | None:
    random, rows, dtype = Random(device), _check_rows(32), torch_dtype(grad.dtype)

    def samples() -> Iterator[tuple[Tensor, list[Tensor]]]:
        dense, branches = Layout(grad.dtype, (n, 1)), len(wanted) // 2
        while True:
            saved = [laid_out(random.normal(rows, n), dense) for _ in range(branches)]
            yield random.gradient(grad, rows, n), saved

    runner = DerivativeRunner(activation, n, grad, wanted, _with_one_multiprocessor(facts))
    twin = partial(torch_ops.layer_derivative, activation, wanted)
    return self_check.mismatch(runner, twin, samples(), dtype, dtype)


def derivative_route(
    activation: Activation,
    n: int,
    grad: Layout,
    wanted: tuple[bool, ...],
    facts: Device,
    device: torch.device,
    strict: bool,
) -> Route:
    narrow = stand_ins.small_width(n)
    small = stand_ins.small_layout(grad, (_check_rows(32), narrow), n)
    check = partial(_check_derivative, activation, narrow, small, wanted, facts, device)
    fallback = None if strict else partial(torch_ops.layer_derivative, activation, wanted)
    runner = DerivativeRunner(activation, n, grad, wanted, facts)
    variant = (activation.name, narrow, small, wanted, facts, device, grad.dtype == "float64" and activation)
    return _guarded(runner, fallback, check, f"{activation} derivative", facts, device, variant)


def _check_chain_backward(
    chain: Chain,
    problem: Problem,
    plan: BackwardPlan,
    grad: Layout,
    wanted: tuple[bool, ...],
    facts: Device,
    device: torch.device,
) -> str | None:
    random, n = Random(device), problem.products[-1].outputs
    inputs = Inputs(random, problem, KINKED)
    samples = ((random.gradient(grad, problem.rows, n), x, params) for x, *params in inputs.samples())
    runner = ChainBackwardRunner(chain, problem, plan, _with_one_multiprocessor(facts), grad, wanted)
    twin = partial(torch_ops.chain_gradients, chain, wanted)
    return self_check.mismatch(runner, twin, samples, torch_dtype(problem.dtype), coarse_dtype(problem))


def chain_backward_route(
    chain: Chain,
    problem: Problem,
    plan: BackwardPlan,
    grad: Layout,
    wanted: tuple[bool, ...],
    facts: Device,
    device: torch.device,
    strict: bool,
) -> Route:
    rows, n = _check_rows(plan.rows), problem.products[-1].outputs
    small = stand_ins.small_problem(problem, rows, narrow=False)
    small_grad = stand_ins.small_layout(grad, (rows, n), n)
    check = partial(_check_chain_backward, chain, small, plan, small_grad, wanted, facts, device)
    fallback = None if strict else partial(torch_ops.chain_gradients, chain, wanted)
    return _guarded(
        ChainBackwardRunner(chain, problem, plan, facts, grad, wanted),
        fallback,
        check,
        str(plan),
        facts,
        device,
    )
