"""Fused equals unfused, in values and gradients, for programs that nobody thought of."""

import numpy as np
import pytest

import xtrain
from tests.fusion.programs import Program
from tests.support.helpers import slow, switched
from xtrain.fusion import head


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 16)


def compare(seed, length):
    with switched(fused=True):
        fused = Program(seed, length).results()
    with xtrain.use(device="cpu", fused=False):
        plain = Program(seed, length).results()
    for number, (got, expected) in enumerate(zip(fused, plain, strict=True)):
        assert got.shape == expected.shape and np.isfinite(expected).all(), (seed, number)
        # Every value is made from ones of about size 1, by a few hundred roundings to 24 bits.
        error = 2e-5 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(got, expected, rtol=0, atol=error, err_msg=f"{seed}, {number}")


@pytest.mark.parametrize("first", [0, *(slow(first) for first in (250, 500, 750))])
def test_on_the_cpu(first):
    for seed in range(first, first + 250):
        compare(seed, 5 + seed % 30)


@pytest.mark.parametrize("seed", [*range(5), *map(slow, range(5, 8))])
def test_with_kernels(cuda, seed):
    compare(seed, 12)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 72))
def test_more_with_kernels(cuda, seed):
    compare(seed, 20)
