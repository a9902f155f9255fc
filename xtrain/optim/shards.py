"""The places at which several ranks can share an optimizer's work. A first reading can skip this.

Here there is one shard, which is everything. `xtrain/sharding.py` has one for each rank.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from xtrain import backend
from xtrain.backend.types import Array
from xtrain.context import Variable
from xtrain.optim.buckets import Bucket
from xtrain.optim.flat import FlatParameters

T = TypeVar("T")


class Shards:
    def __init__(self, flat: FlatParameters) -> None:
        self.flat = flat

    def share_out(self, buckets: Sequence[Bucket]) -> None:
        """Choose the rows that this rank updates. A new bucket's `own_rows` are all of them."""

    def sum_of_squares(self) -> Array:
        """Of the whole gradient."""
        return backend.reduce("squares", self.flat.grads, (0,))

    def gather_weights(self) -> None:
        """After an update, fetch the weights that other ranks have updated."""

    def gather(self, value: T) -> list[T]:
        """Every shard's value, in order."""
        return [value]


# What a new optimizer starts with, so that it never makes more state than its rank will keep.
new_shards: Variable[Callable[[FlatParameters], Shards]] = Variable("new_shards", Shards)
