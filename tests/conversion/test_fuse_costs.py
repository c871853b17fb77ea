"""What `fuse` costs in captures and memory, and what it leaves of the process as it was.

PYTEST_DONT_REWRITE: the forwards' `assert` statements must be Python's own.
"""

import copy
import gc
import logging
import os
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from conversion_support import Policy, check, groups, mlp, net, rows
from test_fuse_packages import RadianceField
from torch import nn
from torch._dynamo.testing import CompileCounter

import fusedlinear as fl
from fusedlinear.conversion import selection
from fusedlinear.conversion.capture import dynamo, sequential
from fusedlinear.conversion.capture.methods import MOST_CAPTURES
from fusedlinear.conversion.capture.program import MOST_BREAKS
from fusedlinear.integration import dispatch
from support import ROOT


@pytest.fixture
def captures(monkeypatch):
    """The name of each function that Dynamo traces for us from here on."""
    gc.collect()  # the models of earlier tests would lend their captures
    names, trace = [], dynamo.trace
    monkeypatch.setattr(dynamo, "trace", lambda f, *args: names.append(f.__qualname__) or trace(f, *args))
    return names


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)

    def forward(self, x):
        assert x.shape[-1] == 4
        return self.down(self.up(x).tanh())


class Checked(Block):
    def forward(self, x):
        assert x.isfinite().all()
        return self.down(self.up(x).tanh())


@pytest.mark.parametrize("sizes", [[1, 2, 3, 4, 64, 4999, 5000], [5000, 17, 1, 4, 2, 1]], ids=["up", "down"])
def test_all_batch_sizes_cost_three_captures_at_most(captures, sizes):
    model = fl.fuse(Block())
    assert all(groups(model, rows(count, 4)) for count in sizes)
    assert len(captures) <= 3


@pytest.mark.parametrize(("make", "count"), [(Block, 100), (Checked, MOST_CAPTURES + 1)])
def test_models_of_one_class_share_no_limit(make, count):
    models = [fl.fuse(make(width)) for width in range(1, count + 1)]
    assert all(groups(model, rows()) for model in models)


def test_equal_blocks_and_copies_share_a_capture(captures):
    model = fl.fuse(Block())
    assert all(groups(each, rows()) for each in (model, copy.deepcopy(model), fl.fuse(Block())))
    assert len(captures) == 1


def test_warm_calls_capture_nothing_after_a_branch_on_a_value(captures):
    model = fl.fuse(Checked())
    assert all(groups(model, rows()) for _ in range(4))
    assert len(captures) == 2


def test_a_forward_that_cannot_be_captured_is_not_tried_at_each_call(captures):
    def forward(self, x):
        return self.body(x * os.getpid())

    model = fl.fuse(net(forward, body=mlp()))
    assert all(groups(model, rows()) for _ in range(4))
    assert len(captures) == 1


def test_a_loop_on_a_value_is_not_captured_at_each_turn(captures):
    def forward(self, x):
        turns = torch.zeros(())
        while turns < 2000:
            x, turns = self.a(x).tanh(), turns + 1
        return x

    with torch.no_grad():
        assert check(fl.fuse(net(forward)), rows())
    assert len(captures) <= MOST_BREAKS + 1


def test_a_whole_radiance_field_is_one_capture(captures):
    assert groups(fl.fuse(net(lambda s, x: s.field(x), field=RadianceField())), rows(7, 6))
    assert len(captures) == 1


def test_what_cannot_gain_is_not_captured(captures):
    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))

    body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU())
    model = fl.fuse(net(forward, body=body, head=mlp(), a=None, b=None, c=None))
    assert groups(model, rows(2, 1, 3, 3)) and not captures


def test_a_method_that_is_never_called_is_never_run(captures):
    class Sampler(Block):
        def sample(self, x):
            for _ in range(10**9):
                x = self.down(self.up(x).tanh())
            return x

    model = fl.fuse(Sampler())
    assert not captures
    assert groups(model, rows()) and captures == ["Block.forward"]


def test_a_long_loop_is_not_unrolled_and_its_body_is_fused(monkeypatch):
    def forward(self, x):
        for _ in range(30):
            x = self.body(x)
        return x

    monkeypatch.setattr(dynamo, "MOST_NODES", 20)
    assert len(groups(fl.fuse(net(forward, body=Block())), rows())) == 30


def test_fuse_reads_each_module_twice_at_most(monkeypatch):
    model = mlp()
    for _ in range(40):
        model = nn.Sequential(model, Block())
    reads, members = [], selection.Survey._members
    monkeypatch.setattr(selection.Survey, "_members", lambda *args: reads.append(1) or members(*args))
    fl.fuse(model)
    assert 0 < len(reads) <= 2 * len(list(model.modules()))


def test_a_sequential_needs_no_dynamo():
    script = (
        "import sys, torch, fusedlinear as fl; from torch import nn\n"
        "model, x = fl.fuse(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), torch.ones(1, 4)\n"
        "model(x).sum().backward(); print(len(fl.explain(model, x).fused), 'torch._dynamo' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "1 False\n", done.stderr


@pytest.mark.parametrize("make", [mlp, Policy, Checked, lambda: net(lambda s, x: F.silu(s.a(x)) * s.b(x))])
def test_a_tiny_input_on_the_cpu_gets_torchs_bits_without_a_route(make, monkeypatch):
    plain, looked_up, lookup = make(), [], dispatch.lookup
    monkeypatch.setattr(dispatch, "lookup", lambda *args: looked_up.append(1) or lookup(*args))
    model, x = fl.fuse(copy.deepcopy(plain)), rows(1, 4).requires_grad_()
    for mode in (torch.enable_grad(), torch.no_grad(), torch.autocast("cpu")):
        with mode:
            torch.testing.assert_close(model(x), plain(x), rtol=0, atol=0)
    assert torch.equal(*(torch.autograd.grad(each(x)[-1].sum(), x)[0] for each in (model, plain)))
    assert not looked_up
    model(rows(dispatch.FEW_ELEMENTS, 4))
    assert looked_up


def test_few_layers_on_a_tiny_input_run_as_written_from_the_first_call_on():
    def forward(self, x):
        z = self.a(x)
        return z * 0.5 * (1 + torch.erf(z / 2**0.5))

    model, x = fl.fuse(net(forward)), rows(1, 4)
    assert [model(x).grad_fn.name() for _ in range(2)] == ["MulBackward0"] * 2
    assert model(rows(dispatch.FEW_ELEMENTS, 4)).grad_fn.name() != "MulBackward0"


def test_a_sequential_is_not_read_again_for_a_mode_or_new_parameters(monkeypatch):
    plans, plan = [], sequential.Plan
    monkeypatch.setattr(sequential, "Plan", lambda module: plans.append(1) or plan(module))
    model, x = fl.fuse(nn.Sequential(*mlp(), nn.Dropout(1.0))), rows()
    for _ in range(3):
        assert model.eval()(x).all() and not model.train()(x).any()
        zeros = {name: torch.zeros_like(value) for name, value in model.named_parameters()}
        assert not torch.func.functional_call(model.eval(), zeros, x).any()
    assert len(plans) == 2


# Memory


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("make", [mlp, Policy, Checked, lambda: nn.Sequential(Block(), mlp())])
def test_del_frees_a_fused_model_at_once(make, no_collector):
    model, x = fl.fuse(make()), rows()
    model(x), model(rows(3, 4))
    references = [weakref.ref(each) for each in (x, *model.modules(), *model.parameters())]
    del model, x
    assert [reference() for reference in references if reference() is not None] == []


@pytest.mark.parametrize("branches", [False, True])
def test_no_class_is_kept_alive(branches):
    def trial():
        data = rows()

        class Local(Block):
            def forward(self, x):
                h = self.up(x).relu()
                if branches and x.sum() > 1e9:
                    return x
                return self.down(h) + data

        assert groups(fl.fuse(Local()), rows())
        return weakref.ref(data), weakref.ref(Local)

    references = [reference for _ in range(2) for reference in trial()]
    (
        gc.collect(),
        gc.collect(),
    )  # the first frees the captures, which lets go of what they added to the globals
    assert [reference() for reference in references] == [None] * 4


def test_a_bound_method_may_outlive_its_module():
    model, x = fl.fuse(Block()), rows()
    forward, expected = model.forward, model(x)
    del model
    assert torch.equal(forward(x), expected) and groups(forward, x)


# The rest of the process


def test_a_fuse_that_fails_changes_nothing():
    class Broken(nn.Module):
        def named_children(self):
            raise OSError("broken")

        def named_modules(self, *args, **kwargs):
            yield "", self

    model = nn.Sequential(mlp())
    model.append(Broken())
    with pytest.raises(OSError, match="broken"):
        fl.fuse(model)
    assert not groups(model[0], rows())


def test_captures_are_silent(capfd):
    def forward(self, x):
        h = self.a(x).relu()
        return self.b(h * h.sum().item()).tanh() if os.getpid() else h

    records, handler, logger = [], logging.Handler(), logging.getLogger("torch._dynamo")
    handler.emit = records.append
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", ".*nothing to speed up")
            model = fl.fuse(net(forward))
            model(rows())
            with pytest.raises(RuntimeError):
                model(rows(5, 3))
    finally:
        logger.removeHandler(handler)
    assert (caught, records, tuple(capfd.readouterr())) == ([], [], ("", ""))


def test_the_users_own_compiles_are_untouched():
    torch.compiler.reset()
    config, counter = torch._dynamo.config, CompileCounter()
    with config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True, error_on_recompile=True):
        before = config.get_config_copy(), copy.deepcopy(torch._dynamo.utils.counters)
        model = fl.fuse(Block())
        assert all(groups(model, rows(*shape)) for shape in ((2, 4), (3, 4), (2, 3, 4)))
        assert (config.get_config_copy(), torch._dynamo.utils.counters) == before
        graphs = []
        torch.compile(Block(), backend=lambda m, inputs: graphs.append(inputs) or counter(m, inputs))(rows())
    assert all(isinstance(each, torch.Tensor) for each in graphs[0]), "our batch sizes made theirs dynamic"
    torch.compiler.reset()
    assert check(model, rows(3, 4))
