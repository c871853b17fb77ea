"""The `fusedlinear-bench` command line."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

import fusedlinear
from fusedlinear_bench import options, report, suites
from fusedlinear_bench.compare import compare
from fusedlinear_bench.errors import UsageError
from fusedlinear_bench.results import load
from fusedlinear_bench.run import DERIVED_FILES, INTERRUPTED, claim, export, layered, locked, run
from fusedlinear_bench.scoring import label

BAD_INPUT = 2


def _run(arguments: argparse.Namespace, console: Console) -> int:
    given = {key: value for key in options.OPTIONS if (value := getattr(arguments, key)) is not None}
    flags = options.from_flags(given)
    filed = options.from_file(arguments.config) if arguments.config else {}
    return run(layered(filed, flags), arguments.resume, arguments.overwrite, console)


def _compare(arguments: argparse.Namespace, console: Console) -> int:
    if not arguments.threshold >= 0:
        raise UsageError(f"--threshold is {arguments.threshold}; expected a percentage, 0 or more")
    return int(compare(load(arguments.old), load(arguments.new), arguments.threshold / 100, console))


def _report(arguments: argparse.Namespace, console: Console) -> int:
    results = load(arguments.results)
    if arguments.out:
        with locked(arguments.out):
            claim(arguments.out, DERIVED_FILES, arguments.overwrite)
            export(results, arguments.results, arguments.out, console)
    report.show(results, console)
    return 0


def _suites(arguments: argparse.Namespace, console: Console) -> int:
    if arguments.name:
        [name, *_] = options.parse("suite", arguments.name, "suites")
        kinds = suites.DEFAULTS if name == "default" else ["cuda"]
        for kind in kinds:
            heading = f"{name} on {kind}" if name == "default" else name
            cases = [[case.workload, str(case.rows)] for case in suites.suite(name, kind)]
            console.print(report.table([heading, "rows"], cases, left=[heading]), "", sep="\n")
        return 0
    means = {name: f"{label(each)} on geometric mean" for name, each in suites.MEAN_TARGETS["cuda"].items()}
    lines = [
        [name, str(len(listed)), means.get(name) or ", ".join(map(label, listed[0].targets))]
        for name, listed in suites.SUITES.items()
    ]
    console.print(
        report.table(["suite", "cases", "targets on an H100"], lines, ["suite", "targets on an H100"])
    )
    console.print("\ndefault: a short run, sized for this machine")
    console.print("headline: one case of each kind from the table")
    for name, members in suites.GROUPS.items():
        console.print(f"{name}: {'every suite in the table' if name == 'all' else ', '.join(members)}")
    return 0


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "fusedlinear-bench", description="Time fusedlinear against PyTorch. With no command, it runs `run`."
    )
    top.add_argument("--version", action="version", version=fusedlinear.__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: object, text: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        made.set_defaults(function=function)
        return made

    sub = command("run", _run, "time a grid of cases; with no shapes, a short default suite")
    for title, table in (("what to run", options.GRID), ("how to run it", options.SETTINGS)):
        group = sub.add_argument_group(title)
        for key, option in table.items():
            if option.metavar is None:
                group.add_argument(options.flag(key), action=argparse.BooleanOptionalAction, help=option.help)
            else:
                action = "append" if option.many else "store"
                group.add_argument(options.flag(key), action=action, metavar=option.metavar, help=option.help)
    sub.add_argument("--config", type=Path, metavar="FILE", help="TOML with the same options; flags win")
    existing = sub.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the sweep in --out")
    existing.add_argument("--overwrite", action="store_true", help="replace the results in --out")

    sub = command("compare", _compare, "show changes beyond the noise; exit 1 on a regression")
    sub.add_argument("old", type=Path, metavar="OLD.json")
    sub.add_argument("new", type=Path, metavar="NEW.json")
    sub.add_argument("--threshold", type=float, default=5, metavar="PERCENT", help="least change; default 5")

    sub = command("report", _report, "print stored results")
    sub.add_argument("results", type=Path, metavar="RESULTS.json")
    sub.add_argument("--out", type=Path, metavar="DIR", help="also write their CSV and charts here")
    sub.add_argument("--overwrite", action="store_true", help="replace the CSV and charts in --out")

    sub = command("suites", _suites, "list the named suites, or the cases of one")
    sub.add_argument("name", nargs="?", metavar="NAME")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or (words[0].startswith("--") and words[0] not in ("--help", "--version")):
        words.insert(0, "run")
    arguments = parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # results may hold text that the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.function(arguments, Console(markup=False, emoji=False, highlight=False))
    except (UsageError, OSError) as error:
        print(f"fusedlinear-bench: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
