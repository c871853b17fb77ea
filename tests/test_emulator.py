"""The emulator gets plain kernels right, and notices faults planted in their PTX."""

import re

import pytest
import torch

from emulator import Fault

triton = pytest.importorskip("triton", reason="needs Triton, which runs on Linux only")
tl = triton.language
pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("emulator")]


@triton.jit
def matmul(a, b, c, K: tl.constexpr, N: tl.constexpr, STAGES: tl.constexpr):
    down, across, inner = tl.arange(0, 128), tl.arange(0, N), tl.arange(0, 64)
    total = tl.zeros((128, N), tl.float32)
    for start in tl.range(0, K, 64, num_stages=STAGES):
        left = tl.load(a + down[:, None] * K + (start + inner)[None, :])
        total = tl.dot(left, tl.load(b + (start + inner)[:, None] * N + across[None, :]), total)
    tl.store(c + down[:, None] * N + across[None, :], total)


def multiply(stages, output_rows=128):
    """(the kernel's product, the right one)"""
    a, b = torch.randint(-4, 5, (128, 512)).half(), torch.randint(-4, 5, (512, 64)).half()
    c = torch.full((output_rows, 64), torch.nan)
    matmul[1, 1](a, b, c, 512, 64, stages, num_warps=8)
    return c, a.float() @ b.float()


@pytest.mark.parametrize("stages", [1, 3])
def test_a_matmul_is_exact(stages):
    assert torch.equal(*multiply(stages))


@triton.jit
def sine(x, y):
    tl.store(y + tl.arange(0, 128), tl.sin(tl.load(x + tl.arange(0, 128))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_libdevices_sine_is_right_at_any_angle(dtype):
    """Large angles take branches, carries, local memory and a constant table; in float64 also a call."""
    x = torch.randn(128, dtype=dtype) * torch.logspace(-3, 30, 128, dtype=dtype)
    sine[1, 1](x, y := torch.empty_like(x))
    torch.testing.assert_close(y, x.double().sin().to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(
    ("stages", "pattern", "replacement", "hopper_only", "message"),
    [
        pytest.param(1, r"bar\.sync\s+0;", "", False, "no barrier", id="no barriers"),
        pytest.param(3, r"cp\.async\.wait_group\s+\d+;", "", False, "waited for", id="no wait for copies"),
        pytest.param(3, r"wgmma\.wait_group\S+\s+\d+;", "", True, "still read", id="no wait for products"),
        pytest.param(1, r"fence\.proxy\S+;", "", True, "no proxy fence", id="no proxy fence"),
        pytest.param(1, r"(ld\.global\.v4.*\+ )0", r"\g<1>2", False, "misaligned", id="a misaligned load"),
    ],
)
def test_a_planted_fault_is_found(emulator, monkeypatch, stages, pattern, replacement, hopper_only, message):
    if hopper_only and triton.runtime.driver.active.get_current_target().arch != 90:
        pytest.skip("only Hopper has this instruction")
    monkeypatch.setattr(emulator, "edit", lambda ptx: re.sub(pattern, replacement, ptx))
    with pytest.raises(Fault, match=message):
        multiply(stages)


def test_a_write_past_the_output_is_found():
    with pytest.raises(Fault, match="outside every tensor"):
        multiply(1, output_rows=127)


def test_an_unknown_instruction_is_not_passed_over(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "edit", lambda ptx: ptx.replace("bar.sync", "unheard.of"))
    with pytest.raises(NotImplementedError, match=r"unheard\.of"):
        multiply(1)
