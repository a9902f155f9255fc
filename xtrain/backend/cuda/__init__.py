"""The primitives on an NVIDIA GPU. Each queues work on the engine's stream and returns at once.

`xtrain.backend.cpu` documents what they mean.
"""

from xtrain.backend.cpu import sync
from xtrain.backend.cuda.arrays import array, empty, to_numpy, write
from xtrain.backend.cuda.driver import mark, seconds_between
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.cuda.graph import replayable
from xtrain.backend.cuda.indexing import (
    add_along,
    add_rows,
    put_rows,
    sorted_places,
    spread_rows,
    sum_rows,
    sum_rows_backward,
    take_along,
    take_rows,
)
from xtrain.backend.cuda.launcher import launch, overlap
from xtrain.backend.cuda.layers import cross_entropy, dropout, softmax, softmax_backward
from xtrain.backend.cuda.matmuls import gemm, gemm_groups
from xtrain.backend.cuda.memory import free_memory, measure_memory, trim
from xtrain.backend.cuda.reductions import reduce, running_sums, top_columns
from xtrain.backend.cuda.rowwise import rowwise

__all__ = [
    "add_along", "add_rows", "apply_formula", "array", "cross_entropy", "dropout", "empty",
    "free_memory", "gemm", "gemm_groups", "launch", "mark", "measure_memory", "overlap", "put_rows",
    "reduce", "replayable", "rowwise", "running_sums", "seconds_between", "softmax",
    "softmax_backward", "sorted_places", "spread_rows", "sum_rows", "sum_rows_backward",
    "sync", "take_along", "take_rows", "to_numpy", "top_columns", "trim", "write",
]  # fmt: skip
