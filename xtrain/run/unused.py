"""Every key that was given is either used, or named as unused with the reason."""

from collections.abc import Collection, Iterator

from xtrain import optim
from xtrain.backend import Settings
from xtrain.config import Config, DataConfig, ModelConfig
from xtrain.config.loading import changed_keys
from xtrain.data.examples import Examples
from xtrain.models.build import StockModel
from xtrain.trainer import Trainer
from xtrain.user_model.interface import is_causal

_Rule = tuple[object, str, str]  # whether it holds, the reason, and the keys that it leaves unused
_SCHEDULE = "optim.min_lr optim.warmup optim.decay_steps optim.schedule optim.hold"
_SAMPLES, _EVALUATIONS = "train.prompt train.sample_every", "train.eval_every train.eval_tokens"
_FILES = "run.dir train.tensorboard train.log_every train.save_every"
_SCALING, _WINDOW = "model.rope_turns model.rope_context", "model.window model.full_layers"
_FOR_TUNING = ("init", "freeze", "lora", "lora_scale")
_FOR_ANY_MODEL = ("family", "options", "context", "positions", "vocab_size", *_FOR_TUNING)


def notes(
    trainer: Trainer, asked: Config, given: Collection[str], parts: Collection[str]
) -> list[str]:
    """`asked` is the config that the trainer was made from, and `parts` came from Python."""
    found: dict[str, str] = {}
    for holds, why, keys in _rules(trainer, asked, parts):
        for key in keys.split() if holds else ():
            found.setdefault(key, why)
    by_reason: dict[str, list[str]] = {}
    for key, why in found.items():
        if key in given:
            by_reason.setdefault(f"not used, since {why}", []).append(key)
    if not isinstance(trainer.model, StockModel):  # what it reads cannot be seen from outside
        sizes = [f"model.{x}" for x in ModelConfig.__struct_fields__ if x not in _FOR_ANY_MODEL]
        by_reason["used only if your class reads them"] = [key for key in sizes if key in given]
    return [f"{why}: {', '.join(keys)}" for why, keys in by_reason.items() if keys]


def _rules(trainer: Trainer, asked: Config, parts: Collection[str]) -> Iterator[_Rule]:
    """The first rule that names a key gives its reason."""
    model, train = trainer.config.model, trainer.config.train
    data_keys = " ".join(f"data.{key}" for key in DataConfig.__struct_fields__ if key != "pack")
    yield not trainer.corpus.trains_on(Examples), "the data is running text", "data.pack"
    yield "corpus" in parts, "the corpus comes from Python", data_keys
    yield from ((True, why, key) for key, why in trainer.corpus.unused.items())

    overruled = changed_keys(asked, Config(model=model)) - {"model.options"}
    overruled = {key for key in overruled if key.startswith("model.")}
    yield model.init, "model.init brings its own", " ".join(sorted(overruled))
    if trainer.has_stock_model:
        yield not model.experts, "model.experts is 0", "model.active_experts model.balance"
        rotation = f"model.rope_base model.rope_factor {_SCALING}"
        yield model.family == "gpt2", "gpt2 learns its positions", rotation
        yield model.rope_factor == 1, "model.rope_factor is 1", _SCALING
        if model.family == "speedrun":
            yield True, "speedrun always has QK-norm and its own head", "model.qk_norm model.tied"
            yield True, "speedrun has its own pattern of windows", "model.full_layers"
            yield model.layers == 1, "the last block has no window", "model.window"
        else:
            yield not model.window, "model.window is 0", "model.full_layers"
            yield model.window >= model.longest, "no sequence is longer than the window", _WINDOW
            yield model.full_layers >= model.layers, "every block is a full layer", "model.window"
    yield not model.lora, "model.lora is 0", "model.lora_scale"
    yield 0 < model.positions < model.context, "model.context is larger", "model.positions"

    yield from _of_the_optimizer(trainer, parts)

    everything = f"{_FILES} {_EVALUATIONS} {_SAMPLES} train.sample_tokens train.task"
    yield train.profile, "train.profile only times a step", everything
    yield train.profile and asked.train.minutes, "train.profile only times a step", "train.minutes"
    of_text = "train.eval_tokens" if train.task else _EVALUATIONS
    yield trainer.corpus.val is None, "there is no validation split", of_text
    samples = f"{_SAMPLES} train.sample_tokens"
    yield not is_causal(trainer.model), "the model says causal = False", samples
    yield not train.sample_tokens, "train.sample_tokens is 0", _SAMPLES

    yield "gemm" in parts, "the gemm comes from Python", "compute.gemm"
    yield from of_compute(asked, trainer.settings, trainer.all_reduce)


def _of_the_optimizer(trainer: Trainer, parts: Collection[str]) -> Iterator[_Rule]:
    config, optimizer = trainer.config.optim, trainer.optimizer
    kinds = {optimizer.treatment(name).optimizer_class for name in optimizer.parameters}
    kinds.add(type(optimizer))
    warmup = "optim.momentum_warmup optim.momentum_start"
    yield "optimizer" in parts, "the optimizer comes from Python", "optim.name"
    yield kinds == {optim.AdamW}, "the optimizer is AdamW", f"optim.muon_lr optim.momentum {warmup}"
    yield not optimizer.for_the_rest, "the optimizer is not Muon", "optim.embedding_lr"
    yield not optimizer.embeddings, "no embedding is apart from the head", "optim.embedding_lr"
    yield not config.momentum_warmup, "optim.momentum_warmup is 0", "optim.momentum_start"
    yield kinds == {optim.SGD}, "the optimizer is SGD", "optim.muon_lr optim.betas optim.eps"
    if "schedule" in parts:  # Muon's learning rate and a group's are in proportion to optim.lr
        has_one_lr = kinds <= {optim.AdamW, optim.SGD} and not optimizer.groups
        yield has_one_lr, "the schedule comes from Python", "optim.lr"
        yield True, "the schedule comes from Python", _SCHEDULE
    else:
        yield not config.lr, "optim.lr is 0", f"optim.muon_lr optim.embedding_lr {_SCHEDULE}"
        yield config.schedule != "linear", 'optim.schedule is not "linear"', "optim.hold"


def of_compute(asked: Config, settings: Settings, all_reduce: str = "") -> Iterator[_Rule]:
    compute = asked.compute
    yield compute.tuning and settings.gemm != "cublas", "the gemm is not cuBLAS", "compute.tuning"
    nothing_to_add = compute.all_reduce != "auto" and not all_reduce
    yield nothing_to_add, "there is one process", "compute.all_reduce"
    yield compute.shard is True and not all_reduce, "there is one process", "compute.shard"
