"""The kernels that add in a fixed order: reductions, an embedding's gradient, and the loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import assert_close, slow
from xtrain import backend, bfloat16, float32
from xtrain.backend.types import Destination


@pytest.mark.parametrize(
    "shape, axes, kind, dtype",
    [
        ((2051, 24), (1,), "squares", bfloat16),  # a thread for each sum
        slow((2049, 3, 12), (1,), "sum", float32),
        slow((2050, 37), (1,), "max", float32),  # a part of a warp for each
        slow((2, 66000), (1,), "sum", float32),  # several blocks for each
        slow((3, 5, 2, 8), (0, 1, 3), "squares", bfloat16),
        slow((2, 17, 8200), (1,), "sum", bfloat16),
    ],
)
def test_reductions_of_every_layout(cuda, shape, axes, kind, dtype):
    x = np.random.default_rng(0).normal(1, 1, shape).astype(dtype)
    wide = x.astype(np.float64)
    expected = wide.max(axes) if kind == "max" else (wide ** (1 + (kind == "squares"))).sum(axes)
    into = Destination(backend.full(expected.shape, 1), add=True)
    backend.reduce(kind, backend.array(x), axes, into)
    assert_close(backend.to_numpy(into.array), expected + 1, 1e-6)


def check_add_rows(count, entries, width, dtype):
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.2, count) % (entries + 1) - 1  # a few frequent ones, and some that are bad
    rows = rng.standard_normal((count, width)).astype(dtype)
    expected = np.zeros((entries, width))
    np.add.at(expected, ids[ids >= 0], rows[ids >= 0].astype(np.float64))
    table = backend.empty((entries, width), float32)
    backend.add_rows(backend.array(rows), backend.array(ids), Destination(table))
    once = backend.to_numpy(table)
    backend.add_rows(backend.array(rows), backend.array(ids), Destination(table, add=True))
    assert_close(once, expected, 2e-6)
    np.testing.assert_array_equal(backend.to_numpy(table), 2 * once)


@pytest.mark.parametrize("width, dtype", [(8, bfloat16), slow(101, float32)])
def test_an_embeddings_gradient(cuda, width, dtype):
    check_add_rows(301, 45, width, dtype)


def test_a_warp_takes_several_groups_of_an_embeddings_columns(cuda, monkeypatch):
    monkeypatch.setattr("xtrain.backend.cuda.indexing.MANY_WARPS", 2 * 9)
    check_add_rows(5, 9, 101, float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "count, entries, width", [(70_001, 1003, 40), (9001, 1003, 1032), (9001, 40_003, 520)]
)
def test_an_embeddings_gradient_with_many_chunks(gpu, count, entries, width):
    check_add_rows(count, entries, width, bfloat16)


@pytest.mark.parametrize(
    "width, vocab", [(1064, 1027), slow(1001, 1001), slow(8200, 8193), slow(16400, 16390)]
)
def test_the_loss_of_capped_logits_in_place(cuda, width, vocab):
    def capped(x):
        y = np.tanh(x / 5)
        return 5 * y, 1 - y * y

    values = np.random.default_rng(0).normal(0, 4, (4, width)).astype(np.float32)
    values[:, vocab:] = np.nan
    targets = np.array([0, vocab - 1, -1, 515])
    x = torch.tensor(values[:, :vocab], dtype=torch.float64, requires_grad=True)
    expected = F.cross_entropy(
        5 * torch.tanh(x / 5), torch.tensor(targets), ignore_index=-1, reduction="none"
    )
    expected.sum().backward()
    logits = backend.array(values)
    ids = backend.array(targets)
    losses = backend.cross_entropy(logits, ids, backend.one(), vocab, logits, capped)
    assert_close(backend.to_numpy(losses), expected.detach(), 1e-6)
    assert_close(backend.to_numpy(logits), F.pad(x.grad, (0, width - vocab)), 2e-6)
