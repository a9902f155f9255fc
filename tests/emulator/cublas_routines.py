"""nvmath.bindings.cublas on SciPy's BLAS. Parameters have the bindings' names and order."""

import inspect
from types import SimpleNamespace

import numpy as np
from scipy.linalg import blas

from .cublas_driver import (
    NOT_SUPPORTED,
    TYPES,
    StatusError,
    binding,
    identifiers,
    matrix,
    memory,
    require,
)

COMPUTE = {68: np.float32, 77: np.float32, 70: np.float64}


def scipy(routine, dtype):
    return getattr(blas, ("d" if dtype == np.float64 else "s") + routine)


def scalar(ptr, dtype):
    return float(memory(ptr, dtype)[0])


def vector(ptr, dtype, n, inc):
    require(n > 0 and inc > 0)
    return memory(ptr, dtype, (n,), (inc,))


def wide(x):
    """A copy in the type that cuBLAS computes in."""
    return np.array(x, np.float64 if x.dtype == np.float64 else np.float32, order="F")


def check_types(atype, btype, ctype, compute_type):
    allowed = {68: [(0, 0), (2, 2), (2, 0), (14, 14), (14, 0)], 77: [(0, 0)], 70: [(1, 1)]}
    require(atype == btype and (atype, ctype) in allowed[compute_type], NOT_SUPPORTED)


def scaled_matmul(alpha, a, transa, b, transb, beta, c):
    """alpha op(a) op(b) + beta c, not yet rounded to c's type. beta = 0 ignores c."""
    start = wide(c) if beta else np.zeros_like(wide(c))
    if not (a.size and b.size):
        return beta * start
    return scipy("gemm", start.dtype)(alpha, wide(a), wide(b), beta, start, transa, transb)


def typed(cls):
    """Make sgemv and dgemv out of _xgemv(self, t, ...), and so on."""
    for name, method in list(vars(cls).items()):
        if name.startswith("_x"):
            signature = inspect.signature(method)
            parameters = [p for p in signature.parameters.values() if p.name != "t"]
            for letter, dtype in (("s", np.float32), ("d", np.float64)):

                def routine(self, *args, method=method, dtype=dtype):
                    self._ready(args[0], device_results="asum" in method.__name__)
                    method(self, dtype, *args)

                routine.__signature__ = signature.replace(parameters=parameters)
                setattr(cls, letter + name[2:], routine)
    return cls


# fmt: off
@binding
@typed
class Cublas:
    cuBLASError = StatusError

    def __init__(self, calls, driver):
        self._calls, self._driver, self.handles = calls, driver, {}

    def _ready(self, handle, device_results=False):
        state = self.handles[handle]
        assert state.context == self._driver.contexts.stack[-1], "another context is current"
        assert state.workspace, "set_stream dropped the workspace"
        assert state.math_mode == 16, "partial sums may be rounded to 16 bits"
        assert device_results or not state.pointer_mode, "host scalars in device pointer mode"

    def create(self):
        handle, context = next(identifiers), self._driver.contexts.stack[-1]
        assert context, "no context"
        self.handles[handle] = SimpleNamespace(
            context=context, stream=0, workspace=0, math_mode=0, pointer_mode=0
        )
        return handle

    def destroy(self, handle):
        del self.handles[handle]

    def set_stream(self, handle, stream_id):
        self.handles[handle].stream, self.handles[handle].workspace = stream_id, 0

    def set_workspace(self, handle, workspace, workspace_size_in_bytes):
        require(workspace % 256 == 0)
        self.handles[handle].workspace = workspace

    def set_math_mode(self, handle, mode):
        self.handles[handle].math_mode = mode

    def set_pointer_mode(self, handle, mode):
        self.handles[handle].pointer_mode = mode

    # Level 1

    def _vectors(self, handle, n, *vectors, execution=None, device_results=False):
        self._ready(handle, device_results)
        code = vectors[0][1]
        require(all(v[1] == code for v in vectors), NOT_SUPPORTED)
        require(execution in (None, int(code == 1)), NOT_SUPPORTED)
        return [vector(ptr, TYPES[code], n, inc) for ptr, _, inc in vectors]

    def axpy_ex_64(self, handle, n, alpha, alpha_type, x, x_type, incx, y, y_type, incy,
                   executiontype):
        x, y = self._vectors(handle, n, (x, x_type, incx), (y, y_type, incy),
                             execution=executiontype)
        require(alpha_type == executiontype, NOT_SUPPORTED)
        y[:] = scipy("axpy", x.dtype)(wide(x), wide(y), a=scalar(alpha, TYPES[alpha_type]))

    def scal_ex_64(self, handle, n, alpha, alpha_type, x, x_type, incx, execution_type):
        (x,) = self._vectors(handle, n, (x, x_type, incx), execution=execution_type)
        require(alpha_type == execution_type, NOT_SUPPORTED)
        x[:] = scipy("scal", x.dtype)(scalar(alpha, TYPES[alpha_type]), wide(x))

    def copy_ex_64(self, handle, n, x, x_type, incx, y, y_type, incy):
        x, y = self._vectors(handle, n, (x, x_type, incx), (y, y_type, incy))
        y[:] = scipy("copy", x.dtype)(wide(x), wide(y))

    def swap_ex_64(self, handle, n, x, x_type, incx, y, y_type, incy):
        x, y = self._vectors(handle, n, (x, x_type, incx), (y, y_type, incy))
        x[:], y[:] = scipy("swap", x.dtype)(wide(x), wide(y))

    def rot_ex_64(self, handle, n, x, x_type, incx, y, y_type, incy, c, s, cs_type, executiontype):
        x, y = self._vectors(handle, n, (x, x_type, incx), (y, y_type, incy),
                             execution=executiontype)
        require(cs_type == x_type, NOT_SUPPORTED)
        c, s = scalar(c, x.dtype), scalar(s, x.dtype)
        x[:], y[:] = scipy("rot", x.dtype)(wide(x), wide(y), c, s)

    def dot_ex_64(self, handle, n, x, x_type, incx, y, y_type, incy, result, result_type,
                  execution_type):
        x, y = self._vectors(handle, n, (x, x_type, incx), (y, y_type, incy),
                             execution=execution_type, device_results=True)
        require(result_type == x_type, NOT_SUPPORTED)
        memory(result, x.dtype)[0] = scipy("dot", x.dtype)(wide(x), wide(y))

    def nrm2ex_64(self, handle, n, x, x_type, incx, result, result_type, execution_type):
        (x,) = self._vectors(handle, n, (x, x_type, incx), execution=execution_type,
                             device_results=True)
        require(result_type == x_type, NOT_SUPPORTED)
        memory(result, x.dtype)[0] = scipy("nrm2", x.dtype)(wide(x))

    def iamax_ex_64(self, handle, n, x, x_type, incx, result):
        (x,) = self._vectors(handle, n, (x, x_type, incx))
        memory(result, np.int64)[0] = blas.idamax(x.astype(np.float64)) + 1

    def iamin_ex_64(self, handle, n, x, x_type, incx, result):
        (x,) = self._vectors(handle, n, (x, x_type, incx))
        memory(result, np.int64)[0] = np.abs(wide(x)).argmin() + 1  # not part of standard BLAS

    def _xasum_64(self, t, handle, n, x, incx, result):
        memory(result, t)[0] = scipy("asum", t)(wide(vector(x, t, n, incx)))

    def _xrotg(self, t, handle, a, b, c, s):
        a, b, c, s = (memory(ptr, t) for ptr in (a, b, c, s))
        c[0], s[0] = scipy("rotg", t)(a[0], b[0])
        z = s[0] if abs(a[0]) > abs(b[0]) else 1 / c[0] if c[0] else 1
        a[0], b[0] = c[0] * a[0] + s[0] * b[0], z if a[0] or b[0] else 0

    # Level 2. In cuBLAS's enums, 0 is the lower triangle and the left side.

    def _xgemv(self, t, handle, trans, m, n, alpha, a, lda, x, incx, beta, y, incy):
        a = matrix(a, t, m, n, lda)
        x, y = vector(x, t, m if trans else n, incx), vector(y, t, n if trans else m, incy)
        y[:] = scipy("gemv", t)(scalar(alpha, t), a, x, scalar(beta, t), y, trans=trans)

    def _xger(self, t, handle, m, n, alpha, x, incx, y, incy, a, lda):
        a, x, y = matrix(a, t, m, n, lda), vector(x, t, m, incx), vector(y, t, n, incy)
        a[:] = scipy("ger", t)(scalar(alpha, t), wide(x), wide(y), a=wide(a))

    def _xsymv(self, t, handle, uplo, n, alpha, a, lda, x, incx, beta, y, incy):
        a, x, y = matrix(a, t, n, n, lda), vector(x, t, n, incx), vector(y, t, n, incy)
        y[:] = scipy("symv", t)(scalar(alpha, t), a, x, scalar(beta, t), y, lower=1 - uplo)

    def _xsyr(self, t, handle, uplo, n, alpha, x, incx, a, lda):
        a, x = matrix(a, t, n, n, lda), vector(x, t, n, incx)
        a[:] = scipy("syr", t)(scalar(alpha, t), x, a=wide(a), lower=1 - uplo)

    def _xtrmv(self, t, handle, uplo, trans, diag, n, a, lda, x, incx):
        a, x = matrix(a, t, n, n, lda), vector(x, t, n, incx)
        x[:] = scipy("trmv", t)(a, x, lower=1 - uplo, trans=trans, diag=diag)

    def _xtrsv(self, t, handle, uplo, trans, diag, n, a, lda, x, incx):
        a, x = matrix(a, t, n, n, lda), vector(x, t, n, incx)
        x[:] = scipy("trsv", t)(a, x, lower=1 - uplo, trans=trans, diag=diag)

    # Level 3

    def _xsymm(self, t, handle, side, uplo, m, n, alpha, a, lda, b, ldb, beta, c, ldc):
        size = n if side else m
        a, b, c = matrix(a, t, size, size, lda), matrix(b, t, m, n, ldb), matrix(c, t, m, n, ldc)
        c[:] = scipy("symm", t)(scalar(alpha, t), a, b, scalar(beta, t), c, side, 1 - uplo)

    def _xsyrk(self, t, handle, uplo, trans, n, k, alpha, a, lda, beta, c, ldc):
        a, c = matrix(a, t, n, k, lda, trans), matrix(c, t, n, n, ldc)
        if not k:  # SciPy's wrapper refuses an empty a
            a, trans = np.zeros((n, 1), t), 0
        c[:] = scipy("syrk", t)(scalar(alpha, t), a, scalar(beta, t), c, trans, 1 - uplo)

    def _xtrmm(self, t, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb, c, ldc):
        size = n if side else m
        a, b, c = matrix(a, t, size, size, lda), matrix(b, t, m, n, ldb), matrix(c, t, m, n, ldc)
        c[:] = scipy("trmm", t)(scalar(alpha, t), a, b, side, 1 - uplo, trans, diag)

    def _xtrsm(self, t, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
        size = n if side else m
        a, b = matrix(a, t, size, size, lda), matrix(b, t, m, n, ldb)
        b[:] = scipy("trsm", t)(scalar(alpha, t), a, b, side, 1 - uplo, trans, diag)

    def _xgeam(self, t, handle, transa, transb, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
        total = np.zeros((m, n), t)
        for factor, ptr, ld, trans in ((alpha, a, lda, transa), (beta, b, ldb, transb)):
            require(ptr != c or (ld == ldc and not trans))
            x = matrix(ptr, t, m, n, ld, trans)
            if scalar(factor, t):
                total += scalar(factor, t) * (x.T if trans else x)
        matrix(c, t, m, n, ldc)[:] = total

    def _xdgmm(self, t, handle, mode, m, n, a, lda, x, incx, c, ldc):
        require(a != c or lda == ldc)
        x = vector(x, t, n if mode else m, incx)
        matrix(c, t, m, n, ldc)[:] = matrix(a, t, m, n, lda) * (x if mode else x[:, None])

    # GEMM

    def _gemm(self, handle, transa, transb, m, n, k, alpha, beta, atype, btype, ctype,
              lda, ldb, ldc, compute_type, a, b, c):
        self._ready(handle)
        check_types(atype, btype, ctype, compute_type)
        a = matrix(a, TYPES[atype], m, k, lda, transa)
        b = matrix(b, TYPES[btype], k, n, ldb, transb)
        c = matrix(c, TYPES[ctype], m, n, ldc)
        alpha, beta = scalar(alpha, COMPUTE[compute_type]), scalar(beta, COMPUTE[compute_type])
        c[:] = scaled_matmul(alpha, a, transa, b, transb, beta, c)

    def _tables(self, tables, count, atype, compute_type):
        for table in tables:
            assert self._driver._within(self._driver.device_memory, table, 8 * count), "host table"
        pointers = np.stack([memory(table, np.uint64, (count,)) for table in tables], axis=1)
        if atype in (2, 14) or compute_type == 77:
            assert not (pointers % 16).any(), "a tensor-core kernel may fault on this address"
        return iter(pointers.tolist())

    def gemm_ex(self, handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb,
                beta, c, ctype, ldc, compute_type, algo):
        self._gemm(handle, transa, transb, m, n, k, alpha, beta, atype, btype, ctype,
                   lda, ldb, ldc, compute_type, a, b, c)

    def gemm_strided_batched_ex(self, handle, transa, transb, m, n, k, alpha, a, atype, lda,
                                stride_a, b, btype, ldb, stride_b, beta, c, ctype, ldc, stride_c,
                                batch_count, compute_type, algo):
        require(min(stride_a, stride_b, stride_c) > 0)
        size, out_size = np.dtype(TYPES[atype]).itemsize, np.dtype(TYPES[ctype]).itemsize
        for i in range(batch_count):
            self._gemm(handle, transa, transb, m, n, k, alpha, beta, atype, btype, ctype,
                       lda, ldb, ldc, compute_type, a + i * stride_a * size,
                       b + i * stride_b * size, c + i * stride_c * out_size)

    def gemm_batched_ex(self, handle, transa, transb, m, n, k, alpha, aarray, atype, lda, barray,
                        btype, ldb, beta, carray, ctype, ldc, batch_count, compute_type, algo):
        for pointers in self._tables((aarray, barray, carray), batch_count, atype, compute_type):
            self._gemm(handle, transa, transb, m, n, k, alpha, beta, atype, btype, ctype,
                       lda, ldb, ldc, compute_type, *pointers)

    def gemm_grouped_batched_ex(self, handle, transa_array, transb_array, m_array, n_array, k_array,
                                alpha_array, aarray, atype, lda_array, barray, btype, ldb_array,
                                beta_array, carray, ctype, ldc_array, group_count, group_size,
                                compute_type):
        require(ctype == atype, NOT_SUPPORTED)
        pointers = self._tables((aarray, barray, carray), sum(group_size), atype, compute_type)
        size = np.dtype(COMPUTE[compute_type]).itemsize
        for g in range(group_count):
            for _ in range(group_size[g]):
                self._gemm(handle, transa_array[g], transb_array[g],
                           m_array[g], n_array[g], k_array[g],
                           alpha_array + g * size, beta_array + g * size, atype, btype, ctype,
                           lda_array[g], ldb_array[g], ldc_array[g], compute_type, *next(pointers))
# fmt: on
