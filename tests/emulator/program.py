"""Parses a kernel's PTX, and runs one program of its grid with each register as an array over threads."""

from __future__ import annotations

import copy
import functools
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emulator.memory import SHARED_BASE, Fault, Global, Local, Shared

RAW = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
COLLECTIVE = ("bar", "barrier", "shfl", "elect", "ldmatrix", "stmatrix", "mma", "wgmma")
HANDLERS: dict[str, Callable[[Threads, Instruction], None]] = {}


def handles(*names: str) -> Callable[[Any], Any]:
    return lambda function: HANDLERS.update(dict.fromkeys(names, function)) or function


@functools.cache
def bits(kind: str) -> int:
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


@dataclass
class Instruction:
    text: str
    guard: str | None
    name: str
    suffixes: list[str]
    operands: list[Any]  # text, or a list of texts for {a, b} and (a, b)
    kinds: list[str] = field(init=False)  # the suffixes that are types

    def __post_init__(self) -> None:
        self.kinds = [each for each in self.suffixes if re.fullmatch(r"pred|(b|s|u|f|bf|tf)\d+(x2)?", each)]


def _operands(text: str) -> list[Any]:
    found = re.findall(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s]+", text)
    return [re.findall(r"[^,\s{}()]+", each) if each[0] in "{(" else each.replace(" ", "") for each in found]


class Function:
    """A kernel, or a function that it calls. Arguments and results of calls count as registers."""

    def __init__(self, head: str, body: str) -> None:
        self.parameters = {  # name: bytes
            name: int(length) if length else bits(kind) // 8
            for kind, name, length in re.findall(r"\.([busf]\d+)[^,]*?(\w+_param_\d+)(?:\[(\d+)\])?", head)
        }
        self.widths = {name: bits(kind) for kind, name in re.findall(r"\.param \.(b\d+) (\w+)", head)}
        self.code: list[Instruction] = []
        self.labels: dict[str, list[int]] = defaultdict(list)  # inline assembly repeats its labels
        for statement in body.split(";"):
            while found := re.match(r"[\s{}]*([$\w]+):(?!:)", statement):
                self.labels[found[1]].append(len(self.code))
                statement = statement[found.end() :]
            statement = statement.lstrip("{} \t\n")
            if found := re.match(r"\.(?:reg|param)\s*\.(\w+)\s+(.*)", statement, re.S):
                for name in re.findall(r"[%\w]+(?=<|\s*,|\s*$)", found[2]):
                    self.widths[name] = bits(found[1])
            elif found := re.match(r"(?:@(\S+)\s+)?(\w+)(\S*)(.*)", statement, re.S):
                guard, name, suffixes, rest = found.groups()
                self.code.append(
                    Instruction(statement, guard, name, suffixes.split(".")[1:], _operands(rest))
                )


class Program:
    """A PTX file: one kernel, the functions that it calls, their local arrays and their constant tables."""

    def __init__(self, ptx: str) -> None:
        ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.M).split(".section")[0]
        self.functions: dict[str, Function] = {}
        for text in re.split(r"(?=\.entry |\.func )", ptx)[1:]:
            head, _, body = text.partition("{")
            if text.startswith(".entry"):
                self.kernel = Function(head, body)
            elif ";" not in head:  # a definition, not a declaration
                self.functions[re.search(r"(\w+)\(", head)[1]] = Function(head, body)

        self.tables = {}
        for name, size, values in re.findall(r"\.global .* \.b8 (\S+)\[(\d+)\] = \{(.*)\}", ptx):
            data = bytes(map(int, values.split(","))).ljust(int(size), b"\0")
            self.tables[name] = np.frombuffer(data, np.uint8).copy()
        self.addresses = {name: table.ctypes.data for name, table in self.tables.items()}
        self.addresses["global_smem"] = SHARED_BASE
        self.local_bytes = 0
        for name, size in re.findall(r"\.local\s.*\s(\w+)\[(\d+)\]", ptx):
            self.addresses[name] = self.local_bytes
            self.local_bytes += -(-int(size) // 16) * 16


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
        self.function, self.count = program.kernel, special["%ntid.x"]
        self.local = Local(self.count, program.local_bytes)
        self.tid = np.arange(self.count)
        self.lane, self.warp_bit = self.tid % 32, (1 << self.tid // 32).astype(np.uint32)
        # A parameter's address is its place in the list.
        special = special | {name: at for at, name in enumerate(arguments)} | program.addresses
        self.registers = {name: np.full(self.count, value, np.uint64) for name, value in special.items()}
        self.registers |= {"%tid.x": self.tid.astype(np.uint32), "%laneid": self.lane.astype(np.uint32)}
        self.special = dict(self.registers)
        self.carry = np.zeros(self.count, np.int64)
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
            if operand[0] == "%" or operand in self.function.widths:  # never written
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
        widths = self.function.widths
        width = widths.get(name) or widths[name.rstrip("0123456789")]
        if value.dtype.kind == "f":
            value = value.view(RAW[8 * value.itemsize])
        value = value.astype(RAW[width], copy=False)
        self.registers[name] = (
            value if self.active is None else np.where(self.active, value, self.raw(name, width))
        )

    def address(self, operand: str, width: int = 64) -> np.ndarray:
        base, _, offset = operand[1:-1].partition("+")
        at = self.raw(base, width).astype(np.int64) + int(offset or "0", 0)
        return at if width == 64 else at % 2**width

    def call(self, name: str, arguments: list[str]) -> np.ndarray:
        """The result of a function, for the threads that run this instruction."""
        callee = copy.copy(self)
        callee.function = self.program.functions[name]
        values = [self.registers[each] for each in arguments]
        callee.registers = self.special | dict(zip(callee.function.parameters, values, strict=True))
        callee.run(self.active)
        return callee.registers["func_retval0"]

    def run(self, live: np.ndarray | None = None) -> None:
        code, end = self.function.code, len(self.function.code)
        # Threads by the instruction that they run next.
        waiting = {0: np.ones(self.count, bool) if live is None else live}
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
        code, whole = self.function.code, live.all()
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
        return min(self.function.labels[name], key=lambda place: abs(place - at))
