"""Runs the PTX that Triton compiles for sm_80 to sm_90 on CPU tensors.

    gpu = EmulatedGpu("h100")    # from here on, Triton kernels compile, launch and compute

It takes the real compiler and the real launcher, so it shows what the interpreter cannot: wrong code, wrong
launch arguments, misaligned or out-of-bounds accesses, and shared-memory races. It does not run the
assembler's output, keeps no time, and knows no warp specialisation, clusters or Blackwell tensor memory.
"""

from emulator.driver import EmulatedGpu
from emulator.memory import Fault

__all__ = ["EmulatedGpu", "Fault"]
