import numpy as np


def round_to_bf16(x):
    # If the fraction overflows, it carries into the exponent, which is just what should happen.
    bits = x.view(np.uint32) + np.uint32(0x8000)
    return (bits & np.uint32(0xFFFF0000)).view(np.float32)


def tensor_core_gemm(a, b, out):
    out[...] = round_to_bf16(round_to_bf16(a) @ round_to_bf16(b))
