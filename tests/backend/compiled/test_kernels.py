"""The compiled backend against float64 and the NumPy backend. `test_op_suite.py` has more."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import attention
from tests.support.helpers import (
    assert_close,
    check,
    check_cross_entropy,
    dropout_pass,
    switched,
    toy_config,
    toy_corpus,
)
from xtrain import backend, bfloat16, float32, ops, tensor
from xtrain.backend import cpu
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("device")
both_types = pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layouts(x):
    """As it is, by columns, and with gaps both ways."""
    spaced = np.full((*x.shape[:-2], 2 * x.shape[-2], 3 * x.shape[-1]), np.nan, np.float32)
    spaced[..., ::2, ::3] = x
    return x, x.swapaxes(-1, -2).copy().swapaxes(-1, -2), spaced[..., ::2, ::3]


@pytest.mark.parametrize(
    "stack, m, n, k",
    [((), 1, 1, 1), ((), 3, 37, 70), ((), 67, 601, 19), ((), 45, 70, 530), ((2, 3), 9, 33, 8)],
)
def test_matmuls_of_any_size_and_layout(stack, m, n, k):
    a, b, old, bias = (
        normal(*stack, m, k),
        normal(*stack, k, n, seed=1),
        normal(*stack, m, n),
        normal(n),
    )
    exact = a.astype(float) @ b
    for x, y in itertools.product(layouts(a), layouts(b)):
        framed = np.full((*stack, m + 2, n + 2), np.nan, np.float32)
        assert_close(backend.matmul(x, y, framed[..., 1:-1, 1:-1]), exact, 2e-6)
        assert np.isnan(framed).sum() == framed.size - exact.size
        for out in layouts(old.copy()):
            backend.matmul(x, y, out, alpha=0.5, beta=2, bias=bias)
            assert_close(out, 0.5 * exact + 2 * old + bias, 2e-6)


def test_a_matmul_may_overwrite_its_operand():
    a = normal(70, 70)
    exact = a.astype(float) @ a
    assert_close(backend.matmul(a, a, a), exact, 2e-6)


@pytest.mark.parametrize("function", [np.exp, np.tanh])
def test_functions_over_their_whole_range(function):
    small = np.geomspace(1e-30, 1, 2000)
    x = np.float32([*np.linspace(-86, 88.7, 20001), *small, *-small, np.nan, np.inf, -np.inf, -200])
    exact = function(x.astype(float))
    np.testing.assert_allclose(backend.elementwise(function, x), exact, rtol=1e-6, atol=1e-38)


def test_a_formula_with_odd_values_strides_and_numbers():
    def formula(x, y, n):
        return np.maximum(x, y) * n + np.where(
            np.isfinite(x) & (y > 0), np.minimum(x, 1), np.sign(y)
        )

    x, y = normal(5, 3, 70)[:, ::-1, 1:], normal(3, 69, seed=1)
    x[0, 0, :3] = y[1, 4:7] = np.nan, np.inf, -np.inf
    for n in 2.0, 3.0:
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(backend.elementwise(formula, x, y, n), formula(x, y, n))


def test_a_formula_may_read_another_part_of_its_output():
    x = normal(40, 69)
    expected = x - x[0]
    np.testing.assert_array_equal(backend.elementwise(np.subtract, x, x[0], out=x), expected)


def test_what_no_kernel_can_do_is_left_to_numpy():
    x = normal(4, 9)
    for formula in np.arctan, lambda x: np.clip(x, 0, 1), lambda x: x - x.mean():
        np.testing.assert_array_equal(backend.elementwise(formula, x), formula(x))


@both_types
def test_the_loss_and_softmax(dtype):
    check_cross_entropy(72, 65, True, dtype)
    x = normal(2, 37, 37).astype(dtype)
    x[0, 5, 2], x[1, 9, 3] = np.nan, np.inf
    got, expected = (y.softmax(x, 0.3, True).astype(float) for y in (backend, cpu))
    seen = np.tri(37, dtype=bool)
    np.testing.assert_allclose(
        got[:, seen], expected[:, seen], 2**-7 if dtype == bfloat16 else 1e-6
    )


@both_types
@pytest.mark.parametrize(
    "length, heads, kv_heads, size", [(1, 1, 1, 2), (45, 4, 2, 10), (300, 1, 1, 40)]
)
def test_attention(length, heads, kv_heads, size, dtype):
    def theirs(*qkv):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2) + q.transpose(1, 2) + k.sum()  # so no gradient is all zeros

    def ours(q, k, v):
        y = ops.attention(q, k, v)
        with switched(cpu="numpy"):
            return y + q + k.sum()

    check([(2, length, n, size) for n in (heads, kv_heads, kv_heads)], ours, theirs, dtype, ops=3)


@pytest.mark.parametrize("wider", [-7, 23])
def test_attention_with_values_of_another_size(wider):
    attention.compare(dict(wider_values=wider), length=45, size=10)


@pytest.mark.parametrize("options", [{}, {"window": 7}, {"causal": False}], ids=str)
def test_attention_drops_what_the_reference_drops(options):
    def run(kind):
        qkv = [tensor(normal(2, 70, n, 8, seed=n), requires_grad=True) for n in (4, 2, 2)]
        with switched(cpu=kind), dropout_pass(np.int32([7]), 3):
            y = ops.attention(*qkv, 0.3, **options)
            y.backward(tensor(normal(*y.shape)))
        return [y.numpy(), *[x.grad.numpy() for x in qkv]]

    for got, expected in zip(run("numba"), run("numpy"), strict=True):
        assert_close(got, expected, 4e-6)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 1, 37, 10**12])
@pytest.mark.parametrize("documents", ["none", "in turn", "scattered"])
@pytest.mark.parametrize("length", [5, 70, 300])
def test_attention_with_a_window_and_documents(length, documents, window, causal):
    rng, places = np.random.default_rng(1), np.arange(length)
    ids = rng.integers(-2, 4, (2, length)) * (documents != "none")
    ids = np.sort(ids) if documents == "in turn" else ids
    back = places[:, None] - places
    sees = (abs(back) < (window or length)) & ((back >= 0) | (not causal))
    sees = torch.tensor(sees & (ids[:, None, :, None] == ids[:, None, None, :]))

    def theirs(*qkv):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        y = F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)
        return (y + q + k).transpose(1, 2)  # so no gradient is all zeros

    def ours(q, k, v):
        given = None if documents == "none" else tensor(ids)
        y = ops.attention(q, k, v, causal=causal, window=window, documents=given)
        with switched(cpu="numpy"):
            return y + q + k

    check([(2, length, n, 8) for n in (2, 1, 1)], ours, theirs)


@pytest.mark.parametrize("window, documents", [(0, False), (100, False), (0, True)])
def test_attention_stores_no_weights(window, documents):
    q = tensor(normal(1, 2048, 1, 8), requires_grad=True)
    ids = tensor(np.arange(2048)[None] // 300) if documents else None
    with backend.measure_memory(1 << 30) as usage:
        ops.attention(q, q, q, window=window, documents=ids).backward(q.detach())
    assert usage.peak < 2048 * 2048 * 4 / 2 * max(1, cpu.measuring.usable_cores() / 4)


def test_attention_passes_on_what_is_not_a_number():
    q, k = normal(1, 40, 1, 8), normal(1, 40, 1, 8)
    k[0, 20, 0, 3] = np.nan
    y = ops.attention(tensor(q), tensor(k), tensor(q)).numpy()
    assert np.isnan(y[0, 20:]).all() and np.isfinite(y[0, :20]).all()


@pytest.mark.parametrize(
    "model",
    [
        dict(dropout=0.1, bias=True),
        pytest.param(
            dict(family="llama", kv_heads=1, qk_norm=True, softcap=9.0), marks=pytest.mark.slow
        ),
        pytest.param(dict(family="llama", experts=4, window=5), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_training_follows_numpy(model):
    def losses(kind):
        sizes = dict(model=dict(width=44, context=11) | model, train=dict(accumulate=2))
        trainer = Trainer(toy_config("cpu", compute=dict(cpu=kind), **sizes), corpus=toy_corpus())
        return [trainer.step() or trainer.metrics()["loss"] for _ in range(8)]

    np.testing.assert_allclose(losses("numba"), losses("numpy"), rtol=2e-6)
