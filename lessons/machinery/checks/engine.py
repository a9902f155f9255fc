"""Holding a piece of the learner's trainer against the same piece of xtrain."""

import numpy as np

import xtrain
from lessons import trainer
from lessons.judge import compare, require

mine = trainer  # the trainer that the piece is part of. `check` puts the learner's here


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def tensors(*arrays):
    return [mine.Tensor(x.copy()) for x in arrays]


def data(result, given):
    require(
        isinstance(result, mine.Tensor),
        f"With {given}, the result is a {type(result).__name__}, and should be a Tensor.",
    )
    return result.data


def send_back(result, grad):
    """Run backward as if the loss's gradient at `result` were `grad`."""
    sent = grad.copy()
    mine.backward(mine.record(np.zeros((), grad.dtype), [result], lambda _: [sent]))
    require(
        np.array_equal(sent, grad),
        "The rule changed `grad` in place, and another tensor may hold the same array.",
    )


def same_op(op, engines, arrays, given, causes=None, hint="", back_causes=None, back_hint=""):
    """An op's value and gradients are xtrain's, in float64, and float32 stays float32.

    `back_causes(grad)` is as `causes`, for the gradients.
    """
    theirs = [xtrain.tensor(x, xtrain.float64, requires_grad=True) for x in arrays]
    expected = engines(*theirs)
    grad = np.asarray(normal(*expected.shape, seed=9))
    mine.tape.clear()
    inputs = tensors(*arrays)
    with np.errstate(all="ignore"):
        result = op(*inputs)
        compare(data(result, given), expected, given, causes, hint)
        op(*tensors(*(x / 2 for x in arrays)))  # each call must remember its own inputs
        send_back(result, grad)
    expected.backward(xtrain.tensor(grad, xtrain.float64))
    for number, (x, array, right) in enumerate(zip(inputs, arrays, theirs, strict=True), 1):
        what = f"the gradient of input {number}" if len(inputs) > 1 else "the input's gradient"
        require(np.array_equal(x.data, array), f"With {given}, an input was changed in place.")
        reaches(x, given)
        compare(x.grad, right.grad, given, back_causes and back_causes(grad), back_hint, what)

    inputs = tensors(*(x.astype(np.float32) for x in arrays))
    send_back(result := op(*inputs), grad.astype(np.float32))
    stays_float32(result.data, *(x.grad for x in inputs))


def reaches(x, given):
    require(
        x.grad is not None,
        f"With {given}, the values are right, but a gradient never arrives.\nLikely cause: a "
        "result was made with Tensor(...), and the tape knows only those made with `record`.",
    )


def stays_float32(*arrays):
    require(
        all(np.asarray(x).dtype == np.float32 for x in arrays),
        "The numbers are right, but float32 became float64, which takes twice the time and memory."
        "\nHint: np.zeros, np.ones, np.full and np.sqrt(2) are float64 unless told otherwise. "
        "Python's own numbers, such as math.sqrt(2), widen nothing.",
    )
