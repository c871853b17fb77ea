"""A fused model gives the answers, and has the side effects, of the code that the user wrote."""

import copy
import inspect
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from conversion_support import MLP, POLICY, Policy, check, groups, mlp, net, rows
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fusedlinear as fl
from fusedlinear.conversion.capture.methods import MOST_CAPTURES

before_or_after = pytest.mark.parametrize("after", [False, True], ids=["before fuse", "after fuse"])


def changed(model, change, after):
    """`model`, fused, with `change` made before that or after a fused call."""
    if after:
        assert groups(fl.fuse(model), rows())
    change(model)
    return model if after else fl.fuse(model)


# Parameters


def test_an_optimizer_built_before_fuse_trains_the_fused_model():
    model, x = mlp(), rows()
    parameters, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), lr=0.1)
    before = fl.fuse(model)(x)
    before.square().sum().backward()
    optimizer.step()
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert model(x).square().sum() < before.square().sum()
    assert check(model, x) == MLP


def test_tied_weights_stay_tied():
    model = net(lambda s, x: s.b(s.a(x).relu()))
    model.b.weight = model.a.weight
    assert check(fl.fuse(model), rows()) == ["relu identity"]
    assert model.b.weight is model.a.weight


PARAMETER_CHANGES = {
    ".data": lambda m: m[0].weight.data.mul_(2),
    "new storage": lambda m: setattr(m[0].weight, "data", rows(6, 4)),
    "new parameter": lambda m: setattr(m[2], "weight", nn.Parameter(rows(5, 6))),
    "bias removed": lambda m: setattr(m[2], "bias", None),
    "assigned state": lambda m: m.load_state_dict(mlp().state_dict(), assign=True),
    "new head": lambda m: m.__setitem__(4, nn.Linear(5, 7)),
}


@pytest.mark.parametrize("change", PARAMETER_CHANGES.values(), ids=PARAMETER_CHANGES)
def test_parameters_are_read_at_each_call(change):
    assert check(changed(mlp(), change, after=True), rows()) == MLP


# Wrappers


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x + 1)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Parameter(rows(6, 2)), nn.Parameter(rows(2, 5))

    def forward(self, x):
        return self.base(x) + (x @ self.down).clamp(max=9) @ self.up


class OwnCall(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) + 1


def offload(model):
    model[2].forward = lambda x, layer=model[2]: nn.Linear.forward(layer, x) + 1


WRAPPERS = {
    "subclass": lambda m: m.__setitem__(2, Doubled(6, 5)),
    "own __call__": lambda m: m.__setitem__(2, OwnCall(6, 5)),
    "lora": lambda m: m.__setitem__(2, Lora(m[2])),
    "pruning": lambda m: prune.l1_unstructured(m[2], "weight", 0.5),
    "offloading": offload,
}


@before_or_after
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_layer_runs_as_written_and_the_rest_stays_fused(wrap, after):
    model, x = changed(mlp(), wrap, after), rows()
    fused = ", ".join(groups(model, x))  # a wrapper that was there for `fuse` may be captured with the rest
    assert "relu" in fused and fused.endswith("tanh, linear")
    assert torch.equal(model[2:](model[:2](x)), model(x))


@before_or_after
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_parametrised_weights_are_computed(wrap, after):
    model = changed(mlp(), lambda m: wrap(m[2]), after)
    assert check(model, rows())[0].startswith("relu")
    parametrize.remove_parametrizations(model[2], "weight")
    assert check(model, rows())[0].startswith("relu")


def test_dynamic_quantisation_still_finds_the_layers():
    model, x = fl.fuse(mlp()), rows()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours, theirs = (torch.ao.quantization.quantize_dynamic(m) for m in (model, model[:]))
    assert groups(ours, x) == []
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Linear, "forward"), (F, "linear"), (nn.Sequential, "forward")]
)
def test_a_patched_class_or_function_is_followed(monkeypatch, owner, name):
    model, x, original = fl.fuse(mlp()), rows(), getattr(owner, name)
    before = model(x)
    monkeypatch.setattr(owner, name, lambda *args: original(*args) + 1)
    after = model(x)
    assert not torch.equal(after, before)
    assert torch.equal(after, fl.unfuse(model)(x))


def test_a_wrapper_around_the_fused_forward_keeps_it_fused():
    model = fl.fuse(mlp())
    inner = model.forward
    model.forward = lambda x: inner(x) + 1
    assert groups(model, rows()) == MLP


# Hooks

HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@before_or_after
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("index", "rest"), [(2, ["relu", "tanh, linear"]), (3, ["relu identity"])], ids=["layer", "activation"]
)
def test_hooks_run_and_fusion_returns_when_they_go(index, rest, hook, after):
    seen, handles = [], []

    def add_hook(model):
        handles.append(getattr(model[index], f"register_{hook}")(lambda module, *_: seen.append(module)))

    model = changed(mlp(), add_hook, after)
    assert groups(lambda: model(rows()).sum().backward()) == rest
    assert seen == [model[index]]
    handles[0].remove()
    assert check(model, rows()) == MLP


def test_a_hooks_result_is_used():
    model = changed(mlp(), lambda m: m[1].register_forward_hook(lambda _, x, y: -y), after=True)
    assert check(model, rows()) == ["tanh identity"]


@pytest.mark.parametrize("inner", [nn.Identity(), nn.Dropout(0.0), nn.Sequential(), nn.LayerNorm(4)], ids=str)
def test_hooks_on_modules_that_are_passed_through_run(inner):
    model, seen = fl.fuse(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), inner, nn.Linear(4, 4))), []
    model(rows())
    with inner.register_forward_hook(lambda *_: seen.append(1)):
        assert groups(model, rows()) == ["relu"]
    assert seen == [1]


def test_a_global_hook_sees_every_module():
    model, seen = fl.fuse(mlp()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert groups(model, rows()) == []
    assert seen == [*model, model]
    assert groups(model, rows()) == MLP


# Shared modules and values


def test_one_activation_at_every_layer():
    relu = nn.ReLU()
    model = fl.fuse(nn.Sequential(nn.Linear(4, 4), relu, nn.Linear(4, 4), relu))
    assert check(model, rows()) == ["relu relu"]
    assert model[1] is model[3] is relu
    model[3] = nn.Tanh()
    assert check(model, rows()) == ["relu tanh"]


def test_one_layer_called_with_and_without_an_activation():
    model = fl.fuse(net(lambda s, x: s.a(x).relu() - s.a(x)))
    assert check(model, rows()) == ["linear, relu, linear, sub"]
    assert groups(model.a, rows()) == []


def overwrites_the_input_before_the_activation(self, x):
    h = self.a(x.detach())
    x.detach().zero_()
    return h.relu().detach()


def changes_grad_mode_before_the_activation(self, x):
    h = self.a(x)
    torch.set_grad_enabled(False)
    h = h.relu()
    torch.set_grad_enabled(True)
    return h + x


def keeps_a_view_of_the_sum(self, x):
    h = self.a(x)
    view = h[:2]
    return h.relu_(), view


def adds_in_place_to_a_second_name(self, x):
    h = same = self.a(x).sin()
    h += 1
    return same


TWO_READERS = {
    "sum feeds a skip": (
        lambda s, x: (z := s.a(x)) + s.b(z.relu()).tanh(),
        ["linear, relu, linear, tanh, add"],
    ),
    "sum is returned": (lambda s, x: (z := s.a(x), z.relu()), ["linear, relu"]),
    "hidden value is returned": (
        lambda s, x: (h := s.a(x).relu(), s.b(h).tanh()),
        ["linear, relu, linear, tanh"],
    ),
    "gate is returned": (lambda s, x: (g := F.silu(s.a(x)), g * s.b(x)), ["linear, silu, linear, mul"]),
    "up is returned": (lambda s, x: (u := s.b(x), F.silu(s.a(x)) * u), ["linear, linear, silu, mul"]),
    "part of a formula is returned": (lambda s, x: (u := 30 * s.a(x), u.sin()), ["linear, mul, sin(1)"]),
    "result is the next weight": (lambda s, x: F.linear(h := s.a(x).relu(), h).tanh(), ["relu", "tanh"]),
    "view of the sum": (keeps_a_view_of_the_sum, []),
    "second name": (adds_in_place_to_a_second_name, ["linear, sin(1), add"]),
    "input overwritten": (overwrites_the_input_before_the_activation, []),
    "grad mode changed": (changes_grad_mode_before_the_activation, []),
}


@pytest.mark.parametrize(("forward", "expected"), TWO_READERS.values(), ids=TWO_READERS)
def test_a_value_that_something_else_sees_is_computed(forward, expected):
    assert check(fl.fuse(net(forward)), rows()) == expected


# Modes and Python state


@pytest.mark.parametrize("training", [True, False], ids=["fused in training", "fused in eval"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.b(s.drop(s.a(x).relu())).tanh(),
        lambda s, x: s.b(F.dropout(s.a(x).relu(), 0.5, training=s.training)).tanh(),
    ],
    ids=["module", "function"],
)
def test_dropout_follows_the_mode(forward, training):
    model = fl.fuse(net(forward, drop=nn.Dropout()).train(training))
    for _ in range(2):
        assert check(model.eval(), rows()) == ["relu tanh"]
        assert check(model.train(), rows()) == ["relu", "tanh"]


def test_a_layer_that_fuses_only_in_eval_mode_is_found_in_training_mode():
    model = fl.fuse(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.ReLU()))
    assert check(model, rows()) == []
    assert check(model.eval(), rows()) == ["relu"]


def test_batch_norm_updates_its_statistics():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh())
    assert check(fl.fuse(model), rows()) == ["relu", "tanh"]
    assert model[2].num_batches_tracked == 1


SCALE = 2.0


def test_attributes_globals_and_closures_are_read_again(monkeypatch):
    shift = 1

    def forward(self, x):
        h = self.act(self.a(x)) if self.options["activate"] else self.a(x).tanh()
        return h * SCALE + shift + sum(self.offsets) + getattr(self, "extra", 0)

    model, x = fl.fuse(net(forward, act=nn.LeakyReLU(0.1), options={"activate": True}, offsets=[1])), rows()
    assert check(model, x) == ["linear, leaky_relu(0.1), mul, add, add, add"]
    model.act.negative_slope = 0.3
    check(model, x)
    model.options["activate"] = False
    assert check(model, x) == ["linear, tanh, mul, add, add, add"]
    model.offsets.append(5)
    assert len(check(model, x)) == 1
    model.extra = 3
    assert len(check(model, x)) == 1
    shift = 7
    assert len(check(model, x)) == 1
    monkeypatch.setitem(globals(), "SCALE", -1.0)
    assert len(check(model, x)) == 1


def test_optional_arguments_choose_the_program():
    def forward(self, x, mask=None, *, features=False):
        h = self.a(x).relu()
        if mask is not None:
            h = h * mask
        return h if features else self.b(h)

    model, x = fl.fuse(net(forward)), rows()
    for _ in range(2):
        assert check(model, x) == check(model, x=x, mask=None) == ["relu identity"]
        assert check(model, x, rows()) == ["linear, relu, mul, linear"]
        assert check(model, x, features=True) == ["relu"]
    with pytest.raises(TypeError, match="unexpected keyword argument 'other'"):
        model(x, other=1)


def test_numbers_that_change_at_every_call_do_not_end_fusion():
    model = fl.fuse(net(lambda s, x, step, t: s.a(x + step * t).relu() / s.temperature, temperature=1.0))
    for step in range(2 * MOST_CAPTURES):
        model.temperature *= 0.9
        assert check(model, rows(), step, step / 7) == ["add, linear, relu, div"]


def test_state_that_keeps_changing_ends_in_the_users_code():
    model = fl.fuse(net(lambda s, x: s.a(x).relu() + len(s.name), name=""))
    for model.name in map(str, range(MOST_CAPTURES + 1)):
        fused = check(model, rows())
    assert fused == []
    assert "has changed" in fl.explain(model, rows()).left_alone[0].detail
    assert check(fl.fuse(model), rows()) == ["linear, relu, add"]


LOG = []


def keeps_a_value(self, x):
    self.kept = self.a(x).relu()
    return self.kept


def counts(self, x):
    self.count += 1
    return self.a(x).relu() * self.count


def counts_in_a_buffer(self, x):
    self.total.add_(1)
    return self.a(x).relu() * self.total


def appends(self, x):
    self.history.append(len(self.history))
    return self.a(x).relu()


def appends_to_a_global(self, x):
    LOG.append(1)
    return self.a(x).relu()


def fills_a_default(self, x, calls=[]):  # noqa: B006
    calls += [1]
    LOG[:] = [len(calls) - len(calls[:-1])] * (len(LOG) + 1)
    return self.a(x).relu()


def prints(self, x):
    print("rows:", x.shape[0])
    return self.a(x).relu()


def formats(self, x):
    print(f"rows: {x.shape[0]}")
    return self.a(x).relu()


def draws(self, x):
    return self.a(x).relu() * random.random() + torch.randn(4) + random.choice([1, 2, 3])


def has_no_grad(self, x):
    with torch.no_grad():
        return self.a(x).relu()


def catches(self, x):
    try:
        return self.a(x.view(7, 4)).relu()
    except RuntimeError:
        return x


def switches_mode(self, x):
    self.drop.eval()
    return self.drop(self.a(x)).relu()


EFFECTS = [keeps_a_value, counts, counts_in_a_buffer, appends, appends_to_a_global, fills_a_default, prints]
EFFECTS += [formats, draws, has_no_grad, catches, switches_mode]
EFFECTS += [
    lambda s, x: s.a(x).relu() if torch.is_grad_enabled() else x,
    lambda s, x: s.a(x).relu() if isinstance(x, torch.Tensor) else s.b(x[0]).tanh(),
    lambda s, x: s.a(x).relu() if type(x) is torch.Tensor else s.b(x).tanh(),
    lambda s, x: s.a(x).relu() if x.__class__ == torch.Tensor else s.b(x).tanh(),
    lambda s, x: s.a(x).relu() if hasattr(x, "logits") else s.b(x).tanh(),
    lambda s, x: s.a(x).relu() if x.grad is None else s.b(x).tanh(),
    lambda s, x: s.a(x).relu() if x.contiguous() is x else s.b(x).tanh(),
]


@pytest.mark.parametrize("forward", EFFECTS)
def test_side_effects_happen_once_a_call_and_never_at_fuse(forward, capsys):
    def observe(convert):
        LOG.clear(), random.seed(0), torch.manual_seed(0)
        model = convert(
            net(forward, count=0, history=[], kept=None, drop=nn.Dropout(), total=nn.Buffer(rows(1)))
        )
        seen = []
        for grad in (True, False, True):
            with torch.set_grad_enabled(grad):
                y = model(rows())
            seen += [y.tolist(), y.requires_grad, model.kept is y]
        return (
            seen,
            model.count,
            model.history,
            model.total.item(),
            model.drop.training,
            [*LOG],
            capsys.readouterr(),
        )

    assert observe(fl.fuse) == observe(lambda model: model)


class Stateful(nn.Module):
    """It leaves values on itself and in what it is given."""

    def __init__(self):
        super().__init__()
        self.calls, self.extra = 0, None

    def forward(self, x, into=None):
        self.calls += 1
        self.extra = x.detach().sum() if self.calls % 2 else None
        if into is not None:
            into.append(x)
        return x, self.extra


def reads_what_the_child_left(self, x):
    return self.a(self.child(x)[0]).relu() * self.child.calls


def branches_on_what_the_child_left(self, x):
    h = self.a(self.child(x)[0]).relu()
    return h if self.child.extra is None else -h


def branches_on_what_the_child_gave(self, x):
    h, extra = self.child(x)
    return self.a(h).relu() if extra is None else self.a(h).tanh()


def lends_a_list(self, x):
    features = [x]
    self.child(-x, features)
    return self.a(torch.cat(features)).relu()


@pytest.mark.parametrize(
    "forward",
    [
        reads_what_the_child_left,
        branches_on_what_the_child_left,
        branches_on_what_the_child_gave,
        lends_a_list,
    ],
)
def test_what_a_child_changes_is_seen(forward):
    model = fl.fuse(net(forward, child=Stateful()))
    assert all(check(model, rows()) for _ in range(3))


def test_what_a_hook_leaves_on_its_parent_is_seen():
    class Extractor(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.features, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), [rows()], 1
            self.a.register_forward_hook(self.keep)

        def keep(self, module, args, output):
            self.features[0], self.scale = output.detach(), self.scale + 1

        def forward(self, x):
            features = self.features
            return self.a(self.b(x).relu()) * self.scale + features[0]

    model = fl.fuse(Extractor())
    assert all(check(model, rows()) for _ in range(3))


# Arguments that torch takes and our functions do not


def test_integer_layers_and_broadcast_biases_run_as_written():
    model, x = fl.fuse(net(lambda s, x: s.a(x).relu())).requires_grad_(False), rows()
    assert check(model, x) == ["relu"]
    model.a.bias.data = rows(5, 4)
    assert check(model, x) == []
    model.a.weight.data, model.a.bias.data = torch.eye(4).long(), torch.ones(4).long()
    assert model(torch.arange(-2, 2)).tolist() == [0, 0, 1, 2]


def test_a_bias_that_promotes_the_sum_still_does():
    model = fl.fuse(net(lambda s, x: (x @ s.a.weight + s.b.bias).relu(), b=nn.Linear(4, 4).double()))
    assert check(model, rows()) == ["linear, add, relu"]


@pytest.mark.parametrize(
    "forward",
    [lambda s, x: s.a(x).relu(), lambda s, x: (x.mm(s.a.weight) + s.a.bias).relu()],
    ids=["linear", "mm"],
)
def test_sparse_input(forward):
    model, x = net(forward), rows().to_sparse()
    expected = model(x)
    assert torch.equal(fl.fuse(model)(x), expected)


@pytest.mark.parametrize("x", [rows(5, 3), rows().double(), "text"], ids=["shape", "dtype", "type"])
def test_bad_input_raises_torchs_own_error(x):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        mlp()(x)
    with pytest.raises(expected.type) as raised:
        fl.fuse(mlp())(x)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda s, x: s.b(s.a(x).relu()), ["relu identity"]),
        (lambda s, x: (x @ s.a.weight + s.a.bias).relu(), ["linear, add, relu"]),
        (lambda s, x: s.b(s.a(x).relu()).softmax(-1), ["relu softmax"]),
        (lambda s, x: F.softplus(s.b(F.softplus(s.a(x)))), ["softplus(1, 20) softplus(1, 20)"]),
    ],
    ids=["chain", "added bias", "softmax", "softplus"],
)
def test_autocast_gives_the_users_dtypes(forward, expected):
    model = fl.fuse(net(forward))
    assert groups(model, rows())
    with torch.autocast("cpu", torch.bfloat16):
        assert check(model, rows()) == expected


# The model's shape


def test_a_fused_model_looks_and_indexes_as_before():
    model = mlp()
    text, children, keys = repr(model), list(model), list(model.state_dict())
    assert fl.fuse(model) is model
    assert (repr(model), list(model), list(model.state_dict()), len(model)) == (text, children, keys, 5)
    assert (
        isinstance(model, nn.Sequential) and type(model[0]) is nn.Linear and type(model[1:]) is nn.Sequential
    )
    assert model[:2](rows()).shape == (5, 6)
    assert inspect.signature(model.forward) == inspect.signature(mlp().forward)
    model.append(nn.Sigmoid())
    assert check(model, rows()) == ["relu tanh sigmoid"]
    del model[1]
    assert check(model, rows()) == ["identity tanh sigmoid"]


def test_fuse_twice_is_harmless_and_unfuse_restores_everything():
    model = nn.Sequential(Policy())
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    assert check(fl.fuse(fl.fuse(model)), rows()) == POLICY
    assert fl.unfuse(fl.unfuse(model)) is model
    assert [(type(module), vars(module)) for module in model.modules()] == before
    assert groups(model, rows()) == []


def test_other_instances_and_class_registries_are_untouched():
    registry = []

    class Registered(Policy):
        def __init_subclass__(cls):
            registry.append(cls)

    model, other = fl.fuse(Registered()), Registered()
    assert (groups(model, rows()), groups(other, rows()), registry) == (POLICY, [], [])


def test_parametrising_a_fused_module_itself():
    model = fl.fuse(net(lambda s, x: (x @ s.w).relu(), w=nn.Parameter(rows(4, 4))))
    parametrize.register_parametrization(model, "w", nn.Tanh())
    x = rows()
    assert torch.equal(model(x), (x @ model.parametrizations.w.original.tanh()).relu())
    parametrize.remove_parametrizations(model, "w")
    assert check(model, x) == ["relu"]


def test_a_shallow_copy_reads_its_own_attributes():
    model = fl.fuse(net(lambda s, x: s.a(x).relu() if s.flag else s.a(x).tanh(), flag=True))
    other = copy.copy(model)
    other.flag = False
    assert (groups(model, rows()), groups(other, rows())) == (["relu"], ["tanh"])


@pytest.mark.parametrize("function", [fl.fuse, fl.unfuse, fl.explain])
def test_what_is_not_a_model_is_named(function):
    with pytest.raises(TypeError, match=r"model is a dict; expected a torch\.nn\.Module"):
        function({})
