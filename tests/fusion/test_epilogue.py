"""A linear layer, a formula and a linear layer, against PyTorch in float64."""

import functools
from unittest.mock import Mock

import numpy as np
import pytest
import torch.nn.functional as F

import xtrain
from tests.support.helpers import assert_close, check, switched
from xtrain import backend, bfloat16, nn, ops
from xtrain.backend import hardware, matmuls
from xtrain.fusion import head

pytest.importorskip("numba_cuda")
from xtrain.backend.cuda import tensor_core


@pytest.fixture
def epilogues(cuda, monkeypatch):
    """Our kernel takes them at any size, as "auto" lets it on Hopper. It notes each call."""
    monkeypatch.setattr(matmuls, "FEWEST_RESULTS", 0)
    monkeypatch.setattr(
        tensor_core, "gemm_with_epilogue", Mock(wraps=tensor_core.gemm_with_epilogue)
    )
    with switched(our_epilogues=True, precision="bf16"):
        yield tensor_core.gemm_with_epilogue


def relu2(lib, x, up, bias, down):
    return lib.linear(lib.relu(lib.linear(x, up, bias)) ** 2, down)


def cubed(lib, x, up, bias, down):
    return lib.linear(lib.relu(lib.linear(x, up, bias)) ** 3, down)


def gelu(lib, x, up, bias, down):
    return lib.linear(lib.gelu(lib.linear(x, up, bias), approximate="tanh"), down)


def tanh(lib, x, up, bias, down):
    return lib.linear((lib.linear(x, up, bias) / 4).tanh(), down)


def halves(lib, x, up, bias, down):
    gate, value = lib.linear(x, up, bias).chunk(2, -1)
    return lib.linear(lib.silu(gate) * value, down[:, : gate.shape[-1]])


def two_layers(lib, x, up, bias, down):
    return lib.linear(lib.silu(lib.linear(x, up, bias)) * lib.linear(x, down.T), down)


def middle_columns(lib, x, up, bias, down):
    hidden = lib.linear(x, up, bias)
    return lib.linear(lib.relu(hidden[..., 8:16]), down[:, :8]) + lib.linear(hidden, down)


def residual(lib, x, up, bias, down):
    stream = lib.linear(x, down.T).clone()
    return lib.linear(stream + lib.linear(x, up, bias), down)


def later_rows(lib, x, up, bias, down):
    """The other operand's gradient belongs in a place that is not a matrix."""
    other = lib.linear(x, down.T).clone()[:, 1:]
    return lib.linear(other * lib.linear(x[:, :-1], up, bias).sigmoid(), down)


def frozen_gate(lib, x, up, bias, down):
    value = lib.linear(x, up, bias).clone()
    return lib.linear(value * lib.linear(x.detach(), up.detach()), down)


def two_activations(lib, x, up, bias, down):
    """The middle layer has an epilogue in both directions."""
    middle = lib.linear(lib.relu(lib.linear(x, up, bias)) / 8, down[:8])
    return lib.linear(middle.tanh(), up[:, :8])


def other_consumers(lib, x, up, bias, down):
    hidden = lib.linear(x, up, bias)
    y = lib.relu(hidden) * hidden
    return lib.linear(y, down) + lib.linear(y, up.T) + lib.linear(hidden, down)


def unstored_but_read_later(lib, x, up, bias, down):
    positive = lib.relu(lib.linear(x, up, bias))
    return lib.linear(positive * positive, down) + lib.linear(positive.clone(), down)


MLPS = [relu2, cubed, gelu, tanh, halves, two_layers, middle_columns, residual, later_rows]
MLPS += [frozen_gate, two_activations, other_consumers, unstored_but_read_later]


def compare(mlp, rows=(2, 5), width=11, hidden=48):
    def scaled(lib, x, *parameters):
        return mlp(lib, x * 2.0 ** -(width.bit_length() // 2), *parameters)

    shapes = [(*rows, width), (hidden, width), (hidden,), (width, hidden)]
    ours, theirs = functools.partial(scaled, ops), functools.partial(scaled, F)
    check(shapes, ours, theirs, bfloat16, ops=2, masters=(1, 2, 3))


@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
def test_relu_squared(epilogues):
    """Forward writes only the result, and backward needs no more."""
    compare(relu2)
    assert [len(call.args[-1]) for call in epilogues.call_args_list] == [1, 1]


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("mlp", MLPS)
def test_values_and_gradients(epilogues, mlp):
    compare(mlp)
    assert epilogues.call_count == {other_consumers: 1, two_activations: 4}.get(mlp, 2)


@pytest.mark.slow_to_emulate
def test_a_long_sum_in_backward_is_left_to_cublas(epilogues, monkeypatch):
    def widening(lib, x, up, bias, down):
        return halves(lib, x, up, bias, up[:, :1].expand(-1, 24) * down[:1, :24])

    monkeypatch.setattr(matmuls, "LONGEST_SUM", 16)
    compare(widening)
    assert epilogues.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mlp", [relu2, gelu, halves, two_layers])
def test_at_size(gpu, mlp):
    compare(mlp, (3, 1001), 200, 1424)


def long_function(lib, x, up, bias, down):
    return lib.linear(lib.linear(x, up, bias).sin(), down)


def overlapping(lib, x, up, bias, down):
    hidden = lib.linear(x, up, bias)
    return lib.linear(hidden[..., :32] * hidden[..., 16:], down[:, :32])


def learned_scale(lib, x, up, bias, down):
    return lib.linear(lib.relu(lib.linear(x, up)) * bias.to(x.dtype), down)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("mlp", [long_function, overlapping, learned_scale])
def test_other_formulas_take_a_pass(epilogues, mlp):
    compare(mlp)
    assert not epilogues.called


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("checkpointed", [False, True])
def test_before_the_head_and_under_checkpointing(epilogues, checkpointed, monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 256)
    gradients = []
    for fused in True, False:
        xtrain.manual_seed(0)
        model, x = (
            nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, 16)),
            xtrain.randn(32, 8),
        )
        with switched(fused=fused):
            logits = (xtrain.recompute(model) if checkpointed else model)(x)
            ops.cross_entropy(logits, xtrain.tensor(np.arange(32) % 3)).backward()
        gradients.append([p.grad.numpy() for p in model.parameters()])
    assert epilogues.called
    for got, expected in zip(*gradients, strict=True):
        assert_close(got, expected, 2.0**-6)


@pytest.mark.parametrize(
    "gemm, capability, ours",
    [
        ("auto", (9, 0), True),
        ("cublas", (9, 0), False),
        ("auto", (8, 0), False),
        ("auto", (10, 0), False),
    ],
)
def test_auto_takes_our_kernel_only_on_hopper(gemm, capability, ours, monkeypatch):
    gpu = hardware.GPU("a GPU", capability, (13, 0), 1)
    monkeypatch.setattr(hardware, "find_gpu", lambda: (gpu, ""))
    assert backend.choose(gemm).our_epilogues == ours
