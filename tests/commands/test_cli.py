"""The command line explains itself."""

import io
import runpy
import sys

import pytest

from tests.support.runs import lines, refusal
from xtrain import cli, sample, train


@pytest.fixture
def help_of(monkeypatch, capsys):
    def help_of(*words):
        monkeypatch.setattr(sys, "argv", ["xtrain", *words])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("xtrain", run_name="__main__")
        assert stopped.value.code == 0
        return capsys.readouterr().out

    return help_of


@pytest.mark.parametrize("words", [[], ["help"], ["--help"]])
def test_the_help_says_what_each_command_is_for(help_of, words):
    shown = [line.split(maxsplit=1) for line in help_of(*words).splitlines()]
    assert all([name, purpose] in shown for name, purpose in cli.COMMANDS.items())


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_command_has_its_own_help(help_of, name):
    assert help_of("help", name) == help_of(name, "--help")
    assert help_of("help", name).startswith(f"usage: xtrain {name} ")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("quickstart --steps 10", "did you mean train.steps=10?"),
        ("--steps 10 quickstart", "did you mean train.steps=10?"),
        ("quickstart --steps=10 optim.lr=1", "did you mean train.steps=10?"),
        ("quickstart --optim.lr 1e-3", "did you mean optim.lr=1e-3?"),
        ("quickstart --batch-size 8", "did you mean train.batch=8?"),
        ("quickstart --vocab-size 300", "data.vocab_size=300 or model.vocab_size=300?"),
        ("quickstart --tensorboard --seed 1", "did you mean train.tensorboard=VALUE?"),
        ("quickstart --xyzzy", "see `xtrain train --help`"),
    ],
)
def test_an_option_that_stands_for_a_key_is_told_the_key(words, advice):
    assert refusal(*words.split()).endswith(advice)


def test_other_commands_suggest_only_the_keys_that_they_take():
    assert "compute.device=cpu?" in refusal("run", "--device", "cpu", main=sample.main)
    assert "train.steps" not in refusal("run", "--steps", "10", main=sample.main)


def test_keys_may_be_written_with_dashes_among_others(on_cpu):
    train.main(["tiny.toml", "--train.steps=2", "run.dir=run"])
    assert lines("run")[-1]["step"] == 2


@pytest.mark.parametrize("asked, expected", [("", "潮".encode()), ("cp1252", rb"\u6f6e")])
def test_redirected_output_on_windows_is_utf8_unless_asked_otherwise(asked, expected, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", asked)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        cli.command(lambda argv: print("潮", end=""))()
    assert pipe.buffer.getvalue() == expected
