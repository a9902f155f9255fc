"""Initial weights."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from xtrain import forward_pass
from xtrain.backend.types import Shape, float32
from xtrain.context import Variable

CHUNK = 1 << 18  # elements
blank = Variable("blank_weights", False)


def normal(shape: Shape, std: float) -> np.ndarray:
    """Like NumPy's `rng.normal(0, std, shape)`, in float32, and seeded by `manual_seed`."""
    if blank.get():
        return np.zeros(shape, float32)
    # Each chunk has its own generator, so that threads can share the work.
    values = np.empty(math.prod(shape), float32)
    chunks = [values[start : start + CHUNK] for start in range(0, len(values), CHUNK)]
    # Outside a step, the current pass is the one that `manual_seed` made.
    seeds = forward_pass.current().random.seeds.spawn(len(chunks))

    def fill(chunk: np.ndarray, seed: np.random.SeedSequence) -> None:
        np.random.default_rng(seed).standard_normal(dtype=float32, out=chunk)
        chunk *= std

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, chunks, seeds))
    return values.reshape(shape)


def uniform(shape: Shape, low: float, high: float) -> np.ndarray:
    """Like NumPy's `rng.uniform(low, high, shape)`, in float32, and seeded by `manual_seed`."""
    if blank.get():
        return np.zeros(shape, float32)
    (seed,) = forward_pass.current().random.seeds.spawn(1)
    return low + (high - low) * np.random.default_rng(seed).random(shape, np.float32)


def blank_weights() -> contextlib.AbstractContextManager[None]:
    """Weights are zeros and are not drawn, which is quicker if they are about to be replaced."""
    return blank.using(True)
