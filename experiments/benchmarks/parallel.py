"""What NCCL and sharding add to a gpt2-124m step with one rank, and an estimate for 8 and 64 GPUs.

    python -m experiments.benchmarks parallel

It needs a GPU, and the extra nccl-cu12 or nccl-cu13. The times of the steps and of the update are
measured. The table is arithmetic on them, with link speeds that are assumed: see docs/gpus.md.
"""

import argparse

import numpy as np

from experiments.benchmarks import workloads
from experiments.benchmarks.harness import Contestant, Json, race, timed
from xtrain import XtrainError, backend
from xtrain.trainer import Trainer

# The bytes a second that each GPU can send in an all-reduce, assumed and not measured.
CLUSTERS = [
    (8, "NVLink", 350e9),
    (8, "PCIe", 20e9),
    (64, "400 Gb/s a GPU", 40e9),
    (64, "100 Gb/s a machine", 10e9),
]
HOP_SECONDS = 5e-6  # assumed too: the delay of one message
VARIANTS = {
    "plain": "compute.all_reduce=auto",
    "nccl": "compute.all_reduce=nccl",
    "sharded": "compute.all_reduce=nccl compute.shard=true",
}
STEPS = 10  # in a turn
ROUNDS = 7
COLUMNS = {
    "gpus": "d",
    "link": "",
    "GB_per_s": ".0f",
    "all_reduce_ms": ".1f",
    "tokens_per_s": ",.0f",
    "efficiency": ".0%",
    "sharded_tokens_per_s": ",.0f",
}


def ring_seconds(gpus: int, size: float, bandwidth: float) -> float:
    """Round a ring, each GPU sends 2 (n - 1) messages, each an nth of the buffer."""
    return 2 * (gpus - 1) * (HOP_SECONDS + size / gpus / bandwidth)


def estimate(
    step_seconds: float, gradient_bytes: float, tokens: int, sharded_seconds: float, update: float
) -> list[Json]:
    """Each GPU keeps the measured share of the batch, and nothing overlaps the all-reduce.

    A sharded step sends as many bytes, and does only its share of the `update`. That is too
    hopeful for Muon once there are more GPUs than matrices.
    """
    rows = []
    for gpus, link, bandwidth in CLUSTERS:
        sending = ring_seconds(gpus, gradient_bytes, bandwidth)
        total = step_seconds + sending
        sharded = sharded_seconds - update * (1 - 1 / gpus) + sending
        rows.append(
            {
                "gpus": gpus,
                "link": link,
                "GB_per_s": bandwidth / 1e9,
                "all_reduce_ms": 1e3 * sending,
                "tokens_per_s": gpus * tokens / total,
                "efficiency": step_seconds / total,
                "sharded_tokens_per_s": gpus * tokens / sharded,
            }
        )
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys")


def update_alone(trainer: Trainer) -> Contestant:
    """The optimizer's step as a graph, on the last gradient."""
    update = backend.replay(trainer.optimizer.step)

    def call() -> None:
        with backend.using(trainer.settings):
            update()

    call()  # the second call captures it, in the race's warm-up
    return Contestant(timed(call, STEPS, wait=trainer.metrics))


def measure(args: argparse.Namespace) -> Json:
    trainers = {}
    for name, key in VARIANTS.items():
        keys = ["compute.device=cuda", "compute.graph=true", key]
        config = workloads.load_config("gpt2-124m", " ".join(keys + args.set))
        trainers[name] = workloads.warm_trainer(config)
    contestants = {
        name: Contestant(timed(trainer.step, STEPS, wait=trainer.metrics))
        for name, trainer in trainers.items()
    }
    results = race({"step": contestants}, args.rounds)["step"]

    with backend.using(trainers["plain"].settings):
        weights, *others = (trainer.model.state_dict() for trainer in trainers.values())
    if not all(np.array_equal(weights[name], other[name]) for other in others for name in weights):
        raise XtrainError("the weights with NCCL differ from those without")
    results |= race({"alone": {"update": update_alone(trainers["plain"])}}, args.rounds)["alone"]
    seconds = {name: result.median for name, result in results.items()}
    tokens = config.train.batch * config.model.context
    gradient_bytes = sum(4 * values.size for values in weights.values())  # in float32
    buckets = trainers["plain"].optimizer.buckets
    return {
        "precision": trainers["nccl"].settings.precision,
        "tokens": tokens,
        **{f"{name}_ms": 1e3 * value for name, value in seconds.items()},
        "gradient_bytes": gradient_bytes,
        "state_bytes": sum(x.nbytes for bucket, _ in buckets for x in bucket.state.values()),
        "table": "estimated, not run",
        "rows": estimate(
            seconds["nccl"], gradient_bytes, tokens, seconds["sharded"], seconds["update"]
        ),
    }
