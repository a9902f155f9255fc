"""Level 3 beside GEMM. Transposing an equation moves a factor to the other side."""

from ._call import FULL_TYPES, Call, typed
from ._layout import Matrix, choice
from ._view import Operand, StreamLike


def symm(
    a: Operand,
    b: Operand,
    c: Operand,
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    uplo: str,
    side: str = "left",
    stream: StreamLike = None,
) -> None:
    """c = alpha a @ b + beta c (or b @ a), for a symmetric a of which one triangle is read."""
    call = Call(stream, a=a, b=b, c=c)
    dtype = call.dtype(FULL_TYPES)
    right = choice("side", side, "left", "right")
    b, c = _stored_alike(call, "b", "c")
    a = call.square("a", c.cols if right else c.rows)
    fill = a.fill(uplo)
    call.writes("c")
    if c.row_major:
        c, right = c.T, not right
    if c.rows and c.cols:
        call.run(
            typed("symm", dtype), int(right), fill, c.rows, c.cols,
            call.scalar("alpha", alpha, dtype), a.ptr, a.ld, b.ptr, b.ld,
            call.scalar("beta", beta, dtype), c.ptr, c.ld,
        )  # fmt: skip


def syrk(
    a: Operand,
    c: Operand,
    alpha: float = 1.0,
    beta: float = 0.0,
    *,
    uplo: str,
    stream: StreamLike = None,
) -> None:
    """c = alpha a @ a.T + beta c, in one triangle."""
    call = Call(stream, a=a, c=c)
    dtype = call.dtype(FULL_TYPES)
    a = call.matrix("a", None, None)
    c = call.square("c", a.rows)
    fill = c.fill(uplo)
    call.writes("c")
    if c.rows:
        call.run(
            typed("syrk", dtype), fill, a.op, a.rows, a.cols, call.scalar("alpha", alpha, dtype),
            a.ptr or c.ptr, a.ld, call.scalar("beta", beta, dtype), c.ptr, c.ld,
        )  # fmt: skip


def trmm(
    a: Operand,
    b: Operand,
    alpha: float = 1.0,
    *,
    uplo: str,
    side: str = "left",
    diag: str = "nonunit",
    stream: StreamLike = None,
) -> None:
    """b = alpha a @ b (or b @ a), for a triangular a."""
    _triangular("trmm", Call(stream, a=a, b=b), alpha, uplo, side, diag)


def trsm(
    a: Operand,
    b: Operand,
    alpha: float = 1.0,
    *,
    uplo: str,
    side: str = "left",
    diag: str = "nonunit",
    stream: StreamLike = None,
) -> None:
    """b = alpha inverse(a) @ b (or b @ inverse(a)), for a triangular a."""
    _triangular("trsm", Call(stream, a=a, b=b), alpha, uplo, side, diag)


def _triangular(routine: str, call: Call, alpha: float, uplo: str, side: str, diag: str) -> None:
    dtype = call.dtype(FULL_TYPES)
    b = call.matrix("b", None, None)
    right, unit = choice("side", side, "left", "right"), choice("diag", diag, "nonunit", "unit")
    a = call.square("a", b.cols if right else b.rows)
    fill = a.fill(uplo)  # where the triangle is stored, whichever way the equation is written
    call.writes("b")
    if b.row_major:
        a, b, right = a.T, b.T, not right
    out = (b.ptr, b.ld) if routine == "trmm" else ()  # cuBLAS's trmm names its output separately
    if b.rows and b.cols:
        call.run(
            typed(routine, dtype), int(right), fill, a.op, int(unit), b.rows, b.cols,
            call.scalar("alpha", alpha, dtype), a.ptr, a.ld, b.ptr, b.ld, *out,
        )  # fmt: skip


def geam(
    a: Operand,
    b: Operand,
    c: Operand,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    stream: StreamLike = None,
) -> None:
    """c = alpha a + beta b. c may be a or b itself; `geam(a.T, c, c, 1, 0)` transposes."""
    call = Call(stream, a=a, b=b, c=c)
    dtype = call.dtype(FULL_TYPES)
    c = call.matrix("c", None, None)
    a, b = call.matrix("a", c.rows, c.cols), call.matrix("b", c.rows, c.cols)
    call.writes("c", ignore=[name for name, x in (("a", a), ("b", b)) if x == c])
    if c.row_major:
        a, b, c = a.T, b.T, c.T
    if c.rows and c.cols:
        call.run(
            typed("geam", dtype), a.op, b.op, c.rows, c.cols,
            call.scalar("alpha", alpha, dtype), a.ptr, a.ld,
            call.scalar("beta", beta, dtype), b.ptr, b.ld, c.ptr, c.ld,
        )  # fmt: skip


def dgmm(
    a: Operand, x: Operand, c: Operand, *, side: str = "left", stream: StreamLike = None
) -> None:
    """c = diag(x) @ a, which scales rows (or a @ diag(x), columns). c may be a itself."""
    call = Call(stream, a=a, x=x, c=c)
    dtype = call.dtype(FULL_TYPES)
    right = choice("side", side, "left", "right")
    a, c = _stored_alike(call, "a", "c")
    x = call.vector("x", c.cols if right else c.rows)
    call.writes("c", ignore=["a"] if a == c else [])
    if c.row_major:
        c, right = c.T, not right
    if c.rows and c.cols:
        call.run(
            typed("dgmm", dtype), int(right), c.rows, c.cols,
            a.ptr, a.ld, x.ptr, x.inc, c.ptr, c.ld,
        )  # fmt: skip


def _stored_alike(call: Call, source: str, output: str) -> tuple[Matrix, Matrix]:
    """An input for which cuBLAS has no transpose flag, and an output of the same shape."""
    for order in (True, False):
        x = call.matrix(source, None, None, row_major=order)
        y = call.matrix(output, x.rows, x.cols, row_major=order)
        if x.row_major == y.row_major:
            return x, y
    raise ValueError(f"{source} and {output} must both be row-major, or both be transposed views")
