"""`.ci/gpu`: what a command leaves however it ends, and how that reaches the docs.

The archives here hold the made-up figures of results-v1.json, and are published into a temporary folder.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fusedlinear_bench import cli, grid, options
from fusedlinear_bench.results import load
from gpu_runner import ROOT, archive, publish
from gpu_runner.__main__ import main, unused_name
from gpu_runner.archive import Manifest, StageRecord
from gpu_runner.stages import COMMANDS, STAGES, Setting
from gpu_runner.supervisor import GRACE_SECONDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA runners are Linux machines")

STORED = Path(__file__).with_name("results-v1.json")
# Runs each NAME=SCRIPT of its arguments as a stage, by the shell, with the stage's folder as $1.
SUPERVISED = """
import sys, pathlib, types
from gpu_runner import supervisor
supervisor.ARCHIVE_SECONDS, supervisor.GRACE_SECONDS = 0.1, 0.5
def stage(script):
    command = lambda setting: ["sh", "-c", script, "sh", str(setting.folder)]
    return types.SimpleNamespace(weight=1, command=command)
out, seconds, *given = sys.argv[1:]
stages = {name: stage(script) for name, script in (each.split("=", 1) for each in given)}
sys.exit(supervisor.Supervisor("trial", stages, pathlib.Path(out), "eager", False).run(float(seconds)))
"""
TEST_LOG = "2 workers [3 items]\n[gw0] [ 33%] PASSED t.py::good \n[gw1] [ 66%] FAILED t.py::bad[a b] \n"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def supervised(tmp_path, out):
    commands = []

    def start(seconds, **stages):
        given = [f"{name}={script}" for name, script in stages.items()]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "bench"), "TMPDIR": str(tmp_path)}
        command = [sys.executable, "-c", SUPERVISED, out, str(seconds), *given]
        commands.append(subprocess.Popen(command, env=environment))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
        command.wait()


def eventually(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def states(path):
    manifest = json.loads(archive.read(path)[archive.MANIFEST_FILE])
    return {name: record["state"] for name, record in manifest["stages"].items()}


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_a_command_that_is_cut_off_leaves_an_archive_a_summary_and_no_process(supervised, out, name):
    number, summary = signal.Signals[name], out / "trial.txt"
    stubborn = f"trap '' INT TERM; sleep 600 & echo $! > $1/pid; printf %s '{TEST_LOG}'; wait"
    command = supervised(600, rows=f"cp '{STORED}' $1/results.json", tests=stubborn, later="true")
    assert eventually(lambda: summary.exists() and "1 failed" in summary.read_text())
    command.send_signal(number)
    assert command.wait() == (-number if name == "SIGKILL" else 128 + number)

    left = [each for each in os.listdir(out) if name != "SIGKILL" or not each.endswith(".tmp")]
    assert sorted(left) == ["trial.tar.gz", "trial.txt"]
    assert states(out / "trial.tar.gz") == {"rows": "passed", "tests": "unfinished", "later": "not run"}
    files, text = archive.read(out / "trial.tar.gz"), summary.read_text()
    assert files["rows/results.json"] == STORED.read_bytes() and files["tests.log"].decode() == TEST_LOG
    assert "3 tests: 1 passed, 1 failed\n  failed: t.py::bad[a b]\n" in text
    assert "2 ok, 1 out of memory" in text and "tests: unfinished" in text
    assert eventually(lambda: has_ended(int(files["tests/pid"])))


def test_an_interrupted_stage_gets_its_report_into_the_archive(supervised, out):
    command = supervised(600, tests="trap 'echo report; exit' INT; echo ready; sleep 600 & wait")
    path = out / "trial.tar.gz"
    assert eventually(lambda: path.exists() and archive.read(path).get("tests.log"))
    command.terminate()
    command.wait()
    assert archive.read(path)["tests.log"] == b"ready\nreport\n"


def test_a_stage_that_fails_or_overruns_leaves_time_for_the_later_ones(supervised, out):
    stages = {"fails": "exit 3", "hangs": "trap '' INT; sleep 600", "a": "true", "b": "true", "c": "true"}
    assert supervised(8, **stages).wait() == 1
    assert list(states(out / "trial.tar.gz").values()) == ["failed", "out of time", *["passed"] * 3]


@pytest.mark.slow
def test_with_no_gpu_nothing_runs_and_the_archive_says_so(out):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([ROOT / ".ci/gpu", "--out", "."], cwd=out, env=environment, capture_output=True)
    assert done.returncode == 1 and b"no CUDA GPU" in done.stdout
    assert states(out / "first.tar.gz") == {"machine": "failed", "forms": "not run", "headline": "not run"}


@pytest.mark.slow
def test_a_rehearsal_measures_and_is_never_published(out, checkout, capsys):
    command = [ROOT / ".ci/gpu", "headline", "--rehearse", "--out", out]
    done = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    text = (out / "headline.txt").read_text()
    assert "REHEARSAL" in text and "rows: 1 ok" in text and "geometric mean" not in text
    assert refused([out / "headline.tar.gz"], checkout, capsys, "is a rehearsal")


def test_the_commands_fit_a_short_loan_and_cover_every_stage():
    short = [command for name, command in COMMANDS.items() if name != "all"]
    assert [stage for command in short for stage in command.stages] == list(STAGES)
    assert 60 * COMMANDS["first"].minutes + GRACE_SECONDS < 8 * 60
    assert all(60 * command.minutes + GRACE_SECONDS < 10 * 60 for command in short)


@pytest.mark.parametrize("stage", publish.BENCHMARKS)
def test_the_benchmark_accepts_what_it_is_given_on_a_gpu(stage, tmp_path):
    for peers in {command.peers for command in COMMANDS.values()}:
        words = STAGES[stage].command(Setting(tmp_path, 100, peers, rehearsal=False))[3:]
        given = vars(cli.parser().parse_args(words))
        chosen = options.from_flags({key: given[key] for key in options.OPTIONS if given[key] is not None})
        assert grid.expand(chosen, "cuda") and chosen["budget"] < 100


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("kernel", "no stage is called 'kernel'"),
        ("first torch", "one command"),
        ("--minutes 0", "above zero"),
    ],
)
def test_bad_arguments_are_named(out, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main([*words.split(), "--out", str(out)])
    assert message in capsys.readouterr().err and os.listdir(out) == []


def test_a_command_replaces_no_earlier_archive(out):
    (out / "first.tar.gz").touch()
    assert [unused_name("first", out) for _ in range(2)] == ["first-2", "first-3"]


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    for folder in (publish.RESULTS_FOLDER, publish.PAGE.parent):
        (root / folder).mkdir(parents=True)
    shutil.copy(ROOT / publish.PAGE, root / publish.PAGE)
    return root


@pytest.fixture
def packed(tmp_path, out):
    def pack(name="first", machine="cuda", measured_on="cuda", commit="abc123"):
        work, results = tmp_path / f"work-{name}", json.loads(STORED.read_text())
        results["machine"] |= {"kind": measured_on, "device": "Made-up GPU"}
        results["commit"] = commit
        probed = {"kind": machine, "device": "Made-up GPU", "description": "Made-up GPU", "commit": commit}
        for path, content in {"machine/machine.json": probed, "headline/results.json": results}.items():
            (work / path).parent.mkdir(parents=True)
            (work / path).write_text(json.dumps(content))
        (work / "forms.log").write_text(TEST_LOG)
        stages = {"forms": StageRecord("failed", 1), "headline": StageRecord("passed", 1)}
        archive.write(Manifest(name, False, "2000-01-01", stages), work, out)
        return out / f"{name}.tar.gz"

    return pack


def refused(archives, checkout, capsys, message):
    def content():
        return {path: path.is_file() and path.read_bytes() for path in checkout.rglob("*")}

    before, code = content(), publish.main(list(map(str, archives)), checkout)
    return code == 2 and message in capsys.readouterr().err and content() == before


def test_an_archive_becomes_stored_results_and_a_table(packed, checkout):
    before = (checkout / publish.PAGE).read_text("utf-8")
    assert publish.main([str(packed())], checkout) == 0
    folder, page = checkout / "bench/results/made-up-gpu", (checkout / publish.PAGE).read_text("utf-8")
    assert sorted(os.listdir(folder)) == ["first.txt", "headline.json"]
    assert load(folder / "headline.json").rows == load(STORED).rows
    for text in (
        "| 100 µs | device | 6.00x |",
        "| 0.50x |",
        "**out of memory**",
        "abc123",
        "failed: t.py::bad",
    ):
        assert text in page
    assert page.startswith(before.partition(publish.BEGIN)[0]) and page.endswith(
        before.partition(publish.END)[2]
    )


def test_published_results_are_replaced_only_on_request(packed, checkout, capsys):
    old, new = packed(), packed("headline", commit="def456")
    assert refused([old, new], checkout, capsys, "both hold headline.json")
    assert [publish.main([str(old)], checkout) for _ in range(2)] == [0, 0]
    assert refused([new], checkout, capsys, "--overwrite")
    assert publish.main([str(new), "--overwrite"], checkout) == 0
    assert load(checkout / "bench/results/made-up-gpu/headline.json").commit == "def456"


@pytest.mark.parametrize("kind", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    ("where", "message"), [("machine", "found no GPU"), ("measured_on", "not measured on")]
)
def test_times_from_elsewhere_are_never_published_as_a_gpus(packed, checkout, capsys, kind, where, message):
    assert refused([packed(**{where: kind})], checkout, capsys, message)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_archive_is_named(packed, checkout, capsys, kept):
    path = packed()
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert refused([path], checkout, capsys, "first.tar.gz is damaged")


def test_the_docs_show_exactly_what_is_stored():
    page = (ROOT / publish.PAGE).read_text("utf-8")
    assert page.partition(publish.BEGIN)[2].partition(publish.END)[0].strip() == publish.section(ROOT)
