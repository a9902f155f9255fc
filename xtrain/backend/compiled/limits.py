"""What the kernels take. Less work than this goes to NumPy, and so never waits for a compiler."""

from typing import Literal

import numpy as np

from xtrain.backend.settings import sync
from xtrain.backend.types import Array, float32

ELEMENTS = 1 << 13
MATMUL = 1 << 18  # multiplications. Below this OpenBLAS too keeps to one thread
TASK = 1 << 14  # elements: a few microseconds' work
TOKEN = 192  # elements of one token's activations


def is_large(x: Array) -> bool:
    """Whether it is worth a kernel. NumPy must first wait for the queue, and a decode step would
    do that after every matmul. So there the limit is lower."""
    is_one_token = x.ndim >= 3 and x.shape[1] == 1
    return x.size >= ELEMENTS or (is_one_token and x.size >= TOKEN)


def floats(x: Array) -> Array:
    return x if x.dtype == float32 else copy(x, "K")


def rows(x: Array) -> Array:
    """In float32, with the elements of each row side by side."""
    fits = x.dtype == float32 and (not x.ndim or x.strides[-1] == 4)
    return x if fits else copy(x)


def copy(x: Array, order: Literal["C", "K"] = "C") -> Array:
    sync()
    return np.array(x, float32, order=order)
