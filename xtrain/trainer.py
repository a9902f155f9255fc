"""One training step, and one evaluation. `train.py` is the loop around them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xtrain import backend, nn, ops, optim, parallel
from xtrain.backend.types import Destination, int32
from xtrain.config import Config, ModelConfig, OptimConfig
from xtrain.data import Corpus, Tokenizer
from xtrain.memory import Budget
from xtrain.models.extra_loss import ExtraLosses, training_on
from xtrain.ops import randomness
from xtrain.run import hooks, metrics, ranks, sequences, setup
from xtrain.scoring import Scorer
from xtrain.tensor import Tensor
from xtrain.user_model import packing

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
        with backend.use(self.settings):
            rows = self.rows.stop - self.rows.start
            self.memory = Budget(config, rows, free, self.own_model)  # it refuses absurd sizes
            self.corpus = setup.read_corpus(config, corpus, plan.tokenizer)
            self.config = config = setup.filled_in(config, self.corpus.tokenizer)
            randomness.manual_seed(config.train.seed)  # so every rank starts from the same weights
            with self.memory.building():
                self.model, self.optimizer = plan.build(config, optimizer, groups)
            self._loss_scale = setup.loss_scale(self.optimizer, self.all_reduce)  # only in fp16
            self._packed = sequences.packed(self)  # the corpus, if its examples share sequences
            self._planes = 4 if self._packed else 2  # inputs, targets; positions, documents

            # A replayed step reads and writes fixed addresses, so its inputs and outputs live here.
            self._tokens = backend.empty((self._planes, rows, config.model.context), int32)
            self._key = backend.empty((1,), int32)
            self._count, self._loss = backend.full((), 1), backend.full((), 0)
            self._update: Any = backend.replayable(self._learn)
            self._extra_losses, self._stepped = ExtraLosses(), False
            self._cut_batch()

    def _cut_batch(self) -> None:
        self.pieces = self.memory.pieces()  # slices of the rows, which are taken one at a time
        rows, context = self.pieces[-1].stop - self.pieces[-1].start, self.config.model.context
        self._scorer = Scorer(self.model, self.corpus.tokenizer, rows, context, self._planes)

    def _in_memory(self, work: Callable[[], Any]) -> Any:
        """Until a step has shown that the pieces fit, work that runs out is redone in more."""
        return work() if self._stepped else self.memory.fit(self, work)

    def step(self) -> None:
        """Queue one update. On a GPU this returns long before the update is done."""
        train, context = self.config.train, self.config.model.context
        split = (self._packed or self.corpus).train
        batch = np.stack(split.batch(train.seed, self.steps, train.batch, context))
        with backend.use(self.settings):
            backend.write(self._tokens, batch[:, self.rows])
            backend.write(self._count, max(1, np.count_nonzero(batch[1] != -1)))
            backend.write(self._key, randomness.dropout_key(train.seed, self.steps))
            lr = (self.hooks.schedule or optim.learning_rate)(self.config.optim, self.steps)
            self.optimizer.set_clock(self.steps, lr)
            self.optimizer._raise_if_failed(every=64)  # a replay does not run the optimizer's check
            self._in_memory(self._update)
        self.steps, self._stepped = self.steps + 1, True
        if self.settings.graph and self._extra_losses.vary:  # a replay would repeat this step's
            obstacle = "a module sets its extra_loss only on some steps"
            self.settings = setup.without_replay(self.settings, obstacle, warn=True)
            self._update = self._update.function
        if self.hooks.callback is not None:
            self.hooks.after_step()

    def _learn(self) -> None:
        """The whole step. With `compute.graph`, Python runs this twice, and then never again."""
        self.model.train()
        self.optimizer.zero_grad()
        divisors: list[Any] = [Tensor(self._count), self.config.train.batch]
        count, batch = self._loss_scale.scaled(*divisors) if self._loss_scale else divisors
        loss_of, vocab = self.hooks.loss or ops.cross_entropy, self.corpus.tokenizer.vocab_size
        for piece in self.pieces:
            inputs, targets, *layout = (Tensor(self._tokens[i, piece]) for i in range(self._planes))
            self._extra_losses.before_forward(self.model)
            noise = self._key, self.rows.start + piece.start
            with randomness.dropout_noise(*noise), training_on(targets):
                model = packing.with_layout(self.model, *layout) if layout else self.model
                # Each piece divides by the whole batch's count, so the gradients simply add up.
                loss = loss_of(model(inputs), targets, count, vocab, final=True)
            total = loss
            for extra_loss in self._extra_losses.after_forward():
                total = total + extra_loss / batch
            total.backward()
            backend.deposit(loss.array, Destination(self._loss, add=piece.start > 0))
        if self.all_reduce:
            ranks.add_up_gradients(self)
        (self._loss_scale or self.optimizer).step(self._loss)

    def metrics(self) -> dict[str, Any]:
        """The last step's figures. This waits for the device, and raises if training diverged."""
        return metrics.of_last_step(self)

    def evaluate(self) -> dict[str, float]:
        """`val_loss` and `val_bits_per_byte`, or nothing if no text is held out."""
        if (split := (self._packed or self.corpus).val) is None:
            return {}
        windows = split.windows(self.config.model.context, self.config.train.eval_tokens)
        mine = self.world.share(len(windows[0]))
        with backend.use(self.settings):
            score = self._in_memory(lambda: self._scorer(*(plane[mine] for plane in windows)))
        ranks.capture_again(self)
        return metrics.of_validation(self, score)
