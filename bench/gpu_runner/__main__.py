"""Test and benchmark this checkout on a CUDA runner. See docs/cuda-runners.md."""

from __future__ import annotations

import argparse
import io
import math
import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from gpu_runner import archive
from gpu_runner.stages import COMMANDS, PROBE, STAGES, Command, Probe
from gpu_runner.supervisor import Supervisor


def unused_name(name: str, out: Path) -> str:
    """`name`, numbered if an earlier command has left files under it. The name is taken on return."""
    for number in count(1):
        candidate = name if number == 1 else f"{name}-{number}"
        archive_path, summary_path = archive.paths(out, candidate)
        if not archive_path.exists():
            try:
                summary_path.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
    return candidate


def main(arguments: Sequence[str] | None = None) -> int:
    commands = "; ".join(f"{name}: {' '.join(command.stages)}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        ".ci/gpu", description=__doc__, epilog="`.ci/gpu publish ARCHIVE` puts results into the docs."
    )
    parser.add_argument("words", nargs="*", metavar="COMMAND | STAGE", help=f"default first. {commands}")
    parser.add_argument("--out", type=Path, default=Path("out/gpu"), metavar="DIR", help="default out/gpu")
    parser.add_argument("--minutes", type=float, help="for all the stages together")
    parser.add_argument("--rehearse", action="store_true", help="a little of each stage, with no GPU")
    options = parser.parse_intermixed_args(arguments)

    words = list(dict.fromkeys(options.words)) or ["first"]
    if len(words) == 1 and words[0] in COMMANDS:
        command = COMMANDS[words[0]]
    elif unknown := [word for word in words if word not in STAGES]:
        parser.error(
            f"no stage is called {unknown[0]!r}; expected one command ({', '.join(COMMANDS)}) "
            f"or any stages ({', '.join(STAGES)})"
        )
    else:
        command = Command(tuple(words))
    minutes = command.minutes if options.minutes is None else options.minutes
    if not 0 < minutes < math.inf:
        parser.error(f"--minutes is {minutes}; expected a number above zero")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        name = unused_name("-".join(words), options.out)
    except OSError as error:
        parser.error(f"cannot write to --out {options.out}: {error.strerror}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # logs may hold text that the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    stages = {PROBE: Probe(), **{stage: STAGES[stage] for stage in command.stages}}
    return Supervisor(name, stages, options.out, command.peers, options.rehearse).run(60 * minutes)


if __name__ == "__main__":
    raise SystemExit(main())
