"""Our flash attention, forward and backward together, under each rule for what a query sees.

    python -m experiments.bench_attention [--json PATH]

Only visible pairs count as work: two products for each in forward, and five in backward.
"""

import argparse
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

import xtrain
from xtrain import backend, bfloat16
from xtrain.backend import choices, hardware, matmuls
from xtrain.backend.types import Attending

LONG = (1, 8192, 12, 64)  # B, T, heads, size
EIGHT = [700, 1500, 333, 1200, 2000, 459, 1100, 900]  # lengths that do not end with a tile
CASES = {
    "causal": (LONG, Attending()),
    "window of 1024": (LONG, Attending(window=1024)),
    "one document": (LONG, Attending(documents=np.zeros((1, 8192), np.int32))),
    "8 documents": (LONG, Attending(documents=np.arange(8, dtype=np.int32).repeat(EIGHT)[None])),
    "not causal": (LONG, Attending(causal=False)),
    "heads of 128": ((2, 8192, 6, 128), Attending()),
    "short, heads of 64": ((16, 1024, 12, 64), Attending()),
    "short, heads of 128": ((16, 1024, 6, 128), Attending()),
}
rng = np.random.default_rng(0)


def noise(*shape: int):
    """The same for every sequence, which is quicker to draw."""
    one = backend.array(rng.standard_normal(shape[1:], np.float32))
    return backend.elementwise(lambda x: x, one, out=backend.empty(shape, bfloat16))


def both_passes(
    shape: tuple[int, ...], options: Attending, kind: str = "flash"
) -> Callable[[], None]:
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


def flops(shape: tuple[int, ...], options: Attending) -> int:
    batch, length, heads, size = shape
    runs = [length] if options.documents is None else np.bincount(options.documents[0])
    behind = np.minimum(
        np.concatenate([np.arange(n) for n in runs]), (options.window or length) - 1
    )
    pairs = length + int(behind.sum()) * (1 if options.causal else 2)
    return 7 * 2 * size * batch * heads * pairs


def seconds(call: Callable[[], None]) -> float:
    """The median of replays, which leave Python out."""

    def ten_times() -> None:
        for _ in range(10):
            call()

    replay, times = backend.replayable(ten_times), []
    for _ in range(11):
        start = backend.mark()
        replay()
        times.append(backend.seconds_between(start, backend.mark()))
    return float(np.median(times[2:])) / 10


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    xtrain.use(device="cuda", precision="bf16")
    card, rows = hardware.find_card()[0].name, []
    has_cudnn = importlib.util.find_spec("cudnn") and not choices.cudnn_problem()
    print(card)
    for name, (shape, options) in CASES.items():
        time = seconds(both_passes(shape, options))
        tflops = flops(shape, options) / time / 1e12
        rows.append({"case": name, "shape": shape, "ms": 1e3 * time, "tflops": tflops})
        line = f"{name:<22}{shape!s:<22}{1e3 * time:>7.3f} ms{tflops:>6.0f} TFLOPS"
        if has_cudnn and not options.window and options.documents is None:
            rows[-1]["cudnn_ms"] = 1e3 * seconds(both_passes(shape, options, "cudnn"))
            line += f"; cuDNN {rows[-1]['cudnn_ms']:.3f} ms"
        print(line)
    if args.json:
        args.json.write_text(json.dumps({"card": card, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
