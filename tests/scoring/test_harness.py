"""lm-eval itself, on tasks that are made here."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from data import make_task
from tests.support.data import foreign_tokenizer, write_records
from tests.support.folders import (
    CONTEXT,
    name_another_end,
    their_greedy,
    their_logits,
    their_model,
    their_nats,
)
from tests.support.runs import ROOT, TEXT
from tests.support.tasks import BYTES, Bigram, one_by_one, questions
from xtrain.data import Tokenizer
from xtrain.evaluate import evaluate
from xtrain.pretrained import load_model
from xtrain.scoring import Ending

lm_eval = pytest.importorskip("lm_eval")
harness = pytest.importorskip("xtrain.harness")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:.*the prompt is too long")
CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_text": "prompt",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "target_delimiter": "",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
WITHOUT_TORCH = """
import runpy
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
runpy.run_module("xtrain.harness", run_name="__main__")
"""
# The data sets' fields, with text that was made up.
PUBLIC = {
    "hellaswag/hellaswag": {
        "activity_label": "Home and Garden",
        "ctx_a": "[header] How to dry a sail [title] Hang it up.",
        "ctx_b": "the Wind",
        "endings": ["[substeps] dries it. [title] Fold it. ", "rises.", "drops.", "turns."],
        "label": "2",
    },
    "arc/arc_easy": {
        "question": "What moves the tide?",
        "choices": {"text": ["the moon", "fish", "boats"], "label": ["1", "2", "3"]},
        "answerKey": "1",
    },
    "piqa/piqa": {"goal": "To moor a boat", "sol1": "sink it", "sol2": "tie it", "label": 1},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness") / "a, b=c"
    theirs = their_model(folder)
    return SimpleNamespace(folder=folder, theirs=theirs, ours=load_model(folder))


def run(model, rows, **task):
    """The figures and the samples. The rows are handed over, so nothing is looked up."""
    from lm_eval.api.task import ConfigurableTask

    data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    task |= dict(task="ours", test_split="test", training_split=None, validation_split=None)
    task |= dict(num_fewshot=0)
    made = ConfigurableTask(config=task | dict(custom_dataset=lambda **_: data))
    made.set_fewshot_seed(0)
    found = lm_eval.evaluate(harness.XtrainLM(*model), {"ours": made})
    return found["results"]["ours"], found["samples"]["ours"]


def assert_agree(theirs, ours):
    for short, name in ("acc", "accuracy"), ("acc_norm", "accuracy_norm"):
        assert theirs[f"{short},none"] == ours[name]
        assert theirs[f"{short}_stderr,none"] == pytest.approx(ours[f"{name}_stderr"])


def test_evaluate_gives_the_figures_of_lm_eval(models, tmp_path):
    rows = questions(30, longest=24)
    ours = evaluate(*models.ours, write_records(tmp_path / "task.jsonl", rows))
    assert_agree(run(models.ours, rows, **CHOICES)[0], ours)


def test_requests_are_split_as_lm_eval_splits_them(models):
    from lm_eval.api.model import TemplateLM

    class Reference(TemplateLM):
        eot_token_id, generate_until, loglikelihood_rolling = 256, None, None

        def tok_encode(self, text, **_):
            return BYTES.encode(text).tolist()

        def _loglikelihood_tokens(self, requests, **_):
            endings = [Ending((a + b)[-CONTEXT - 1 : -1], tuple(b)) for _, a, b in requests]
            return [one_by_one(models.ours[0], ending, 257) for ending in endings]

    pairs = [("", "a b"), ("", "<|endoftext|>a"), ("a \n", "b"), ("a ", ""), (TEXT[:200], " 潮")]
    pairs += [("ab", chr(byte)) for byte in range(128)] + pairs
    requests = [SimpleNamespace(args=pair) for pair in pairs]
    found = harness.XtrainLM(*models.ours).loglikelihood(requests)
    for ours, theirs in zip(found, Reference().loglikelihood(requests), strict=True):
        assert ours == (pytest.approx(theirs[0], abs=1e-4), theirs[1])


def test_a_whole_text_is_scored_in_the_windows_of_lm_eval(models):
    from lm_eval.utils import get_rolling_token_windows
    from scipy.special import log_softmax

    rows = [{"text": "abcdefg " * 30}, {"text": "a" * CONTEXT}, {"text": "b" * (CONTEXT + 1)}]
    task = dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text")
    for row, sample in zip(rows, run(models.ours, rows, **task)[1], strict=True):
        total = 0.0
        for ids, targets in get_rolling_token_windows([*row["text"].encode()], 256, CONTEXT, 1):
            logs = log_softmax(their_logits(models.theirs, ids), -1)[-len(targets) :]
            total += logs[range(len(targets)), targets].sum()
        assert sample["filtered_resps"] == [pytest.approx(total, rel=1e-5)]


def test_the_begin_token_is_read_once_and_not_predicted():
    tokenizer = foreign_tokenizer("prepend")
    model = Bigram(tokenizer.vocab_size).eval()
    ids = tuple(tokenizer.encode_prompt("a cat").tolist())
    expected, _ = one_by_one(model, Ending(ids[:-1], ids[1:]), tokenizer.vocab_size)
    requests = [SimpleNamespace(args=(text,)) for text in ("a cat", "")]
    found = harness.XtrainLM(model, tokenizer, 3).loglikelihood_rolling(requests)
    assert found == pytest.approx([expected, 0])


def test_text_is_generated_as_transformers_generates_it(models):
    prompts = ["the tide", "abcdefg " * 20]
    greedy = [their_greedy(models.theirs, [*x.encode()][12 - CONTEXT :], 12) for x in prompts]
    texts = [BYTES.decode(ids).partition("<|endoftext|>")[0] for ids in greedy]
    stop = next(letter for letter in texts[0][3:] if letter != "\ufffd")
    task = dict(output_type="generate_until", doc_to_text="prompt", doc_to_target="prompt")
    task["generation_kwargs"] = dict(until=[stop], max_gen_toks=12)
    _, samples = run(models.ours, [{"prompt": x} for x in prompts], **task)
    assert [x["resps"] for x in samples] == [[[text.partition(stop)[0]]] for text in texts]

    def sampled(**options):
        request = SimpleNamespace(args=("a", dict(do_sample=True, max_gen_toks=9) | options))
        return set(harness.XtrainLM(*models.ours).generate_until([request] * 3))

    assert len(sampled(temperature=2)) > 1 and len(sampled(top_k=1)) == 1
    with pytest.warns(UserWarning, match="not used in generating: num_beams"):
        sampled(num_beams=2)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_converted_row_asks_what_lm_eval_asks(models, name, tmp_path, monkeypatch):
    from lm_eval.tasks._yaml_loader import load_yaml

    task = load_yaml(Path(lm_eval.__file__).parent / "tasks" / f"{name}.yaml")
    _, [sample] = run(models.ours, [PUBLIC[name]], **task)
    source = task["dataset_path"], task["dataset_name"], task["test_split"] or "validation"
    held = {source: [PUBLIC[name]]}
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: held[*names, split])
    monkeypatch.setattr("sys.argv", ["", task["task"], str(tmp_path / "task.jsonl")])
    make_task.main()
    row = json.loads((tmp_path / "task.jsonl").read_text("utf-8"))
    prompt, choices = row["prompt"].removesuffix(" "), row["choices"]
    assert [*map(tuple, sample["arguments"])] == [(prompt, " " + choice) for choice in choices]
    assert row["prompt"] == prompt + " " and row["answer"] == int(sample["target"])


def test_options_that_would_have_no_effect_are_refused():
    with pytest.raises(SystemExit, match="--device is not used here: set compute.device"):
        harness.main(["run", "--tasks", "piqa", "--device=cpu"])
    with pytest.raises(SystemExit, match="--apply_chat_template is not supported"):
        harness.main(["run", "--tasks", "piqa", "--apply_chat_template"])


@pytest.mark.slow  # lm-eval reads all of its tasks' files
def test_a_mistyped_task_gets_a_message():
    with pytest.raises(SystemExit, match="Tasks not found: piqqa"):
        harness.main(["run", "--tasks", "piqqa", "compute.device=cpu"])


@pytest.mark.slow
def test_the_command(models, tmp_path):
    """It runs offline, and without PyTorch."""
    path = write_records(tmp_path / "task.jsonl", questions(30))
    source = dict(dataset_path="json", dataset_kwargs={"data_files": {"test": str(path)}})
    task = CHOICES | source | dict(task="ours", test_split="test")
    (tmp_path / "ours.yaml").write_text(json.dumps(task))
    offline = dict(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HOME=str(tmp_path / "cache"))
    options = "--tasks ours --include_path . compute.device=cpu --context 40 --output_path out"
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, models.folder, *options.split()],
        cwd=tmp_path,
        env=os.environ | offline | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0 and "acc_norm" in done.stdout, done.stderr
    [file] = (tmp_path / "out").rglob("results*.json")
    theirs = json.loads(file.read_text())["results"]["ours"]
    assert_agree(theirs, evaluate(*models.ours, path, context=40))


def test_a_request_has_one_score_whatever_stands_beside_it():
    tokenizer = Tokenizer.train_bpe(["was un happy, unable " * 9], 275)
    ours = harness.XtrainLM(Bigram(tokenizer.vocab_size).eval(), tokenizer, 20)
    requests = [SimpleNamespace(args=("was un", choice)) for choice in (" happy", "able")]
    with pytest.warns(UserWarning, match="inside a token"):
        together = ours.loglikelihood(requests)
    assert together[0] == pytest.approx(ours.loglikelihood(requests[:1])[0])


def test_an_empty_context_is_the_bos_token_that_the_model_names(tmp_path):
    theirs = their_model(tmp_path)
    name_another_end(tmp_path, named=256)
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<|turn|>"}')
    ours = harness.XtrainLM.create_from_arg_string(f"pretrained={tmp_path}", {"batch_size": 1})
    [(score, _)] = ours.loglikelihood([SimpleNamespace(args=("", "ab"))])
    assert score == pytest.approx(-their_nats(theirs, [255, *b"ab"], 9).sum().item(), abs=1e-4)
