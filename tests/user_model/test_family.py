"""A class that `model.family` names: with every command, and never from a stranger's folder."""

import json
import os
import re
import shlex
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support import runs
from tests.support.decoding import cached_logits
from tests.support.helpers import assert_close, assert_same_bits, toy_config, toy_corpus
from tests.support.runs import bits, lines, refusal
from xtrain import Config, XtrainError, backend, checkpoint, cli, load_config, nn, no_grad, tensor
from xtrain.config import ModelConfig, apply_overrides, config_to_toml
from xtrain.export import export
from xtrain.generate import generate_ids
from xtrain.models import build_model
from xtrain.pretrained import load_model
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")
SOURCE = """
import pathlib
from xtrain import nn, ops, tensor
from xtrain.models import Llama

pathlib.Path("imported").touch()

class Mine(nn.Module):
    def __init__(self, config):
        size = config.options.get("size", 8)
        self.table = nn.Embedding(config.vocab_size, size)
        self.places = nn.Embedding(config.context, size)
        self.fixed = tensor(nn.normal((size,), 1.0))
        self.head = nn.Linear(size, config.vocab_size)
        self.options = config.options

    def forward(self, ids):
        x = self.table(ids) + self.places.weight[: ids.shape[1]] + self.fixed
        return self.head(x) * self.options.get("gain", 1)

class Cached(Mine):
    calls = []

    def forward(self, ids, *, cache=None):
        self.calls.append(ids.shape[1])
        x = self.table(ids)
        q = k = v = x.reshape(*ids.shape, 1, -1) * 50
        if cache:
            k, v = cache.extend(self, k, v)
        y = ops.attention(q, k, v, positions=cache and cache.positions)
        return self.head(y.reshape(x.shape))

class Doubled(Llama):
    def forward(self, ids):
        return 2 * super().forward(ids)

class Same(Llama):
    pass
"""
MINE, START = "model.family=mine.py:Mine", ("tiny.toml", "train.steps=2")


@pytest.fixture(autouse=True)
def place(on_cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    Path("mine.py").write_text(SOURCE)
    yield
    for name in ("helper", "parts", "parts.net"):
        sys.modules.pop(name, None)


@pytest.fixture
def xtrain(monkeypatch, capsys):
    def command(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["xtrain", *words])
        with backend.use(device="cpu"):
            cli.main()
        return capsys.readouterr().out

    return command


def val_loss(model, trainer):
    inputs, targets = trainer.corpus.val.windows(16, 0)
    logits = model(tensor(inputs)).numpy().astype(float)[..., : trainer.corpus.tokenizer.vocab_size]
    chosen = np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return (np.log(np.exp(logits).sum(-1)) - chosen)[targets >= 0].mean()


@pytest.mark.parametrize("family", ["mine.py:Mine", "parts.net:Mine", "mine.py:Doubled"])
def test_every_command(family, xtrain):
    Path("parts").mkdir()
    shutil.copy("mine.py", "parts/net.py")
    keys = ["tiny.toml", f"model.family={family}", "train.seed=5", "train.sample_tokens=3"]
    keys += ["model.options.size=12", "model.options.gain=2"] * ("Mine" in family)
    assert "--- sample at step 6" in xtrain("train", *keys, "run.dir=whole", "train.steps=6")
    train(*keys, "run.dir=run", "train.steps=3")
    home = Path.cwd()
    os.chdir(home.parent)
    trainer = train(home / "run", "train.steps=6")
    os.chdir(home)
    assert bits("run") == bits("whole")
    model, _ = load_model("run/checkpoint.safetensors")
    assert val_loss(model, trainer) == pytest.approx(lines("run")[-1]["val_loss"], rel=1e-5)
    assert len(xtrain("sample", "run", "--prompt=the", "--tokens=30")) == 33
    assert 2 < json.loads(xtrain("evaluate", "run", "text.txt", "--json"))["loss"] < 4

    tuned = train(*START, "model.init=run", "run.dir=tuned", "model.context=8", "optim.lr=0")
    assert_same_bits(tuned.model.state_dict(), load_model("run")[0].state_dict())
    shutil.rmtree("run")
    assert type(train("tuned", "train.steps=3").model).__name__ == family.split(":")[1]


def test_two_ranks_follow_one(ranks):
    keys = "tiny.toml", MINE, "model.options.size=4", "train.steps=4"
    train(*keys, "run.dir=one")
    train(*keys, "run.dir=two", "train.steps=2")
    runs.succeeds("two", "train.steps=4", **ranks(2))
    assert lines("two")[-1] == pytest.approx(lines("one")[-1], abs=1e-5)


def test_a_class_that_takes_a_cache_is_sampled_with_it(device):
    model = build_model(ModelConfig(family="mine.py:Cached", vocab_size=8, context=8))
    ids = [3, 1, 4, 1, 5, 2]
    with no_grad():
        whole, predict = model(tensor([ids])).numpy()[0, 2:], cached_logits(model, 8)
        assert_close([predict(ids[:end]) for end in range(3, 7)], whole, 1e-5)
    sampled = generate_ids(model, ids, tokens=2)  # which probes the model
    model.calls.clear()
    # For a graph the prompt is padded, and a decode step reads its last token.
    expected = [8, 1, 1] if backend.current().graph else [6, 1]
    assert len(list(sampled)) == 2 and model.calls == expected


def test_stock_keys_neither_block_nor_size_it():
    keys = "model.width=8191", "model.layers=1000", "model.kv_heads=3", "model.experts=1"
    assert train(*START, MINE, *keys).memory.peak < 1 << 24
    assert len(load_model(next(Path("runs").iterdir()))[0].parameters()) == 4


def test_a_subclass_starts_from_stock_weights():
    stock = train(*START, "model.family=llama", "run.dir=stock")
    mine = Trainer(load_config("tiny.toml", ["model.init=stock", "model.family=mine.py:Same"]))
    assert type(mine.model).__name__ == "Same" and mine.evaluate() == stock.evaluate()


def test_a_trainer_alone_loads_model_init():
    first = train(*START, "run.dir=run")
    trainer = Trainer(load_config("tiny.toml", ["model.init=run", "model.width=64"]))
    assert_same_bits(trainer.model.state_dict(), first.model.state_dict())
    with pytest.raises(XtrainError, match="there is no folder"):
        Trainer(load_config("tiny.toml", ["model.init=./nowhere"]))


def test_a_model_from_python_is_opened_by_naming_its_class(xtrain):
    train(*START, "run.dir=run", model=lambda c: build_model(ModelConfig(**same_sizes(c))))
    with pytest.raises(SystemExit, match="model.family=file.py:Class"):
        xtrain("sample", "run")
    assert xtrain("sample", "run", MINE, "--tokens=3")
    train("run", MINE, "train.steps=3", "optim.lr=10", "optim.min_lr=10")
    assert checkpoint.load(Path("run/best.safetensors"), own_model=True).step == 2
    assert xtrain("sample", "run", "--tokens=3")


def same_sizes(config):
    return dict(family="mine.py:Mine", vocab_size=config.vocab_size, context=config.context)


@pytest.mark.parametrize("change", ["", "eps", "forward", "tie", "class"])
def test_a_stock_model_that_python_only_froze_is_sampled_and_exported(change):
    def build(config):
        model = build_model(config)
        model.token_embedding.weight.requires_grad = False
        block = model.blocks[0]
        if change == "eps":
            block.mlp_norm.eps = 0.1
        if change == "forward":
            block.mlp.forward = lambda x: x
        if change == "tie":
            block.mlp_norm.weight = block.attention_norm.weight
        if change == "class":
            block.dropout.__class__ = type("Other", (nn.Dropout,), {})
        return model

    trainer = train(*START, "run.dir=run", model=build)
    assert "custom model" in refusal("run", "train.steps=3")
    if change:
        with pytest.raises(XtrainError, match="custom model"):
            load_model("run")
    else:
        export("run", "out")
        assert val_loss(load_model("out")[0], trainer) == pytest.approx(
            lines("run")[-1]["val_loss"]
        )


@pytest.mark.parametrize("edited", ["mine.py", "helper.py"])
def test_a_changed_source_is_said(edited, xtrain, recwarn):
    Path("helper.py").write_text("def unused(): pass\n")
    Path("mine.py").write_text(SOURCE + "from helper import unused\n")
    assert xtrain("train", *START, MINE, "run.dir=run").count(", sha256 ") == 2
    load_model("run")
    assert "has changed" not in xtrain("train", "run", "train.steps=3") and not recwarn.list
    Path(edited).write_text(Path(edited).read_text() + "# edited\n")
    del sys.modules["helper"]  # as in a new process
    with pytest.warns(UserWarning, match=f"source has changed.*{edited}$"):
        load_model("run")
    assert "source has changed" in xtrain("train", *START, "model.init=run")
    assert re.search(f"source has changed.*{edited}\n", xtrain("train", "run", "train.steps=4"))
    assert "has changed" not in xtrain("train", "run", "train.steps=5")


def test_weights_that_an_edit_has_left_behind():
    train(*START, MINE, "run.dir=run")
    Path("mine.py").write_text(SOURCE.replace('"size", 8', '"size", 9'))
    assert re.search("do not fit .* table.weight.* source has changed", refusal("run"))


def test_a_class_that_python_went_on_to_change_is_not_taken_for_the_model():
    train(*START, MINE, "run.dir=run", model=build_model)
    train("run", "train.steps=3", model=build_model)
    with pytest.raises(XtrainError, match="custom model"):
        load_model("run")


def test_a_class_may_move(recwarn):
    train(*START, MINE, "run.dir=run")
    os.rename("mine.py", "moved.py")
    assert "cannot read" in refusal("run", "train.steps=3")
    train("run", "model.family=moved.py:Mine")
    assert load_model("run") and train("run", "train.steps=3") and not recwarn.list
    assert "model.family cannot change" in refusal("run", "model.family=llama")
    assert "model.options cannot change" in refusal("run", "model.options.size=3")


# ---- A folder from elsewhere ----


def arrive(how, monkeypatch):
    """Make a folder that its user has named no class for, and give its name."""
    if how == "moved":
        return shutil.move("run", "other")
    if how == "another user":
        monkeypatch.setenv("XTRAIN_STATE", "their state")
        return "run"
    shutil.copytree("run", "other")
    if how == "replaced":
        shutil.rmtree("run")
        return shutil.copytree("other", "run")
    if how == "unpacked over":
        return shutil.copytree("other", "run", dirs_exist_ok=True)
    if how == "hard links":
        return shutil.copytree("run", "linked", copy_function=os.link)
    if how == "with the state":
        shutil.copytree(os.environ["XTRAIN_STATE"], "other", dirs_exist_ok=True)
    return "other"


@pytest.mark.parametrize(
    "how",
    [
        "copied",
        "moved",
        "replaced",
        "unpacked over",
        "hard links",
        "with the state",
        "another user",
    ],
)
def test_a_folder_from_elsewhere_runs_no_code(how, xtrain, monkeypatch):
    train(*START, MINE, "run.dir=run")
    os.remove("imported")
    run = arrive(how, monkeypatch)
    bare = shutil.copy(f"{run}/best.safetensors", ".")
    for words in [
        ["sample", bare],
        ["evaluate", run, "text.txt"],
        ["train", *START, f"model.init={run}"],
        ["train", *START, f"model.init={bare}"],
        ["train", f"{run}/config.toml", "run.dir=new"],
        ["train", run, "data.path=text.txt"],
        ["sample", run],
    ]:
        with pytest.raises(SystemExit, match="have not named") as stopped:
            xtrain(*words)
    with pytest.raises(XtrainError):
        export(run, "out")
    assert not Path("imported").exists() and not Path("out").exists()

    (override,) = shlex.split(stopped.value.code.rpartition("command: ")[2])
    assert xtrain("sample", run, override, "--tokens=2")
    assert xtrain("evaluate", bare, "text.txt", override)
    train(run, override, "data.path=text.txt")
    assert xtrain("sample", run, "--tokens=2")


@pytest.mark.parametrize("family", ["gpt2", "mine.py:Mine"])
def test_no_file_in_your_own_run_can_name_another_class(family):
    Path("theirs.py").write_text(SOURCE.replace("imported", "theirs ran"))
    theirs = f"model.family={Path('theirs.py').absolute()}:Mine"
    config = apply_overrides(
        train(*START, f"model.family={family}", "run.dir=run").config, [theirs]
    )
    saved = checkpoint.load(Path("run/best.safetensors"))
    saved.config = config
    checkpoint.save(Path("run/best.safetensors"), saved)
    Path("run/config.toml").write_text(config_to_toml(config))
    os.remove("run/checkpoint.safetensors")
    assert "have not named" in refusal("run")
    with pytest.raises(XtrainError, match="have not named"):
        load_model("run")
    with pytest.raises(XtrainError, match="have not named"):
        train("run", model=build_model)
    with pytest.raises(XtrainError, match="have not named"):
        train(*START, "model.init=run", model=build_model)
    assert not Path("theirs ran").exists()


def test_code_inside_a_run_is_allowed_only_as_it_was_named():
    train(*START, MINE, "run.dir=run")
    shutil.copy("mine.py", "run")
    train("run", "model.family=run/mine.py:Mine")
    load_model("run")
    Path("run/mine.py").write_text(SOURCE + "# replaced")
    with pytest.raises(XtrainError, match="have not named"):
        load_model("run")


def test_a_run_goes_on_where_no_state_can_be_kept(xtrain, monkeypatch):
    monkeypatch.setenv("XTRAIN_STATE", "text.txt")
    assert "must be named for each use" in xtrain("train", *START, MINE, "run.dir=run")
    assert xtrain("sample", "run", MINE, "--tokens=2")


# ---- Mistakes ----


def with_forward(line):
    Path("mine.py").write_text(f"{SOURCE}class Bad(Mine):\n def forward(self, ids):\n  {line}\n")
    return "model.family=mine.py:Bad"


@pytest.mark.parametrize(
    "keys, message",
    [
        ("model.family=nine.py:Mine", r"cannot read .*nine\.py: No such file"),
        ("model.family=mine.py:Nine", "has no class Nine. It defines Mine, Cached"),
        ("model.family=mine.py", "file.py:Class"),
        ("model.family=lama", '"gpt2", "llama"'),
        ("model.family=no.such:Class", "there is no module no "),
        ("model.family=xtrain.nn:Module", r"expected __init__\(self, config\)"),
        ("model.family=copy:copy", "is a .*ModelConfig: expected an xtrain.nn.Module"),
        (f"{MINE} model.options.sise=3", "nothing reads model.options.sise: .* gain, size"),
        ("model.options.size=3", "nothing reads model.options.size"),
        ("model.options.size=[a,b]", "model.options.size: .* is not a TOML value"),
        ("return self.options['depth']", "reads model.options.depth, which is not set"),
        ("return self.table(ids)", r"shape \(4, 16, 8\) .* \(4, 16, config.vocab_size\)"),
        ("return super().forward(ids)[:, -1]", r"forward returned float32 of shape \(4, 64\)"),
        ("return super().forward(ids), None", "forward returned a tuple"),
        ("super().forward(ids)", "forward returned a NoneType"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(keys, message):
    keys = keys.split() if keys.startswith("model.") else [with_forward(keys)]
    said = refusal(*START, "run.dir=run", *keys)
    assert re.search(message, said) and "\n" not in said and not Path("run").exists()


@pytest.mark.parametrize("where", ["import", "package", "forward"])
@pytest.mark.parametrize(
    "line, kind",
    [("open('no')", OSError), ("1 / 0", ZeroDivisionError), ("import no", ImportError)],
)
def test_the_users_own_exception_keeps_its_traceback(where, line, kind, xtrain):
    key = with_forward(line)
    if where != "forward":
        Path("helper.py").write_text(line)
        key = "model.family=helper.py:Bad" if where == "import" else "model.family=helper:Bad"
    with pytest.raises(kind) as caught:
        xtrain("train", *START, "run.dir=run", key)
    assert traceback.extract_tb(caught.tb)[-1].line == line and not Path("run").exists()


# ---- Options ----


@pytest.mark.parametrize(
    "typed, value",
    [
        ("3", 3),
        ("1e-3", 1e-3),
        (".5", 0.5),
        ("False", False),
        ("true", True),
        ("relu", "relu"),
        ('"3"', "3"),
        ('"False"', "False"),
        ("nan", float("nan")),
        ("2030-01-02", "2030-01-02"),
        ('[0.5, "a", [1]]', [0.5, "a", [1]]),
        ("{a = 1.5}", {"a": 1.5}),
    ],
)
def test_an_option_keeps_its_type(typed, value):
    Path("a.toml").write_text(
        f"[model.options]\r\nx = {typed} # why\r\n[run]\ndir=1.10", "utf-8-sig"
    )
    config = load_config("a.toml")
    Path("b.toml").write_text(config_to_toml(config))
    overridden = apply_overrides(Config(), [f"model.options.x={typed}"])
    for found in (config, load_config("b.toml"), overridden):
        assert repr(found.model.options["x"]) == repr(value)
    assert config.run.dir == "1.10"


def test_options_are_laid_over_each_other():
    first = Config(model=ModelConfig(options={"a": {"b": 1}, "c": (1, 2)}))
    second = apply_overrides(first, ["model.options.a.d=2"])
    assert second.model.options == {"a": {"b": 1, "d": 2}, "c": [1, 2]}
    assert first.model.options["a"] == {"b": 1}
    for bad in ({"a": None}, {"a": print}, 3):
        with pytest.raises(XtrainError, match="a table of TOML values"):
            ModelConfig(options=bad)


@pytest.mark.parametrize(
    "way",
    ["dict(**o)", "o.copy()", "list(o.items())", "'a' in o", "o.pop('a')", "changed['a']", ""],
)
def test_the_ways_to_read_an_option(way):
    def build(config):
        eval(way or "0", {"o": config.options, "changed": replace(config, width=4).options})
        return nn.Embedding(65, 65)

    trainer = Trainer(
        toy_config("cpu", model={"options": {"a": 1}}), corpus=toy_corpus(), model=build
    )
    if way:
        trainer.step()
    else:
        pytest.raises(XtrainError, trainer.step).match("nothing reads model.options.a")
    assert trainer.config.model.options == {"a": 1}


def test_an_option_can_change_for_one_command(xtrain):
    trainer = train(*START, MINE, "model.options.gain=2", "run.dir=run")
    scores = json.loads(xtrain("evaluate", "run", "text.txt", "--json", "model.options.gain=0"))
    assert scores["perplexity"] == pytest.approx(trainer.corpus.tokenizer.vocab_size, rel=1e-5)
    with pytest.raises(SystemExit, match="nothing reads model.options.gian"):
        xtrain("sample", "run", "model.options.gian=0")


# ---- The manual ----
