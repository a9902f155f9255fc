"""`xtrain compare`."""

import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from matplotlib.figure import Figure
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.support.runs import ROOT, contents, lines, posix, refusal
from xtrain.compare import main
from xtrain.config import Config, apply_overrides, config_to_toml
from xtrain.diagnostics import compare, curves
from xtrain.train import train

pytestmark = pytest.mark.usefixtures("on_cpu", "no_plot")


def written(name, *keys, losses=(3.0, 2.0), **more):
    """A run of 20 steps of 4 × 8 tokens that has not saved, with a line every ten steps."""
    keys = "train.steps=20", "train.batch=4", "model.context=8", f"run.dir={name}", *keys
    Path(name).mkdir()
    Path(name, "config.toml").write_text(config_to_toml(apply_overrides(Config(), keys)), "utf-8")
    with Path(name, "metrics.jsonl").open("w") as file:
        for n, loss in enumerate(losses, 1):
            line = dict(step=10 * n, loss=loss - 0.5, tokens_per_s=320.0, seconds=n + 7.0)
            line |= dict(val_loss=loss, val_bits_per_byte=loss * 2)
            print(json.dumps(line | {key: x[n - 1] for key, x in more.items()}), file=file)
    return name


def shown(*names):
    """The rows of the two tables, by their first cell, and the notes."""
    keys, results, *notes = compare.tables(compare.read_groups(names)).split("\n\n")
    tables = []
    for table in keys, results:
        (_, *head), *rows = (re.split(r"(?<=\S)  +|^   +", row) for row in table.split("\n"))
        tables.append({row[0].strip(): dict(zip(head, row[1:], strict=True)) for row in rows})
    return *tables, "".join(notes)


def panels(*names):
    """The axes of the picture that compares these runs."""
    with mock.patch.object(Figure, "savefig", autospec=True) as savefig:
        curves.draw(compare.read_groups(names), Path("panels.png"))
    Path("panels.png").unlink()
    return savefig.call_args.args[0].axes


def test_seeds_are_a_mean_and_a_range():
    names = [
        written(f"a{n}", f"train.seed={n}", losses=(2, x)) for n, x in enumerate([1, 1.5, 3.5])
    ]
    names.append(written("b", "optim.lr=0.5"))
    keys, results, notes = shown(*names, "./b")
    assert keys == {
        "a0 (3 seeds)": {"optim.lr": "0.001", "train.seed": "0, 1, 2"},
        "b": {"optim.lr": "0.5", "train.seed": "0"},
    }
    assert results["a0 (3 seeds)"] == {
        "steps": "20", "tokens": "640", "loss": "1.5000", "val loss": "2.0000",
        "best val loss": "1.5000", "bits/byte": "4.0000", "tokens/s": "320", "seconds": "9.0",
        "rank": "1",
    }  # fmt: skip
    assert (results["lowest"]["val loss"], results["highest"]["val loss"]) == ("1.0000", "3.5000")
    assert notes == "note: a0 (3 seeds) is the mean of a0, a1, a2"
    by_tokens, by_time, *_ = panels(*names)
    assert by_tokens.lines[0].get_xydata().tolist() == [[320, 2], [640, 2]]
    assert by_time.lines[1].get_xydata().tolist() == [[8, 3], [9, 2]]
    (band,) = by_tokens.collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 640} == {1, 3.5}


def test_an_equal_seed_or_an_unfinished_one_stays_out_of_the_mean():
    names = [written("a"), written("b", "train.seed=1"), written("edited")]
    names += [written("slow", "train.seed=2"), written("new", "train.seed=3", losses=())]
    torn = Path("slow/metrics.jsonl")
    torn.write_bytes(b"\xef\xbb\xbf" + torn.read_bytes()[:-9].replace(b"\n", b"\r\n"))
    _, results, notes = shown(*names)
    assert list(results) == ["a (2 seeds)", "lowest", "highest", "edited", "slow", "new"]
    assert (results["slow"]["val loss"], results["new"]["val loss"]) == ("3.0000", "-")
    assert "slow is unfinished, at step 10 of 20" in notes and "new is unfinished" in notes
    assert "slow: 1 of the lines of metrics.jsonl cannot be read" in notes
    assert len(panels(*names)[0].lines) == 3


def test_an_edit_of_the_models_file_is_a_difference():
    with safe_open(ROOT / "tests/fixtures/run-format-1/best.safetensors", "numpy") as file:
        facts = file.metadata()
    for seed, name in enumerate("abc"):
        sources = json.dumps({"mine.py": ("f" if name == "c" else "0") * 64})
        run = written(name, f"train.seed={seed}")
        save_file({}, f"{run}/best.safetensors", facts | {"sources": sources})
    assert shown(*"abc")[0] == {
        "a (2 seeds)": {"train.seed": "0, 1", "source": '"00000000"'},
        "c": {"train.seed": "2", "source": '"ffffffff"'},
    }


def test_nested_tables_and_lists_are_keys():
    options = [{"gate": {"size": 1, "on": True}, "taps": [1, 2]}, {"gate": {"size": 1, "on": 1}}]
    runs = [
        compare.Record(name, dict(compare.flatten({"model": {"options": x}})), [], "", "")
        for name, x in zip("ab", options, strict=True)
    ]
    table = compare.key_table([runs[:1], runs[1:]])
    assert [row.split(maxsplit=2) for row in table.split("\n")] == [
        ["model.options.gate.on", "model.options.taps"], ["a", "true", "[1, 2]"], ["b", "1", "-"],
    ]  # fmt: skip


def test_a_run_of_the_first_release_beside_its_continuation(monkeypatch):
    for name in "old", "more":
        shutil.copytree(ROOT / "tests/fixtures/run-format-1", name)
    train("more", "data.path=text.txt", "train.steps=22", "compute.device=cpu")

    class HeaderOnly:
        def __init__(self, *arguments):
            self.metadata = safe_open(*arguments).metadata

        __enter__, __exit__ = lambda self: self, lambda *_: None

    monkeypatch.setattr("safetensors.safe_open", HeaderOnly)
    before = contents(".")
    keys, results, notes = shown("old", "more")
    assert list(keys) == ["data.path", "train.steps", "compute.device"]
    assert (results["old"]["val loss"], results["old"]["best val loss"]) == ("3.0553", "3.0536")
    assert results["more"]["val loss"] == f"{lines('more')[-1]['val_loss']:.4f}"
    assert results["more"]["tokens"] == "1,408" and "tokenizers" not in notes
    assert contents(".") == before


def test_different_tokenizers_go_by_bits_per_byte():
    train("tiny.toml", "train.steps=2", "run.dir=a")
    Path("text.txt").write_text("é" * 9 + Path("text.txt").read_text("utf-8") + "ñ", "utf-8")
    train("tiny.toml", "train.steps=2", "run.dir=b")  # the same keys, and other characters
    _, results, notes = shown("a", "b")
    assert "the tokenizers differ" in notes and "val loss" not in results["a"]
    bits = lines("b")[-1]["val_bits_per_byte"]
    assert results["b"]["best bits/byte"] == f"{bits:.4f}"
    by_tokens, _ = panels("a", "b")
    assert by_tokens.lines[1].get_ydata().tolist() == [bits]
    assert "the tokenizers differ" in shown(written("c"), written("d", "data.tokenizer=byte"))[2]


def ranks(*names):
    return [row.get("rank") for row in shown(*names)[1].values()]


def test_only_finished_runs_that_measured_the_same_are_ranked():
    written("worse", losses=(1, 2.5)), written("better", "optim.lr=0.5")
    written("early", "optim.lr=0.1", losses=(1,)), written("text", "data.path=other.txt")
    written("bytes", "data.tokenizer=byte", losses=(1, 1), val_bits_per_byte=(9, 9))
    assert ranks("worse", "early", "better") == ["2", "-", "1"]
    assert ranks("bytes", "worse") == ["2", "1"]
    assert ranks("worse", "better", "text") == [None] * 3


def test_a_diverged_run_is_called_so_until_it_goes_on():
    train("tiny.toml", "train.steps=2", "run.dir=a")
    assert "diverged" in refusal("a", "train.steps=5", "optim.lr=1e30")
    written("rose", "model.vocab_size=64", losses=(3, 50))
    written("fell", "model.vocab_size=64", "train.seed=1", losses=(90, 50))
    assert ranks("a", "rose", "fell") == ["diverged", "diverged", "-"]
    assert "a diverged" in shown("a")[2] and "unfinished" not in shown("a")[2]
    train("a", "optim.lr=0.01")
    assert "diverged" not in shown("a")[2]


def test_no_validation():
    none = dict(val_loss=[None] * 2, val_bits_per_byte=[None] * 2)
    _, results, notes = shown(written("a", **none), written("b", "data.val_fraction=0.2"))
    assert (results["a"]["loss"], results["a"]["val loss"]) == ("1.5000", "-")
    assert "a has no validation" in notes and "may not have been validated on the same" in notes
    by_tokens, _ = panels("a", written("c", "data.tokenizer=byte", **none))
    assert by_tokens.get_ylabel() == "training loss, of different tokenizers"


def test_a_batch_that_changed():
    plain = dict(losses=[2] * 6, val_loss=[None] * 6)
    written("recorded", **plain, batch=[2, 2, 2, 2, 4, 4], tokens_per_s=[160] * 4 + [320] * 2)
    written("unrecorded", **plain)
    _, results, _ = shown("recorded", "unrecorded")
    assert results["recorded"]["tokens"] == "1,280"
    assert results["unrecorded"]["tokens"] == "1,920"


@posix
def test_odd_names_are_drawn_as_they_are():
    names = [written("_cost $x^$ <é>"), written(r"$\nosuch$", "train.prompt=\x1b[2J")]
    main([names[0], "--picture", "odd.svg", names[1]])
    picture = Path("odd.svg").read_text("utf-8")
    assert "_cost $x^$ &lt;é&gt;" in picture and r"$\nosuch$" in picture
    assert "\x1b" not in compare.tables(compare.read_groups(names))


@pytest.mark.parametrize("name", ["compare.png", "mine.PDF"])
def test_only_its_own_picture_is_written_over(name, capsys):
    arguments = [written("a"), written("b")] + ["--picture", name] * (name != "compare.png")
    main(arguments)
    main(arguments)
    Figure().savefig(name)
    theirs, _ = Path(name).read_bytes(), capsys.readouterr()
    assert "compare did not draw it" in refusal(*arguments, main=main)
    assert Path(name).read_bytes() == theirs and "No key differs" in capsys.readouterr().out


def test_the_tables_need_no_matplotlib(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    main([written("a"), written("b")])
    out = capsys.readouterr().out
    assert "2.0000" in out and "pip install matplotlib" in out


def test_mistakes_are_named():
    assert "nowhere is not a run folder" in refusal(written("a"), "nowhere", main=main)
    assert "text.txt is not a run folder" in refusal("a", "text.txt", main=main)
    assert ".png, .svg or .pdf" in refusal("a", "--picture", "a/config.toml", main=main)
    Path(written("b"), "config.toml").write_text("[train]\nstepz = 1")
    assert "cannot compare b: unknown key 'train.stepz'" in refusal("a", "b", main=main)


def test_parts_from_python_may_differ_unseen():
    runs = sum(compare.read_groups([written("a"), written("b", "train.seed=1")]), [])
    runs[0].keys[compare.CUSTOM] = ["loss", "schedule"]
    assert "note: each" not in compare.tables([[run] for run in runs])
    runs[1].keys[compare.CUSTOM] = ["schedule"]
    assert "another schedule from Python" in compare.tables([[run] for run in runs])
