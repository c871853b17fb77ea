"""Each contender on each case: checked, then timed until the device has finished."""

from __future__ import annotations

from pytest_benchmark.fixture import BenchmarkFixture

from fusedlinear.integration import dispatch
from fusedlinear.measuring.devices import Cpu
from fusedlinear.runtime.settings import state
from fusedlinear_bench import contenders
from fusedlinear_bench.cases import Case
from fusedlinear_bench.checking import Reference
from fusedlinear_bench.measure import conditions, served, warm_up
from fusedlinear_bench.workload import build


def test_call(benchmark: BenchmarkFixture, case: Case, name: str, device: Cpu) -> None:
    with conditions(case, [name], device, state.backend):
        workload = build(case, device.device)
        with dispatch.record() as recorded:
            call = contenders.make(name, workload, device)
            warm_up(name, call, device)
        verdict = Reference(workload).check(call, ours=name in contenders.OUR_NAMES)
        assert verdict.fault is None

        def finished_call() -> None:
            call()
            device.synchronize()

        benchmark.group = str(case)
        benchmark.extra_info.update(error=verdict.error, route=served(recorded)[0])
        benchmark(finished_call)
