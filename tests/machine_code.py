"""Reads a compiled kernel (a cubin) with the tools that Triton ships."""

import re
import subprocess
import tempfile
from typing import NamedTuple


class Usage(NamedTuple):
    """What one thread takes."""

    registers: int
    stack_bytes: int  # spills, and a few dozen bytes for libdevice's sine and cosine


def _run(tool: str, *flags: str, cubin: bytes) -> str:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [getattr(knobs.nvidia, tool).path, *flags, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def usage(cubin: bytes) -> Usage:
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", _run("cuobjdump", "-res-usage", cubin=cubin))[0]
    return Usage(int(registers), int(stack))


def listing(cubin: bytes) -> str:
    """The instructions as text."""
    return _run("nvdisasm", "-c", "-ndf", cubin=cubin)


def unwritten_reads(listing: str) -> list[str]:
    """The Hopper instructions that read a uniform register which no earlier instruction writes.

    ptxas 12.8 builds some matrix descriptors from such registers (triton issue 11366). The same fault can
    also reuse a stale register, which this does not see.
    """
    written, found = set(), []
    for opcode, operands in re.findall(r"/\*\w+\*/\s+(?:@\S+\s+)?([\w.]+)([^;]*);", listing):
        registers = [int(each) for each in re.findall(r"\bUR(\d+)", operands)]
        if opcode.startswith("HGMMA") and registers:
            # Two descriptors of two registers each. A left operand in registers needs none.
            unused = 2 if re.search(r", R\d+, gdesc", operands) else 0
            registers = list(range(registers[0] + unused, registers[0] + 4))
        targets = []
        if re.match(r"\s*(U?P\w+, )?UR\d", operands) and not opcode.startswith(("BRA", "BAR", "WARPSYNC")):
            first = registers.pop(0)
            targets = [first, first + 1] if re.search(r"\.64|WIDE", opcode) else [first]
        if not written.issuperset(registers):
            found.append(opcode + operands)
        written.update(targets)
    return found
