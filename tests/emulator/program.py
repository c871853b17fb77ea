"""Parses a kernel's PTX, and runs one program of its grid with each register as an array over threads."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emulator.memory import SHARED_BASE, Fault, Global, Shared

RAW = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
COLLECTIVE = ("bar", "barrier", "shfl", "elect", "ldmatrix", "stmatrix", "mma", "wgmma")
HANDLERS: dict[str, Callable[[Threads, Instruction], None]] = {}


def handles(*names: str) -> Callable[[Any], Any]:
    return lambda function: HANDLERS.update(dict.fromkeys(names, function)) or function


def bits(kind: str) -> int:
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


@dataclass
class Instruction:
    text: str
    guard: str | None
    name: str
    suffixes: list[str]
    operands: list[Any]  # text, or a list of texts for {a, b}
    kinds: list[str] = field(init=False)  # the suffixes that are types

    def __post_init__(self) -> None:
        self.kinds = [each for each in self.suffixes if re.fullmatch(r"pred|(b|s|u|f|bf|tf)\d+(x2)?", each)]


def _operands(text: str) -> list[Any]:
    found = re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+", text)
    return [re.findall(r"[^,\s{}]+", each) if each[0] == "{" else each.replace(" ", "") for each in found]


class Program:
    def __init__(self, ptx: str) -> None:
        ptx = re.sub(r"//.*|^\s*\.loc\b.*", "", ptx, flags=re.M)
        head, body = re.search(r"\.entry \w+\((.*?)\)[^{]*\{(.*?)(?:\.file|\.section|\Z)", ptx, re.S).groups()
        self.parameters = {  # name: bytes
            name: int(length) if length else bits(kind) // 8
            for kind, name, length in re.findall(r"\.([busf]\d+)[^,]*?(\w+_param_\d+)(?:\[(\d+)\])?", head)
        }
        self.widths: dict[str, int] = {}
        self.code: list[Instruction] = []
        self.labels: dict[str, list[int]] = defaultdict(list)  # inline assembly repeats its labels
        for statement in body.split(";"):
            while found := re.match(r"[\s{}]*([$\w]+):(?!:)", statement):
                self.labels[found[1]].append(len(self.code))
                statement = statement[found.end() :]
            statement = statement.lstrip("{} \t\n")
            if found := re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.S):
                for name in re.findall(r"[%\w]+(?=<|\s*,|\s*$)", found[2]):
                    self.widths[name] = bits(found[1])
            elif found := re.match(r"(?:@(\S+)\s+)?(\w+)(\S*)(.*)", statement, re.S):
                guard, name, suffixes, rest = found.groups()
                self.code.append(
                    Instruction(statement, guard, name, suffixes.split(".")[1:], _operands(rest))
                )


class Threads:
    """One running program. Threads that branch apart take turns, the hindmost first."""

    def __init__(
        self,
        program: Program,
        arguments: dict[str, bytes],
        special: dict[str, int],
        memory: Global,
        shared: int,
    ) -> None:
        self.program, self.arguments, self.memory, self.shared = program, arguments, memory, Shared(shared)
        self.count = special["%ntid.x"]
        self.tid = np.arange(self.count)
        self.lane, self.warp_bit = self.tid % 32, (1 << self.tid // 32).astype(np.uint32)
        # A parameter's address is its place in the list.
        special = special | {name: at for at, name in enumerate(arguments)} | {"global_smem": SHARED_BASE}
        self.registers = {name: np.full(self.count, value, np.uint64) for name, value in special.items()}
        self.registers |= {"%tid.x": self.tid.astype(np.uint32), "%laneid": self.lane.astype(np.uint32)}
        self.active: np.ndarray | None = None  # None for all
        self.groups: dict[str, list[list[Any]]] = defaultdict(lambda: [[]])  # asynchronous work, by kind
        self.barriers: dict[int, Any] = {}

    @property
    def on(self) -> Any:
        """An index of the threads that run this instruction."""
        return slice(None) if self.active is None else self.active

    def raw(self, operand: str, width: int) -> np.ndarray:
        value = self.registers.get(operand)
        if value is None:
            if operand[0] == "!":
                return ~self.raw(operand[1:], 1)
            if operand[0] == "%" or operand in self.program.widths:  # never written
                return np.zeros(self.count, RAW[width])
            if operand[:2] in ("0f", "0d"):
                number = int(operand[2:], 16)
            elif "." in operand:
                number = int.from_bytes(struct.pack("<d" if width == 64 else "<f", float(operand)), "little")
            else:
                number = int(operand.rstrip("U"), 0)
            value = self.registers[operand] = np.full(self.count, number % 2**64, np.uint64)
        return value if value.dtype == RAW[width] else value.astype(RAW[width])

    def put(self, name: str, value: np.ndarray) -> None:
        """A signed value is extended to the register's width, and a float gives its bits."""
        if name == "_":
            return
        widths = self.program.widths
        width = widths.get(name) or widths[name.rstrip("0123456789")]
        if value.dtype.kind == "f":
            value = value.view(RAW[8 * value.itemsize])
        value = value.astype(RAW[width], copy=False)
        self.registers[name] = (
            value if self.active is None else np.where(self.active, value, self.raw(name, width))
        )

    def address(self, operand: str, width: int = 64) -> np.ndarray:
        base, _, offset = operand[1:-1].partition("+")
        return self.raw(base, width).astype(np.int64) + int(offset or "0", 0)

    def run(self) -> None:
        code, end = self.program.code, len(self.program.code)
        waiting = {0: np.ones(self.count, bool)}  # threads by the instruction that they run next
        while set(waiting) - {end}:
            # Threads at a collective instruction wait for the others.
            at = min(set(waiting) - {end}, key=lambda place: (code[place].name in COLLECTIVE, place))
            for place, threads in self._run_straight(at, waiting.pop(at), waiting):
                if threads.any():
                    waiting[place] = waiting.get(place, False) | threads

    def _run_straight(
        self, at: int, live: np.ndarray, others: Container[int]
    ) -> list[tuple[int, np.ndarray]]:
        """Run until the threads branch or must wait, and return where they go on."""
        code, whole = self.program.code, live.all()
        while True:
            instruction, at = code[at], at + 1
            taking = live & self.raw(instruction.guard, 1) if instruction.guard else live
            if instruction.name in ("bra", "ret"):
                target = len(code) if instruction.name == "ret" else self._label(instruction.operands[0], at)
                return [(target, taking), (at, live & ~taking)]
            self.active = None if whole and (taking is live or taking.all()) else taking
            try:
                if self.active is None or taking.any():
                    HANDLERS[instruction.name](self, instruction)
            except Fault as fault:
                raise Fault(f"{fault}, at `{instruction.text[:160]}`") from None
            except Exception as error:
                raise NotImplementedError(f"cannot emulate `{instruction.text[:160]}`") from error
            if not whole and (at in others or code[at].name in COLLECTIVE):
                return [(at, live)]

    def _label(self, name: str, at: int) -> int:
        return min(self.program.labels[name], key=lambda place: abs(place - at))
