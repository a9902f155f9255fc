"""General matrix multiplication (GEMM): one, a strided batch, a batch of pointers, and groups."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ._call import ALL_TYPES, Call, number
from ._layout import Matrix, overlap
from ._native import BF16, CUDA_TYPE, F16, F32, F64
from ._view import Operand, StreamLike, View

Scalars: TypeAlias = float | Sequence[float]  # one for all problems, or one for each

_DEFAULT_ALGORITHM = -1
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77  # cublasComputeType_t


class Gemm(NamedTuple):
    """C = A B in cuBLAS's own terms, where C is stored by columns."""

    op_a: int
    op_b: int
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    pointers: tuple[int, int, int]


def column_major(a: Matrix, b: Matrix, c: Matrix) -> Gemm:
    """The row-major trick. Each operand keeps its own flag; only their places change."""
    if c.row_major:
        a, b, c = b.T, a.T, c.T
    # With k = 0 nothing is read, but an empty array's address is often null.
    pointers = (a.ptr, b.ptr, c.ptr) if a.cols else (c.ptr, c.ptr, c.ptr)
    return Gemm(a.op, b.op, c.rows, c.cols, a.cols, a.ld, b.ld, c.ld, pointers)


class Types(NamedTuple):
    dtype: np.dtype
    inputs: int  # cudaDataType_t
    output: int
    compute: int  # cublasComputeType_t


def output_types(dtype: np.dtype) -> tuple[np.dtype, ...]:
    return (dtype, F32) if dtype in (F16, BF16) else (dtype,)


def types_for(dtype: np.dtype, out_dtype: np.dtype, tf32: bool) -> Types:
    if dtype == F64:
        compute = _COMPUTE_64F
    elif dtype == F32 and tf32:
        compute = _COMPUTE_32F_FAST_TF32
    else:
        compute = _COMPUTE_32F
    return Types(dtype, CUDA_TYPE[dtype], CUDA_TYPE[out_dtype], compute)


def _types(call: Call, inputs: Iterable[str], outputs: Iterable[str], tf32: bool) -> Types:
    dtype = call.dtype(ALL_TYPES, inputs)
    return types_for(dtype, call.dtype(output_types(dtype), outputs), tf32)


def matrices(call: Call, names: Sequence[str], *batch: int) -> tuple[Matrix, Matrix, Matrix]:
    a = call.matrix(names[0], *batch, None, None)
    b = call.matrix(names[1], *batch, a.cols, None)
    return a, b, call.matrix(names[2], *batch, a.rows, b.cols)


def run_gemm(call: Call, p: Gemm, types: Types, alpha: float, beta: float) -> None:
    a, b, c = p.pointers
    dtype, inputs, output, compute = types
    alpha_ptr, beta_ptr = call.scalar("alpha", alpha, dtype), call.scalar("beta", beta, dtype)
    if p.m and p.n:
        call.run(
            "gemm_ex", p.op_a, p.op_b, p.m, p.n, p.k,
            alpha_ptr, a, inputs, p.lda, b, inputs, p.ldb,
            beta_ptr, c, output, p.ldc, compute, _DEFAULT_ALGORITHM,
        )  # fmt: skip


def gemm(
    a: Operand,
    b: Operand,
    c: Operand,
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    tf32: bool = False,
    stream: StreamLike = None,
) -> None:
    """c = alpha a @ b + beta c, for a (M, K), b (K, N) and c (M, N). Pass `b.T` to transpose."""
    call = Call(stream, a=a, b=b, c=c)
    types = _types(call, "ab", "c", tf32)
    problem = column_major(*matrices(call, "abc"))
    call.writes("c")
    run_gemm(call, problem, types, alpha, beta)


def gemm_strided_batched(
    a: Operand,
    b: Operand,
    c: Operand,
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    tf32: bool = False,
    stream: StreamLike = None,
) -> None:
    """`gemm` on each matrix of a (B, M, K), b (B, K, N) and c (B, M, N)."""
    call = Call(stream, a=a, b=b, c=c)
    dtype, inputs, output, compute = _types(call, "ab", "c", tf32)
    count = call.shaped("a", None, None, None).shape[0]
    a, b, c = matrices(call, "abc", count)
    p = column_major(a, b, c)
    views = list(call.views.values())
    call.writes("c")
    alpha_ptr, beta_ptr = call.scalar("alpha", alpha, dtype), call.scalar("beta", beta, dtype)
    if not (count and p.m and p.n):
        return
    # The matrices are evenly spaced, so if any two of them meet, the first meets a later one.
    if count > 1 and overlap(_part(views[2], 0, 1), _part(views[2], 1, count - 1)):
        raise ValueError(f"c has strides {views[2].strides}, so its matrices overlap each other")
    if count == 1 or p.k == 0:  # these strides are never used, and may be anything
        stride_a = stride_b = 8
    else:
        stride_a, stride_b = views[0].strides[0], views[1].strides[0]
    stride_c = views[2].strides[0] if count > 1 else p.ldc * p.n
    if min(stride_a, stride_b, stride_c) < 1:  # cuBLAS promises nothing for these: list them
        lists = [[_part(view, i) for i in range(count)] for view in views]
        return gemm_batched(lists[0], lists[1], lists[2], alpha, beta, tf32=tf32, stream=stream)
    if c.row_major:
        stride_a, stride_b = stride_b, stride_a
    call.run(
        "gemm_strided_batched_ex", p.op_a, p.op_b, p.m, p.n, p.k, alpha_ptr,
        p.pointers[0], inputs, p.lda, stride_a, p.pointers[1], inputs, p.ldb, stride_b, beta_ptr,
        p.pointers[2], output, p.ldc, stride_c, count, compute, _DEFAULT_ALGORITHM,
    )  # fmt: skip


def _part(batch: View, start: int, count: int | None = None) -> View:
    """batch[start], or batch[start : start + count]."""
    ptr = batch.ptr + start * batch.strides[0] * batch.dtype.itemsize
    shape = batch.shape[1:] if count is None else (count, *batch.shape[1:])
    return View(ptr, shape, batch.strides[-len(shape) :], batch.dtype, batch.device, batch.stream)


class _Group(NamedTuple):
    """Consecutive problems that differ only in their addresses."""

    problem: Gemm
    alpha: float
    beta: float
    pointers: list[tuple[int, int, int]]

    def admits(self, problem: Gemm, alpha: float, beta: float) -> bool:
        same_layout = problem[:-1] == self.problem[:-1]  # every field except the pointers
        return same_layout and (alpha, beta) == (self.alpha, self.beta)


def _read_lists(
    a: Sequence, b: Sequence, c: Sequence, stream: StreamLike
) -> tuple[Call, list[list[str]]]:
    if not len(a) == len(b) == len(c):
        raise ValueError(f"a, b and c must be equally long, not {len(a)}, {len(b)} and {len(c)}")
    names = [[f"{name}[{i}]" for i in range(len(c))] for name in "abc"]
    operands = zip(itertools.chain(*names), itertools.chain(a, b, c), strict=True)
    return Call(stream, **dict(operands)), names


def _each(name: str, value: Any, count: int) -> list[float]:
    if not np.ndim(value):
        return [number(name, value)] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} problems")
    return [number(name, item) for item in value]


def _group(
    call: Call, names: list[list[str]], types: Types, alpha: Scalars, beta: Scalars
) -> list[_Group]:
    """Check all problems, run those that a table cannot hold, and group the others."""
    problems = [column_major(*matrices(call, three)) for three in zip(*names, strict=True)]
    alphas, betas = _each("alpha", alpha, len(problems)), _each("beta", beta, len(problems))
    call.writes(*names[2])
    # cuBLAS cannot see addresses that are in device memory, so its tensor-core kernels assume
    # 16-byte alignment, and fault without it.
    tensor_cores = types.dtype.itemsize == 2 or types.compute == _COMPUTE_32F_FAST_TF32
    groups: list[_Group] = []
    for p, alpha, beta in zip(problems, alphas, betas, strict=True):
        a, b, c = p.pointers
        if 0 in (p.m, p.n, p.k) or (tensor_cores and (a | b | c) % 16):
            run_gemm(call, p, types, alpha, beta)
        elif groups and groups[-1].admits(p, alpha, beta):
            groups[-1].pointers.append(p.pointers)
        else:
            groups.append(_Group(p, alpha, beta, [p.pointers]))
    return groups


def _upload_tables(call: Call, groups: list[_Group]) -> tuple[int, int, int]:
    """Device addresses of the A, B and C tables, which travel in one copy."""
    a, b, c = zip(*(three for group in groups for three in group.pointers), strict=True)
    padding = [0] * (-len(a) % 2)  # keeps each table on a 16-byte boundary
    with call as handle:
        start = handle.upload([*a, *padding, *b, *padding, *c, *padding], call.stream)
    size = 8 * (len(a) + len(padding))
    return start, start + size, start + 2 * size


def gemm_batched(
    a: Sequence[Operand],
    b: Sequence[Operand],
    c: Sequence[Operand],
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    tf32: bool = False,
    stream: StreamLike = None,
) -> None:
    """`gemm` on each a[i], b[i], c[i]: matrices of equal shapes, anywhere in memory."""
    call, names = _read_lists(a, b, c, stream)
    if not call.views:
        return
    types = _types(call, names[0] + names[1], names[2], tf32)
    dtype, inputs, output, compute = types
    for same_shape in names:
        for name in same_shape:
            call.shaped(name, *call.views[same_shape[0]].shape)
    for group in _group(call, names, types, alpha, beta):  # one, if the layouts agree too
        p = group.problem
        tables = _upload_tables(call, [group])
        call.run(
            "gemm_batched_ex", p.op_a, p.op_b, p.m, p.n, p.k,
            call.scalar("alpha", group.alpha, dtype),
            tables[0], inputs, p.lda, tables[1], inputs, p.ldb,
            call.scalar("beta", group.beta, dtype),
            tables[2], output, p.ldc, len(group.pointers), compute, _DEFAULT_ALGORITHM,
        )  # fmt: skip


def gemm_grouped(
    a: Sequence[Operand],
    b: Sequence[Operand],
    c: Sequence[Operand],
    alpha: Scalars = 1.0,
    beta: Scalars = 0.0,
    *,
    tf32: bool = False,
    stream: StreamLike = None,
) -> None:
    """`gemm` on each a[i], b[i], c[i], of any shapes and one dtype, in one call to cuBLAS.

    `alpha` and `beta` are one number each, or one for each problem.
    """
    call, names = _read_lists(a, b, c, stream)
    if not call.views:
        return
    dtype = call.dtype(ALL_TYPES)
    types = types_for(dtype, dtype, tf32)
    _, code, _, compute = types
    groups = _group(call, names, types, alpha, beta)
    if not groups:
        return
    # Addresses go to the device; shapes and scalars stay on the host, one entry for each group.
    tables = _upload_tables(call, groups)
    problems, alphas, betas, pointers = zip(*groups, strict=True)
    op_a, op_b, m, n, k, lda, ldb, ldc, _ = zip(*problems, strict=True)
    scalars = np.array([alphas, betas], F64 if dtype == F64 else F32)
    call.run(
        "gemm_grouped_batched_ex", op_a, op_b, m, n, k,
        scalars[0].ctypes.data, tables[0], code, lda, tables[1], code, ldb,
        scalars[1].ctypes.data, tables[2], code, ldc,
        len(groups), [len(group) for group in pointers], compute,
    )  # fmt: skip
