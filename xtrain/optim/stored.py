"""An optimizer's state as a checkpoint has it: one host array for each kind and parameter, whatever
the buckets and the shards are."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from xtrain import backend
from xtrain.backend.types import HALVES, Array, Shape, float32, float64, int64

Gather = Callable[..., list]  # `Shards.gather`


class Part(NamedTuple):
    """What this rank holds of one such array. Without sharding, that is all of it."""

    values: Array  # a view of the state
    shape: Shape  # of the whole array
    start: int = 0  # how many of the whole array's elements come before `values`

    def to_host(self) -> np.ndarray:
        """A checkpoint has float32. That holds 16 bits exactly, and 64 are kept as bits."""
        values = backend.to_numpy(self.values).reshape(-1)
        if values.dtype == float64:
            return values.view(int64)
        return values.astype(float32) if values.dtype in HALVES else values

    def load(self, whole: np.ndarray) -> None:
        stored = whole.reshape(-1)[self.start : self.start + self.values.size]
        if self.values.dtype == float64 and stored.dtype == int64:
            stored = stored.view(float64)
        backend.write(self.values, stored.reshape(self.values.shape))


def outline(parts: Mapping[str, Part], gather: Gather) -> dict[str, Part]:
    """The name and shape of every array of which any rank holds a part, without its values."""
    own = {name: Part(None, part.shape) for name, part in parts.items()}
    return {name: part for of_a_rank in gather(own) for name, part in of_a_rank.items()}


def whole_arrays(parts: Mapping[str, Part], gather: Gather) -> Iterator[tuple[str, np.ndarray]]:
    """One at a time, so that a rank that does not keep them needs no memory for them all."""
    for name, whole in outline(parts, gather).items():
        pieces = gather(parts[name].to_host() if name in parts else None)
        pieces = [piece for piece in pieces if piece is not None]
        values = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        yield name, values.reshape(whole.shape)
