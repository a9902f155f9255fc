"""Our flash attention, forward and backward together, under each rule for what a query sees.

    python -m experiments.benchmarks attention

Only visible pairs count as work: two matmuls for each in forward, and five in backward. cuDNN is
timed too, where it is installed and has the rule. So are the `mma.sync` kernels, which GPUs other
than Hopper take.
"""

import argparse
import importlib.util
from collections.abc import Callable
from unittest import mock

import numpy as np

import xtrain
from experiments.benchmarks.device import COMPUTE, noise, replayed
from experiments.benchmarks.harness import Contestant, Json, race
from xtrain import backend, bfloat16
from xtrain.backend import hardware
from xtrain.backend.choices import HEAD_SIZES
from xtrain.backend.types import Array, AttentionParams, Shape

LONG = (1, 8192, 12, 64, 64)  # B, T, heads, the size of a key, and that of a value
SHORT = (16, 1024, 6, 128, 128)
EIGHT = [700, 1500, 333, 1200, 2000, 459, 1100, 900]  # lengths that do not end with a tile
RULES = {
    "causal": (LONG, AttentionParams()),
    "window of 1024": (LONG, AttentionParams(window=1024)),
    "one document": (LONG, AttentionParams(documents=np.zeros((1, 8192), np.int32))),
    "8 documents": (
        LONG,
        AttentionParams(documents=np.arange(8, dtype=np.int32).repeat(EIGHT)[None]),
    ),
    "not causal": (LONG, AttentionParams(causal=False)),
    "heads of 128": ((2, 8192, 6, 128, 128), AttentionParams()),
    "short, heads of 64": ((16, 1024, 12, 64, 64), AttentionParams()),
    "short, heads of 96": ((16, 1024, 8, 96, 96), AttentionParams()),
    "short, heads of 128": (SHORT, AttentionParams()),
    "short, window of 512": (SHORT, AttentionParams(window=512)),
    "short, latent": ((16, 1024, 6, 192, 128), AttentionParams()),
    "short, heads of 256": ((16, 1024, 3, 256, 256), AttentionParams()),
}
ROUNDS = 9
COLUMNS = {
    "case": "",
    "shape": "",
    "ms": ".3f",
    "tflops": ".0f",
    "mma_sync_ms": ".3f",
    "cudnn_ms": ".3f",
}


def forward_and_backward(kind: str, shape: Shape, options: AttentionParams) -> Callable[[], None]:
    """On sections of one array, as a single projection leaves them."""
    flash = backend.primitives(f".{kind}")
    batch, length, heads, size, value_size = shape
    qkv = noise(batch, length, heads * (2 * size + value_size))
    dqkv, dout = backend.empty(qkv.shape, bfloat16), noise(batch, length, heads, value_size)
    if options.documents is not None:
        options = options._replace(documents=backend.array(options.documents))

    def sections(x: Array) -> list[Array]:
        width = heads * size
        parts = x[..., :width], x[..., width : 2 * width], x[..., 2 * width :]
        return [part.reshape(batch, length, heads, -1) for part in parts]

    def call() -> None:
        _, saved = flash.forward(*sections(qkv), None, options)
        flash.backward(dout, saved, *sections(dqkv))

    return call


def flops(shape: Shape, options: AttentionParams) -> int:
    batch, length, heads, size, value_size = shape
    documents = [length] if options.documents is None else np.bincount(options.documents[0])
    earlier = np.concatenate([np.arange(n) for n in documents])  # keys before each query
    visible = np.minimum(earlier, (options.window or length) - 1)
    pairs = length + int(visible.sum()) * (1 if options.causal else 2)
    return 2 * (4 * size + 3 * value_size) * batch * heads * pairs


def without_wgmma(call: Callable[[], None]) -> Callable[[], None]:
    """The call, with the blocks of a B200, which has as much shared memory as Hopper."""
    from xtrain_kernels import tilings

    def stream_for(role, size, value_size, *_):
        return tilings.simple(role, size, value_size, (10, 0))

    return mock.patch("xtrain.backend.cuda.flash.stream_for", stream_for)(call)


def contestants(shape: Shape, options: AttentionParams) -> dict[str, Contestant]:
    ours = forward_and_backward("flash", shape, options)
    calls = {"ms": ours}
    if backend.current().capability == (9, 0):
        calls["mma_sync_ms"] = without_wgmma(ours)
    has_cudnn = importlib.util.find_spec("cudnn") and not hardware.cudnn_problem()
    has_rule = not options.window and options.documents is None
    if has_cudnn and has_rule and max(shape[3:]) <= HEAD_SIZES["cudnn"][1]:
        calls["cudnn_ms"] = forward_and_backward("cudnn", shape, options)
    return {column: replayed(call, 10) for column, call in calls.items()}


def measure(args: argparse.Namespace) -> Json:
    with xtrain.use(**COMPUTE):
        results = race({case: contestants(*rule) for case, rule in RULES.items()}, args.rounds)
    rows = []
    for case, (shape, options) in RULES.items():
        times = {column: 1e3 * result.median for column, result in results[case].items()}
        tflops = flops(shape, options) / times["ms"] / 1e9
        rows.append({"case": case, "shape": shape, "tflops": tflops} | times)
    return {"rows": rows}
