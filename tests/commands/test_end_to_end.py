"""What a run learns, says and scores is the text that was meant."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import transformers

from tests.support.data import foreign_tokenizer, write_pairs
from tests.support.folders import our_run
from tests.support.runs import furnish
from xtrain import export
from xtrain.evaluate import evaluate
from xtrain.generate import generate
from xtrain.pretrained import load_model
from xtrain.train import train


@pytest.fixture
def learn(tmp_path, monkeypatch):
    furnish(tmp_path, monkeypatch, "cpu")
    monkeypatch.setattr("xtrain.run.report.plot", lambda path: None)

    def learn(pairs, *keys):
        write_pairs(Path("a.jsonl"), pairs)
        usual = "data.path=a.jsonl data.tokenizer=byte data.val_fraction=0 run.dir=run"
        usual += " model.context=32 model.width=32 model.dropout=0 train.steps=200"
        train("tiny.toml", *usual.split(), "optim.decay_steps=200", "train.log_every=200", *keys)
        return load_model("run")

    return learn


def test_a_long_completion_follows_its_prompt(learn, capsys):
    rest = " is the answer, and here is more of it."
    model, tokenizer = learn([("cat?\n", "Meow" + rest), ("dog?\n", "Woof" + rest)])
    assert "2 of 2 training examples are cut" in capsys.readouterr().out
    for prompt, answer in [("cat?\n", "Meow"), ("dog?\n", "Woof")]:
        assert "".join(generate(model, tokenizer, prompt, temperature=0, tokens=4)) == answer


def test_a_completion_is_scored_after_its_prompt_of_any_length(learn):
    ends = [("cat?", "Meow"), ("dog?", "Woof")]
    model, tokenizer = learn([(p.rjust(n, "."), c) for p, c in ends for n in (29, 33, 40)])
    for length in (29, 33, 40):
        path = write_pairs(Path("b.jsonl"), [(p.rjust(length, "."), c) for p, c in ends])
        assert evaluate(model, tokenizer, path)["loss"] < 0.1


def test_the_header_says_what_was_read_and_not_used(learn, capsys):
    learn([("a", "b")] * 8, "train.steps=2", "data.vocab_size=300")
    said = capsys.readouterr().out
    assert "1.00 epochs" in said and "a.jsonl as JSON Lines, prompts and completions" in said
    assert 'not used, since data.tokenizer is not "bpe": data.vocab_size' in said


def test_a_sentencepiece_tokenizer_keeps_the_text_as_written(learn):
    Path("t.json").write_text(foreign_tokenizer("prepend").to_json(), "utf-8")
    model, tokenizer = learn([("the pet:", " cat潮")], "data.tokenizer=t.json", "train.steps=60")
    assert "".join(generate(model, tokenizer, "the pet:", temperature=0)) == " cat潮"
    found = evaluate(model, tokenizer, "a.jsonl")
    assert found["bits_per_byte"] == pytest.approx(found["loss"] * 6 / math.log(2) / 7)


def test_begin_and_end_tokens_reach_transformers_and_come_back(tmp_path, monkeypatch):
    ours = foreign_tokenizer("prepend")
    ours.end_tokens = (ours.end_of_text, int(ours.encode("<turn>")[0]))
    export.export(our_run(tmp_path / "run", ours), out := tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert np.array_equal(theirs("a cat").input_ids, ours.encode_prompt("a cat"))
    config = json.loads((out / "config.json").read_text())
    assert (config["bos_token_id"],) == (theirs.bos_token_id,) == ours.begin_tokens
    model, again = load_model(out)
    assert again.end_tokens == tuple(config["eos_token_id"]) == ours.end_tokens
    drawn = [*ours.encode("cat<turn>cat").tolist()]
    monkeypatch.setattr("xtrain.generate.generate_ids", lambda *_, **__: iter(drawn))
    assert "".join(generate(model, again)) == "cat"
