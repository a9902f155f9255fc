"""Each line of expressions.txt gives PyTorch's values, types and gradients.

A line that starts with "?" may raise instead. What it may never do is differ in silence.
"""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import switched

TEXT = Path(__file__).with_name("expressions.txt").read_text("utf-8")
LINES = [line for line in TEXT.splitlines() if line and not line.startswith("#")]

_normal = np.random.default_rng(0).standard_normal
TRAINED = dict(
    x=_normal((3, 4)),
    y=_normal((3, 4)),
    p=np.exp(_normal((3, 4))),  # positive
    z=np.array([[0.0, 1, 1, -1], [0, -1, 2, 2], [0, 1, 0, -1]]),  # zeros and ties
    s=_normal(()),
    v=_normal(4),
    t=_normal((2, 3, 4)),
    w=_normal((3, 3, 2)),
    q=_normal((2, 4, 3, 4)),
)
CONSTANT = dict(
    i=[[0, 3, 1, 1], [2, 2, 0, 3], [1, 0, 3, 2]],
    j=[2, 0, 2],
    m=(TRAINED["x"] > 0).tolist(),
    n=[1.0, np.nan, np.inf, -np.inf, 0.0],
)


def outcome(library, line):
    """The results, and then the gradient of each input, as pairs of a type's name and values."""
    used = set(re.findall(r"\w+", line))
    trained = {
        name: library.tensor(np.array(x, np.float32), requires_grad=True)
        for name, x in TRAINED.items()
        if name in used
    }
    names = trained | {name: library.tensor(x) for name, x in CONSTANT.items() if name in used}
    names |= dict(torch=library, nn=library.nn, F=library.nn.functional)
    *statements, expression = line.split("; ")
    exec("\n".join(statements), names)
    result = eval(expression, names)
    results = list(result) if isinstance(result, tuple | list) else [result]
    found = [described(x) for x in results]

    rng = np.random.default_rng(1)
    differentiable = [x for x in results if getattr(x, "requires_grad", False)]
    if differentiable:
        weights = [rng.integers(1, 8, tuple(x.shape)).astype(np.float32) for x in differentiable]
        pairs = zip(differentiable, weights, strict=True)
        sum((x * library.tensor(weight)).sum() for x, weight in pairs).backward()
    # Zeros and no gradient at all mean the same.
    return found + [
        described(x.detach() * 0 if x.grad is None else x.grad) for x in trained.values()
    ]


def described(x):
    if not isinstance(x, torch.Tensor | xtrain.Tensor):
        return type(x).__name__, np.asarray(x)
    kind = str(x.dtype).removeprefix("torch.")
    return kind, np.reshape(x.tolist(), tuple(x.shape))


@functools.cache
def in_pytorch(line):
    with warnings.catch_warnings(action="ignore"):
        return outcome(torch, line)


def check(line):
    may_raise, line = line.startswith("? "), line.removeprefix("? ")
    expected = in_pytorch(line)
    try:
        found = outcome(xtrain, line)
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError):
        if may_raise:
            return
        raise
    assert [kind for kind, _ in found] == [kind for kind, _ in expected]
    in_16_bits = "half" in line or "16" in line
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            tolerance = 1e-2 if in_16_bits else 1e-5
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * min(scale, 10))
        else:
            np.testing.assert_array_equal(ours, theirs)


def failures(lines):
    found = []
    for line in lines:
        try:
            check(line)
        except Exception as error:
            found.append(
                f"{line}\n    {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            )
    return "\n".join(found)


@pytest.mark.parametrize("fused", [False, True])
def test_every_expression(fused):
    with switched(fused=fused):
        assert not (found := failures(LINES)), found


@pytest.mark.slow
def test_every_expression_on_a_gpu(cuda):
    needs_cpu = ("double", "float64", "float)", "device.type")
    assert not (found := failures(x for x in LINES if not any(w in x for w in needs_cpu))), found
