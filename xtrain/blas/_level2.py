"""Level 2: a matrix and vectors. `uplo` names a triangle of the matrix as it is passed."""

from ._call import FULL_TYPES, Call, typed
from ._gemm import column_major, run_gemm, types_for
from ._layout import Matrix, choice
from ._view import Operand, StreamLike


def gemv(
    a: Operand,
    x: Operand,
    y: Operand,
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    stream: StreamLike = None,
) -> None:
    """y = alpha a @ x + beta y"""
    call = Call(stream, a=a, x=x, y=y)
    dtype = call.dtype(FULL_TYPES)
    a = call.matrix("a", None, None)
    x, y = call.vector("x", a.cols), call.vector("y", a.rows)
    call.writes("y")
    if not (x.n and y.n):  # BLAS's gemv would return without scaling y; its gemm does scale
        problem = column_major(a, Matrix(0, x.n, 1, 1, True), Matrix(y.ptr, y.n, 1, y.inc, True))
        return run_gemm(call, problem, types_for(dtype, dtype, False), alpha, beta)
    seen = a.T if a.row_major else a  # gemv wants the shape before `op` is applied
    call.run(
        typed("gemv", dtype), a.op, seen.rows, seen.cols, call.scalar("alpha", alpha, dtype),
        a.ptr, a.ld, x.ptr, x.inc, call.scalar("beta", beta, dtype), y.ptr, y.inc,
    )  # fmt: skip


def ger(
    x: Operand, y: Operand, a: Operand, alpha: float = 1.0, *, stream: StreamLike = None
) -> None:
    """a += alpha outer(x, y)"""
    call = Call(stream, x=x, y=y, a=a)
    dtype = call.dtype(FULL_TYPES)
    x, y = call.vector("x"), call.vector("y")
    a = call.matrix("a", x.n, y.n)
    call.writes("a")
    if a.row_major:
        x, y = y, x
    alpha_ptr = call.scalar("alpha", alpha, dtype)
    if x.n and y.n:
        call.run(typed("ger", dtype), x.n, y.n, alpha_ptr, x.ptr, x.inc, y.ptr, y.inc, a.ptr, a.ld)


def symv(
    a: Operand,
    x: Operand,
    y: Operand,
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    uplo: str,
    stream: StreamLike = None,
) -> None:
    """y = alpha a @ x + beta y, for a symmetric a of which one triangle is read."""
    call = Call(stream, a=a, x=x, y=y)
    dtype = call.dtype(FULL_TYPES)
    a = call.square("a")
    x, y = call.vector("x", a.rows), call.vector("y", a.rows)
    fill = a.fill(uplo)
    call.writes("y")
    if y.n:
        call.run(
            typed("symv", dtype), fill, y.n, call.scalar("alpha", alpha, dtype),
            a.ptr, a.ld, x.ptr, x.inc, call.scalar("beta", beta, dtype), y.ptr, y.inc,
        )  # fmt: skip


def syr(
    x: Operand, a: Operand, alpha: float = 1.0, *, uplo: str, stream: StreamLike = None
) -> None:
    """a += alpha outer(x, x), in one triangle."""
    call = Call(stream, x=x, a=a)
    dtype = call.dtype(FULL_TYPES)
    x = call.vector("x")
    a = call.square("a", x.n)
    fill = a.fill(uplo)
    alpha_ptr = call.scalar("alpha", alpha, dtype)
    call.writes("a")
    if x.n:
        call.run(typed("syr", dtype), fill, x.n, alpha_ptr, x.ptr, x.inc, a.ptr, a.ld)


def trmv(
    a: Operand, x: Operand, *, uplo: str, diag: str = "nonunit", stream: StreamLike = None
) -> None:
    """x = a @ x, for a triangular a. With diag="unit" its diagonal is taken to be 1."""
    _triangular("trmv", Call(stream, a=a, x=x), uplo, diag)


def trsv(
    a: Operand, x: Operand, *, uplo: str, diag: str = "nonunit", stream: StreamLike = None
) -> None:
    """x = inverse(a) @ x, for a triangular a. As in BLAS, a singular a is not detected."""
    _triangular("trsv", Call(stream, a=a, x=x), uplo, diag)


def _triangular(routine: str, call: Call, uplo: str, diag: str) -> None:
    dtype = call.dtype(FULL_TYPES)
    a = call.square("a")
    x = call.vector("x", a.rows)
    fill = a.fill(uplo)
    unit = choice("diag", diag, "nonunit", "unit")
    call.writes("x")
    if x.n:
        call.run(typed(routine, dtype), fill, a.op, int(unit), x.n, a.ptr, a.ld, x.ptr, x.inc)
