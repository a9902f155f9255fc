"""Each large memory-bound kernel of a GPT-2 124M step by itself, as a share of a copy's bandwidth.

    python -m experiments.benchmarks kernels

Every kernel cycles through four sets of operands, so that it does not find them in the L2 cache.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import xtrain
from experiments.benchmarks.device import COMPUTE, noise, replayed
from experiments.benchmarks.harness import Json, race
from xtrain import Tensor, backend, float32, ops
from xtrain.backend.types import Array, Destination
from xtrain.diagnostics.profiler import ceilings
from xtrain.fusion.head import rows_at_once

N, C, V = 16 * 1024, 768, 50304  # GPT-2 124M's tokens in a batch, width and vocabulary
SETS = 4
ROUNDS = 9
COLUMNS = {"kernel": "", "megabytes": ".0f", "ms": ".3f", "share": ".0%"}


class Kernel(NamedTuple):
    name: str
    moved: int  # the bytes that it must read and write
    call: Callable[[], object]


def residual_and_norm(x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    x = x + branch
    return [ops.layer_norm(x, weight, bias), x]


def bias_and_gelu(x: Tensor, bias: Tensor) -> list[Tensor]:
    return [ops.gelu(x + bias.to(x.dtype))]


def fused(function: Callable, forward_bytes: int, backward_bytes: int, *arrays: Array):
    """The forward and the backward kernel of the one op that fusion makes of `function`."""
    inputs = [Tensor(array, requires_grad=True) for array in arrays]
    results = function(*inputs)
    op = results[0].edge.node
    grads = [y.array.copy() for y in results]

    def backward() -> None:
        for x in inputs:
            x.grad = None
        op.backward(*grads)

    name = function.__name__.replace("_", " ")
    yield Kernel(name, forward_bytes, lambda: [y.array for y in function(*inputs)])
    yield Kernel(f"{name}, backward", backward_bytes, backward)


def kernels():
    """Each kernel, on operands of its own."""
    x, gain = noise(N, C, dtype=float32), backend.full((C,), 1)
    yield from fused(residual_and_norm, 14 * N * C, 14 * N * C, x, noise(N, C), gain, gain)
    bias = backend.full((4 * C,), 0)
    yield from fused(bias_and_gelu, 16 * N * C, 24 * N * C, noise(N, 4 * C), bias)

    grad, dbias = noise(N, 4 * C), Destination(backend.empty((4 * C,), float32))
    yield Kernel("bias gradient", 8 * N * C, lambda: backend.reduce("sum", grad, (0,), dbias))

    rows, one = min(N, rows_at_once(V)), backend.one()
    logits = noise(rows, V)
    ids = backend.array(np.random.default_rng(0).integers(0, V, rows, np.int32))
    yield Kernel(
        "cross-entropy", 4 * rows * V, lambda: backend.cross_entropy(logits, ids, one, V, logits)
    )

    adamw = xtrain.optim.AdamW(xtrain.nn.Embedding(V, C))
    adamw.flat_grads()
    adamw.step()  # so that the bias correction has a step to count
    backend.elementwise(lambda x: x, x[0], out=adamw.grads.reshape(V, C))
    yield Kernel("gradient norm", 4 * V * C, lambda: backend.reduce("squares", adamw.grads, (0,)))
    yield Kernel("AdamW", 30 * V * C, lambda: adamw.update(one))


def time_kernel(copies: tuple[Kernel, ...], copy_bytes_per_s: float, rounds: int) -> Json:
    name, moved, _ = copies[0]
    cycle = itertools.cycle(copies)
    contestant = replayed(lambda: next(cycle).call(), 3 * SETS)
    seconds = race({name: {"xtrain": contestant}}, rounds)[name]["xtrain"].median
    share = moved / seconds / copy_bytes_per_s
    return {"kernel": name, "megabytes": moved / 1e6, "ms": 1e3 * seconds, "share": share}


def measure(args: argparse.Namespace) -> Json:
    with xtrain.use(**COMPUTE):
        copy, _ = ceilings()
        sets = [kernels() for _ in range(SETS)]
        rows = [time_kernel(copies, copy, args.rounds) for copies in zip(*sets, strict=True)]
    return {"copy_bytes_per_s": copy, "rows": rows}
