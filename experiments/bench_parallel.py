"""What NCCL adds to a gpt2-124m step with one rank, and an estimate for 8 and 64 GPUs.

    python -m experiments.bench_parallel [--json PATH] [section.key=value ...]

Needs a CUDA card, and the extra nccl-cu12 or nccl-cu13. The step times are measured. The rest is
arithmetic on them, with link speeds that are assumed: see docs/parallel.md.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np

from experiments import lab
from xtrain import XtrainError, backend, cli, load_config
from xtrain.trainer import Trainer

# The bytes a second that each GPU can send in an all-reduce, assumed and not measured.
CLUSTERS = [
    (8, "NVLink", 350e9),
    (8, "PCIe", 20e9),
    (64, "400 Gb/s a GPU", 40e9),
    (64, "100 Gb/s a machine", 10e9),
]
HOP_SECONDS = 5e-6  # assumed too: the delay of one message
ROUNDS, BURST = 7, 10


def ring_seconds(gpus, size, rate):
    """Round a ring, each GPU sends 2 (n - 1) messages, each an nth of the buffer."""
    return 2 * (gpus - 1) * (HOP_SECONDS + size / gpus / rate)


def estimate(step_seconds, gradient_bytes, tokens):
    """Each GPU keeps the measured share of the batch, and nothing overlaps the all-reduce."""
    rows = []
    for gpus, link, rate in CLUSTERS:
        total = step_seconds + (sending := ring_seconds(gpus, gradient_bytes, rate))
        rows.append(
            {
                "gpus": gpus,
                "link": link,
                "GB_per_s": rate / 1e9,
                "all_reduce_ms": 1e3 * sending,
                "tokens_per_s": gpus * tokens / total,
                "efficiency": step_seconds / total,
            }
        )
    return rows


def burst(trainer, steps):
    """Seconds a step, on the device's clock."""
    with backend.use(trainer.settings):
        start = backend.mark()
        for _ in range(steps):
            trainer.step()
        return backend.seconds_between(start, backend.mark()) / steps


def measure(overrides):
    # The preset fixes the model's vocabulary, so bytes give the same shapes with no BPE to train.
    keys = ["data.tokenizer=byte", "train.accumulate=1", "compute.device=cuda"]
    keys += ["compute.graph=true", *overrides]
    pair = [
        Trainer(load_config("gpt2-124m", [*keys, f"compute.all_reduce={by}"]))
        for by in ("auto", "nccl")
    ]
    # Compile and capture. Then the two take turns, so that a drifting clock slows both alike.
    for trainer in 2 * pair:
        burst(trainer, 3)
    rounds = [[burst(trainer, BURST) for trainer in pair] for _ in range(ROUNDS)]
    plain, nccl = map(statistics.median, zip(*rounds, strict=True))

    first = pair[0]
    with backend.use(first.settings):
        if not np.array_equal(*(backend.to_numpy(each.optimizer.weights) for each in pair)):
            raise XtrainError("the weights with NCCL differ from those without")
    tokens = first.config.train.batch * first.config.model.context
    return {
        "machine": lab.machine(),
        "precision": first.settings.precision,
        "tokens": tokens,
        "steps": first.steps,
        "plain_ms": 1e3 * plain,
        "nccl_ms": 1e3 * nccl,
        "cost": nccl / plain - 1,
        "gradient_bytes": (size := first.optimizer.grads.nbytes),
        "estimate": estimate(nccl, size, tokens),
    }


SUMMARY = """{machine}, {precision}, {tokens:,} tokens a step
without NCCL    {plain_ms:.2f} ms
NCCL, one rank  {nccl_ms:.2f} ms ({cost:+.2%}), and the same bits after {steps} steps
gradients       {gradient_bytes:,} bytes

Estimated, not run:"""


@cli.command
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", default=[])
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    args = parser.parse_args(argv)
    results = measure(args.overrides)
    speeds = {"GB_per_s": ".0f", "all_reduce_ms": ".1f", "tokens_per_s": ",.0f"}
    table = lab.table(results["estimate"], gpus="d", link="", **speeds, efficiency=".0%")
    print(SUMMARY.format(**results), *table, sep="\n")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
