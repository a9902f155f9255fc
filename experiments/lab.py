"""What the experiments share: the machine, the models, checking, and the stopwatch."""

import gc
import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import Config, XtrainError, backend
from xtrain.backend import hardware
from xtrain.config import config_from_dict
from xtrain.trainer import Trainer

Json = dict[str, Any]

# Each reads the standard library's source one byte at a time. LARGE has the shakespeare preset's
# shape. Flash attention needs heads of size 64, so all three have them.
TINY = {"layers": 1, "heads": 1, "width": 64, "context": 16, "batch": 2}
SMALL = {"layers": 2, "heads": 2, "width": 128, "context": 64, "batch": 16}
LARGE = {"layers": 6, "heads": 6, "width": 384, "context": 256, "batch": 64}
ROUNDS = 5  # of timing


# ---- The machine ----


def gpu() -> hardware.GPU | None:
    return hardware.find_gpu()[0]


def why_no_gpu() -> str:
    return hardware.find_gpu()[1]


def has_bf16() -> bool:
    """Whether there are tensor cores for bf16 and tf32, which flash attention needs too."""
    found = gpu()
    return found is not None and found.capability >= (8, 0)


def machine() -> str:
    found = gpu()
    return found.name if found else f"a CPU ({platform.machine()}, {os.cpu_count()} cores)"


def named(*, precision: str, gemm: str, attention: str, fused: bool, graph: bool) -> Json:
    """`[compute]` settings with none left out, so that no later phase's gain hides in a default."""
    switches = {"gemm": gemm, "attention": attention, "fused": fused, "graph": graph}
    fixed = {"cpu": "numpy", "recompute": False, "tuning": ""}
    fixed |= {"all_reduce": "mpi", "shard": False}  # only T8 has more than one rank
    return {"device": "cuda", "precision": precision} | switches | fixed


def nearest(compute: Json) -> Json:
    """These `[compute]` settings, stepped down to what this machine has. Results record them."""
    compute = dict(compute)
    if not has_bf16():
        compute["precision"] = "fp32"
        compute["attention"] = "loop" if compute["attention"] == "loop" else "batched"
    if not gpu():
        gemm = "tiled" if compute["gemm"] == "tiled" else "auto"  # on the CPU, "auto" is NumPy
        compute |= {"device": "cpu", "gemm": gemm, "graph": False}
    return compute


# ---- Checking and timing ----


def check(what: str, found: Any, expected: Any, tolerance: float) -> float:
    """The largest error, as a share of the largest expected value. Raises above `tolerance`."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        raise XtrainError(f"{what} has shape {found.shape}, and should have {expected.shape}")
    error = float(np.abs(found - expected).max() / (np.abs(expected).max() or 1))
    if not error <= tolerance:  # written so that NaN fails too
        raise XtrainError(f"{what} is wrong: off by {error:.2g}, and {tolerance:.2g} is allowed")
    return error


def seconds(work: Callable[[], Any]) -> float:
    """The median time of one call to `work`, which has been run before.

    A GPU works behind Python's back, so the device's own clock is read, around bursts of calls.
    """

    def burst(calls: int) -> float:
        start = backend.mark()
        for _ in range(calls):
            work()
        return max(backend.seconds_between(start, backend.mark()) / calls, 1e-9)

    once = burst(1)
    if once > 0.5:  # long enough to trust, and too long to repeat
        return once
    calls = int(np.clip(0.02 / once, 1, 50))
    return statistics.median(burst(calls) for _ in range(ROUNDS))


# ---- Training ----


def config(compute: Json, model: Json, steps: int, seed: int = 0, **optim: Any) -> Config:
    """`model` holds `[model]` keys, the batch, and perhaps a tokenizer."""
    shape = {key: value for key, value in model.items() if key not in ("batch", "tokenizer")}
    return config_from_dict(
        {
            "data": {"path": "builtin:python", "tokenizer": model.get("tokenizer", "byte")},
            "model": shape,
            "optim": {"warmup": steps // 5} | optim,
            "train": {
                "steps": steps,
                "batch": model["batch"],
                "accumulate": 1,
                "seed": seed,
                "eval_tokens": 8 * model["batch"] * model["context"],
            },
            "compute": compute,
        }
    )


def calm_config(compute: Json, model: Json, steps: int) -> Config:
    """For curves that should coincide. At the usual learning rate a short run is chaotic, and
    within twenty steps it magnifies the last bit of a sum into a visible gap."""
    return config(compute, model, steps, seed=1, lr=0.06 / model["width"], min_lr=0)


def trainer(config: Config, **parts: Any) -> Trainer:
    if gpu():
        gc.collect()  # the last trainer's arrays go back to the pool
    return Trainer(config, **parts)


def learn(trainer: Trainer, looks: int) -> list[Json]:
    """Train to the end, pausing `looks` times to evaluate. `seconds` counts training alone, and
    leaves out the first two steps, which compile kernels and capture the graph."""
    steps, lines, spent = trainer.config.train.steps, [], 0.0
    for stop in [2, *sorted({max(3, steps * (i + 1) // looks) for i in range(looks)})]:
        began = time.perf_counter()
        while trainer.steps < stop:
            trainer.step()
        line = trainer.metrics()  # waits for the device
        if lines:
            spent += time.perf_counter() - began
        lines.append(line | trainer.evaluate() | {"seconds": spent})
    return lines


def curve(trainer: Trainer, steps: int) -> Json:
    """Take steps, and note the loss and the gradient's norm of each."""
    lines = []
    for _ in range(steps):
        trainer.step()
        lines.append(trainer.metrics())
    return {key: [line[key] for line in lines] for key in ("loss", "grad_norm")}


def check_curve(run: Json, reference: Json) -> float:
    """Two runs must start alike, to within the rounding of the coarser. Training then magnifies
    any rounding, so the largest gap between the whole curves is returned and not judged."""
    exact = run["compute"]["precision"] == reference["compute"]["precision"] == "fp32"
    tolerance = 2e-4 if exact else 2e-2
    what = f"{run['label']}, beside {reference['label']}:"
    check(f"{what} the loss", run["loss"][:5], reference["loss"][:5], tolerance)
    check(f"{what} the gradient", run["grad_norm"][0], reference["grad_norm"][0], tolerance)
    return float(np.abs(np.subtract(run["loss"], reference["loss"])).max())


def compare(variants: dict[str, Json], model: Json, steps: int) -> list[Json]:
    """Train one model from one seed under each `[compute]`. Check it against the first; time it.

    A `gemm` may be a function of your own.
    """
    runs: list[Json] = []
    for label, compute in variants.items():
        own = compute["gemm"] if callable(compute["gemm"]) else None
        keys = compute | {"gemm": "auto"} if own else compute
        ours = trainer(calm_config(keys, model, steps), gemm=own)
        run = {"label": label, "compute": compute | {"gemm": own.__name__} if own else compute}
        run |= curve(ours, steps)
        runs.append(run)
        run["gap"] = check_curve(run, runs[0])
        run |= speed(model, seconds(ours.step))
    return runs


def speed(model: Json, step_seconds: float) -> Json:
    tokens = model["batch"] * model["context"]
    return {"ms": 1e3 * step_seconds, "tokens_per_s": tokens / step_seconds}


# ---- Reporting ----


def table(rows: list[Json], **columns: str) -> list[str]:
    """Aligned lines. `columns` maps each key to its format. A missing value is left blank."""
    cells = [[key.replace("_per_", "/").replace("_", " ") for key in columns]]
    for row in rows:
        cells.append(
            [format(row[key], spec) if key in row else "" for key, spec in columns.items()]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if spec else "<" for spec in columns.values()]
    return ["  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in cells]


def comparison(runs: list[Json]) -> list[str]:
    """The table for what `compare` returns."""
    rows = [run | {"speedup": runs[0]["ms"] / run["ms"], "loss_gap": run["gap"]} for run in runs]
    return table(rows, label="", ms=",.2f", tokens_per_s=",.0f", speedup=",.2f", loss_gap=".1e")


def replayed(work):
    """`work` as a graph to time. Its results are dropped, since a replay would copy them."""

    def run():
        work()

    return backend.replay(run)
