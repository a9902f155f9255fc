"""From starting the real command to its first finished step, with the data already prepared.

    python -m experiments.benchmarks startup gpu
    python -m experiments.benchmarks startup numba numpy

Each case runs twice: with an empty kernel cache, and with the cache that the first run left.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from experiments.benchmarks.harness import Json
from xtrain import XtrainError, load_config
from xtrain.data import prepare

CPU = "compute.device=cpu data.path=builtin:python data.sha256= data.tokenizer=byte"
CASES = {
    "gpu": "gpt2-124m compute.device=cuda",
    "numba": f"shakespeare-cpu {CPU} compute.cpu=numba",
    "numpy": f"shakespeare-cpu {CPU} compute.cpu=numpy",
}
COLUMNS = {"case": "", "contestant": "", "first_step_s": ".2f"}


def seconds_to_first_step(arguments: list[str], run: Path) -> float:
    command = [sys.executable, "-m", "xtrain.train", *arguments, "train.log_every=1"]
    metrics = run / "metrics.jsonl"
    began = time.perf_counter()
    with subprocess.Popen([*command, f"run.dir={run}"], stdout=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                raise XtrainError("the run ended before its first step")
            time.sleep(0.01)
        process.kill()
        return time.perf_counter() - began


def measure(args: argparse.Namespace) -> Json:
    rows = []
    for case in args.cases:
        preset, *keys = CASES[case].split()
        config = load_config(preset, keys)
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, XTRAIN_CACHE=str(Path(folder, "cache"))),
        ):
            prepare(config.data, config.model.context)
            for state in "without", "with":
                seconds = seconds_to_first_step([preset, *keys], Path(folder, state))
                name = f"xtrain {state} cached kernels"
                rows.append({"case": case, "contestant": name, "first_step_s": seconds})
    return {"rows": rows}
