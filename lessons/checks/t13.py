from unittest import mock

import numpy as np

from lessons.judge import compare, require
from xtrain.backend import cpu


def check_least_seconds(least_seconds):
    for kernels in ([(100, 6)], [(700, 4)], [(100, 6), (700, 4), (0, 10)]):
        times = np.array(kernels) / [100, 2]  # (kernels, 2): for the FLOPs, for the bytes
        causes = {
            "the totals were compared. One kernel's spare arithmetic is no use to another, so "
            "find each kernel's own time first": times.sum(0).max(),
            "the two times were added, but the card computes and fetches at once": times.sum(),
            "a kernel waits for the slower of its two jobs, not the quicker": times.min(1).sum(),
            "only the bytes were counted": times[:, 1].sum(),
            "only the FLOPs were counted": times[:, 0].sum(),
        }
        given = f"kernels = {kernels}, flop_rate = 100 and bandwidth = 2"
        hint = "a time is an amount divided by a rate, and the kernels' times add up"
        compare(least_seconds(kernels, 100, 2), times.max(1).sum(), given, causes, hint)


def _watched(method, *arrays):
    """What the method returns, and the (formula, inputs, outputs, _) of each launch it made."""
    with mock.patch.object(cpu, "apply_formula", wraps=cpu.apply_formula) as launch:
        return method(*arrays), [call.args for call in launch.call_args_list]


def _one_kernel(name, result, launches, inputs):
    require(
        len(launches) == 1,
        f"The values are right, but {name} made {len(launches)} launches and not 1.\n"
        "Likely cause: it is not fused. Put the whole formula in one backend.elementwise.",
    )
    _, read, written, _ = launches[0]
    require(
        result is written[0] and all(_among(x, inputs) for x in read if np.ndim(x)),
        f"The values are right, but {name} did arithmetic outside its launch.\n"
        "Likely cause: an expression such as `x + bias` outside the formula. It is a trip too.",
    )


def _among(array, arrays):
    return any(np.shares_memory(array, other) for other in arrays)


def check_BiasBend(BiasBend):
    x, bias = np.float32([[2, -4, 0], [-2, 1, 3]]), np.float32([1, 2, -1])
    grad, positive = np.float32([[1, 2, 3], [4, 5, 6]]), np.maximum(x + bias, 0)
    op, given = BiasBend(), f"x = {x.tolist()} and bias = {bias.tolist()}"

    y, launches = _watched(op.forward, x, bias)
    causes = {
        "the negative numbers were not set to zero before the square": (x + bias) ** 2,
        "the square is missing": positive,
        "the bias is missing": np.maximum(x, 0) ** 2,
    }
    compare(y, positive**2, given, causes, "np.maximum compares element by element")
    _one_kernel("forward", y, launches, [x, bias])
    for name, kept in vars(op).items():
        require(
            not isinstance(kept, np.ndarray) or _among(kept, [x, bias]),
            f"forward keeps `self.{name}`, which is not one of its inputs.\n"
            "Likely cause: it is stored for backward. Recompute it there instead.",
        )

    grads, launches = _watched(op.backward, grad)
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
    _one_kernel("backward", grads[0], launches, [x, bias, grad])
