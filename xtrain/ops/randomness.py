"""Random numbers that depend on the seed alone: not on the device, the threads or the ranks."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, Mask, int32

seeds = np.random.SeedSequence(0)


@dataclasses.dataclass
class _Noise:
    key: Array = None
    first_sequence: int = 0
    sites: int = 0  # dropouts so far


_noise = _Noise()


def manual_seed(seed: int) -> None:
    """Seed initial weights, and any dropout outside a trainer."""
    global seeds, _noise
    seeds, _noise = np.random.SeedSequence(seed), _Noise()


def dropout_key(seed: int, step: int) -> np.ndarray:
    return np.random.SeedSequence([seed, step, 1]).generate_state(1).view(int32)


@contextlib.contextmanager
def dropout_noise(key: Array, first_sequence: int) -> Iterator[None]:
    """One forward pass, over the sequences of the whole batch from `first_sequence` on.

    `linear_hash` makes some columns' masks alike. It is for stored runs that were trained with it.
    """
    global _noise
    before, _noise = _noise, _Noise(key, first_sequence)
    try:
        yield
    finally:
        _noise = before


def next_mask(p: float, rows_per_sequence: int) -> Mask | None:
    if not 0 <= p < 1:
        raise ValueError(f"a dropout rate is from 0 to below 1, not {p}")
    if p == 0:
        return None
    key = _noise.key
    if key is None:
        key = backend.array(seeds.generate_state(1).view(int32))
    _noise.sites += 1
    first_row = _noise.first_sequence * rows_per_sequence
    mask = Mask(key, _noise.sites, first_row, int(p * 2**32), 1 / (1 - p))
    return mask
