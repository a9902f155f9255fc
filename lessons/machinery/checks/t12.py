import numpy as np

from lessons.checks.conduct import unchanged
from lessons.judge import compare, require, unwritten
from xtrain import bfloat16


def _nearest(x):
    return x.astype(bfloat16).astype(np.float32)


class _NoCast(np.ndarray):
    """An array that objects when the library is asked to do the rounding."""

    def astype(self, dtype, *args, **options):
        plain = np.asarray(self)
        require(
            np.dtype(dtype) != bfloat16 or np.array_equal(_nearest(plain), plain),
            "`astype(bfloat16)` did the rounding. Do what it does: work on `x.view(np.uint32)`.",
        )
        return super().astype(dtype, *args, **options)


def check_round_to_bf16(round_to_bf16):
    for values in ([1.0, 1.003, 1.005, 3.1415927, -1.005, 1.999, 0.0], [1e-8, 3e30, -7e-20]):
        x = np.array(values, np.float32)
        found = round_to_bf16(mine := x.copy().view(_NoCast))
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
        unchanged("x", mine, x, "a view shares its memory, so `+=` or `&=` on it writes to x")

    # A stack, such as exercise 2 will pass, of the nearest neighbours of halfway.
    bits = np.uint32([[0x3F80, 0x3F81], [0xC07F, 0x4123]])[..., None] << 16
    x = (bits | np.uint32([0x7FFF, 0x8001])).view(np.float32)
    given = f"x of shape {x.shape}, all just under or just over halfway between two bf16 numbers"
    compare(round_to_bf16(x.copy()), _nearest(x), given, hint="half of 0x10000 is 0x8000")


def check_tensor_core_gemm(tensor_core_gemm):
    # Rounded, these are multiples of 1/128, so that float32 sums them exactly in any order.
    a, b = np.random.default_rng(3).uniform(1, 2, (2, 2, 2, 300)).astype(np.float32)
    a, b = a * np.array([1, -1] * 150, np.float32), b.swapaxes(1, 2)
    exact, running = _nearest(a) @ _nearest(b), np.zeros((2, 2, 2), np.float32)
    for i in range(300):
        running = _nearest(running + _nearest(a[:, :, i, None]) * _nearest(b[:, None, i]))
    mine = a.copy(), b.copy(order="K")
    tensor_core_gemm(*mine, out := unwritten(2, 2, 2))
    causes = {
        "nothing was written: `out = ...` only renames, and `out[...] = ...` stores": out * np.nan,
        "nothing was rounded": a @ b,
        "the inputs were not rounded": _nearest(a @ b),
        "b was not rounded": _nearest(_nearest(a) @ b),
        "a was not rounded": _nearest(a @ _nearest(b)),
        "the result was not rounded": exact,
        "the running sum was rounded, and it should stay in float32": running,
    }
    given, hint = "a of shape (2, 2, 300) and b of shape (2, 300, 2)", "round a, b and the result"
    compare(out, _nearest(exact), given, causes, hint, "out", tolerance=1e-4)
    for name, now, before in zip("ab", mine, (a, b), strict=True):
        unchanged(name, now, before, "it was rounded in place, and it may be the model's weights")
