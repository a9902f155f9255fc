"""The primitives compiled by numba, on every core. `cpu` is the reference, and supplies the rest.

Read `pool.py` and `native.py` for how a kernel runs, `ahead.py` for when, and `formulas.py` for how
a formula becomes one. Small arrays and float64 go to the reference.
"""

from xtrain.backend import cpu
from xtrain.backend.compiled.reference import *  # noqa: F403
from xtrain.backend.compiled.ahead import replayable, sync
from xtrain.backend.compiled.formulas import apply_formula, rowwise
from xtrain.backend.compiled.layers import (
    add_rows, attention, cross_entropy, dropout, one_query, reduce, softmax, softmax_backward,
)  # fmt: skip
from xtrain.backend.compiled.pool import empty
from xtrain.backend.compiled.matmuls import gemm, gemm_groups

__all__ = [
    *cpu.__all__, "add_rows", "apply_formula", "attention", "cross_entropy", "dropout", "empty",
    "gemm", "gemm_groups", "one_query", "reduce", "replayable", "rowwise", "softmax",
    "softmax_backward", "sync",
]  # fmt: skip
