"""Unused parameters: one that backward does not reach is left alone, and misses that step."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from xtrain import backend
from xtrain.backend.types import Array, CaptureError, float32
from xtrain.nn.module import check_shapes
from xtrain.optim.flat import FlatParameters
from xtrain.tensor import Tensor

KEY = "missed_steps"  # in a checkpoint. It has the counts in the order of the parameters' names


class MissedSteps:
    """How many updates each parameter has missed. A replay must count too, so the counts are on
    the device. The host knows only which parameters have missed the same steps."""

    def __init__(self, flat: FlatParameters) -> None:
        self.flat = flat
        self.counts = backend.full((len(flat.parameters),), 0)
        self.is_unreached = backend.full(self.counts.shape, 0)  # in this step
        self._is_unreached = [False] * len(flat.parameters)  # the same on the host
        self._histories = [0] * len(flat.parameters)  # labels: equal ones mean equal counts

    def count(self, blocked: Array) -> None:
        is_unreached = [p.grad is None for p in self.flat.parameters.values()]
        if is_unreached != self._is_unreached:
            try:
                backend.write(self.is_unreached, is_unreached)
            except CaptureError:
                raise CaptureError("backward reaches some parameters only on some steps") from None
            self._is_unreached = is_unreached
        if any(is_unreached):
            counts = self.counts
            backend.elementwise(np.add, counts, self.is_unreached, out=counts, unless=blocked)
            # Each distinct pair (old label, missed now) gets a new label. 0 is for none missed.
            numbers = {(0, False): 0}
            pairs = zip(self._histories, is_unreached, strict=True)
            self._histories = [numbers.setdefault(pair, len(numbers)) for pair in pairs]

    def reached(self, names: list[str], updates: Array) -> Iterator[tuple[list[str], Tensor]]:
        """Runs of neighbours that backward reached, each with its number of updates."""

        def key(name: str) -> tuple[bool, int]:
            return self._is_unreached[self.flat.index[name]], self._histories[self.flat.index[name]]

        for (is_unreached, history), neighbours in itertools.groupby(names, key):
            if not is_unreached:
                run = list(neighbours)
                missed = Tensor(self.counts[self.flat.index[run[0]], ...])
                yield run, Tensor(updates) - missed if history else Tensor(updates)

    def state_dict(self) -> dict[str, np.ndarray]:
        counts = backend.to_numpy(self.counts)
        return {KEY: counts[self._by_name()]} if counts.any() else {}

    def load_from(self, state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the rest of the state."""
        counts = np.zeros(self.counts.shape, float32)
        if KEY in state:
            check_shapes({KEY: state[KEY]}, {KEY: counts}, "the optimizer's values")
            counts[self._by_name()] = state[KEY]
        backend.write(self.counts, counts)
        self._histories = [int(count) for count in counts]
        return {name: x for name, x in state.items() if name != KEY}

    def _by_name(self) -> list[int]:
        return [self.flat.index[name] for name in sorted(self.flat.index)]
