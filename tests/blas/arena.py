"""Lets a test be written on NumPy arrays, and run on the fake cuBLAS or on a GPU."""

import ml_dtypes
import numpy as np

from xtrain import blas

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
SIZE = 8 << 20


def checked(result):
    assert int(result[0]) == 0, result[0]
    return result[-1]


class Arena:
    """Arrays are cut from one host buffer, with NaN between them. A GPU holds a mirror of it."""

    def __init__(self, driver=None):
        raw = np.empty(SIZE + 256, np.uint8)
        self.host = raw[-raw.ctypes.data % 256 :][:SIZE]
        self.driver = driver
        self.base = int(checked(driver.cuMemAlloc(SIZE))) if driver else self.host.ctypes.data
        self.reset()

    def reset(self, seed=0):
        self.used, self.rng = 0, np.random.default_rng(seed)

    def array(self, values, dtype, transposed=False, pad=0, offset=0):
        """`values`, with `pad` elements after each stored row, `offset` past an aligned address."""
        values = np.asarray(values)
        stored = values.swapaxes(-1, -2) if transposed else values
        shape = (*stored.shape[:-1], stored.shape[-1] + pad)
        size = np.dtype(dtype).itemsize
        start, nbytes = self.used + offset * size, int(np.prod(shape)) * size
        end = (start + nbytes) // 256 * 256 + 512
        self.host[self.used : end], self.used = 0xFF, end
        array = self.host[start : start + nbytes].view(dtype).reshape(shape)
        array = array[..., : stored.shape[-1]]
        array[...] = stored
        return array.swapaxes(-1, -2) if transposed else array

    def random(self, shape, dtype, transposed=False, pad=0, offset=0):
        return self.array(self.rng.standard_normal(shape), dtype, transposed, pad, offset)

    def vector(self, n, dtype, inc=1):
        return self.random((n, 1), dtype, pad=inc - 1)[:, 0]

    def view(self, x):
        if isinstance(x, list):
            return [self.view(item) for item in x]
        if not isinstance(x, np.ndarray):
            return x
        ptr = self.base + x.ctypes.data - self.host.ctypes.data if x.size else 0
        return blas.View(ptr, x.shape, tuple(s // x.itemsize for s in x.strides), x.dtype)

    def upload(self):
        if self.driver and self.used:
            checked(self.driver.cuMemcpyHtoD(self.base, self.host.ctypes.data, self.used))

    def download(self):
        if self.driver and self.used:
            checked(self.driver.cuCtxSynchronize())
            checked(self.driver.cuMemcpyDtoH(self.host.ctypes.data, self.base, self.used))

    def call(self, routine, *args, writes=(), **options):
        """Run a routine on Views of the arrays, and check that only `writes` changed."""
        before = self.host[: self.used].copy()
        self.upload()
        result = routine(*map(self.view, args), **{k: self.view(v) for k, v in options.items()})
        self.download()
        for x in writes:
            if x.size:
                at = x.ctypes.data - self.host.ctypes.data
                np.ndarray(x.shape, x.dtype, before, at, x.strides)[...] = x
        assert np.array_equal(before, self.host[: self.used]), "memory outside the output changed"
        return result
