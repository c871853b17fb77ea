"""Each private torch API that the converter uses still behaves as it assumes."""

import pytest
import torch
from conversion_support import net, rows
from torch import nn

from fusedlinear.conversion import private


def test_modules_keep_their_members_in_these_tables():
    relu = nn.ReLU()
    module = nn.Sequential(relu, relu)
    module.p, module.b = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))
    attributes, *others = private.tensor_tables(module)
    assert attributes is vars(module) and list(map(list, others)) == [["p"], ["b"]]
    assert list(private.children(module)) == [relu, relu]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_goes_into_a_table_that_is_there_already(kind):
    module = nn.ReLU()
    tables = private.hook_tables(module)
    with getattr(module, f"register_{kind}_hook")(print):
        assert any(tables)
    assert not any(tables)


def test_a_dicts_version_changes_with_each_change_of_an_attribute():
    module, versions = nn.LeakyReLU(), []
    for module.negative_slope in map(float, range(100)):  # enough for Python to specialise the store
        versions.append(private.dict_version(vars(module)))
    assert len(set(versions)) == 100 and private.dict_version(vars(module)) == versions[-1]


def test_the_members_of_a_vmap_and_its_level_can_be_reached():
    stacked, seen = rows(3, 4), []
    torch.vmap(lambda row: seen.append((private.unbatched(row), private.transform_depth())) or row)(stacked)
    assert seen[0][0] is stacked and (seen[0][1], private.transform_depth()) == (1, 0)


def test_a_graph_shows_its_sizes_its_floats_and_its_modules_state():
    found = []

    def backend(module, inputs):
        nodes = module.graph.find_nodes(op="placeholder")
        (x,) = (each for node in nodes if getattr(each := node.meta["example_value"], "ndim", 0) == 3)
        found[:] = [sum(map(test, nodes)) for test in (private.is_module_state, private.passes_a_float)]
        found.extend([isinstance(private.size_formula(x.shape[0]), str), private.example_size(x.shape[0])])
        return module.forward

    model = net(lambda s, x, t: s.a(x * t) + s.shift)
    model.register_buffer("shift", rows(4))
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    compiled(rows(2, 3, 4), 0.5), compiled(rows(5, 3, 4), 0.25)
    assert found == [3, 1, True, 5]
    assert all(hasattr(torch, name) for name in private.PURE_PRIVATE_FUNCTIONS)


def test_a_module_is_called_and_replicated_through_these_methods():
    module = nn.ReLU()
    setattr(module, private.CALL_IMPLEMENTATION, lambda: "called")
    assert module() == "called"
    assert private.REPLICATE in nn.parallel.replicate.__code__.co_names


def test_export_and_fx_are_seen():
    seen = []
    module = net(lambda self, x: seen.append(private.is_exported_or_traced()) or x)
    module(rows()), torch.fx.symbolic_trace(module), torch.export.export(module, (rows(),), strict=False)
    assert seen == [False, True, True]


def test_a_backward_pass_is_seen():
    seen, y = [private.in_backward_pass()], rows().requires_grad_() * 2
    y.register_hook(lambda _: seen.append(private.in_backward_pass()))
    y.sum().backward()
    assert seen == [False, True]


def test_a_transpose_leads_back_to_its_parameter():
    weight = nn.Parameter(torch.ones(2, 3))
    assert private.viewed(weight.t()) is private.viewed(weight) is weight


def test_autocast_widens_softplus_and_not_relu():
    assert [private.autocast_widens(name) for name in ("softplus", "relu", "gelu_tanh")] == [
        True,
        False,
        False,
    ]


def test_an_autocast_region_shows_in_a_dynamo_graph():
    def function(x):
        with torch.autocast("cpu"):
            return x @ x

    found = []
    torch.compile(
        function, backend=lambda m, _: found.extend(map(private.enters_autocast, m.graph.nodes)) or m
    )(torch.ones(2, 2))
    assert sum(found) == 1


def test_inductor_gets_the_mode():
    with pytest.raises(RuntimeError, match="no-such-mode"):
        private.compile_with_inductor(
            torch.fx.symbolic_trace(nn.ReLU()), [torch.ones(1)], mode="no-such-mode"
        )


def test_compiled_code_can_be_run_eagerly():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert compiled(torch.zeros(())) == 1
    with private.uncompiled():
        assert compiled(torch.zeros(())) == 0


def test_a_frame_that_dynamo_skips_sees_its_callback():
    look = torch.compiler.disable(lambda: bool(private.dynamo_callback()), recursive=False)
    assert not look() and torch.compile(lambda: look(), backend="eager")()


def test_traced_code_can_have_its_graph_transformed_before_the_backend_gets_it():
    order = []

    def transform(module):
        order.append("transform")

    def function(x):
        private.transform_traced_graph(transform)
        private.transform_traced_graph(transform)
        return x + 1

    torch.compile(function, backend=lambda m, _: order.append("backend") or m, fullgraph=True)(rows())
    assert order == ["transform", "backend"]


def test_a_float_that_dynamic_makes_symbolic_gives_its_value():
    found = set()

    def backend(module, inputs):
        found.update(
            private.needlessly_symbolic(node.meta.get("example_value")) for node in module.graph.nodes
        )
        return module

    torch.compile(lambda x, scale: x * scale, backend=backend, dynamic=True)(torch.ones(2), 2.5)
    assert found == {None, 2.5}


def test_profiler_events_nest_and_end_with_their_call():
    x = torch.ones(2)
    (events,) = private.profiler_events(x.relu)
    assert events[0][1] == "aten::relu" and events[-1] == (events[0][0], None)
    assert not private.is_profiling()


def test_a_compiled_model_shows_its_backend_and_its_original():
    def backend(graph, inputs):
        return graph

    for plain in (torch.nn.Sequential(), lambda x: x):
        compiled = torch.compile(plain, backend=backend)
        assert private.compile_backend_of(compiled) is backend and private.compile_backend_of(plain) is None
        assert private.without_compile(compiled) is plain is private.without_compile(plain)
