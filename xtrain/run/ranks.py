"""What a trainer does only when it is one of several."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xtrain.trainer import Trainer


def capture_again(trainer: "Trainer") -> None:
    """Other work on the card can make a rank capture its step anew. NCCL wants all or none."""
    if trainer.all_reduce == "nccl" and trainer.world.size > 1:
        trainer._update.clear()
