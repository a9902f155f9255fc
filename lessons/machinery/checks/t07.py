import numpy as np

from lessons.checks import engine
from lessons.checks.engine import normal
from lessons.column_major import gemm
from lessons.judge import Wrong, compare, require, unwritten


def check_multiply(multiply):
    for m, n, k in [
        (3, 3, 3),
        (2, 4, 3),
        (5, 2, 3),
    ]:  # squares first: there a mistake gives numbers
        _check_product(multiply, m, n, k)


def _check_product(multiply, m, n, k):
    rng, calls, results = np.random.default_rng(0), [], []
    a, b = (rng.integers(1, 9, shape).astype(np.float32) for shape in [(m, k), (k, n)])
    c, given = unwritten(m, n), f"m = {m}, n = {n} and k = {k}"
    sizes = (
        "BLAS sees b as (n, k), a as (k, m) and c as (n, m). So m and n change places, and each "
        "leading dimension is the length of one of our rows"
    )

    def watched(m, n, k, a, lda, b, ldb, c, ldc, trans_a=False, trans_b=False):
        calls.append((a, b, c))
        try:
            gemm(m, n, k, a, lda, b, ldb, c, ldc, trans_a, trans_b)
        except (ValueError, IndexError) as error:
            raise Wrong(f"With {given}, gemm failed: {error}.\nHint: {sizes}.") from None
        results.append(c.copy())

    multiply(watched, m, n, k, a.ravel(), b.ravel(), c.ravel())
    require(len(calls) == 1, f"With {given}, gemm was called {len(calls)} times, and not once.")
    causes = {"the result is transposed. The flags cannot turn c round: swap instead": (a @ b).T}
    if m == n == k:
        causes["the operands were not swapped, so this is b @ a"] = b @ a
    compare(c, a @ b, given, causes, sizes, "c")
    require(
        all(any(np.shares_memory(x, ours) for ours in (a, b, c)) for x in calls[0]),
        f"With {given}, c is right, but gemm was given a copy.\nHint: pass a, b and c as they are.",
    )
    require(
        np.array_equal(results[0], c.ravel()),
        f"With {given}, c is right, but it is not what gemm wrote.\nHint: {sizes}.",
    )


def check_describe(describe):
    x = np.empty((6, 10), np.int8)  # so that NumPy's strides count elements
    cases = [
        ("x", x, (False, 10)),
        ("x.T", x.T, (True, 10)),
        ("x[::2, :4]", x[::2, :4], (False, 20)),
        ("x[::3].T", x[::3].T, (True, 30)),
        ("x[::4, 1:].T", x[::4, 1:].T, (True, 40)),
        ("x[::2, ::3]", x[::2, ::3], None),
        ("x[:, ::2]", x[:, ::2], None),
        ("x[:, ::2].T", x[:, ::2].T, None),
    ]
    for name, view, expected in cases:
        found = describe(view.strides)
        found = tuple(found) if isinstance(found, list) else found
        if expected is None:
            cause = "neither stride is 1, so no flag and leading dimension can describe it"
        elif not (isinstance(found, tuple) and len(found) == 2):
            cause = "one stride is 1, so BLAS can read it. Return the pair (trans, ld)"
        elif found[0] != expected[0]:
            cause = "the flag is inverted. After the swap, it is gapless rows that need none"
        else:
            cause = "the leading dimension is the stride that is not 1"
        require(
            found == expected,
            f"With strides {view.strides}, those of {name} for a 6 x 10 matrix x, the result is "
            f"{found}, and should be {expected}.\nLikely cause: {cause}.",
        )


def check_stacked(stacked):
    def doubling(a, b, c):
        flat = a.ndim == b.ndim == c.ndim == 2
        require(flat, f"gemm takes three matrices, and was given {a.shape}, {b.shape}, {c.shape}.")
        require(c.flags.c_contiguous, "c should be contiguous: make the result with np.empty.")
        c[:] = 2 * a @ b

    product = stacked(doubling)
    require(callable(product), "stacked(gemm) should return a function, product(a, b).")
    for left, right in [
        ((2, 3), (3, 4)),
        ((5, 2, 3), (5, 3, 4)),
        ((2, 3, 4, 2), (2, 3, 2, 5)),
        ((5, 2, 3), (3, 4)),
        ((2, 1, 2, 3), (4, 3, 2)),
    ]:
        a, b = normal(*left).astype(np.float32), normal(*right, seed=1).astype(np.float32)
        given, found = f"a gemm that doubles, and shapes {left} and {right}", product(a, b)
        causes = {"NumPy did the product, and not gemm": a @ b}
        compare(found, 2 * a @ b, given, causes, "call gemm once for each matrix of the stack")
        engine.stays_float32(found)
