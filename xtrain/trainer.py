"""One training step, and one evaluation. `train.py` is the loop around them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xtrain import backend, forward_pass, nn, ops, optim, parallel
from xtrain.config import Config, ModelConfig, OptimConfig
from xtrain.data import Corpus, Tokenizer
from xtrain.memory import Budget
from xtrain.run import hooks, metrics, ranks, sequences, setup
from xtrain.scoring import Scorer
from xtrain.step import train_step
from xtrain.tensor import Tensor

__all__ = ["Trainer"]


class Trainer:
    """A model, its optimizer and its data, on the device that `config.compute` names.

    The keywords put parts of your own in the place of ours; docs/api.md describes them.
    `config` is what was given, with the vocabulary's size and the schedule's length filled in.
    Under `mpiexec`, every process must make one, and call the same methods in the same order.
    """

    def __init__(
        self,
        config: Config,
        *,
        corpus: Corpus | None = None,
        tokenizer: Tokenizer | None = None,
        model: Callable[[ModelConfig], nn.Module] | None = None,
        optimizer: Callable[[nn.Module, OptimConfig], optim.Optimizer] | None = None,
        gemm: Callable[..., None] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        schedule: Callable[[int], float] | None = None,
        callback: Callable[["Trainer"], dict[str, Any] | None] | None = None,
        groups: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        self.world, plan = parallel.world(), setup.Plan(config, model, tokenizer)
        config, self.own_model, self.remarks = plan.config, plan.own_model, plan.remarks
        self.rows = self.world.share(config.train.batch)  # this rank's sequences of each batch
        self.steps, self.stopped = 0, False  # updates done, and whether a callback wants no more
        self.hooks = hooks.Hooks(self, loss, schedule, callback)
        self.settings, self.all_reduce, free = setup.choose_compute(plan, gemm)
        with backend.using(self.settings):
            rows = self.rows.stop - self.rows.start
            self.memory = Budget(config, rows, free, self.own_model)  # it refuses absurd sizes
            self.corpus = setup.read_corpus(config, corpus, plan.tokenizer)
            self.config = config = setup.filled_in(config, self.corpus.tokenizer)
            forward_pass.manual_seed(
                config.train.seed
            )  # so every rank starts from the same weights
            with self.memory.building():
                self.model, self.optimizer = plan.build(config, optimizer, groups)
            fp16 = self.settings.precision == "fp16"
            self._loss_scale = optim.LossScaler() if fp16 else None
            self._packed = sequences.packed(self)  # the corpus, if its examples share sequences
            self._loss: Any = backend.full((), 0)
            self._update = backend.replay(self._learn)
            self._extra_counts: set[int] = set()
            self._stepped = self._extra_varies = False
            self._cut_batch()

    def _cut_batch(self) -> None:
        self.pieces = self.memory.pieces()  # slices of the rows, which are taken one at a time
        rows, context = self.pieces[-1].stop - self.pieces[-1].start, self.config.model.context
        self._scorer = Scorer(self.model, self.corpus.tokenizer, rows, context)

    def _in_memory(self, work: Callable[[], Any]) -> Any:
        """Until a step has shown that the pieces fit, work that runs out is redone in more."""
        return work() if self._stepped else self.memory.fit(self, work)

    def step(self) -> None:
        """Queue one update. On a GPU this returns long before the update is done."""
        train, context = self.config.train, self.config.model.context
        split = (self._packed or self.corpus).train
        batch = np.stack(split.batch(train.seed, self.steps, train.batch, context))
        with backend.using(self.settings):
            count = np.array(max(1, np.count_nonzero(batch[1] != -1)), np.float32)
            key = forward_pass.dropout_key(train.seed, self.steps)
            lr = (self.hooks.schedule or optim.learning_rate)(self.config.optim, self.steps)
            self.optimizer.set_clock(self.steps, lr)
            self.optimizer.raise_if_diverged(every=64)  # a replay skips the optimizer's own check
            self._loss = self._in_memory(lambda: self._update(batch[:, self.rows], count, key))
        self.steps, self._stepped = self.steps + 1, True
        if self.settings.graph and self._extra_varies:  # a replay would repeat this step's
            obstacle = "a module sets its extra_loss only on some steps"
            self.settings = setup.without_replay(self.settings, obstacle, warn=True)
        if self.hooks.callback is not None:
            self.hooks.after_step()

    def _learn(self, tokens: Any, count: Any, key: Any) -> Any:
        self.model.train()
        planes: Any = [Tensor(tokens[i]) for i in range(tokens.shape[0])]
        batch = forward_pass.Batch(*planes)._replace(
            total_targets=Tensor(count),
            total_sequences=self.config.train.batch,
            dropout_key=key,
            first_sequence=self.rows.start,
        )
        all_reduce = self._all_reduce if self.all_reduce else None
        parts = batch.split(len(self.pieces)), self._objective, self._loss_scale, all_reduce
        return train_step(self.model, self.optimizer, *parts).array

    def _all_reduce(self, x: Any) -> None:
        self.world.all_reduce(x, self.all_reduce)

    def _objective(self, model: nn.Module, batch: Any) -> Tensor:
        logits, declared = model(batch.inputs), forward_pass.current().declared_losses()
        self._extra_counts.add(len(declared))
        self._extra_varies |= len(self._extra_counts) > 1 or any(x is None for x in declared)
        loss_of, vocab = self.hooks.loss or ops.cross_entropy, self.corpus.tokenizer.vocab_size
        return loss_of(logits, batch.targets, batch.total_targets, vocab, final=True)

    def metrics(self) -> dict[str, Any]:
        """The last step's figures. This waits for the device, and raises if training diverged."""
        return metrics.of_last_step(self)

    def evaluate(self) -> dict[str, float]:
        """`val_loss` and `val_bits_per_byte`, or nothing if no text is held out."""
        if (split := (self._packed or self.corpus).val) is None:
            return {}
        windows = split.windows(self.config.model.context, self.config.train.eval_tokens)
        mine = self.world.share(len(windows[0]))
        with backend.using(self.settings):
            score = self._in_memory(lambda: self._scorer(*(plane[mine] for plane in windows)))
        ranks.capture_again(self)
        return metrics.of_validation(self, score)
