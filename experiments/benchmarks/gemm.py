"""Our bfloat16 matmul beside cuBLAS's, in TFLOP/s, under sustained load.

    python -m experiments.benchmarks gemm

The two take turns of about 0.1 s with no pause, so the GPU stays at its power limit.
"""

import argparse
from collections.abc import Callable

import xtrain
from experiments.benchmarks.device import COMPUTE, noise, replayed
from experiments.benchmarks.harness import Json, race
from xtrain import backend
from xtrain.backend import matmuls

N, C, V = 16 * 1024, 768, 50304  # GPT-2 124M's tokens in a batch, width and vocabulary
SHAPES = [
    ("square", 4096, 4096, 4096),
    ("square", 8192, 8192, 8192),
    ("forward", N, 3 * C, C),
    ("forward with GELU", N, 4 * C, C),
    ("forward", 4096, V, C),
    ("input's gradient", N, C, 3 * C),
    ("input's gradient with GELU", N, 4 * C, C),
    ("weight's gradient", C, C, N),
    ("weight's gradient", 3 * C, C, N),
    ("weight's gradient", 4 * C, C, N),
    ("weight's gradient", V, C, 4096),
]
GRAPH_FLOPS = 1e13  # about 15 ms of work
ROUNDS = 5
COLUMNS = dict(case="", m=",", n=",", k=",", cublas=".0f", tensor_core=".0f", share=".0%")


def matmul(kind: str, m: int, n: int, k: int) -> Callable[[], object]:
    """A call whose operands are laid out as they are in that part of a training step."""
    a = noise(k, m).T if "weight" in kind else noise(m, k)
    b = noise(k, n) if "gradient" in kind else noise(n, k).T
    if kind == "forward with GELU":
        bias = noise(n)
        return lambda: matmuls.matmul_gelu(a, b, bias)
    out = backend.empty((m, n), xtrain.float32) if "weight" in kind else noise(m, n)
    if "GELU" in kind:
        return lambda: matmuls.matmul_gelu_backward(a, b, out)
    return lambda: backend.matmul(a, b, out)


def compare(kind: str, m: int, n: int, k: int, rounds: int) -> Json:
    flops, call, contestants = 2 * m * n * k, matmul(kind, m, n, k), {}
    for gemm in "cublas", "tensor_core":
        with xtrain.use(**COMPUTE, gemm=gemm):
            contestants[gemm] = replayed(call, max(2, round(GRAPH_FLOPS / flops)), replays=6)
    results = race({kind: contestants}, rounds)[kind]
    tflops = {gemm: flops / result.median / 1e12 for gemm, result in results.items()}
    share = tflops["tensor_core"] / tflops["cublas"]
    return {"case": kind, "m": m, "n": n, "k": k, **tflops, "share": share}


def measure(args: argparse.Namespace) -> Json:
    with xtrain.use(**COMPUTE):
        return {"rows": [compare(*shape, args.rounds) for shape in SHAPES]}
