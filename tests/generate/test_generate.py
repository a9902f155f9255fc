"""Sampling: the cache, the distribution, stop strings and the command."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import scipy.stats

import xtrain
from tests.support.decoding import FAMILIES, by_sorting, cached_logits, pick, random_model
from tests.support.folders import our_run
from tests.support.helpers import assert_close, switched
from xtrain import XtrainError, nn, sample
from xtrain.data import Tokenizer
from xtrain.generate import generate, generate_batch, generate_ids
from xtrain.generate.decoder import CachedDecoder


def test_a_block_that_is_used_twice_has_a_cache_for_each_use(device):
    model, ids = random_model("llama").eval(), [3, 1, 4, 1, 5]
    model.blocks *= 2
    with xtrain.no_grad():
        expected = model(xtrain.tensor([ids])).numpy()[0, 1:]
        predict = cached_logits(model, 8)
        assert_close([predict(ids[:end]) for end in range(2, 6)], expected, 2e-5)


def check_cached_logits(family, length, **sizes):
    """Against one pass over the whole text on the CPU."""
    ids = np.random.default_rng(1).integers(0, 32, length).tolist()
    with xtrain.no_grad():
        with xtrain.use(device="cpu"):
            expected = random_model(family, **sizes).eval()(xtrain.tensor([ids])).numpy()[0, 1:]
        predict = cached_logits(random_model(family, **sizes).eval(), length)
        assert_close([predict(ids[:end]) for end in range(2, length + 1)], expected, 2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_logits_equal_uncached(real_device, family):
    check_cached_logits(family, 24)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_decoding_step_replays(cuda, family, monkeypatch, recwarn):
    from xtrain.backend.cuda import driver

    launches, launch = [], driver.Graph.launch
    monkeypatch.setattr(driver.Graph, "launch", lambda graph: launches.append(launch(graph)))
    with switched(graph="auto"):
        check_cached_logits(family, 5, layers=1, width=8, hidden=8)
    # Of the three steps after the prompt, the first is eager. The host routes experts.
    assert len(launches) == (0 if family == "experts" else 2)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prompt", [1, 23, 24, 40])
def test_past_the_context_the_window_slides(real_device, family, prompt):
    model, ids = (
        random_model(family).eval(),
        np.random.default_rng(2).integers(0, 32, prompt).tolist(),
    )
    cached, uncached = (
        list(generate_ids(model, ids, tokens=30, temperature=2, seed=3, cache=cache))
        for cache in (True, False)
    )
    rng = np.random.default_rng(3)
    with xtrain.no_grad():
        for _ in range(30):
            ids.append(pick(model(xtrain.tensor([ids[-24:]])).numpy()[0, -1], 2, 0, 1, rng))
    assert cached == uncached == ids[prompt:]
    assert len(set(cached)) > 5


@pytest.mark.parametrize(
    "known, length", [(0, 1), (0, 129), (0, 130), (5, 9), (8, 9), (250, 260), (20, 300)]
)
def test_a_padded_prompt_gives_the_same_logits(real_device, known, length):
    model = random_model("llama", layers=1, context=300).eval()
    ids = np.random.default_rng(0).integers(0, 32, length).tolist()
    with xtrain.no_grad():
        decoder = CachedDecoder(model, 1, 300, pads=True)
        decoder.prefill([[*ids[:known], 7, 7]])
        decoder.prefill([ids], known)
        assert_close(decoder.host_logits(), model(xtrain.tensor([ids])).numpy()[:, -1], 2e-5)


def test_cached_logits_equal_uncached_in_bf16(real_device):
    ids, model = list(range(12)), random_model("llama", layers=1, width=128).eval()
    with xtrain.no_grad(), switched(precision="bf16"):
        predict, whole = cached_logits(model, 12), model(xtrain.tensor([ids])).numpy()[0, 3:]
        assert_close([predict(ids[:end]) for end in range(4, 13)], whole, 0.1)


LOGITS = np.log(np.array([0.15, 0.5, 0.05, 0.3], np.float32))


class EvenlySpaced:
    """In place of a generator: 1,000 samples then give each token its exact share."""

    def __init__(self):
        self.random = iter((np.arange(1000) + 0.5) / 1000).__next__


@pytest.mark.parametrize(
    "temperature, top_k, top_p, weights",
    [
        (1, 0, 1, [15, 50, 5, 30]),
        (0.5, 0, 1, [225, 2500, 25, 900]),
        (0, 0, 1, [0, 1, 0, 0]),
        (1e-8, 0, 1, [0, 1, 0, 0]),
        (1e-320, 0, 1, [0, 1, 0, 0]),
        (1e30, 0, 1, [1, 1, 1, 1]),
        (1, 1, 1, [0, 1, 0, 0]),
        (1, 2, 1, [0, 50, 0, 30]),
        (1, 10**6, 1, [15, 50, 5, 30]),
        (1, 0, 1e-9, [0, 1, 0, 0]),
        (1, 0, 0.79, [0, 50, 0, 30]),  # 0.5 + 0.3 reaches it
        (1, 0, 0.81, [15, 50, 0, 30]),
        (1, 2, 0.6, [0, 1, 0, 0]),  # top-k comes first, and leaves the likeliest 0.625
    ],
)
def test_the_distribution_that_is_sampled_from(temperature, top_k, top_p, weights):
    rng = EvenlySpaced()
    sampled = [pick(LOGITS, temperature, top_k, top_p, rng) for _ in range(1000)]
    counts = np.bincount(sampled, minlength=4)
    assert np.abs(counts - 1000 * np.array(weights) / sum(weights)).max() <= 1
    assert ((counts == 0) == (np.array(weights) == 0)).all()


def test_top_k_orders_its_candidates_from_the_likeliest_down():
    logits = np.random.default_rng(0).normal(0, 1, 200).round(1).astype(np.float32)
    ids, shares = by_sorting(logits, 1, 30, 1)
    for seed in range(20):
        expected = ids[np.searchsorted(np.cumsum(shares), np.random.default_rng(seed).random())]
        assert pick(logits, 1, 30, 1, np.random.default_rng(seed)) == expected


@pytest.mark.parametrize("spread", [0, 1e-3, 0.5, 4, 300])
@pytest.mark.parametrize("dtype", [np.float32, xtrain.bfloat16])  # which makes many ties
def test_top_p_on_a_long_row_samples_what_a_full_sort_does(spread, dtype):
    rng = np.random.default_rng(0)
    for seed in range(40):
        logits = rng.normal(0, spread, 3000).astype(dtype).astype(np.float32)
        logits[rng.integers(0, 3000, seed % 2 * 50)] = -np.inf
        options = rng.choice([1e-9, 0.7, 2, 1e30]), 0, rng.choice([1e-9, 0.3137, 0.9137, 1 - 1e-9])
        ids, shares = by_sorting(logits, *options)
        expected = ids[np.searchsorted(np.cumsum(shares), np.random.default_rng(seed).random())]
        assert pick(logits, *options, np.random.default_rng(seed)) == expected


class Constant(nn.Module):
    def __init__(self, logits):
        self.logits = xtrain.tensor(logits)

    def forward(self, ids):
        return (ids * 0)[..., None] + self.logits


@pytest.mark.parametrize("vocab", [30, 1500])
@pytest.mark.parametrize(
    "options", [(1, 0, 1), (0.6, 0, 1), (1.5, 12, 1), (1, 0, 0.8), (1.4, 20, 0.9), (1, 1200, 0.7)]
)
def test_sampled_tokens_fit_the_exact_distribution(vocab, options):
    logits = np.random.default_rng(0).normal(0, 2, vocab).astype(np.float32)
    named = dict(zip(["temperature", "top_k", "top_p"], options, strict=True))
    rows = generate_batch(Constant(logits), None, [[0]] * 500, tokens=4, context=1, seed=0, **named)
    counts = np.bincount(np.ravel([row.ids for row in rows]), minlength=vocab)
    ids, shares = by_sorting(logits, *options)
    assert counts[ids].sum() == 2000
    # Rare tokens are pooled, so that every cell expects enough samples for the test to hold.
    cells = np.unique(((np.cumsum(shares) - shares) * 40).astype(int), return_inverse=True)[1]
    found, expected = np.bincount(cells, counts[ids]), np.bincount(cells, 2000 * shares)
    assert scipy.stats.chisquare(found, expected).pvalue > 0.001


class Reciter(nn.Module):
    """A model that likes padding best, and after that the next token of a script."""

    def __init__(self, tokenizer, script):
        self.logits = np.zeros((1, 64, tokenizer.vocab_size + 5), np.float32)
        self.logits[..., tokenizer.vocab_size :] = 100
        ids = tokenizer.encode(script)
        self.logits[0, np.arange(len(ids)), ids] = 50

    def forward(self, ids):
        return xtrain.tensor(self.logits)


def recite(script, tokenizer=None, **options):
    tokenizer = tokenizer or Tokenizer.from_bytes()
    options = {"context": 64, "tokens": len(tokenizer.encode(script)), "seed": 0} | options
    return list(generate(Reciter(tokenizer, script), tokenizer, **options))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 2}, {"top_p": 0.5}, {}])
def test_padding_is_never_drawn(options):
    assert "".join(recite("abc", **options)) == "abc"


@pytest.mark.parametrize("kind", ["byte", "bpe"])
@pytest.mark.parametrize(
    "stop, expected",
    [
        ("e t", "on"),
        (["two"], "one "),
        (["潮"], "one two "),
        (["two", "e two"], "on"),
        (["one"], ""),
        (["end!"], "one two 潮 end"),
    ],
)
def test_stop_strings_across_token_edges(kind, stop, expected):
    script = "one two 潮 end"
    tokenizer = Tokenizer.train_bpe([script], 270) if kind == "bpe" else None
    assert "".join(recite(script, tokenizer, stop=stop)) == expected


def test_text_comes_in_whole_characters_and_ends_at_the_end_of_text():
    assert [chunk for chunk in recite("a潮é<|endoftext|>b") if chunk] == ["a", "潮", "é"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return str(our_run(tmp_path_factory.mktemp("run"), Tokenizer.from_characters("абв\n")))


@pytest.fixture
def command(run, capsys):
    def call(*argv):
        with xtrain.use(device="cpu"):
            sample.main([run, "compute.device=cpu", *argv])
        return capsys.readouterr()

    return call


def test_stdout_is_the_prompt_and_its_continuation(command):
    out = command("--prompt", "аб", "--tokens", "30", "--seed", "1").out
    assert out.startswith("аб") and len(out) == 32 and set(out) <= set("абв\n")
    assert command("--prompt", "аб", "--tokens", "30", "--seed", "1").out == out
    assert command("--prompt", "аб", "--tokens", "0").out == "аб"
    assert len({command("--tokens", "70", "--temperature", "9").out for _ in range(2)}) == 2


def test_several_samples_each_follow_the_prompt(command):
    options = "--prompt", "аб", "--tokens", "30", "--seed", "1", "--temperature", "3"
    samples = command(*options, "--samples", "3").out.split("\n---\n")
    assert len(set(samples)) == 3 and all(x.startswith("аб") and len(x) == 32 for x in samples)
    assert samples[0] == command(*options).out
    assert samples[:2] == command(*options, "--samples", "2").out.split("\n---\n")


def test_a_prompt_longer_than_the_context_is_continued_from_its_end(command):
    prompt, options = "а" * 30 + "бв\nа" * 20, ("--tokens", "9", "--seed", "0")
    long, cut = (command("--prompt", text, *options) for text in (prompt, prompt[-80:]))
    assert long.out == prompt[:30] + cut.out
    assert "last 80 tokens" in long.err and not cut.err


@pytest.mark.parametrize(
    "argv, message",
    [
        (["--prompt", "аq"], r"'q' \(U\+0071\) is not in the vocabulary"),
        (["--temperature", "-1"], "temperature is -1.0"),
        (["--temperature", "nan"], "temperature is nan"),
        (["--top-k", "-1"], "top-k is -1"),
        (["--top-p", "0"], "top-p is 0"),
        (["--tokens", "-1"], "tokens is -1"),
        (["--seed", "-1"], "seed is -1"),
        (["--stop", ""], "stop string"),
        (["--samples", "0"], "samples is 0"),
        (["--samples", "2", "--top-p", "2"], "top-p is 2"),
        (["once upon"], "'once upon': expected an option.*--prompt"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(command, capsys, argv, message):
    with pytest.raises(SystemExit, match=message):
        command(*argv)
    assert capsys.readouterr().out == ""


def test_ids_outside_the_vocabulary_and_broken_weights_are_refused():
    model = random_model("gpt2")
    for ids in ([32], [-1], []):
        with pytest.raises(XtrainError, match="prompt"):
            generate_ids(model, ids)
    model.final_norm.weight.assign(np.nan)
    with pytest.raises(XtrainError, match="not finite"):
        list(generate_ids(model, [0]))


def test_a_console_that_cannot_show_the_sample(real_device, run):
    argv = [run, "--prompt", "аб", "--tokens", "9", f"compute.device={real_device}"]
    done = subprocess.run(
        [sys.executable, "-m", "xtrain.sample", *argv],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert done.returncode == 0, done.stderr
    text = done.stdout.decode("unicode_escape")
    assert text.startswith("аб") and len(text) == 11
