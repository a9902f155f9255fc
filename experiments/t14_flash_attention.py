"""T14: how do attention's time and memory grow with the context?

Batched attention stores a (T, T) matrix of scores for every head. Flash attention visits it a tile
at a time and keeps only a running maximum and sum for each row, so its memory grows like T.
"""

import gc
import tracemalloc
from functools import partial

import numpy as np

import xtrain
from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend, ops

COMPUTE = lab.named(precision="bf16", gemm="cublas", attention="flash", fused=True, graph=True)
SIZES = {
    "smoke": {"heads": 1, "lengths": [16, 32], "tile": 16},
    "quick": {"heads": 4, "lengths": [128, 256, 512, 1024, 2048, 4096], "tile": 128},
    "full": {"heads": 16, "lengths": [256, 512, 1024, 2048, 4096, 8192], "tile": 128},
}
HEAD = 64


def engine(kind, backward, compute, qkv):
    """The engine's attention. Returns its output, and if asked, the gradient as well."""
    with xtrain.use(**compute | {"attention": kind}):
        x = xtrain.Tensor(qkv.data, requires_grad=backward)
        y = ops.attention(*x.chunk(3, 2))
        if backward:
            y.backward(y.detach())
    return [y.detach(), x.grad] if backward else [y]


def online(causal, qkv):
    """Flash attention's forward pass in ordinary ops. `causal` masks a tile on the diagonal."""
    (_, length, all_heads, _), tile, rows = qkv.shape, causal.shape[0], []
    q, k, v = ops.split(qkv[0].transpose(0, 1), [all_heads // 3] * 3)  # each (heads, T, size)
    for i in range(0, length, tile):
        queries, peak, total, y = q[:, i : i + tile] * HEAD**-0.5, None, 0.0, 0.0
        for j in range(i, -1, -tile):
            scores = queries @ k[:, j : j + tile].transpose(1, 2)  # (heads, tile, tile)
            scores = scores + causal if j == i else scores
            top = scores.amax(-1, keepdim=True)
            if peak is not None:  # what has been summed so far was scaled for the old maximum
                top = ops.cat([top, peak], -1).amax(-1, keepdim=True)
                total, y = total * ops.exp(peak - top), y * ops.exp(peak - top)
            weights, peak = ops.exp(scores - top), top
            total, y = total + weights.sum(-1, keepdim=True), y + weights @ v[:, j : j + tile]
        rows.append(y / total)
    return [ops.cat(rows, 1).transpose(0, 1)[None]]


def with_memory(work):
    """What `work` returns, on the host, and the most bytes that it held at once."""
    if lab.gpu():
        from xtrain.backend.cuda import memory

        gc.collect()
        backend.trim()
        before, outputs = memory.pool.reserved, work()
        held = memory.pool.reserved - before
    else:
        tracemalloc.start()
        outputs, held = work(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return [x.numpy() for x in outputs], held


def measure(compute, heads, lengths, tile):
    flash, dtype = lab.has_bf16(), backend.current().dtype
    ways = {"batched": partial(engine, "batched", flash, compute)}
    if flash:
        ways["flash"] = partial(engine, "flash", True, compute)
    else:
        causal = xtrain.tensor(np.triu(np.full((tile, tile), -np.inf), 1))
        ways["tile by tile"] = partial(online, causal)

    ms, mib = ({label: [] for label in ways} for _ in range(2))
    for length in lengths:
        values = np.random.default_rng(0).standard_normal((1, length, 3 * heads, HEAD), np.float32)
        qkv, expected = xtrain.tensor(values, dtype), None
        for label, way in ways.items():
            outputs, held = with_memory(partial(way, qkv))
            expected = expected or outputs
            for found, wanted in zip(outputs, expected, strict=True):
                lab.check(f"{label} at {length}", found, wanted, 2**-5 if flash else 1e-5)
            replay = lab.replayed(partial(way, qkv))
            replay(), replay()  # run once, then captured
            ms[label].append(1e3 * lab.seconds(replay))
            mib[label].append(held / 2**20)
    note = "the flash kernel, which needs a GPU with bf16. This is its algorithm in ordinary ops."
    passes = "forward and backward" if flash else "forward"
    return {"passes": passes, "ms": ms, "mib": mib, "left_out": [] if flash else [note]}


def report(results):
    columns = {
        f"{label} {unit}": values
        for key, unit in [("ms", "ms"), ("mib", "MiB")]
        for label, values in results[key].items()
    }
    lengths = results["settings"]["lengths"]
    rows = [{"context": n} | {k: v[i] for k, v in columns.items()} for i, n in enumerate(lengths)]
    return lab.table(rows, context=",", **dict.fromkeys(columns, ",.2f"))


def draw(results, figure):
    lengths, heads = results["settings"]["lengths"], results["settings"]["heads"]
    panels = [("ms", "milliseconds", "Time"), ("mib", "MiB", "Memory")]
    for axes, (key, unit, title) in zip(figure.subplots(1, 2), panels, strict=True):
        for label, values in results[key].items():
            last = f"{values[-1]:,.1f} {key.replace('mib', 'MiB')} at {lengths[-1]:,}"
            axes.loglog(lengths, values, "o-", label=f"{label}: {last}")
        drawing.plain_ticks(axes, lengths)
        axes.set(
            xlabel="context", ylabel=unit, title=f"{title}: {heads} heads, {results['passes']}"
        )
        axes.legend()


if __name__ == "__main__":
    main("t14")
