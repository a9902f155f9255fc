"""Our bfloat16 product beside cuBLAS's, under sustained load.

    python -m experiments.bench_gemm [--json PATH]

The two take turns, in bursts of about 0.1 s with no pause, so the card stays at its power limit.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

import xtrain
from xtrain import backend, bfloat16, float32
from xtrain.backend import hardware, matmuls

N, C, V = 16 * 1024, 768, 50304  # GPT-2 124M's
CASES = [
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


def noise(rows: int, columns: int):
    tile = backend.array(np.random.default_rng(0).standard_normal((64, columns), np.float32))
    whole = backend.empty((rows // 64, 64, columns), bfloat16)
    return backend.elementwise(lambda x: x, tile, out=whole).reshape(rows, columns)


def product(kind: str, m: int, n: int, k: int) -> Callable[[], object]:
    a = noise(k, m).T if "weight" in kind else noise(m, k)
    b = noise(k, n) if "gradient" in kind else noise(n, k).T
    if kind == "forward with GELU":
        bias = noise(64, n)[0]
        return lambda: matmuls.matmul_gelu(a, b, bias)
    out = backend.empty((m, n), float32) if "weight" in kind else noise(m, n)
    if "GELU" in kind:
        return lambda: matmuls.matmul_gelu_backward(a, b, out)
    return lambda: backend.matmul(a, b, out)


def tflops(call: Callable[[], object], flops: int) -> dict[str, float]:
    count, bursts = max(2, round(1e13 / flops)), {}

    def many() -> None:
        for _ in range(count):
            call()

    for gemm in ("cublas", "tensor_core"):
        with xtrain.use(device="cuda", precision="bf16", gemm=gemm):
            bursts[gemm] = backend.replayable(many)
            bursts[gemm]()
            bursts[gemm]()  # captured
    marks = [backend.mark()]
    for burst in [*bursts.values()] * 6:
        for _ in range(6):
            burst()
        marks.append(backend.mark())
    rates = [6 * count * flops / s / 1e12 for s in map(backend.seconds_between, marks, marks[1:])]
    return {gemm: float(np.median(rates[2 + i :: 2])) for i, gemm in enumerate(bursts)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    xtrain.use(device="cuda", precision="bf16")
    card, rows = hardware.find_card()[0].name, []
    print(f"{card}: TFLOP/s of cuBLAS, and ours")
    for kind, m, n, k in CASES:
        rates = tflops(product(kind, m, n, k), 2 * m * n * k)
        theirs, ours = rates.values()
        rows.append({"case": kind, "m": m, "n": n, "k": k, **rates, "share": ours / theirs})
        print(f"{kind:<28}{m:>7}{n:>7}{k:>7}{theirs:>6.0f}{ours:>6.0f}{ours / theirs:>6.0%}")
    if args.json:
        args.json.write_text(json.dumps({"card": card, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
