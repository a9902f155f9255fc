import numpy as np

from lessons.solutions import t16
from xtrain import ops, optim

A, B, C = 3.4445, -4.7750, 2.0315


def overwrites_a(x, cos, sin):
    a, b = ops.split(x, [x.shape[-1] // 2] * 2, -1)
    a = a * cos - b * sin
    return ops.cat([a, b * cos + a * sin], -1)


def pairs_neighbours(x, cos, sin):
    return t16.rotate(ops.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def element_by_element(x):
    x = x / np.linalg.norm(x)
    for _ in range(5):
        x = A * x + B * x**3 + C * x**5
    return x


def not_scaled(x):
    for _ in range(5):
        x = A * x + B * x @ x.T @ x + C * x @ x.T @ x @ x.T @ x
    return x


def in_place(x):
    x /= np.linalg.norm(x)
    return t16.orthogonalize(x)


def half_off_the_tape(x, cos, sin):
    a, b = ops.split(x, [x.shape[-1] // 2] * 2, -1)
    return x * ops.cat([cos, cos], -1) + ops.cat([-b * sin, a * sin], -1).detach()


def knows_one_size(x, cos, sin):
    a, b = x[..., :2], x[..., 2:4]
    return ops.cat([t16.rotate(ops.cat([a, b], -1), cos[:, :2], sin[:, :2]), x[..., 4:]], -1)


def asks_the_engine(x, cos, sin):
    return ops.rotate(x.reshape(-1, x.shape[-2], 1, x.shape[-1]), cos, sin).reshape(*x.shape)


def finds_the_singular_values(x):
    left, s, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        s = A * s + B * s**3 + C * s**5
    return left * s @ right


WRONG = [
    ("rotate", lambda x, cos, sin: t16.rotate(x, cos, -sin), "turns clockwise"),
    ("rotate", overwrites_a, "needs the old one"),
    ("rotate", pairs_neighbours, "neighbours were paired"),
    ("rotate", lambda x, cos, sin: t16.rotate(x, cos, sin).numpy(), "no gradient"),
    ("orthogonalize", element_by_element, "element by element"),
    ("orthogonalize", not_scaled, "divided by its norm first"),
    ("orthogonalize", in_place, "x itself was changed"),
    ("rotate", half_off_the_tape, "off the tape"),
    ("rotate", knows_one_size, "x[..., :half]"),
    ("rotate", asks_the_engine, "about to replace"),
    ("orthogonalize", finds_the_singular_values, "matmuls alone"),
    ("orthogonalize", lambda x: optim.muon.orthogonalize(x[None])[0], "about to replace"),
]
