"""The primitives in NumPy: the reference for what each one means."""

from xtrain.backend.cpu.along import add_along, running_sums, take_along, top_columns
from xtrain.backend.cpu.basic import add_rows, apply_formula, gemm, reduce, take_rows
from xtrain.backend.cpu.dropout import dropout
from xtrain.backend.cpu.extras import gemm_groups, launch, put_rows
from xtrain.backend.cpu.fused import cross_entropy, rowwise
from xtrain.backend.cpu.measuring import free_memory, mark, measure_memory, seconds_between, trim
from xtrain.backend.cpu.memory import array, empty, overlap, replayable, sync, to_numpy, write
from xtrain.backend.cpu.routing import sorted_places, spread_rows, sum_rows, sum_rows_backward
from xtrain.backend.cpu.softmax import softmax, softmax_backward

__all__ = [
    "add_along", "add_rows", "apply_formula", "array", "cross_entropy", "dropout", "empty",
    "free_memory", "gemm", "gemm_groups", "launch", "mark", "measure_memory", "overlap", "put_rows",
    "reduce", "replayable", "rowwise", "running_sums", "seconds_between", "softmax",
    "softmax_backward", "sorted_places", "spread_rows", "sum_rows", "sum_rows_backward",
    "sync", "take_along", "take_rows", "to_numpy", "top_columns", "trim", "write",
]  # fmt: skip
