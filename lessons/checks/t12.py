import numpy as np

from lessons.judge import compare, require, unwritten
from xtrain import bfloat16


def _nearest(x):
    return x.astype(bfloat16).astype(np.float32)


def check_round_to_bf16(round_to_bf16):
    for values in ([1.0, 1.003, 1.005, 3.1415927, -1.005, 1.999, 0.0], [1e-8, 3e30, -7e-20]):
        x = np.array(values, np.float32)
        found = round_to_bf16(mine := x.copy())
        # In units of each number's own size, so that the small ones count too.
        unit = 2.0 ** np.round(np.log2(np.abs(x) + (x == 0))) if x[0] < 1 else 1
        scaled = found / unit if np.shape(found) == x.shape else found
        bits = x.view(np.uint32)
        causes = {
            "nothing was rounded": x / unit,
            "the low bits were cut off, which rounds towards zero. First add half of the last bit "
            "that stays": (bits & 0xFFFF0000).view(np.float32) / unit,
            "that is float16, which has another layout": np.clip(x, -6e4, 6e4).astype(np.float16),
            "these are the bits as integers. View them as float32": lambda y: y.max() > 1e4,
        }
        what = "the result" if x[0] == 1 else "the result, over the nearest power of two,"
        hint = "the last bit that stays is worth 0x10000"
        compare(scaled, _nearest(x) / unit, f"x = {values}", causes, hint, what)
        require(
            np.array_equal(mine, x),
            f"With x = {values}, the result is right, but x itself was changed.\n"
            "Likely cause: a view shares its memory, so `+=` or `&=` on it writes to x.",
        )


def check_tensor_core_gemm(tensor_core_gemm):
    # Rounded, these are multiples of 1/128, so that float32 sums them exactly in any order.
    a, b = np.random.default_rng(3).uniform(1, 2, (2, 2, 2, 300)).astype(np.float32)
    a, b = a * np.array([1, -1] * 150, np.float32), b.swapaxes(1, 2)
    exact, running = _nearest(a) @ _nearest(b), np.zeros((2, 2, 2), np.float32)
    for i in range(300):
        running = _nearest(running + _nearest(a[:, :, i, None]) * _nearest(b[:, None, i]))
    tensor_core_gemm(a, b, out := unwritten(2, 2, 2))
    causes = {
        "nothing was written: `out = ...` only renames, and `out[...] = ...` stores": out * np.nan,
        "nothing was rounded": a @ b,
        "the inputs were not rounded": _nearest(a @ b),
        "the result was not rounded": exact,
        "the running sum was rounded, and it should stay in float32": running,
    }
    given, hint = "a of shape (2, 2, 300) and b of shape (2, 300, 2)", "round a, b and the result"
    compare(out, _nearest(exact), given, causes, hint, "out", tolerance=1e-4)
