"""The default plans, compiled for real GPUs and launched through Triton's own launcher. No GPU is needed."""

import functools
import json
import shutil
from importlib.metadata import version

import pytest

from dry_gpu import GPUS
from dry_probe import CASES, leaves_a_register_operand_in_flight
from support import ROOT, python

pytestmark = [
    pytest.mark.machine_code,
    pytest.mark.skipif(shutil.which("cc") is None, reason="the null driver needs a C compiler"),
]


@functools.cache
def probe(gpu, what):
    return json.loads(
        python(ROOT / "tests/dry_probe.py", gpu, what, TRITON_INTERPRET=None).stdout.splitlines()[-1]
    )


def known_spill(gpu, case):
    """The bytes that a thread is known to spill, as docs/architecture.md lists them."""
    capability, triton_3_9 = GPUS[gpu][0], version("triton").startswith("3.9.")
    if case.widths[1:3] == (256, 256) and case.dtype == "bfloat16":
        return {80: 192, 89: 200 if triton_3_9 else 192, 90: 88 * triton_3_9, 100: 0, 120: 192}[capability]
    if triton_3_9 and (capability, case.widths, case.dtype) == (100, (2, 20, 20, 20, 1), "bfloat16"):
        return 8
    if case.train and len(case.widths) > 2 and 128 in case.widths:
        return 32
    return 0


def faults(gpu, case, found):
    if "error" in found:
        yield found["error"]
        return
    capability, _, shared_bytes = GPUS[gpu]
    if not case.train and found["launches"] != 1 and "split" not in found["plan"]:
        yield f"{found['launches']} launches"
    for kernel in found["kernels"]:
        if kernel["shared_bytes"] > shared_bytes:
            yield f"{kernel['name']} takes {kernel['shared_bytes']} bytes of shared memory"
        if kernel["stack_bytes"] > known_spill(gpu, case):
            yield f"{kernel['name']} spills {kernel['stack_bytes']} bytes"
        if kernel["hazard"]:
            yield f"{kernel['name']} takes the form that old Hopper assemblers get wrong"
    opcodes = {opcode for kernel in found["kernels"] for opcode in kernel["opcodes"]}
    if (case.dtype in ("float16", "bfloat16") or "split " in found["plan"]) and case.rows >= 64:
        short = "tiled 32x" in found["plan"]  # a small problem, in tiles shorter than a warpgroup's
        wanted = "HMMA" if short else {90: "HGMMA", 100: "UTCHMMA"}.get(capability, "HMMA")
        if wanted not in opcodes:
            yield f"no {wanted}"
    if found["plan"].startswith("tma") and "UTMALDG" not in opcodes:
        yield "no TMA load"


@pytest.mark.parametrize("gpu", [name for name, facts in GPUS.items() if facts[0] >= 80])
def test_default_plans_fit_do_not_spill_and_use_tensor_cores(gpu):
    report = probe(gpu, "workloads")
    assert [f"{case}: {fault}" for case in CASES for fault in faults(gpu, case, report[str(case)])] == []


def test_the_scan_for_the_hopper_fault_finds_it():
    product = (
        "%d = ttng.warp_group_dot %a, %b, %c {isAsync = true} : tensor<64x16xbf16> * !ttg.memdesc<16x64>"
    )
    loop = product + "\nttng.warp_group_dot_wait %d {pendings = N : i32}\nscf.yield"
    assert [leaves_a_register_operand_in_flight(loop.replace("N", count)) for count in "01"] == [False, True]


def test_a_gpu_before_sm_80_is_refused():
    assert all("older than sm_80" in found["error"] for found in probe("t4", "workloads").values())


def test_the_kept_kernel_launch_path():
    report = probe("h100", "launch_path")  # (compiles, launches)
    assert report["batch sizes"][0] <= 8 and report["batch sizes"][1] == 5000
    assert report["misaligned"] == [1, 1]
    assert report["transposed batches"][0] <= 4
    assert report["threads"] == [1, 2]
    assert (report["warm"], report["warm operators"]) == ([0, 1], ["aten::new_empty"])
    checked = [cost for name, cost in report.items() if name.startswith("checked")]
    assert checked == [[0, 2], [0, 2], [0, 2], [0, 4]]
