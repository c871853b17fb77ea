"""`pytest bench`: the suites of `fusedlinear-bench`, under pytest-benchmark."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import pytest

from fusedlinear.runtime.settings import state
from fusedlinear_bench import contenders, grid, options, provenance
from fusedlinear_bench.devices import open_device
from fusedlinear_bench.errors import UsageError

SHARED = ("suite", "widths", "rows", "activation", "dtype", "mode", "peers")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fusedlinear-bench")
    for key in SHARED:
        group.addoption(
            options.flag(key), dest=f"bench_{key}", action="append", help=options.OPTIONS[key].help
        )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    given = {key: value for key in SHARED if (value := metafunc.config.getoption(f"bench_{key}", None))}
    device = open_device(None, state.backend)
    try:
        chosen = options.from_flags(given)
        cases = grid.expand(chosen, device.kind)
    except UsageError as error:
        pytest.fail(str(error), pytrace=False)
    names = contenders.lineup(chosen.get("peers") or contenders.default_peers(device, quick=True), device)
    metafunc.parametrize(
        ("case", "name", "device"),
        [
            pytest.param(case, name, device, id=f"{case.workload} {case.rows} {name}".replace(" ", "_"))
            for case in cases
            for name in names
            if not contenders.unfit(name, case, device)
        ],
    )


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    """Let --benchmark-compare warn when the GPU or a version differs."""
    machine_info["fusedlinear"] = asdict(
        provenance.describe_machine(open_device(None, state.backend), state.backend)
    )
