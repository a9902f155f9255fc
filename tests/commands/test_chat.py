"""`xtrain chat`, and the manual's way from a file of conversations to it."""

import io
import json
import re
import shlex
import subprocess
import sys

import pytest

import xtrain
from tests.support.runs import manual_blocks
from tests.support.templates import talk, write_talks
from xtrain import chat
from xtrain.data import chat_prompt
from xtrain.generate import generate
from xtrain.pretrained import load_model
from xtrain.train import train

TINY = "data.tokenizer=byte data.val_fraction=0 model.family=llama model.layers=1 model.width=32"
TINY += " model.context=96 optim.name=adamw optim.lr=1e-2 optim.warmup=5 train.batch=2"
TINY += " train.steps=120 train.sample_tokens=0 compute.device=cpu model.heads=2"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_talks(folder / "a.jsonl", [talk("hi", "héllo", "bye", "so long"), talk("2+2", "four")])
    train(xtrain.Config(), *TINY.split(), f"data.path={folder}/a.jsonl", f"run.dir={folder}/run")
    return str(folder / "run")


@pytest.fixture
def command(run, monkeypatch, capsys):
    def call(typed, *options, terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(typed), "utf-8")
        stdin.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stdin)
        capsys.readouterr()
        with xtrain.use(device="cpu"):
            chat.main([run, "--temperature=0", "compute.device=cpu", *options])
        return capsys.readouterr()

    return call


@pytest.mark.parametrize("typed", [b"hi\nbye\n", b"\xef\xbb\xbfhi\r\n\r\n  \r\nbye"])
def test_piped_turns_get_the_taught_replies(command, typed):
    assert tuple(command(typed)) == ("héllo\nso long\n", "")


def test_a_terminal_gets_them_too_and_survives_ctrl_c(command, monkeypatch):
    reply = chat.Chat.reply

    def interrupted(self, line):
        if line == "wait":
            raise KeyboardInterrupt
        return reply(self, line)

    monkeypatch.setattr(chat.Chat, "reply", interrupted)
    assert command(b"hi\nwait\nbye\n", terminal=True).out == "héllo\n\nso long\n"


@pytest.mark.parametrize(("prompt", "user", "reply"), [("", "hi", "héllo"), ("2+2", "2+2", "four")])
def test_a_run_ends_with_a_reply_and_the_way_to_chat(
    run, tmp_path, capsys, no_plot, prompt, user, reply
):
    keys = f"model.init={run}", f"data.path={run}/../a.jsonl", f"run.dir={tmp_path}/run"
    more = "train.steps=1", "optim.lr=1e-6", "train.sample_tokens=20", f"train.prompt={prompt}"
    train(xtrain.Config(), *TINY.split(), *keys, *more)
    said = capsys.readouterr().out
    assert f"---\nUser:\n{user}\n\nAssistant:\n{reply}\n---" in said
    assert "-m xtrain.chat" in said and "xtrain.sample" not in said
    assert re.search(r"memory   about [1-9]\d* MiB", said)


def test_limits_on_a_reply(command):
    assert command(b"2+2\n", "--stop", "u").out == "fo\n"
    out, err = command(b"2+2\n", "--tokens=2")
    assert out == "fo\n" and "cut short" in err


@pytest.mark.parametrize(
    ("typed", "options", "words"),
    [
        (b"hi\n\xe9t\xe9\n", [], "line 2 of the input is not UTF-8"),
        ("hi\n".encode("utf-16"), [], "line 1 of the input is not UTF-8"),
        ("hi\n".encode("utf-16-le"), [], "line 1 of the input is not UTF-8"),
        (b"", ["--top-p=2"], "top-p is 2"),
    ],
)
def test_bad_input_gets_a_message(command, typed, options, words):
    with pytest.raises(SystemExit, match=words):
        command(typed, *options)


def test_the_cache_is_kept_and_changes_no_reply(run, monkeypatch):
    model, tokenizer = load_model(run)
    conversation, read = chat.Chat(model, tokenizer, temperature=0, tokens=12), []
    for line in "hi", "bye":  # the second makes the cache grow, and tries the model
        "".join(conversation.reply(line))
    del conversation.messages[2:]
    ids = chat_prompt(tokenizer, [*conversation.messages, {"role": "user", "content": "2+2"}])
    fresh = "".join(generate(model, tokenizer, ids.tolist(), temperature=0, tokens=12, cache=False))
    embed = xtrain.ops.embedding
    monkeypatch.setattr(xtrain.ops, "embedding", lambda x, w: read.append(x.shape) or embed(x, w))
    assert "".join(conversation.reply("2+2")) == fresh
    assert (1, len("2+2\n\nAssistant:\n")) in read and (1, len(ids)) not in read


def test_the_oldest_turns_go_and_the_system_prompt_stays(run, capsys, monkeypatch):
    model, tokenizer = load_model(run)
    prompts, draw = [], chat.generate_ids
    monkeypatch.setattr(
        chat, "generate_ids", lambda m, x, **k: prompts.append(x) or draw(m, x, **k)
    )
    conversation = chat.Chat(model, tokenizer, "Be.", tokens=4, seed=0, temperature=0)
    for line in "one", "two", "six", "ten":
        "".join(conversation.reply(line))
    last = tokenizer.decode(prompts[-1])
    assert "Be." in last and "six" in last and "one" not in last
    assert max(map(len, prompts)) <= 96 - 4
    assert "dropped the 2 oldest turns" in capsys.readouterr().err
    "".join(conversation.reply("x" * 200))
    assert "sees only the last 96" in capsys.readouterr().err


@pytest.mark.slow
def test_the_manual_s_page(tmp_path):
    blocks = manual_blocks("fine-tuning.md")
    (talks, _), (config,), (python, peft) = (
        [text for kind, text in blocks if kind == wanted] for wanted in ("json", "toml", "python")
    )
    (tmp_path / "talks.jsonl").write_text(talks)
    (tmp_path / "pip.toml").write_text(config)

    def output(*words, typed=""):
        done = subprocess.run([sys.executable, *words], input=typed, cwd=tmp_path, **captured)
        assert done.returncode == 0, done.stderr
        return done.stdout

    captured = dict(capture_output=True, text=True)
    for text in [text for kind, text in blocks if kind == "sh" and "chat" not in text]:
        _, name, *words = shlex.split(text)
        output("-m", f"xtrain.{name}", *words)
    taught = [[x["content"] for x in json.loads(line)["messages"]] for line in talks.splitlines()]
    for question, answer in taught:
        assert (
            output("-m", "xtrain.chat", "runs/pip", "--temperature=0", typed=question)
            == answer + "\n"
        )
    assert output("-c", python) == taught[0][1] + "\n"
    assert "lora_A" in output("-c", peft + "print(model)")
