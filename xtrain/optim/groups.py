"""Parameters that are picked by name: to be frozen, or to have a rate and a decay of their own."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from xtrain import backend
from xtrain.backend.types import HALVES, Array
from xtrain.config import ModelConfig, OptimConfig
from xtrain.errors import XtrainError
from xtrain.nn import Module
from xtrain.optim.optimizer import Optimizer
from xtrain.tuning import frozen, lora

_GROUP = 'a list such as [{"params": "blocks.0.*", "lr": 1e-4, "weight_decay": 0}]'


def matching(globs: Sequence[str], names: Collection[str], what: str) -> list[str]:
    """A module's name stands for all the parameters in it."""
    found = []
    for glob in globs:
        some = [name for name in names if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")]
        if not some:
            examples = ", ".join(itertools.islice(names, 8))
            raise XtrainError(
                f"{glob!r} in {what}. There are {examples}{', ...' * (len(names) > 8)}"
            )
        found += some
    return found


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
    if (dtype := backend.current().dtype) in HALVES:  # round them once, and not in every pass
        for parameter in (p for p in fixed if p.dtype != dtype):
            parameter._bf16 = backend.cast(parameter.array, dtype)


def set_groups(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> None:
    """Give some parameters their own peak `lr` or `weight_decay`. The first group that has a
    parameter decides both. Call it once, before the first step."""
    if not isinstance(groups, list | tuple) or not all(map(_is_group, groups)):
        raise XtrainError(f"groups = {groups!r}: expected {_GROUP}")
    chosen: dict[str, dict[str, float]] = {}
    for group in groups:
        keys = {key: value for key, value in group.items() if key != "params"}
        try:
            checked = OptimConfig(**keys)
        except XtrainError as error:
            raise XtrainError(f"groups: {str(error).removeprefix('optim.')}") from None
        if "lr" in keys and not optimizer.config.lr:
            raise XtrainError("a group's lr follows the schedule of optim.lr, which cannot be 0")
        globs = [group["params"]] if isinstance(group["params"], str) else group["params"]
        for name in matching(globs, optimizer.parameters, "groups matches no trained parameter"):
            chosen.setdefault(name, {key: getattr(checked, key) for key in keys})
    grouped = _Grouped(optimizer, chosen)
    vars(optimizer).update(rates=grouped.rates, update=grouped.update)


def _is_group(group: Any) -> bool:
    if not isinstance(group, Mapping) or not group.keys() <= {"params", "lr", "weight_decay"}:
        return False
    globs = group.get("params")
    return isinstance(globs, str | list | tuple) and all(isinstance(x, str) for x in globs)


class _Grouped:
    """Answers for an optimizer's `rates`, and makes up for an `update` that never asks."""

    def __init__(self, optimizer: Optimizer, chosen: dict[str, dict[str, float]]) -> None:
        self.optimizer, self.chosen, self.asked = optimizer, chosen, False
        self.usual_rates, self.usual_update = optimizer.rates, optimizer.update

    def rates(self, name: str) -> tuple[float, float]:
        self.asked = True
        (multiple, weight_decay), group = self.usual_rates(name), self.chosen.get(name, {})
        multiple = group["lr"] / self.optimizer.config.lr if "lr" in group else multiple
        return multiple, group.get("weight_decay", weight_decay)

    def update(self, scale: Array) -> None:
        """A step is in proportion to its rate, so it can be stretched after it is taken."""
        optimizer, before = self.optimizer, []
        rates = {name: group["lr"] for name, group in self.chosen.items() if "lr" in group}
        for lr, names in itertools.groupby([] if self.asked else optimizer.parameters, rates.get):
            if lr is not None:
                part = optimizer.span(list(names))
                old = backend.elementwise(lambda w: w, optimizer.weights[part])
                before.append((part, old, lr / optimizer.config.lr))
        self.usual_update(scale)
        if self.asked:
            return
        if any("weight_decay" in group for group in self.chosen.values()):
            raise XtrainError(
                f"{type(optimizer).__name__}.update cannot give a group its weight_decay, "
                "unless it takes each parameter's from self.rates(name)"
            )
        for part, old, multiple in before:
            optimizer.apply(_stretched, [], old, multiple, part=part)


def _stretched(new: Any, grad: Any, old: Any, multiple: float) -> Any:
    return old + multiple * (new - old)
