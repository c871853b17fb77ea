"""Stored results: opening, printing, exporting and comparing them.

results-v1.json pins format version 1 and must never be rewritten. Its figures are made up.
"""

import csv
import io
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fusedlinear_bench import charts, suites
from fusedlinear_bench.cli import main
from fusedlinear_bench.results import load, save
from fusedlinear_bench.spreadsheet import write_csv

STORED = Path(__file__).with_name("results-v1.json")


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_a_version_1_file_opens_whole(tmp_path):
    save(load(STORED), tmp_path / "again.json")
    assert contains(json.loads((tmp_path / "again.json").read_text()), json.loads(STORED.read_text()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "results.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert load(tmp_path) == load(STORED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rows": [', '"rows": ', "is not JSON"),
        ('"fusedlinear-bench"', '"other"', "not a results file"),
        ('"version": 1', '"version": 2', "format version 2"),
        ('"median": 0.0001,', '"median": "fast",', "rows[0].contenders.fused.device.median is 'fast'"),
        ('"median": 0.0001,', '"median": 0,', "expected a positive time"),
        ('"machine":', '"engine":', "machine is missing"),
        ('"median": 0.0001,', '"median": "0.5",', "rows[0].contenders.fused.device.median is '0.5'"),
        ('"bias": true', '"bias": 1', "rows[0].case.bias is 1"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, capsys, old, new, message):
    (tmp_path / "bad.json").write_text(STORED.read_text().replace(old, new, 1))
    assert main(["report", str(tmp_path / "bad.json")]) == 2
    assert message in (error := capsys.readouterr().err) and "bad.json" in error


def test_keys_of_a_later_release_are_passed_over(tmp_path):
    (tmp_path / "results.json").write_text(STORED.read_text().replace('"median":', '"later": 1, "median":'))
    assert load(tmp_path) == load(STORED)


def test_text_that_the_locale_cannot_encode_is_escaped(tmp_path, monkeypatch):
    results = load(STORED)
    results.machine.device = "Procéssor"
    save(results, tmp_path / "results.json")
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", str(tmp_path)]) == 0
    assert rb"Proc\xe9ssor" in out.buffer.getvalue()


def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    results, path = load(STORED), tmp_path / "results.json"
    save(results, path)

    def half(self, content):
        self.write_text("{")
        raise OSError("no space left")

    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(OSError, match="no space"):
        save(replace(results, rows=[]), path)
    assert load(path) == results and os.listdir(tmp_path) == ["results.json"]


@pytest.mark.parametrize("columns", [80, 120])
def test_the_report_fits_and_shows_losses_and_failures_without_colour(monkeypatch, capsys, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert main(["report", str(STORED)]) == 0
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= columns and "…" not in out
    for text in (
        "100 us*",
        "6.00x",
        "v 0.50x",
        "#3 out of memory",
        "cublaslt failed",
        'Missed "3x best',
        "[bold]",
    ):
        assert text in out


def test_report_draws_again_but_replaces_nothing_unasked(tmp_path):
    command = ["report", str(STORED), "--out", str(tmp_path)]
    assert main(command) == 0
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        "heatmap.png",
        "results.csv",
        "speedup.png",
    ]
    assert main(command) == 2


def test_charts_of_too_many_workloads_keep_the_worst():
    results = load(STORED)
    win, loss, _ = results.rows
    results.rows = [*(replace(win, case=case) for case in suites.random_cases(60)), loss]
    series, caption = charts.select(results)
    assert len(series) == 48 and loss.case.workload in series and "48 worst of 61" in caption


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1"])
def test_text_in_the_csv_stays_text(tmp_path, text):
    results = load(STORED)
    results.rows[0].note = results.rows[0].commit = text
    write_csv(results, tmp_path)
    line = next(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert line["note"] == line["commit"] == "'" + text
    assert float(line["fused_device_us"]) == 100


@pytest.fixture
def compared(tmp_path, capsys):
    """The exit code and output of comparing the stored file with an edited copy."""

    def compare(edit, *flags):
        results = load(STORED)
        edit(results)
        save(results, tmp_path / "new.json")
        code = main(["compare", str(STORED), str(tmp_path / "new.json"), *flags])
        return code, "".join(capsys.readouterr())

    return compare


@pytest.mark.parametrize(
    ("factor", "spread", "flags", "code", "text"),
    [
        (1.04, 0.0, [], 0, "3 within the noise"),
        (1.2, 0.01, [], 1, "+20%"),
        (1.2, 0.3, [], 0, "3 within the noise"),
        (1.2, 0.01, ["--threshold", "25"], 0, "3 within the noise"),
        (0.5, 0.01, [], 0, "1 improvement"),
    ],
)
def test_compare_reports_only_changes_beyond_the_noise(compared, factor, spread, flags, code, text):
    def edit(results):
        timing = results.rows[0].entry("fused").device
        timing.median, timing.spread = timing.median * factor, spread

    found, out = compared(edit, *flags)
    assert found == code and text in out and "machines differ" not in out


def test_a_row_that_stopped_working_or_grew_is_a_regression(compared):
    assert compared(lambda results: setattr(results.rows[0], "status", "wrong"))[0] == 1
    assert compared(lambda results: setattr(results.rows[0].entry("fused"), "peak_bytes", 10**9))[0] == 1


def test_compare_says_when_the_machines_differ(compared):
    code, out = compared(lambda results: results.machine.versions.update(torch="9.9"))
    assert code == 0 and "machines differ" in out and "-> 9.9" in out


def test_compare_counts_missing_cases_and_refuses_unrelated_files(compared):
    assert "1 case(s) are only in the old file" in compared(lambda results: results.rows.pop())[1]
    code, out = compared(lambda results: results.rows.clear())
    assert code == 2 and "no case in common" in out


def test_suites_lists_every_name_and_a_suites_cases(capsys):
    assert main(["suites"]) == 0
    out = capsys.readouterr().out
    assert all(name in out for name in suites.NAMES)
    assert main(["suites", "gated"]) == 0
    assert "4096-11008-4096 gated silu bf16" in capsys.readouterr().out
