"""Which tensors are views of one another. In-place operations need to know.

A `Family` is an alias set: a tensor and its views. A tensor's `kinship` is its place in one.
"""

import weakref
from typing import Any, NamedTuple

from xtrain.tensor import Tensor


class Family:
    """A tensor and its views, held weakly."""

    def __init__(self) -> None:
        self._members: list[weakref.ref[Tensor]] = []
        self._prune_at = 8
        self.read_only = ""  # if they may not be written to, why not
        self.expansions: list[weakref.ref[Family]] = []  # see `expanded`

    def add(self, x: Tensor, branch: object) -> None:
        object.__setattr__(x, "kinship", Kinship(self, branch))  # this leaves a lazy tensor lazy
        self._members.append(weakref.ref(x))
        if len(self._members) >= self._prune_at:  # a weight may get a new view in every step
            self._members = [weakref.ref(member) for member in self.alive()]
            self._prune_at = 2 * len(self._members) + 8

    def alive(self) -> list[Tensor]:
        return [x for reference in self._members if (x := reference()) is not None]

    def is_expanded(self) -> bool:
        return any(reference() for reference in self.expansions)


class Kinship(NamedTuple):
    family: Family
    branch: object  # views of one branch pass gradients to each other. `detach` starts another

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a deep copy of a tensor has memory of its own, and no family


def kinship_of(x: Tensor) -> Kinship:
    if x.kinship is None:
        Family().add(x, branch=object())
    return x.kinship


def link(x: Tensor, view: Tensor, passes_gradient: bool) -> Tensor:
    """Note that `view` may share the memory of x, and return it."""
    family, branch = kinship_of(x)
    if view.kinship is None or view.kinship.family is not family:
        family.add(view, branch if passes_gradient else object())
    return view


def read_only(x: Tensor, why: str) -> Tensor:
    kinship_of(x).family.read_only = why
    return x


def expanded(x: Tensor, expansion: Tensor) -> Tensor:
    """`expand` makes a copy where PyTorch makes a view. A write to one side would not show in the
    other, so it is refused for as long as the expansion lives."""
    family = kinship_of(x).family
    family.expansions = [earlier for earlier in family.expansions if earlier()]
    family.expansions.append(weakref.ref(kinship_of(expansion).family))
    return read_only(expansion, "it comes from `expand`")
