"""From logits (B, V) to a token for each row.

`sample_tokens` does that on the host, in float64. It is the reference implementation of
`xtrain_kernels/sampling.py`: the same random number gives the same token.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from xtrain import backend
from xtrain.backend import writes
from xtrain.backend.types import float32, int32
from xtrain.errors import XtrainError
from xtrain.generate.decoder import Decoder

BUCKETS = 1024  # a row of no more tokens than this is simply sorted
MOST_QUEUED_STEPS = 4  # at a time. More would save little, and run further past a stop string
BELOW_ONE = np.nextafter(np.float32(1), 0, dtype=float32)
NOT_FINITE = "the model's logits are not finite"


@dataclasses.dataclass
class Sampling:
    # The logits are divided by this number, which is 0.8 by default. 0 takes the likeliest token.
    temperature: float = 0.8
    top_k: int = 0  # Sample only from this many of the likeliest tokens. The default, 0, means all.
    # Sample only from the fewest tokens whose probabilities add up to this. The default is 1.
    top_p: float = 1.0
    # Only ids below this number are sampled. Given a tokenizer, it is the size of its vocabulary.
    vocab: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            expected = "a finite number, 0 or more"
            raise XtrainError(f"temperature is {self.temperature}: expected {expected}")
        if not self.top_k >= 0:
            raise XtrainError(f"top-k is {self.top_k}: expected 0 (no limit) or more")
        if not 0 < self.top_p <= 1:
            raise XtrainError(f"top-p is {self.top_p}: expected above 0 and at most 1")


# ---- On the host ----


def sample_tokens(
    logits: np.ndarray, how: Sampling, rngs: Sequence[np.random.Generator]
) -> np.ndarray:
    """Lay a row's probabilities end to end, and take the token at a random point along them."""
    if not np.isfinite(logits.max(1)).all():
        raise XtrainError(NOT_FINITE)
    if how.temperature == 0:
        return logits.argmax(1)
    points = np.array([rng.random() for rng in rngs])
    rows = np.arange(len(logits))
    ids = np.broadcast_to(np.arange(logits.shape[1]), logits.shape)  # the candidates
    if 0 < how.top_k < logits.shape[1]:
        ids = np.array([_likeliest(row, how.top_k) for row in logits])
        logits = logits[rows[:, None], ids]
    if how.top_p < 1 and logits.shape[1] > BUCKETS:
        chosen = [_in_nucleus(row, how, point) for row, point in zip(logits, points, strict=True)]
        return ids[rows, chosen]
    if how.top_p < 1:
        order = rows[:, None], np.argsort(-logits, kind="stable")
        ids, logits = ids[order], logits[order]
    running = np.cumsum(np.exp(_scores(logits, how.temperature)), 1)
    total = running[:, -1]
    if how.top_p < 1:  # of the fewest tokens whose probabilities reach top_p
        total = running[rows, (running < how.top_p * total[:, None]).sum(1)]
    return ids[rows, (running > (points * total)[:, None]).argmax(1)]


def _likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """Their ids, from the likeliest down, and the lower id first in a tie."""
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _in_nucleus(logits: np.ndarray, how: Sampling, point: float) -> int:
    """Top-p for one long row. Its tokens go into buckets by likelihood, and only two buckets are
    sorted: the one in which top_p is reached, and the one that the point falls in."""
    scores = _scores(logits, how.temperature)
    weights, lowest = np.exp(scores), np.clip(scores.min(), -40, -1e-300)
    buckets = (np.maximum(scores, lowest) * (BUCKETS / lowest)).astype(np.intp)  # likeliest first
    ends = np.cumsum(np.bincount(buckets, weights))

    def token_at(mass: float, side: Literal["left", "right"]) -> tuple[int, float]:
        """Going from the likeliest down: the token at which the sum gets there, and that sum."""
        bucket = np.searchsorted(ends, mass, side)
        ids = np.flatnonzero(buckets == bucket)
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        running = np.cumsum(weights[ids]) + (ends[bucket - 1] if bucket else 0)
        running = np.minimum(running, ends[bucket])  # it was added up in another order
        running[-1] = ends[bucket]
        at = np.searchsorted(running, mass, side)
        return ids[at], running[at]

    _, total = token_at(how.top_p * ends[-1], "left")
    return token_at(point * total, "right")[0]


def log_probabilities(logits: np.ndarray, temperature: float, tokens: np.ndarray) -> np.ndarray:
    """Of each row's token, in softmax(logits / temperature). Temperature 0 counts as 1."""
    scores = _scores(logits, temperature or 1)
    return scores[np.arange(len(tokens)), tokens] - np.log(np.exp(scores).sum(1))


@np.errstate(over="ignore")
def _scores(logits: np.ndarray, temperature: float) -> np.ndarray:
    """The likeliest token's is 0, so no exponential overflows."""
    scores = logits.astype(np.float64)
    scores -= logits.max(-1, keepdims=True)
    scores /= temperature
    return scores


# ---- On a GPU ----


def sample_on_gpu(
    decoder: Decoder,
    how: Sampling,
    rngs: Sequence[np.random.Generator],
    end_tokens: Sequence[int],
    count: int,
) -> Iterator[tuple[list[float], list[float]]]:
    """After a prefill, and up to `count` times: each row's token and its log-probability.

    The kernel hands each token to the next decode step, so no step waits for the host. The host
    queues a few steps at a time, and only then waits for the tokens of the few before them.
    """
    kernels, logits = backend.primitives(".sampling"), decoder.logits[:, : how.vocab]
    steps, rows = MOST_QUEUED_STEPS, decoder.rows
    points = backend.array(np.zeros((steps, rows), float32))  # random numbers in [0, 1)
    results = backend.empty((steps, 3, rows), float32)  # token, log-probability, ended
    ended = backend.array(np.zeros(rows, int32))
    state = decoder.ids, decoder.positions, ended
    options = how.temperature, how.top_k, how.top_p, end_tokens

    def queue_steps(done: int, queued: int) -> Callable[[], np.ndarray]:
        if how.temperature > 0:
            random = np.transpose([rng.random(queued) for rng in rngs])
            backend.write(points[:queued], np.minimum(random, BELOW_ONE))
        for i in range(queued):
            if done + i > 0:  # the first token's logits are the prefill's
                decoder.step()
            writes.announce(*state)
            kernels.sample(logits, points[i], *options, (*state, results[i]))
        return kernels.fetch(results[:queued])

    done, fetches = 1, [queue_steps(0, 1)]
    while fetches:
        # Few at first, so that the first tokens come at once.
        if queued := min(steps, 1 + done // 2, count - done):
            fetches.append(queue_steps(done, queued))
            done += queued
        for tokens, logprobs, _ in fetches.pop(0)().tolist():
            yield tokens, logprobs
