"""The options of `run`. Flags and TOML keys go through the same parsers."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fusedlinear.activations import TABLE
from fusedlinear.runtime.settings import BACKENDS
from fusedlinear_bench.cases import DTYPES, MODES, RESEARCH
from fusedlinear_bench.contenders import PEERS
from fusedlinear_bench.errors import UsageError, choose
from fusedlinear_bench.suites import NAMES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ALIASES = {short: name for name, short in DTYPES.items()} | {"none": "identity", "inference": "infer"}
SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


def _count(text: str) -> int:
    if found := re.fullmatch(r"([1-9][0-9]{0,17})|2(?:\^|\*\*)([0-5]?[0-9])", text.strip()):
        return int(found[1]) if found[1] else 2 ** int(found[2])
    raise UsageError(f"{text!r} is not a positive whole number such as 1000 or 2^10")


def _rows(text: str) -> list[int]:
    rows = []
    for part in text.split(","):
        ends = re.fullmatch(r"(.+?)(?:\.\.|:|-)(.+)", part.strip())
        low, high = (_count(ends[1]), _count(ends[2])) if ends else (_count(part),) * 2
        if low > high:
            raise UsageError(f"the range {part!r} runs backwards")
        rows += [low, *(2**power for power in range(low.bit_length(), high.bit_length())), high]
    return rows


def _shape(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(_count, re.split(r",|(?<=[0-9])[x-]", text)))]


def _widths(text: str) -> list[tuple[int, ...]]:
    if len(_shape(text)[0]) < 2:
        raise UsageError(f"{text!r} is one width; expected the input's and then each layer's, as in 16,4")
    return _shape(text)


def _name(text: str, known: Collection[str], what: str) -> str:
    word = text.strip().lower()
    return choose(ALIASES[word] if ALIASES.get(word) in known else word, known, what)


def _names(known: Collection[str], what: str) -> Callable[[str], list[str]]:
    return lambda text: [_name(part, known, what) for part in text.split(",")]


def _activations(text: str, output: bool = False) -> list[str]:
    known = [name for name, kind in TABLE.items() if output or kind.elementwise]
    found = []
    for part in text.split(","):
        word, *scalars = part.strip().split(":")
        name = _name(word, known, "activation")
        takes = TABLE[name].scalars
        if len(scalars) > len(takes) or not all(re.fullmatch(r"-?[0-9]*\.?[0-9]+", each) for each in scalars):
            raise UsageError(f"cannot read {part!r}; expected {':'.join([name, *map(str.upper, takes)])}")
        found.append(":".join([name, *scalars]))
    return found


def _matching(pattern: str, expected: str) -> Callable[[str], Any]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise UsageError(f"cannot read {text!r}; expected {expected}")
        return text

    return parse


def _duration(text: str) -> float:
    found = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]+)?) ?([smh]?)", text.strip())
    if not found or not 0 < float(found[1]) < math.inf:
        raise UsageError(f"{text!r} is not a time above zero such as 90, 90s, 7m or 1.5h")
    return float(found[1]) * SECONDS_IN[found[2]]


def _switch(text: str) -> bool:
    return _name(text, ("true", "false"), "value") == "true"


_factory = _matching(rf"\w[\w.]*:[\w.]+|{RESEARCH}\w+", f"package.module:factory or {RESEARCH}name")


class Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str | None  # None for a switch
    help: str
    many: bool = False  # `parse` gives a list, and the flag may repeat


# What a grid is made of. Each list is an axis.
GRID = {
    "suite": Option(_names(NAMES, "suite"), "NAMES", "named workloads; `suites` lists them", True),
    "widths": Option(_widths, "W,W,...", "one layer or MLP, input to output; repeat for more", True),
    "model": Option(lambda text: [_factory(text)], "MODULE:FACTORY", "time your model through fuse", True),
    "input_shape": Option(_shape, "D,D,...", "one row of the model's input, without the batch", True),
    "vocab": Option(_count, "N", "give the model token ids below N"),
    "rows": Option(_rows, "N,N..N", "batch sizes; 1..1024 steps in powers of two", True),
    "activation": Option(_activations, "NAMES", "default relu; sin:30 sets a scalar", True),
    "output_activation": Option(
        lambda text: _activations(text, output=True), "NAMES", "after the last layer; default none", True
    ),
    "dtype": Option(_names(DTYPES, "dtype"), "NAMES", f"{', '.join(DTYPES)}; default float32", True),
    "mode": Option(_names(MODES, "mode"), "NAMES", "infer (default), or train: forward and backward", True),
    "bias": Option(_switch, None, "whether layers have a bias; by default they do"),
    "gated": Option(_switch, None, "read the widths as a gated layer and an optional layer after it"),
}
SETTINGS = {
    "peers": Option(_names(PEERS, "peer"), "NAMES", ", ".join(PEERS), True),
    "backend": Option(lambda text: _name(text, BACKENDS, "backend"), "NAME", ", ".join(BACKENDS)),
    "device": Option(_matching(r"cpu|cuda(:[0-9]+)?", "cpu, cuda or cuda:N"), "NAME", "cpu, cuda or cuda:N"),
    "tf32": Option(_switch, None, "allow TF32 for every contender"),
    "seconds": Option(_duration, "TIME", "spent timing each contender; default 0.3"),
    "budget": Option(_duration, "TIME", "stop after this long, as in 90s or 7m"),
    "jobs": Option(_count, "N", "compile GPU kernels in N processes before timing starts"),
    "out": Option(str, "DIR", "folder for the results; default out/bench-DATE-TIME"),
}
OPTIONS = GRID | SETTINGS


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def parse(key: str, value: Any, where: str) -> Any:
    """The value of one option, from the flag's texts or from TOML."""
    option = OPTIONS[key]
    items = value if isinstance(value, list) and option.many else [value]
    if (
        key in ("widths", "input_shape")
        and items
        and not any(isinstance(item, (str, list)) for item in items)
    ):
        items = [items]  # [5, 9, 2] is one shape
    try:
        if not items:
            raise UsageError("the list is empty")
        texts = [",".join(map(str, item)) if isinstance(item, list) else str(item) for item in items]
        parsed = [option.parse(text) for text in texts]
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return list(dict.fromkeys(item for group in parsed for item in group)) if option.many else parsed[0]


def from_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: parse(key, value, flag(key)) for key, value in given.items()}


def from_table(
    table: Mapping[str, Any], where: str, known: Collection[str] = (*OPTIONS, "grid")
) -> dict[str, Any]:
    """Options from a TOML document or a stored request. "grid" holds a list of further grids."""
    options: dict[str, Any] = {}
    for written, value in table.items():
        key = choose(written.replace("-", "_"), known, f"key in {where}:")
        if key != "grid":
            options[key] = parse(key, value, f"{where}: {written}")
            continue
        grids = value if isinstance(value, list) else [value]
        if not grids or not all(isinstance(grid, dict) for grid in grids):
            raise UsageError(f"{where}: grid is {value!r}; expected [[grid]] tables")
        options[key] = [from_table(grid, f"grid {at + 1} of {where}", GRID) for at, grid in enumerate(grids)]
    return options


def from_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    if not table:
        raise UsageError(f"{path} sets no option")
    return from_table(table, str(path))
