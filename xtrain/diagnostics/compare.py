"""Runs side by side. It reads configs, metrics and checkpoints' headers: no code, no weights."""

import collections
import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from xtrain.checkpoint import BEST, LAST
from xtrain.config import config_to_dict, load_config
from xtrain.data import Tokenizer
from xtrain.data.sources import inside
from xtrain.errors import XtrainError
from xtrain.run import folder

SEED, CUSTOM, SOURCE = "train.seed", "from Python", "source"
_TOKENIZER_KEYS = "data.tokenizer", "data.vocab_size", "data.path", "data.mix", "model.init"
_VALIDATION_KEYS = (
    "data.path",
    "data.mix",
    "data.val_path",
    "data.val_fraction",
    "train.eval_tokens",
)
_COLUMNS = {
    "steps": ",.0f", "tokens": ",.0f", "loss": ".4f", "val loss": ".4f", "best val loss": ".4f",
    "bits/byte": ".4f", "best bits/byte": ".4f", "tokens/s": ",.0f", "seconds": ",.1f",
}  # fmt: skip


@dataclasses.dataclass
class Record:
    """What one run's folder says."""

    name: str
    keys: dict[str, Any]  # by dotted name
    lines: list[folder.Line]
    tokenizer: str  # a fingerprint, like `corpus`; both are "" until the run has saved
    corpus: str
    damaged: int = 0  # lines of the metrics that cannot be read
    overflowed: bool = False  # whether it ended on a number that was not finite

    @property
    def diverged(self) -> bool:
        """That includes a finite loss that has risen to twice that of a uniform guess."""
        vocab = self.keys["model.vocab_size"]
        if self.overflowed or not (self.lines and vocab):
            return self.overflowed
        is_cross_entropy = not {"loss", "objective"} & set(self.keys[CUSTOM])
        limit = max(2 * math.log(vocab), self.lines[0].loss)
        return is_cross_entropy and self.lines[-1].loss > limit

    @property
    def step(self) -> int:
        return self.lines[-1].step if self.lines else 0

    def new_tokens(self) -> np.ndarray:
        """For each line, the tokens since the line before."""
        batches = [line.batch or self.keys["train.batch"] for line in self.lines]
        steps = np.diff([0, *(line.step for line in self.lines)])
        return steps * np.array(batches, float) * self.keys["model.context"]

    def curve(self, metric: str) -> dict[int, tuple[float, float, float]]:
        """For each step that has this metric: the tokens and the seconds so far, and its value."""
        return {
            line.step: (tokens, line.seconds, value)
            for line, tokens in zip(self.lines, self.new_tokens().cumsum(), strict=True)
            if (value := getattr(line, metric)) is not None
        }


Group = list[Record]  # runs that differ only in seed


# ---- Reading ----


def read_groups(names: Sequence[str]) -> list[Group]:
    paths = [Path(os.path.expanduser(name)) for name in names]
    groups: list[Group] = []
    for run in map(_read, {os.path.realpath(path): path for path in paths}.values()):
        if group := next((g for g in groups if all(_are_repeats(run, other) for other in g)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _are_repeats(a: Record, b: Record) -> bool:
    """Equal seeds repeat no experiment, and a mean over different steps would say nothing."""
    same_text = len({a.corpus, b.corpus} - {""}) < 2
    same_end = a.step == b.step and not (a.diverged or b.diverged)
    return _differing([a, b]) == [SEED] and same_end and same_text


def _read(path: Path) -> Record:
    for name in folder.CONFIG, folder.METRICS:
        if not inside(path / name).is_file():
            raise XtrainError(f"{path} is not a run folder: there is no {path / name}")
    try:
        keys = dict(flatten(config_to_dict(load_config(path / folder.CONFIG))))
    except XtrainError as error:
        raise XtrainError(f"cannot compare {path}: {error}") from None
    del keys["run.dir"]
    tokenizer, corpus, keys[CUSTOM], keys[SOURCE] = _header(path)
    found = [line for _, line in folder.read_metrics(path)]
    by_step = {line.step: line for line in found if line}
    lines, damaged = [by_step[step] for step in sorted(by_step)], found.count(None)
    overflowed = os.path.lexists(path / folder.DIVERGED)
    return Record(_printable(str(path)), keys, lines, tokenizer, corpus, damaged, overflowed)


def flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _header(path: Path) -> tuple[str, str, list[str], str]:
    """The tokenizer, the corpus, the parts that came from Python, and the model's own files."""
    unreadable = OSError, KeyError, ValueError, RecursionError, XtrainError, msgspec.MsgspecError
    for file in path / LAST, path / BEST:
        with contextlib.suppress(*unreadable, safetensors.SafetensorError):  # the metrics will do
            if inside(file).is_file():
                with safetensors.safe_open(file, "numpy") as opened:
                    facts = opened.metadata() or {}
                tokenizer = Tokenizer.from_json(facts["tokenizer"]).fingerprint
                files = msgspec.json.decode(facts.get("sources", "{}"), type=dict[str, str])
                source = "+".join(sorted(digest[:8] for digest in files.values()))
                return tokenizer, facts["corpus"], json.loads(facts["own"]), source
    return "", "", folder.origin(path).custom_parts, ""


# ---- What can be compared ----


def _differing(runs: Sequence[Record]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.keys)
    return [key for key in keys if len({_value(run, key) for run in runs}) > 1]


def one_tokenizer(runs: Sequence[Record]) -> bool:
    if all(run.tokenizer for run in runs):
        return len({run.tokenizer for run in runs}) == 1
    return not set(_differing(runs)) & set(_TOKENIZER_KEYS)


def _one_text(runs: Sequence[Record]) -> bool:
    if set(_differing(runs)) & set(_VALIDATION_KEYS):
        return False
    return not one_tokenizer(runs) or len({run.corpus for run in runs} - {""}) < 2


def _ranks(groups: list[Group]) -> list[str]:
    """Of the finished runs, by their last validation, if all of them measured the same thing."""
    column = "val loss" if one_tokenizer(sum(groups, [])) else "bits/byte"
    scores = {}
    for i, group in enumerate(groups):
        results = [_results(run, comparable=True) for run in group]
        is_finished = group[0].step >= group[0].keys["train.steps"] and not group[0].diverged
        if is_finished and all(column in found for found in results):
            scores[i] = np.mean([found[column] for found in results])
    runs = [run for i in scores for run in groups[i]]
    has_objective = any("objective" in run.keys[CUSTOM] for run in runs)
    ranks = ["diverged" if group[0].diverged else "-" for group in groups]
    if len(scores) > 1 and _one_text(runs) and not has_objective:
        for i, score in scores.items():
            ranks[i] = str(1 + sum(other < score for other in scores.values()))
    return ranks


def _notes(groups: list[Group]) -> Iterator[str]:
    runs = sum(groups, [])
    if not one_tokenizer(runs):
        yield "the tokenizers differ, so losses cannot be compared: go by bits per byte"
    if len({"objective" in run.keys[CUSTOM] for run in runs}) > 1:
        yield "only some of the runs had an objective from Python, so losses cannot be compared"
    if not _one_text(runs):
        yield "the data differs, so the runs may not have been validated on the same text"
    for group in groups:
        run, name = group[0], name_of(group)
        if len(group) > 1:
            yield f"{name} is the mean of {', '.join(member.name for member in group)}"
        if run.diverged:
            yield f"{name} diverged"
        elif run.step < run.keys["train.steps"]:
            yield f"{name} is unfinished, at step {run.step:,} of {run.keys['train.steps']:,}"
        if run.step and not run.curve("val_loss"):
            yield f"{name} has no validation"
    given = collections.Counter(part for run in runs for part in run.keys[CUSTOM])
    if parts := [part for part, count in given.items() if count > 1]:
        yield _printable(f"each run may have had another {' and '.join(parts)} from Python")
    for run in runs:
        if run.damaged:
            yield f"{run.name}: {run.damaged:,} of the lines of {folder.METRICS} cannot be read"


# ---- Tables ----


def tables(groups: list[Group]) -> str:
    notes = "\n".join(f"note: {note}" for note in _notes(groups))
    return "\n\n".join(filter(None, [key_table(groups), _result_table(groups), notes]))


def key_table(groups: list[Group]) -> str:
    if not (keys := _differing(sum(groups, []))):
        return "No key differs."
    rows = [["", *keys]]
    for group in groups:
        values = (dict.fromkeys(_value(run, key) for run in group) for key in keys)
        rows.append([name_of(group), *map(", ".join, values)])
    return _table(rows if len(keys) <= len(groups) else list(zip(*rows, strict=True)))


def _result_table(groups: list[Group]) -> str:
    comparable = one_tokenizer(sum(groups, []))
    results = [[_results(run, comparable) for run in group] for group in groups]
    columns = [column for column in _COLUMNS if any(column in r for r in sum(results, []))]
    rows, ranks = [["", *columns, "rank"]], _ranks(groups)
    for group, found, rank in zip(groups, results, ranks, strict=True):
        cells = [([r[c] for r in found if c in r], _COLUMNS[c]) for c in columns]
        means = (f"{np.mean(x):{f}}" if x else "-" for x, f in cells)
        rows.append([name_of(group), *means, rank])
        if len(group) > 1:
            for label, end in ("  lowest", min), ("  highest", max):
                rows.append([label, *(f"{end(x):{f}}" if x else "-" for x, f in cells), "-"])
    return _table(rows if set(ranks) != {"-"} else [row[:-1] for row in rows])


def _results(run: Record, comparable: bool) -> dict[str, float]:
    found = {"steps": run.step, "tokens": run.new_tokens().sum()}
    if run.lines:
        found |= {"loss": run.lines[-1].loss, "seconds": run.lines[-1].seconds}
        # The median leaves out the first steps, in which kernels are compiled.
        found["tokens/s"] = np.median([line.tokens_per_s for line in run.lines])
    for column, metric in ("val loss", "val_loss"), ("bits/byte", "val_bits_per_byte"):
        if values := [value for _, _, value in run.curve(metric).values()]:
            found |= {column: values[-1], f"best {column}": min(values)}
    hidden = ["best bits/byte"] if comparable else ["val loss", "best val loss"]
    return {column: value for column, value in found.items() if column not in hidden}


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def name_of(group: Group) -> str:
    return group[0].name + (f" ({len(group)} seeds)" if len(group) > 1 else "")


def _value(run: Record, key: str) -> str:
    if key not in run.keys:
        return "-"
    return _printable(json.dumps(run.keys[key], ensure_ascii=False, default=str))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
