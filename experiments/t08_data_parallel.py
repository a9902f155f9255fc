"""T8: do two processes, each with half of every batch, learn what one does?

The batch's gradient is the sum of its halves' gradients. Ranks that add theirs up therefore make
the very update that one process would. A rank that skips the sum goes its own way.
"""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from experiments import drawing, lab
from experiments.__main__ import main
from xtrain import XtrainError
from xtrain.config import apply_overrides, config_to_toml

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=True, graph=False)
SIZES = {
    "smoke": {"model": lab.TINY, "steps": 3, "mpi": False},
    "quick": {"model": lab.SMALL, "steps": 60, "mpi": True},
    "full": {"model": lab.LARGE | {"batch": 16}, "steps": 40, "mpi": True},
}
TIMEOUT = 120  # seconds. Ranks that cannot reach each other would wait for ever


def find_mpiexec():
    """The one installed beside this Python comes first, since mpi4py will load its library."""
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    return found if importlib.util.find_spec("mpi4py") else None


def two_processes(config):
    """Run `mpiexec -n 2 python -m xtrain.train`, and read the curve from its run folder."""
    with tempfile.TemporaryDirectory() as folder:
        file, run = Path(folder, "two.toml"), Path(folder, "run")
        file.write_text(config_to_toml(config), "utf-8")
        command = [find_mpiexec(), "-n", "2", sys.executable, "-m", "xtrain.train", file]
        options = [f"run.dir={run}", "train.log_every=1", "train.sample_tokens=0"]
        done = subprocess.run(
            command + options, capture_output=True, errors="replace", timeout=TIMEOUT
        )
        if done.returncode:
            raise XtrainError(f"mpiexec failed:\n{done.stderr or done.stdout}")
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    return {key: [line[key] for line in lines] for key in ("loss", "grad_norm")}


def measure(compute, model, steps, mpi):
    def in_this_process(*changes):
        return lab.curve(lab.trainer(apply_overrides(config, changes)), steps)

    config, left_out = lab.calm_config(compute, model, steps), []
    one = {"label": "one rank", "compute": compute, "gap": 0.0} | in_this_process()
    if mpi and find_mpiexec():
        two = {"label": "two ranks"} | two_processes(config)
    else:
        two = {"label": "two halves, summed"} | in_this_process("train.accumulate=2")
        why = "MPI is not installed" if mpi else "this size starts none"
        left_out = [
            f"a second process: {why}. One process takes both halves and makes the same sum."
        ]
    two["gap"] = lab.check_curve(two | {"compute": compute}, one)
    alone = {"label": "half the batch, no sum"} | in_this_process(
        f"train.batch={model['batch'] // 2}"
    )
    alone["gap"] = float(np.abs(np.subtract(alone["loss"], one["loss"])).max())
    return {"runs": [one, two, alone], "left_out": left_out}


def report(results):
    rows = [run | {"last_loss": run["loss"][-1], "loss_gap": run["gap"]} for run in results["runs"]]
    return lab.table(rows, label="", last_loss=".6f", loss_gap=".1e")


def draw(results, figure):
    (left, right), (one, two, alone) = figure.subplots(1, 2), results["runs"]
    drawing.curves(left, [one, two])
    for run, color in [(two, drawing.ORANGE), (alone, drawing.RED)]:
        gaps = np.abs(np.subtract(run["loss"], one["loss"]))
        right.plot(np.arange(len(gaps)) + 1, gaps, "o", ms=3.5, color=color, label=run["label"])
    right.set_yscale("symlog", linthresh=1e-7)  # float32 can tell no smaller gap from none
    right.set(xlabel="step", ylim=(-3e-8, 3), title="The gap from one rank's loss")
    right.legend(loc="center right")


if __name__ == "__main__":
    main("t08")
