"""Store the results in archives of `.ci/gpu` under bench/results/, and tabulate them in docs/results.md."""

from __future__ import annotations

import argparse
import json
import re
import sys
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from fusedlinear.measuring.units import duration
from fusedlinear_bench import results as stored
from fusedlinear_bench.contenders import COMPILED, OURS
from fusedlinear_bench.errors import UsageError
from fusedlinear_bench.files import replace_file
from gpu_runner import ROOT, archive
from gpu_runner.stages import PROBE, STAGES, Benchmark

RESULTS_FOLDER, PAGE = Path("bench/results"), Path("docs/results.md")
BEGIN, END = "<!-- `.ci/gpu publish` writes from here -->", "<!-- to here -->"
NOT_MEASURED = "Not measured."
BENCHMARKS = [name for name, stage in STAGES.items() if isinstance(stage, Benchmark)]


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))


def publishable(path: Path) -> dict[Path, bytes]:
    """The files that an archive adds to bench/results/. Raises unless all of it comes from a GPU."""
    try:
        files = archive.read(path)
        manifest = json.loads(files[archive.MANIFEST_FILE])
        if (manifest["format"], manifest["version"]) != (archive.FORMAT, archive.VERSION):
            raise UsageError(
                f"{path} is not an archive of format {archive.FORMAT}, version {archive.VERSION}"
            )
        if manifest["rehearsal"]:
            raise UsageError(f"{path} is a rehearsal, and its times say nothing of a GPU")
        machine = json.loads(files.get(f"{PROBE}/{archive.MACHINE_FILE}", "null"))
        if not machine or machine["kind"] != "cuda":
            raise UsageError(f"{path} comes from a command that found no GPU")
        folder = RESULTS_FOLDER / _slug(machine["device"])
        found = {folder / f"{_slug(manifest['name'])}.txt": files[archive.SUMMARY_FILE]}
    except (tarfile.TarError, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged, or is no archive of .ci/gpu: {error!r:.100}") from None

    for name in BENCHMARKS:
        if content := files.get(member := f"{name}/{archive.RESULTS_FILE}"):
            results = stored.parse(content, f"{member} in {path}")
            if results.machine.kind != "cuda":
                raise UsageError(f"{member} in {path} was not measured on a GPU, but on: {results.machine}")
            if results.rows:
                found[folder / f"{name}.json"] = content
    if content := files.get(f"planner/{archive.PLANNER_FILE}"):
        found[folder / archive.PLANNER_FILE] = content
    return found


def _line(row: stored.Row) -> str:
    def ratio(rival: str) -> str:
        speedup = row.speedup(rival)
        return "not measured" if speedup is None else f"{speedup:.2f}x"

    cells = [row.case.workload, f"{row.case.rows:,}"]
    if row.status == stored.OK and (timing := row.timing(OURS)):
        time = duration(timing.median).replace("us", "µs")
        cells += [time, row.clock, ratio("eager"), ratio("compile"), row.route]
    else:
        cells += [f"**{row.status}**", "", "", "", row.route]
    return f"| {' | '.join(cells)} |"


def _table(path: Path) -> list[str]:
    results = stored.load(path)
    peers = [f"`{name}`" for name in COMPILED if any(row.entry(name).wall for row in results.rows)]
    versions, link = results.machine.versions, f"../{RESULTS_FOLDER}/{path.parent.name}/{path.name}"
    caption = (
        f"[`{path.stem}`]({link}) on {results.machine.device}, {results.started[:10]}, "
        f"commit {results.commit or 'not recorded'}, "
        f"torch {versions.get('torch')}, Triton {versions.get('triton')}.\n"
        f"`torch.compile` variants timed: {', '.join(peers) or 'none'}."
    )
    header = "| workload | rows | time | clock | vs eager | vs `compile` | route |"
    rule = "| --- | ---: | ---: | --- | ---: | ---: | --- |"
    unfinished = "" if results.complete else " The sweep was not finished."
    return [caption + unfinished, "\n".join([header, rule, *map(_line, results.rows)])]


def section(root: Path) -> str:
    """The text for the docs, from every GPU's folder under bench/results/."""
    paragraphs = []
    for folder in sorted(path for path in (root / RESULTS_FOLDER).iterdir() if path.is_dir()):
        paragraphs.append(f"### {folder.name}")
        for name in BENCHMARKS:
            if (path := folder / f"{name}.json").exists():
                paragraphs += _table(path)
        paragraphs += [f"```text\n{path.read_text('utf-8')}```" for path in sorted(folder.glob("*.txt"))]
    return "\n\n".join(paragraphs) or NOT_MEASURED


def publish(archives: Sequence[Path], root: Path, overwrite: bool) -> list[Path]:
    """Check everything, and only then write. Returns the files written, relative to `root`."""
    before, _, rest = (root / PAGE).read_text("utf-8").partition(BEGIN)
    _, marked, after = rest.partition(END)
    if not marked:
        raise UsageError(f"{PAGE} lacks the lines {BEGIN} and {END}, between which the tables go")
    files: dict[Path, bytes] = {}
    for path in archives:
        for target, content in publishable(path).items():
            if files.setdefault(target, content) != content:
                raise UsageError(f"{path} and an earlier archive both hold {target.name}; give one of them")
            if (root / target).exists() and (root / target).read_bytes() != content and not overwrite:
                raise UsageError(f"{target} holds other results; replace them with --overwrite")
    for target, content in files.items():
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        replace_file(root / target, content)
    replace_file(root / PAGE, f"{before}{BEGIN}\n\n{section(root)}\n\n{END}{after}".encode())
    return [*files, PAGE]


def main(arguments: Sequence[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(".ci/gpu publish", description=__doc__)
    parser.add_argument("archives", nargs="+", type=Path, metavar="ARCHIVE")
    parser.add_argument("--overwrite", action="store_true", help="replace this GPU's earlier results")
    options = parser.parse_args(arguments)
    try:
        print("Wrote:", *publish(options.archives, root, options.overwrite), sep="\n  ")
    except (UsageError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
