"""Parameter groups: parameters, picked by name, with a learning rate or a decay of their own."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from xtrain.config import OptimConfig
from xtrain.errors import XtrainError
from xtrain.optim.optimizer import Group, Optimizer

_EXAMPLE = 'a list such as [{"params": "blocks.0.*", "lr": 1e-4, "weight_decay": 0}]'


def set_groups(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> None:
    """Give some parameters their own peak `lr` or `weight_decay`. The first group that has a
    parameter decides both. Call it before the first step."""
    if not isinstance(groups, list | tuple) or not all(map(_is_group, groups)):
        raise XtrainError(f"groups = {groups!r}: expected {_EXAMPLE}")
    chosen: dict[str, Group] = {}
    for given in groups:
        group = _checked({key: value for key, value in given.items() if key != "params"})
        if group.lr is not None and not optimizer.config.lr:
            raise XtrainError("a group's lr follows the schedule of optim.lr, which cannot be 0")
        globs = [given["params"]] if isinstance(given["params"], str) else given["params"]
        for name in matching(globs, optimizer.parameters, "groups matches no trained parameter"):
            chosen.setdefault(name, group)
    optimizer.groups = chosen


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


def _is_group(group: object) -> bool:
    if not isinstance(group, Mapping) or not group.keys() <= {"params", *Group._fields}:
        return False
    globs = group.get("params")
    return isinstance(globs, str | list | tuple) and all(isinstance(x, str) for x in globs)


def _checked(keys: dict[str, Any]) -> Group:
    try:
        config = OptimConfig(**keys)  # which knows each key's range
    except XtrainError as error:
        raise XtrainError(f"groups: {str(error).removeprefix('optim.')}") from None
    return Group(**{key: getattr(config, key) for key in keys})
