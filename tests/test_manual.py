"""The manual's code and the examples run, and its links lead somewhere."""

import re
import runpy

import pytest
import torch
import torch.nn.functional as F

import fusedlinear as fl
from fusedlinear.integration.dispatch import record
from fusedlinear.network import accuracy
from support import ROOT, assert_within

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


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
        with fl.backend("auto"):
            names = runpy.run_path(str(ROOT / "examples" / name))
        return names | {"printed": capsys.readouterr().out}

    return run


def test_logic_gates(example):
    assert example("logic_gates.py")["printed"].splitlines() == [
        "OR [0, 1, 1, 1]",
        "AND [0, 0, 0, 1]",
        "XOR [0, 1, 1, 0]",
        "NAND [1, 1, 1, 0]",
    ]


def test_the_demand_regressor_learns_and_is_fused(example):
    printed = example("demand_regressor.py")["printed"]
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 50 and "3-10-5-1" in printed


def test_the_image_is_fitted(example, tmp_path):
    assert float(example("fit_image.py")["printed"].split()[1]) > 30
    assert (tmp_path / "fitted.png").stat().st_size > 0


def assert_infers_as(model, plain, x):
    """Returns the plan, which must be one call on the kernels. `plain` takes x in any dtype."""
    with torch.no_grad(), record() as calls:
        y = model(x)
        (call,) = calls
        assert call.route == "triton"
        assert_within(y, plain(x), plain(x.double()), accuracy.magnitudes(call.network, call.tensors)[0])
    return call.plan


@pytest.mark.emulated
@pytest.mark.compiled
def test_the_trained_regressor_gives_torchs_answers_on_the_kernels_before_and_after_tune(
    kernels, launches, example, monkeypatch, tmp_path
):
    names = example("demand_regressor.py")
    model, x, unfused = names["model"], names["x"], names["Demand"]().to(kernels.device)

    def plain(x):
        unfused.to(x.dtype).load_state_dict(model.state_dict())
        return unfused(x)

    assert "chain of 3" in assert_infers_as(model, plain, x)

    elapsed = 0.0

    def clock():
        """The more launches the faster, so that the winner is not the planner's own pick."""
        nonlocal elapsed
        elapsed += 1 / (1 + len(launches))
        launches.clear()
        return elapsed

    monkeypatch.setenv("FUSEDLINEAR_CACHE_DIR", str(tmp_path))
    (winner,) = fl.tune(model, x[:12], clock=clock)
    assert assert_infers_as(model, plain, x[:12]) == winner.plan
    assert "chain of 3" not in winner.plan


@pytest.mark.emulated
@pytest.mark.compiled
def test_the_fitted_image_is_torchs_on_the_kernels(kernels, example):
    names = example("fit_image.py")

    def plain(x):
        for layer in names["model"].layers:
            z = F.linear(x, layer.weight.to(x.dtype), layer.bias.to(x.dtype))
            x = torch.sin(names["FREQUENCY"] * z)
        return z.sigmoid()

    assert "chain of 3" in assert_infers_as(names["model"], plain, names["points"])
