"""What an answer does besides returning values: to the tape, to its inputs, and with the engine."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from lessons.judge import Wrong, compare, require
from xtrain import Tensor, tensor


def compare_gradients(
    found: Any, inputs: dict[str, Tensor], reference: Callable[..., Any], given: str
) -> None:
    """Go backward from `found`, and compare with the slopes of `reference`, in NumPy."""
    cut = (
        "The values are right, but no gradient can flow back {}.\nLikely cause: some of the work "
        "was done in NumPy, which the tape does not see. Use the Tensors' own methods."
    )
    require(isinstance(found, Tensor) and found.requires_grad, cut.format("through them"))
    weights = np.random.default_rng(0).uniform(1, 2, found.shape)
    (found * tensor(weights)).sum().backward()
    arrays = [x.numpy().astype(float) for x in inputs.values()]
    for (name, x), array in zip(inputs.items(), arrays, strict=True):
        require(x.grad is not None, cut.format(f"to {name}"))
        slopes, before = np.empty(x.shape), reference(*arrays).copy()
        for index in np.ndindex(x.shape):
            array[index] += 1e-6
            slopes[index] = np.sum((reference(*arrays) - before) * weights) / 1e-6
            array[index] -= 1e-6
        hint = "the values are right, so a part of them was worked out off the tape"
        compare(x.grad, slopes, given, hint=hint, what=f"the gradient of {name}", tolerance=1e-3)


def unchanged(name: str, now: np.ndarray, before: np.ndarray, cause: str) -> None:
    require(
        np.array_equal(now, before),
        f"The result is right, but {name} itself was changed.\nLikely cause: {cause}.",
    )


@contextlib.contextmanager
def without(owner: Any, *names: str, why: str) -> Iterator[None]:
    """Take away, for a `with` block, functions that would do the exercise for the learner."""
    refusals = {
        name: mock.Mock(side_effect=Wrong(f"Your code calls `{name}`, {why}.")) for name in names
    }
    with mock.patch.multiple(owner, **refusals):
        yield
