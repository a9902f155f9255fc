"""T15: when does one grouped GEMM beat a loop over experts, and do the experts share the work?

Small matmuls cannot fill a GPU, so doing them all in one call pays; large ones can. A kernel
that reads the shares' sizes on the device also spares the host from describing them. And a router
left to itself favours the experts that it has already taught, unless the loss asks for balance.
"""

import itertools

import numpy as np

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import backend
from xtrain.backend.matmuls import groups_on_device

# No step is timed, so there is no need of a graph, which a GPU without bf16 could not give.
COMPUTE = lab.named(precision="bf16", gemm="cublas", attention="flash", fused=True, graph=False)
SIZES = {
    "smoke": {"model": lab.TINY | {"experts": 4}, "steps": 3, "tokens": [4, 16]},
    "quick": {
        "model": lab.SMALL | {"experts": 8, "batch": 8},
        "steps": 200,
        "tokens": [4, 16, 64, 256, 1024],
    },
    "full": {
        "model": lab.LARGE | {"experts": 8, "layers": 2, "batch": 16},
        "steps": 200,
        "tokens": [16, 64, 256, 1024, 4096, 16384],
    },
}


def matmul_seconds(experts, tokens, width):
    """Each expert multiplies its own uneven share of the tokens, `tokens` on average."""
    rng, dtype = np.random.default_rng(0), backend.current().dtype
    counts = 1 + rng.multinomial(experts * (tokens - 1), np.full(experts, 1 / experts))
    rows = [slice(*pair) for pair in itertools.pairwise([0, *counts.cumsum().tolist()])]
    x = rng.standard_normal((experts * tokens, width), np.float32).astype(dtype)
    w = rng.standard_normal((experts, 4 * width, width), np.float32).astype(dtype)
    expected = [x[r.stop - 1].astype(float) @ w[i].astype(float).T for i, r in enumerate(rows)]
    x, w, y = backend.array(x), backend.array(w), backend.empty((len(x), 4 * width), dtype)
    operands = [x[r] for r in rows], [w[i].T for i in range(experts)], [y[r] for r in rows]

    ways = {"a loop": lambda: list(map(backend.matmul, *operands))}
    if lab.gpu():
        from xtrain import blas

        ways["a loop"] = lambda: list(map(blas.gemm, *operands))
        ways["one grouped call"] = lambda: blas.gemm_grouped(*operands)
    if groups_on_device(dtype):
        from xtrain.backend.cuda.tensor_core import gemm_by_rows

        sizes = backend.array(counts.astype(np.int32))
        ways["sizes on the device"] = lambda: gemm_by_rows(x, w.swapaxes(1, 2), y, sizes)
    for label, way in ways.items():
        backend.elementwise(lambda: 0, out=y)
        way()
        found = [backend.to_numpy(y[r.stop - 1]) for r in rows]
        lab.check(label, found, expected, tolerance=2**-7 if lab.has_bf16() else 1e-5)
    ways["one dense matmul, as large"] = dense = lambda: backend.matmul(x, w[0].T, y)
    dense()
    return {label: lab.seconds(way) for label, way in ways.items()}


def measure(compute, model, steps, tokens):
    times = [matmul_seconds(model["experts"], count, model["width"]) for count in tokens]
    runs = []
    for balance in (0.0, 0.01):
        trainer = lab.trainer(lab.config(compute, model | {"balance": balance}, steps))
        last = lab.learn(trainer, looks=4)[-1]  # its load covers the last quarter of the run
        load = max(last["expert_load"], key=max)  # of the most uneven layer
        runs.append({"label": f"balance = {balance:g}", "val_loss": last["val_loss"], "load": load})
    return {
        "ms": {label: [1e3 * each[label] for each in times] for label in times[0]},
        "runs": runs,
        "left_out": [] if lab.gpu() else ["the grouped GEMM, which needs a GPU."],
    }


def report(results):
    ms, tokens = results["ms"], results["settings"]["tokens"]
    times = [{"tokens_each": n} | {k: v[i] for k, v in ms.items()} for i, n in enumerate(tokens)]
    loads = [
        run | {"busiest": max(run["load"]), "idlest": min(run["load"])} for run in results["runs"]
    ]
    return [
        "Milliseconds for all the experts' matmuls, with the time that Python takes to ask:",
        *lab.table(times, tokens_each=",", **dict.fromkeys(ms, ".3f")),
        *lab.table(loads, label="", val_loss=".3f", busiest=".1%", idlest=".1%"),
    ]


def draw(results, figure):
    left, right = figure.subplots(1, 2)
    tokens, experts = results["settings"]["tokens"], results["settings"]["model"]["experts"]
    for label, ms in results["ms"].items():
        left.loglog(tokens, ms, "o-", label=label, ms=4)
    drawing.plain_ticks(left, tokens)
    left.set(
        xlabel="tokens for each expert",
        ylabel="milliseconds",
        title=f"The matmuls of {experts} experts, and asking for them",
    )
    low, high = left.get_ylim()
    left.set_ylim(top=high * (high / low) ** 0.2)  # space for the legend
    left.legend(ncols=2, loc="upper left")
    for run, shift, color in zip(
        results["runs"], (0.8, 1.2), (drawing.RED, drawing.GREEN), strict=True
    ):
        shares = 100 * np.sort(run["load"])[::-1]
        right.bar(np.arange(experts) + shift, shares, 0.4, label=run["label"], color=color)
    right.axhline(100 / experts, color=drawing.GREY, ls="--", label="an even share")
    right.set(
        xlabel="experts, busiest first", ylabel="% of the tokens", xticks=range(1, experts + 1)
    )
    right.set_title("Load in the most uneven layer")
    right.legend()


if __name__ == "__main__":
    main("t15")
