"""The default plans, compiled for real GPUs and launched through Triton's own launcher. No GPU is needed."""

import functools
import json
import shutil
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from dry_gpu import GPUS
from dry_probe import CASES, RANDOM_CASES, leaves_a_register_operand_in_flight
from fusedlinear.runtime.forward import MOST_SPILLED_BYTES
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


TOO_OLD_FOR_BLACKWELL = find_spec("triton") and version("triton").startswith(("3.6.", "3.7."))

# On any shape, spill loads and stores stay under this share of a kernel's instructions, so that they cannot
# be what bounds it. The benchmark's plans are held to none at all.
MOST_SPILL_SHARE = 0.1


def is_known_to_spill(gpu, case):
    """The open faults that docs/plans.md lists."""
    capability = GPUS[gpu][0]
    if case.dtype == "float32" and len(case.widths) > 2:
        return case.widths[1:3] == (256, 256) or (case.widths[1:3] == (128, 128) and capability != 90)
    if case.widths[1:3] == (256, 256):
        return capability != 90
    if case.train and len(case.widths) > 2 and 128 in case.widths:
        return version("triton").startswith("3.6.")
    return case.gated and case.rows == 4096 and capability // 10 == 8


def kernel_faults(gpu, kernel):
    if kernel["shared_bytes"] > GPUS[gpu][2]:
        yield f"takes {kernel['shared_bytes']} bytes of shared memory"
    if kernel["stack_bytes"] > MOST_SPILLED_BYTES:
        yield f"spills {kernel['stack_bytes']} bytes a thread"
    spills = kernel["opcodes"].get("LDL", 0) + kernel["opcodes"].get("STL", 0)
    if spills > MOST_SPILL_SHARE * kernel["instructions"]:
        yield f"spills in {spills} of its {kernel['instructions']} instructions"
    if kernel["loaded with"] != [kernel["registers"], kernel["stack_bytes"]]:
        yield f"was loaded with registers and stack {kernel['loaded with']}, which are not its own"
    if kernel["hazard"]:
        yield "takes the form that old Hopper assemblers get wrong"
    if kernel["unwritten_reads"]:
        yield f"reads a register that was never written: {kernel['unwritten_reads'][0]}"


def faults(gpu, case, found):
    if "error" in found:
        yield found["error"]
        return
    capability = GPUS[gpu][0]
    # In float32, a 256-wide state does not fit on chip, and takes a launch for each layer.
    most = len(case.widths) - 1 if case.dtype == "float32" and case.rows > 4096 and 256 in case.widths else 1
    if not case.train and found["launches"] > most and "split" not in found["plan"]:
        yield f"{found['launches']} launches"
    for kernel in found["kernels"]:
        yield from (f"{kernel['name']} {fault}" for fault in kernel_faults(gpu, kernel))
    opcodes = {opcode for kernel in found["kernels"] for opcode in kernel["opcodes"]}
    is_narrow = "scalar" in found["plan"] and max(case.widths) <= 32  # tensor cores would multiply padding
    if (
        (case.dtype in ("float16", "bfloat16") or "split " in found["plan"])
        and case.rows >= 64
        and not is_narrow
    ):
        short = "tiled 32x" in found["plan"]  # a small problem, in tiles shorter than a warpgroup's
        wanted = "HMMA" if short else {90: "HGMMA", 100: "UTCHMMA"}.get(capability, "HMMA")
        if wanted not in opcodes:
            yield f"no {wanted}"
    if found["plan"].startswith("tma") and "UTMALDG" not in opcodes:
        yield "no TMA load"


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [name for name, facts in GPUS.items() if facts[0] >= 80])
def test_default_plans_fit_do_not_spill_and_use_tensor_cores(gpu):
    if GPUS[gpu][0] >= 100 and TOO_OLD_FOR_BLACKWELL:
        pytest.skip("Blackwell needs Triton 3.8")
    report = probe(gpu, "workloads")
    assert [f"{case}: {fault}" for case in CASES for fault in faults(gpu, case, report[str(case)])] == []
    spills = {
        case: max((each["stack_bytes"] for each in report[str(case)]["kernels"]), default=0) for case in CASES
    }
    spills = {case: f"{case}: {size} bytes" for case, size in spills.items() if size}
    assert [text for case, text in spills.items() if not is_known_to_spill(gpu, case)] == []
    if spills:
        pytest.xfail(f"all else holds, but these spill: {'; '.join(spills.values())}")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_plans_of_random_shapes_fit_and_spill_little(gpu):
    report = probe(gpu, "random_shapes")
    assert [found["error"] for found in report.values() if "error" in found] == []
    kernels = [(case, kernel) for case in RANDOM_CASES for kernel in report[str(case)]["kernels"]]
    assert len(kernels) >= len(RANDOM_CASES)
    assert [
        f"{case}: {each['name']} {fault}" for case, each in kernels for fault in kernel_faults(gpu, each)
    ] == []


def test_the_scan_for_the_hopper_fault_finds_it():
    product = (
        "%d = ttng.warp_group_dot %a, %b, %c {isAsync = true} : tensor<64x16xbf16> * !ttg.memdesc<16x64>"
    )
    loop = product + "\nttng.warp_group_dot_wait %d {pendings = N : i32}\nscf.yield"
    assert [leaves_a_register_operand_in_flight(loop.replace("N", count)) for count in "01"] == [False, True]


def test_a_gpu_before_sm_80_is_refused():
    assert all("older than sm_80" in found["error"] for found in probe("t4", "workloads").values())


@pytest.mark.parametrize("gpu", ["b200", "rtx5090"])
def test_blackwell_with_a_triton_before_3_8_runs_on_torch_ops_with_one_warning(gpu):
    report = probe(gpu, "default_backend")
    if TOO_OLD_FOR_BLACKWELL:
        (warning,) = report["warnings"]
        assert "needs Triton 3.8 or later" in warning
        assert (report["routes"], report["launches"], report["is torch's"]) == (["torch"] * 2, 0, True)
    else:
        assert (report["routes"], report["launches"], report["warnings"]) == (["triton"] * 2, 2, [])


@pytest.mark.slow
def test_the_kept_kernel_launch_path():
    report = probe("h100", "launch_path")  # (compiles, launches)
    assert report["batch sizes"][0] <= 8 and report["batch sizes"][1] == 5000
    assert report["misaligned"] == [1, 1]
    assert report["transposed batches"][0] <= 4
    assert report["threads"] == [1, 2]
    assert (report["warm"], report["warm operators"]) == ([0, 1], ["aten::new_empty"])
    checked = [cost for name, cost in report.items() if name.startswith("checked")]
    assert checked == [[0, 2], [0, 2], [0, 2], [0, 4]]
