"""The patterns of a decode step, which reads one token of each sequence.

On a GPU such a step has so little arithmetic that its time is its number of launches. So chains of
lazy ops do not run by themselves: the matmul or the attention that reads them computes them. On
the CPU its time is mostly Python's, so there a matmul runs at once, and is never a lazy op.
"""

import functools
import inspect
import math
from collections.abc import Hashable

from xtrain import autograd, backend, ops
from xtrain.backend import writes
from xtrain.backend.program import Formula, Program, dropout_factors
from xtrain.backend.settings import primitives
from xtrain.backend.types import Array, AttentionParams, bfloat16, float32, is_integer
from xtrain.fusion.chain import ChainedOp, longest_chain
from xtrain.fusion.lazy import Input, LazyOp, evaluate, lazy_op
from xtrain.fusion.linear import shapes_fit
from xtrain.fusion.views import SlicePushdown
from xtrain.models.cache import FromTheStart, KVCache
from xtrain.ops.attention import Options
from xtrain.ops.matmuls import Linear, matmul_type
from xtrain.tensor import Tensor

# Each row of x reads all the weights again. Past these limits, cuBLAS gains more than a launch.
MOST_ROWS = 8
MOST_BYTES = 16 << 20
MOST_BYTES_FOR_ONE = 48 << 20
WIDTHS = range(64, 16384 + 1, 8)  # of x: enough for a block to share, and little enough to hold
MOST_OUTPUTS = 65535  # a grid's second axis
HEAD_SIZES = range(16, 512 + 1)
LONG_PROMPT = 64  # tokens. A shorter one's scores are too few to matter
_plain_store = inspect.unwrap(KVCache.store)


def _applies() -> bool:
    """The other values of `compute.gemm` ask to see every matmul."""
    return backend.current().gemm == "cublas" and not autograd.grad_enabled.get()


def _applies_on_cpu() -> bool:
    now = backend.current()
    compiled = (now.cpu, now.gemm, now.precision) == ("numba", "numpy", "fp32")
    return compiled and not autograd.grad_enabled.get()


class Operand:
    """x as a formula and its arguments: the chain behind x, or failing that, x's own values.

    The arguments have as many axes as x. The formula's further results are those of `also_stored`.
    """

    def __init__(self, x: Input) -> None:
        x = SlicePushdown().simplify(lazy_op(x) or x)
        self.formula: Formula = lambda x: x
        self.also_stored: list[LazyOp] = []
        inputs = [x]
        if lazy_op(x, ChainedOp) and (chain := longest_chain(x)).fits_in_registers():
            stored = chain.worth_storing()
            program = Program(chain.steps, [chain.result, *stored])
            if not program.uses(dropout_factors):
                self.formula = program
                self.also_stored = [chain.ops[n] for n in stored]
                inputs = list(chain.inputs.values())
        arrays = [evaluate(y).array for y in inputs]
        self.args = [y[(None,) * (len(x.shape) - y.ndim)] for y in arrays]


# ---- A matmul of a few rows ----


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """It takes the norm or the activation before it, and the residual addition before that."""
    if _applies_on_cpu():
        return _linear_on_cpu(x, weight, bias)
    if not (_applies() and _has_few_rows(x, weight, bias) and _suits_matvec(x, weight)):
        return None
    dtype = matmul_type(x, weight, bias)
    rows = x.shape[:-1]
    if dtype != bfloat16 or weight.dtype != float32 or weight.half_copy is not None:
        weight = weight.to(dtype)  # otherwise the kernel rounds it, which saves a pass
    operand = Operand(x.to(dtype))
    stored = [backend.empty(op.shape, op.dtype) for op in operand.also_stored]
    args = [y.reshape(-1, y.shape[-1]) for y in operand.args]
    out = backend.empty((math.prod(rows), weight.shape[0]), dtype)
    shift = None if bias is None else bias.array
    primitives(".decode").matvec((operand.formula, args), stored, weight.array, shift, out)
    for op, values in zip(operand.also_stored, stored, strict=True):
        if op.result is None:
            op.set_result(Tensor(values))
    return Tensor(out.reshape(*rows, -1))


def _linear_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    in_float32 = x.dtype == weight.dtype == float32 and (bias is None or bias.dtype == float32)
    return Linear.apply(x, weight, bias) if in_float32 and _has_few_rows(x, weight, bias) else None


def _has_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return shapes_fit(x, weight, bias) and math.prod(x.shape[:-1]) <= MOST_ROWS


def _suits_matvec(x: Tensor, weight: Tensor) -> bool:
    if x.shape[-1] not in WIDTHS or backend.current().precision == "fp8":
        return False
    rows = math.prod(x.shape[:-1])
    along_one_axis = rows == max(x.shape[:-1], default=1)  # so one stride says where a row lies
    read = rows * math.prod(weight.shape) * backend.current().dtype.itemsize
    light = 0 < read <= (MOST_BYTES if rows > 1 else MOST_BYTES_FOR_ONE)
    return along_one_axis and light and weight.shape[0] <= MOST_OUTPUTS


# ---- Attention over a cache ----


class LazyStore(LazyOp):
    """A cache's table, once it has been given its first input at the positions in its second."""

    table: Array  # (B, slots, kv_heads, size)


def store(cache: KVCache, name: Hashable, new: Tensor, positions: Tensor) -> Tensor | None:
    if not (_applies() or _applies_on_cpu()):
        return None
    if not (new.ndim == 4 and new.shape[1] == 1 and name in cache.tables):
        return None
    table = cache.tables[name]
    shape = (new.shape[0], cache.slots, *new.shape[2:])
    if (table.size, table.dtype) != (math.prod(shape), new.dtype) or shape[3] not in HEAD_SIZES:
        return None
    reference = functools.partial(_plain_store, cache, name)
    op = LazyStore(reference, [new, positions], shape, new.dtype)
    op.table = table.reshape(shape)
    return op.tensor()


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor | None:
    positions, settings = options.positions, backend.current()
    plain = options.causal and options.documents is None and options.bias is None
    asks_for_reference = settings.attention in ("loop", "batched")
    if not plain or positions is None or options.dropout or asks_for_reference:
        return None
    if _applies_on_cpu() and _is_one_query(q, k, positions):
        return _one_query_on_cpu(q, k, v, positions, options.for_kernel())
    if not _applies():
        return None
    name = backend.attention_for(settings, q.shape[3], False, v.shape[3], suits_cudnn=False)
    has_flash = name == "flash"
    if has_flash and options.scale > 0 and _is_long_prompt(q, k, positions):
        length = q.shape[1]  # over its own slots alone it is plain attention, with no stored scores
        k, v = k[:, :length], v[:, :length]
        return ops.attention(q, k, v, scale=options.scale, window=options.window)
    if k.shape == v.shape and _is_one_query(q, k, positions):
        return _one_query(q, k, v, positions, options.for_kernel())
    return None


def _one_query(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, how: AttentionParams) -> Tensor:
    """It takes the formulas of the query and of the new key and value, and stores those two."""
    stores = _stores_at(positions, k, v)
    cache = [op.table for op in stores] or [k.array, v.array]
    formulas = [_of_heads(x) for x in [q, *(op.inputs[0] for op in stores)]]
    batch, _, heads, size = q.shape
    out = backend.empty((batch, heads, size), matmul_type(q, k, v))
    writes.announce(*(op.table for op in stores))
    primitives(".decode").attend(formulas, *cache, positions.array.reshape(-1), how, out)
    _mark_done(stores)
    return Tensor(out.reshape(q.shape))


def _one_query_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, how: AttentionParams
) -> Tensor | None:
    stores = _stores_at(positions, k, v)
    if not stores or {q.dtype, k.dtype, v.dtype} != {float32}:
        return None
    new, cache = [evaluate(op.inputs[0]) for op in stores], [op.table for op in stores]
    writes.announce(*cache)
    y = OneQuery.apply(q, *new, positions, cache=cache, how=how)
    _mark_done(stores)
    return y


class OneQuery(autograd.Op):
    names = ("attention",)
    asynchronous = True  # it looks at `positions`, but no kernel writes integers

    def forward(
        self, q: Array, k: Array, v: Array, positions: Array, *, cache: list[Array],
        how: AttentionParams,
    ) -> Array:  # fmt: skip
        y = backend.empty((*q.shape[:3], v.shape[3]), q.dtype)
        primitives().one_query(q, (k, v), cache, positions.reshape(-1), how, y)
        return y


def _stores_at(positions: Tensor, k: Tensor, v: Tensor) -> list[LazyStore]:
    """Both of the lazy writes to the cache, or none."""
    stores = [op for x in (k, v) if (op := lazy_op(x, LazyStore))]
    if len(stores) < 2 or any(evaluate(op.inputs[1]).array is not positions.array for op in stores):
        return []
    return stores


def _mark_done(stores: list[LazyStore]) -> None:
    for op in stores:
        if op.result is None:
            op.set_result(Tensor(op.table))


def _is_long_prompt(q: Tensor, k: Tensor, positions: object) -> bool:
    whole = isinstance(positions, FromTheStart) and positions.shape == q.shape[1:2]
    return whole and LONG_PROMPT <= q.shape[1] <= k.shape[1]


def _is_one_query(q: Tensor, k: Tensor, positions: object) -> bool:
    if not isinstance(positions, Tensor) or not is_integer(positions.dtype):
        return False
    if positions.shape not in [(1,), (q.shape[0], 1)]:
        return False
    return q.shape[1] == 1 and q.shape[3] in HEAD_SIZES and 0 not in q.shape + k.shape


def _of_heads(x: Input) -> tuple[Formula, list[Array]]:
    """From (B, 1, heads, size), a formula whose arguments are (B, heads, width)."""
    operand = Operand(x)
    return operand.formula, [y[:, 0] for y in operand.args]
