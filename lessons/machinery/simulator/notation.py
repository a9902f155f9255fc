"""The words in which xtrain's kernels are written, for the simulator.

The real ones, in `xtrain_kernels`, emit instructions and so need the CUDA compiler. These have the
same names and meanings, and compute. A Vec is a short NumPy array, and a pointer a flat array.
"""

import __future__

import ast
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numba import cuda

from lessons._index import ROOT
from lessons.simulator.threads import ALL_LANES, WARP, Fault, current

__all__ = [
    *["across_warp", "count_from", "exp", "full", "inline", "join", "kernel", "load", "maximum"],
    *["ptx", "quotient", "sqrt", "store", "where", "within_thread"],
]

exp, maximum, sqrt, where = np.exp, np.fmax, np.sqrt, np.where
_COMBINE = {"sum": np.add, "max": np.fmax}


class Vec(np.ndarray):
    """Like the real one, it never changes: `+=` makes another."""

    __iadd__, __isub__ = np.ndarray.__add__, np.ndarray.__sub__
    __imul__, __itruediv__ = np.ndarray.__mul__, np.ndarray.__truediv__


def kernel(threads: int) -> Callable[..., Any]:
    def mark(function: Any) -> Any:
        function.threads = threads
        return function

    return mark


def inline(function: Any) -> Any:
    function.is_inline = True
    return function


def full(count: int, value: Any) -> Vec:
    return np.full(count, value, np.float32).view(Vec)


def count_from(start: int, count: int) -> Vec:
    return np.arange(start, start + count).view(Vec)


def join(pieces: Any) -> Vec:
    return np.hstack(list(pieces)).view(Vec)


def quotient(a: int, b: int) -> int:
    return a // b


def _neighbours(pointer: Any, offset: int, count: int) -> slice:
    if not 0 <= offset <= len(pointer) - count:
        last = offset + count - 1
        raise IndexError(f"it reaches elements {offset} to {last}, and there are {len(pointer)}")
    if offset % min(count, 4):
        raise Fault(
            f"{count} numbers are moved at once from offset {offset}. A GPU can do that only from "
            f"a multiple of {min(count, 4)}."
        )
    return slice(offset, offset + count)


def load(pointer: Any, offset: int, count: int) -> Vec:
    return np.asarray(pointer[_neighbours(pointer, offset, count)], np.float32).view(Vec)


def store(pointer: Any, offset: int, x: Vec) -> None:
    pointer[_neighbours(pointer, offset, np.size(x))] = x


def within_thread(kind: str, x: Vec) -> Vec:
    return _COMBINE[kind].reduce(x, keepdims=True)


def across_warp(kind: str, x: Vec) -> Vec:
    for distance in (1, 2, 4, 8, 16):
        x = _COMBINE[kind](x, cuda.shfl_xor_sync(ALL_LANES, x, distance))
    return x


def _pack_bf16(x: Vec) -> Vec:
    return np.array(x, ml_dtypes.bfloat16).view(np.uint32).view(Vec)


def _mma(c: Vec, a: Vec, b: Vec) -> Vec:
    """Each register, over the warp, is an 8 x 8 square. Lane 4g + q has pair q of its row g."""
    if (np.size(c), np.size(a), np.size(b)) != (4, 4, 2) or {a.dtype.kind, b.dtype.kind} != {"u"}:
        raise Fault("mma takes 4 sums, then 8 numbers of a and 4 of b, each from ptx.pack_bf16.")
    thread = current()
    brought = thread.wait("mma", ALL_LANES, np.hstack([a, b]))
    if "product" not in brought:  # the first lane to wake works it out for all
        pairs = np.array([brought[lane] for lane in range(WARP)]).T.copy()  # (6 registers, lanes)
        x = pairs.view(ml_dtypes.bfloat16).astype(np.float32).reshape(6, 8, 8)
        brought["product"] = np.block([[x[0], x[2]], [x[1], x[3]]]) @ np.hstack([x[4], x[5]]).T
    g, q = divmod(thread.lane, 4)
    return c + brought["product"][[g, g + 8], 2 * q : 2 * q + 2].ravel()


ptx = SimpleNamespace(mma=_mma, pack_bf16=_pack_bf16)


def engine(path: str) -> SimpleNamespace:
    """A file of `kernels/xtrain_kernels/`, with the words above in the place of its imports."""
    file = ROOT / "kernels" / "xtrain_kernels" / path
    tree = ast.parse(file.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
    names = {name: globals()[name] for name in __all__}
    names |= {"cuda": cuda, "functools": functools, "INFINITY": np.inf}
    exec(compile(tree, file, "exec", __future__.annotations.compiler_flag), names)
    return SimpleNamespace(**names)
