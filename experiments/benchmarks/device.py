"""What the benchmarks of single kernels share: operands, and timing that leaves Python out."""

import math
from collections.abc import Callable

import numpy as np

import xtrain
from experiments.benchmarks.harness import Contestant
from xtrain import backend
from xtrain.backend.types import Array

# With `graph=True`, work that cannot be captured is an error, and not a wrong figure.
COMPUTE = {"device": "cuda", "precision": "bf16", "graph": True}


def noise(*shape: int, dtype: np.dtype = xtrain.bfloat16) -> Array:
    """Random numbers on the device. A few rows are repeated, which is quicker than making all."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    distinct = math.gcd(rows, 64)
    tile = backend.array(np.random.default_rng(0).standard_normal((distinct, columns), np.float32))
    whole = backend.empty((rows // distinct, distinct, columns), dtype)
    return backend.elementwise(lambda x: x, tile, out=whole).reshape(*shape)


def replayed(call: Callable[[], object], calls: int, replays: int = 1) -> Contestant:
    """A turn replays a CUDA graph of `calls` calls, and is timed on the device's clock."""
    settings = backend.current()

    def repeat() -> None:
        for _ in range(calls):
            call()

    replay = backend.replay(repeat)
    replay()  # compiles
    replay()  # captures

    def turn() -> float:
        with xtrain.use(settings):
            replay()  # so that the GPU is already busy when the clock starts
            start = backend.mark()
            for _ in range(replays):
                replay()
            return backend.seconds_between(start, backend.mark()) / (calls * replays)

    return Contestant(turn)
