"""Matrix multiplication. On a first reading, stop after `weight_gradients`."""

import math
from typing import Any, NamedTuple

import numpy as np

from xtrain.backend import formulas, writes
from xtrain.backend.dispatch import (
    cast,
    deposit,
    elementwise,
    empty,
    launch,
    overlap,
    reduce,
    reshape,
)
from xtrain.backend.program import Formula, Program, trace
from xtrain.backend.settings import current, lock, primitives
from xtrain.backend.types import Array, Destination, bfloat16, ceil_div, float32

MOST_BLOCKS = 65535  # along the third axis of a CUDA grid


def matmul(
    a: Array, b: Array, out: Array = None, alpha: float = 1, beta: float = 0, bias: Array = None
) -> Array:
    """out = alpha * a @ b + beta * out + bias, for two matrices or two equal stacks of them.

    This is BLAS's GEMM. Transposed views cost nothing. 16-bit operands are summed in float32, and
    `out` may have either type.
    """
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    shape = (*a.shape[:-1], b.shape[-1])
    with lock:
        if out is None:
            out = empty(shape, a.dtype)
        else:
            writes.announce(out)
        is_empty = 0 in (*shape, a.shape[-1])
        if current().gemm in ("cublas", "numpy", "tensor_core") or is_empty:
            primitives().gemm(a, b, out, alpha, beta, bias)
        else:
            _reference_gemm(a, b, out, alpha, beta, bias)
    return out


def as_rows(x: Array) -> Array:
    """(..., C) as the matrix (N, C)."""
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def weight_gradients(
    dy: Array, x: Array, dweight: Destination | None, dbias: Destination | None
) -> None:
    """A linear layer's two parameter gradients: dy.T @ x, and the sum of dy's rows."""
    # `alongside(f, *args)` is `f(*args)`. A GPU runs it on the cores that the matmul leaves idle.
    with overlap() as alongside:
        if dweight:
            matmul(dy.T, x, dweight.array, beta=dweight.add)  # (out, N) @ (N, in)
        if dbias:
            alongside(reduce, "sum", dy, (0,), dbias)


# ---- The tiled kernel that checks the others, or a user's own GEMM ----


def _reference_gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    """These take only stacks of float32 matrices, a type that holds any 16-bit value."""
    chosen = current().gemm
    gemm = chosen if callable(chosen) else _tiled_gemm
    result, count = empty(out.shape, float32), math.prod(out.shape[:-2])
    gemm(*[cast(x, float32).reshape(count, *x.shape[-2:]) for x in (a, b, result)])
    old = out if beta else 0.0
    shift = 0.0 if bias is None else bias
    elementwise(lambda x, old, shift: alpha * x + beta * old + shift, result, old, shift, out=out)


def _tiled_gemm(a: Array, b: Array, c: Array) -> None:
    from xtrain_kernels.gemm_tiled import TILE, gemm_tiled  # it needs numba, which is optional

    for start in range(0, c.shape[0], MOST_BLOCKS):
        stacks = [x[start : start + MOST_BLOCKS] for x in (a, b, c)]
        count, m, n = stacks[2].shape
        grid = (ceil_div(m, TILE), ceil_div(n, TILE), count)
        launch(gemm_tiled, grid, (TILE, TILE), *stacks, 1.0, 0.0)


# ---- Grouped matmuls, for a mixture of experts ----


def matmul_groups(a: list[Array], b: list[Array], out: list[Array], beta: float = 0) -> None:
    """Many matmuls, whose shapes differ from each other and from step to step."""
    if current().gemm in ("cublas", "numpy"):
        primitives().gemm_groups(a, b, out, beta)
    else:
        for operands in zip(a, b, out, strict=True):
            matmul(*operands, beta=beta)


def groups_on_device(dtype: Any) -> bool:
    """Whether the next two can run. They are our own kernel, which reads the groups' sizes from
    device memory, where cuBLAS must be told them by the host."""
    on_tensor_cores = current().gemm in ("cublas", "tensor_core") and current().capability >= (8, 0)
    return on_tensor_cores and dtype == bfloat16


def matmul_by_rows(a: Array, b: Array, sizes: Array) -> Array:
    """The first sizes[0] rows of a (m, k) times b[0] (k, n), the next times b[1], and so on."""
    out = empty((a.shape[0], b.shape[2]), a.dtype)
    primitives(".tensor_core").gemm_by_rows(a, b, out, sizes)
    return out


def matmul_by_depth(a: Array, b: Array, into: Destination, sizes: Array) -> Array:
    """into[g] = a (m, k) @ b (k, n), summed over the g-th group of the k alone."""
    if into.array.dtype != float32:
        wide = Destination(empty(into.array.shape, float32))
        return deposit(matmul_by_depth(a, b, wide, sizes), into)
    primitives(".tensor_core").gemm_by_depth(a, b, into, sizes)
    return into.array


# ---- A formula as a matmul's epilogue, which only fusion asks for ----

FEWEST_RESULTS = 1 << 21  # of a matmul. Fewer leave our large tiles too few to fill the GPU
LONGEST_SUM = 3072  # beside a longer one a pass is small, and cuBLAS gains it back
# An epilogue's code is repeated for each of a thread's results, and these take many instructions.
_LONG_FUNCTIONS = {"power", "log", "log1p", "expm1", "sin", "cos", "remainder", "floor_divide"}
_MOST_STEPS = 64
FEWEST_COLUMNS_PER_TERM = 32  # of a head. The loss as an epilogue adds passes over the head's input


class PendingMatmul(NamedTuple):
    """a @ b + bias, which has not been computed."""

    a: Array
    b: Array
    bias: Array = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.shape[0], self.b.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.a.dtype


def has_epilogue(formula: Program, m: int, n: int, k: int) -> bool:
    """Whether (m, k) @ (k, n) should end with the formula, or with its gradient.

    Our kernel takes any formula, and cuBLASLt only GELU. Nothing is timed, so that runs repeat.
    """
    if not _ends_in_our_kernel(m, n, k, current().dtype):
        return is_just(formula, formulas.gelu)
    steps = trace(formula, [0] * len(formula.inputs), int).program.steps  # of NumPy's functions
    is_short = len(steps) <= _MOST_STEPS
    return is_short and not any(step.operation.name in _LONG_FUNCTIONS for step in steps)


def is_just(formula: Program, function: Formula) -> bool:
    return len(formula.steps) == len(formula.inputs) + 1 and formula.uses(function)


def _ends_in_our_kernel(m: int, n: int, k: int, dtype: np.dtype) -> bool:
    settings = current()
    if dtype != bfloat16:
        return False
    is_aligned = n % 8 == 0  # or each array would be copied
    pays = is_aligned and m * n >= FEWEST_RESULTS and k <= LONGEST_SUM
    return settings.gemm == "tensor_core" or (settings.our_epilogues and pays)


def with_epilogue(formula: Program, args: list[Array | PendingMatmul], outs: list[Array]) -> None:
    """`elementwise` on matrices of one shape, of which one may be a pending matmul."""
    pending = [x for x in args if isinstance(x, PendingMatmul)]
    if not pending:
        elementwise(formula, *args, out=tuple(outs))
        return
    [product] = pending
    position = [x is product for x in args].index(True)
    extras = [x for x in args if x is not product]
    is_ours = _ends_in_our_kernel(*product.shape, product.a.shape[1], product.dtype)
    with lock:
        library = primitives(".tensor_core" if is_ours else ".matmuls")
        library.gemm_with_epilogue(*product, formula, position, extras, outs)


def ends_with_loss(logits: PendingMatmul) -> bool:
    """Whether `with_loss` can take these logits, and beats a pass over them."""
    (m, n), k = logits.shape, logits.a.shape[1]
    is_possible = current().capability == (9, 0) and logits.bias is None and n % 8 == 0
    is_large = n >= FEWEST_COLUMNS_PER_TERM * k
    is_ours = current().epilogues and _ends_in_our_kernel(m, n, k, logits.dtype)
    return is_possible and is_large and is_ours


def with_loss(
    logits: PendingMatmul, targets: Array, count: Array, vocab: int
) -> tuple[Array, Array, Array]:
    """What `cross_entropy` gives: the losses (m,), and the gradient of the logits. That comes as
    the two factors of an elementwise product, (m, n) and (m, 1)."""
    with lock:
        return primitives(".tensor_core").gemm_with_loss(logits.a, logits.b, targets, count, vocab)
