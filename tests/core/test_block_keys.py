"""The keys that vary a stock block, against a model written in PyTorch and run in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from tests.support.decoding import cached_logits
from tests.support.helpers import assert_close, switched
from xtrain import ops, tensor
from xtrain.config import ModelConfig
from xtrain.models import build_model
from xtrain.models.sizes import weight_count

ALL = dict(qk_norm=True, head_size=6, heads=3, window=3, softcap=2.0, qkv_bias=True)
VARIATIONS = [
    dict(qk_norm=True),
    dict(head_size=6, heads=3),
    dict(window=3),
    dict(window=1),
    dict(window=3, full_layers=1),
    dict(rope_factor=4.0, rope_turns=(0.1, 0.5), rope_context=12),
    dict(softcap=2.0),
    dict(qkv_bias=True),
    *(dict(activation=name) for name in ("auto", "gelu", "silu", "relu", "relu2")),
    *(dict(experts=3, activation=name) for name in ("auto", "relu")),
    ALL | dict(experts=3, activation="relu2"),
]
IDS = np.random.default_rng(1).integers(0, 32, (2, 10))


def random_model(family, keys):
    sizes = dict(layers=2, heads=2, width=16, hidden=24, context=12, vocab_size=32)
    model = build_model(ModelConfig(family=family, **sizes | keys)).eval()
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.assign(rng.normal(parameter.ndim == 1, 0.3, parameter.shape))
    return model


def reference(config, w, ids):
    llama, T, size = config.family == "llama", ids.shape[1], config.head_size or 8
    bend = {
        "auto": F.silu if llama else lambda x: F.gelu(x, approximate="tanh"),
        "gelu": lambda x: F.gelu(x, approximate="tanh"),
        "silu": F.silu,
        "relu": F.relu,
        "relu2": lambda x: F.relu(x).square(),
    }[config.activation]

    def norm(x, name):
        if llama or name.endswith(("q_norm", "k_norm")):
            return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], 1e-5)
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], None, 1e-5)

    def turn(x):
        speeds = 1e4 ** (-torch.arange(0, size, 2).double() / size)
        (low, high), wavelengths = config.rope_turns, 2 * torch.pi / speeds
        kept = ((config.rope_context / wavelengths - low) / (high - low)).clamp(0, 1)
        angles = torch.outer(torch.arange(T), torch.lerp(speeds / config.rope_factor, speeds, kept))
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)

    def attend(x, name, window):
        bias = w[f"{name}.qkv.bias"] if config.qkv_bias is True else None
        qkv = F.linear(x, w[f"{name}.qkv.weight"], bias).unflatten(-1, (3, config.heads, size))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        if config.qk_norm:
            q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
        if llama:
            q, k = turn(q), turn(k)
        seen = torch.ones(T, T).tril().triu(1 - (window or T)).bool()
        y = F.scaled_dot_product_attention(q, k, v, seen)
        return y.transpose(1, 2).flatten(2) @ w[f"{name}.out.weight"].T

    def mlp(x, up, down):
        x = x @ up.T
        return (bend(x[..., :24]) * x[..., 24:] if llama else bend(x)) @ down.T

    def experts(x, name):
        best = (x @ w[f"{name}.router"].T).topk(2)
        gates = torch.zeros(*ids.shape, 3).double().scatter(2, best.indices, best.values.softmax(2))
        each = [mlp(x, w[f"{name}.up"][e], w[f"{name}.down"][e]) for e in range(3)]
        return (torch.stack(each, 3) * gates[:, :, None]).sum(3)

    x = w["token_embedding.weight"][ids] + (0 if llama else w["position_embedding.weight"][:T])
    for i in range(config.layers):
        block, window = f"blocks.{i}", config.window * (i >= config.full_layers)
        x = x + attend(norm(x, f"{block}.attention_norm"), f"{block}.attention", window)
        normed, name = norm(x, f"{block}.mlp_norm"), f"{block}.mlp"
        if config.experts:
            x = x + experts(normed, name)
        else:
            x = x + mlp(normed, w[f"{name}.up.weight"], w[f"{name}.down.weight"])
    logits = norm(x, "final_norm") @ w["token_embedding.weight"].T
    return config.softcap * torch.tanh(logits / config.softcap) if config.softcap else logits


def check(model):
    weights = {k: torch.tensor(x).double().requires_grad_() for k, x in model.state_dict().items()}
    expected, targets = reference(model.config, weights, torch.tensor(IDS)), np.roll(IDS, 1)
    F.cross_entropy(expected.flatten(0, 1), torch.tensor(targets).ravel()).backward()
    ops.cross_entropy(model(tensor(IDS)), tensor(targets)).backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad.numpy(), weights[name].grad, 5e-5, name)
    with xtrain.no_grad():
        assert_close(model(tensor(IDS)).numpy(), expected.detach(), 2e-5)
        predict = cached_logits(model, 12)
        cached = [predict(IDS[0, :end].tolist()) for end in range(5, 11)]
    assert_close(cached, expected.detach()[0, 4:], 2e-5)


@pytest.mark.parametrize("keys", VARIATIONS, ids=str)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_logits_gradients_and_cached_logits(real_device, family, keys):
    check(random_model(family, keys))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_all_at_once_without_fusion(real_device, family):
    with switched(fused=False):
        check(random_model(family, ALL | dict(activation="relu2")))


def test_qkv_bias_follows_bias_unless_it_is_set():
    def biases(**keys):
        names = random_model("gpt2", keys).state_dict()
        return [f"blocks.0.attention.{layer}.bias" in names for layer in ("qkv", "out")]

    assert biases() == [False, False]
    assert biases(bias=True) == [True, True]
    assert biases(bias=True, qkv_bias=False) == [False, True]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_size_of_a_model_counts_its_heads(family):
    model = random_model(family, ALL)
    matrices = [x for x in model.state_dict().values() if x.ndim > 1]
    assert weight_count(model.config) == sum(x.size for x in matrices)
