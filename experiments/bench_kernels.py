"""Each large kernel of a GPT-2 124M step by itself, against what the card can do.

    python -m experiments.bench_kernels [--json PATH]

Every kernel takes turns over four sets of operands, so that it does not find them in the L2 cache.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import xtrain
from xtrain import backend, bfloat16, float32, ops
from xtrain.backend import hardware
from xtrain.backend.types import Destination
from xtrain.diagnostics.profiler import ceilings
from xtrain.fusion.head import rows_at_once

N, C, V = 16 * 1024, 768, 50304
rng = np.random.default_rng(0)


def noise(columns: int, dtype):
    tile = backend.array(rng.standard_normal((64, columns), np.float32))
    whole = backend.elementwise(lambda x: x, tile, out=backend.empty((N // 64, 64, columns), dtype))
    return whole.reshape(N, columns)


def both_ways(name: str, forward_bytes: int, backward_bytes: int, function, *arrays) -> dict:
    """The one op that the engine makes of `function`: its forward, and its backward."""

    def forward():
        results = function(*inputs)
        return results if isinstance(results, tuple) else (results,)

    def backward():
        for x in inputs:
            x.grad = None
        op.backward(*grads)

    inputs = [xtrain.Tensor(array, requires_grad=True) for array in arrays]
    results = forward()[::-1]
    op, grads = results[0].edge.node, [y.array.copy() for y in results]
    return {
        name: (forward_bytes, lambda: [y.array for y in forward()[::-1]]),
        f"{name}, backward": (backward_bytes, backward),
    }


def kernels() -> dict:
    """Each kernel's name, the bytes that it must move, and a call of it on fresh operands."""
    x, branch, weight = (
        noise(C, float32),
        noise(C, bfloat16),
        backend.full((C,), 1),
    )
    hidden, grad, bias = noise(4 * C, bfloat16), noise(4 * C, bfloat16), backend.full((4 * C,), 0)
    rows = rows_at_once(V)
    logits, ids = noise(V, bfloat16)[:rows], backend.array(rng.integers(0, V, rows, np.int32))
    dbias = Destination(backend.empty((4 * C,), float32))
    table = xtrain.nn.Module()
    table.weight = xtrain.nn.Parameter(np.zeros((V, C), np.float32))
    adamw = xtrain.optim.AdamW(table)
    adamw.set_clock(1, 1e-3)
    backend.elementwise(lambda x: x, x[0], out=adamw.grads.reshape(V, C))
    return {
        **both_ways(
            "residual and norm", 14 * N * C, 14 * N * C, ops.add_norm, x, branch, weight, weight
        ),
        **both_ways("bias and GELU", 16 * N * C, 24 * N * C, ops.bias_gelu, hidden, bias),
        "bias gradient": (8 * N * C, lambda: backend.reduce("sum", grad, (0,), dbias)),
        "cross-entropy": (
            4 * rows * V,
            lambda: backend.cross_entropy(logits, ids, backend.one(), V, logits),
        ),
        "gradient norm": (4 * V * C, lambda: backend.reduce("squares", adamw.grads, (0,))),
        "AdamW": (30 * V * C, lambda: adamw.update(backend.one())),
    }


def seconds(calls: list) -> float:
    """The median of replays, which leave Python out."""

    def one_after_the_other() -> None:
        for call in calls * 3:
            call()

    from xtrain.backend.cuda.driver import Graph

    one_after_the_other()
    graph, marks = Graph(one_after_the_other), []
    for _ in range(10):
        graph.launch()
        marks.append(backend.mark())
    return float(np.median(list(map(backend.seconds_between, marks, marks[1:])))) / (3 * len(calls))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    xtrain.use(device="cuda", precision="bf16")
    copy, sets, rows = ceilings()[0], [kernels() for _ in range(4)], []
    print(f"{hardware.find_card()[0].name}: a copy moves {copy / 1e12:.2f} TB/s")
    for name, (moved, _) in sets[0].items():
        time = seconds([each[name][1] for each in sets])
        rows.append(
            {
                "kernel": name,
                "megabytes": moved / 1e6,
                "ms": 1e3 * time,
                "share": moved / time / copy,
            }
        )
        print("{:<30}{:>7.0f} MB{:>8.3f} ms{:>6.0%}".format(*rows[-1].values()))
    if args.json:
        args.json.write_text(json.dumps({"copy_bytes_per_s": copy, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
