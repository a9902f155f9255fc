"""What a run trains on: a tokenizer, a training split and a validation split."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from xtrain.data.examples import Examples, lengths
from xtrain.data.packed import Packed, PackedText
from xtrain.data.splits import Split
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Split
    val: Split | None
    fingerprint: str  # of the tokens, wherever they lie
    folder: Path  # holds the training shards
    sources: tuple[str, ...] = ()  # a line for each split: which files were read, and how
    notes: tuple[str, ...] = ()  # what was left out, cut or changed
    unused: dict[str, str] = field(default_factory=dict, compare=False)  # keys with no effect: why

    def passes(self, steps: int, batch: int, context: int) -> float:
        """The number of epochs: how many times so many steps go over the training split."""
        return self.train.epochs(steps * batch, context)

    def packed(self, context: int) -> "Corpus":
        """The same examples, several to a sequence. Its batches have four arrays: see `Packed`."""
        if not isinstance(self.train, Examples):
            raise XtrainError("only prompts and completions, or conversations, can be packed")
        val = self.val
        if isinstance(val, Examples):
            val = Packed(val, context)
        elif val is not None:
            val = PackedText(*val.parts)
        return replace(self, train=Packed(self.train, context), val=val)

    def describe_rows(self, context: int) -> list[str]:
        """A line on how full the training sequences are. Running text fills them, and has none."""
        if isinstance(self.train, Packed):
            examples = self.train.examples
            how = "packed into"
            sequences = len(self.train.sequences)
        elif isinstance(self.train, Examples):
            examples = self.train
            how = "padded to"
            sequences = len(examples.rows(context))
        else:
            return []
        cut = examples.count_cut_examples(context)
        full = lengths(examples.rows(context)).sum() / (sequences * context)
        return [
            f"{len(examples.index):,} examples, {cut:,} of them cut, "
            f"{how} {sequences:,} sequences, {full:.0%} full"
        ]
