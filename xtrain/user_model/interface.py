"""What xtrain asks of any model, and what it can tell about one without running it."""

import inspect

import numpy as np

from xtrain import backend, nn, trees
from xtrain.backend.types import Shape, is_float
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models import FAMILIES
from xtrain.models.build import StockModel
from xtrain.models.cache import KVCache
from xtrain.tensor import Tensor
from xtrain.tuning import lora
from xtrain.tuning.freeze import Frozen

# ---- Calling it ----


def checked_logits(logits: object, ids_shape: Shape, vocab: int) -> Tensor:
    """What `forward` returned for ids of this shape, once it is seen to be logits."""
    if isinstance(logits, Tensor):
        fits = logits.shape[:-1] == ids_shape and logits.shape[-1] >= vocab
        if fits and is_float(logits.dtype):
            return logits
        found = f"{logits.dtype} of shape {logits.shape}"
    else:
        found = f"a {type(logits).__name__}"
    B, T = ids_shape
    raise XtrainError(
        f"the model's forward returned {found} for ids of shape {ids_shape}: expected logits of "
        f"shape ({B}, {T}, config.vocab_size), with at least {vocab} columns"
    )


def is_causal(model: nn.Module) -> bool:
    """Whether it claims that no position sees a later one. Its class may say `causal = False`."""
    return getattr(model, "causal", True) is not False


def takes_cache(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters
    passes_on = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
    return "cache" in parameters or (passes_on and isinstance(model, StockModel))


def logits_with_cache(model: nn.Module, ids: Tensor, cache: KVCache) -> Tensor:
    """For a model that `takes_cache`: logits (B, T, V), or only the last position's (B, 1, V)."""
    by_name = "cache" in inspect.signature(model.forward).parameters
    cache.begin_pass()
    logits = model(ids, cache=cache) if by_name else model(ids, cache)
    cache.finish_writing()
    if isinstance(logits, Tensor) and logits.shape[:-1] == (len(ids), 1):
        return logits
    return checked_logits(logits, ids.shape, 1)


# ---- Where it came from ----


def config_of(model: nn.Module) -> ModelConfig | None:
    """The config that it was built from, or None if it was made by hand."""
    return model.config if isinstance(model, StockModel) else vars(model).get("_built_from")


def max_context(model: nn.Module) -> int:
    """The most tokens that it accepts, or 0 if it was made by hand and does not say."""
    config = config_of(model)
    return config.longest if config else 0


def check_growth(old: ModelConfig, context: int, source: str) -> None:
    """GPT-2 can be refused before its data is read. Other models are judged by their weights."""
    if old.family == "gpt2" and context > old.longest:
        raise XtrainError(
            f"model.context = {context}: expected at most the {old.longest} positions of {source}. "
            "They are learned, and only rotary positions can grow"
        )


def sources_of(model: nn.Module) -> dict[str, str]:
    """The SHA-256 of each file that defines its class, if `model.family` named that."""
    return vars(model).get("_sources", {})


def changed_sources(model: nn.Module, recorded: dict[str, str]) -> str:
    """A sentence, or "". Files are known by their content, since they may have moved."""
    digests = recorded.values()
    changed = [file for file, digest in sources_of(model).items() if digest not in digests]
    if not (changed and recorded):
        return ""
    return f"the model's source has changed since these weights were saved: {', '.join(changed)}"


def has_only_our_code(model: nn.Module) -> bool:
    """Whether all its modules, and any functions that they hold, come with xtrain."""
    callables = [x for _, x in nn.walk(model) if callable(x)]
    classes = {type(x) for x in callables if isinstance(x, nn.Module)}
    code = [x for x in callables if type(x) not in classes]
    code += [*classes, *(kind.forward for kind in classes)]  # a class may have been patched
    return all(str(getattr(x, "__module__", "")).startswith("xtrain.") for x in code)


def is_stock(model: nn.Module, config: ModelConfig) -> bool:
    """Whether `config` alone builds this model again. Its weights may have any values, and any of
    them may be frozen or have adapters."""
    if type(model) is not FAMILIES.get(config.family):
        return False
    structure = _structure(model)
    with backend.using(backend.Settings()), nn.blank_weights():  # on the CPU
        return structure == _structure(FAMILIES[config.family](config))


_BEFORE_TUNING: dict[type, type] = {lora.LoRALinear: nn.Linear, Frozen: nn.Parameter}


def _structure(model: nn.Module) -> dict[str, tuple[type, object]]:
    """The class of everything that the model holds, and what else two equal models share."""
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    structure = {}
    for name, value in nn.walk(model):
        if lora.is_named(name, "training", "_built_from", *lora.ATTRIBUTES):
            continue
        if isinstance(value, nn.Parameter):
            detail: object = value.shape, first_names[id(value)]  # which shows what is shared
        elif isinstance(value, Tensor | np.ndarray):
            detail = np.asarray(value).tolist()
        elif isinstance(value, (nn.Module, *trees.CONTAINERS)):
            detail = None  # the walk goes on to its contents
        else:
            detail = value
        structure[name] = _BEFORE_TUNING.get(type(value), type(value)), detail
    return structure
