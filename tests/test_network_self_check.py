"""The self-check on general networks runs the kernel of the call, and fails it only if it is wrong."""

import pytest
import torch

from fusedlinear.planning.plans import ChainStep, LayerStep
from fusedlinear.runtime.problems import dtype_name
from networks import CONSTANT, Draft, in_nan_buffer, random_call
from support import interpreted, run_step

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
CHAIN, LAYER = ChainStep(rows=16, chunk=32, warps=4), LayerStep(m=16, n=64, k=32, warps=4, stages=2)
pytestmark = pytest.mark.usefixtures("self_check_on")


def _specialisation(argument):
    """All that Triton compiles into a kernel of one of its arguments."""
    if isinstance(argument, tuple):
        return tuple(map(_specialisation, argument))
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if type(argument) is int:
        return argument == 1, argument % 16 == 0
    return float if type(argument) is float else repr(getattr(argument, "value", argument))


@pytest.fixture
def variants(kernels, monkeypatch):
    """What identifies the machine code of each kernel that is prepared from here on."""
    from fusedlinear.runtime.triton.driver import Kernel

    found, launch, keep = [], Kernel._first_launch, Kernel._keep

    def note_arguments(kernel, grid_x, grid_y, arguments):
        named = zip(kernel._function.arg_names, arguments, strict=True)
        special = [each for name, each in named if name not in ("rows", "programs", "splits")]
        found.append((id(kernel._function), _specialisation(tuple(special))))
        launch(kernel, grid_x, grid_y, arguments)

    def note_hash(kernel, compiled, run):
        found.append(compiled.hash)
        keep(kernel, compiled, run)

    monkeypatch.setattr(
        Kernel, *(("_first_launch", note_arguments) if interpreted() else ("_keep", note_hash))
    )
    return found


def _assert_checked_itself(variants, step, network, tensors):
    run_step(step, network, tensors)
    assert len(variants) == 2 and variants[0] == variants[1]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", ["resident", "streamed", "vector", "rowwise"])
def test_a_random_network_passes(kernels, variants, form, seed):
    _assert_checked_itself(variants, *random_call(form, seed, kernels.device))


def _random(draft, *shape):
    return torch.randn(shape).to(draft.device, draft.dtype)


INPUTS = {
    "dense": lambda draft: _random(draft, 40, 8),
    "transposed": lambda draft: _random(draft, 8, 48).T,
    "one row": lambda draft: _random(draft, 1, 8),
    "expanded": lambda draft: _random(draft, 1, 8).expand(9, 8),
    "in a buffer": lambda draft: in_nan_buffer(_random(draft, 9, 8)),
    "members": lambda draft: _random(draft, 5, 16, 8),
    "members last": lambda draft: _random(draft, 16, 8, 5).movedim(-1, 0),
    "channels first": lambda draft: _random(draft, 2, 8, 4, 4),
    "many small images": lambda draft: _random(draft, 20, 8, 3, 1),
    "channels last": lambda draft: _random(draft, 2, 4, 4, 8).movedim(-1, 1),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.emulated] * ("last" in kind)) for kind in INPUTS]
)
@pytest.mark.parametrize(
    ("step", "width"), [(CHAIN, 8), (LAYER, 8), (LAYER, 600)], ids=["chain", "layer", "wide"]
)
def test_the_stand_in_compiles_to_the_kernel_of_the_call(kernels, variants, step, width, kind):
    draft = Draft(dtype=f16, device=kernels.device)
    tensor = INPUTS[kind](draft)
    draft.axis = -3 if tensor.dim() == 4 else -1

    def strided(width):
        return draft.given(_random(draft, width, *[1] * (-draft.axis - 1), 48)[..., 0], CONSTANT)

    x = draft.apply("mul", draft.given(tensor), strided(8))
    y = draft.stacked(x, width, (5,)) if "members" in kind else draft.linear(x, width)
    y = draft.apply("mul", draft.apply("add", y, x) if width == 8 else y, strided(width))
    _assert_checked_itself(variants, step, *draft.finish(y))


# Each has jumps, poles, overflow, or no value for half of its inputs.
AWKWARD = {
    "floor": lambda draft, x: draft.apply("floor", draft.apply("mul", x, 4.0)),
    "sign": lambda draft, x: draft.apply("sign", x),
    "mask": lambda draft, x: draft.apply("where", draft.apply("gt", x, draft.features(x.width)), x, -3.0),
    "given mask": lambda draft, x: draft.apply("where", draft.input(x.width, dtype=torch.bool), x, 0.5),
    "threshold": lambda draft, x: draft.apply("threshold", x, 0.1, 0.3),
    "atan2": lambda draft, x: draft.apply("atan2", x, draft.input(x.width)),
    "log": lambda draft, x: draft.apply("log", x),
    "log of relu": lambda draft, x: draft.apply("log", draft.apply("relu", x)),
    "root": lambda draft, x: draft.apply("rsqrt", draft.apply("abs", x)),
    "reciprocal": lambda draft, x: draft.apply("reciprocal", x),
    "quotient": lambda draft, x: draft.apply("div", x, draft.apply("sum", x)),
    "power": lambda draft, x: draft.apply("pow", x, draft.features(x.width)),
    "atanh": lambda draft, x: draft.apply("atanh", x),
    "overflow": lambda draft, x: draft.apply("exp", draft.apply("mul", x, 30.0)),
    "encoding": lambda draft, x: draft.apply("sin", draft.apply("mul", x, 512.0), 1.0),
    "cancellation": lambda draft, x: draft.apply("sub", draft.apply("tanh", x), x),
    "norm of two": lambda draft, x: draft.layer_norm(draft.slice(x, 0, 2)),
    "batch norm": lambda draft, x: draft.apply("batch_norm", x, *map(draft.vector, [x.width] * 4), 1e-5),
    "rounded": lambda draft, x: draft.apply(dtype_name(draft.dtype), draft.apply("bfloat16", x)),
}


@pytest.mark.parametrize("dtype", [bf16, f16, f32], ids=str)
@pytest.mark.parametrize("formula", AWKWARD)
def test_an_awkward_formula_raises_no_false_alarm(kernels, variants, formula, dtype):
    draft = Draft((3,), dtype, kernels.device)
    hidden = AWKWARD[formula](draft, draft.linear(draft.input(5), 24))
    outputs = [draft.linear(hidden, 3)] if dtype != bf16 else [hidden]
    _assert_checked_itself(variants, CHAIN, *draft.finish(*outputs))


def _conditioned_block(draft, members):
    def layer(x, width):
        return draft.stacked(x, width, members) if members else draft.linear(x, width)

    x, condition = draft.input(3), draft.input(16)
    hidden = layer(draft.join(x, draft.apply("sin", draft.outer(x, draft.features(2)), 1.0)), 16)
    modulated = draft.apply("mul", draft.layer_norm(hidden), condition)
    hidden = draft.apply("add", hidden, layer(draft.apply("mish", modulated), 16))
    hidden = draft.apply("mul", hidden, draft.number(0.5))
    return draft.finish(draft.apply("softmax", layer(hidden, 4)), layer(hidden, 1))


def _spoilt(tensor, members):
    """A copy with zeros in its last column, or with the first member's values for every member."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
    copy = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    distinct = copy[tuple(slice(None if stride else 1) for stride in copy.stride())]
    if members:
        distinct[1:] = distinct[0]
    else:
        torch.atleast_1d(distinct)[..., -1] = 0
    return copy


@pytest.mark.parametrize("members", [(), (3,)], ids=["plain", "ensemble"])
def test_a_kernel_that_misreads_any_one_tensor_fails(kernels, monkeypatch, members):
    from fusedlinear.runtime.triton import steps

    network, tensors = _conditioned_block(Draft((*members, 20), bf16, kernels.device), members)
    call = steps.ChainRunner.__call__
    for place in [at for at, each in enumerate(tensors) if not members or each.dim() == 3]:

        def faulty(runner, given, at=place):
            return call(runner, [*given[:at], _spoilt(given[at], members), *given[at + 1 :]])

        monkeypatch.setattr(steps.ChainRunner, "__call__", faulty)
        steps.verdicts.clear()
        with pytest.raises(RuntimeError, match="self-check found an error"):
            run_step(CHAIN, network, tensors)
