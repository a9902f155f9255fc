"""Arrays, and the primitives that compute with them. Ops call these, and never ask for the device.

`dispatch.py` lists the primitives, and `cpu/` says in NumPy what each one means.
"""

# ruff: noqa: F401, I001

from xtrain.backend.choices import attention_for, choose, use
from xtrain.backend.dispatch import (
    add_along, add_rows, arange, array, cast, cross_entropy, deposit, dropout, elementwise, empty,
    free_memory, full, launch, mark, measure_memory, on_device, one, overlap, put_rows, reduce,
    reshape, result_type, rowwise, running_sums, seconds_between, softmax, softmax_backward,
    sorted_places, spread_rows, sum_rows, sum_rows_backward, take_along, take_rows, to_numpy,
    top_columns, trim, write,
)  # fmt: skip
from xtrain.backend.dispatch import clone
from xtrain.backend.matmuls import as_rows, matmul, weight_gradients
from xtrain.backend.replay import Replay as replay
from xtrain.backend.settings import Settings, current, lock, primitives, sync, using
