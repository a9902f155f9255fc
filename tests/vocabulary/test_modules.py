"""PyTorch's module methods, containers and initial values, and how the names are loaded."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import assert_close, switched
from xtrain import XtrainError, nn, ops
from xtrain.activation_checkpointing import blocks_of


def nested(nn):
    model = nn.Module()
    model.parts = nn.ModuleDict({"table": nn.Embedding(5, 2), "norm": nn.LayerNorm(2)})
    model.blocks = nn.ModuleList([nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))])
    model.blocks.append(nn.Conv1d(2, 2, 3, groups=2))
    model.head = nn.Linear(2, 5, bias=False)
    model.head.weight = model.parts["table"].weight
    return model


def test_names_and_order_are_pytorchs():
    def described(model):
        visited = []
        model.apply(lambda module: visited.append(type(module).__name__))
        walks = model.named_modules(), model.named_children(), model.named_parameters()
        containers = list(model.parts), "norm" in model.parts, len(model.blocks[1:])
        return visited, [[name for name, _ in walk] for walk in walks], containers

    assert described(nested(nn)) == described(nested(torch.nn))


def test_the_items_of_a_module_list_are_blocks_to_recompute():
    model = nested(nn)
    assert blocks_of(model) == list(model.blocks)
    assert blocks_of(nn.ModuleList([model.blocks])) == list(model.blocks)


def test_print():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.ModuleList([nn.Dropout(0.1)]))
    model[1][0].parent = model
    assert str(model).splitlines() == [
        "Sequential(",
        "  (0): Linear(in_features=2, out_features=3, weight=(3, 2))",
        "  (1): ModuleList(",
        "    (0): Dropout(",
        "      p=0.1",
        "      (parent): ...",
        "    )",
        "  )",
        ")",
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorchs_tensors_load(dtype):
    theirs, ours = nested(torch.nn).to(dtype), nested(nn)
    state = theirs.state_dict(keep_vars=True)  # they require gradients, and one is there twice
    ours.load_state_dict(state)
    for name, x in ours.named_parameters():
        assert x.tolist() == state[name].tolist()
    with pytest.raises(XtrainError, match="ties head.weight to parts.table.weight"):
        ours.load_state_dict(state | {"head.weight": torch.zeros(5, 2)})
    state["other"] = state.pop("parts.norm.bias")
    with pytest.raises(XtrainError, match="parts.norm.bias they have nothing"):
        ours.load_state_dict(state)
    assert ours.load_state_dict(state, strict=False) == (["parts.norm.bias"], ["other"])


def test_hooks_see_and_replace_values_until_they_are_removed():
    def results(library):
        layer, x, seen = library.nn.ReLU(), library.tensor([-1.0, 2.0]), []
        hooks = [
            layer.register_forward_pre_hook(lambda module, args: -args[0]),
            layer.register_forward_hook(lambda module, args, y: y + args[0]),
            layer.register_forward_hook(lambda module, args, y: seen.append(y.tolist())),
        ]
        for hook in hooks:
            seen.append(layer(x).tolist())
            hook.remove()
        return seen, layer(x).tolist()

    assert results(xtrain) == results(torch)


def test_freezing_and_placing_a_module():
    model = nested(nn)
    assert model.blocks.requires_grad_(False) is model.blocks
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    assert trained == ["parts.table.weight", "parts.norm.weight", "parts.norm.bias"]
    assert model.to(next(model.parameters()).device) is model
    with pytest.raises(TypeError, match="compute.precision"):
        model.to(xtrain.bfloat16)
    for place in model.to, xtrain.ones(1).to, lambda device: xtrain.zeros(1, device=device):
        with pytest.raises(ValueError, match="xtrain.use"):
            place("cuda:0")


def test_the_padding_row_gets_no_gradient():
    table = nn.Embedding(3, 1, padding_idx=-1)
    table(xtrain.tensor([0, 2, 2, 0])).sum().backward()
    assert table.weight.grad.tolist() == [[2], [0], [0]]


@pytest.mark.parametrize(
    "call",
    [
        "normal_(w, 1, 0.5)",
        "uniform_(w, -1, 3)",
        "trunc_normal_(w, 0, 1, -0.5, 2)",
        "xavier_normal_(w, 2)",
        "xavier_uniform_(w)",
        "kaiming_normal_(w, mode='fan_out', nonlinearity='relu')",
        "kaiming_uniform_(w, a=5**0.5)",
        "orthogonal_(w, 3)",
        "constant_(w, 0.25)",
        "ones_(w)",
    ],
)
def test_initial_values_have_pytorchs_distribution(call):
    def quantiles(library):
        library.manual_seed(0)
        w = library.nn.Parameter(library.zeros(200, 50, 4))
        assert eval(call, vars(library.nn.init) | {"w": w}) is w
        return np.quantile(w.detach().numpy(), [0.05, 0.25, 0.5, 0.75, 0.95])

    assert_close(quantiles(xtrain), quantiles(torch), 0.03)
    assert quantiles(xtrain).tolist() == quantiles(xtrain).tolist()


def test_orthogonal_rows():
    w = nn.init.orthogonal_(xtrain.empty(3, 5)).numpy()
    assert_close(w @ w.T, np.eye(3), 1e-6)


def test_what_could_be_read_in_two_ways_is_refused():
    logits, targets = xtrain.zeros(2, 4, 4), xtrain.zeros(2, 4, dtype=xtrain.long)
    for given in targets, logits:
        with pytest.raises(ValueError, match="vocab=4"):
            ops.cross_entropy(logits, given)
    assert ops.cross_entropy(logits, targets, vocab=4).item() == pytest.approx(np.log(4))
    q, additive = xtrain.ones(1, 2, 1, 4), xtrain.tensor([[0, -np.inf], [0, 0]])
    with pytest.raises(TypeError, match="as `bias`"):
        ops.attention(q, q, q, mask=additive)
    with pytest.raises(TypeError, match="as `mask`"):
        ops.attention(q, q, q, bias=additive == 0)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("value_size", [64, 48])
def test_pytorchs_attention_takes_the_flash_kernel(cuda, value_size, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = (1, 2, 5, 64), (1, 1, 5, 64), (1, 1, 5, value_size)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def results(library):
        inputs = [library.tensor(x, requires_grad=True) for x in arrays]
        attention = library.nn.functional.scaled_dot_product_attention
        (y := attention(*inputs, is_causal=True, enable_gqa=True)).square().sum().backward()
        return [x.tolist() for x in (y, *(x.grad for x in inputs))]

    monkeypatch.setattr("xtrain.backend.matmul", None)  # which every other implementation calls
    with switched(precision="bf16"):
        for ours, theirs in zip(results(xtrain), results(torch), strict=True):
            assert_close(ours, theirs, 0.03)


def test_names_are_loaded_when_they_are_asked_for():
    program = """
import sys, xtrain, xtrain.nn.functional as F
from xtrain import checkpoint, nn, ops
assert "xtrain.vocabulary" not in sys.modules
from xtrain import einsum
from xtrain.nn import Conv1d, init
assert einsum is ops.einsum is F.einsum and xtrain.cat is ops.cat is F.cat
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert {"roll", "cat", "gradcheck"} <= set(dir(xtrain)) and "ModuleDict" in dir(nn)
    with pytest.raises(AttributeError, match="docs/reference.md.*'logsigmoid'"):
        _ = ops.log_sigmoid


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_data_has_the_methods_of_a_tensor(device, precision):
    def results(library, after_building):
        layer, other = library.nn.Linear(3, 2), library.nn.Linear(3, 2)
        after_building(layer)  # an optimizer keeps a 16-bit copy, which must follow
        other.weight.data.fill_(4)
        layer.weight.data.normal_(mean=2.0, std=0.0)
        layer.weight.data[0].zero_()
        layer.weight.data.mul_(0.5).add_(other.weight.data, alpha=0.25)
        layer.bias.data.copy_(library.tensor([1.0, -1.0]))
        layer.bias.data = layer.bias.data
        layer.weight.data[1, 2] = 3
        layer.weight.data *= 2
        (y := layer(library.ones(1, 3))).sum().backward()
        layer.weight.grad.data.clamp_(max=0.5)
        return y.tolist(), layer.weight.grad.tolist(), layer.weight.data.clone().tolist()

    with switched(precision=precision):
        assert results(xtrain, xtrain.optim.AdamW) == results(torch, lambda layer: None)


def test_matmuls_in_16_bits_see_what_is_assigned_to_data(device):
    with switched(precision="bf16"):
        layer, x = nn.Linear(2, 1, bias=False), xtrain.ones(1, 2)
        xtrain.optim.AdamW(layer)  # which keeps a 16-bit copy
        layer.weight.data = xtrain.full((1, 2), 3.0)
        assert layer(x).item() == 6
        layer.weight.data = xtrain.ones(2, 2)
        assert layer(x).tolist() == [[2, 2]]


def test_data_is_still_an_array_on_the_cpu():
    weight = nn.Parameter([[1.0, 2.0], [3.0, 4.0]])
    array = weight.array
    weight.data *= 2
    np.copyto(weight.data[0], 0)
    weight.data.reshape(-1)[3] = 1
    assert weight.array is array and weight.tolist() == [[0, 0], [6, 1]]
    assert type(weight.data + 1) is np.ndarray and type(weight.data.sum()) is np.float32
