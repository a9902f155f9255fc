"""Examples that share a sequence learn what they would alone."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.data import write_pairs
from tests.support.runs import NO_PLOT, bits, lines, succeeds
from tests.support.templates import talk, write_talks
from xtrain import nn, ops, tensor
from xtrain.config import Config, apply_overrides
from xtrain.data.examples import lengths, pack
from xtrain.errors import XtrainError
from xtrain.models import GPT2, Llama
from xtrain.pretrained import load_model
from xtrain.train import train
from xtrain.trainer import Trainer
from xtrain.user_model import probe

TALKS = [talk("a" * (i % 5), "bcdefg"[i % 6 :], *["h", "ij"] * (i % 4 == 0)) for i in range(12)]
TINY = "data.path=a.jsonl data.val_path=b.jsonl data.tokenizer=byte model.layers=1 model.heads=2"
TINY += " model.width=16 model.context=64 compute.device=cpu compute.precision=fp32 train.batch=4"


@pytest.fixture(autouse=True)
def files(on_cpu):
    write_talks(Path("a.jsonl"), TALKS)
    write_talks(Path("b.jsonl"), [talk("z") + messages[1:] for messages in TALKS[:5]])


def trainer_with(keys="", **parts):
    return Trainer(apply_overrides(Config(), f"{TINY} {keys}".split()), **parts)


def whole_passes(keys, steps=2, **parts):
    """Trainers that pack and that pad, each of whose batches is the whole training split."""
    keys += " optim.name=sgd optim.lr=0.5 optim.warmup=0"
    probe = trainer_with(
        f"{keys} data.pack=true compute.device=cpu compute.precision=fp32", **parts
    )
    context = probe.config.model.context
    counts = [len(x.train.windows(context)[0]) for x in (probe.packed, probe.corpus)]
    assert counts[0] < counts[1]
    for pack_them, count in zip(["true", "false"], counts, strict=True):
        trainer = trainer_with(f"{keys} data.pack={pack_them} train.batch={count}", **parts)
        for _ in range(steps):
            trainer.step()
        yield trainer


def assert_alike(packed, padded, tolerance=1e-5):
    ours, expected = (x.metrics() | x.evaluate() for x in (packed, padded))
    assert ours.keys() == expected.keys()
    for key in ("loss", "grad_norm", "val_loss", "val_bits_per_byte"):
        assert ours[key] == pytest.approx(expected[key], rel=tolerance)


@pytest.mark.parametrize("fused", ["true", "false"])
@pytest.mark.parametrize(
    "keys",
    [
        "model.family=gpt2 train.accumulate=2",
        "model.family=llama model.kv_heads=1 model.window=9 model.qk_norm=true",
        "model.family=llama model.experts=4 model.balance=0",
        "model.family=llama model.lora=2 model.layers=2 compute.recompute=true",
        "model.family=llama model.context=52",  # some are cut
        "model.family=speedrun model.layers=2 model.window=9",
    ],
)
def test_packed_and_padded_learn_the_same(keys, fused):
    packed, padded = whole_passes(f"{keys} compute.fused={fused}")
    assert_alike(packed, padded)
    for name, weights in padded.model.state_dict().items():
        np.testing.assert_allclose(packed.model.state_dict()[name], weights, atol=1e-5)


def test_bf16_is_packed_too():
    assert_alike(*whole_passes("model.family=llama compute.precision=bf16"), 1e-2)


def test_a_packed_step_is_replayed(cuda):
    pairs = [("ab", "c"), ("d", "ef"), ("g", "h"), ("", "ijklm")]
    write_pairs(Path("a.jsonl"), pairs)
    write_pairs(Path("b.jsonl"), [(prompt[::-1].upper(), end[::-1]) for prompt, end in pairs])
    keys = "model.family=llama model.context=8 data.tokenizer=char data.pack=true train.batch=1"
    ours, expected = trainer_with(f"{keys} compute.device=cuda"), trainer_with(keys)
    for _ in range(3):
        ours.step()
        expected.step()
    assert ours.replay.captured
    assert_alike(ours, expected, 1e-4)


def test_each_epoch_has_every_example_once_and_a_batch_has_no_state():
    trainer = trainer_with()
    split, count = trainer.packed.train, len(trainer.packed.train.windows(64)[0])

    def examples(inputs, targets, positions, documents):
        for row in range(len(inputs)):
            for each in (documents[row] == i for i in np.unique(documents[row])):
                if (targets[row, each] >= 0).any():
                    assert positions[row, each].tolist() == list(range(each.sum()))
                    yield inputs[row, each].tolist(), targets[row, each].tolist()

    expected = []
    for inputs, targets in zip(*trainer.corpus.train.windows(64), strict=True):
        end = np.flatnonzero(targets >= 0)[-1] + 1
        expected.append((inputs[:end].tolist(), targets[:end].tolist()))
    passes = [list(examples(*split.batch(7, step, count, 64))) for step in (1, 0)]
    assert sorted(passes[0]) == sorted(passes[1]) == sorted(expected) and passes[0] != passes[1]
    assert list(examples(*trainer_with().packed.train.batch(7, 0, count, 64))) == passes[1]


@pytest.mark.parametrize("seed", range(5))
def test_sequences_are_never_too_full_and_no_two_could_be_one(seed):
    sizes = np.random.default_rng(seed).integers(1, 101, 300)
    starts = np.cumsum(sizes + 1) - sizes - 1
    rows = np.stack([starts, starts + 1, starts + sizes + 1], axis=1)
    members, sequences = pack(rows, 100)
    used = sorted(lengths(members[begin:end]).sum() for begin, end in sequences)
    assert sorted(members.tolist()) == rows.tolist() and sum(used) == sizes.sum()
    assert used[-1] <= 100 < used[0] + used[1]


def test_what_each_value_of_the_key_packs():
    assert trainer_with().packed and not trainer_with("data.pack=false").packed
    write_pairs(Path("pairs.jsonl"), [("ab", "c")] * 9)
    assert not trainer_with("data.path=pairs.jsonl").packed
    assert not trainer_with("data.path=text.txt data.pack=true").packed
    assert_alike(*whole_passes("data.path=pairs.jsonl data.val_path=text.txt"))


def test_the_same_examples_are_kept_for_validation_under_a_limit():
    assert_alike(*whole_passes("train.eval_tokens=150", steps=1))


def test_a_packed_run_continues_to_the_same_bits(no_plot, capsys):
    keys = [*TINY.split(), "train.steps=6"]
    train("tiny.toml", *keys, "run.dir=whole")
    train("tiny.toml", *keys, "run.dir=parts", "train.steps=3")
    train("parts", "train.steps=6")
    assert bits("whole") == bits("parts")
    train("tiny.toml", *keys, "data.pack=false", "model.context=32", "run.dir=padded")
    said = capsys.readouterr().out
    rows = trainer_with().corpus.train.windows(64)[0]
    count = len(trainer_with().packed.train.windows(64)[0])
    full = np.count_nonzero(rows) / (count * 64)  # no byte of the text is 0
    assert f"12 examples, 0 of them cut, packed into {count} sequences, {full:.0%} full" in said
    assert "12 examples, 3 of them cut, padded to" in said


def test_padding_is_not_balanced():
    def norm(context, balance):
        keys = f"model.family=llama model.experts=4 model.balance={balance} model.context={context}"
        trainer = trainer_with(f"{keys} train.batch=1")  # all of the examples fit in one
        trainer.step()
        return trainer.metrics()["grad_norm"]

    assert norm(400, 1) == pytest.approx(norm(500, 1), rel=1e-5) != norm(400, 0)


class Around(nn.Module):
    """A block of one's own, with `change` applied to its input."""

    def __init__(self, stock, change):
        self.stock, self.change, self.gain = stock, change, nn.Parameter(np.zeros(16))

    def forward(self, x, angles, cache):
        return self.stock(x + self.gain * self.change(x), angles, cache)


def with_blocks(change):
    def build(config):
        model = Llama(config)
        model.blocks = [Around(block, change) for block in model.blocks]
        return model

    return build


class Counting(GPT2):
    def embed(self, ids, positions):
        return super().embed(ids, tensor(np.arange(ids.shape[1])))


class Unbatched(GPT2):
    def embed(self, ids, positions):
        return super().embed(ids, positions[0] if positions.ndim == 2 else positions)


class Strict(GPT2):
    def embed(self, ids, positions):
        return super().embed(ids, positions.reshape(ids.shape[1]))


class Whole(nn.Module):
    def __init__(self, config):
        self.table, self.qkv = nn.Embedding(config.vocab_size, 16), nn.Linear(16, 48)

    def forward(self, ids):
        x = self.table(ids)
        x = x + ops.attention(*self.qkv(x).reshape(*ids.shape, 6, 8).chunk(3, 2)).reshape(x.shape)
        return ops.linear(x, self.table.weight)


def test_a_block_of_your_own_is_packed_and_the_trial_leaves_no_trace():
    model = with_blocks(ops.tanh)
    tried, untried = (trainer_with(f"data.pack={x}", model=model) for x in ("auto", "false"))
    for name, weights in untried.model.state_dict().items():
        assert np.array_equal(tried.model.state_dict()[name], weights)
    assert_alike(*whole_passes("", model=model))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_rounding_does_not_give_a_real_model_an_obstacle(name, monkeypatch):
    monkeypatch.setattr(probe, "TOLERANCE", probe.TOLERANCE / 5)
    model, tokenizer = load_model(name)
    assert probe.packing_obstacle(model, tokenizer.vocab_size, 64) == ""
    assert probe.cache_obstacle(model, tokenizer.vocab_size, 64) == ""


def shifted(x):
    return ops.cat([x[:, :1] * 0, x[:, :-1]], 1)


@pytest.mark.parametrize("model", [with_blocks(shifted), Counting, Unbatched, Strict, Whole])
def test_a_model_that_would_leak_is_padded_or_refused(model):
    trainer = trainer_with(model=model)
    assert not trainer.packed and "padded, and not packed" in trainer.remarks[-1]
    trainer.step()
    with pytest.raises(XtrainError, match="data.pack = true, but the model"):
        trainer_with("data.pack=true", model=model)


def test_ranks_share_a_packed_batch():
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or pytest.skip("no MPI")
    keys = ["tiny.toml", *TINY.split(), "train.steps=2", "train.batch=3"]
    succeeds(*keys, "run.dir=two", before=NO_PLOT, launcher=[mpiexec, "-n", "2"])
    succeeds(*keys, "run.dir=one", before=NO_PLOT)
    for ours, expected in zip(lines("two"), lines("one"), strict=True):
        assert ours == pytest.approx(expected, rel=1e-5)
