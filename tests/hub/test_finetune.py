"""From a Hugging Face model, through a run, and back to transformers."""

import shutil

import numpy as np
import pytest
import transformers

from tests.support.data import write_pairs
from tests.support.folders import (
    CONTEXT,
    IDS,
    TEXT,
    name_another_end,
    open_theirs,
    our_logits,
    scores,
    their_greedy,
    their_logits,
    their_model,
    their_nats,
    tune,
)
from tests.support.helpers import assert_close, assert_same_bits
from tests.support.runs import lines
from xtrain import XtrainError
from xtrain.export import export
from xtrain.generate import generate, generate_ids
from xtrain.pretrained import load_model, read_model
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    return tmp_path / "a.txt"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_tuning_on_text_lowers_the_loss_and_exports(real_device, tmp_path, text, capsys, kind):
    start, run, held = tmp_path / "start", tmp_path / "run", tmp_path / "held.txt"
    their_model(start, kind)
    held.write_text("the tide goes in, and the tide comes out late.\n")
    trainer = tune(start, text, run, "optim.lr=3e-3", f"data.val_path={held}", device=real_device)
    before, after = (
        scores(capsys, m, held, "--context=32", device=real_device) for m in (start, run)
    )
    assert after["loss"] < before["loss"] - 0.3
    assert after["loss"] == pytest.approx(trainer.evaluate()["val_loss"], rel=1e-5)

    shutil.rmtree(start)  # the run has all that it needs
    export(run, tmp_path / "out")
    assert len(IDS) == CONTEXT > 32  # tuning on short sequences loses no position
    assert_close(our_logits(run, IDS), their_logits(open_theirs(tmp_path / "out"), IDS), 2e-5)


def test_the_loss_is_on_the_completion_alone(real_device, tmp_path):
    theirs = their_model(tmp_path / "start")
    pairs = [("up?", " down"), ("the other of left?", " right"), ("in?", " out"), ("on?", " off")]
    data = write_pairs(tmp_path / "a.jsonl", pairs)
    keys = "data.val_fraction=0", "train.steps=120", "train.log_every=1", "optim.lr=1e-2"
    tune(tmp_path / "start", data, tmp_path / "run", *keys, device=real_device)

    nats = [their_nats(theirs, [*(p + c).encode(), 256], 32)[len(p) - 1 :] for p, c in pairs]
    first = lines(tmp_path / "run")[0]
    assert first["loss"] == pytest.approx(np.concatenate(nats).mean(), rel=1e-5)
    model, tokenizer = load_model(tmp_path / "run")
    for prompt, completion in pairs:
        assert "".join(generate(model, tokenizer, prompt, temperature=0)) == completion


def test_a_tuning_run_continues_without_its_start(tmp_path, text):
    their_model(start := tmp_path / "start")
    whole = tune(start, text, tmp_path / "whole")
    tune(start, text, tmp_path / "halves", "train.steps=5", "optim.decay_steps=10")
    shutil.rmtree(start)
    halves = train(tmp_path / "halves", "train.steps=10")
    assert_same_bits(halves.model.state_dict(), whole.model.state_dict())
    assert halves.config.model.vocab_size == 320  # 257, padded


def test_a_run_is_sampled_until_the_token_that_it_learnt_to_end_with(tmp_path):
    their_model(start := tmp_path / "start")
    name_another_end(start)
    data = write_pairs(tmp_path / "a.jsonl", [("a", "b")])
    trainer = tune(start, data, tmp_path / "run", "data.val_fraction=0", "train.steps=1")
    end = trainer.corpus.train.windows(32)[1][0, 1]
    assert end == read_model(tmp_path / "run").tokenizer.end_of_text
    assert end == 255


def test_a_context_beyond_the_learned_positions_is_refused(tmp_path, text):
    their_model(tmp_path / "start", "gpt2")
    with pytest.raises(XtrainError, match="model.context = 81: expected at most the 80"):
        tune(tmp_path / "start", text, tmp_path / "run", "model.context=81")
    assert not (tmp_path / "run").exists()


def log_book(days):
    boats = ["Heron", "Plover", "Marten", "Teal", "Otter", "Wren", "Pike"]
    loads = ["salt", "timber", "wool", "slate", "barley"]
    return [(f"Log: the {boats[day % 7]}, with {loads[day % 5]}.", " Dues paid.\n") for day in days]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_real_model(tmp_path, capsys, name):
    """This also prints the losses, and how far the two libraries differ."""
    theirs, (model, tokenizer) = open_theirs(name), load_model(name)
    for split, days in [("train", range(20)), ("held", range(20, 35))]:
        write_pairs(tmp_path / f"{split}.jsonl", log_book(days))
        (tmp_path / f"{split}.txt").write_text("".join(p + c for p, c in log_book(days)))
    text = (tmp_path / "held.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert tokenizer.encode(text).tolist() == ids
    assert tokenizer.end_of_text == theirs.config.eos_token_id

    loss = scores(capsys, name, tmp_path / "held.txt")["loss"]
    expected = their_nats(theirs, ids, len(ids)).mean().item()
    figures = [f"\n{name}: loss {loss:.6f}, transformers {expected:.6f}, {len(ids) - 1} tokens"]
    assert abs(loss - expected) < 1e-3
    prompt = tokenizer.encode("The harbour was quiet that morning, and").tolist()
    greedy = list(generate_ids(model, prompt, tokens=64, temperature=0))
    assert len(greedy) == 64 and greedy == their_greedy(theirs, prompt, 64)
    del theirs, model

    for kind in ("txt", "jsonl"):
        held, run, out = tmp_path / f"held.{kind}", tmp_path / "run", tmp_path / "out"
        keys = "train.steps=4", "train.batch=2", "optim.lr=1e-4", "data.val_fraction=0"
        tune(name, tmp_path / f"train.{kind}", run, *keys)
        before, after = (scores(capsys, source, held)["loss"] for source in (name, run))
        export(run, out)
        assert transformers.AutoTokenizer.from_pretrained(out)(text).input_ids == ids
        ours, expected = our_logits(run, ids[:64]), their_logits(open_theirs(out), ids[:64])
        error = np.abs(ours - expected).max()
        figures.append(f"tuned on {kind}: {before:.3f} to {after:.3f}, logits within {error:.1e}")
        assert after < before
        assert_close(ours, expected, 2e-5)
        shutil.rmtree(run)
        shutil.rmtree(out)
    with capsys.disabled():
        print(*figures, sep="\n")


def test_a_rotary_models_context_grows_and_the_export_says_so(tmp_path, text):
    their_model(tmp_path / "start")
    tune(tmp_path / "start", text, tmp_path / "run", "model.context=82", "train.steps=1")
    export(tmp_path / "run", tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").max_position_embeddings == 82
