"""From a config to a model: a stock family, or the class that `model.family` names."""

import copy
from collections.abc import Callable

from xtrain import nn
from xtrain.config import ModelConfig, family
from xtrain.config.options import Options, storable
from xtrain.errors import XtrainError
from xtrain.models.gpt2 import GPT2
from xtrain.models.llama import Llama
from xtrain.models.speedrun import Speedrun
from xtrain.models.transformer import Transformer

Factory = Callable[[ModelConfig], nn.Module]
FAMILIES: dict[str, Factory] = {"gpt2": GPT2, "llama": Llama, "speedrun": Speedrun}
StockModel = Transformer | Speedrun  # for `isinstance`, which also finds a user's subclasses


def build_model(config: ModelConfig) -> nn.Module:
    """A model with fresh weights, on the current device. `config.vocab_size` must be set."""
    return factory_for(config.family)(config)


def factory_for(name: str) -> Factory:
    """For a class of the user's, this runs its file."""
    if name in FAMILIES:
        return FAMILIES[name]
    found = family.load(name)

    def build(config: ModelConfig) -> nn.Module:
        config = copy.copy(config)
        config.context = config.longest  # so a table of positions still fits when tuned on fewer
        model = construct(found.construct, config)
        vars(model).setdefault("config", config)
        vars(model)["_sources"] = found.sources
        return model

    vars(build)["family"] = name
    return build


def construct(factory: Factory, config: ModelConfig) -> nn.Module:
    config = copy.copy(config)  # what the model does to it is not saved as the run's
    options = config.options
    config.options = Options(storable(options), getattr(options, "read", None))
    model = factory(config)
    if not isinstance(model, nn.Module):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise XtrainError(f"the model is a {kind}: expected an xtrain.nn.Module")
    vars(model).setdefault("_built_from", config)  # it need not keep its config itself
    return model
