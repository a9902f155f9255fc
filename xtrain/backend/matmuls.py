"""Matrix products besides the plain one: the oracle, groups, and those that only a GPU has."""

import math
from typing import Any

from xtrain import backend
from xtrain.backend.settings import current, primitives
from xtrain.backend.types import Array, Destination, bfloat16, ceil_div, float32


def chosen_gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    """The oracle, or a learner's own product, works in float32, which holds any bfloat16."""
    product, chosen = backend.empty(out.shape, float32), current().gemm
    count = math.prod(out.shape[:-2])
    stacks = [backend.cast(x, float32).reshape(count, *x.shape[-2:]) for x in (a, b, product)]
    (chosen if callable(chosen) else _tiled)(*stacks)
    old, shift = out if beta else 0.0, 0.0 if bias is None else bias
    backend.elementwise(
        lambda x, old, shift: alpha * x + beta * old + shift, product, old, shift, out=out
    )


def _tiled(a: Array, b: Array, c: Array) -> None:
    from xtrain_kernels.gemm_tiled import TILE, gemm_tiled

    most = 65535  # blocks along a grid's third axis
    for at in range(0, c.shape[0], most):
        parts = [x[at : at + most] for x in (a, b, c)]
        count, m, n = parts[2].shape
        grid = (ceil_div(m, TILE), ceil_div(n, TILE), count)
        backend.launch(gemm_tiled, grid, (TILE, TILE), *parts, 1.0, 0.0)


def matmul_groups(a: list[Array], b: list[Array], out: list[Array], beta: float = 0) -> None:
    """Many matrix products, whose shapes differ from each other and from step to step."""
    if current().gemm in ("cublas", "numpy"):
        primitives().gemm_groups(a, b, out, beta)
    else:
        for operands in zip(a, b, out, strict=True):
            backend.matmul(*operands, beta=beta)


def groups_on_device(dtype: Any) -> bool:
    """Whether the next two can run. They are our own kernel, which reads the groups' sizes from
    device memory, where cuBLAS must be told them by the host."""
    usual = current().gemm in ("cublas", "tensor_core")
    return usual and dtype == bfloat16 and current().capability >= (8, 0)


def matmul_by_rows(a: Array, b: Array, sizes: Array) -> Array:
    """The first sizes[0] rows of a (m, k) times b[0] (k, n), the next times b[1], and so on."""
    out = backend.empty((a.shape[0], b.shape[2]), a.dtype)
    primitives(".tensor_core").gemm_by_rows(a, b, out, sizes)
    return out


def matmul_by_depth(a: Array, b: Array, into: Destination, sizes: Array) -> Array:
    """into[g] = a (m, k) @ b (k, n), summed over the g-th group of the k alone."""
    if into.array.dtype != float32:
        wide = Destination(backend.empty(into.array.shape, float32))
        return backend.deposit(matmul_by_depth(a, b, wide, sizes), into)
    primitives(".tensor_core").gemm_by_depth(a, b, into, sizes)
    return into.array


def matmul_gelu(a: Array, b: Array, bias: Array) -> tuple[Array, Array]:
    """a @ b + bias, and its GELU, from one cuBLASLt kernel. Only where `current().epilogues`."""
    before, after = (backend.empty((a.shape[0], b.shape[1]), a.dtype) for _ in range(2))
    primitives(".matmuls").gemm_gelu(a, b, bias, before, after)
    return before, after


def matmul_gelu_backward(a: Array, b: Array, before: Array) -> Array:
    """(a @ b) times GELU's slope at `before`, likewise."""
    out = backend.empty(before.shape, before.dtype)
    primitives(".matmuls").gemm_gelu_backward(a, b, before, out)
    return out


def flash_attention(kind: str) -> Any:
    """The `forward` and `backward` of attention without stored scores, by "flash" or "cudnn"."""
    return primitives(f".{kind}")
