"""`train.task`: the questions that a run answers at each evaluation."""

import numpy as np

from xtrain import backend, tasks
from xtrain.data import Undecodable
from xtrain.data.sources import select
from xtrain.errors import XtrainError
from xtrain.scoring import TOKENS_AT_ONCE
from xtrain.trainer import Trainer


class Task:
    """Rank 0 reads the file, and each rank answers its share."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.questions, self.notes = trainer.world.first(self._read)

    def _read(self) -> tuple[list[tasks.Question], list[str]]:
        config = self.trainer.config
        found, tokenizer = select(config.train.task, "train.task"), self.trainer.corpus.tokenizer
        try:
            questions, notes = tasks.read_task(found.files, tokenizer, config.model.longest)
        except Undecodable as error:  # data.encoding is the corpus's, so its advice does not hold
            raise XtrainError(f"train.task: {error.cause}. Save it as UTF-8") from None
        except XtrainError as error:
            raise XtrainError(f"train.task: {error}") from None
        return questions, found.notes + notes

    def score(self) -> dict[str, float]:
        trainer, world = self.trainer, self.trainer.world
        fits = trainer.memory.micro_batch_size * trainer.config.model.context  # as a step has shown
        tokens = min(TOKENS_AT_ONCE, fits)
        mine = self.questions[world.rank :: world.size]  # a file may be in order of length
        with backend.using(trainer.settings):
            right = tasks.mark(mine, trainer.scorer, tokens, bar=world.rank == 0)
        trainer.recapture_together()
        result = tasks.accuracies(np.concatenate(world.gather(right)))
        return {f"task_{name}": result[name] for name in ("accuracy", "accuracy_norm")}
