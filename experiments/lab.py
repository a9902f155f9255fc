"""What the experiments share: the machine, the models, checking, and the stopwatch."""

import os
import platform
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import Config, XtrainError, backend
from xtrain.backend import probe
from xtrain.config import config_from_dict
from xtrain.trainer import Trainer

Json = dict[str, Any]

# Each reads the standard library's source one byte at a time. LARGE has the shakespeare preset's
# shape. Flash attention needs heads of size 64, so all three have them.
TINY = {"layers": 1, "heads": 1, "width": 64, "context": 16, "batch": 2}
SMALL = {"layers": 2, "heads": 2, "width": 128, "context": 64, "batch": 16}
LARGE = {"layers": 6, "heads": 6, "width": 384, "context": 256, "batch": 64}


# ---- The machine ----


def card() -> probe.Card | None:
    return probe.find_card()[0]


def why_no_card() -> str:
    return probe.find_card()[1]


def has_bf16() -> bool:
    """Whether there are tensor cores for bf16 and tf32, which flash attention needs too."""
    found = card()
    return found is not None and found.capability >= (8, 0)


def machine() -> str:
    found = card()
    return found.name if found else f"a CPU ({platform.machine()}, {os.cpu_count()} cores)"


def nearest(compute: Json) -> Json:
    """These `[compute]` settings, stepped down to what this machine has. Results record them."""
    compute = {"device": "cuda", "tuning": ""} | compute
    if not has_bf16():
        compute["precision"] = "fp32"
        compute["attention"] = "loop" if compute["attention"] == "loop" else "batched"
    if not card():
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


def seconds(work: Callable[[], Any], rounds: int = 5) -> float:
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
    return statistics.median(burst(calls) for _ in range(rounds))


# ---- Training ----


def config(compute: Json, model: Json, steps: int, **optim: Any) -> Config:
    """`model` holds `[model]` keys and the batch. The schedule is cut to fit `steps`."""
    shape = {key: value for key, value in model.items() if key != "batch"}
    return config_from_dict(
        {
            "data": {"path": "builtin:python", "tokenizer": "byte"},
            "model": shape,
            "optim": {"warmup": steps // 5} | optim,
            "train": {
                "steps": steps,
                "batch": model["batch"],
                "accumulate": 1,
                "seed": 0,
                "eval_tokens": 8 * model["batch"] * model["context"],
            },
            "compute": compute,
        }
    )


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
    """Train one model from one seed under each `[compute]`. Check it against the first; time it."""
    runs: list[Json] = []
    for label, compute in variants.items():
        trainer = Trainer(config(compute, model, steps))
        runs.append(run := {"label": label, "compute": compute} | curve(trainer, steps))
        run["gap"] = check_curve(run, runs[0])
        run |= speed(model, trainer.step)
    return runs


def speed(model: Json, step: Callable[[], Any]) -> Json:
    taken = seconds(step)
    return {"ms": 1e3 * taken, "tokens_per_s": model["batch"] * model["context"] / taken}


# ---- Reporting ----


def describe(model: Json) -> str:
    return "{layers} layers, width {width}, batch {batch} x {context} tokens".format(**model)


def table(rows: list[Json], **columns: str) -> list[str]:
    """Aligned lines. `columns` maps each key to its format."""
    cells = [[key.replace("_per_", "/").replace("_", " ") for key in columns]]
    cells += [[format(row[key], spec) for key, spec in columns.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if spec else "<" for spec in columns.values()]
    return ["  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in cells]


def comparison(runs: list[Json]) -> list[str]:
    """The table for what `compare` returns."""
    rows = [run | {"speedup": runs[0]["ms"] / run["ms"], "loss_gap": run["gap"]} for run in runs]
    return table(rows, label="", ms=",.2f", tokens_per_s=",.0f", speedup=",.2f", loss_gap=".1e")
