"""Several corpora, mixed by weight."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.data import write_records
from tests.support.runs import bits, lines, refusal, succeeds
from tests.support.templates import talk, write_talks
from xtrain.config import Config, DataConfig, apply_overrides, config_to_toml, load_config
from xtrain.data import prepare
from xtrain.errors import XtrainError
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")
MIX = "data.mix=text.txt:3,talks.jsonl:1"


@pytest.fixture(autouse=True)
def corpora(on_cpu):
    for letter, size in zip("abc", (200, 5000, 900), strict=True):
        Path(f"{letter}.txt").write_text(letter * size)
    write_talks(Path("talks.jsonl"), [talk("?", chr(65 + i)) for i in range(20)])


def mixed(mix, context=8, **keys):
    return prepare(DataConfig(mix=mix, **{"tokenizer": "char"} | keys), context)


def first_letters(corpus, inputs):
    return Counter(corpus.tokenizer.decode(inputs[:, 0]))


def test_a_file_and_both_overrides_say_the_same():
    text = '[[data.mix]]\npath = "C:/a"\nweight = 2.5\n[[data.mix]]\npath = "*.{md,txt}"\n'
    Path("a.toml").write_text(text)
    config = load_config("a.toml")
    for words in ("C:/a:2.5, *.{md,txt}:1", '[{path="C:/a", weight=2.5}, {path="*.{md,txt}"}]'):
        assert apply_overrides(Config(), [f"data.mix={words}"]) == config
    Path("b.toml").write_text(config_to_toml(config))
    assert load_config("b.toml") == config
    assert apply_overrides(config, ["data.mix="]) == Config()


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ("a.txt", "books:3,code:1"),
        ("a.txt:0", "data.mix: weight = '0': expected a number, above 0"),
        ([{"path": "a.txt", "wieght": 2}], "any of weight"),
        ([{"path": "a.txt", "val_fraction": 2}], "data.mix: val_fraction"),
        ("a.txt:1,none.txt:1", "data.mix: found no file at none.txt"),
    ],
)
def test_a_bad_mixture_is_refused(mix, message):
    with pytest.raises(XtrainError, match=message):
        mixed(mix)


def test_shares_follow_the_weights_and_not_the_sizes():
    corpus = mixed("a.txt:6,b.txt:0.5,c.txt:3.5")
    inputs = np.concatenate([corpus.train.batch(0, step, 4, 8)[0] for step in range(25)])
    assert first_letters(corpus, inputs) == dict(a=60, b=5, c=35)
    assert f"60% from a.txt: 180 tokens, {60 * 8 / 180:.2f} epochs" in corpus.describe(25, 4, 8)
    assert first_letters(corpus, corpus.val.windows(8)[0]) == dict(a=3, b=63, c=12)
    assert first_letters(corpus, corpus.val.windows(8, 160)[0]) == dict(a=3, b=1, c=7)


def test_one_val_path_counts_once_and_shards_bring_their_tokenizer():
    corpus = mixed("a.txt:1,b.txt:1", val_path="c.txt")
    assert (corpus.val.windows(8)[1] >= 0).sum() == 899
    shards = prepare(DataConfig(path="a.txt", tokenizer="byte"), 8).folder
    corpus = mixed(f"b.txt:1,{shards}:1")
    assert corpus.tokenizer.kind == "byte"
    assert first_letters(corpus, corpus.train.batch(0, 0, 4, 8)[0]) == dict(a=2, b=2)


def test_bpe_learns_from_every_corpus():
    Path("x.txt").write_text("loom " * 9000), Path("y.txt").write_text("tide " * 300)
    tokenizer = mixed("x.txt:9,y.txt:1", tokenizer="bpe", vocab_size=270).tokenizer
    assert len(tokenizer.encode(" loom tide")) == 2


def test_a_record_that_one_corpus_holds_out_is_not_learnt_from_another():
    write_records("x.jsonl", [{"text": letter * 20} for letter in "xz"])
    write_records("y.jsonl", [{"body": letter * 20} for letter in "zy"])
    corpus = mixed(
        [{"path": "x.jsonl", "val_fraction": 0.5}, dict(path="y.jsonl", text_field="body")],
        val_fraction=0,
    )
    assert set(first_letters(corpus, corpus.train.windows(8)[0])) == {"x", "y"}


def test_packed_conversations_beside_text_come_once_in_each_of_their_epochs():
    corpus = mixed("b.txt:2,talks.jsonl:1", context=64, val_fraction=0).packed(64)
    steps = len(corpus.train.splits[1].sequences)
    targets = np.concatenate([corpus.train.batch(5, step, 3, 64)[1] for step in range(steps)])
    learnt = Counter(corpus.tokenizer.decode(targets[targets >= 0]))
    assert [learnt[chr(65 + i)] for i in range(20)] == [1] * 20
    assert learnt["b"] == 2 * steps * 64


def test_a_run_continues_exactly_from_another_place_and_only_on_its_own_files(monkeypatch, capsys):
    keys = MIX, "model.context=32", "data.path=nowhere"
    train("tiny.toml", *keys, "train.steps=4", "run.dir=whole")
    header = capsys.readouterr().out
    assert "75% from" in header and "packed into" in header and "names the corpora" in header
    train("tiny.toml", *keys, "train.steps=2", "run.dir=halves")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    train("../halves", "train.steps=4")
    assert bits("../halves") == bits("../whole")

    config = Path("../halves/config.toml")
    config.write_text(config.read_text().replace("weight = 3.0", "weight = 1.0"))
    train("../halves", "train.steps=5")
    shutil.copy("../talks.jsonl", "../other.jsonl")
    config.write_text(config.read_text().replace("talks.jsonl", "other.jsonl"))
    said = refusal("../halves", "train.steps=6")
    assert "has not used on this machine" in said
    train("../halves", "train.steps=6", said[said.index("data.mix=") : said.rindex("]") + 1])


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(ranks):
    keys = "tiny.toml", MIX, "model.context=32", "train.steps=5"
    train(*keys, "run.dir=one")
    succeeds(*keys, "run.dir=two", **ranks(2))
    assert lines("two") == [pytest.approx(line, rel=1e-4) for line in lines("one")]
