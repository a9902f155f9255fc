import functools

import numpy as np

from lessons.checks.conduct import compare_gradients, without
from lessons.judge import compare, require
from xtrain import autograd, backend, ops, tensor


def _counting_ops(function, *args, **settings):
    """What the function returns, and how many ops it put on the tape."""
    recorded = []
    with backend.use(device="cpu", fused=False, **settings), autograd.new_ops.using(recorded):
        return function(*args), len(recorded)


def _stack(x, heads):
    return np.array([part for sequence in x for part in np.hsplit(sequence, heads)])


def check_to_stack(to_stack):
    counts = []
    for B, T, heads, size in [(1, 3, 2, 2), (2, 5, 3, 4), (3, 2, 4, 2)]:
        x = np.arange(B * T * heads * size, dtype=np.float32).reshape(B, T, -1)
        expected = _stack(x, heads)
        causes = {
            "a reshape alone keeps the numbers in their order. Cut C into (heads, size), and "
            "transpose so that heads is next to B": x.reshape(expected.shape),
            "B and heads have not been joined into one axis": expected.reshape(B, heads, T, size),
            "the stack is in the order of heads, and should be in the order of sequences": (
                np.concatenate(np.split(x, heads, 2))
            ),
        }
        found, count = _counting_ops(to_stack, mine := tensor(x, requires_grad=True), heads)
        given = f"x = 0, 1, 2, ... of shape {x.shape} and {heads} heads"
        compare(found, expected, given, causes, "go by way of (B, T, heads, size)")
        compare_gradients(found, {"x": mine}, functools.partial(_stack, heads=heads), given)
        counts.append(count)
    if counts[-1] > counts[-2]:
        return f"But it took {counts[-1]} ops, and takes more with every head. Three would do."


def _each_head(q, k, v, scale, causal=True):
    weights = np.exp(q @ k.swapaxes(1, 2) * scale)
    weights = np.tril(weights) if causal else weights
    return weights / weights.sum(2, keepdims=True) @ v


def check_attend(attend):
    few, many = _check_attend(attend, 2, 5, 3, 4), _check_attend(attend, 3, 3, 4, 2)
    require(
        many <= few,
        f"The values are right, but 6 matrices in a stack took {few} ops, and 12 took {many}.\n"
        "Likely cause: a loop over heads or sequences. Every op can take the whole stack.",
    )


def _check_attend(attend, B, T, heads, size):
    qkv = np.random.default_rng(0).standard_normal((3, B * heads, T, size))
    given, flops = f"{B} sequences of {T} tokens, and {heads} heads of size {size}", []

    def gemm(a, b, out):
        flops.append(2 * a.size * b.shape[2])
        np.matmul(a, b, out=out)

    def side_by_side(y):
        return np.array([np.hstack(sequence) for sequence in y.reshape(B, heads, T, size)])

    inputs = {name: tensor(x, requires_grad=True) for name, x in zip("qkv", qkv, strict=True)}
    why = "which your function is about to replace. Write its two matmuls yourself"
    with without(ops, "attention", why=why):
        found, count = _counting_ops(attend, *inputs.values(), heads, gemm=gemm)
    calls, done, needed = len(flops), sum(flops), 4 * B * heads * T * T * size
    right = _each_head(*qkv, size**-0.5)
    causes = {
        "the result is still a stack. Undo the steps of to_stack, last first": right,
        "the way back needs its transpose too": right.reshape(B, T, -1),
        "the scores were not scaled by 1 / √size": side_by_side(_each_head(*qkv, 1)),
        "tokens can see the future": side_by_side(_each_head(*qkv, size**-0.5, False)),
    }
    compare(found, side_by_side(right), given, causes, "the scores are (B * heads, T, T)")
    compare_gradients(found, inputs, lambda *x: side_by_side(_each_head(*x, size**-0.5)), given)
    require(
        calls == 2,
        f"With {given}, the values are right, but they took {calls} matmuls and not 2.\n"
        "Likely cause: a loop. Give `@` the whole stacks.",
    )
    require(
        done <= needed,
        f"With {given}, the values are right, but the matmuls did {done:,} operations, and "
        f"{needed:,} would do.\nLikely cause: the stack was made into one tall matrix, so every "
        "head scores the keys of all the others. Keep its three axes.",
    )
    return count
