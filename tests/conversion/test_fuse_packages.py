"""Models from real packages, built from tiny configurations, and two that researchers write by hand."""

import pytest
import torch
import torch.nn.functional as F
from conversion_support import check, groups, rows
from test_fuse_coverage import SWIGLU
from torch import nn

import fusedlinear as fl

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def package(name):
    return pytest.importorskip(name, reason=f"{name} is in the optional `models` extra")


def tokens():
    return torch.randint(0, 32, (2, 6))


def test_torchvision_mlp_and_vision_transformer():
    torchvision = package("torchvision")
    mlp = torchvision.ops.MLP(4, [8, 8, 2], inplace=True)
    assert check(fl.fuse(mlp), rows()) == ["relu relu identity"]
    model = torchvision.models.VisionTransformer(8, 4, 2, 2, 8, 16, num_classes=3, representation_size=8)
    nn.init.normal_(model.heads.head.weight)
    assert check(fl.fuse(model), rows(2, 3, 8, 8)) == ["gelu identity"] * 2 + ["tanh identity"]


def test_timm_vision_transformer_and_swiglu():
    timm = package("timm")
    model = timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=2, num_heads=2)
    block = "linear, add, layer_norm, linear, gelu, linear, add, layer_norm"  # from one attention to the next
    assert check(fl.fuse(model), rows(2, 3, 8, 8)) == ["add, layer_norm, linear", f"{block}, linear", block]
    assert check(fl.fuse(timm.layers.SwiGLU(4, 8)), rows()) == ["linear, linear, silu, mul, linear"]


def test_bert():
    transformers = package("transformers")
    model = transformers.BertModel(transformers.BertConfig(intermediate_size=24, **SIZES)).eval()
    assert check(fl.fuse(model), tokens()) == [
        "linear, add, layer_norm",
        "linear, gelu, linear, add, layer_norm",
    ] * 2 + ["tanh"]
    assert len(model(tokens(), output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize("name", ["gelu_10", "gelu_fast", "laplace", "quick_gelu", "relu2"])
def test_transformers_hand_written_activations(name):
    activation = package("transformers").activations.ACT2FN[name]
    assert len(check(fl.fuse(nn.Sequential(nn.Linear(4, 4), activation, nn.Linear(4, 2))), rows())) == 1


def gpt2():
    transformers = package("transformers")
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **SIZES)
    return transformers.GPT2LMHeadModel(config).eval()


def test_gpt2():
    assert check(fl.fuse(gpt2()), tokens()) == ["gelu_tanh identity"] * 2


def test_llama_generates_the_same_tokens_and_saves_as_itself(tmp_path):
    transformers = package("transformers")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=24, **SIZES)).eval()
    prompt = tokens()
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)
    assert check(fl.fuse(model), prompt, use_cache=False) == SWIGLU * 2
    assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False), expected)
    model.save_pretrained(tmp_path)
    assert groups(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), prompt) == []


def test_torchs_transformer_layer():
    assert check(fl.fuse(nn.TransformerEncoderLayer(8, 2, 16).eval()), rows(3, 2, 8)) == ["relu identity"]


class RadianceField(nn.Module):
    def __init__(self, width=16, depth=6, skips=(2,)):
        super().__init__()
        self.skips = list(skips)
        self.register_buffer("frequencies", 2.0 ** torch.arange(2))
        inputs = [12, *(width + 12 * (index in skips) for index in range(depth - 1))]
        self.trunk = nn.ModuleList([nn.Linear(size, width) for size in inputs])
        self.density, self.feature = nn.Linear(width, 1), nn.Linear(width, width)
        self.view, self.colour = nn.Linear(width + 3, width // 2), nn.Linear(width // 2, 3)

    def encode(self, points):
        angles = (points[..., None] * self.frequencies).flatten(-2)
        return torch.cat([wave(angles) for wave in (torch.sin, torch.cos)], -1)

    def forward(self, samples):
        points, directions = torch.split(samples, [3, 3], dim=-1)
        h = encoded = self.encode(points)
        for index, layer in enumerate(self.trunk):
            h = F.relu(layer(h))
            if index in self.skips:
                h = torch.cat([encoded, h], -1)
        seen = F.relu(self.view(torch.cat([self.feature(h), directions], -1)))
        return torch.cat([torch.sigmoid(self.colour(seen)), F.softplus(self.density(h))], -1)


def test_radiance_field_is_one_call():
    (stages,) = check(fl.fuse(RadianceField()), rows(7, 6))
    assert stages.startswith("outer product, sin(1), cos, cat, linear") and stages.count("linear") == 10


class ActorCritic(nn.Module):
    """It has no forward: the training loop calls its methods."""

    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(17, 16), nn.Tanh(), nn.Linear(16, 1))
        self.hidden, self.mean = nn.Linear(17, 16), nn.Linear(16, 6)
        self.log_std = nn.Parameter(torch.zeros(6))

    def act(self, observation):
        policy = torch.distributions.Normal(self.mean(self.hidden(observation).tanh()), self.log_std.exp())
        action = policy.sample()
        return action, policy.log_prob(action).sum(-1), self.critic(observation)


def test_policy_samples_the_same_actions():
    class Rollout(ActorCritic):
        def forward(self, observation):
            return self.act(observation)

    assert groups(fl.fuse(ActorCritic()).act, rows(3, 17)) == ["tanh identity"] * 2
    assert check(fl.fuse(Rollout()), rows(3, 17)) == ["tanh identity"] * 2
