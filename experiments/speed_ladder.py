"""The speed ladder: one model, one seed, one switch at a time.

Each rung keeps the switches of those before it. PyTorch starts from the same weights and sees the
same batches, in the precision of the last rung. Every curve is checked before its speed is timed.
"""

import importlib.util

import matplotlib
import numpy as np

from experiments import drawing, lab, loops
from experiments.__main__ import main

COMPUTE = lab.named(precision="fp32", gemm="tiled", attention="loop", fused=False, graph=False)
LONG = lab.LARGE | {"batch": 4, "context": 1024}
SIZES = {
    "smoke": {"model": lab.TINY, "steps": 3, "peers": []},
    "quick": {"model": lab.SMALL, "steps": 30, "peers": ["eager"]},
    "quick on a GPU": {"model": LONG, "steps": 12, "peers": ["eager"]},
    "full": {"model": LONG, "steps": 30, "peers": ["eager", "reduce-overhead"]},
}
RUNGS = {
    "cuBLAS": {"gemm": "cublas"},
    "batched attention": {"attention": "batched"},
    "CUDA graphs": {"graph": True},
    "bf16": {"precision": "bf16"},
    "fusion": {"fused": True},
    "flash attention": {"attention": "flash"},
}
PEERS = {"eager": "PyTorch, eager", "reduce-overhead": "torch.compile"}


def climb(compute):
    """The settings of each rung that this machine has, and the names of the others."""
    if lab.gpu():
        variants = {"tiled GEMM": compute}
    else:
        variants = {"our own loops": compute | {"gemm": loops.compiled_loops}}
    missing = [] if lab.gpu() else ["the tiled kernel", "cuBLAS"]
    for name, switch in RUNGS.items():
        below, compute = compute, lab.nearest(compute | switch)
        if compute == below:
            missing.append(name)
        else:
            variants["+ BLAS" if name in missing else f"+ {name}"] = compute
    return variants, missing


def pytorch(mode, model, steps, reference):
    import torch

    from experiments import peer

    compute = reference["compute"]
    ours = lab.trainer(lab.calm_config(compute, model, steps))
    theirs = peer.Trainer(ours.config, compute["device"], mode, ours.corpus.tokenizer.vocab_size)
    theirs.load(ours.model.state_dict())
    run = {"label": PEERS[mode], "mode": mode, "version": str(torch.__version__)}
    run |= {
        "compute": {key: compute[key] for key in ("device", "precision")},
        "loss": [],
        "grad_norm": [],
    }
    for step in range(steps):
        batch = ours.corpus.train.batch(
            ours.config.train.seed, step, model["batch"], model["context"]
        )
        run["loss"].append(theirs.step(*batch).item())
        run["grad_norm"].append(theirs.grad_norm.item())
    lab.check_curve(run, reference)

    # PyTorch is timed on a batch that is on the device already, so that it never waits for one.
    batch = [torch.tensor(x).to(compute["device"], torch.int64) for x in batch]
    count = min(steps, 20)

    def burst():
        for _ in range(count):
            loss = theirs.step(*batch)
        loss.item()  # PyTorch has its own stream, which our clock does not wait for

    return run | lab.speed(model, lab.seconds(burst) / count)


def measure(compute, model, steps, peers):
    variants, missing = climb(compute)
    runs, others = lab.compare(variants, model, steps), []
    left_out = [f"{', '.join(missing)}: this machine has none of them."] if missing else []
    if peers and not importlib.util.find_spec("torch"):
        peers, left_out = [], [*left_out, "PyTorch, which is not installed."]
    for mode in peers:
        try:
            others.append(run := pytorch(mode, model, steps, runs[-1]))
        except Exception as error:  # it may lack CUDA or a compiler, and our rungs still stand
            reason = str(error).strip().partition("\n")[0]
            left_out.append(f"{PEERS[mode]}, which failed: {type(error).__name__}: {reason}")
        else:
            run["gap"] = float(np.abs(np.subtract(run["loss"], runs[0]["loss"])).max())
    return {"runs": runs, "peers": others, "left_out": left_out}


def report(results):
    return lab.comparison(results["runs"] + results["peers"])


def draw(results, figure):
    figure.set_size_inches(11.5, 5.2)
    left, right = figure.subplots(1, 2, width_ratios=[1.5, 1])
    runs, peers = results["runs"], results["peers"]
    colors = [*matplotlib.colormaps["Blues"](np.linspace(0.3, 0.95, len(runs)))]
    colors += ["#f2b27a", drawing.ORANGE][: len(peers)]
    rates = [run["tokens_per_s"] for run in runs + peers]
    gains = ["", *(f"  ({b / a:.1f}×)" for a, b in zip(rates, rates[1 : len(runs)], strict=False))]
    texts = [
        f"{rate:,.0f}{gain}" for rate, gain in zip(rates, gains + [""] * len(peers), strict=True)
    ]
    labels = [run["label"] for run in runs]
    labels += [p["label"] if p["mode"] == "eager" else f"{p['label']}\n{p['mode']}" for p in peers]
    drawing.bars(left, labels, rates, texts, color=colors)
    left.get_yticklabels()[len(runs) - 1].set_fontweight("bold")
    left.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    left.set(xlabel="tokens per second (and the gain over the rung before)")
    left.set_title(f"{rates[len(runs) - 1] / rates[0]:,.1f}× from the first rung to the last")
    if peers:
        left.axhline(len(runs) - 0.5, color=drawing.GREY, lw=0.6, ls=":")
    drawing.curves(right, runs + peers, colors)


if __name__ == "__main__":
    main("speed_ladder")
