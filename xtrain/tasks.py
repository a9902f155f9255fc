"""Multiple-choice tasks: reading one, and scoring it by the rules in docs/sampling.md."""

import contextlib
import json
import math
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xtrain.data import Reader, Tokenizer, formats
from xtrain.data.messages import present
from xtrain.data.tokenizer import shared_length
from xtrain.errors import XtrainError
from xtrain.scoring import TOKENS_AT_ONCE, Ending, Scorer

ANSWER_KEYS = ("answer", "gold", "label")  # the first that a row has is read
INSIDE_A_TOKEN = "the prompt ends inside a token, so its last part is scored with the choices"
TOO_LONG = "the prompt is too long for the context, so its start is left out"


class Question(NamedTuple):
    endings: list[Ending]  # one for each choice
    lengths: list[int]  # of the choices, in characters
    answer: int


def is_task(reader: Reader) -> bool:
    """The first record decides. One that lacks a field of a task is text, if it can be."""
    path = reader.files[0]
    if reader.file_formats[path] != formats.PLAIN:
        with contextlib.suppress(XtrainError):  # the reader of text says what is wrong with it
            for _, record in formats.records(path, reader.encoding, reader.file_formats[path]):
                keys = present(record).keys()
                if reader.text_field != "text" and reader.text_field in keys:
                    return False
                found = ["prompt" in keys, "choices" in keys, not keys.isdisjoint(ANSWER_KEYS)]
                as_text = keys & {"text", "completion", "messages"}
                return all(found) or (sum(found) == 2 and not as_text)
    return False


def read_task(
    files: Sequence[Path], tokenizer: Tokenizer, context: int, encoding: str = "utf-8"
) -> tuple[list[Question], list[str]]:
    """The questions, and notes on those that are not scored quite as they are written."""
    questions = []
    noted: dict[str, list[str]] = {}  # for each note, the lines that it is about
    for path in files:
        file_format = formats.format_of(path, encoding, "prompt")
        if file_format in (formats.PLAIN, formats.BINARY):
            file_format = formats.JSON_LINES  # whose reader says what is wrong with it
        for where, record in formats.records(path, encoding, file_format):
            try:
                prompt, choices, answer = _fields(present(record))
                endings, notes = encode_choices(tokenizer, prompt, choices, context)
            except XtrainError as error:
                raise XtrainError(f"{where}: {error}") from None
            questions.append(Question(endings, [len(choice) for choice in choices], answer))
            for note in notes:
                noted.setdefault(note, []).append(where)
    if not questions:
        raise XtrainError(f"{files[0]} holds no questions")
    summaries = []
    for note, (first, *more) in noted.items():
        where = f"{first} and {len(more):,} more" if more else first
        summaries.append(f"{where}: {note}")
    return questions, summaries


def _fields(record: dict[str, Any]) -> tuple[str, list[str], int]:
    def require(fine: bool, name: str, expected: str) -> None:
        if not fine:
            found = json.dumps(record[name], ensure_ascii=False, default=repr)[:60]
            raise XtrainError(f"{name!r} is {found}, expected {expected}")

    answer_key = next((key for key in ANSWER_KEYS if key in record), "answer")
    names = ("prompt", "choices", answer_key)
    if missing := [name for name in names if name not in record]:
        raise XtrainError(
            f"there is no {missing[0]!r}, only {str(list(record))[:200]}. "
            "Every row of a task needs 'prompt', 'choices', and 'answer', 'gold' or 'label'"
        )
    prompt, choices, answer = (record[name] for name in names)
    require(isinstance(prompt, str), "prompt", "a string")
    strings = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
    require(strings and len(choices) > 1, "choices", "a list of two or more strings")
    if "" in choices:
        raise XtrainError(f"choice {choices.index('')} is empty, so it has no score")
    letters = list(string.ascii_uppercase[: len(choices)])
    if isinstance(answer, str) and (letter := answer.strip(" ().").upper()) in letters:
        answer = letters.index(letter)
        spelt = [choice.strip(" ().").upper() for choice in choices]
        is_clear = letter not in spelt or spelt[answer] == letter
        require(is_clear, answer_key, "an index, since that letter is also another choice's text")
    # pandas writes 1.0. A string such as "1" is refused, since data sets count those from 0 or 1.
    is_index = type(answer) in (int, float) and answer in range(len(choices))
    expected = f"a choice's letter, or its index as a number from 0 to {len(choices) - 1}"
    require(is_index, answer_key, expected)
    return prompt, choices, int(answer)


def opening(tokenizer: Tokenizer) -> list[int]:
    """What stands before a text's first token, so that it too can be predicted."""
    # A model may name a bos_token that its tokenizer puts before no text. lm-eval opens with it.
    name = tokenizer.hub_settings.get("tokenizer", {}).get("bos_token")
    named = (tokenizer.vocab[name],) if isinstance(name, str) and name in tokenizer.vocab else ()
    special = tokenizer.begin_tokens or named or tokenizer.end_tokens[:1]
    return list(special) if special else tokenizer.encode("\n").tolist()


def encode_choices(
    tokenizer: Tokenizer, prompt: str, choices: Sequence[str], context: int
) -> tuple[list[Ending], list[str]]:
    """Each choice is tokenized with its prompt, and scored from where the prompt's tokens end.

    A token may span the joint. Then all are scored from the last token that they share with the
    prompt, since scores that start at different places cannot be compared.
    """
    # A tokenizer joins a space to the word after it, so the prompt's last spaces count as choice.
    texts = [prompt.rstrip(), *(prompt + choice for choice in choices)]
    alone, *wholes = (tokenizer.encode_prompt(text).tolist() for text in texts)
    shared = shared_length(alone, *wholes)
    notes = [INSIDE_A_TOKEN] if shared < len(alone) else []
    if not shared:
        start = opening(tokenizer)
        begun = not tokenizer.count_bytes(start)  # a text may spell that special token out
        wholes = [ids if begun and ids[:1] == start else start + ids for ids in wholes]
        shared = len(start)
    for choice, ids in zip(choices, wholes, strict=True):
        if not 0 < (count := len(ids) - shared) <= context:
            raise XtrainError(
                f"the choice {choice[:40]!r} has {count:,} tokens: "
                f"expected from 1 to the context's {context:,}"
            )
    if max(map(len, wholes)) > context + 1:
        notes.append(TOO_LONG)
    return [Ending(tuple(ids[-context - 1 : -1]), tuple(ids[shared:])) for ids in wholes], notes


def mark(
    questions: Sequence[Question], scorer: Scorer, tokens: int = TOKENS_AT_ONCE, bar: bool = True
) -> np.ndarray:
    """(questions, 2): whether the answer has the highest score, in all and for each character."""
    every_ending = [ending for question in questions for ending in question.endings]
    scores = iter(scorer.endings(every_ending, tokens, bar=bar))
    right = np.zeros((len(questions), 2), bool)
    for row, (endings, lengths, answer) in enumerate(questions):
        sums = np.array([next(scores)[0] for _ in endings])
        right[row] = sums.argmax() == answer, (sums / lengths).argmax() == answer
    return right


def accuracies(right: np.ndarray) -> dict[str, Any]:
    """The standard error is that of a mean, which a single question does not have."""
    result, count = dict[str, Any](), len(right)
    for name, share in zip(("accuracy", "accuracy_norm"), right.mean(0).tolist(), strict=True):
        result[name] = share
        result[f"{name}_stderr"] = (
            math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
        )
    return result | {"questions": count}
