"""On a GPU a kernel draws each token and hands it to the next step, so no step waits for the host.

The host queues a few steps at a time, and works through one lot of tokens while the next is made.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from xtrain import backend
from xtrain.backend import writes
from xtrain.backend.settings import primitives
from xtrain.backend.types import float32, int32

if TYPE_CHECKING:
    from xtrain.generate.loop import Options
    from xtrain.generate.steps import Cached

MOST_STEPS = 8  # in a lot. More would save little, and run further past a stop string
BELOW_ONE = np.nextafter(np.float32(1), 0, dtype=float32)


class Draws:
    """The device's side of the loop, for B rows."""

    def __init__(self, rows: int) -> None:
        self.points = backend.full((MOST_STEPS, rows), 0)  # random numbers in [0, 1)
        self.results = backend.full((MOST_STEPS, 3, rows), 0)  # token, log-probability, ended
        self.ended = backend.empty((rows,), int32)

    def run(
        self,
        step: "Cached",
        rngs: Sequence[np.random.Generator],
        how: "Options",
        ends: Sequence[int],
        count: int,
    ) -> Iterator[tuple[list[int], list[float]]]:
        """After the prompts, and up to `count` times: each row's token and log-probability."""
        logits, draw = step.logits.array[:, : how.vocab], primitives(".sampling").sample
        options = how.temperature, how.top_k, how.top_p, ends
        state = step.ids, step.positions, self.ended

        def queue(first: int) -> int:
            """The lots start small, so that the first tokens come at once."""
            size = min(MOST_STEPS, 1 + first // 2, count - first)
            for i in range(size):
                if first + i:
                    step.step()
                if how.temperature and not i:  # after the step, so the card has work meanwhile
                    points = np.transpose([rng.random(size) for rng in rngs])
                    backend.write(self.points[:size], np.minimum(points, BELOW_ONE))
                writes.announce(*state)
                draw(logits, self.points[i], *options, (*state, self.results[i]))
            return size

        backend.write(self.ended, 0)
        done, size = 0, queue(0)
        while size:
            results, done = backend.to_numpy(self.results[:size]), done + size
            size = 0 if results[-1, 2].all() else queue(done)
            for tokens, logprobs, _ in results:
                yield tokens.astype(int).tolist(), logprobs.tolist()
