"""Flash attention, ours and cuDNN's, against attention written out in PyTorch's float64."""

import numpy as np
import pytest

import xtrain
from tests.helpers import assert_close, check, switched
from tests.test_ops import attention_in_torch, noise
from xtrain import backend, bfloat16, ops, tensor

# batch, length, heads, kv_heads, size, dropout
CASES = [
    (1, 1, 1, 1, 64, 0),
    (2, 127, 2, 2, 64, 0),
    (1, 200, 4, 2, 64, 0.25),
    (1, 130, 2, 1, 128, 0),
    (2, 64, 1, 1, 128, 0.25),
]
LARGE = [(2, 1024, 3, 3, 64, 0), (23, 256, 6, 2, 64, 0.2), (1, 777, 4, 1, 128, 0.1)]


def compare(kind, batch, length, heads, kv_heads, size, p):
    with switched(attention=kind), noise():
        shape = (batch, length, heads + 2 * kv_heads, size)
        check(
            [shape],
            lambda x: ops.attention(x, heads, p),
            lambda x: attention_in_torch(x, heads, p),
            bfloat16,
        )


def run(kind, values, heads, p=0.0):
    with switched(attention=kind, precision="bf16"), noise():
        qkv = tensor(values, bfloat16, requires_grad=True)
        out = ops.attention(qkv, heads, p)
        out.backward(out.detach())
        return out.numpy(), qkv.grad.numpy()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_flash(cuda, case):
    compare("flash", *case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_flash_at_size(case):
    with xtrain.use(device="cuda"):
        compare("flash", *case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_for_other_cards_on_hopper(case, monkeypatch):
    from xtrain.backend.cuda import flash

    monkeypatch.setattr(flash, "_is_hopper", lambda: False)
    with xtrain.use(device="cuda"):
        compare("flash", *case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [(2, 127, 2, 2, 64, 0), (1, 256, 4, 2, 128, 0)], ids=str)
def test_cudnn(case):
    pytest.importorskip("cudnn")
    with xtrain.use(device="cuda"):
        compare("cudnn", *case)


@pytest.mark.gpu
def test_cudnn_dropout_uses_one_mask_in_forward_and_backward():
    pytest.importorskip("cudnn")
    values = np.random.default_rng(0).standard_normal((2, 64, 3, 64))
    values[:, :, 2] = np.eye(64)  # with v = I, the output is the dropped weights themselves
    with xtrain.use(device="cuda"):
        out, grad = (x.astype(np.float64) for x in run("cudnn", values, 1, 0.25))
    weights = out[:, :, 0]
    assert np.mean(weights[:, *np.tril_indices(64)] == 0) == pytest.approx(0.25, abs=0.03)
    assert_close(grad[:, :, 2], weights.mT @ weights, 2.0**-7)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flash", "cudnn"])
def test_the_same_bits_every_time(kind):
    if kind == "cudnn":
        pytest.importorskip("cudnn")
    values = np.random.default_rng(0).standard_normal((8, 1024, 12, 64), np.float32)
    with xtrain.use(device="cuda"):
        assert (
            len({b"".join(x.tobytes() for x in run(kind, values, 4, 0.1)) for _ in range(4)}) == 1
        )


@pytest.mark.gpu
def test_memory_grows_linearly_with_the_context():
    from xtrain.backend.cuda.memory import pool

    def needed(length):
        backend.trim()
        pool.peak = before = pool.reserved
        run("flash", np.ones((1, length, 12, 64), np.float32), 4)
        return pool.peak - before

    with xtrain.use(device="cuda"):
        assert needed(8192) <= 8 * needed(1024) * 1.01
