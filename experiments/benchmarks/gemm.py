"""Our bfloat16 matmul beside cuBLAS's, in TFLOP/s, under sustained load.

    python -m experiments.benchmarks gemm

They take turns of about 0.06 s with no pause, so the GPU stays at its power limit. `mma_sync` is
the kernel that GPUs other than Hopper get. The rows of MLPs set "auto" beside "cublas", and time
a forward and a backward pass, with the activation.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from unittest import mock

import xtrain
from experiments.benchmarks.device import COMPUTE, noise, replayed
from experiments.benchmarks.harness import Contestant, Json, race
from xtrain import Tensor, backend, ops
from xtrain.models.transformer import ACTIVATIONS

N, C, V = 16 * 1024, 768, 50304  # GPT-2 124M's tokens in a batch, width and vocabulary
SHAPES = [
    ("square", 4096, 4096, 4096),
    ("square", 8192, 8192, 8192),
    ("forward", N, 3 * C, C),
    ("forward", 4096, V, C),
    ("input's gradient", N, C, 3 * C),
    ("weight's gradient", C, C, N),
    ("weight's gradient", 3 * C, C, N),
    ("weight's gradient", 4 * C, C, N),
    ("weight's gradient", V, C, 4096),
]
MLPS = [  # the activation, the tokens, the hidden width and the model's
    ("relu2", 64 * 1024, 2048, 512),  # of the family `speedrun`
    ("gelu", N, 4 * C, C),
    ("swiglu", N, 8192, 2048),  # of Llama 1B
]
GRAPH_FLOPS = 1e13  # about 15 ms of work
ROUNDS = 3
COLUMNS = dict(
    case="", m=",", n=",", k=",", cublas=".0f", tensor_core=".0f", share=".0%", mma_sync=".0f"
)


def matmul(kind: str, m: int, n: int, k: int) -> Callable[[], object]:
    """A call whose operands are laid out as they are in that part of a training step."""
    a = noise(k, m).T if "weight" in kind else noise(m, k)
    b = noise(k, n) if "gradient" in kind else noise(n, k).T
    out = backend.empty((m, n), xtrain.float32) if "weight" in kind else noise(m, n)
    return lambda: backend.matmul(a, b, out)


def mlp(activation: str, m: int, n: int, k: int) -> Callable[[], object]:
    """A forward and a backward pass."""
    activate = ops.swiglu if activation == "swiglu" else ACTIVATIONS[activation]
    shapes = (m, k), (2 * n if activation == "swiglu" else n, k), (k, n)
    x, up, down = (Tensor(noise(*shape)).requires_grad_() for shape in shapes)
    grad = Tensor(noise(m, k))

    def call() -> None:
        x.grad = up.grad = down.grad = None
        ops.linear(activate(ops.linear(x, up)), down).backward(grad)

    return call


def contestant(call: Callable[[], object], flops: float, gemm: str) -> Contestant:
    with xtrain.use(**COMPUTE, gemm=gemm):
        return replayed(call, max(2, round(GRAPH_FLOPS / flops)), replays=3)


def row(
    case: str, sizes: Sequence[int], flops: float, contestants: dict[str, Contestant], rounds: int
) -> Json:
    results = race({case: contestants}, rounds)[case]
    tflops = {gemm: flops / result.median / 1e12 for gemm, result in results.items()}
    share = tflops["tensor_core"] / tflops["cublas"]
    return {"case": case, **dict(zip("mnk", sizes, strict=True)), **tflops, "share": share}


def compare_matmuls(kind: str, sizes: Sequence[int], rounds: int) -> Json:
    flops, call = 2 * math.prod(sizes), matmul(kind, *sizes)
    contestants = {gemm: contestant(call, flops, gemm) for gemm in ("cublas", "tensor_core")}
    if kind == "square":
        without_wgmma = mock.patch("xtrain.backend.cuda.tensor_core.is_hopper", lambda: False)
        contestants["mma_sync"] = contestant(without_wgmma(call), flops, "tensor_core")
    return row(kind, sizes, flops, contestants, rounds)


def compare_mlps(activation: str, sizes: Sequence[int], rounds: int) -> Json:
    layers = 3 if activation == "swiglu" else 2
    flops, call = 6 * layers * math.prod(sizes), mlp(activation, *sizes)
    contestants = {
        "cublas": contestant(call, flops, "cublas"),
        "tensor_core": contestant(call, flops, "auto"),
    }
    return row(f"MLP with {activation}", sizes, flops, contestants, rounds)


def measure(args: argparse.Namespace) -> Json:
    with xtrain.use(**COMPUTE):
        rows = [compare_matmuls(kind, sizes, args.rounds) for kind, *sizes in SHAPES]
        return {"rows": rows + [compare_mlps(name, sizes, args.rounds) for name, *sizes in MLPS]}
