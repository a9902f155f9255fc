"""From logits (B, V) to a token for each row, on the host and in float64.

This is the twin of `xtrain_kernels/sampling.py`: the same random number gives the same token.
"""

from collections.abc import Sequence

import numpy as np

from xtrain import backend
from xtrain.errors import XtrainError

BUCKETS = 1024  # a row of no more tokens than this is simply sorted
NOT_FINITE = "the model's logits are not finite"


def pick(
    logits: np.ndarray, temperature: float, top_k: int, top_p: float, rng: np.random.Generator
) -> int:
    return int(pick_rows(logits[None], temperature, top_k, top_p, [rng])[0])


def pick_rows(
    logits: np.ndarray,
    temperature: float,
    top_k: int,
    top_p: float,
    rngs: Sequence[np.random.Generator],
) -> np.ndarray:
    """Lay a row's probabilities end to end, and take the token at a random point along them."""
    if not np.isfinite(logits.max(1)).all():
        raise XtrainError(NOT_FINITE)
    if temperature == 0:
        return logits.argmax(1)
    points, rows = np.array([rng.random() for rng in rngs]), np.arange(len(logits))
    ids = np.broadcast_to(np.arange(logits.shape[1]), logits.shape)
    if 0 < top_k < logits.shape[1]:
        ids = np.array([_likeliest(row, top_k) for row in logits])
        logits = logits[rows[:, None], ids]
    if top_p < 1 and logits.shape[1] > BUCKETS:
        each = zip(logits, points, strict=True)
        return ids[rows, [_in_nucleus(row, temperature, top_p, point) for row, point in each]]
    if top_p < 1:
        order = rows[:, None], np.argsort(-logits, kind="stable")
        ids, logits = ids[order], logits[order]
    running = np.cumsum(np.exp(_scores(logits, temperature)), 1)
    total = running[:, -1]
    if top_p < 1:  # of the fewest tokens whose probabilities reach top_p
        total = running[rows, (running < top_p * total[:, None]).sum(1)]
    return ids[rows, (running > (points * total)[:, None]).argmax(1)]


def _likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """Their ids. A GPU has them from the likeliest down, and the lower id first in a tie. Any order
    draws from the same distribution, but the order decides which text a seed gives."""
    if backend.current().device == "cpu":
        return np.argpartition(logits, -count)[-count:]
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _in_nucleus(logits: np.ndarray, temperature: float, top_p: float, point: float) -> int:
    """The same for one long row. Its tokens go into buckets by likelihood, and only two buckets are
    sorted: the one in which top_p is reached, and the one that the point falls in."""
    scores = _scores(logits, temperature)
    weights, lowest = np.exp(scores), np.clip(scores.min(), -40, -1e-300)
    buckets = (np.maximum(scores, lowest) * (BUCKETS / lowest)).astype(np.intp)  # likeliest first
    ends = np.cumsum(np.bincount(buckets, weights))

    def token_at(mass: float, side: str) -> tuple[int, float]:
        """Going from the likeliest down: the token at which the sum gets there, and that sum."""
        bucket = np.searchsorted(ends, mass, side)  # type: ignore[call-overload]
        ids = np.flatnonzero(buckets == bucket)
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        running = np.cumsum(weights[ids]) + (ends[bucket - 1] if bucket else 0)
        running = np.minimum(running, ends[bucket])  # it was added up in another order
        running[-1] = ends[bucket]
        at = np.searchsorted(running, mass, side)  # type: ignore[call-overload]
        return ids[at], running[at]

    _, total = token_at(top_p * ends[-1], "left")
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
