from unittest import mock

import numpy as np

from lessons.checks.conduct import unchanged
from lessons.judge import compare, require
from xtrain import backend
from xtrain.backend import cpu


def check_least_seconds(least_seconds):
    for kernels, flop_rate, bandwidth in [
        ([(100, 6)], 100, 2),
        ([(700, 4)], 100, 2),
        ([(100, 6), (700, 4), (0, 10)], 100, 2),
        ([(90, 1), (90, 12), (30, 2), (30, 2)], 40, 8),  # the corner of the roof has moved
    ]:
        times = np.array(kernels) / [flop_rate, bandwidth]  # (kernels, 2)
        causes = {
            "the totals were compared. One kernel's spare arithmetic is no use to another, so "
            "find each kernel's own time first": times.sum(0).max(),
            "the two times were added, but the GPU computes and fetches at once": times.sum(),
            "a kernel waits for the slower of its two jobs, not the quicker": times.min(1).sum(),
            "only the bytes were counted": times[:, 1].sum(),
            "only the FLOPs were counted": times[:, 0].sum(),
            "// where / is needed": np.floor(times).max(1).sum(),
        }
        given = f"kernels = {kernels}, flop_rate = {flop_rate} and bandwidth = {bandwidth}"
        hint = "a time is an amount divided by a rate, and the kernels' times add up"
        found = least_seconds(kernels, flop_rate, bandwidth)
        compare(found, times.max(1).sum(), given, causes, hint)


def _watched(method, *arrays):
    """What the method returns, and the (formula, inputs, outputs, _) of each launch it made."""
    watching = mock.patch.object(cpu, "apply_formula", wraps=cpu.apply_formula)
    with backend.use(device="cpu", cpu="numpy"), watching as launch:
        return method(*arrays), [call.args for call in launch.call_args_list]


def _one_kernel(name, result, launches, inputs, reference):
    require(
        len(launches) == 1,
        f"The values are right, but {name} made {len(launches)} launches and not 1.\n"
        "Likely cause: it is not fused. Put the whole formula in one backend.elementwise.",
    )
    # If the launch does all the work, then repeating it alone gives the result for new inputs.
    before, rng = [x.copy() for x in inputs], np.random.default_rng(0)
    for x in inputs:
        x[...] = rng.standard_normal(x.shape)
    expected = reference(*inputs)
    cpu.apply_formula(*launches[0])
    require(
        isinstance(result, np.ndarray) and np.allclose(result, expected, atol=1e-5),
        f"The values are right, but {name} did arithmetic outside its launch.\n"
        "Likely cause: an expression such as `x + bias` before or after the formula, or a stored "
        "result of one. It is a trip too.",
    )
    for x, values in zip(inputs, before, strict=True):
        x[...] = values


def _arrays(kept):
    if isinstance(kept, dict):
        return _arrays(list(kept.values()))
    if isinstance(kept, list | tuple):
        return [x for part in kept for x in _arrays(part)]
    return [kept] if isinstance(kept, np.ndarray) else []


def _among(array, arrays):
    return any(np.shares_memory(array, other) for other in arrays)


def _bend(x, bias):
    return np.maximum(x + bias, 0) ** 2


def _slope(x, bias, grad):
    return grad * 2 * np.maximum(x + bias, 0)


def check_BiasBend(BiasBend):
    x, bias = np.float32([[2, -4, 0], [-2, 1, 3]]), np.float32([1, 2, -1])
    grad, positive = np.float32([[1, 2, 3], [4, 5, 6]]), np.maximum(x + bias, 0)
    op, given = BiasBend(), f"x = {x.tolist()} and bias = {bias.tolist()}"

    mine = [x.copy(), bias.copy(), grad.copy()]
    y, launches = _watched(op.forward, *mine[:2])
    causes = {
        "the negative numbers were not set to zero before the square": (x + bias) ** 2,
        "the square is missing": positive,
        "the bias is missing": np.maximum(x, 0) ** 2,
    }
    compare(y, positive**2, given, causes, "np.maximum compares element by element")
    unchanged("x", mine[0], x, "`+=` or `out=` wrote to it, and other ops may still need it")
    _one_kernel("forward", y, launches, mine[:2], _bend)
    for name, kept in vars(op).items():
        require(
            all(_among(array, mine) for array in _arrays(kept) if array.ndim),
            f"forward keeps `self.{name}`, which holds more than its inputs.\n"
            "Likely cause: it is stored for backward. Recompute it there instead.",
        )

    grads, launches = _watched(op.backward, mine[2])
    require(
        isinstance(grads, tuple | list) and len(grads) == 2,
        "backward must return two gradients, one for x and one for bias.",
    )
    given, dx = f"{given} and grad = {grad.tolist()}", grad * 2 * positive
    causes = {
        "the slope was not multiplied by `grad`": 2 * positive,
        "where x + bias is negative the output is flat, so the slope is 0": grad * 2 * (x + bias),
        "the slope of a square has a factor of 2": grad * positive,
        "the bias was left out when the slope was recomputed": grad * 2 * np.maximum(x, 0),
    }
    compare(grads[0], dx, given, causes, what="the gradient of x")
    dbias = dx.sum(0) if np.ndim(grads[1]) == 1 else dx
    compare(grads[1], dbias, given, causes, "it is the same as x's", "the gradient of bias")
    unchanged("grad", mine[2], grad, "`*=` or `out=` wrote to it, and other ops may share it")
    _one_kernel("backward", grads[0], launches, mine, _slope)
