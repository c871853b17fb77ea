"""Calls the library on a GPU that runs nothing, and prints what was compiled and launched as JSON.

    python dry_probe.py GPU workloads|random_shapes|launch_path|default_backend

test_machine_code.py runs it, because Triton's driver and interpreter are chosen once for a process.
"""

import json
import random
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import torch
from torch import nn

import fusedlinear as fl
from dry_gpu import DryGpu, inspect
from fusedlinear.activations import resolve
from fusedlinear.integration.dispatch import record
from fusedlinear.network.chain import Chain
from fusedlinear.runtime import routes, support
from fusedlinear_bench.cases import Case
from fusedlinear_bench.suites import suite
from support import fused, make, plain

OTHER_FORMS = [
    Case(256, (512, 512), dtype="float16"),
    Case(2048, (1024, 1024), "softplus", dtype="bfloat16"),
    Case(2**16, (2, 256), "sin", dtype="float16"),
    Case(8, (16384, 256), dtype="bfloat16"),
    Case(1, (4096, 4096)),
    Case(16, (4096, 4096), "elu"),
    Case(256, (512, 512), "tanh"),
    Case(256, (64, 64), "sigmoid", dtype="float64"),
    Case(4096, (400, 120, 84, 10), output_activation="softmax", dtype="bfloat16"),
    Case(2**18, (784, 64, 10)),
    Case(8192, (768, 3072), "gelu", dtype="bfloat16", mode="train"),
    Case(8192, (512, 1024), "silu", dtype="bfloat16", mode="train", gated=True),
]
CASES = [
    *suite("chains"),
    *suite("latency"),
    *suite("layers"),
    *suite("gated"),
    *suite("training"),
    *OTHER_FORMS,
]
CASES = list(dict.fromkeys(CASES))


def _random_case(seed):
    pick = random.Random(seed)
    depth, mode = pick.randint(1, 4), pick.choice(["infer", "train"])
    widest = 2048 if depth == 1 else pick.choice([32, 64, 128, 256])
    return Case(
        2 ** pick.randint(4, 18),
        tuple(pick.randint(1, widest) for _ in range(depth + 1)),
        pick.choice(["relu", "tanh", "sigmoid", "gelu", "silu", "elu"]),
        dtype=pick.choice(["float32", "bfloat16", "float16"]),
        mode=mode,
    )


RANDOM_CASES = [_random_case(seed) for seed in range(16)]


def leaves_a_register_operand_in_flight(ttgir):
    """Whether a Hopper product whose left operand is in registers is not waited for before the next one."""
    pending = False
    for line in ttgir.splitlines():
        if "warp_group_dot_wait" in line:
            pending &= "pendings = 0" not in line
        elif "warp_group_dot " in line:
            pending |= "isAsync = true" in line and re.search(r": tensor<[^*]*\*", line) is not None
        elif "scf.yield" in line and pending:
            return True
    return False


def call(case):
    """Nothing is computed, so nothing is written, and the tensors take no memory."""
    dtype, widths = getattr(torch, case.dtype), case.widths
    shapes = [(widths[1], widths[0])] * 2 if case.gated else zip(widths[1:], widths, strict=False)
    sizes = [size for shape in shapes for size in (shape, shape[:1])[: 1 + case.bias]]
    params = [torch.empty(size, dtype=dtype, requires_grad=case.train) for size in sizes]
    y = fused(case.spec, torch.empty(case.rows, widths[0], dtype=dtype), params)
    if case.train:  # a wide layer's weight gradient would be a long product on the CPU
        torch.autograd.grad(y, params, torch.empty_like(y)) if max(widths) <= 256 else _derivative(case, y)


def _derivative(case, y):
    from fusedlinear.runtime.backward import layer_derivative

    branches = 1 + case.gated
    layer_derivative(
        "triton", case.activations[0], (True,) * 2 * branches, y.detach(), [y.detach()] * branches
    )


def compile_all(cases, gpu):
    from fusedlinear.runtime.triton.driver import Kernel

    kept, keep, report = [], Kernel._keep, {}

    def keep_if_launched(self, compiled, run):
        """A kernel that spills is compiled and then dropped for a smaller one."""

        def launch(*arguments):
            if not any(each is compiled for each in kept):
                kept.append(compiled)
            run(*arguments)

        keep(self, compiled, launch)

    Kernel._keep = keep_if_launched
    for case in cases:
        routes.forget()
        del kept[:]
        before = gpu.launches
        try:
            with record() as calls:
                call(case)
        except RuntimeError as error:
            report[str(case)] = {"error": str(error)}
            continue
        kernels = [
            asdict(inspect(each.name, each.kernel, each.metadata.shared))
            | {"loaded with": [each.n_regs, 4 * each.n_spills]}
            | {"hazard": leaves_a_register_operand_in_flight(each.asm["ttgir"])}
            for each in kept
        ]
        report[str(case)] = {"plan": calls[0].plan, "launches": gpu.launches - before, "kernels": kernels}
    return report


def launch_path(gpu):
    from fusedlinear.runtime.triton import self_check, steps

    def cost(work):
        """(compiles, launches)"""
        before = len(gpu.loaded), gpu.launches
        work()
        return len(gpu.loaded) - before[0], gpu.launches - before[1]

    half = {"dtype": torch.float16}
    report, layer = {}, fl.FusedLinear(256, 1024, activation="relu", **half).requires_grad_(False)
    x = torch.empty(5000 * 256 + 1, **half)
    report["batch sizes"] = cost(lambda: [layer(x[: rows * 256].view(rows, 256)) for rows in range(1, 5001)])
    report["misaligned"] = cost(lambda: layer(x[1 : 1 + 4096 * 256].view(4096, 256)))
    columns = [torch.empty(256, rows, **half).T for rows in range(65, 128)]
    report["transposed batches"] = cost(lambda: [layer(each) for each in columns])

    model, few = fl.FusedMLP([17, 64, 64, 6], "tanh").requires_grad_(False), torch.empty(1, 17)

    def in_thread(_):
        with fl.backend("triton"):
            model(few)

    with ThreadPoolExecutor(2) as pool:
        report["threads"] = cost(lambda: list(pool.map(in_thread, range(2))))

    # A warm call must not come back to Triton's own dispatch, nor allocate more than its output.
    with torch.profiler.profile() as profile:
        report["warm"] = cost(lambda: model(few))
    report["warm operators"] = [event.name for event in profile.events() if event.cpu_parent is None]

    # Each stand-in of the self-check must compile to the very kernel that the real call uses.
    self_check.mismatch = lambda runner, twin, samples, *_: runner(*next(samples)) and None
    spec, weight = Chain((resolve(nn.ELU()),), (False,)), torch.empty(1000, 520, **half)
    checked = {
        "tma": (torch.empty(4096, 520, **half), weight),
        "in by out": (torch.empty(4096, 1040, **half)[:, :520], weight.T.contiguous().T),
        "odd": (torch.empty(520, 777, **half).T, weight[1:]),
        "split": (torch.empty(4096, 520), weight.float()),
    }
    for name, (x, weight) in checked.items():
        steps.os.environ["FUSEDLINEAR_SELF_CHECK"] = "0"
        fused(spec, x, [weight])
        routes.forget()
        steps.os.environ["FUSEDLINEAR_SELF_CHECK"] = "1"
        report[f"checked {name}"] = cost(lambda x=x, weight=weight: fused(spec, x, [weight]))
    return report


def default_backend(gpu):
    """What the default backend does with a few calls, when it takes CPU tensors for the GPU's."""
    support._serves = lambda backend, x: True
    spec, x, params = make([8, 16, 4], 64, dtype=torch.float16)
    with fl.backend("auto"), record() as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fused(spec, x[:rows], params) for rows in (1, 64)]
    return {
        "routes": [each.route for each in calls],
        "warnings": [str(each.message) for each in caught],
        "launches": gpu.launches,
        "is torch's": torch.allclose(results[-1], plain(spec, x, params), atol=1e-2),
    }


if __name__ == "__main__":
    dry = DryGpu(sys.argv[1])
    with fl.backend("triton"):
        cases = {"workloads": CASES, "random_shapes": RANDOM_CASES}.get(sys.argv[2])
        others = {"launch_path": launch_path, "default_backend": default_backend}
        print(json.dumps(compile_all(cases, dry) if cases else others[sys.argv[2]](dry)))
