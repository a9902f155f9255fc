"""Run a function's Python once, and replay its kernels ever after.

A CUDA graph records kernels with the addresses of their arguments. So whatever changes from call to
call must be copied to the same addresses each time, and the results must be found at the same ones.
This file owns those arrays. `cuda/graph.py` does the capture; the CPU just calls the function.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from xtrain import trees
from xtrain.backend.dispatch import deposit, empty, write
from xtrain.backend.settings import current, lock, primitives
from xtrain.backend.types import Array, Destination

MOST_GRAPHS = 64  # of one function. The one that was used longest ago goes first


class Replay:
    """`replay(function)` is called with NumPy arrays, which `function` gets as device arrays.

    Other arguments must be hashable, and are passed on as they are. There is one graph for each
    combination of those, of the arrays' shapes and of the settings, and for one combination the
    function must do the same work each time. It returns None, an array or a tuple of arrays, which
    the next such call overwrites.

    If a function cannot be captured, it runs eagerly, with a warning, or raises under
    `compute.graph = true`. An `optional` one runs eagerly without either.

    The first call of each combination is eager, and the second is captured. If a function is
    `repeatable`, so that a call which is cut short and made again does no harm, the first is.
    """

    def __init__(
        self, function: Callable[..., Array], optional: bool = False, repeatable: bool = False
    ) -> None:
        self.function, self.optional, self.repeatable = function, optional, repeatable
        self._calls: dict[Hashable, tuple[_Buffers, Callable[[], None]]] = {}

    def __call__(self, *args: np.ndarray | Hashable) -> Array:
        key = current(), *((x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in args)
        with lock:
            if key in self._calls:
                buffers, run = self._calls.pop(key)
            else:
                buffers = _Buffers(self.function, args)
                run = primitives().replayable(buffers.call, self.optional, self.repeatable)
            self._calls[key] = buffers, run  # at the end, as the latest
            if len(self._calls) > MOST_GRAPHS:
                del self._calls[next(iter(self._calls))]
            for buffer, values in zip(buffers.inputs, args, strict=True):
                if isinstance(values, np.ndarray):
                    write(buffer, values)
            run()
            return buffers.outputs

    @property
    def captured(self) -> bool:
        """Whether any call is replayed as a graph."""
        return any(getattr(run, "graph", None) for _, run in self._calls.values())

    def clear(self) -> None:
        """Forget the graphs, for when the function is going to do other work."""
        self._calls.clear()


class _Buffers:
    """The fixed arrays of one graph."""

    def __init__(self, function: Callable[..., Array], args: Sequence[object]) -> None:
        self.function = function
        self.inputs = [_empty_like(x) if isinstance(x, np.ndarray) else x for x in args]
        self.outputs: Array = None  # the first call shows their shapes

    def call(self) -> None:
        results = self.function(*self.inputs)
        if results is None:
            return
        if self.outputs is None:
            self.outputs = trees.map_leaves(_empty_like, results)
        for result, output in zip(trees.leaves(results), trees.leaves(self.outputs), strict=True):
            deposit(result, Destination(output))


def _empty_like(x: Array) -> Array:
    return empty(x.shape, x.dtype)
