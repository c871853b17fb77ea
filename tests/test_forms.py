"""Each form of plan, compiled: forward and backward, with the self-check off and on."""

from functools import partial

import pytest
import torch

from dry_gpu import GPUS
from forms import AMPERES, FEW_MULTIPROCESSORS, FORMS, HOPPERS, assert_ran, form_of, winner
from fusedlinear.integration.dispatch import record
from fusedlinear.planning.problem import Device
from support import (
    assert_accurate,
    assert_gradients_accurate,
    device_facts,
    fused,
    gradients,
    plain,
    planned,
)

# TF32 keeps 11 bits of each operand, so a product is off by about 3e-4. torch's CPU ops never use it.
TF32_ERROR = 1.5e-3

small = [pytest.mark.forms, pytest.mark.emulated, pytest.mark.compiled]


@pytest.fixture(params=FORMS)
def form(request, monkeypatch):
    if FORMS[request.param].only_tuned:
        monkeypatch.setattr("fusedlinear.runtime.forward.tuned_plan", partial(winner, FORMS[request.param]))
    if FORMS[request.param].tf32:
        request.getfixturevalue("tf32")
    return FORMS[request.param]


@pytest.fixture(
    params=[
        pytest.param("unchecked", marks=small),
        pytest.param("checked", marks=small),
        pytest.param("full", marks=[pytest.mark.forms, pytest.mark.cuda]),
    ]
)
def way(request, pretend, launches):
    """A small input with the self-check off or on, or a large one on a whole GPU."""
    if request.param != "full":
        pretend(multiprocessors=FEW_MULTIPROCESSORS)
    if request.param == "checked":
        request.getfixturevalue("self_check_on")
    yield request.param
    if request.param == "checked":
        assert all(launches.count(name) > 1 for name in launches), "a kernel ran without its self-check"


def assert_as_near_as_tf32(ours, exact):
    assert (ours - exact).norm() < TF32_ERROR * exact.norm()
    assert (ours - exact).abs().max() < 2 * TF32_ERROR * exact.abs().max()


def test_forward(kernels, form, way):
    spec, x, params = form.make(kernels.device, full=way == "full")
    with record() as calls:
        y = fused(spec, x, params)
    if form.tf32:
        assert_as_near_as_tf32(y, plain(spec, x.double(), [param.double() for param in params]))
    else:
        assert_accurate(spec, x, params, y)
    assert_ran(form, *calls, full=way == "full")


def test_backward(kernels, launches, form, way):
    spec, x, params = form.make(kernels.device, full=way == "full")
    if form.tf32:
        tensors, grad = [x, *params], torch.randn_like(plain(spec, x, params))
        y, ours = gradients(fused, spec, tensors, grad)
        exact_y, exact = gradients(plain, spec, [tensor.double() for tensor in tensors], grad.double())
        for pair in zip((y, *ours), (exact_y, *exact), strict=True):
            assert_as_near_as_tf32(*pair)
    else:
        assert_gradients_accurate(spec, x, params)
    if device_facts(kernels.device).capability == 90:
        assert ("chain_backward" in launches) == form.backward_on_chip
    assert {"chain_backward", "sum_gradients"} & set(launches)


def test_the_planner_takes_each_form(form):
    """So the tests above assert the plans that a GPU will run, and a change to the planner shows at once."""
    small, full = form.make("meta"), form.make("meta", full=True)
    for name in HOPPERS:
        whole = Device(name, *GPUS["h100"])
        assert form_of(planned(*full, whole)) == form.on_h100, name
        assert (
            form_of(planned(*small, whole._replace(multiprocessors=FEW_MULTIPROCESSORS))) == form.on_h100
        ), name
    for name in AMPERES:
        part = Device(name, *GPUS["a100"])._replace(multiprocessors=FEW_MULTIPROCESSORS)
        assert form_of(planned(*small, part)) == (form.on_a100 or form.on_h100), name
