"""A user's model is refused, saved or sampled according to what the probe finds in it."""

import random
from pathlib import Path

import numpy as np
import pytest

import xtrain
from experiments import architectures
from tests.support import ports
from tests.support.helpers import assert_same_bits, toy_config, toy_corpus
from tests.support.training import state_after
from tests.user_model.test_probe import GatedShift, small
from xtrain import XtrainError, nn, ops, tensor
from xtrain.generate import KeptCache, generate_batch, generate_ids
from xtrain.models import GPT2, Llama
from xtrain.pretrained import load_model, read_model
from xtrain.train import train
from xtrain.trainer import Trainer
from xtrain.user_model import probe, saving


class Mixing(nn.Module):
    """An embedding, `mix`, and a head."""

    def __init__(self, config):
        self.embedding = nn.Embedding(config.vocab_size, 8)
        self.head = nn.Linear(8, config.vocab_size)
        self.gate = nn.Parameter(np.zeros(8))
        self.prepare()

    def prepare(self):
        pass

    def mix(self, x):
        return x

    def forward(self, ids):
        return self.head(self.mix(self.embedding(ids)))


def mixing(mix, **attributes):
    return type("Mine", (Mixing,), {"mix": mix, **attributes})


def trainer_of(kind, **model):
    config = toy_config("cpu", model={"context": 32, **model}, compute={"cpu": "numpy"})
    return Trainer(config, corpus=toy_corpus(), model=kind)


# ---- Causality ----


def attend(x, **options):
    q = x.reshape(*x.shape[:2], 2, -1)
    return ops.attention(q, q, q, **options).reshape(x.shape)


def in_chunks(self, x):
    B, T, C = x.shape
    if T % 4:
        raise ValueError("whole chunks only")
    chunks = x.reshape(B, -1, 4, C)
    return (chunks + chunks.mean(2, keepdim=True)).reshape(B, T, C)


LEAKS = {
    "no mask": lambda self, x: x + attend(x, causal=False),
    "a window on both sides": lambda self, x: x + attend(x, causal=False, window=2),
    "behind a gate at zero": lambda self, x: x + self.gate * x.mean(1, keepdim=True),
    "the next token": lambda self, x: x + ops.cat([x[:, 1:], x[:, :1] * 0], 1),
    "a reshape for a transpose": lambda self, x: x.reshape(len(x), 8, -1).transpose(1, 2),
    "a chunk's mean": in_chunks,
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_model_that_looks_ahead_is_refused_unless_it_says_so(name):
    with pytest.raises(XtrainError, match="Mine is not causal.*`causal = False`"):
        trainer_of(mixing(LEAKS[name]))
    trainer_of(mixing(LEAKS[name], causal=False)).step()


@pytest.mark.slow_to_emulate
def test_causality_on_a_gpu_in_bf16(cuda):
    config = toy_config("cuda", model={"context": 4}, compute={"precision": "bf16"})
    Trainer(config, corpus=toy_corpus(), model=mixing(lambda self, x: x + attend(x)))
    with pytest.raises(XtrainError, match="not causal"):
        Trainer(config, corpus=toy_corpus(), model=mixing(LEAKS["behind a gate at zero"]))


def with_capacity(self, x):
    """Top-2 routing as in GShard: second choices get the places that all first ones leave."""
    for _ in range(6):
        scores = x.numpy().reshape(-1, 8)
        chosen = np.eye(8)[np.argsort(scores)[:, :2].T.reshape(-1)]  # (2 * N, experts)
        kept = chosen * (chosen.cumsum(0) <= len(scores) // 4)
        x = x + ops.sin(50 * x) * tensor(kept.reshape(2, *x.shape).sum(0)) / 50
        x = x + attend(x)
    return x


def with_running_mean(self, x):
    if self.training:
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))
    return x - self.mean


def keep_generator(self):
    self.rng = np.random.default_rng()


RIGHT = {
    "capacity": mixing(with_capacity),
    "running mean": mixing(
        with_running_mean, prepare=lambda self: self.register_buffer("mean", np.zeros(8))
    ),
    "dropout that stays on": mixing(lambda self, x: ops.dropout(x, 0.5)),
    "numpy's noise": mixing(lambda self, x: x + tensor(np.random.randn(*x.shape))),
    "its own generator": mixing(
        lambda self, x: x + tensor(self.rng.random(x.shape)), prepare=keep_generator
    ),
    "fresh noise": mixing(lambda self, x: x + tensor(np.random.default_rng().random(x.shape))),
    "an unused random number": mixing(
        Mixing.mix, prepare=lambda self: setattr(self, "tag", random.random())
    ),
    "speedrun": architectures.Speedrun,
    "gemma": architectures.Gemma3,
    "olmo": architectures.Olmo2,
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_is_not_refused(name):
    trainer = trainer_of(RIGHT[name], hidden=16)
    trainer.step()
    assert not any(x.persistent for key, x in trainer.model.named_buffers() if key != "mean")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ports.MODELS)
def test_a_port_from_pytorch_is_not_refused(kind):
    trainer = trainer_of(lambda config: kind(config.vocab_size))
    trainer.step()
    assert trainer.model.state_dict().keys() == kind(128).state_dict().keys()


@pytest.mark.parametrize("base", [pytest.param(GPT2, marks=pytest.mark.slow), Llama])
@pytest.mark.parametrize("keys", [{"experts": 4}, {"window": 3, "dropout": 0.1, "lora": 2}])
def test_a_probed_model_trains_to_the_bits_of_one_that_is_not(base, keys):
    class Mine(base):
        def forward(self, ids, cache=None):
            return super().forward(ids, cache)

    keys = keys | {"family": base.__name__.lower()}
    mine, stock = trainer_of(Mine, **keys), trainer_of(None, **keys)
    assert probe.decoding_obstacle(mine.model, 65, 32) == ""
    assert_same_bits(state_after(mine, 2), state_after(stock, 2))


def test_the_probe_draws_nothing_from_numpys_generator():
    kind = mixing(RIGHT["numpy's noise"].mix, prepare=lambda self: np.random.random())
    np.random.seed(0)
    expected = np.random.random(2)[1]
    np.random.seed(0)
    trainer_of(kind)
    assert np.random.random() == expected


# ---- The KV cache ----


def test_a_model_that_a_cache_would_spoil_is_sampled_without_one():
    model = small(GatedShift)
    model.gate.assign(5)
    how = dict(tokens=8, temperature=0)
    expected = list(generate_ids(model, [1, 2, 3], cache=False, **how))
    with pytest.warns(UserWarning, match="without a KV cache"):
        assert list(generate_ids(model, [1, 2, 3], **how)) == expected
        assert list(generate_ids(model, [1, 2, 3], cache=KeptCache(), **how)) == expected
        assert [x.ids for x in generate_batch(model, None, [[1, 2, 3]] * 2, **how)] == [
            expected
        ] * 2


def test_a_model_that_is_not_causal_gets_no_cache_no_padding_and_no_packing():
    class Both(Llama):
        causal = False

        def forward(self, ids, cache=None):
            calls.append((ids.shape[1], cache))
            return super().forward(ids, cache)

    calls, model = [], small(Both)
    list(generate_ids(model, [1, 2, 3], tokens=2))
    assert calls == [(3, None), (4, None)]
    assert "causal = False" in probe.packing_obstacle(model, 32, 16)


# ---- What is saved and trained ----

SOURCE = """
import random
import numpy as np
from xtrain import nn, ops, tensor
TABLE = np.random.default_rng().standard_normal(8)

class Mine(nn.Module):
    def __init__(self, config):
        self.embedding = nn.Embedding(config.vocab_size, 8)
        self.head = nn.Linear(8, config.vocab_size)
        self.angles = tensor(np.cos(np.arange(config.context))[:, None])
        {}

    def forward(self, ids):
        x = self.embedding(ids) + self.angles[: ids.shape[1]]
        {}
        return self.head(x)
"""
START = "tiny.toml", "run.dir=run", "train.steps=2"
MINE = "model.family=mine.py:Mine"


def write(in_init="pass", in_forward="pass"):
    Path("mine.py").write_text(SOURCE.format(in_init, in_forward))


def logits(model, length=16):
    with xtrain.no_grad():
        return model.eval()(tensor([np.arange(length) % 7])).numpy()


@pytest.mark.parametrize(
    "values, small_model",
    [
        ("np.random.randn(8)", True),
        ("np.random.randn(8)", False),
        ("TABLE", False),
        ("nn.normal((8,), 1)", False),
    ],
)
def test_a_random_tensor_is_saved(values, small_model, on_cpu, no_plot, monkeypatch):
    if not small_model:
        monkeypatch.setattr(saving, "SMALL", 1)
    write(f"self.fixed = [tensor({values})]", "x = x * self.fixed[0]")
    model = train(*START, MINE).model
    assert set(model.state_dict()) - set(dict(model.named_parameters())) == {"fixed.0"}
    assert np.array_equal(logits(load_model("run")[0]), logits(model))
    tuned = train("tiny.toml", "model.init=run", "train.seed=9", "train.steps=1").model
    for other in tuned, train("run", "train.steps=3").model:
        assert np.array_equal(other.fixed[0].numpy(), model.fixed[0].numpy())


def test_a_stock_model_that_was_given_a_random_tensor_continues(on_cpu, no_plot):
    def with_noise(config):
        model = GPT2(config)
        model.final_norm.bias = None
        model.final_norm.bias = xtrain.randn(config.width)
        return model

    first = train(*START, model=with_noise).model.final_norm.bias
    continued = train("run", "train.steps=3", model=with_noise).model.final_norm.bias
    assert continued.tolist() == first.tolist()


@pytest.mark.parametrize(
    "in_init, in_forward, words",
    [
        ("self.host = np.random.randn(8)", "x = x * tensor(self.host)", "host is random"),
        (
            "self.order = random.sample(range(8), 8)",
            "x = x * tensor(self.order)",
            "depend on order",
        ),
        ("pass", "x = x * tensor(TABLE)", "the global TABLE"),
        ("self.n = 0", "self.n += self.training; x = x * self.n", "on n, which"),
        ("self.gain = tensor([1.0], requires_grad=True)", "x = x * self.gain", "gain requires"),
        ("self.late = None", "self.late = self.late or nn.Linear(8, 8)", "late.weight was made"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(in_init, in_forward, words, on_cpu):
    write(in_init, in_forward)
    with pytest.raises(XtrainError, match=words):
        train(*START, MINE)
    assert not Path("run").exists()


def test_unfreezing_from_a_callback_is_refused_and_the_run_is_kept(on_cpu, no_plot):
    def thaw(trainer):
        trainer.model.token_embedding.weight.requires_grad = True

    with pytest.raises(XtrainError, match="token_embedding.weight was unfrozen"):
        train(*START, "model.freeze=token_embedding", callback=thaw)
    assert train("run").steps == 2


def test_a_run_shows_no_samples_of_a_model_that_is_not_causal(on_cpu, no_plot, capsys):
    write("type(self).causal = False", "x = x + x.mean(1, keepdim=True)")
    train(*START, MINE, "train.sample_tokens=3")
    assert "--- sample" not in capsys.readouterr().out


# ---- A longer context ----


@pytest.mark.parametrize("family", ["model.family=llama", MINE])
def test_a_context_can_grow(family, on_cpu, no_plot):
    write()
    short = train(*START, family).model
    # With no learning, the new validation loss need not beat the old one.
    longer = train("run", "model.context=24", "train.steps=3", "optim.lr=0").model
    assert np.allclose(logits(longer, 24)[:, :16], logits(short), atol=1e-6)
    for source in "run", "run/best.safetensors", "run/checkpoint.safetensors":
        assert read_model(source).config.longest == 24
    train("tiny.toml", "model.init=run", "model.context=40", "train.steps=1", "run.dir=tuned")
    assert logits(load_model("tuned")[0], 40).shape[1] == 40
    with pytest.raises(XtrainError, match="model.context cannot change"):
        train("run", "model.context=16")


@pytest.mark.parametrize("family", ["model.family=gpt2", MINE])
def test_learned_positions_cannot_grow(family, on_cpu, no_plot):
    write("self.places = nn.Embedding(config.context, 8)")
    train(*START, family)
    for start in ["run"], ["tiny.toml", "model.init=run"]:
        with pytest.raises(XtrainError, match="model.context = 24: expected at most the 16"):
            train(*start, "model.context=24")
    assert train("run", "train.steps=3").config.model.context == 16
