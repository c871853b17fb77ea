import json

import pytest

from fusedlinear_bench import audit
from fusedlinear_bench.cases import Case
from fusedlinear_bench.devices import open_device


def test_each_candidate_is_timed_beside_the_pick(kernels, tmp_path):
    case, out = Case(8, (16, 16), dtype="float16"), tmp_path / "planner.json"
    (row,) = audit.run([case], open_device(None, "triton"), out, seconds=60)
    assert json.loads(out.read_text())["rows"] == [row]
    assert "torch GEMM" in [each["plan"] for each in row["candidates"]]
    (picked,) = [each for each in row["candidates"] if each["picked"]]
    assert row["gap"] == pytest.approx(picked["wall"] / min(each["wall"] for each in row["candidates"]))


def test_the_summary_names_the_worst_and_the_slower():
    rows = [{"problem": "a", "gap": 1.0, "slower": False}, {"problem": "b", "gap": 4.0, "slower": True}, {}]
    text = audit.summary(rows)
    assert "2 problems timed, 1 failed" in text and "2.000x" in text
    assert "4.00x at worst (b)" in text and "Slower than eager: b." in text
