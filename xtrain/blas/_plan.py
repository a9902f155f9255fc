"""cuBLASLt: a matmul whose shape is fixed, whose kernel is chosen once, with a fused epilogue."""

import ctypes
import math
import operator
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._call import Call
from ._errors import BlasError, NoAlgorithmError
from ._gemm import column_major, matrices, output_types, types_for
from ._handle import WORKSPACE_BYTES, handle_for
from ._layout import INT_MAX, Matrix, leading_dimension
from ._native import BF16, CUDA_TYPE, E5M2, F16, F32, FP8
from ._view import Operand, StreamLike, View

# Values of cublasLtEpilogue_t, cublasLtMatmulDescAttributes_t and ...PreferenceAttributes_t.
_EPILOGUES = {
    None: 1, "bias": 4, "gelu": 32, "gelu_bias": 36,
    "gelu_aux": 160, "gelu_aux_bias": 164, "dgelu": 192,
}  # fmt: skip
_HAS_BIAS, _HAS_AUX = 4, 128
_TRANS_A, _TRANS_B, _EPILOGUE, _AUX_LD = 3, 4, 7, 12
_POINTERS = {"bias": 8, "aux": 11, "scale_b": 17, "scale_a": 18}  # our b is cuBLASLt's A
_MAX_WORKSPACE, _REDUCTION_MASK, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = 2
_NOT_SUPPORTED = 15
# cublasLtMatmulHeuristicResult_t, which begins with the algorithm itself.
_RESULT = np.dtype([("algo", "u8", 8), ("workspace", "u8"), ("state", "i4"), ("rest", "i4", 5)])
_MAX_CANDIDATES = 8
_TYPES = (BF16, F16, F32)
_SCALES = ("scale_a", "scale_b")


class MatmulPlan:
    """c (M, N) = epilogue(alpha a (M, K) @ b (K, N) + beta c), for one shape and layout.

    `trans_a` and `trans_b` say that the operand is stored transposed. By default b is stored
    (N, K), like a linear layer's weight. `lda`, `ldb` and `ldc` are the stored rows' strides.

    FP8 operands each have a scale on the device, and the result is multiplied by both.
    """

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        dtype: DTypeLike = BF16,
        *,
        out_dtype: DTypeLike | None = None,
        trans_a: bool = False,
        trans_b: bool = True,
        lda: int | None = None,
        ldb: int | None = None,
        ldc: int | None = None,
        epilogue: str | None = None,
        tf32: bool = False,
        alignment: int = 256,
        tune: bool = False,
        algorithm: int | None = None,
        device: int | None = None,
        workspace: bool = True,
        b_dtype: DTypeLike | None = None,
    ) -> None:
        self.m, self.n, self.k = m, n, k = _size("m", m), _size("n", n), _size("k", k)
        self.dtype = np.dtype(dtype)
        self.b_dtype = self.dtype if b_dtype is None else np.dtype(b_dtype)
        usual = BF16 if self.dtype in FP8 else self.dtype
        self.out_dtype = usual if out_dtype is None else np.dtype(out_dtype)
        self.epilogue, self.alignment = epilogue, alignment
        if self.dtype not in _TYPES + FP8 or self.out_dtype not in _output_types(self.dtype):
            raise TypeError(f"no plan takes dtype {self.dtype} to out_dtype {self.out_dtype}")
        if self.b_dtype not in _partners(self.dtype):
            raise TypeError(f"no plan multiplies dtype {self.dtype} by b_dtype {self.b_dtype}")
        if epilogue not in _EPILOGUES:
            raise ValueError(f"epilogue must be one of {list(_EPILOGUES)}, not {epilogue!r}")
        if alignment not in (2, 4, 8, 16, 32, 64, 128, 256):
            raise ValueError(f"alignment must be a power of two from 2 to 256, not {alignment!r}")
        if algorithm is not None:
            algorithm = _size("algorithm", algorithm)
        self._stored = {
            "a": _stored("lda", m, k, lda, trans_a),
            "b": _stored("ldb", k, n, ldb, trans_b),
            "c": _stored("ldc", m, n, ldc, False),
        }
        flags = {"bias": _HAS_BIAS, "aux": _HAS_AUX}
        self._extras = [name for name, flag in flags.items() if _EPILOGUES[epilogue] & flag]
        if 0 in (m, n, k):
            raise self._unsupported("it is empty")
        if "aux" in self._extras and self._stored["c"].ld % 8:
            raise self._unsupported("aux needs an ldc that is a multiple of 8")
        if self.dtype in FP8:
            self._check_fp8()
            self._extras += _SCALES
        self.device = _native.current_device() if device is None else device
        self._lock = threading.Lock()  # the bias and aux addresses live in the descriptor
        self._workspace_limit = WORKSPACE_BYTES if workspace else 0
        self._describe(tf32)
        self._asked_for_all = bool(tune or algorithm)
        self._results = self._heuristic(_MAX_CANDIDATES if self._asked_for_all else 1)
        if algorithm and algorithm >= len(self._results):
            raise self._unsupported(f"algorithm is {algorithm}, of {len(self._results)} candidates")
        if algorithm is None:
            algorithm = self._fastest() if tune else 0
        self._choose(algorithm)

    @classmethod
    def like(cls, a: Operand, b: Operand, c: Operand, **options: Any) -> "MatmulPlan":
        """The plan for `gemm(a, b, c)`, with these operands' shapes, types and alignment."""
        call = Call(None, a=a, b=b, c=c)
        dtype = call.dtype(_TYPES + FP8, "a")
        options["b_dtype"] = call.dtype(_partners(dtype), "b")
        out_dtype = call.dtype(_output_types(dtype), "c")
        a, b, c = matrices(call, "abc")
        if not c.row_major:
            raise NoAlgorithmError("MatmulPlan", _NOT_SUPPORTED, "c must be row-major")
        options.setdefault("alignment", math.gcd(256, a.ptr, b.ptr, c.ptr))
        return cls(
            c.rows, c.cols, a.cols, dtype, out_dtype=out_dtype, device=call.device,
            trans_a=not a.row_major, trans_b=not b.row_major, lda=a.ld, ldb=b.ld, ldc=c.ld,
            **options,
        )  # fmt: skip

    @property
    def algorithm(self) -> int:
        """The chosen kernel's place among the candidates; `algorithm=` takes it back."""
        return self._index

    @property
    def candidates(self) -> int:
        """How many kernels cuBLASLt offers for this plan, up to eight."""
        with self._lock:
            if not self._asked_for_all:
                self._results, self._asked_for_all = self._heuristic(_MAX_CANDIDATES), True
        return len(self._results)

    @property
    def workspace_bytes(self) -> int:
        """How much of the stream's shared workspace the chosen kernel uses."""
        return int(self._chosen["workspace"][0])

    def execute(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        alpha: float = 1.0,
        beta: float = 0.0,
        *,
        bias: Operand = None,
        aux: Operand = None,
        scale_a: Operand = None,
        scale_b: Operand = None,
        stream: StreamLike = None,
    ) -> None:
        """Run the plan. An operand planned as transposed may come as stored, or as its `.T`."""
        given = dict(bias=bias, aux=aux, scale_a=scale_a, scale_b=scale_b)
        extras = {name: x for name, x in given.items() if x is not None}
        for name in sorted(extras.keys() ^ self._extras):
            verb = "takes no" if name in extras else "needs"
            kind = f"dtype={self.dtype}" if name in _SCALES else f"epilogue={self.epilogue!r}"
            raise ValueError(f"a plan with {kind} {verb} {name}")
        call = Call(stream, a=a, b=b, **extras, c=c)
        for name, view in call.views.items():
            call.dtype((self._type_of(name),), [name])
            self._check(call, name, view)
        if "aux" in extras and self.epilogue != "dgelu":  # that one reads it
            call.writes("c", "aux")
        else:
            call.writes("c")
        self._launch(call, {name: view.ptr for name, view in call.views.items()}, alpha, beta)

    def _type_of(self, name: str) -> np.dtype:
        types = {"a": self.dtype, "b": self.b_dtype, "scale_a": F32, "scale_b": F32}
        return types.get(name, self.out_dtype)

    def _check_fp8(self) -> None:
        a, b, c = self._stored.values()
        if not a.row_major or b.row_major:
            raise self._unsupported("FP8 needs a stored (M, K), and b stored (N, K)")
        size = self.out_dtype.itemsize
        if math.gcd(16, self.k, a.ld, b.ld, self.n * size, c.ld * size, self.alignment) < 16:
            raise self._unsupported(
                "FP8 needs rows that are a multiple of 16 bytes, and so aligned"
            )
        epilogues = [None] if self.out_dtype == F32 else [None, "bias"]
        if self.epilogue not in epilogues:
            raise self._unsupported("FP8's only epilogue is a bias, for a result of 16 bits")

    def _check(self, call: Call, name: str, view: View) -> None:
        if name in _SCALES:
            if math.prod(view.shape) != 1:
                raise ValueError(f"{name} has shape {view.shape}; expected one element")
        elif name == "bias":
            if call.vector(name, self.n).inc != 1:
                raise ValueError("bias must be contiguous")
        else:
            planned = self._stored["c" if name == "aux" else name]
            if not (_fits(view, planned) or (not planned.row_major and _fits(view, planned.T))):
                rows, cols, ld = (planned if planned.row_major else planned.T)[1:4]
                raise ValueError(
                    f"{name} has shape {view.shape} and strides {view.strides}; "
                    f"the plan has it stored with shape {rows, cols} and strides {ld, 1}"
                )
        alignment = min(self.alignment, 16) if name in _POINTERS else self.alignment
        if view.ptr % alignment:
            raise ValueError(f"{name} is not aligned to the {alignment} bytes that were planned")
        if view.device != self.device:
            raise ValueError(f"{name} is on device {view.device}, the plan on {self.device}")

    def _launch(self, call: Call, at: dict[str, int], alpha: float, beta: float) -> None:
        alpha_ptr, beta_ptr = call.scalar("alpha", alpha, F32), call.scalar("beta", beta, F32)
        first, second, out = self._layouts
        with self._lock, call as handle:
            for name in self._extras:
                _set("desc", self._desc, _POINTERS[name], ctypes.c_uint64(at[name]))
            _native.lt(
                "matmul", handle.lt, self._desc, alpha_ptr, at["b"], first, at["a"], second,
                beta_ptr, at["c"], out, at["c"], out, self._chosen_ptr,
                handle.workspace(call.stream), self._workspace_limit, call.stream,
            )  # fmt: skip

    def _describe(self, tf32: bool) -> None:
        """Build the descriptors. Epilogues need column order, so this too swaps the operands."""
        p = column_major(*self._stored.values())
        _, of_a, output, compute = types_for(self.dtype, self.out_dtype, tf32)
        of_b = CUDA_TYPE[self.b_dtype]
        self._desc = self._create("matmul_desc", compute, CUDA_TYPE[F32])
        self._layouts = (
            self._create("matrix_layout", of_b, *((p.k, p.m) if p.op_a else (p.m, p.k)), p.lda),
            self._create("matrix_layout", of_a, *((p.n, p.k) if p.op_b else (p.k, p.n)), p.ldb),
            self._create("matrix_layout", output, p.m, p.n, p.ldc),
        )
        _set("desc", self._desc, _TRANS_A, ctypes.c_int32(p.op_a))
        _set("desc", self._desc, _TRANS_B, ctypes.c_int32(p.op_b))
        _set("desc", self._desc, _EPILOGUE, ctypes.c_uint32(_EPILOGUES[self.epilogue]))
        if "aux" in self._extras:
            _set("desc", self._desc, _AUX_LD, ctypes.c_int64(p.ldc))
        self._preference = preference = self._create("matmul_preference")
        _set("preference", preference, _MAX_WORKSPACE, ctypes.c_uint64(self._workspace_limit))
        # Partial sums stay in fp32 and are added in a fixed order.
        _set("preference", preference, _REDUCTION_MASK, ctypes.c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute in _MIN_ALIGNMENTS:
            _set("preference", preference, attribute, ctypes.c_uint32(self.alignment))

    def _create(self, kind: str, *args: int) -> int:
        descriptor = _native.lt(f"{kind}_create", *args)
        weakref.finalize(self, getattr(_native.lib.lt, f"{kind}_destroy"), descriptor)
        return descriptor

    def _heuristic(self, limit: int) -> np.ndarray:
        results, found = np.zeros(limit, _RESULT), ctypes.c_int(0)
        first, second, out = self._layouts
        # The heuristic learns how bias and aux are aligned from their addresses; it reads neither.
        for name in self._extras:
            address = 2**40 + min(self.alignment, 16)
            _set("desc", self._desc, _POINTERS[name], ctypes.c_uint64(address))
        try:
            with handle_for(self.device) as handle:
                _native.lt(
                    "matmul_algo_get_heuristic", handle.lt, self._desc, first, second, out, out,
                    self._preference, limit, results.ctypes.data, ctypes.addressof(found),
                )  # fmt: skip
        except BlasError as error:
            if error.status != _NOT_SUPPORTED:
                raise
        results = results[: found.value]
        results = results[results["state"] == 0]
        if not len(results):
            raise self._unsupported("cuBLASLt has no kernel for it")
        return results

    def _choose(self, index: int) -> None:
        self._index, self._chosen = index, self._results[index : index + 1]
        self._chosen_ptr = self._chosen.ctypes.data

    def _fastest(self) -> int:
        """Time the candidates in turns, so that a drifting clock favours none of them."""
        counts = {
            name: x.ld * (x.rows if x.row_major else x.cols) for name, x in self._stored.items()
        }
        counts |= {name: counts["c"] if name == "aux" else self.n for name in self._extras}
        scratch: dict[str, int] = {}
        call = Call(0)
        call.device = self.device

        def burst() -> None:
            for _ in range(5):
                self._launch(call, scratch, 1.0, 0.0)

        with call:
            try:
                for name, count in counts.items():
                    nbytes = count * self._type_of(name).itemsize
                    scratch[name] = _native.malloc(nbytes)
                    _native.fill(scratch[name], 0x2C, nbytes, 0)  # a small number in each type
                times = np.empty((4, len(self._results)))
                for turn, index in np.ndindex(times.shape):
                    self._choose(index)
                    times[turn, index] = _native.milliseconds(burst, 0)
            finally:
                for ptr in scratch.values():
                    _native.free(ptr)
        return int(np.median(times[1:], axis=0).argmin())  # the first turn loads the kernels

    def _unsupported(self, why: str) -> NoAlgorithmError:
        what = f"{self.dtype} {self.m} x {self.n} x {self.k} with epilogue={self.epilogue!r}"
        return NoAlgorithmError("MatmulPlan", _NOT_SUPPORTED, f"cannot plan {what}: {why}")


def _partners(dtype: np.dtype) -> tuple[np.dtype, ...]:
    """The types that b may have. At most one operand is e5m2."""
    return tuple(x for x in FP8 if {x, dtype} != {E5M2}) if dtype in FP8 else (dtype,)


def _output_types(dtype: np.dtype) -> tuple[np.dtype, ...]:
    return _TYPES if dtype in FP8 else output_types(dtype)


def _size(name: str, value: int, least: int = 0) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= INT_MAX:
        raise ValueError(f"{name} must be from {least} to {INT_MAX}, not {value}")
    return operator.index(value)


def _stored(name: str, rows: int, cols: int, ld: int | None, transposed: bool) -> Matrix:
    length = rows if transposed else cols
    return Matrix(0, rows, cols, length if ld is None else _size(name, ld, length), not transposed)


def _fits(view: View, planned: Matrix) -> bool:
    if tuple(view.shape) != (planned.rows, planned.cols):
        return False
    ld = leading_dimension(view, planned.row_major)
    one_line = (planned.rows if planned.row_major else planned.cols) == 1
    return ld == planned.ld or (one_line and ld is not None)


def _set(kind: str, descriptor: int, attribute: int, value: Any) -> None:
    address, size = ctypes.addressof(value), ctypes.sizeof(value)
    _native.lt(f"matmul_{kind}_set_attribute", descriptor, attribute, address, size)
