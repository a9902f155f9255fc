"""The patterns of a step that reads one token of each sequence, on a GPU and with no gradient.

Such a step has so little arithmetic that its time is its number of launches. So the formulas that
wait do not run by themselves: the product or the attention that reads them works them out.
"""

import math
from typing import Any

from xtrain import autograd, backend, ops
from xtrain.backend import writes
from xtrain.backend.settings import primitives
from xtrain.backend.types import Array, AttentionParams, Mask, bfloat16, float32, int32
from xtrain.fusion.chain import Chain, Link
from xtrain.fusion.nodes import Lens
from xtrain.fusion.pending import Node, value_of, waiting
from xtrain.models.cache import FromTheStart, KVCache
from xtrain.ops.attention import Options
from xtrain.ops.matmuls import matmul_type
from xtrain.tensor import Tensor

# Each row of x reads all the weights again. Past these limits, cuBLAS gains more than a launch.
MOST_ROWS, MOST_BYTES, MOST_BYTES_FOR_ONE = 8, 16 << 20, 48 << 20
WIDTHS = range(64, 16384 + 1, 8)  # of x: enough for a block to share, and little enough to hold
MOST_OUTPUTS = 65535  # a grid's second axis
HEAD_SIZES = range(16, 512 + 1)
LONG_PROMPT = 64  # tokens. A shorter one's scores are too few to matter


def _applies() -> bool:
    """The other values of `compute.gemm` ask to see every product."""
    return backend.current().gemm == "cublas" and not autograd.grad_enabled.get()


class Operand:
    """x as a formula of arrays: the chain that waits behind it, or failing that, its values."""

    def __init__(self, x: Any) -> None:
        x = Lens()(waiting(x) or x)
        self.rank, self.chain = len(x.shape), _chain_of(x)
        if self.chain:
            self.kept = self.chain._worth_storing()
            inputs = self.chain.inputs
            self.plan: Any = self.chain.formula.plan([self.chain.result, *self.kept], inputs)
            self.args = [value_of(inputs[n]).array for n in self.plan.given]
        else:
            self.plan, self.kept, self.args = _itself, [], [value_of(x).array]

    def padded_args(self) -> list[Array]:
        """With as many axes as x has."""
        return [x[(None,) * (self.rank - x.ndim)] for x in self.args]


def _itself(x: Any) -> Any:
    return x


def _chain_of(x: Any) -> Chain | None:
    if not waiting(x, Link):
        return None
    chain = Chain(x)
    if wholes := chain.also_read_in_parts():
        chain = Chain(x, wholes=wholes)
    masked = any(isinstance(y, Mask) for y in chain.inputs.values())
    return chain if chain.fits_in_registers() and not masked else None


# ---- A product of a few rows ----


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """It takes the norm or the activation before it, and the residual addition before that."""
    if not (_applies() and _is_small(x, weight)) or backend.current().precision == "fp8":
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    dtype, rows = matmul_type(x, weight, bias), x.shape[:-1]
    if dtype != bfloat16 or weight.dtype != float32 or weight.half_copy is not None:
        weight = weight.to(dtype)  # otherwise the kernel rounds it, which saves a pass
    operand = Operand(x.to(dtype))
    nodes = [operand.chain.nodes[n] for n in operand.kept] if operand.chain else []
    stored = [backend.empty(node.shape, node.dtype) for node in nodes]
    args = [y.reshape(-1, y.shape[-1]) for y in operand.padded_args()]
    out = backend.empty((math.prod(rows), weight.shape[0]), dtype)
    shift = None if bias is None else bias.array
    primitives(".decode").matvec((operand.plan, args), stored, weight.array, shift, out)
    for node, values in zip(nodes, stored, strict=True):
        if node.value is None:
            node.become(Tensor(values))
    return Tensor(out.reshape(*rows, -1))


def _is_small(x: Tensor, weight: Tensor) -> bool:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or x.shape[-1] not in WIDTHS:
        return False
    rows = math.prod(x.shape[:-1])
    along_one_axis = rows == max(x.shape[:-1], default=1)  # so one stride says where a row lies
    read = rows * math.prod(weight.shape) * backend.current().dtype.itemsize
    light = 0 < read <= (MOST_BYTES if rows > 1 else MOST_BYTES_FOR_ONE)
    return rows <= MOST_ROWS and along_one_axis and light and weight.shape[0] <= MOST_OUTPUTS


# ---- Attention over a cache ----


class Stored(Node):
    """A cache's table, once it has been given its first input at the positions in its second."""

    table: Array  # (B, slots, kv_heads, size)


def store(cache: KVCache, name: Any, new: Tensor, positions: Tensor) -> Tensor | None:
    if not (_applies() and new.ndim == 4 and new.shape[1] == 1 and name in cache.tables):
        return None
    table, shape = cache.tables[name], (new.shape[0], cache.slots, *new.shape[2:])
    if (table.size, table.dtype) != (math.prod(shape), new.dtype) or shape[3] not in HEAD_SIZES:
        return None

    def twin(new: Tensor, positions: Tensor) -> Tensor:
        return KVCache.store.__wrapped__(cache, name, new, positions)  # type: ignore[attr-defined]

    node = Stored(twin, [new, positions], shape, new.dtype)
    node.table = table.reshape(shape)
    return node.pending()


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor | None:
    positions, settings = options.positions, backend.current()
    plain = options.causal and options.documents is None and options.bias is None
    asks_for_reference = settings.attention in ("loop", "batched")
    if not (_applies() and plain) or positions is None or options.dropout or asks_for_reference:
        return None
    has_flash = backend.attention_for(settings, q.shape[3], dropout=False) == "flash"
    if has_flash and options.scale > 0 and _is_long_prompt(q, k, positions):
        length = q.shape[1]  # over its own slots alone it is plain attention, with no stored scores
        k, v = k[:, :length], v[:, :length]
        return ops.attention(q, k, v, scale=options.scale, window=options.window)
    if _is_one_query(q, k, positions):
        return _one_query(q, k, v, positions, options.for_kernel())
    return None


def _one_query(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, how: AttentionParams) -> Tensor:
    """It takes the formulas of the query and of the new key and value, and stores those two."""
    writing = [waiting(x, Stored) for x in (k, v)]
    if not all(node and value_of(node.inputs[1]).array is positions.array for node in writing):
        writing = []
    cache = [node.table for node in writing] or [k.array, v.array]
    formulas = [_of_heads(x) for x in [q, *(node.inputs[0] for node in writing)]]
    (batch, _, heads, size), at = q.shape, positions.array.reshape(-1)
    out = backend.empty((batch, heads, size), matmul_type(q, k, v))
    writes.announce(*(node.table for node in writing))
    primitives(".decode").attend(formulas, *cache, at, how, out)
    for node in writing:
        if node.value is None:
            node.become(Tensor(node.table))
    return Tensor(out.reshape(q.shape))


def _is_long_prompt(q: Tensor, k: Tensor, positions: Any) -> bool:
    whole = isinstance(positions, FromTheStart) and positions.shape == q.shape[1:2]
    return whole and LONG_PROMPT <= q.shape[1] <= k.shape[1]


def _is_one_query(q: Tensor, k: Tensor, positions: Any) -> bool:
    placed = isinstance(positions, Tensor) and positions.shape in [(1,), (q.shape[0], 1)]
    sized = q.shape[1] == 1 and q.shape[3] in HEAD_SIZES and 0 not in q.shape + k.shape
    return placed and sized and positions.dtype == int32


def _of_heads(x: Any) -> tuple[Any, list[Array]]:
    """From (B, 1, heads, size), a formula whose arguments are (B, heads, width)."""
    operand = Operand(x)
    return operand.plan, [y[:, 0] for y in operand.padded_args()]
