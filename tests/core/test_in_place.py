"""Indexing and in-place operations. Each program runs under xtrain and under PyTorch."""

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import assert_close, switched, toy_config, toy_corpus
from xtrain import backend, nn, optim, tensor
from xtrain.config import OptimConfig
from xtrain.trainer import Trainer

both_ways = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
# x is (3, 4, 5) and w is (4, 5), both with gradients. Each program leaves its results in `out`.
GIVEN = "y = x * 1; i = T([2, 0, -1]); j = T([[1], [3]]); m = w > 0"
READS = """
    y[i]; y[:, i]; y[..., i]; y[i, i]; y[i, :, i]; y[:, j, i]; y[0, :, i]; y[i, 1, i]; y[i, None, i]
    y[None, ..., j]; y[[0, 2]]; y[:, [1, 1], [0, -1]]; y[:, m]; y[y > 0]
    y[True]; y[0, w[0, 0] > 9]
    y[T(1), :, i]; y[:, T(2)]; y[1:, ::2, j]; y[i[:0]]; y[:, m[:, 0], 2]; y[[True, False, True]]
    w[1 - T([0, 1, 1, 0])]; T([[5, 2**40], [7, 8]])[i[:2] - 1, 1]; m[i]; y[np.array([1, 0]), 2:]
"""
WRITES = [
    "v = y[:, 1:]; v += 1; out = y, v",
    "v = y[0]; y += x; out = y, v",
    "z = y; y *= 2; y -= w; y /= 3; out = z, y * z.detach()",
    "a, b = y[:, :1], y[:, 1:]; c = y.transpose(0, 2); b += w[1:] * a.clone(); out = y, a, b, c",
    "v = y.reshape(12, 5)[::5]; d = y.detach(); v.copy_(w[1:]); out = y, v, d",
    "before = y + 1; y[1] = w; y[2, 1:3] = w[0]; y[..., 0] = 7; out = before, y",
    "o = Z(3, 5); out = o, o[1]\nfor t in range(3): o[t] = o[t - 1].clone() * w[t] + x[t, 0]",
    "y[:, 1, :2] += (y[:, 1, 2:4].clone() * w[0, :2]).tanh(); out = y,",
    "y[i[:2]] = w; y[:, j, i[:2]] = w[:2, :2]; out = y,",
    "y[:, m] = 0.5; y[y < 0] = w[0, 0]; out = y,",
    "y[:, m] = w[m] * 2; y[i[:2], 1] += w[:2]; out = y,",
    "out = y.index_put((i, T([1, 2, 1])), w[1:], accumulate=True),",
    "v = y[1]; y.detach()[1, 2] = 9; out = y, v",
    "v = y[1]\nwith no_grad(): y += 1\nout = y, v",
    "c = y.transpose(0, 1).contiguous(); c += 1; s = y.to(y.dtype); s[0] = w; out = y, c",
    "y.add_(w, alpha=2).clamp_(-1, 1).masked_fill_(m, 3); y[0].zero_(); y[1, 1].fill_(2); out = y,",
    "y[0, 0] = T([[[1.0, 2, 3, 4, 5]]]); y[1].copy_(y[1].detach()); out = y,",
    "k = i * 2**33; v = k[1:]; k += 1; k[0] = 2**40 + 1; k %= 1000003; k ^= 5; out = k, v",
    "b = m.clone(); b[0] = True; b &= w < 1; b[i, 1] = False; out = b,",
    "e = [p.detach() * 1 for p in (x, w)]\nfor a, p in zip(e, (x, w)): a *= 0.5; a += p\nout = e",
    "with no_grad(): w -= 0.1 * x[0]; w[0] = 1\nout = w * w,",
]
MISTAKES = """
    y[T([3])]; y[:, T([-5]), T([1])]; y[T([0]), T([4])]; y[w]; y[m]; y[i, T([0, 1])]; y[i, i, i, i]
    w.add_(1); w[0].zero_(); w[0] = 1; i.add_(0.5); m.add_(i[0]); y[0].add_(y); y[0] = x
    w.detach().expand(2, 4, 5).add_(1); (e := y.expand(2, 3, 4, 5)), y.add_(1); y[T(1)].add_(1)
"""


def results(library, program):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(3, 4, 5), (4, 5)])
    x, w = (library.tensor(values, requires_grad=True) for values in (x, w))
    names = dict(x=x, w=w, np=np, T=library.tensor, Z=library.zeros, no_grad=library.no_grad)
    exec(f"{GIVEN}\n{program}", names)
    total = (x.sum() + w.sum()) * 0
    for y in names["out"]:
        if y.requires_grad:
            total = total + (y * library.tensor(rng.standard_normal(y.shape, np.float32))).sum()
    total.backward()
    return [(y.requires_grad, y.detach().numpy()) for y in [*names["out"], x.grad, w.grad]]


def assert_as_in_pytorch(program):
    pairs = zip(results(xtrain, program), results(torch, program), strict=True)
    for (has_gradient, got), (should_have, expected) in pairs:
        assert (has_gradient, got.dtype, got.shape) == (should_have, expected.dtype, expected.shape)
        if got.dtype == np.float32:
            assert_close(got, expected, 1e-6, program)
        else:
            assert np.array_equal(got, expected), program


@both_ways
@pytest.mark.slow_to_emulate
def test_indexing(device, fused):
    for expression in READS.strip().replace("\n", ";").split(";"):
        with switched(fused=fused):
            assert_as_in_pytorch(f"out = {expression},")


@both_ways
@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("program", WRITES)
def test_writing(device, program, fused):
    with switched(fused=fused):
        assert_as_in_pytorch(program)


@both_ways
@pytest.mark.parametrize("program", MISTAKES.strip().replace("\n", ";").split(";"))
def test_what_cannot_be_right_raises(program, fused):
    with switched(fused=fused), pytest.raises((IndexError, RuntimeError, TypeError, ValueError)):
        results(xtrain, program.strip() + "\nout = []")


@both_ways
def test_backward_reads_the_values_that_forward_did(fused):
    """Here PyTorch raises."""
    with switched(fused=fused):
        p = nn.Parameter([2.0, 3])
        array, y = p.data, (p * 1).exp()
        total = (p * p).sum() + y.sum()
        total.item()
        array[...] = 10
        y *= 0
        total.backward()
        assert_close(p.grad.numpy(), [4, 6] + np.exp([2, 3]), 1e-6)


def test_a_replayed_step_writes_where_it_should(device):
    average, history = xtrain.zeros(4), xtrain.zeros(3, 4)

    def step(values, row):
        nonlocal average
        average *= 0.5
        average += xtrain.Tensor(values)
        history[xtrain.Tensor(row)] = average
        history[history > 5] = -1

    replay = backend.replay(step)
    with switched(graph=device == "cuda"):
        for row in 0, 1, 2:
            replay(np.arange(4, dtype=np.float32) + row, np.array([row]))
    assert replay.captured == (device == "cuda")
    assert history.tolist() == [[0, 1, 2, 3], [1, 2.5, 4, -1], [2.5, 4.25, -1, -1]]


def test_a_weight_changed_in_place_counts_in_mixed_precision():
    with switched(precision="bf16"):
        layer = nn.Linear(2, 1, bias=False)
        optim.AdamW(layer)
        layer.weight.detach().fill_(3)
        assert layer(xtrain.ones(2)).item() == 6
        with pytest.raises(RuntimeError, match="16-bit copy"):
            layer.weight.to(xtrain.bfloat16)[0] = 0


@both_ways
def test_a_gradient_that_is_kept_stays_and_one_changed_in_place_is_used(fused):
    with switched(fused=fused):
        layer, kept = nn.Linear(1, 1, bias=False, std=0.0), []
        optimizer = optim.SGD(layer, OptimConfig(lr=1, momentum=0, clip=0))
        for slope in 1.0, 2.0, 3.0:
            optimizer.zero_grad()
            layer(tensor([slope])).sum().backward()
            kept += [layer.weight.grad, layer.weight.grad.detach()[0]][slope == 2 :]
        for grad in [layer.weight.grad]:
            grad *= 0.5
        optimizer.step()
        assert [x.item() for x in kept] == [1, 1, 2, 1.5, 1.5] and layer.weight.item() == -1.5


@both_ways
def test_a_recomputed_block_may_change_its_input(fused):
    class Block(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(4, 4, std=1.0)

        def forward(self, x):
            x += self.layer(x.clone()).tanh()
            x[:, :2] *= 2
            return x

    def gradients(wrap):
        xtrain.manual_seed(0)
        blocks, start = nn.Sequential(wrap(Block()), wrap(Block())), nn.Parameter(np.eye(4))
        y = blocks(start * 1)
        y += 1
        (y * y).sum().backward()
        return [p.grad.numpy() for p in [start, *blocks.parameters()]]

    with switched(fused=fused):
        for got, expected in zip(gradients(xtrain.recompute), gradients(lambda x: x), strict=True):
            assert_close(got, expected, 1e-6)


@pytest.mark.slow_to_emulate
def test_gradients_that_are_kept_from_a_trainers_steps_stay(device):
    trainer, kept, copies = Trainer(toy_config(device), corpus=toy_corpus()), [], []
    with xtrain.use(trainer.settings):
        for _ in range(4):
            trainer.step()
            kept.append(trainer.model.final_norm.weight.grad)
            copies.append(kept[-1].tolist())
        assert [grad.tolist() for grad in kept] == copies and copies[2] != copies[3]
    assert trainer.replay.captured == (device == "cuda")
