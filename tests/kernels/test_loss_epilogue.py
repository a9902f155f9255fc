"""The cross-entropy as the epilogue of the head's matmul, against PyTorch in float64.

Only Hopper's matmul has this epilogue. Elsewhere, a kernel that is handed its logits stands in.
"""

import functools
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from tests.support.helpers import assert_close, only_on_a_gpu, switched
from xtrain import backend, bfloat16, float32, ops
from xtrain.backend import matmuls
from xtrain.backend.matmuls import PendingMatmul
from xtrain.fusion import head

pytest.importorskip("numba_cuda")
from numba import cuda as simt

from xtrain.backend.cuda import launcher, tensor_core
from xtrain_kernels import ptx
from xtrain_kernels.compiler import kernel
from xtrain_kernels.gemm.loss import VOCAB, exponentiate, fetch_targets, hide_padding
from xtrain_kernels.registers import I64, convert, inline, join, when
from xtrain_kernels.vectors import load, store, where


@functools.cache
def epilogue_alone(width):
    """A warp takes 16 rows of a tile, with the numbers in the lanes where `wgmma` leaves them."""

    def pairs(top, left, shape):
        lane = convert(ptx.thread(), I64)
        for right in range(0, width, 8):
            for down in 0, 8:
                row, column = top + down + (lane >> 2), left + right + (lane & 3) * 2
                yield row * shape[1] + column, (row < shape[0]) & (column < shape[1])

    @inline
    def read(x, top, left, shape):
        return join(load(x, where(inside, at, 0), 2) for at, inside in pairs(top, left, shape))

    @inline
    def write(out, values, top, left, shape):
        for n, (at, inside) in enumerate(pairs(top, left, shape)):
            with when(inside):
                store(out, at, values[2 * n : 2 * n + 2])

    @kernel(32)
    def run(logits, out, loss, shape):
        top, left = simt.blockIdx.x * 16, simt.blockIdx.y * width
        values = hide_padding(read(logits, top, left, shape), left, loss[VOCAB])
        values = exponentiate(values, fetch_targets(loss, top, shape[0]), loss, top, left, shape)
        write(out, values, top, left, shape)

    return run


def stand_in(a, b, outs, epilogue, loss, tiling):
    (m, n), (width, _) = outs[0].shape, tiling
    logits = backend.matmul(a, b, backend.empty((m, n), float32))
    launcher.run(epilogue_alone(width), (-(-m // 16), -(-n // width)), logits, *outs, loss, (m, n))


@pytest.fixture
def width(cuda, request, monkeypatch):
    monkeypatch.setattr(tensor_core, "choose_tiling", lambda *problem: (request.param, 1))
    if not tensor_core.is_hopper():
        monkeypatch.setattr(tensor_core, "_multiply", stand_in)
    return request.param


def problem(rows, columns, vocab, scale, depth=24):
    """Small integers, so that the logits are exact. Their deviation is about 10 `scale`."""
    rng = np.random.default_rng(0)
    x, weight = rng.integers(-2, 3, (rows, depth)) * scale, rng.integers(-2, 3, (columns, depth))
    targets = rng.integers(0, vocab, rows)
    targets[:4] = 0, vocab - 1, -1, (x[3] @ weight[:vocab].T).argmax()
    return x, weight, targets


def launch(x, weight, targets, vocab):
    """The losses and the gradient, of a count of 4."""
    x, weight = (backend.array(array.astype(bfloat16)) for array in (x, weight))
    targets, count = backend.array(targets.astype(np.int32)), backend.full((), 4)
    results = matmuls.with_loss(PendingMatmul(x, weight.T), targets, count, vocab)
    losses, unscaled, scales = (backend.to_numpy(y).astype("f8") for y in results)
    return losses, unscaled * scales


def check(rows, columns, vocab, scale):
    x, weight, targets = problem(rows, columns, vocab, scale)
    losses, grad = launch(x, weight, targets, vocab)
    logits = torch.tensor(1.0 * x @ weight.T, requires_grad=True)
    options = dict(ignore_index=-1, reduction="none")
    expected = F.cross_entropy(logits[:, :vocab], torch.tensor(targets), **options) / 4
    expected.sum().backward()
    np.testing.assert_allclose(losses, expected.detach(), rtol=2.0**-20, atol=2.0**-18)
    # A numerator is rounded once, and again if its tile had another shift.
    np.testing.assert_allclose(grad, logits.grad, rtol=2.0**-7, atol=2.0**-20)
    assert (losses >= 0).all() and not grad[:, vocab:].any()


@pytest.mark.parametrize("width", [128], indirect=True)
def test_at_odd_sizes_with_logits_of_any_range(width):
    check(19, 264, 261, scale=1 / 8)  # every shift is 0
    check(19, 264, 261, scale=1.25)  # the tiles' maxima lie on both sides of 32
    check(19, 264, 121, scale=64)  # exp would overflow, and whole tiles are padding


@only_on_a_gpu
@pytest.mark.parametrize("width", tensor_core.SPEEDS, indirect=True)
def test_every_tile(width):
    for scale in 1 / 8, 1.25, 64:
        check(301, 12_296, 11_999, scale)


@pytest.mark.parametrize("width", [128], indirect=True)
def test_a_bad_target_or_a_nan_spoils_its_own_row(width):
    x, weight, targets = problem(8, 136, 130, scale=1.0)
    targets[4:6], x[6, 0] = (130, -2), np.nan
    losses, _ = launch(x, weight, targets, 130)
    assert np.flatnonzero(np.isnan(losses)).tolist() == [4, 5, 6]


@pytest.mark.parametrize("width", [128], indirect=True)
@pytest.mark.parametrize("final", [True, False])
def test_the_head_takes_it_chunk_by_chunk(width, final, monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 8 * 136)
    monkeypatch.setattr(matmuls, "ends_with_loss", lambda logits: True)
    monkeypatch.setattr(matmuls, "with_loss", Mock(wraps=matmuls.with_loss))
    *arrays, targets = problem(19, 136, 130, scale=0.5)
    ours = [xtrain.tensor(x, float32, requires_grad=True) for x in arrays]
    theirs = [torch.tensor(1.0 * x, requires_grad=True) for x in arrays]
    factor = 1 if final else 3
    with switched(precision="bf16"):
        loss = ops.cross_entropy(ops.linear(*ours), xtrain.tensor(targets), vocab=130, final=final)
        (loss if final else loss * factor).backward()
    expected = F.cross_entropy(F.linear(*theirs)[:, :130], torch.tensor(targets), ignore_index=-1)
    (expected * factor).backward()
    assert matmuls.with_loss.call_count == 3
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for got, reference in zip(ours, theirs, strict=True):
        assert_close(got.grad.numpy(), reference.grad, 2.0**-7)


@pytest.mark.parametrize(
    "m, n, k, bias, capability, expected",
    [
        (4096, 50304, 768, None, (9, 0), True),
        (4096, 50304, 768, None, (8, 0), False),
        (4096, 50304, 768, np.zeros(50304), (9, 0), False),
        (4096, 50257, 768, None, (9, 0), False),
        (4096, 8192, 512, None, (9, 0), False),
        (8, 50304, 768, None, (9, 0), False),
    ],
)
def test_the_rule_takes_a_large_vocabulary_on_hopper(m, n, k, bias, capability, expected):
    logits = PendingMatmul(np.empty((m, k), bfloat16), np.empty((k, n), bfloat16), bias)
    with switched(capability=capability, gemm="cublas", our_epilogues=True, precision="bf16"):
        assert matmuls.ends_with_loss(logits) == expected
