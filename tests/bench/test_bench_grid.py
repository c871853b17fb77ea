"""Flags and TOML files become the cases that the user meant, or an error that names the cause."""

from pathlib import Path

import pytest

from fusedlinear_bench import grid, options, suites
from fusedlinear_bench.cases import Case
from fusedlinear_bench.cli import main
from fusedlinear_bench.errors import UsageError
from fusedlinear_bench.run import layered

SWEEP = """# größer
rows = [1, "8..16"]
dtype = "bfloat16"
peers = ["eager"]

[[grid]]
widths = [5, 9, 2]
output-activation = "softmax"

[[grid]]
widths = [[16, 4], "8-8"]
rows = 3
bias = false
"""


def cases(**flags):
    return grid.expand(options.from_flags(flags), "cpu")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1,33", [1, 33]),
        ("1..8", [1, 2, 4, 8]),
        ("3:20", [3, 4, 8, 16, 20]),
        ("2^3-2^5, 8", [8, 16, 32]),
        ("4..4", [4]),
    ],
)
def test_rows_take_lists_and_ranges_in_powers_of_two(text, rows):
    assert [case.rows for case in cases(rows=[text], widths=["4,2"])] == rows


def test_a_grid_is_the_product_of_its_axes():
    found = cases(
        rows=["1,33"], widths=["5,9,2", "16x4", "5-9-2"], activation=["ReLU,sin:30"], dtype=["float32,bf16"]
    )
    assert len(found) == len(set(found)) == 16
    assert Case(33, (16, 4), "sin:30", dtype="bfloat16") in found


def test_a_layer_ends_in_its_activation_and_an_mlp_does_not():
    layer, mlp = cases(rows=["1"], widths=["4,2", "4,3,2"], activation=["leaky_relu:0.2"])
    assert [str(each) for each in layer.activations] == ["leaky_relu(0.2)"]
    assert [str(each) for each in mlp.activations] == ["leaky_relu(0.2)", "identity"]


def test_flags_override_a_suites_own_values():
    found = cases(suite=["mlp-128"], rows=["7"], dtype=["float16"], mode=["train"])
    assert found == [Case(7, (64, 128, 128, 128, 16), dtype="float16", mode="train")]


def test_a_research_model_has_its_own_row_count_unless_one_is_given():
    (usual,), (few,) = cases(model=["research/nerf"]), cases(model=["research/nerf"], rows=["7"])
    assert (str(usual), str(few)) == ("nerf fp32, 65536 rows", "nerf fp32, 7 rows")
    assert usual in cases(suite=["research-float32"])


def test_every_suite_is_in_all_and_no_two_disagree_on_a_target():
    listed = [each for members in suites.SUITES.values() for each in members]
    assert set(cases(suite=["all"])) == {each.case for each in listed}
    assert all(suites.TARGETS["cuda"][each.case] == each.targets for each in listed if each.targets)


def test_random_shapes_repeat_and_span_the_widths():
    drawn = suites.random_cases(40)
    widths = [width for case in drawn for width in case.widths]
    assert drawn == suites.suite("random") != suites.random_cases(40, seed=1)
    assert min(widths) == 1 and 4096 < max(widths) <= 8192


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_toml_reads_the_same_as_any_editor_saves_it(tmp_path, encoding, newline):
    path = tmp_path / "sweep.toml"
    path.write_text(SWEEP, encoding, newline=newline)
    assert grid.expand(options.from_file(path), "cpu") == [
        *(Case(rows, (5, 9, 2), output_activation="softmax", dtype="bfloat16") for rows in (1, 8, 16)),
        *(Case(3, widths, dtype="bfloat16", bias=False) for widths in ((16, 4), (8, 8))),
    ]


def test_flags_win_over_the_file(tmp_path):
    path = tmp_path / "sweep.toml"
    path.write_text(SWEEP, "utf-8")
    filed = options.from_file(path)
    assert {case.rows for case in grid.expand(layered(filed, {"rows": [5]}), "cpu")} == {5}
    assert {case.widths for case in grid.expand(layered(filed, {"widths": [(2, 2)]}), "cpu")} == {(2, 2)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SWEEP.encode("utf-16"), "save it as UTF-8"),
        (b"rows = [1,", "not valid TOML"),
        (b"row = 1", r"'row' \(did you mean rows\?\)"),
        (b"rows = 1.5", "rows: '1.5'"),
        (b"rows = []", "rows: the list is empty"),
        (b"bias = 'maybe'", "'maybe'"),
        (b"grid = 3", r"expected \[\[grid\]\] tables"),
        (b"[[grid]]\npeers = 'eager'", "grid 1 .*'peers'"),
        (b"# nothing yet", "sets no option"),
    ],
)
def test_a_bad_toml_file_is_refused_with_its_cause(tmp_path, content, message):
    path = tmp_path / "sweep.toml"
    path.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        options.from_file(path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--activation rleu", "'rleu' (did you mean relu?)"),
        ("--activation relu:2", "'relu:2'"),
        ("--activation softmax", "'softmax'"),
        ("--dtype flaot32", "did you mean float32"),
        ("--peers eagre", "did you mean eager"),
        ("--suite narow", "did you mean narrow"),
        ("--model research/nerv", "no such research model"),
        ("--model research/nerf --input-shape 3", "makes its own inputs"),
        ("--mode trian", "did you mean train"),
        ("--rows 0", "--rows: '0'"),
        ("--rows 1,024", "--rows: '024'"),
        ("--rows 8..2", "runs backwards"),
        ("--widths 16", "one width"),
        ("--widths 16,-4", "'-4'"),
        ("--widths 2,3,4,5 --gated", "two or three widths"),
        ("--budget soon", "'soon'"),
        ("--device cuda:99", "cuda:99"),
        ("--model torch.nn:Tanh", "needs --input-shape"),
        ("--input-shape 3", "needs --model"),
        ("--model no_such_module:make --input-shape 3", "No module named 'no_such_module'"),
        ("--model torch.nn:Tanhh --input-shape 3", "Tanhh"),
        ("--model torch.nn:Tanh --input-shape 3 --activation gelu", "does not apply to --model"),
        ("--config absent.toml", "absent.toml"),
    ],
)
def test_a_typo_is_named_before_anything_is_written(tmp_path, capsys, flags, message):
    assert main(["run", *flags.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_huge_grid_is_refused_without_being_expanded():
    rows = ",".join(map(str, range(1, 20_001)))
    with pytest.raises(UsageError, match="200,000,000 cases; the limit is 100,000"):
        cases(rows=[rows], widths=[f"{width},2" for width in range(1, 10_001)])


def test_the_manual_names_every_option_and_suite_and_its_toml_runs(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/benchmarking.md").read_text("utf-8")
    assert [key for key in options.OPTIONS if f"-{key.replace('_', '-')}" not in manual] == []
    assert [name for name in suites.NAMES if f"`{name}`" not in manual] == []
    (tmp_path / "sweep.toml").write_text(manual.split("```toml")[1].split("```")[0])
    assert len(grid.expand(options.from_file(tmp_path / "sweep.toml"), "cpu")) == 100
