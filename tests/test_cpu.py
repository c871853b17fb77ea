"""The routes on the CPU: blocks of rows, oneDNN's layers, and the short path of small calls."""

import copy

import pytest
import torch
from torch import nn

import fusedlinear as fl
from fusedlinear.integration.dispatch import record, run_network
from fusedlinear.network import accuracy
from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import PARAM, READ, Elementwise, Join, Linear, Reduce, Slice
from fusedlinear.network.twin import twin, twin_in
from fusedlinear.runtime import cpu, onednn
from networks import RandomDraft, assert_right
from support import DTYPES, assert_accurate, assert_within, fused, make, plain

ADD, RELU, TANH = Elementwise("add", (READ, READ)), Elementwise("relu"), Elementwise("tanh")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(cpu, "BLOCK_BYTES", 1)


def _pretend_onednn(monkeypatch, leads):
    """On any processor, oneDNN takes every layer that it may, or none. Gives the shapes of its inputs."""
    shapes, real = [], onednn.onednn_linear
    monkeypatch.setattr(onednn, "leads", lambda dtype: leads)
    monkeypatch.setattr(onednn, "LEAST_TERMS", 1)
    monkeypatch.setattr(onednn, "onednn_linear", lambda x, *rest: shapes.append(x.shape) or real(x, *rest))
    monkeypatch.setattr(cpu, "COPY_TERMS", 0)
    onednn._runs.cache_clear()
    yield shapes
    onednn._runs.cache_clear()


@pytest.fixture(params=[False, True], ids=["torch", "onednn"])
def products(request, monkeypatch):
    yield from _pretend_onednn(monkeypatch, request.param)


@pytest.fixture
def onednn_inputs(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    yield from _pretend_onednn(monkeypatch, True)


def _strided(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


def _assert_as_twin(network, tensors):
    """Checks the results, their layout and that no tensor was changed. Gives the route's description."""
    before = [each.clone() for each in tensors]
    with record() as calls:
        outputs = run_network(network, tensors)
    peers, exacts = twin(network)(before), twin_in(network, torch.float64)(before)
    for ours, peer, exact, size in zip(
        outputs, peers, exacts, accuracy.magnitudes(network, before), strict=True
    ):
        assert_within(ours, peer, exact, size)
        assert ours.stride() == peer.stride()
    torch.testing.assert_close(list(tensors), before, rtol=0, atol=0, equal_nan=True)
    return calls[0].plan


def _layer(outputs, inputs, *kernel):
    return torch.randn(outputs, inputs, *kernel) / inputs**0.5, torch.randn(outputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh", "gelu"])
@pytest.mark.parametrize("widths", [[24, 40, 20, 5], [5, 520, 9], [512, 3, 3]], ids=str)
def test_chains_run_in_blocks(products, widths, activation, dtype):
    chain, x, params = make(widths, (3, 401), activation, dtype, output=activation)
    x[0, 7, 2] = torch.nan
    with record() as calls:
        assert_accurate(chain, x.transpose(0, 1), [_strided(param) for param in params])
    assert "blocks of 1024 rows" in calls[0].plan


@pytest.mark.parametrize("widths", [[3, 256, 3], [3, 512, 3], [8, 128, 1], [8, 256, 256, 2]], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_blocks_are_as_accurate_as_torch_on_long_sums(onednn_inputs, widths, bias):
    """torch's product may keep several short sums, where oneDNN keeps one."""
    for one_sign in (False, False, True):
        chain, x, params = make(widths, 4096, bias=bias)
        with record() as calls:
            assert_accurate(chain, x, [param.abs() for param in params] if one_sign else params)
        assert "blocks of" in calls[0].plan


@pytest.mark.parametrize(
    ("rows", "widths"),
    [(32, [256, 256]), (256, [256, 256]), (300, [319, 64]), (128, [768, 1100]), (128, [3072, 64])],
)
def test_a_lone_layer_is_as_accurate_as_torch_on_sums_of_one_sign(onednn_inputs, rows, widths):
    chain, x, params = make(widths, rows, "identity")
    assert_accurate(chain, x, params)
    assert_accurate(chain, x.abs(), [param.abs() for param in params])


@pytest.mark.parametrize(("activation", "sums"), [("sigmoid", -87.0), ("tanh", 1e-30)])
def test_a_small_output_keeps_its_relative_accuracy(products, activation, sums):
    x, weight = torch.full((2048, 2), sums), torch.eye(2)
    with record() as calls:
        y = fl.mlp(x, [weight, weight], None, None, activation)
    torch.testing.assert_close(y, getattr(torch, activation)(x), rtol=1e-5, atol=0)
    assert "blocks of" in calls[0].plan


def test_onednn_sees_few_row_counts_and_can_be_turned_off(onednn_inputs):
    chain, x, params = make([16, 32, 8], 1024)
    for rows in range(513, 1024, 7):
        assert_accurate(chain, x[:rows], params)
    assert {shape[0] for shape in onednn_inputs if shape[0] >= 512} == set(range(512, 1024, 64))
    onednn_inputs.clear()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_accurate(chain, x, params)
    assert not onednn_inputs


def test_bits_do_not_depend_on_earlier_calls_and_weights_are_read_live(products):
    chain, x, params = make([200, 256, 64], 2000, "tanh")
    first = fused(chain, x, params)
    cpu._twin_with_onednn.cache_clear()
    fl.runtime.routes.forget()
    fused(chain, x[:1025], params)
    assert torch.equal(fused(chain, x, params), first)
    params[0].data.copy_(torch.randn_like(params[0]) / 16)
    assert_accurate(chain, x, params)


@pytest.mark.parametrize("rows", [(2500,), (50, 50)], ids=str)
def test_joins_norms_and_several_inputs_and_outputs_run_in_blocks(products, rows):
    stages = [
        Stage(Join(), (0, 1)),
        Stage(Linear(), (8,), (2, 3)),
        Stage(TANH, (9,)),
        Stage(Reduce("layer_norm", (READ, PARAM, None, 1e-5)), (10,), (4,)),
        Stage(ADD, (11, 10)),
        Stage(Elementwise("mul", (READ, READ)), (12, 7)),
        Stage(Linear(), (13,), (5, 6)),
        Stage(Slice(0, 5), (14,)),
        Stage(ADD, (15, 0)),
        Stage(Reduce("sum"), (12,)),
    ]
    tensors = [torch.randn(*rows, 5), _strided(torch.randn(*rows, 3)), *_layer(32, 8), torch.randn(32)]
    tensors += [*_layer(7, 32), torch.randn(*[1] * len(rows), 32)]
    tensors[1].view(-1, 3)[1500] = torch.nan
    assert "blocks of 1024 rows" in _assert_as_twin(Network.of(2, 8, stages, (16, 17)), tensors)


@pytest.mark.parametrize("rows", [(5, 700), (700,), (2, 9000), (9000,)], ids=str)
def test_ensembles_run_in_blocks(rows, monkeypatch):
    monkeypatch.setattr(cpu, "LEAST_BLOCK_ROWS", 512)
    members = rows[0] if len(rows) > 1 else 3
    stages = [
        Stage(Linear(stacked=True), (0,), (1,)),
        Stage(ADD, (4, 2)),
        Stage(RELU, (5,)),
        Stage(Linear(stacked=True), (6,), (3,)),
    ]
    params = [torch.randn(members, 16, 4), torch.randn(members, 1, 16), torch.randn(members, 2, 16)]
    assert "blocks of" in _assert_as_twin(Network.of(1, 4, stages, (7,)), [torch.randn(*rows, 4), *params])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(7, 4, 20, 20), (1, 4, 70, 50), (2, 4, 70, 90)], ids=str)
def test_convolutions_run_in_blocks_and_keep_their_layout(shape, layout):
    stages = [Stage(Linear(), (0,), (1, 2)), Stage(RELU, (5,)), Stage(Linear(), (6,), (3, 4))]
    tensors = [torch.randn(shape).to(memory_format=layout), *_layer(16, 4, 1, 1), *_layer(3, 16, 1, 1)]
    assert "blocks of" in _assert_as_twin(Network.of(1, 5, stages, (7,), -3), tensors)


def test_inputs_that_broadcast_run_in_blocks(products):
    stages = [
        Stage(ADD, (0, 1)),
        Stage(Linear(), (6,), (2, 3)),
        Stage(RELU, (7,)),
        Stage(Linear(), (8,), (4, 5)),
    ]
    tensors = [torch.randn(70, 32, 8), torch.randn(70, 1, 8), *_layer(16, 8), *_layer(2, 16)]
    assert "blocks of 1024 rows" in _assert_as_twin(Network.of(2, 6, stages, (9,)), tensors)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_is_right_on_many_rows(products, seed):
    options = [
        {"rows": (2300,)},
        {"rows": (40, 64)},
        {"rows": (2, 1100), "members": (2,)},
        {"rows": (3, 20, 30), "axis": -3},
    ][seed % 4]
    network, tensors = RandomDraft(seed, [1, 8, 20, 40], dtype=torch.float32, device="cpu", **options).grown(
        12
    )
    assert_right(network, tensors)


def test_a_norm_along_another_axis_is_left_whole():
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2)).eval()
    model[1].running_mean.normal_()
    x = torch.randn(40, 64, 4)
    with torch.no_grad():
        torch.testing.assert_close(fl.fuse(copy.deepcopy(model))(x), model(x))


def test_a_width_that_does_not_fit_gets_torchs_error(products):
    network = Network.of(1, 3, [Stage(Linear(), (0,), (1,)), Stage(Linear(), (3,), (2,))], (4,))
    with pytest.raises(RuntimeError, match="3000x5 and 4x64"):
        run_network(network, [torch.randn(3000, 5), torch.randn(64, 4), torch.randn(2, 64)])


def test_a_result_may_be_changed_in_place_under_autograd(products):
    chain, x, params = make([4, 16, 2], (50, 50))
    with torch.no_grad():
        y = fused(chain, x, params)
    scale = torch.ones((), requires_grad=True)
    expected = y.sum()
    y.mul_(scale).sum().backward()
    torch.testing.assert_close(scale.grad, expected)


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh", "gelu"])
@pytest.mark.parametrize("rows", [1100, (11, 100)], ids=str)
def test_training_gives_torchs_own_derivatives_of_two_orders(activation, rows):
    chain, x, params = make([8, 16, 16, 2], rows, activation, output=activation)
    leaves = [each.requires_grad_() for each in (x, *params)]

    def derivatives(function):
        first = torch.autograd.grad(function(chain, x, params).square().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), leaves)

    torch.testing.assert_close(derivatives(fused), derivatives(plain), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 5), ValueError, r"weight has shape \(3, 4\); expected \(out_features, 5\)"),
        (torch.ones(()), ValueError, r"x has shape \(\)"),
        (torch.ones(2, 4).double(), TypeError, "weight has dtype torch.float32"),
        (torch.ones(0, 4).double(), TypeError, "weight has dtype torch.float32"),
        (torch.ones(2, 4).long(), TypeError, "x has dtype torch.int64"),
        (torch.ones(2, 4, device="meta"), ValueError, "weight is on device cpu"),
    ],
)
def test_a_small_call_refuses_a_bad_input_after_a_good_one(x, error, message):
    layer = fl.FusedLinear(4, 3, activation="relu")
    layer(torch.ones(2, 4))
    with pytest.raises(error, match=message):
        layer(x)


def test_a_small_call_sees_that_a_parameter_has_changed_shape():
    layer, x = fl.FusedLinear(4, 3, activation="relu"), torch.ones(2, 4)
    layer(x)
    layer.bias.data = torch.ones(1)  # which torch would broadcast
    with pytest.raises(ValueError, match=r"bias has shape \(1,\)"):
        layer(x)


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"sse4a": True, "avx512_f": True}, True),
        ({"sse4a": True}, False),
        ({"avx512_f": True}, False),
        ({}, False),
    ],
    ids=["AMD", "older AMD", "Intel", "ARM"],
)
def test_onednn_takes_float32_only_where_mkl_leaves_avx512_unused(processor, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: processor)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert onednn.leads.__wrapped__(torch.float32) == expected


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("rows", [2, 100])
def test_a_small_call_takes_a_nested_tensor(rows):
    layer, parts = fl.FusedLinear(4, 3, activation="relu"), [torch.randn(rows, 4), torch.randn(1, 4)]
    expected = [layer(each) for each in parts]
    torch.testing.assert_close(list(layer(torch.nested.nested_tensor(parts)).unbind()), expected)
