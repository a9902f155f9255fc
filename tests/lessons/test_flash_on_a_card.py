"""Lesson 14 says that any card can run its kernel. Its check uses only the simulator."""

import numpy as np
from scipy.special import logsumexp, softmax

from lessons.solutions.t14 import SIZE, flash
from xtrain import backend


def test_the_flash_solution_compiles_and_runs(cuda):
    heads, T = 2, 37
    q, k, v = 3 * np.random.default_rng(0).standard_normal((3, heads, T, SIZE), np.float32)
    out, notes = backend.empty(q.shape, np.float32), backend.empty((heads, T), np.float32)
    backend.launch(flash, (2, heads), 32, *map(backend.array, (q, k, v)), out, notes)

    scores = np.where(np.tri(T), q.astype(float) @ k.swapaxes(1, 2) / SIZE**0.5, -np.inf)
    np.testing.assert_allclose(backend.to_numpy(out), softmax(scores, 2) @ v, atol=1e-4)
    np.testing.assert_allclose(backend.to_numpy(notes), logsumexp(scores, 2), atol=1e-4)
