import json
import random

import pytest

from xtrain.config import DataConfig
from xtrain.data import prepare

WORDS = [
    "the",
    "loom",
    "river's",
    "naïve",
    "café",
    "织布机",
    "🧵",
    "1024",
    "x==y",
    "\n",
    "\n\n",
    "  ",
]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def load(path, context=8, given=None, **keys):
    return prepare(DataConfig(path=path, **{"tokenizer": "byte"} | keys), context, given)


def tokens(split):
    inputs, targets = split.windows(len(split) - 1)
    return [int(inputs[0, 0]), *targets[0].tolist()]


def text_of(corpus, split="train"):
    return corpus.tokenizer.decode(tokens(getattr(corpus, split)))


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
