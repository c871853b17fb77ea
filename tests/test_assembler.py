"""ptxas 12.8 miscompiles some Hopper kernels. Ours avoid the form, and use a newer one if Triton has it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fusedlinear as fl
from machine_code import unwritten_reads
from support import assert_accurate, assert_gradients_accurate, make

triton = pytest.importorskip("triton", reason="needs Triton, which runs on Linux only")
tl = triton.language


@pytest.fixture
def driver():
    from fusedlinear.runtime.triton import driver

    return driver


@pytest.fixture
def hopper(emulator):
    if triton.runtime.driver.active.get_current_target().arch != 90:
        pytest.skip("needs --emulate h100")


@pytest.fixture
def old_assembler(hopper, driver, monkeypatch):
    if not driver._needs_newer_assembler(driver.HOPPER):
        pytest.skip("this Triton's own assembler is sound")
    monkeypatch.setattr(driver, "_needs_newer_assembler", lambda capability: False)


@pytest.mark.parametrize(
    ("instructions", "faults"),
    [
        ("UMOV UR4, 0x1; UIADD3 UR5, UP0, UR4, 0x20, URZ", 0),
        ("UIADD3 UR19, UP0, UR19, 0x20, URZ", 1),
        ("ULDC.64 UR4, c[0x0][0x8]; ULDC.64 UR6, c[0x0][0x10]; HGMMA.64x16x16.F32 R24, gdesc[UR4], R24", 0),
        ("ULDC.64 UR6, c[0x0][0x10]; HGMMA.64x16x16.F32 R24, gdesc[UR4], R24", 1),
        ("ULDC.64 UR6, c[0x0][0x10]; HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], R24", 0),
    ],
)
def test_the_scan_finds_a_register_that_was_never_written(instructions, faults):
    listing = "".join(f"/*00a0*/ {each} ;\n" for each in instructions.split("; "))
    assert len(unwritten_reads(listing)) == faults


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [
        ([32, 64, 64], torch.float32),
        ([64, 64, 64], torch.float32),
        ([48, 48, 48], torch.float32),
        ([2, 50, 50, 50, 1], torch.float32),
        ([32, 64, 64, 64, 16], torch.float32),
        ([32, 64, 64, 64, 16], torch.bfloat16),
    ],
    ids=str,
)
def test_training_is_clean_even_with_the_old_assembler(old_assembler, kernels, launches, widths, dtype):
    """conftest.py scans each kernel as it is loaded."""
    spec, x, params = make(widths, 130, "relu", dtype)
    assert_gradients_accurate(spec, x, params, [False] + [True] * len(params))
    assert "chain_backward" in launches


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("capability", "usual", "newer", "torch_cuda", "expected"),
    [
        (90, "12.8", "12.9", "12.6", True),
        (90, "12.8", "13.1", "13.0", True),
        (90, "12.8", "13.1", "12.8", False),  # the driver may be too old to load it
        (90, "12.8", "12.8", "13.0", False),
        (90, "12.9", "13.3", "13.0", False),
        (80, "12.8", "12.9", "12.8", False),
    ],
)
def test_which_assembler_is_chosen(driver, monkeypatch, capability, usual, newer, torch_cuda, expected):
    tools = SimpleNamespace(
        ptxas=SimpleNamespace(version=usual), ptxas_blackwell=SimpleNamespace(version=newer)
    )
    monkeypatch.setattr(triton.knobs, "nvidia", tools)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    assert driver._needs_newer_assembler(capability) == expected


def users_kernel():
    """Compiles a kernel of the user's own, as a new process would: with nothing kept in memory."""

    @triton.jit
    def double(x):
        tl.store(x, 2 * tl.load(x))

    return double.warmup(torch.ones(1), grid=(1,))


@pytest.mark.emulated
def test_only_our_kernels_get_the_newer_assembler(hopper, driver, emulator, monkeypatch, tmp_path):
    from fusedlinear.runtime import routes

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "_needs_newer_assembler", lambda capability: True)
    run, assemblers, meanwhile, newer_code = subprocess.run, [], [], []

    def watch(command, **options):
        if "--gpu-name=sm_90a" not in command:
            return run(command, **options)
        assemblers.append(Path(command[0]).name)
        done = run(command, **options)
        if assemblers[-1] == "ptxas-blackwell":
            newer_code.append(Path(command[-1]).read_bytes())
            with ThreadPoolExecutor(1) as pool:
                meanwhile.append(pool.submit(users_kernel).result())
        return done

    def call():
        with fl.backend("triton"):
            assert_accurate(*make([41, 23], 70, dtype=torch.float16))  # a shape that no other test compiles
        return emulator.loaded[-1][1]

    monkeypatch.setattr(subprocess, "run", watch)
    assert [call()] == newer_code
    # Ours twice, then the user's, in another thread while ours was being assembled.
    assert assemblers == ["ptxas", "ptxas-blackwell", "ptxas"]

    # Both are found again on disk, under the same keys.
    routes.forget()
    driver._reassembled.cache_clear()
    assert [call()] == newer_code
    assert users_kernel().hash == meanwhile[0].hash
    assert len(assemblers) == 3
