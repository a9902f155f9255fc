"""Kernels that are left in the queue change no bit.

With one thread nothing runs until somebody waits, so a reader who forgot to would always show.
"""

import numpy as np
import pytest

import xtrain
from tests.support.decoding import random_model
from tests.support.helpers import assert_close, assert_same_bits, slow, toy_config, toy_corpus
from xtrain import Op, backend, nn, ops
from xtrain.backend import writes
from xtrain.generate.decoder import CachedDecoder
from xtrain.models import build_model
from xtrain.trainer import Trainer

pytest.importorskip("numba")
from xtrain.backend.compiled import ahead, pool


class InNumpy(Op):
    def forward(self, x):
        self.y = np.tanh(x)
        return self.y

    def backward(self, grad):
        return grad * (1 - self.y**2)


class Nosy(nn.Module):
    """It reads numbers in every way that a model can, each time just after a matmul."""

    def __init__(self, config):
        self.table = nn.Embedding(config.vocab_size, 16, std=1.0)
        self.layers = [nn.Linear(16, 16, bias=False, std=0.3) for _ in range(7)]
        self.register_buffer("last", np.zeros((4, 8, 16)))

    def forward(self, ids):
        def queued(number, x):
            y = self.layers[number](x)
            assert y.edge  # which makes it run
            return y

        x = InNumpy.apply(queued(0, self.table(ids)))
        x = queued(1, x)
        x = x * float(np.abs(x.numpy()).max() ** -1)
        self.last.assign((x := queued(2, x)).detach())
        x = queued(3, x + self.last).transpose(0, 1).reshape(4, 8, 16)  # this reshape copies
        x = queued(5, queued(4, x).transpose(0, 1)).transpose(0, 1)
        with xtrain.use(device="cpu", cpu="numpy"):
            x = ops.tanh(x)
            assert x.edge
        x = queued(6, x)
        return ops.linear(x * float(x.data.std() ** -1), self.table.weight)


CASES = {
    "gpt2": (dict(bias=True, dropout=0.1), {}, build_model),
    "nosy": ({}, {}, Nosy),
    "llama": (dict(family="llama", kv_heads=1, window=3, qk_norm=True), {}, build_model),
    "recomputed": (dict(bias=True, dropout=0.1), dict(recompute=True), build_model),
    "bf16": (dict(bias=True), dict(precision="bf16"), build_model),
    "experts": (dict(family="llama", experts=3), {}, build_model),
    "muon": (dict(family="speedrun"), {}, build_model),
    "unfused": (dict(bias=True), dict(fused=False), build_model),
}
QUICK = ["gpt2", "nosy", "recomputed"]


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: request.param)
    pool.pool.cache_clear()
    yield
    pool.pool.cache_clear()


@pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in CASES])
def test_running_ahead_changes_no_bit(device, threads, name, monkeypatch):
    model, compute, build = CASES[name]
    config = toy_config("cpu", model=model | dict(layers=2), compute=compute)
    config.optim.name = "muon" if name == "muon" else "adamw"
    lengths, finish = [], pool.Pool.finish
    monkeypatch.setattr(
        pool.Pool, "finish", lambda x, **left: lengths.append(len(x.queue)) or finish(x, **left)
    )

    def weights():
        trainer = Trainer(config, corpus=toy_corpus(), model=build)
        for _ in range(4):
            trainer.step()
        return trainer.model.state_dict()

    monkeypatch.setattr(writes, "handed_out", writes.MemorySet())  # without other tests'
    queued = weights()
    assert max(lengths) >= {"gpt2": 8, "bf16": 1}.get(name, 2)  # NumPy rounds each bf16 result
    monkeypatch.setattr(ahead, "may_queue", lambda: False)
    lengths.clear()
    assert_same_bits(queued, weights())
    assert max(lengths) == 1


@pytest.mark.parametrize(
    "family, keys, prompts",
    [
        ("gpt2", {}, [[3, 1, 4]]),
        pytest.param(
            "llama", dict(window=5, head_size=40), [[3], [1, 4, 1, 5, 9, 2]], marks=pytest.mark.slow
        ),
    ],
)
def test_a_decode_step_runs_ahead_and_matches_numpy(
    device, threads, family, keys, prompts, monkeypatch
):
    model = random_model(family, width=32, **keys).eval()
    monkeypatch.setattr(writes, "handed_out", writes.MemorySet())
    lengths, finish = [], pool.Pool.finish
    monkeypatch.setattr(
        pool.Pool, "finish", lambda x, **left: lengths.append(len(x.queue)) or finish(x, **left)
    )
    with xtrain.no_grad():
        decoder = CachedDecoder(model, len(prompts), 24)
        decoder.prefill(prompts)
        for token in range(18):
            prompts = [[*text, token] for text in prompts]
            lengths.clear()
            decoder.decode(prompts)
            assert max(lengths) >= 2 * 8  # both layers, with no wait in between
            found = decoder.host_logits()
            with xtrain.use(device="cpu", cpu="numpy"):
                expected = [model(xtrain.tensor([text])).numpy()[0, -1] for text in prompts]
            assert_close(found, expected, 2e-5)
        backend.write(decoder.positions, 24)
        with pytest.raises(IndexError):
            decoder.step()


def test_a_queued_result_is_copied_only_once_it_is_there(device, threads, monkeypatch):
    monkeypatch.setattr(writes, "handed_out", writes.MemorySet())
    first, second, x = nn.Linear(16, 16), nn.Linear(16, 16), xtrain.randn(8, 16)

    def step():
        y = first(x).detach()
        z = second(y)
        assert z.edge  # it has saved y
        backend.deposit(0.0, backend.types.Destination(y.array))
        z.sum().backward()

    backend.replay(step)()
    assert_close(second.weight.grad.numpy()[0], first(x).numpy().sum(0), 1e-5)


def test_an_error_leaves_nothing_in_the_queue(device):
    layer, x = nn.Linear(16, 16), xtrain.tensor(np.ones((8, 16)))
    results = []

    def step():
        results.append(layer(x))
        assert results[0].edge
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        xtrain.backend.replay(step)()
    np.testing.assert_allclose(results[0].array[0], layer.weight.numpy().sum(1), atol=1e-6)


@pytest.mark.parametrize("rows, has_bias", [(1, True), (8, False), (9, True)])
def test_a_layer_of_a_few_rows_runs_at_once_without_gradients(device, rows, has_bias):
    random = np.random.default_rng(0)
    x, weight, bias = (random.standard_normal(s, np.float32) for s in [(rows, 1, 37), (21, 37), 21])
    inputs = xtrain.tensor(x), xtrain.tensor(weight), xtrain.tensor(bias) if has_bias else None
    with xtrain.no_grad():
        y = xtrain.ops.linear(*inputs)
        assert (type(y) is xtrain.Tensor) == (rows <= 8)
        assert_close(y.numpy(), x.astype(float) @ weight.T + has_bias * bias, 1e-5)
        with pytest.raises(ValueError, match="cannot multiply"):
            xtrain.ops.linear(inputs[0], inputs[1][:, 1:])
