"""The one representation of a formula: tracing, pruning, differentiating and cutting rows."""

import numpy as np
import pytest

from xtrain.backend import formulas
from xtrain.backend.program import (
    INPUT,
    Program,
    Segments,
    Steps,
    columns,
    join,
    prune,
    row_sum,
    trace,
)
from xtrain.fusion import rules

X = np.random.default_rng(0).normal(size=(3, 12))


def rotated(x, factor):
    low, high = columns(x, sizes=(0, 4)), columns(x, sizes=(4, 12))
    return join(high * factor, low - row_sum(x), sizes=(8, 4))


def test_a_traced_formula_computes_the_same_whatever_its_constants():
    first, second = (trace(rotated, [X, factor], np.ndarray) for factor in (2.0, 3.0))
    assert first.program == second.program and hash(first.program) == hash(second.program)
    (y,) = first.program(X, *second.constants)
    assert np.allclose(y, np.hstack([3 * X[:, 4:], X[:, :4] - X.sum(1, keepdims=True)]))


def test_a_gradient_is_a_program_that_can_be_pruned_and_lowered():
    steps = Steps()
    x = steps.add(INPUT, (), 12)
    y = steps.add(rules.GELU, [x], 12)
    gradient = rules.differentiate(Program(steps, [y]), (y,), frozenset([x]))
    backward, given = prune(gradient.program, (gradient.of[x],), frozenset([x, *gradient.seeds]))
    assert given == [x, *gradient.seeds] and not backward.uses(formulas.gelu)

    lowered = trace(backward, [X, np.ones_like(X)], np.ndarray)
    assert lowered.program.uses(np.exp)
    (slope,) = lowered.program(*lowered.arrays, *lowered.constants)
    assert np.allclose(slope, (formulas.gelu(X + 1e-6) - formulas.gelu(X - 1e-6)) / 2e-6, atol=1e-7)


@pytest.mark.parametrize(
    "formula, widths, expected",
    [
        (lambda x: x - row_sum(x), [12, 1], (12, 1)),
        (lambda x: rotated(x, 2.0), [12], (4, 3)),
        (lambda x: row_sum(join(x, x, sizes=(12, 12))), [12, 1], (12, 2)),
        (lambda x: columns(x, sizes=(1, 7)), [12, 6], (1, 12)),
    ],
)
def test_no_step_cuts_through_a_segment(formula, widths, expected):
    assert Segments.of(trace(formula, [X], np.ndarray).program.steps, widths) == expected
