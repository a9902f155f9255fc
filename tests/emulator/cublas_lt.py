"""nvmath.bindings.cublasLt on SciPy's BLAS. Parameters have the bindings' names and order."""

import numpy as np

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
from .cublas_routines import check_types, scalar, scaled_matmul

# Each attribute's number, with its name and the type that its value must have.
DESC_ATTRIBUTES = {
    3: ("TRANSA", np.int32),
    4: ("TRANSB", np.int32),
    7: ("EPILOGUE", np.uint32),
    8: ("BIAS_POINTER", np.int64),
    11: ("EPILOGUE_AUX_POINTER", np.int64),
    12: ("EPILOGUE_AUX_LD", np.int64),
    17: ("A_SCALE_POINTER", np.int64),
    18: ("B_SCALE_POINTER", np.int64),
}
PREFERENCE_ATTRIBUTES = {
    1: ("MAX_WORKSPACE_BYTES", np.uint64),
    3: ("REDUCTION_SCHEME_MASK", np.uint32),
    **{5 + i: (f"MIN_ALIGNMENT_{name}_BYTES", np.uint32) for i, name in enumerate("ABCD")},
}
BIAS, GELU, DGELU, AUX = 4, 32, 64, 128  # the bits of an epilogue
FP8_PAIRS = [(28, 28), (28, 29), (29, 28)]
descriptors = {}  # shared by all fakes, because a cached plan outlives the test that made it


def gelu_and_slope(x):
    scale = np.float32(np.sqrt(2 / np.pi))
    tanh = np.tanh(scale * (x + 0.044715 * x**3))
    slope = (1 + tanh) / 2 + x / 2 * (1 - tanh**2) * scale * (1 + 3 * 0.044715 * x**2)
    return x * (1 + tanh) / 2, slope


# fmt: off
@binding
class CublasLt:
    cuBLASLtError = StatusError

    def __init__(self, calls, driver):
        self._calls, self._driver = calls, driver
        self.candidates = 3  # how many algorithms the heuristic finds

    def _new(self, **fields):
        descriptors[identifier := next(identifiers)] = fields
        return identifier

    def _set(self, descriptor, attribute, buf, size_in_bytes):
        name, dtype = attribute
        require(size_in_bytes == np.dtype(dtype).itemsize)
        descriptors[descriptor][name] = int(memory(buf, dtype)[0])

    def create(self):
        return self._new(context=self._driver.contexts.stack[-1])

    def destroy(self, light_handle):
        del descriptors[light_handle]

    def matmul_desc_create(self, compute_type, scale_type):
        require(scale_type == 0)
        return self._new(compute=compute_type, TRANSA=0, TRANSB=0, EPILOGUE=1)

    def matmul_desc_set_attribute(self, matmul_desc, attr, buf, size_in_bytes):
        self._set(matmul_desc, DESC_ATTRIBUTES[attr], buf, size_in_bytes)

    def matmul_desc_destroy(self, matmul_desc):
        del descriptors[matmul_desc]

    def matrix_layout_create(self, type, rows, cols, ld):
        require(0 < rows <= ld and cols > 0)
        return self._new(type=type, shape=(rows, cols), ld=ld)

    def matrix_layout_destroy(self, mat_layout):
        del descriptors[mat_layout]

    def matmul_preference_create(self):
        return self._new()

    def matmul_preference_set_attribute(self, pref, attr, buf, size_in_bytes):
        self._set(pref, PREFERENCE_ATTRIBUTES[attr], buf, size_in_bytes)

    def matmul_preference_destroy(self, pref):
        del descriptors[pref]

    def _check(self, light_handle, desc, a, b, c, d):
        assert descriptors[light_handle]["context"] == self._driver.contexts.stack[-1] != 0
        desc, a, b, c, d = (descriptors[x] for x in (desc, a, b, c, d))
        if (a["type"], b["type"]) in FP8_PAIRS:
            require((desc["TRANSA"], desc["TRANSB"], desc["compute"]) == (1, 0, 68), NOT_SUPPORTED)
            require(not any(size % 16 for size in (a["ld"], b["ld"], a["shape"][0])), NOT_SUPPORTED)
        else:
            check_types(a["type"], b["type"], d["type"], desc["compute"])
        m, k = a["shape"][:: -1 if desc["TRANSA"] else 1]
        k_of_b, n = b["shape"][:: -1 if desc["TRANSB"] else 1]
        require(k == k_of_b and c == d and d["shape"] == (m, n))
        require(desc["EPILOGUE"] & BIAS or not desc.get("BIAS_POINTER"))
        if desc["EPILOGUE"] & AUX:
            require(desc["EPILOGUE_AUX_LD"] >= m and desc["EPILOGUE_AUX_LD"] % 8 == 0)
        return desc

    def matmul_algo_get_heuristic(self, light_handle, operation_desc, adesc, bdesc, cdesc, ddesc,
                                  preference, requested_algo_count, heuristic_results_array,
                                  return_algo_count):
        self._check(light_handle, operation_desc, adesc, bdesc, cdesc, ddesc)
        preference = descriptors[preference]
        assert preference["REDUCTION_SCHEME_MASK"] == 2, "partial sums may be rounded to 16 bits"
        found = min(self.candidates, requested_algo_count)
        alignments = [preference.get(f"MIN_ALIGNMENT_{name}_BYTES", 256) for name in "ABCD"]
        for i in range(found):  # 96 bytes each: 64 of algorithm, then the workspace's size
            result = memory(heuristic_results_array + 96 * i, np.uint64, (12,))
            result[:] = [i, *alignments, 0, 0, 0, 1024 * i, 0, 0, 0]
        memory(return_algo_count, np.int32)[0] = found

    def matmul(self, light_handle, compute_desc, alpha, a, adesc, b, bdesc, beta, c, cdesc, d,
               ddesc, algo, workspace, workspace_size_in_bytes, stream):
        desc = self._check(light_handle, compute_desc, adesc, bdesc, cdesc, ddesc)
        assert self._driver._within(self._driver.device_memory, workspace, workspace_size_in_bytes)
        alignments = memory(algo, np.uint64, (5,))[1:].tolist()
        operands = []
        for ptr, layout, alignment in zip((a, b, c, d), (adesc, bdesc, cdesc, ddesc), alignments,
                                          strict=True):
            assert ptr % alignment == 0, "misaligned address"
            layout = descriptors[layout]
            operands.append(matrix(ptr, TYPES[layout["type"]], *layout["shape"], layout["ld"]))
        a, b, c, d = operands
        alpha, beta = scalar(alpha, np.float32), scalar(beta, np.float32)
        for name in {"A_SCALE_POINTER", "B_SCALE_POINTER"} & desc.keys():
            alpha *= scalar(desc[name], np.float32)
        x = scaled_matmul(alpha, a, desc["TRANSA"], b, desc["TRANSB"], beta, c)
        epilogue = desc["EPILOGUE"]
        if epilogue & BIAS:
            x += memory(desc["BIAS_POINTER"], d.dtype, (len(d),)).astype(np.float32)[:, None]
        if epilogue & AUX:
            aux = matrix(desc["EPILOGUE_AUX_POINTER"], d.dtype, *d.shape, desc["EPILOGUE_AUX_LD"])
            if epilogue & DGELU:
                x *= gelu_and_slope(aux.astype(np.float32))[1]
            else:
                aux[:] = x
        d[:] = gelu_and_slope(x)[0] if epilogue & GELU else x
# fmt: on
