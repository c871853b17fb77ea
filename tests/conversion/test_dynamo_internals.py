"""Dynamo's tracer still behaves as capture/dynamo.py assumes."""

import pytest
import torch
from conversion_support import net, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedlinear.conversion.capture import dynamo, program
from fusedlinear.conversion.capture.calls import Signature


def traced(function, *args, history=None):
    """The trace of a call, and its graph if it has one."""
    graphs = []
    scope = Signature(function).bind(function, args, {})
    with dynamo.LOCK:
        trace = dynamo.trace(
            function, scope, {} if history is None else history, lambda m: graphs.append(m) or m
        )
    return trace, graphs[0].graph if graphs else None


def test_the_settings_that_results_rest_on_exist():
    """Others are not in every version of torch, along with the feature that they turn off."""
    needed = {"skip_nnmodule_hook_guards", "skip_tensor_guards_with_matching_dict_tags", "trace_numpy"}
    needed |= {"skip_no_tensor_aliasing_guards_on_parameters", "capture_autograd_function"}
    needed |= {"rewrite_assert_with_torch_assert", "automatic_dynamic_shapes"}
    assert needed <= {name for name in dynamo.SETTINGS if hasattr(torch._dynamo.config, name)}


def test_a_trace_has_code_to_run_and_guards_on_the_frames_variables():
    def double(x, factor):
        return x * factor

    trace, _ = traced(double, x := rows(), 2)
    assert torch.equal(type(double)(trace.code, globals())(x, 2), x * 2)
    assert trace.graph_break is None and trace.user_code == [double.__code__]
    assert trace.check({"x": rows(), "factor": 2})
    assert not trace.check({"x": rows(), "factor": 3}) and not trace.check({"x": rows(3, 4), "factor": 2})
    with torch.no_grad():
        assert not trace.check({"x": rows(), "factor": 2})


def test_the_history_makes_a_size_symbolic_once_it_has_changed():
    def double(x):
        return x * 2

    history = {}
    traces = [traced(double, rows(count, 4), history=history)[0] for count in (2, 3)]
    traces.append(traced(double, rows(5, 4))[0])
    assert [trace.check({"x": rows(9, 4)}) for trace in traces] == [False, True, False]


def test_the_globals_that_a_trace_adds_can_be_removed():
    before = set(globals())
    trace, _ = traced(lambda x: x + 1, rows())
    assert any(name.startswith("__compiled_fn") for name in globals().keys() - before)
    for remove in trace.remove_globals:
        remove()
    assert not any(name.startswith("__compiled_fn") for name in globals().keys() - before)


def test_the_objects_that_guards_know_by_id_are_listed():
    class Flag:
        pass

    assert Flag in traced(lambda x, cls: x + (cls is Flag), rows(), Flag)[0].guarded_objects


BREAKS = {
    "branch": lambda x: x if x.sum() > 0 else -x,
    "item": lambda x: x * x.sum().item(),
    "tolist": lambda x: x * x[0].tolist()[0],
    "nonzero": lambda x: x.nonzero() + 1,
    "print": lambda x: (x + 1, print(end="")),
    "grad": lambda x: torch.autograd.grad((x * x).sum(), x)[0] + 1,
}


@pytest.mark.parametrize("function", BREAKS.values(), ids=BREAKS)
def test_harmless_graph_breaks_are_known_by_their_messages(function):
    trace, _ = traced(function, rows().requires_grad_())
    assert program.HARMLESS_BREAKS.search(trace.graph_break), trace.graph_break
    assert trace.continuations and not any(map(dynamo.makes_continuation, trace.continuations.values()))


def test_the_continuation_of_a_closure_is_made_from_its_cells():
    scale = 2
    trace, _ = traced(lambda x: x * x.sum().item() * scale, rows())
    if not trace.continuations and torch.__version__ < "2.14":
        pytest.skip("this torch builds it in place")
    assert list(map(dynamo.makes_continuation, trace.continuations.values())) == [True]


def test_a_graphs_inputs_have_expressions():
    layer, x = nn.Linear(4, 4), rows()
    scope, inputs = {"layer": layer, "x": x}, []

    def backend(module):
        inputs.extend(eval(dynamo.origin(n), {"L": scope}) for n in module.graph.find_nodes(op="placeholder"))
        return module

    dynamo.trace(lambda layer, x: layer(x), scope, {}, backend)
    assert set(map(id, inputs)) == set(map(id, (x, layer.weight, layer.bias)))


@pytest.mark.parametrize(
    ("function", "changes"),
    [(lambda x: (x + 1).relu_(), False), (lambda x: x[0].relu_(), True), (lambda x: x.data.relu_(), True)],
)
def test_a_write_to_an_input_is_seen(function, changes):
    assert dynamo.changes_inputs(traced(function, rows().add_(1))[1]) == changes


def test_subgraphs_and_modes_are_seen():
    def with_autocast(self, x):
        with torch.autocast("cpu"):
            return self.a(x)

    forwards = [lambda s, x: s.a(x), with_autocast, lambda s, x: checkpoint(s.a, x, use_reentrant=False)]
    graphs = [traced(forward, net(forward), rows())[1] for forward in forwards]
    assert [any(map(dynamo.is_beyond_tensor_ops, graph.nodes)) for graph in graphs] == [False, True, True]
