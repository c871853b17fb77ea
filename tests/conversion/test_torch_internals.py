"""Each private torch API that the converter uses still behaves as it assumes."""

import pytest
import torch
from torch import nn

from fusedlinear.conversion import private


def test_modules_keep_their_members_in_these_stores():
    module = nn.Sequential(nn.ReLU())
    module.p, module.b = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))
    stores = (*private.TENSOR_STORES, private.CHILD_STORE)
    assert [list(vars(module)[store]) for store in stores] == [["p"], ["b"], ["0"]]


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_a_replaced_call_is_noticed(name):
    assert private.has_stock_call(nn.Linear)
    assert not private.has_stock_call(type("Own", (nn.Linear,), {name: lambda self: None}))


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


def test_code_can_be_kept_from_dynamo():
    def probe(x):
        return x + torch.compiler.is_compiling()

    compiled, kept = torch.compile(probe, backend="eager"), private.outside_dynamo(probe)
    assert compiled(torch.zeros(())) == 1
    assert torch.compile(lambda x: kept(x), backend="eager")(torch.zeros(())) == 0
    with private.uncompiled():
        assert compiled(torch.zeros(())) == 0


def test_a_function_runs_on_the_real_module_while_dynamo_traces():
    seen = []

    def make(module, argument):
        seen.append((module, argument))
        return lambda x: x + 1

    module = nn.ReLU()
    compiled = torch.compile(
        lambda x: private.at_compile_time(make, module, ("a", torch.Tensor))(x),
        backend="eager",
        fullgraph=True,
    )
    assert [compiled(torch.zeros(())) for _ in range(2)] == [1, 1]
    assert seen == [(module, ("a", torch.Tensor))]


def test_a_backend_can_be_announced_after_dynamo_is_imported(monkeypatch):
    from torch._dynamo.backends import registry

    for table in ("_BACKENDS", "_COMPILER_FNS"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    private.announce_backend("announced", "conversion_support:mlp")
    assert registry.lookup_backend("announced").__name__ == "mlp"


def test_a_float_that_dynamic_makes_symbolic_gives_its_value():
    found = set()

    def backend(module, inputs):
        found.update(
            private.needlessly_symbolic(node.meta.get("example_value")) for node in module.graph.nodes
        )
        return module

    torch.compile(lambda x, scale: x * scale, backend=backend, dynamic=True)(torch.ones(2), 2.5)
    assert found == {None, 2.5}
