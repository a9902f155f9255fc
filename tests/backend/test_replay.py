"""`backend.replay`: host arrays in, one graph for each shape."""

import numpy as np
import pytest

from tests.support.helpers import switched
from xtrain import backend


def test_each_shape_and_constant_has_a_graph_and_sees_new_values(device):
    python_ran = []

    def scaled_sums(x, factor):
        python_ran.append((x.shape, factor))
        y = backend.elementwise(lambda x: x * factor, x)
        return y, backend.reduce("sum", y, 0)

    replay = backend.replay(scaled_sums)
    with switched(graph=device == "cuda"):
        for turn in range(5):
            for size, factor in (3, 2), (300, 2), (3, 5):
                x = np.arange(size, dtype=np.float32) + turn
                y, total = map(backend.to_numpy, replay(x, factor))
                assert np.array_equal(y, x * factor) and total == x.sum() * factor
            if turn == 2:
                python_ran.clear()
    assert replay.captured == (device == "cuda")
    assert len(python_ran) == (0 if device == "cuda" else 6)


@pytest.mark.parametrize("needs_the_host, runs", [(False, 1), (True, 3)])
def test_a_repeatable_function_is_captured_at_once(cuda, needs_the_host, runs):
    """What an abandoned capture has kept must hold its values."""
    kept, calls = {}, []

    def function(x):
        calls.append(None)
        if "two" not in kept:
            kept["two"] = backend.full((3,), 2)
        if needs_the_host and "three" not in kept:
            kept["three"] = backend.array(np.full(3, 3, np.float32))
        return backend.elementwise(np.multiply, x, kept["two"])

    with switched(graph=True):
        replayed = backend.replay(function, repeatable=True)
        for value in range(3):
            result = replayed(np.full(3, value, np.float32))
            assert backend.to_numpy(result).tolist() == [2 * value] * 3
    assert replayed.captured and len(calls) == runs
