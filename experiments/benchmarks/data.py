"""Time and peak memory of preparing a corpus, and the time to sample a batch from it.

    python -m experiments.benchmarks data --gigabytes 1

The text is made up from a fixed seed. It and the cache go in a temporary folder, which needs
about three times the text's size. Linux and macOS.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

from experiments.benchmarks.harness import Json
from xtrain.config import DataConfig
from xtrain.data import prepare

BATCH, CONTEXT = 16, 1024
COLUMNS = {
    "train_tokens": ",",
    "first_prepare_s": ".2f",
    "cached_prepare_s": ".3f",
    "peak_memory_mb": ",",
    "batch_ms": ".3f",
}


def write_text(path: Path, size: int) -> None:
    """One document of 50,000 invented words, with the long tail of frequencies that prose has."""
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypbvk"))
    lengths = np.sort(rng.integers(2, 11, 50_000))
    words = [", ", ".\n"] + [" " + "".join(rng.choice(letters, length)) for length in lengths]
    with path.open("wb") as file:
        while (left := size - file.tell()) > 0:
            ranks = (len(words) ** rng.random(200_000)).astype(int) - 1  # Zipf's law
            file.write("".join(map(words.__getitem__, ranks.tolist())).encode()[:left])


def time_corpus(data: DataConfig) -> Json:
    start = time.perf_counter()
    prepare(data, CONTEXT)
    cold = time.perf_counter()
    corpus = prepare(data, CONTEXT)
    warm = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for step in range(2000):
        corpus.train.batch(0, step, BATCH, CONTEXT)
    return {
        "train_tokens": len(corpus.train),
        "first_prepare_s": round(cold - start, 2),
        "cached_prepare_s": round(warm - cold, 3),
        "peak_memory_mb": round(peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)),
        "batch_ms": round((time.perf_counter() - warm) / 2000 * 1e3, 3),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--tokenizer", default="bpe", help="byte, char, bpe or a tokenizer.json")


def measure(args: argparse.Namespace) -> Json:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XTRAIN_CACHE=folder):
        path = Path(folder, "corpus.txt")
        write_text(path, int(args.gigabytes * 1e9))
        # In a process of its own, whose peak memory is that of preparing alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            data = DataConfig(path=str(path), tokenizer=args.tokenizer)
            row = pool.submit(time_corpus, data).result()
    return {"gigabytes": args.gigabytes, "tokenizer": args.tokenizer, "rows": [row]}
