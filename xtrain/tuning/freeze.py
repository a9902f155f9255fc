"""Applying `model.lora` and `model.freeze` to a new model."""

from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.nn import Module, keep_half_copies
from xtrain.optim.groups import matching
from xtrain.tuning import frozen, lora


def freeze(model: Module, config: ModelConfig) -> None:
    """Do as `model.lora` and `model.freeze` say, before the optimizer is made, which then keeps
    nothing for the frozen. What the model froze itself stays its own to change, as a buffer is."""
    chosen: set[str] = set()
    if config.lora:
        chosen.update(name for name, _ in model.named_parameters())
        lora.attach(model, config)
    parameters = dict(model.named_parameters())
    chosen.update(matching(config.freeze, parameters, "model.freeze matches no parameter"))
    for name, parameter in parameters.items():
        if name in chosen and parameter.requires_grad:
            frozen.hold(name, parameter)
    lora.drop_frozen(model)
    fixed = [p for p in model.parameters() if not p.requires_grad]
    if config.freeze and len(fixed) == len(model.parameters()):
        raise XtrainError(f"model.freeze = {list(config.freeze)} leaves no parameter to train")
    keep_half_copies(fixed)
