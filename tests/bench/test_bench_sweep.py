"""The `run` command: what it writes, and that no finished row is ever lost."""

import csv
import json
import os
import platform
import signal
import sys
import threading
from pathlib import Path

import pytest
from bench_doubles import SteadyCpu

from fusedlinear_bench import ahead, contenders, devices, provenance, run, suites, sweep
from fusedlinear_bench.cli import main
from fusedlinear_bench.results import load
from support import python

ROOT = Path(__file__).parents[2]
THREE = "--rows 1,2,3 --widths 4,2 --peers eager"
MODEL = """from torch import nn
def make():
    return nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))
def nothing():
    return None
"""


@pytest.fixture
def device(monkeypatch):
    steady = SteadyCpu()
    monkeypatch.setattr(run, "open_device", lambda name, backend: steady)
    monkeypatch.delenv("FUSEDLINEAR_BACKEND", raising=False)
    return steady


@pytest.fixture
def bench(device, tmp_path, monkeypatch):
    """Runs the command into tmp_path, without charts."""
    monkeypatch.setattr(run, "write_charts", lambda results, folder: None)
    return lambda flags: main(["run", *flags.split(), "--out", str(tmp_path)])


@pytest.fixture
def measured(monkeypatch):
    """Logs each step, and first calls `measured.before[step]` if there is one."""

    class Log(list):
        before: dict

    log, real = Log(), sweep.measure
    log.before = {}

    def measure(case, names, *rest):
        log.before.pop(len(log), lambda: None)()
        log.append((case.rows, len(names)))
        return real(case, names, *rest)

    monkeypatch.setattr(sweep, "measure", measure)
    return log


def rows_in(folder):
    return [row.case.rows for row in load(folder).rows]


def test_a_grid_gives_a_table_json_csv_and_charts(device, tmp_path, capsys):
    flags = "--rows 1,33 --widths 5,9,2 --activation relu,sigmoid --dtype float32,bfloat16 --peers eager"
    assert main(["run", *flags.split(), "--out", str(tmp_path)]) == 0
    written = sorted(path.name for path in tmp_path.glob("[!.]*"))
    assert written == ["heatmap.png", "results.csv", "results.json", "speedup.png"]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in tmp_path.glob("*.png"))
    results = load(tmp_path)
    assert results.complete and [row.status for row in results.rows] == ["ok"] * 8
    assert all(
        row.route == "torch" and row.floor_share and not row.timing("fused", "device") for row in results.rows
    )
    lines = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [(line["rows"], line["widths"]) for line in lines] == [("1", "5x9x2"), ("33", "5x9x2")] * 4
    assert "geometric mean" in capsys.readouterr().out
    text = (tmp_path / "results.json").read_text()
    assert str(tmp_path) not in text and str(ROOT) not in text and f'"{platform.node()}"' not in text


def test_with_no_arguments_the_default_suite_runs_into_a_new_folder(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(suites.DEFAULTS, "cpu", suites.DEFAULTS["interpreter"])
    assert main([]) == 0
    [path] = tmp_path.glob("out/bench-*/results.json")
    assert [list(row.contenders) for row in load(path).rows] == [["eager", "fused"]] * 4


def test_a_model_is_found_in_the_current_folder(bench, tmp_path, monkeypatch):
    (tmp_path / "my_tokens.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    models = "--model my_tokens:nothing --model my_tokens:make"
    assert bench(f"{models} --input-shape 3 --vocab 11 --rows 2 --mode train --peers eager") == 1
    broken, good = load(tmp_path).rows
    assert broken.status == "failed" and "expected an nn.Module" in broken.note
    assert (good.status, good.route) == ("ok", "torch")


def test_earlier_results_are_replaced_only_on_request(bench, tmp_path, capsys):
    bench(THREE)
    before = (tmp_path / "results.json").read_bytes()
    assert bench("--rows 5 --widths 4,2 --peers eager") == 2
    assert "--resume" in capsys.readouterr().err
    assert bench("--rows 5 --widths 4,2 --peers eagre --overwrite") == 2
    assert (tmp_path / "results.json").read_bytes() == before
    assert bench("--rows 5 --widths 4,2 --peers eager --overwrite") == 0
    assert rows_in(tmp_path) == [5]


@pytest.mark.parametrize("flags", [THREE, ""])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_finished_rows_and_resume_runs_the_rest(bench, measured, tmp_path, flags, number):
    on_disk = []
    measured.before[2] = lambda: (on_disk.extend(rows_in(tmp_path)), signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert bench(THREE) == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    first = load(tmp_path)
    assert on_disk == [1, 2] and not first.complete and (tmp_path / "results.csv").exists()
    assert bench(f"{flags} --resume") == 0
    assert measured == [(1, 2), (2, 2), (3, 2)]
    assert load(tmp_path).complete and load(tmp_path).rows[:2] == first.rows


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_a_second_run_into_a_busy_folder_is_refused(bench, measured, tmp_path, capsys, flag):
    codes = []
    measured.before[1] = lambda: codes.append(bench(f"--rows 9 --widths 4,3 --peers eager {flag}"))
    assert bench(THREE) == 0
    assert codes == [2] and "another run is writing" in capsys.readouterr().err
    assert rows_in(tmp_path) == [1, 2, 3]
    assert bench("--rows 9 --resume") == 0
    assert rows_in(tmp_path) == [1, 2, 3, 9]


def test_resuming_nothing_needs_cases(device, tmp_path, capsys):
    assert main(["run", "--resume", "--out", str(tmp_path / "mistyped")]) == 2
    assert "to resume" in capsys.readouterr().err and os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_run_needs_neither_matplotlib_nor_pydantic(tmp_path):
    hidden = "import sys; sys.modules.update(matplotlib=None, pydantic=None)"
    script = f"{hidden}; from fusedlinear_bench.cli import main; main(sys.argv[1:]); main(['report', 'DIR'])"
    flags = "run --rows 8 --widths 16,4 --peers eager --seconds 0.01 --out DIR"
    done = python("-c", script, *flags.split(), cwd=tmp_path)
    assert rows_in(tmp_path / "DIR") == [8] and (tmp_path / "DIR/results.csv").exists()
    assert "pip install matplotlib" in done.stdout and "report DIR/results.json --out DIR" in done.stdout
    assert "pip install pydantic" in done.stderr


def test_jobs_compile_ours_then_the_peers_before_any_timing(bench, measured, tmp_path, monkeypatch):
    asked = []

    def in_parallel(calls, jobs, budget):
        assert (measured, jobs, budget) == ([], 3, 3600)
        asked.extend((case.rows, name) for case, name in calls)
        return {key: 100 + call() for key, call in calls.items() if key[0].rows == 1}

    monkeypatch.setattr("torch.compile", lambda model, **options: model)
    monkeypatch.setattr(ahead, "in_parallel", in_parallel)
    assert bench("--rows 1,2 --widths 4,2 --peers compile --jobs 3 --budget 1h") == 0
    assert asked == [(1, "fused"), (2, "fused"), (1, "compile-plain"), (2, "compile-plain")]
    # The first call on record is the one that compiled. The clock is a supplied one.
    firsts = [[entry.first_call_seconds for entry in row.contenders.values()] for row in load(tmp_path).rows]
    assert firsts == [pytest.approx([0.05, 100.05, 100.05]), pytest.approx([0.05] * 3)]


def test_the_budget_ends_the_sweep_and_says_how_to_go_on(bench, measured, device, tmp_path, capsys):
    measured.before[1] = lambda: setattr(device.clock, "now", device.clock.now + 7200)
    assert bench(f"{THREE} --budget 1h") == 0
    assert rows_in(tmp_path) == [1] and not load(tmp_path).complete
    assert "budget is spent" in (out := capsys.readouterr().out) and "--resume" in out


def test_the_budget_cuts_into_a_call_that_does_not_return():
    with pytest.raises(sweep.OutOfTime), sweep.deadline(1e-3):
        for _ in range(6000):
            threading.Event().wait(0.01)


def test_compiling_comes_after_every_case_has_a_row(bench, measured, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda model, **options: model)
    measured.before[3] = lambda: signal.raise_signal(signal.SIGTERM)
    bench("--rows 1,2 --widths 4,2 --peers compile")
    assert [len(row.contenders) for row in load(tmp_path).rows] == [3, 2]
    bench("--resume")
    assert measured == [(1, 2), (2, 2), (1, 3), (2, 3)]
    assert all(row.speedup("compile") for row in load(tmp_path).rows)


def test_a_row_outlives_a_failed_attempt_to_add_a_peer(bench, tmp_path, monkeypatch):
    bench(THREE)
    before = load(tmp_path).rows[0]
    monkeypatch.setattr(contenders, "fused", lambda workload: 1 / 0)
    bench("--peers cublaslt --resume")
    after = load(tmp_path).rows[0]
    assert after.entry("fused") == before.entry("fused") and after.entry("cublaslt").status == "failed"


def test_resume_refuses_to_mix_machines(bench, device, tmp_path, capsys):
    bench(THREE)
    device.name = "another"
    assert bench("--rows 4 --resume") == 2
    assert "-> another" in capsys.readouterr().err
    assert rows_in(tmp_path) == [1, 2, 3]


def test_the_sweep_goes_on_past_a_case_that_does_not_fit(bench, tmp_path, capsys):
    assert bench("--rows 2^50,2 --widths 4,2 --peers eager") == 0
    assert [row.status for row in load(tmp_path).rows] == ["out of memory", "ok"]
    assert "#1 out of memory" in capsys.readouterr().out


def test_a_lost_device_stops_the_sweep_rather_than_failing_every_row(bench, device, tmp_path):
    def lost():
        raise RuntimeError("an illegal memory access was encountered")

    device.release = lost
    assert bench(THREE) == 1
    assert rows_in(tmp_path) == [1]


def test_the_interpreter_is_labelled_and_never_counts_as_a_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    machine = provenance.describe_machine(devices.open_device(None, "triton"), "triton")
    assert machine.kind == "interpreter" and "say nothing of a GPU" in str(machine)
    assert devices.open_device(None, "auto").kind == "cpu"


def test_the_commit_is_optional_where_there_is_no_git(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("FUSEDLINEAR_COMMIT", raising=False)
    assert provenance.commit() is None
    monkeypatch.setenv("FUSEDLINEAR_COMMIT", "abc123")
    assert provenance.commit() == "abc123"


@pytest.mark.slow
def test_the_module_runs_with_no_install(tmp_path):
    flags = "run --rows 8 --widths 16,4 --peers eager --seconds 0.01 --out DIR"
    python("-m", "fusedlinear_bench", *flags.split(), cwd=tmp_path)
    assert [str(row.case) for row in load(tmp_path / "DIR").rows] == ["16-4 relu fp32, 8 rows"]


@pytest.mark.slow
def test_pytest_bench_saves_the_same_cases(tmp_path):
    flags = "--suite=latency --rows=2 --peers=eager --benchmark-max-time=0.001 --benchmark-json=saved.json"
    alone = {"PYTEST_XDIST_WORKER": None, "OMP_NUM_THREADS": "1"}  # a worker may not run benchmarks
    python(
        "-m", "pytest", str(ROOT / "bench"), "-p", "no:cacheprovider", *flags.split(), cwd=tmp_path, **alone
    )
    saved = json.loads((tmp_path / "saved.json").read_text())["benchmarks"]
    assert len(saved) == 6
    assert {each["group"] for each in saved} == {
        f"{case.workload}, 2 rows" for case in suites.suite("latency")
    }
