"""Parameter groups: parameters, picked by name, with an optimizer or numbers of their own."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from xtrain.config import OptimConfig
from xtrain.config.keys import checked_groups
from xtrain.errors import XtrainError
from xtrain.tensor import Tensor

BY_NAME: dict[str, Any] = {}  # the classes that a config can name. `__init__.py` fills this in


class Group(NamedTuple):
    """What a parameter group has of its own. None means the usual value."""

    number: int = 0  # its place among the groups, counting from 1
    optimizer: Any = None  # a subclass of `Optimizer`
    lr: float | None = None
    betas: tuple[float, float] | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    eps: float | None = None


def checked(groups: object) -> tuple[dict[str, Any], ...]:
    """Groups from Python, which may also name an optimizer by its class."""
    return checked_groups(groups, "groups", is_optimizer=lambda x: hasattr(x, "for_the_rest"))


def by_parameter(
    groups: Sequence[Mapping[str, Any]],
    parameters: Mapping[str, Tensor],
    config: OptimConfig,
    embeddings: Sequence[str],
) -> dict[str, Group]:
    """The first group that has a parameter decides all of its keys. `config.embedding_lr` makes
    a last group of the `embeddings`."""
    chosen: dict[str, Group] = {}
    for number, given in enumerate(groups, 1):
        keys = {key: value for key, value in given.items() if key != "params"}
        if isinstance(keys.get("optimizer"), str):
            keys["optimizer"] = BY_NAME[keys["optimizer"]]
        group = Group(number, **keys)
        if group.lr is not None and not config.lr:
            raise XtrainError("a group's lr follows the schedule of optim.lr, which cannot be 0")
        names = matching(given["params"], parameters, "groups matches no trained parameter")
        if group.optimizer and group.optimizer.for_the_rest:  # so its rule is only for matrices
            names = [name for name in names if parameters[name].ndim > 1]
            if not names:
                kind = group.optimizer.__name__
                raise XtrainError(f"{kind} takes only matrices, and {given['params']} has none")
        for name in names:
            chosen.setdefault(name, group)
    if config.embedding_lr and config.lr:
        last = Group(len(groups) + 1, lr=config.embedding_lr, weight_decay=0.0)
        chosen = {name: last for name in embeddings if name in parameters} | chosen
    return chosen


def matching(globs: Sequence[str], names: Collection[str], what: str) -> list[str]:
    """The names that the globs match. A module's name stands for all the parameters in it."""
    found = []
    for glob in globs:
        some = [name for name in names if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")]
        if not some:
            examples = ", ".join(itertools.islice(names, 8))
            more = ", ..." if len(names) > 8 else ""
            raise XtrainError(f"{glob!r} in {what}. There are {examples}{more}")
        found += some
    return found
