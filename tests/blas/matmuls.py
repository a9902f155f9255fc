"""Operands for a matmul in an arena, and checks of a routine on them."""

import numpy as np

from tests.support.tolerance import assert_matmul

from .arena import BF16, F16, F32, F64

TYPES = [(F32, F32, False), (F32, F32, True), (F64, F64, False)]
TYPES += [(half, out, False) for half in (F16, BF16) for out in (half, F32)]


def operands(arena, m, n, k, dtype, out_dtype=None, layout=(0, 0, 0), batch=(), **placing):
    shapes, types = [(m, k), (k, n), (m, n)], [dtype, dtype, out_dtype or dtype]
    return [
        arena.random((*batch, *shape), kind, transposed, **placing)
        for shape, kind, transposed in zip(shapes, types, layout, strict=True)
    ]


def check(arena, routine, a, b, c, alpha=1.0, beta=0.0, tf32=False):
    before = c.copy()
    arena.call(routine, a, b, c, alpha, beta, tf32=tf32, writes=[c])
    assert_matmul(c, a, b, alpha=alpha, beta=beta, c=before, tf32=tf32)


def check_lists(arena, routine, problems, alpha=1.0, beta=0.0, tf32=False):
    a, b, c = map(list, zip(*problems, strict=True))
    before = [x.copy() for x in c]
    arena.call(routine, a, b, c, alpha, beta, tf32=tf32, writes=c)
    alpha, beta = np.broadcast_to(alpha, len(c)), np.broadcast_to(beta, len(c))
    for i in range(len(c)):
        assert_matmul(c[i], a[i], b[i], alpha=alpha[i], beta=beta[i], c=before[i], tf32=tf32)
