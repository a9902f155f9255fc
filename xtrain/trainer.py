"""The `Trainer` builds a model, an optimizer and a corpus from a config, and feeds `train_step`.

It writes no files. `train.py` is the loop around it, and `run/` keeps its results.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from xtrain import backend, hooks, nn, optim, parallel, sharding, tracing
from xtrain.autograd import start_gradient
from xtrain.backend.matmuls import groups_on_device
from xtrain.backend.types import Array, ceil_div, round_up
from xtrain.config import Config, OptimConfig, config_to_dict
from xtrain.data import Conversations, Corpus, Examples, Tokenizer, prepare
from xtrain.data.arrays import Arrays
from xtrain.errors import Diverged, XtrainError
from xtrain.forward_pass import Batch, ForwardPass, Generator, dropout_key
from xtrain.memory import Budget
from xtrain.models import build, speedrun
from xtrain.models.experts import Experts
from xtrain.objective import AllReduce, Function, Objective, Sum, means
from xtrain.ops import fp8
from xtrain.optim.base import diverged
from xtrain.optim.roles import hidden_matrices
from xtrain.optim.shards import Shards, new_shards
from xtrain.pretrained import Pretrained, read_model
from xtrain.scoring import Scorer
from xtrain.split_check import SplitCheck, batch_of, unpack, validation_sums
from xtrain.step import train_step
from xtrain.tensor import Tensor, tensor
from xtrain.tuning import lora
from xtrain.tuning.freeze import building_on_host, freeze, unlearnable_tokens
from xtrain.user_model import interface, probe, saving

__all__ = ["Trainer"]
T = TypeVar("T")
OptimizerFactory = Callable[[nn.Module, OptimConfig], optim.Optimizer]


class Trainer:
    """A model, its optimizer and its data, on the device that `config.compute` names.

    The keywords replace our parts with your own, as docs/change-the-training.md describes.
    `config` is a copy of what was given, with the vocabulary's size and the schedule's length
    filled in. Under `mpiexec`, every process must make one, and call the same methods in order.
    """

    def __init__(
        self,
        config: Config,
        *,
        corpus: Corpus | None = None,
        tokenizer: Tokenizer | None = None,
        model: build.Factory | None = None,
        optimizer: OptimizerFactory | None = None,
        gemm: Callable[..., None] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        objective: Function | None = None,
        schedule: Callable[[int], float | Mapping[str, float]] | None = None,
        callback: Callable[["Trainer"], Mapping[str, Any] | None] | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        continues: bool = False,  # a saved run, whose model was probed at its start
    ) -> None:
        hooks.require_functions(
            loss=loss, objective=objective, schedule=schedule, callback=callback
        )
        if loss is not None and objective is not None:
            raise XtrainError("an objective takes the place of the loss: give only one of them")
        if config.train.minutes:
            raise XtrainError(
                "a Trainer has no loop that could keep to train.minutes. "
                "Call xtrain.train.train(config), or set train.steps instead"
            )
        self.has_own_objective = objective is not None
        self.schedule, self.callback = schedule, callback
        self.config = hooks.copy_config(config)
        self.world = parallel.world()
        self.rows = self.world.share(config.train.batch)  # this rank's sequences of each batch
        self.remarks: list[str] = []  # for the run's header
        self.steps = 0  # updates done
        self.stopped = False  # a callback sets it to end the run
        self.callback_metrics: dict[str, float | None] = {}  # of the last step
        self.hook_error: Exception | None = None  # what the schedule or the callback last raised
        self._random = Generator(np.random.SeedSequence(config.train.seed))  # alike on all ranks
        self._validation: dict[str, float] = {}  # if `evaluate` was called since the last update
        self._batches_ahead = 0  # of the steps. It is 0 unless the run has had another train.batch
        self._has_stepped = False
        self._was_cut_short = False
        self._divergence: Diverged | None = None

        start = self._read_start(own_model=model is not None)
        factory = model or build.factory_for(self.config.model.family)
        self._builds_stock_model = model is None and self.config.model.is_stock
        self._probes = not (self._builds_stock_model or continues)
        free_memory = self._choose_compute(gemm)
        with self._computing():
            self._refuse_early()
            rows = self.rows.stop - self.rows.start
            shards = self.world.size if self._may_shard else 1
            self.memory = Budget(self.config, rows, free_memory, self._builds_stock_model, shards)
            self._read_corpus(corpus, start.tokenizer if start else tokenizer)
            with self.memory.building():
                self.model = self._build_model(factory, start)
                self.optimizer = self._build_optimizer(optimizer)
                self._show_uses_to_muon()
                if groups:
                    optim.set_groups(self.optimizer, groups)
                self._check_sharding()
            self._parameter_watch = saving.ParameterWatch(self.model)
            self.loss_scaler = optim.LossScaler() if self.settings.precision == "fp16" else None
            self.packed = self._pack()  # the corpus, if its examples share sequences
            self.scorer = Scorer(self.model, self.corpus.tokenizer)
            self.objective = Objective(self.corpus.tokenizer.vocab_size, objective, loss)
            self._split_check = SplitCheck(self.model, self.objective, self.has_own_objective)
            self._modes = hooks.Modes(self.model)
            self.replay = backend.replay(self._train_on)
            self._last_loss, self._last_lr = backend.full((), 0), 0.0
        self.config_watch = hooks.ConfigWatch(self.config, self.optimizer)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Use this trainer's device and random numbers, in this thread only."""
        with backend.using(self.settings), ForwardPass(random=self._random):
            yield

    # ---- A step ----

    def step(self) -> None:
        """Queue one update. On a GPU this returns long before the update is done."""
        if self._was_cut_short:
            raise XtrainError("a second Ctrl-C left an update half done, so this trainer must stop")
        with hooks.interrupts_deferred(), self._computing(), self._tracing_divergence():
            self._follow_config()
            scheduled = self._scheduled()
            try:
                self._update(scheduled)
            except KeyboardInterrupt:
                self._was_cut_short = True
                raise
            if self.callback is not None:
                with self._calling_hook():
                    returned = self.callback(self)
                    terms = self.objective.names
                    self.callback_metrics = hooks.checked_metrics(returned, self._validation, terms)

    def _scheduled(self) -> dict[str, float]:
        """This step's `lr`, and whatever else the user's schedule sets."""
        if self.schedule is None:
            return {"lr": optim.learning_rate(self.config.optim, self.steps)}
        with self._calling_hook():
            return hooks.checked_schedule(self.schedule(self.steps), self.steps)

    def _update(self, scheduled: dict[str, float]) -> None:
        """The host's part of a step: whatever differs from one step to the next."""
        tokens, total_targets, key = self._draw(self.steps)
        self.optimizer.set_clock(self.steps, **scheduled)
        self.optimizer.raise_if_diverged(every=64)  # a replay skips the optimizer's own check
        self._prepare_replay()

        def work() -> Array:
            self._check_split(tokens, key)
            return self.replay(tokens[:, self.rows], total_targets, key)

        self._last_loss = self._fit(work)
        if not self._has_stepped:
            self._check_split(tokens, key)  # only a forward pass shows the extra losses
        self._last_lr = scheduled["lr"]
        self.steps += 1
        self._has_stepped = True
        self.callback_metrics, self._validation = {}, {}
        if self.settings.graph and self.objective.extra_losses_vary:  # a replay would repeat these
            obstacle = "a module sets its extra_loss only on some steps"
            self._stop_replaying(obstacle)
            warnings.warn(f"running without graph replay: {obstacle}", stacklevel=1)

    def _prepare_replay(self) -> None:
        """A replay runs no Python, so it would not notice what the user has done since the last."""
        if self._modes.have_changed():
            self.replay.clear()
        if self.settings.graph:  # whoever has kept a gradient gets a copy before it is overwritten
            for parameter in self.optimizer.parameters.values():
                if parameter.grad is not None:
                    start_gradient(parameter)

    def _draw(self, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The whole batch that follows so many updates, its count of targets, and dropout's key."""
        train, context = self.config.train, self.config.model.context
        number = steps + self._batches_ahead
        # (2, B, T): inputs and targets. Packing adds positions and documents.
        tokens = np.stack(self.data.train.batch(train.seed, number, train.batch, context))
        total_targets = np.array(max(1, np.count_nonzero(tokens[1] != -1)), np.float32)
        return tokens, total_targets, dropout_key(train.seed, steps)

    @property
    def sequences(self) -> int:
        """How many rows of the data's shuffled order are used up."""
        return (self.steps + self._batches_ahead) * self.config.train.batch

    def go_on_after(self, sequences: int) -> None:
        """Keep a continued run's place in its epoch, even if its batch has another size."""
        self._batches_ahead = ceil_div(sequences, self.config.train.batch) - self.steps

    def _check_split(self, tokens: np.ndarray, key: np.ndarray) -> None:
        """See that the result does not depend on the micro-batches and ranks."""
        if self._builds_stock_model and not self.has_own_objective:
            return
        parts = self._all_micro_batches()
        is_due = self._split_check.is_due(tokens, parts, self.steps)
        if self._has_stepped:  # from then on the ranks keep in step, as `_fit` does not repeat work
            is_due = any(self.world.gather(is_due))
        if is_due:
            before = dict(self.objective.scalars_over)
            self._modes.train()
            self._split_check.run(tokens, key, parts, self.steps)
            self.recapture_together()
            if self.objective.scalars_over != before:
                self.replay.clear()

    def _train_on(self, tokens: Array, total_targets: Array, key: Array) -> Array:
        """The device's part. With `compute.graph`, Python runs this twice, and then never again."""
        self._modes.train()
        self.objective.begin_step()
        batch = unpack(tokens, key, self.rows.start)._replace(
            total_targets=Tensor(total_targets), total_sequences=self.config.train.batch
        )
        all_reduce: AllReduce | None = None
        if isinstance(self.optimizer.shards, sharding.RankShards):
            all_reduce = self.optimizer.shards.sum_over_ranks
        elif self.all_reduce:
            all_reduce = functools.partial(self.world.all_reduce, by=self.all_reduce)
        if self.has_own_objective:
            all_reduce = functools.partial(self.objective.reduce, total_targets, all_reduce)
        micro_batches = batch.split(self.memory.accumulate)
        loss = train_step(
            self.model, self.optimizer, micro_batches, self._loss_of, self.loss_scaler, all_reduce
        )
        if self.world.size > 1:
            self.world.copy_buffers_of_first(self.model, self.all_reduce)
        return loss.array

    def _loss_of(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = self.objective(model, batch)
        if self.steps == 0:  # by now `forward` has had its chance to read the options too
            self._refuse_unread_options()
            self._parameter_watch.refuse_new(self.optimizer.parameters)
        return loss

    def _fit(self, work: Callable[[], T]) -> T:
        """Until a step has shown that the micro-batches fit, work that runs out is done again."""
        return work() if self._has_stepped else self.memory.fit(work, self.model, self.optimizer)

    @contextlib.contextmanager
    def _calling_hook(self) -> Iterator[None]:
        """Hooks run between updates, so after an error in one the run can still be saved."""
        try:
            with self.world.sharing_errors():
                try:
                    yield
                finally:
                    self._follow_config()
        except Exception as error:
            self.hook_error = error
            raise

    def _follow_config(self) -> None:
        """Let a change to the config take effect, or undo it and raise."""
        self._parameter_watch.refuse_unfrozen(self.optimizer.parameters)
        if self.config_watch.check(self.config, self.optimizer, self.schedule is not None):
            self.replay.clear()  # the graph holds the optimizer's old numbers

    def recapture_together(self) -> None:
        """Call it on every rank after other work on a GPU, which can make a rank capture its step
        again. NCCL needs all the ranks to do so, or none."""
        if self.all_reduce == "nccl" and self.world.size > 1:
            self.replay.clear()

    # ---- A step that was not finite ----

    @contextlib.contextmanager
    def _tracing_divergence(self) -> Iterator[None]:
        """No update has happened since the step that failed, so that step can be done again."""
        try:
            yield
        except Diverged as error:
            if self._divergence is None:
                with backend.lock, probe.state_restored(self.model):
                    self._divergence = tracing.explained(error, self._repeat(error.step))
            raise self._divergence from None

    def _repeat(self, step: int) -> Iterator[Tensor]:
        """The loss of each micro-batch, after its backward pass. Every rank goes through the whole
        batch, so that all find the same op without having to meet."""
        self._modes.train()
        tokens, total_targets, key = self._draw(step - 1)
        for rows in self._all_micro_batches():
            batch = batch_of(tokens, rows, key)._replace(
                total_targets=tensor(total_targets), total_sequences=self.config.train.batch
            )
            self.objective.begin_step()
            self.optimizer.zero_grad()
            with ForwardPass(batch, self.model.modules()) as forward:
                loss = forward.with_extra_losses(self.objective(self.model, batch))
            loss.backward()
            yield loss

    # ---- Results ----

    def metrics(self) -> dict[str, Any]:
        """The last step's `step`, `loss`, `lr` and `grad_norm`, and any other terms, as a dict.

        This waits for the device, and raises an error if training has diverged.
        """
        with self._computing(), self._tracing_divergence():
            self._parameter_watch.refuse_new(self.optimizer.parameters)  # a save may come next
            scalars = self._last_loss, self.optimizer.grad_norm, self.optimizer.failed_at
            loss, grad_norm, failed_at = (Tensor(x).item() for x in scalars)
            if failed_at or not math.isfinite(loss):
                raise self.optimizer.divergence(self.steps)
            line = {"step": self.steps, "loss": loss, "lr": self._last_lr, "grad_norm": grad_norm}
            scaling = self.loss_scaler.metrics() if self.loss_scaler else {}
            return line | self._terms() | scaling | self._expert_load() | self.callback_metrics

    def _terms(self) -> dict[str, float | None]:
        """The objective's other terms, and the modules' extra losses."""
        if not self.objective.names:
            return {}
        return means(sum(self.world.gather(self.objective.sums(self.memory.rows)), start=[]))

    def _expert_load(self) -> dict[str, list[list[float]]]:
        """For each layer, its experts' shares of the tokens since the last look."""
        shares = []
        for module in self.model.modules():
            if isinstance(module, Experts):
                load = np.sum(self.world.gather(module.load.numpy().astype(float)), axis=0)
                module.load.assign(0)
                if load.any():
                    shares.append((load / load.sum()).round(4).tolist())
        return {"expert_load": shares} if shares else {}

    def evaluate(self) -> dict[str, Any]:
        """`val_loss`, and `val_bits_per_byte` or the objective's other terms. It is empty if there
        is no validation split."""
        self._follow_config()
        if self.data.val is None:
            return {}
        windows = self.data.val.windows(self.config.model.context, self.config.train.eval_tokens)
        with self._computing():
            found = (
                self._score_objective(windows) if self.has_own_objective else self._score(windows)
            )
            self.recapture_together()
            if found["loss"] is None or not math.isfinite(found["loss"]):
                raise diverged(self.config.optim, self.steps, "the validation loss")
        self._validation = {f"val_{name}": value for name, value in found.items()}
        return dict(self._validation)

    def _score(self, windows: Sequence[np.ndarray]) -> dict[str, Any]:
        mine = [array[self.world.share(len(array))] for array in windows]
        own = self._fit(lambda: self.scorer.windows(*mine, rows=self.memory.micro_batch_size))
        first, *others = self.world.gather(own)
        score = sum(others, start=first)
        return {"loss": score.loss, "bits_per_byte": score.bits_per_byte}

    def _score_objective(self, windows: Sequence[np.ndarray]) -> dict[str, Any]:
        """The windows are cut as training batches are, which the objective is known to bear."""
        tokens, batch = np.stack(windows), self.config.train.batch
        count = tokens.shape[1]

        def repeated(parts: list[slice], offset: int) -> list[slice]:
            starts = range(offset, count, batch)
            bounds = [(at + part.start, at + part.stop) for at in starts for part in parts]
            return [slice(start, min(stop, count)) for start, stop in bounds if start < count]

        def work() -> list[Sum]:
            parts = repeated(self._all_micro_batches(), 0)
            own = repeated(self.micro_batches, self.rows.start)
            return validation_sums(self.model, self.objective, tokens, parts, own)

        return means(sum(self.world.gather(self._fit(work)), start=[]))

    def optimizer_state(self) -> dict[str, np.ndarray]:
        """For a checkpoint. Every rank must call it, and all except rank 0 get an empty dict."""
        with backend.using(self.settings):
            if self.world.rank == 0:
                return self.optimizer.state_dict()
            if self.is_sharded:
                for _ in self.optimizer.state_items():  # which sends this rank's parts
                    pass
            return {}

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.optimizer.shards, sharding.RankShards)

    @property
    def data(self) -> Corpus:
        """What the batches are drawn from."""
        return self.packed or self.corpus

    @property
    def micro_batches(self) -> list[slice]:
        """The rows of this rank's share that each micro-batch takes, once a step is done."""
        return _equal_parts(slice(0, self.memory.rows), self.memory.accumulate)

    def _all_micro_batches(self) -> list[slice]:
        """Every rank's, as rows of the whole batch, if the others split theirs as this one does."""
        shares = _equal_parts(slice(0, self.config.train.batch), self.world.size)
        return [part for rows in shares for part in _equal_parts(rows, self.memory.accumulate)]

    pieces = micro_batches  # its other public name

    @functools.cached_property
    def has_stock_model(self) -> bool:
        """Whether the config describes the model, even if a user's function built it."""
        with backend.using(self.settings):
            return self._builds_stock_model or interface.is_stock(self.model, self.config.model)

    # ---- Setting up, in the order of `__init__` ----

    def _read_start(self, own_model: bool) -> Pretrained | None:
        """The weights of `model.init`, which also decide the architecture and the tokenizer."""
        asked = self.config.model
        if not asked.init:
            return None
        start = self.world.in_turn(lambda: read_model(asked.init))
        start.allowed = self.world.first(lambda: start.allowed)  # other machines have no say
        self.config.model = start.config_for_tuning(asked, own_model)
        return start

    def _choose_compute(self, gemm: Callable[..., None] | None) -> int:
        """Settle `settings` and `all_reduce`. Returns this rank's bytes of free memory."""
        config, world = self.config, self.world
        if config.train.batch < world.size:
            raise XtrainError(
                f"train.batch = {config.train.batch}: expected at least one sequence for each "
                f"of the {world.size} processes"
            )
        if config.compute.device != "cpu":
            world.choose_gpu()
        keys = config_to_dict(config)["compute"] | {"gemm": gemm or config.compute.gemm}
        self.settings = settings = backend.choose(scales_loss=True, **keys)
        world.require_same("device", (settings.device, settings.precision, *settings.remarks))
        world.require_same("compute.cpu", settings.cpu)
        with backend.using(settings):
            sharers = world.sharers()
            self.all_reduce = parallel.choose_all_reduce(config.compute.all_reduce, sharers)
            if config.model.experts and not groups_on_device(settings.dtype):
                obstacle = 'experts are replayed only in bf16, with "cublas" or "tensor_core"'
                self._stop_replaying(obstacle)
            if self.all_reduce == "mpi":
                self._stop_replaying("gradients pass through the host on their way to MPI")
            return backend.free_memory() // sharers

    def _stop_replaying(self, obstacle: str) -> None:
        if self.settings.graph is True:
            raise XtrainError(f"compute.graph = true, but {obstacle}")
        self.settings = dataclasses.replace(self.settings, graph=False)

    def _refuse_early(self) -> None:
        """Mistakes that the first step would show too, but only after a long tokenization."""
        head_size = 64  # it suits every kernel, and a user's heads need not be the config's
        if self._builds_stock_model:
            head_size = self.config.model.head_width
            self._refuse_unread_options()
        if self.settings.attention != "auto":
            backend.attention_for(self.settings, head_size, self.config.model.dropout > 0)

    def _refuse_unread_options(self) -> None:
        options: Any = self.config.model.options  # an `Options`, though its key's type is `dict`
        options.refuse_unread()

    def _read_corpus(self, given: Corpus | None, tokenizer: Tokenizer | None) -> None:
        """Also fill in the keys that were left at 0."""
        config = self.config
        self.corpus = given or self.world.in_turn(
            lambda: prepare(config.data, config.model.context, tokenizer)
        )
        self.world.require_same("corpus", self.corpus.fingerprint)
        for split in self.corpus.train, self.corpus.val:
            if isinstance(split, Arrays):
                split.check_fit(config.model.context, self.has_own_objective)
        if tokenizer and tokenizer.fingerprint != self.corpus.tokenizer.fingerprint:
            raise XtrainError("the corpus was made with another tokenizer than the model's")
        # Tensor cores want sizes that divide by 64, so the vocabulary gets rows that no token uses.
        tokens = self.corpus.tokenizer.vocab_size
        rows = config.model.vocab_size or round_up(tokens, 64)
        if rows < tokens:
            raise XtrainError(
                f"model.vocab_size = {rows}: expected at least the tokenizer's {tokens}, or 0"
            )
        config.model = replace(config.model, vocab_size=rows)
        if config.model.family == "speedrun":
            config.model = speedrun.with_window(config.model)
        config.optim.decay_steps = config.optim.decay_steps or config.train.steps

    def _build_model(self, factory: build.Factory, start: Pretrained | None) -> nn.Module:
        config = self.config.model
        with building_on_host(bool(config.lora or config.freeze)):
            if self._probes:
                model, random_tensors = saving.build_checked(factory, config)
            else:
                model, random_tensors = build.construct(factory, config), []
        if start:
            if change := interface.changed_sources(model, start.sources):
                self.remarks.append(change)
            saving.load_weights(model, start.weights, start.config)
        saving.make_buffers(model, random_tensors)
        if self.world.size > 1 and not self._builds_stock_model:
            self.world.copy_weights_of_first(model)
        freeze(model, config)
        if start and (config.lora or config.freeze):
            self._refuse_unlearnable_tokens(model, start)
        if self._probes:
            vocab = self.corpus.tokenizer.vocab_size
            self.world.first(lambda: probe.require_causal(model, vocab, config.context))
        if config.lora and (names := lora.left_out(model)):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            listed = ", ".join(names[:3]) + more
            self.remarks.append(
                f"model.lora adapts only nn.Linear, so these stay as they are: {listed}"
            )
        if self.settings.precision == "fp8" and not any(map(fp8.gains, model.parameters())):
            self.remarks.append("no layer is large enough to gain from FP8, so all work in bf16")
        return model

    def _refuse_unlearnable_tokens(self, model: nn.Module, start: Pretrained) -> None:
        tokenizer = self.corpus.tokenizer
        taught = self.corpus.added_targets(self.config.model.context)
        rivals = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.end_tokens)
        if tokens := unlearnable_tokens(model, start.weights, taught, rivals):
            raise XtrainError(
                f"the model could never learn to write {tokenizer.decode(tokens[:1])}, as the data "
                "asks: pretraining left that token's row like those of unused tokens, and this run "
                "freezes it. Start from an instruction-tuned model, or train the embedding and the "
                "head too: set model.lora=0, and leave them out of model.freeze"
            )

    @property
    def _may_shard(self) -> bool:
        """As far as is known before the model is built. A callback may read the gradients, or ask
        for the optimizer's state on one rank, and a sharded optimizer allows neither."""
        asked = self.config.compute.shard
        if asked == "auto":
            return self.world.size > 1 and self.callback is None
        return asked and bool(self.all_reduce)

    def _build_optimizer(self, factory: OptimizerFactory | None) -> optim.Optimizer:
        factory = factory or optim.BY_NAME[self.config.optim.name]
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        is_wanted = self.config.compute.shard is True or trained >= sharding.WORTHWHILE
        if not (self._may_shard and is_wanted):
            return factory(self.model, self.config.optim)
        shards = functools.partial(sharding.RankShards, world=self.world, by=self.all_reduce)
        with new_shards.using(shards):
            return factory(self.model, self.config.optim)

    def _check_sharding(self) -> None:
        obstacle = self.is_sharded and self.world.first(lambda: sharding.obstacle(self.optimizer))
        if not obstacle:
            return
        if self.config.compute.shard is True:
            raise XtrainError(f"compute.shard = true, but {obstacle}")
        self.remarks.append(f"the optimizer is not sharded: {obstacle}")
        self.optimizer.set_shards(Shards(self.optimizer.flat))

    def _show_uses_to_muon(self) -> None:
        def choose() -> set[str]:
            uses = probe.uses_of_matrices(self.model, self.config.model.context)
            return hidden_matrices(self.model, uses)

        if self.optimizer.for_the_rest:
            self.optimizer.set_hidden(self.world.first(choose))

    def _pack(self) -> Corpus | None:
        """The corpus with several examples in a sequence, or None if each gets its own."""
        asked, context = self.config.data.pack, self.config.model.context
        packable = Conversations if asked == "auto" else Examples
        if not asked or not self.corpus.trains_on(packable):
            return None
        if self.has_own_objective:
            obstacle = "an objective takes each row for one example"
        elif self.settings.attention == "cudnn":
            obstacle = 'compute.attention = "cudnn" cannot keep examples apart'
        else:
            vocab = self.corpus.tokenizer.vocab_size
            obstacle = self.world.first(lambda: probe.packing_obstacle(self.model, vocab, context))
        if not obstacle:
            return self.corpus.packed(context)
        if asked is True:
            raise XtrainError(f"data.pack = true, but {obstacle}")
        self.remarks.append(f"conversations are padded, and not packed: {obstacle}")
        return None


def _equal_parts(rows: slice, count: int) -> list[slice]:
    """Their sizes differ by one at most, and none is empty."""
    size = rows.stop - rows.start
    bounds = [rows.start + size * i // count for i in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds) if start < stop]
