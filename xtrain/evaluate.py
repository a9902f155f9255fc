"""Score a model: its loss, perplexity and bits per byte on a text, or its accuracy on a task."""

import argparse
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xtrain import backend, cli, memory, nn, tasks
from xtrain.config import DataConfig
from xtrain.data import Reader, Tokenizer, evaluation_batches
from xtrain.data.sources import find_files, select
from xtrain.errors import XtrainError
from xtrain.pretrained import load_model
from xtrain.scoring import TOKENS_AT_ONCE, Score, Scorer, progress_bar
from xtrain.user_model.interface import max_context

__all__ = ["evaluate"]


def evaluate(
    model: nn.Module,
    tokenizer: Tokenizer,
    path: str | Path,
    *,
    encoding: str = "utf-8",
    context: int = 0,
    text_field: str = "text",
) -> dict[str, Any]:
    """The results of `xtrain evaluate` as a dict: a text's loss, or a task's accuracies."""
    context = context_for(model, context)
    found = select(str(path), "TEXT")
    reader = Reader(found.files, DataConfig(encoding=encoding).encoding, text_field, str(path))
    if shard := next((file for file in reader.files if file.suffix == ".bin"), None):
        raise XtrainError(f"{shard} is a token shard: expected text or JSON Lines")
    for note in found.notes + reader.misnamed():
        warnings.warn(note, stacklevel=2)
    scorer = scorer_for(model, tokenizer)
    if not tasks.is_task(reader):
        return _of_text(scorer, reader, context)
    questions, notes = tasks.read_task(reader.files, tokenizer, context, reader.encoding)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return tasks.accuracies(tasks.mark(questions, scorer))


def scorer_for(model: nn.Module, tokenizer: Tokenizer) -> Scorer:
    """One that refuses a batch before it takes all the memory that is free."""
    return Scorer(model, tokenizer, lambda remedy: memory.refusing(backend.free_memory(), remedy))


def context_for(model: nn.Module, asked: int) -> int:
    longest = max_context(model) or asked
    if not longest:
        raise XtrainError("context is 0: expected the most tokens that the model accepts")
    if not 0 <= asked <= longest:
        raise XtrainError(f"--context is {asked}: expected at most the model's {longest}")
    return asked or longest


def _of_text(scorer: Scorer, reader: Reader, context: int) -> dict[str, float]:
    """Predict every token but each document's first, once, in consecutive windows of `context`."""
    total, rows = Score(0.0, 0, 0), max(1, TOKENS_AT_ONCE // context)
    with progress_bar() as bar:
        for inputs, targets in evaluation_batches(scorer.tokenizer, reader, rows, context):
            total += scorer.windows(inputs, targets, rows=len(inputs))
            bar.update(total.tokens - bar.n)
    if not total.tokens:
        raise XtrainError(f"{reader.source} has nothing to predict: a text needs at least 2 tokens")
    if not total.loss < 700:  # its exponential would not be finite
        raise XtrainError(f"the loss is {total.loss}: the model's weights are damaged")
    return {
        "loss": total.loss,
        "perplexity": math.exp(total.loss),
        "bits_per_byte": total.bits_per_byte,
        "tokens": total.tokens,
    }


def _table(result: dict[str, Any]) -> Iterator[str]:
    for name, value in result.items():
        if not name.endswith("_stderr"):
            error = result.get(f"{name}_stderr")
            yield f"{name:<15}{round(value, 4)}" + ("" if error is None else f" +/- {error:.4f}")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain evaluate", description=__doc__)
    cli.add_model(parser)
    parser.add_argument(
        "text",
        metavar="TEXT",
        help="a file, folder or quoted glob of text or of multiple-choice questions",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--encoding", default="utf-8", metavar="NAME", help="the files' encoding (default: utf-8)"
    )
    parser.add_argument(
        "--text-field",
        default="text",
        metavar="NAME",
        help="the field of a record that holds its text (default: text)",
    )
    parser.add_argument(
        "--context",
        type=int,
        default=0,
        metavar="N",
        help="score in windows of N tokens (default: the model's context)",
    )
    cli.add_compute_keys(parser)
    args = cli.parse_with_keys(parser, argv)
    overrides = cli.use_compute_keys(
        args.overrides, "For several files, name their folder or quote a glob"
    )

    find_files(args.text, "TEXT")  # a slip here should not have to wait for the model
    model, tokenizer = load_model(args.model, *overrides)
    options = {name: getattr(args, name) for name in ("encoding", "context", "text_field")}
    try:
        result = evaluate(model, tokenizer, args.text, **options)
    except XtrainError as error:  # the reader speaks of config keys, which are options here
        message = str(error).replace("data.encoding", "--encoding")
        raise XtrainError(message.replace("data.text_field", "--text-field")) from None
    print(json.dumps(result) if args.json else "\n".join(_table(result)))


if __name__ == "__main__":
    main()
