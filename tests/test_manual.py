"""The manual's code and the examples run, and its links lead somewhere."""

import re
import runpy

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md"])
def test_the_code_runs(page):
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    for block in blocks:
        exec(block, names)
    assert names["y"].isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(ROOT / "examples" / name))
        return capsys.readouterr().out

    return run


def test_logic_gates(example):
    assert example("logic_gates.py").splitlines() == [
        "OR [0, 1, 1, 1]",
        "AND [0, 0, 0, 1]",
        "XOR [0, 1, 1, 0]",
        "NAND [1, 1, 1, 0]",
    ]


def test_the_demand_regressor_learns_and_is_fused(example):
    printed = example("demand_regressor.py")
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 50 and "3-10-5-1" in printed


def test_the_image_is_fitted(example, tmp_path):
    assert float(example("fit_image.py").split()[1]) > 30
    assert (tmp_path / "fitted.png").stat().st_size > 0
