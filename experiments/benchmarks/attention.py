"""Our flash attention, forward and backward together, under each rule for what a query sees.

    python -m experiments.benchmarks attention

Only visible pairs count as work: two matmuls for each in forward, and five in backward. cuDNN is
timed too, where it is installed and has the rule.
"""

import argparse
import importlib.util
from collections.abc import Callable

import numpy as np

import xtrain
from experiments.benchmarks.device import COMPUTE, noise, replayed
from experiments.benchmarks.harness import Json, race
from xtrain import backend, bfloat16
from xtrain.backend import hardware, matmuls
from xtrain.backend.types import AttentionParams, Shape

LONG = (1, 8192, 12, 64)  # B, T, heads, size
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
    "heads of 128": ((2, 8192, 6, 128), AttentionParams()),
    "short, heads of 64": ((16, 1024, 12, 64), AttentionParams()),
    "short, heads of 128": ((16, 1024, 6, 128), AttentionParams()),
}
ROUNDS = 9
COLUMNS = {"case": "", "shape": "", "ms": ".3f", "tflops": ".0f", "cudnn_ms": ".3f"}


def forward_and_backward(kind: str, shape: Shape, options: AttentionParams) -> Callable[[], None]:
    """On sections of one array, as a single projection leaves them."""
    flash = matmuls.flash_attention(kind)
    batch, length, heads, size = shape
    qkv, dout = noise(batch, length, 3, heads, size), noise(*shape)
    dqkv = backend.empty(qkv.shape, bfloat16)
    if options.documents is not None:
        options = options._replace(documents=backend.array(options.documents))

    def call() -> None:
        _, saved = flash.forward(*(qkv[:, :, i] for i in range(3)), None, options)
        flash.backward(dout, saved, *(dqkv[:, :, i] for i in range(3)))

    return call


def flops(shape: Shape, options: AttentionParams) -> int:
    batch, length, heads, size = shape
    documents = [length] if options.documents is None else np.bincount(options.documents[0])
    earlier = np.concatenate([np.arange(n) for n in documents])  # keys before each query
    visible = np.minimum(earlier, (options.window or length) - 1)
    pairs = length + int(visible.sum()) * (1 if options.causal else 2)
    return 7 * 2 * size * batch * heads * pairs


def compare(case: str, shape: Shape, options: AttentionParams, rounds: int) -> Json:
    kinds = ["flash"]
    has_cudnn = importlib.util.find_spec("cudnn") and not hardware.cudnn_problem()
    if has_cudnn and not options.window and options.documents is None:
        kinds.append("cudnn")
    contestants = {kind: replayed(forward_and_backward(kind, shape, options), 10) for kind in kinds}
    results = race({case: contestants}, rounds)[case]
    seconds = results["flash"].median
    row = {"case": case, "shape": shape, "ms": 1e3 * seconds}
    row["tflops"] = flops(shape, options) / seconds / 1e12
    if "cudnn" in results:
        row["cudnn_ms"] = 1e3 * results["cudnn"].median
    return row


def measure(args: argparse.Namespace) -> Json:
    with xtrain.use(**COMPUTE):
        return {"rows": [compare(case, *rule, args.rounds) for case, rule in RULES.items()]}
