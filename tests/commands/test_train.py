"""The training command when all goes well: what it writes, and how a run continues."""

import gc
import os
import shutil
import subprocess
import sys
import tomllib
import tracemalloc
from pathlib import Path

import pytest

from tests.release import batches
from tests.support import runs
from tests.support.runs import TEXT, bits, contents, lines, refusal, succeeds
from xtrain import checkpoint, load_config, nn, optim
from xtrain.config import config_to_toml
from xtrain.data import Split, prepare
from xtrain.run.report import describe
from xtrain.train import main, train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")


class Bigram(nn.Module):
    def __init__(self, config):
        self.table = nn.Embedding(config.vocab_size, config.vocab_size)

    def forward(self, ids):
        return self.table(ids)


def test_a_run_and_the_commands_that_it_suggests(on_each):
    keys = "train.log_every=8", "train.eval_every=12", "train.sample_tokens=9", "train.prompt=The"
    out = succeeds("tiny.toml", "run.dir=it's a $run", *keys)
    run = Path("it's a $run")
    names = {
        "config.toml",
        "metrics.jsonl",
        "checkpoint.safetensors",
        "best.safetensors",
        "loss.png",
    }
    assert {path.name for path in run.glob("[!.]*")} == names
    assert len({(run / name).stat().st_mode for name in names}) == 1
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert [(line["step"], "val_loss" in line) for line in lines(run)] == [
        (8, False), (12, True), (16, False), (20, True)
    ]  # fmt: skip
    assert lines(run)[-1]["loss"] < lines(run)[0]["loss"]
    assert "--- sample at step 20 ---\nThe" in out and "tokens/s" in out

    sample, longer = (runs.words_of(line) for line in out.splitlines()[-2:])
    assert sample[1:] == ["-m", "xtrain.sample", str(run)]
    inside = [*sample[:3], ".", "--tokens=3", "--prompt=The", "compute.device=cpu"]
    assert subprocess.check_output(inside, cwd=run, text=True).startswith("The")
    main(longer[3:])
    assert lines(run)[-1]["step"] == 40
    assert lines(run)[4]["lr"] > 10 * lines(run)[3]["lr"]  # it has a learning rate to go on with


def test_a_log_gets_the_last_loss_of_a_run_without_validation(on_cpu, capsys):
    train("tiny.toml", "run.dir=run", "train.steps=3", "data.val_fraction=0")
    assert f"step 3: loss {lines('run')[-1]['loss']:.3f}," in capsys.readouterr().out


def test_the_presets_are_those_that_a_misspelling_lists(on_cpu):
    names = "gpt2-124m, quickstart, shakespeare-cpu, shakespeare-fast, shakespeare, speedrun"
    assert refusal("runs/gone").endswith(f"expected one of {names}")
    assert refusal("quickstrat").endswith("did you mean quickstart?")
    assert len({config_to_toml(load_config(name)) for name in names.split(", ")}) == 6


def test_what_is_named_in_place_of_a_config_gets_its_own_advice(on_cpu):
    for name in ("notes", "model", "runs", "quickstart"):
        Path(name).mkdir()
    Path("model/config.json").write_text("{}")
    assert "add data.path=notes" in refusal("notes")
    assert "add model.init=model" in refusal("model")
    assert "goes in data.path" in refusal("text.txt")
    assert "expected a config before data.path=notes" in refusal("data.path=notes")
    assert "no config file or run folder" in refusal("runs/mistyped")
    assert "no config file or run folder" in refusal("mistyped.toml")
    assert "train.steps = '0'" in refusal("quickstart", "train.steps=0")  # the preset still wins


def test_sizes_that_the_starting_weights_overrule_are_named(on_cpu, capsys):
    train("tiny.toml", "run.dir=first", "train.steps=1")
    train("tiny.toml", "run.dir=second", "train.steps=1", "model.init=first", "model.layers=3")
    assert capsys.readouterr().out.count("brings its own: model.layers\n") == 1


def test_a_step_too_large_for_a_cpu_is_pointed_out(on_cpu):
    trainer = Trainer(load_config("tiny.toml"))
    assert "TFLOP" not in "".join(describe(trainer))
    trainer.config.train.batch = 1 << 20
    trainer.config.model.context = 32
    assert "slow on a CPU" in "".join(describe(trainer))


def test_runs_that_start_together_get_their_own_folders(on_cpu, monkeypatch):
    monkeypatch.setattr("xtrain.run.folder.time.strftime", lambda layout: "now")
    for _ in range(2):
        main(["tiny.toml", "--train.steps=1"])
    assert sorted(os.listdir("runs")) == ["tiny-now", "tiny-now-2"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_continued_run_has_the_same_bits(precision, on_each, monkeypatch):
    train("tiny.toml", "run.dir=whole", f"compute.precision={precision}")
    train("tiny.toml", "run.dir=parts", f"compute.precision={precision}", "train.steps=10")
    os.rename("parts", "moved")
    with monkeypatch.context() as patch:
        patch.chdir("moved")
        train(".", "train.steps=20")
    assert bits("moved") == bits("whole") and lines("moved") == lines("whole")
    assert bits("moved", "best.safetensors") == bits("whole", "best.safetensors")


def test_a_continued_run_takes_no_more_memory(on_each):
    def peak(*arguments):
        if on_each == "cuda":
            from xtrain.backend.cuda.memory import pool

            gc.collect()
            pool.trim()
            pool.peak = pool.reserved
            train(*arguments)
            return pool.peak
        tracemalloc.start()
        train(*arguments)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    train("tiny.toml", "model.width=256", "train.steps=1")  # imports, caches and workspaces
    fresh = peak("tiny.toml", "run.dir=run", "model.width=256", "train.steps=1")
    weights = os.path.getsize("run/best.safetensors")
    assert peak("run", "train.steps=2") < fresh + weights / 2  # not one more copy of them


def test_the_schedule_keeps_its_length(on_cpu, capsys):
    train("tiny.toml", "run.dir=run", "optim.decay_steps=0", "train.steps=6")
    train("run", "train.steps=9")
    assert [line["lr"] for line in lines("run")[6:]] == [1e-4] * 3
    assert "the learning rate stays at 0.0001" in capsys.readouterr().out


def test_a_finished_run_is_left_as_it_is(on_cpu, capsys):
    train("tiny.toml", "run.dir=run", "train.steps=5")
    before = contents("run")
    train("run")
    assert "already reached train.steps = 5" in capsys.readouterr().out
    for key, message in [
        ("train.steps=4", "already at step 5"),
        ("model.width=32", "model.width cannot change when a run continues: it was 16"),
        ("train.seed=1", "train.seed cannot change"),
        ("optim.name=muon", "optim.name cannot change"),
        ("data.tokenizer=byte", "data.tokenizer cannot change"),
        ("run.dir=other", "run.dir cannot change"),
        ("train.prompt=é train.sample_tokens=1", "train.prompt"),
    ]:
        assert message in refusal("run", *key.split())
    assert contents("run") == before


def test_keys_that_may_change(on_cpu):
    train("tiny.toml", "run.dir=run", "train.steps=2")
    keys = "train.steps=4", "train.batch=6", "optim.lr=1e-3", "model.dropout=0", "run.dir=./run/"
    trainer = train("run", *keys)
    assert (trainer.steps, trainer.config.train.batch) == (4, 6)
    assert load_config("run/config.toml") == trainer.config


def test_a_config_edited_by_hand(on_cpu):
    train("tiny.toml", "run.dir=run", "train.steps=2")
    path = Path("run/config.toml")
    edited = "# my note\n" + path.read_text("utf-8").replace("\nsteps = 2\n", "\nsteps = 1e1\n")
    path.write_text(edited, "utf-8-sig", newline="\r\n")
    assert train("run").steps == 10 and "# my note" in path.read_text("utf-8")
    path.write_text(edited.replace("layers = 1", "layers = 1000"), "utf-8")
    assert "model.layers cannot change" in refusal("run")
    path.write_text("[train", "utf-8")
    assert "config.toml is not valid TOML" in refusal("run")
    path.unlink()  # the checkpoint has a copy
    assert train("run", "train.steps=11").steps == 11 and path.exists()


def test_a_run_continues_on_other_text(on_cpu, capsys):
    train("tiny.toml", "run.dir=run", "train.steps=15")
    best = checkpoint.load(Path("run/best.safetensors")).val_loss
    Path("text.txt").unlink()
    assert "data.path: found no file" in refusal("run", "train.steps=16")
    Path("new.txt").write_text("".join(sorted(set(TEXT))) * 20)
    train("run", "train.steps=16", "data.path=new.txt")
    assert "the corpus is not the one" in capsys.readouterr().out
    assert checkpoint.load(Path("run/best.safetensors")).val_loss > best  # the old is no measure
    assert train("run", "train.steps=17").steps == 17


def test_globs_tokenizers_and_starting_weights_are_found_from_elsewhere(on_cpu, monkeypatch):
    first = train("tiny.toml", "run.dir=first", "train.steps=1")
    Path("tokenizer.json").write_text(first.corpus.tokenizer.to_json(), "utf-8")
    keys = "data.path=*.txt", "data.tokenizer=tokenizer.json", "model.init=first", "train.steps=2"
    train("tiny.toml", "run.dir=run", *keys)
    expected = bits("run")
    train("run", *keys)  # the same words again change nothing
    os.rename("run/checkpoint.safetensors", "run/.unsaved")  # as if killed before the first save
    monkeypatch.chdir("run")
    train(".")
    assert bits(".") == expected


def test_a_run_inside_its_corpus_is_not_part_of_it(on_cpu, capsys):
    train("tiny.toml", "data.path=.", "run.dir=runs/a", "train.steps=1")
    assert train("runs/a", "train.steps=2").steps == 2
    assert "the corpus is not" not in capsys.readouterr().out
    assert "is the data's folder" in refusal("tiny.toml", "data.path=.", "run.dir=.")


def test_a_run_moves_between_a_gpu_and_a_cpu(on_cpu, cuda):
    keys = "model.context=4", "train.eval_tokens=8", "train.steps=3"
    train("tiny.toml", "run.dir=whole", *keys)
    train("tiny.toml", "run.dir=run", *keys, "train.steps=1")
    assert train("run", "train.steps=2", "compute.device=cuda").settings.device == "cuda"
    train("run", "train.steps=3", "compute.device=cpu")
    for key in ("loss", "grad_norm"):
        found, expected = ([line[key] for line in lines(run)] for run in ("run", "whole"))
        assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("part", ["model", "optimizer", "corpus"])
def test_a_custom_part_is_never_swapped_for_ours(part, on_cpu):
    corpus = prepare(load_config("tiny.toml").data, 16)
    parts = {part: {"model": Bigram, "optimizer": optim.Muon, "corpus": corpus}[part]}
    train("tiny.toml", "run.dir=whole", "train.steps=4", **parts)
    train("tiny.toml", "run.dir=run", "train.steps=2", **parts)
    assert f"custom {part}. Continue it from Python" in refusal("run", "train.steps=4")
    train("run", "train.steps=4", **parts)
    assert bits("run") == bits("whole")
    os.remove("run/checkpoint.safetensors")
    os.remove("whole/.origin.json")
    assert f"custom {part}" in refusal("run") and f"custom {part}" in refusal("whole")
    if part == "model":
        assert "holds a custom model" in refusal("tiny.toml", "model.init=whole")


def test_accumulation_changes_only_rounding(on_each):
    for micro_batches in (1, 3, 4):
        keys = f"run.dir={micro_batches}", f"train.accumulate={micro_batches}"
        train("tiny.toml", *keys, "train.steps=3")
    for micro_batches in "34":
        assert lines(micro_batches) == [pytest.approx(line, rel=1e-5) for line in lines("1")]


def test_evaluation_has_no_dropout(on_each):
    trainer = train("tiny.toml", "run.dir=run", "model.dropout=0.5", "train.steps=3")
    without = train("run", "model.dropout=0")
    assert trainer.evaluate() == trainer.evaluate()
    assert trainer.evaluate()["val_loss"] == lines("run")[-1]["val_loss"]
    assert without.evaluate() == pytest.approx(trainer.evaluate(), rel=1e-6)


def test_the_best_weights_are_those_of_the_lowest_validation_loss(on_cpu):
    train("tiny.toml", "run.dir=run", "train.steps=10")
    train("run", "train.steps=20", "optim.lr=3", "optim.min_lr=3")
    best = checkpoint.load(Path("run/best.safetensors"))
    lowest = min((line["val_loss"], line["step"]) for line in lines("run") if "val_loss" in line)
    assert (best.val_loss, best.step) == lowest and best.step == 10 and not best.optimizer


def test_without_validation(on_cpu):
    train("tiny.toml", "run.dir=run", "data.val_fraction=0", "train.steps=1")
    assert "val_loss" not in lines("run")[0] and not Path("run/best.safetensors").exists()


def test_samples_along_the_way_change_no_bit(on_each, capsys):
    train("tiny.toml", "run.dir=quiet")
    train("tiny.toml", "run.dir=run", "train.sample_every=5", "train.sample_tokens=4")
    headings = [line for line in capsys.readouterr().out.splitlines() if "--- sample" in line]
    assert headings == [f"--- sample at step {step} ---" for step in (5, 10, 15, 20)]
    assert bits("run") == bits("quiet")


def test_tensorboard_events_hold_the_metrics(on_cpu, monkeypatch):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    train("tiny.toml", "run.dir=run", "train.tensorboard=true", "train.steps=6")
    (file,) = Path("run/tensorboard").iterdir()
    rest, found = file.read_bytes(), {}
    while rest:  # a record is a length, a checksum, an event and a checksum
        end = 12 + int.from_bytes(rest[:8], "little")
        event, rest = events.Event.FromString(rest[12:end]), rest[end + 4 :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    for line in lines("run"):
        for key in line.keys() - {"step", "batch"}:
            assert found[key, line["step"]] == pytest.approx(line[key])
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert "pip install tensorboardX" in refusal("tiny.toml", "train.tensorboard=true")
    assert not Path("runs").exists()


def test_a_users_text_stays_text(on_cpu):
    text = '"\\n$x^{$ """ [run]\n# \'é\' \x7f'
    keys = "data.tokenizer=byte", "train.sample_tokens=1", "train.steps=1", f"train.prompt={text}"
    train("tiny.toml", "run.dir=run", *keys)
    assert tomllib.loads(Path("run/config.toml").read_text("utf-8"))["train"]["prompt"] == text
    assert train("run", "train.steps=2").config.train.prompt == text


def test_a_run_keeps_its_place_in_the_epoch_when_its_batch_changes(on_cpu, no_plot, monkeypatch):
    taken, draw = [], Split.batch

    def noting(split, seed, step, batch, context):
        taken.extend(range(step * batch, (step + 1) * batch))
        return draw(split, seed, step, batch, context)

    monkeypatch.setattr(Split, "batch", noting)
    train("tiny.toml", "run.dir=run", "train.steps=3", "train.batch=4")
    train("run", "train.steps=5", "train.batch=2")
    train("run", "train.steps=6")
    train("run", "train.steps=7", "train.batch=5")  # whose batches start at multiples of 5
    assert taken == [*range(18), *range(20, 25)]


def test_a_profile_writes_nothing(on_cpu, capsys):
    train("tiny.toml", "train.profile=true")
    assert "matmul" in capsys.readouterr().out and not Path("runs").exists()


def test_a_run_of_format_1_opens_and_continues(on_each, monkeypatch):
    """Never make this folder again: it stands for the runs that users have."""
    shutil.copytree(runs.ROOT / "tests/fixtures/run-format-1", "old")
    recorded, keys = lines("old"), ["data.path=text.txt", f"compute.device={on_each}"]
    trainer = train("old", *keys)
    assert trainer.steps == 20
    assert trainer.evaluate()["val_loss"] == pytest.approx(recorded[-1]["val_loss"], abs=1e-5)
    batches.feed(monkeypatch)
    train("old", "train.steps=30", "model.dropout=0")  # that release drew other masks
    assert lines("old")[:-1] == recorded
    # As the release that made the folder went on, which needs the optimizer's state to be right.
    assert lines("old")[-1]["val_loss"] == pytest.approx(3.004116, abs=1e-4)
