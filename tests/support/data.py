"""Texts, records and tokenizers to prepare, and ways to read the prepared corpus."""

import json
import random
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from xtrain.config import DataConfig
from xtrain.data import Tokenizer, prepare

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


def foreign_tokenizer(style):
    if style == "byte level":
        backend = tokenizers.Tokenizer.from_str(Tokenizer.from_bytes().to_json())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁cat", "▁c"]
        vocab = {name: index for index, name in enumerate(names)}
        model = models.BPE(vocab, [("▁", "c")], unk_token="<unk>", byte_fallback=True)
        backend = tokenizers.Tokenizer(model)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        if style == "prepend":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            backend.normalizer = normalizers.Sequence(steps)
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    backend.add_special_tokens(["<s>", "</s>", "<turn>"])
    begin = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=begin)
    return Tokenizer.from_json(backend.to_str())


def write_records(path, records):
    Path(path).write_text(json_lines(records), "utf-8")
    return Path(path)


def write_pairs(path, pairs):
    return write_records(path, ({"prompt": p, "completion": c} for p, c in pairs))
