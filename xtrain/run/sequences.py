"""Whether a run's examples share sequences, and how full those are."""

from typing import TYPE_CHECKING

from xtrain.data import Conversations, Corpus, Examples
from xtrain.errors import XtrainError
from xtrain.user_model import packing

if TYPE_CHECKING:
    from xtrain.trainer import Trainer


def packed(trainer: "Trainer") -> Corpus | None:
    """The corpus with its splits packed, or None if each example gets a sequence of its own."""
    corpus, asked, context = trainer.corpus, trainer.config.data.pack, trainer.config.model.context
    if not asked or not isinstance(corpus.train, Conversations if asked == "auto" else Examples):
        return None
    if obstacle := trainer.world.first(lambda: _obstacle(trainer)):
        if asked is True:
            raise XtrainError(f"data.pack = true, but {obstacle}")
        trainer.remarks.append(f"conversations are padded, and not packed: {obstacle}")
        return None
    return corpus.packed(context)


def _obstacle(trainer: "Trainer") -> str:
    if trainer.settings.attention == "cudnn":
        return 'compute.attention = "cudnn" cannot keep examples apart'
    # A class of your own may reach far back, so it is tried on more.
    length = min(trainer.config.model.context, 512 if trainer.own_model else 64)
    return packing.obstacle(trainer.model, length, trainer.corpus.tokenizer.vocab_size)


def describe(trainer: "Trainer") -> list[str]:
    """A line for the run's header, unless the data is running text."""
    return (trainer._packed or trainer.corpus).describe_rows(trainer.config.model.context)
