"""Multiple-choice tasks: the scores, bad files, and a run that is scored as it trains."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats

import xtrain
from experiments.benchmarks import tasks as bench_tasks
from tests.support.data import foreign_tokenizer, write_records
from tests.support.folders import our_run, their_model
from tests.support.helpers import switched
from tests.support.runs import bits, contents, lines, refusal, succeeds
from tests.support.tasks import BYTES, Bigram, one_by_one, questions
from xtrain import XtrainError, compare, tasks
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.evaluate import evaluate, main
from xtrain.models import build_model
from xtrain.pretrained import load_model
from xtrain.scoring import Ending, Scorer
from xtrain.train import train

GOOD = {"prompt": "the", "choices": [" sea", " tide"], "answer": 1}
NINE = Tokenizer.from_characters("abcdefghi")


# ---- Scores ----


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_scores_are_those_of_transformers(tmp_path, capsys, kind):
    """Some prompts are longer than the context, and some end in a space."""
    theirs, rows = their_model(tmp_path, kind), questions(24, longest=24)
    for row in rows[::3]:
        row.update(prompt=row["prompt"] + " ", choices=[x[1:] for x in row["choices"]])
    path = write_records(tmp_path / "task.jsonl", rows)
    tokenizer = bench_tasks.transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json")
    )
    expected = bench_tasks.their_scores(theirs, tokenizer, path, 500)
    assert bench_tasks.our_scores(*load_model(tmp_path), path) == pytest.approx(expected, abs=1e-3)

    note = r"task.jsonl, line \d+ and \d+ more: the prompt is too long"
    with pytest.warns(UserWarning, match=note), xtrain.use(device="cpu"):
        main([str(tmp_path), str(path), "--json", "compute.device=cpu"])
    found = json.loads(capsys.readouterr().out)
    assert found["questions"] == 24 and found["accuracy"] != found["accuracy_norm"]
    for name, share in bench_tasks.accuracies(expected, rows).items():
        marks = np.arange(24) < round(24 * share)
        assert found[name] == share
        assert found[f"{name}_stderr"] == pytest.approx(scipy.stats.sem(marks))


def test_a_score_does_not_depend_on_its_batch(device):
    xtrain.manual_seed(0)
    model = build_model(ModelConfig(layers=1, heads=2, width=16, context=20, vocab_size=16)).eval()
    rng, endings, weights = np.random.default_rng(0), [], model.state_dict()
    for length in [20, 17, *[5] * 7, 1]:  # on a GPU, one shape comes often enough to be replayed
        ids = tuple(rng.integers(0, 9, length + 1).tolist())
        endings.append(Ending(ids[:-1], ids[-min(length, 2) :]))
    endings += [Ending(endings[-1].inputs, (token,)) for token in range(9)]
    found = Scorer(model, NINE).endings(endings, tokens=40, greedy=True)
    with xtrain.use(device="cpu"):
        reference = build_model(model.config).eval()
        reference.load_state_dict(weights)
        expected = [one_by_one(reference, ending, 9) for ending in endings]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert sum(greedy for _, greedy in found[-9:]) == 1


def test_a_gpu_gets_few_shapes_and_choices_of_one_token_share_a_row():
    model, shapes = Bigram(9), []
    model.forward = lambda ids: shapes.append(ids.shape) or model.table[ids]
    with xtrain.use(device="cpu"):
        Scorer(model, NINE).endings([Ending((1, 2, 3), (token,)) for token in range(4)])
        assert shapes.pop() == (1, 3) and not shapes
        with switched(graph="auto"):
            Scorer(model, NINE).endings([Ending((1,) * n, (2,)) for n in range(1, 65)], 128)
    assert set(shapes) == {(2, 64), (2, 48), (4, 32), (8, 16)}


def test_a_model_of_ones_own_is_scored_without_its_dropout_or_its_padding(tmp_path):
    model, rows = Bigram(257), questions(30)
    logs = scipy.special.log_softmax(model.table.numpy()[:, :257].astype(np.float64), -1)
    texts = [(row["prompt"][-1] + choice).encode() for row in rows for choice in row["choices"]]
    expected = bench_tasks.accuracies([logs[[*x[:-1]], [*x[1:]]].sum() for x in texts], rows)
    found = evaluate(model, BYTES, write_records(tmp_path / "task.jsonl", rows), context=200)
    assert found.items() >= expected.items() and model.training


def test_the_table_and_a_single_question(tmp_path, capsys):
    run = our_run(tmp_path / "run", BYTES)
    both = write_records(tmp_path / "both.jsonl", [GOOD, GOOD | {"answer": 0}])
    with xtrain.use(device="cpu"):
        main([str(run), str(both)])
    table = "accuracy       0.5 +/- 0.5000\naccuracy_norm  0.5 +/- 0.5000\nquestions      2\n"
    assert capsys.readouterr().out == table
    assert evaluate(*load_model(run), write_records(both, [GOOD]))["accuracy_stderr"] is None


def test_damaged_weights_get_no_accuracy(tmp_path):
    model = Bigram(257)
    model.table = model.table * math.nan
    with pytest.raises(XtrainError, match="not finite"):
        evaluate(model, BYTES, write_records(tmp_path / "task.jsonl", [GOOD]), context=20)


# ---- Where the prompt ends ----


def spelt(tokenizer, prompt, choices, context=20):
    """For each choice: the tokens that are only read, and those that are scored."""
    endings, notes = tasks.encode_choices(tokenizer, prompt, choices, context)
    name, result = tokenizer.backend.id_to_token, []
    for inputs, targets in endings:
        assert inputs[len(inputs) - len(targets) + 1 :] == targets[:-1]
        read = inputs[: len(inputs) - len(targets) + 1]
        result.append((" ".join(map(name, read)), " ".join(map(name, targets))))
    return result, notes


@pytest.fixture(scope="module")
def words():
    return Tokenizer.train_bpe(["the cat car\n"] * 9, 300)


def test_a_space_belongs_to_the_choice_wherever_it_is_written(words):
    expected = [("the", "Ġcat"), ("the", "Ġcar")], []
    assert spelt(words, "the ", ["cat", "car"]) == spelt(words, "the", [" cat", " car"]) == expected


def test_a_prompt_that_ends_inside_a_token_is_scored_from_what_all_share(words, tmp_path):
    found = spelt(words, "the ca", ["t", "b"])
    assert found == ([("the", "Ġcat"), ("the", "Ġca b")], [tasks.INSIDE_A_TOKEN])
    assert spelt(words, "t", ["he", "x"])[0][0] == ("<|endoftext|>", "the")
    path = write_records(
        tmp_path / "a.jsonl", [GOOD, GOOD | {"prompt": "the ca", "choices": ["t", "b"]}]
    )
    with pytest.warns(UserWarning, match="a.jsonl, line 2: the prompt ends inside a token"):
        evaluate(Bigram(words.vocab_size), words, path, context=20)


def test_what_comes_before_the_prompt(words):
    assert spelt(words, "", ["the"]) == ([("<|endoftext|>", "the")], [])
    assert spelt(words, "", ["<|endoftext|>the"]) == spelt(words, "", ["the"])
    assert spelt(words, " ", ["cat"]) == ([("<|endoftext|>", "Ġcat")], [])
    assert spelt(Tokenizer.from_characters("a\n"), "", ["\na"]) == ([("\n", "\n a")], [])
    for prompt in "a", "<s>a":
        assert spelt(foreign_tokenizer("first"), prompt, [" c"])[0][0][0].count("<s>") == 1
    assert spelt(foreign_tokenizer("prepend"), "a", [" cat"]) == ([("<s> ▁ a", "▁c a t")], [])
    assert spelt(foreign_tokenizer("prepend"), "", ["cat"]) == ([("<s>", "▁c a t")], [])


def test_a_long_prompt_loses_its_start():
    assert spelt(BYTES, "abc", ["xy"], 4) == ([("a b c", "x y")], [])
    found = spelt(BYTES, "abcd", ["x", "wxyz"], 4)
    assert found == ([("a b c d", "x"), ("d", "w x y z")], [tasks.TOO_LONG])


# ---- Files ----


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"choices": [" a", ""]}, "choice 1 is empty"),
        ({"choices": [" a"]}, "two or more strings"),
        ({"choices": [1, 2]}, "two or more strings"),
        ({"choices": "ab"}, "two or more strings"),
        ({"choices": [" a", "b" * 21]}, "has 21 tokens"),
        *(({"answer": x}, "from 0 to 1") for x in (2, -1, 0.5, True, "1", [1], "C", "")),
        ({"choices": [" B", " A"], "answer": "A"}, "also another choice's text"),
        ({"answer": None}, "there is no 'answer'"),
        ({"prompt": 7}, "'prompt' is 7"),
        ({"prompt": "\ud83d"}, "cannot tokenize"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    bad = {name: value for name, value in (GOOD | change).items() if value is not None}
    for line, rows in (1, [bad, GOOD]), (3, [GOOD, GOOD, bad]):
        with pytest.raises(XtrainError, match=f"a.jsonl, line {line}: .*{message}"):
            evaluate(Bigram(257), BYTES, write_records(tmp_path / "a.jsonl", rows), context=20)


def test_a_file_as_people_save_it(tmp_path):
    rows, model = questions(8), Bigram(257)
    expected = evaluate(model, BYTES, write_records(tmp_path / "a.jsonl", rows), context=99)
    texts = [json.dumps(row | {"id": 7, "answer": float(row["answer"])}) for row in rows]
    (folder := tmp_path / "parts").mkdir()
    for name, some in ("a.json", texts[:3]), ("b.jsonl", texts[3:]):
        (folder / name).write_bytes("\r\n\r\n".join(["", *some]).encode("utf-16"))
    assert evaluate(model, BYTES, folder, context=99, encoding="utf-16") == expected


def test_a_row_with_every_field_of_a_task_is_one(tmp_path):
    def scored(row, **options):
        path = write_records(tmp_path / "a.jsonl", [row])
        return evaluate(Bigram(257), BYTES, path, context=20, **options)

    for more in {"text": "abc"}, {"completion": "ab"}:
        assert scored(GOOD | more) == scored(GOOD)
        assert scored({"prompt": GOOD["prompt"], "answer": 0} | more)["tokens"] == 2
    assert scored(GOOD | {"story": "abc"}, text_field="story")["tokens"] == 2


@pytest.mark.parametrize("key", ["answer", "label", "gold"])
def test_an_answer_may_be_a_letter_and_have_another_name(tmp_path, key):
    answers = [0, 1, "A", "b", " (C)", "B."]
    rows = [{"prompt": "a", "choices": [" x", " y", " z"], key: answer} for answer in answers]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    found, _ = tasks.read_task([path], BYTES, 20)
    assert [question.answer for question in found] == [0, 1, 0, 1, 2, 1]
    assert evaluate(Bigram(257), BYTES, path, context=20)["questions"] == 6


def test_a_task_that_is_named_as_plain_text_gets_a_note(tmp_path):
    with pytest.warns(UserWarning, match=r"read as plain text: a\.jsonl\.txt"):
        evaluate(Bigram(257), BYTES, write_records(tmp_path / "a.jsonl.txt", [GOOD]), context=20)


# ---- In a run ----


def scored(run):
    return {line["step"]: line for line in lines(run) if "task_accuracy" in line}


def test_a_run_is_scored_at_each_evaluation_and_trains_as_it_would(on_cpu, monkeypatch, capsys):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda x, *_, **__: figures.append(x))
    write_records("task.jsonl", questions(20))
    train("tiny.toml", "run.dir=plain", "train.steps=7")
    train(
        "tiny.toml",
        "run.dir=run",
        "train.steps=7",
        "train.task=task.jsonl",
        "train.tensorboard=true",
    )
    assert bits("run") == bits("plain") and list(scored("run")) == [5, 7]
    with pytest.warns(UserWarning, match="too long"):
        expected = evaluate(*load_model("run/checkpoint.safetensors"), "task.jsonl")
    for name in "accuracy", "accuracy_norm":
        assert scored("run")[7][f"task_{name}"] == expected[name]
    said = capsys.readouterr().out
    assert "task accuracy {accuracy:.3f} (norm {accuracy_norm:.3f})\n".format(**expected) in said
    assert said.count("more: the prompt is too long") == 1
    assert b"task_accuracy_norm" in next(Path("run/tensorboard").iterdir()).read_bytes()

    compare.main(["plain", "run"])
    assert [len(figure.axes) for figure in figures] == [1, 2, 8]
    drawn = figures[1].axes[1].lines[1].get_xydata().tolist()
    assert drawn == [[step, line["task_accuracy_norm"]] for step, line in scored("run").items()]


def test_a_run_reads_a_task_s_folder_as_evaluate_does(on_cpu, no_plot, capsys):
    Path("task").mkdir()
    write_records("task/a.jsonl", [GOOD]), Path("task/README.md").write_text("About it")
    train("tiny.toml", "run.dir=run", "train.steps=1", "train.task=task")
    assert list(scored("run")) == [1] and "data set: README.md" in capsys.readouterr().out


def test_a_task_needs_no_validation_text(on_cpu, no_plot, capsys):
    keys = "run.dir=run", "data.val_fraction=0", "train.steps=4", "train.eval_every=2"
    train("tiny.toml", *keys, f"train.task={write_records('task.jsonl', [GOOD])}")
    said = capsys.readouterr().out
    assert list(scored("run")) == [2, 4] and said.count("tokens/s, task accuracy") == 2
    assert "not used" not in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "found no file"),
        (b"\n", "holds no questions"),
        (b"plain text", "line 1: expected one JSON object"),
        (json.dumps(GOOD).encode("utf-16"), "Save it as UTF-8"),
        (json.dumps(GOOD | {"prompt": "\u2603"}).encode(), "(U+2603) is not in the vocabulary"),
    ],
)
def test_a_bad_task_is_refused_before_training(on_cpu, no_plot, content, message):
    if content:
        Path("bad.jsonl").write_bytes(content)
    said = refusal("tiny.toml", "run.dir=run", "train.task=bad.jsonl")
    assert said.startswith("xtrain: train.task: ") and message in said and not Path("run").exists()
    train("tiny.toml", "run.dir=run", "train.steps=1")
    before = contents("run")
    assert message in refusal("run", "train.steps=2", "train.task=bad.jsonl")
    assert contents("run") == before


def test_a_run_continues_with_its_task_but_not_with_one_that_it_was_not_given(
    on_cpu, no_plot, monkeypatch
):
    run, other = Path("run").absolute(), write_records("other.jsonl", [GOOD]).absolute()
    train(
        "tiny.toml",
        "run.dir=run",
        "train.steps=1",
        f"train.task={write_records('task.jsonl', [GOOD])}",
    )
    monkeypatch.chdir("..")
    train(run, "train.steps=2")
    config = run / "config.toml"
    config.write_text(config.read_text().replace("task.jsonl", "other.jsonl"))
    assert f"train.task={other}" in refusal(str(run), "train.steps=3")
    train(run, "train.steps=3", f"train.task={other}")
    train(run, "train.steps=4", "train.task=")
    assert list(scored(run)) == [1, 2, 3]


def test_ranks_share_the_questions(on_cpu, ranks):
    keys = (
        "run.dir=run",
        "train.steps=2",
        f"train.task={write_records('task.jsonl', questions(21, 2))}",
    )
    assert succeeds("tiny.toml", *keys, "model.context=32", **ranks(2)).count("task accuracy") == 1
    expected = evaluate(*load_model("run"), "task.jsonl")
    for name in "accuracy", "accuracy_norm":
        assert scored("run")[2][f"task_{name}"] == expected[name]
