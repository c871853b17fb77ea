"""Modules, arguments, backends and the import."""

import copy
import io
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import fusedlinear as fl
from fusedlinear import accuracy
from fusedlinear.activations import resolve
from fusedlinear.integration.dispatch import record
from fusedlinear.runtime import support
from support import assert_accurate, fused, make, plain, python


def _seeded(build):
    torch.manual_seed(1)
    return build()


@pytest.mark.parametrize(("bias", "count"), [(True, 8), (False, 6)])
def test_fused_linear_has_nn_linears_parameters(bias, count):
    ours, theirs = _seeded(lambda: fl.FusedLinear(3, 2, bias)), _seeded(lambda: nn.Linear(3, 2, bias))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert sum(param.numel() for param in ours.parameters()) == count
    assert not isinstance(ours, nn.Linear)
    nn.init.zeros_(ours.weight)
    _seeded(ours.reset_parameters)
    assert torch.equal(ours.weight, theirs.weight)


def test_fused_mlp_has_the_state_of_the_equal_sequential(backend):
    ours = _seeded(lambda: fl.FusedMLP([3, 10, 5, 1], ["relu", nn.Tanh()], torch.sigmoid))
    layers = _seeded(
        lambda: [nn.Linear(3, 10), nn.ReLU(), nn.Linear(10, 5), nn.Tanh(), nn.Linear(5, 1), nn.Sigmoid()]
    )
    theirs = nn.Sequential(*layers)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    x = torch.randn(4, 3, device=backend.device)
    torch.testing.assert_close(ours.to(backend.device)(x), theirs.to(backend.device)(x))


MODULES = pytest.mark.parametrize(
    "build",
    [
        lambda device: fl.FusedLinear(4, 3, device=device, activation=nn.LeakyReLU(0.2)),
        lambda device: fl.FusedMLP([4, 8, 3], fl.Sine(30.0), "softmax", device=device),
    ],
    ids=["layer", "mlp"],
)


@MODULES
def test_copies_after_a_forward(backend, build):
    model, x, file = build(backend.device), torch.randn(5, 4, device=backend.device), io.BytesIO()
    y = model(x)
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(other(x), y)


@MODULES
def test_built_on_the_meta_device_and_run_in_inference_mode(backend, build):
    model = build("meta")
    with fl.backend("auto"):
        assert model(torch.empty(5, 4, device="meta")).shape == (5, 3)
    model.to_empty(device=backend.device).reset_parameters()
    with torch.inference_mode():
        assert model(torch.randn(5, 4, device=backend.device)).isfinite().all()


@pytest.mark.parametrize(
    "touch",
    [
        lambda layer: layer.register_forward_hook(lambda *hooked: hooked[2] * 2),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        parametrizations.weight_norm,
    ],
    ids=["hook", "pruning", "parametrisation"],
)
def test_fused_mlp_does_not_bypass_what_wraps_a_layer(touch):
    model, x = fl.FusedMLP([4, 8, 3]), torch.randn(5, 4)
    first, second = model.layers
    touch(first)
    assert torch.equal(model(x), second(first(x).relu()))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("GELU", "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (F.silu, "silu"),
        (torch.sigmoid, "sigmoid"),
        (None, "identity"),
    ],
)
def test_an_activation_is_a_name_a_module_or_a_function(given, name):
    assert resolve(given).name == name


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x) + 1


X, W, B = torch.zeros(2, 3), torch.zeros(4, 3), torch.zeros(4)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.linear(X, W.T), r"weight has shape \(3, 4\); expected \(out_features, 3\)"),
        (lambda: fl.linear(X, B), r"weight has shape \(4,\)"),
        (lambda: fl.linear(X, W, B[:1]), r"bias has shape \(1,\); expected \(4,\)"),
        (lambda: fl.linear(X, W.half()), "weight has dtype torch.float16; expected torch.float32"),
        (lambda: fl.linear(X, W, B.to("meta")), "bias is on device meta; expected cpu"),
        (lambda: fl.linear(X.long(), W.long()), "x has dtype torch.int64; expected float32"),
        (lambda: fl.linear(X[0, 0], W), r"x has shape \(\)"),
        (lambda: fl.linear([[1.0]], W), "x is a list"),
        (lambda: fl.linear(X, W, "relu"), "bias is a str"),
        (lambda: fl.linear(X, W, B, "rleu"), "activation is 'rleu'; expected None, one of .*relu"),
        (lambda: fl.linear(X, W, B, Shifted), "activation is <class .*a module instance"),
        (lambda: fl.linear(X, W, B, "softmax"), "activation is 'softmax'"),
        (lambda: fl.mlp(X, [W, W]), r"weights\[1\] has shape \(4, 3\); expected \(out_features, 4\)"),
        (lambda: fl.mlp(X, []), "weights is empty"),
        (lambda: fl.mlp(X, W), "weights is a single tensor"),
        (lambda: fl.mlp(X, [W, W.T], [B]), "biases has 1 entries; expected 2"),
        (lambda: fl.mlp(X, [W, W.T], activation=["relu"] * 2), "activation has 2 entries; expected 1"),
        (lambda: fl.gated_linear(X, W, W[:2]), r"up_weight has shape \(2, 3\); expected \(4, 3\)"),
        (lambda: fl.FusedMLP([3]), r"widths is \[3\]"),
        (lambda: fl.FusedMLP([3, 2.5]), r"widths\[1\] is 2.5"),
        (lambda: fl.FusedLinear(3, 2, "relu"), "bias is 'relu'"),
        (lambda: fl.backend("cuda").__enter__(), "backend is 'cuda'; expected one of auto, triton, torch"),
    ],
)
def test_bad_arguments_are_named(backend, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_good_call_does_not_excuse_a_bad_one_after_it(backend):
    spec, x, params = make([3, 4], device=backend.device)
    fused(spec, x, params)
    for bad in ([params[0][:, :2], params[1]], [params[0], params[1].double()]):
        with pytest.raises((TypeError, ValueError), match="expected"):
            fused(spec, x, bad)


class Marked(torch.Tensor):
    pass


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.as_subclass(Marked),
        lambda t: t.to(torch.complex64),
        lambda t: torch.complex(t, t).conj().imag,
        lambda t: t.to_sparse() if t.shape == (37, 3) else t,
    ],
    ids=["subclass", "complex", "negated", "sparse"],
)
def test_what_the_kernels_cannot_take_runs_on_torch_or_raises(backend, change):
    spec, x, params = make([3, 4], activation="tanh", device=backend.device)
    x, params = change(x), [change(param) for param in params]
    if backend.name == "triton":
        with pytest.raises(RuntimeError, match="the triton backend cannot run this call"):
            fused(spec, x, params)
    else:
        torch.testing.assert_close(fused(spec, x, params), plain(spec, x, params))


def test_a_dispatch_mode_sees_the_products():
    with FlopCounterMode(display=False) as counter:
        fused(*make([3, 4, 5], 2))
    assert counter.get_total_flops() == 2 * 2 * (3 * 4 + 4 * 5)


def test_the_backend_is_restored_and_belongs_to_its_thread(kernels):
    call, routes = make([3, 4], device=kernels.device), []

    def note():
        with record() as calls:
            fused(*call)
        routes.append(calls[0].route)

    def elsewhere():
        with fl.backend("torch"):
            note()
            inside.set()
            done.wait(60)

    inside, done, thread = threading.Event(), threading.Event(), threading.Thread(target=elsewhere)
    thread.start()
    inside.wait(60)
    with pytest.raises(KeyError), fl.backend("torch"):
        raise KeyError
    note()
    done.set()
    thread.join()
    assert routes == ["torch", "triton"]


@pytest.mark.parametrize(
    ("value", "message"),
    [("fast", "FUSEDLINEAR_BACKEND is 'fast'"), ("triton", "CPU tensors need TRITON_INTERPRET=1")],
)
def test_the_environment_chooses_the_backend(value, message):
    code = "import torch, fusedlinear as fl; fl.linear(torch.ones(1, 1), torch.ones(1, 1))"
    assert message in python("-c", code, check=False, FUSEDLINEAR_BACKEND=value, TRITON_INTERPRET=None).stderr


def test_import_is_free_and_the_cpu_needs_no_triton():
    python(
        "-c",
        "import sys, torch; state = torch.get_rng_state(); import fusedlinear as fl\n"
        "assert torch.equal(state, torch.get_rng_state()) and not torch.cuda.is_initialized()\n"
        "assert 'triton' not in sys.modules; sys.modules['triton'] = None\n"
        "fl.FusedMLP([2, 3, 1])(torch.ones(4, 2)).sum().backward()",
    )


class PretendCuda:
    is_cuda, is_cpu, dtype, device = True, False, torch.float32, torch.device("cuda", 99)

    def is_neg(self):
        return False


@pytest.mark.kernels
def test_a_cause_that_the_user_can_mend_is_warned_of_once(monkeypatch):
    from fusedlinear.runtime.triton import driver

    def fail(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(driver, "device_facts", fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reasons = [support.kernel_device("auto", [PretendCuda()]) for _ in range(2)]
    assert len(caught) == 1 and "C compiler" in str(caught[0].message) and "C compiler" in reasons[1]


@pytest.mark.parametrize("fault", ["one element", "every element", "nan", "dtype"])
def test_the_accuracy_rule_catches_wrong_results(fault):
    spec, x, params = make([64, 128], 64, "tanh")
    peer = plain(spec, x, params)
    assert_accurate(spec, x, params, peer)
    exact, wrong = plain(spec, x.double(), [p.double() for p in params]), peer.clone()
    if fault == "every element":
        wrong = (exact + 3 * (peer - exact)).float()
    else:
        wrong[3, 5] += torch.nan if fault == "nan" else 1e-5
    assert accuracy.violation(
        peer.double() if fault == "dtype" else wrong, peer, exact, accuracy.magnitude(spec, x, params)
    )


def test_a_function_mode_sees_the_layers_but_a_default_device_keeps_the_kernels(kernels):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            return 2 * result if function is F.linear else result

    call = make([3, 4], device=kernels.device)
    with fl.backend("auto"), Doubling():
        doubled = fused(*call)
    with torch.device("meta"):
        y = fused(*call)
    torch.testing.assert_close(doubled, 2 * y)
