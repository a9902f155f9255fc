"""What a trainer settles before it starts: the model, the device, the corpus and the config."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from xtrain import backend, nn, optim, parallel
from xtrain.backend import Settings
from xtrain.backend.matmuls import groups_on_device
from xtrain.backend.types import round_up
from xtrain.config import Config, ModelConfig, config_to_dict
from xtrain.data import Corpus, Tokenizer, prepare
from xtrain.errors import XtrainError
from xtrain.models import build
from xtrain.ops import fp8
from xtrain.pretrained import Pretrained, read_model
from xtrain.tuning import frozen, lora
from xtrain.tuning.freeze import freeze
from xtrain.user_model import own

OPTIMIZERS = {"adamw": optim.AdamW, "muon": optim.Muon, "sgd": optim.SGD}


class Plan:
    """Which model is to be made, and with what weights. It is settled before the corpus is read."""

    def __init__(
        self, config: Config, factory: build.Factory | None, tokenizer: Tokenizer | None
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.remarks: list[str] = []
        self.start: Pretrained | None = None
        if config.model.init:
            self._read_start(config.model, factory)
        model = self.config.model
        self.own_model = factory is not None or not model.is_stock
        self.factory = factory or build.factory_for(model.family)
        if not self.own_model:
            options: Any = model.options
            options.refuse_unread()

    def _read_start(self, asked: ModelConfig, factory: build.Factory | None) -> None:
        world = parallel.world()
        self.start = start = world.in_turn(lambda: read_model(asked.init))
        start.allowed = world.first(lambda: start.allowed)  # other machines have no say
        model = start.config_for_tuning(asked, own_model=factory is not None)
        self.config, self.tokenizer = replace(self.config, model=model), start.tokenizer

    def build(
        self, config: Config, optimizer: Any, groups: Sequence[dict[str, Any]] | None
    ) -> tuple[nn.Module, optim.Optimizer]:
        with frozen.building_on_host(bool(config.model.lora or config.model.freeze)):
            model = build.construct(self.factory, config.model)
        if self.start:
            self.remarks += filter(None, [own.changed_sources(model, self.start.sources)])
            model.load_state_dict(self.start.weights)
        freeze(model, config.model)
        if config.model.lora and (names := lora.left_out(model)):
            self.remarks.append(
                "model.lora adapts only nn.Linear, so these stay as they are: "
                + ", ".join(names[:3])
                + f" and {len(names) - 3} more" * (len(names) > 3)
            )
        if backend.current().precision == "fp8" and not any(map(fp8.gains, model.parameters())):
            self.remarks.append("no layer is large enough to gain from FP8, so all work in bf16")
        made = (optimizer or OPTIMIZERS[config.optim.name])(model, config.optim)
        if groups:
            optim.set_groups(made, groups)
        return model, made


def choose_compute(plan: Plan, gemm: Callable[..., None] | None) -> tuple[Settings, str, int]:
    """The settings, the way to all-reduce, and the bytes of memory that are this rank's."""
    config, world = plan.config, parallel.world()
    if config.train.batch < world.size:
        raise XtrainError(
            f"train.batch = {config.train.batch}: expected at least one sequence for each "
            f"of the {world.size} processes"
        )
    if config.compute.device != "cpu":
        world.choose_gpu()
    keys = config_to_dict(config)["compute"] | ({"gemm": gemm} if gemm else {})
    settings = backend.choose(scales_loss=True, **keys)
    _same_on_every_rank("device", (settings.device, settings.precision, *settings.remarks))
    _same_on_every_rank("compute.cpu", settings.cpu)
    with backend.use(settings):
        sharers = world.sharers()
        all_reduce = parallel.choose_all_reduce(config.compute.all_reduce, sharers)
        free = backend.free_memory() // sharers
    # A form of attention that cannot run is refused here, before there is a run folder. The heads
    # of a user's class need not be the config's, so a size that suits every form stands in.
    head_size = 64 if plan.own_model else config.model.head_width
    if settings.attention != "auto":
        backend.attention_for(settings, head_size, config.model.dropout > 0)
    if config.model.experts:
        with backend.use(settings):
            if not groups_on_device(settings.dtype):
                obstacle = 'experts are replayed only in bf16, with "cublas" or "tensor_core"'
                settings = without_replay(settings, obstacle)
    if all_reduce == "mpi":
        settings = without_replay(settings, "gradients pass through the host on their way to MPI")
    return settings, all_reduce, free


def without_replay(settings: Settings, obstacle: str, warn: bool = False) -> Settings:
    if settings.graph is True:
        raise XtrainError(f"compute.graph = true, but {obstacle}")
    if warn:
        warnings.warn(f"running without graph replay: {obstacle}", stacklevel=1)
    return dataclasses.replace(settings, graph=False)


def read_corpus(config: Config, given: Corpus | None, tokenizer: Tokenizer | None) -> Corpus:
    data, context = config.data, config.model.context
    corpus = given or parallel.world().in_turn(lambda: prepare(data, context, tokenizer))
    _same_on_every_rank("corpus", corpus.fingerprint)
    if tokenizer and tokenizer.fingerprint != corpus.tokenizer.fingerprint:
        raise XtrainError("the corpus was made with another tokenizer than the model's")
    return corpus


def filled_in(config: Config, tokenizer: Tokenizer) -> Config:
    # Tensor cores want sizes that divide by 64, so the vocabulary gets rows that no token uses.
    rows = config.model.vocab_size or round_up(tokenizer.vocab_size, 64)
    if rows < tokenizer.vocab_size:
        raise XtrainError(
            f"model.vocab_size = {rows}: expected at least the tokenizer's "
            f"{tokenizer.vocab_size}, or 0"
        )
    decay_steps = config.optim.decay_steps or config.train.steps
    return replace(
        config,
        model=replace(config.model, vocab_size=rows),
        optim=replace(config.optim, decay_steps=decay_steps),
    )


def _same_on_every_rank(what: str, value: Any) -> None:
    values = parallel.world().gather(value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise XtrainError(f"ranks 0 and {rank} differ in their {what}: {values[0]} and {other}")
