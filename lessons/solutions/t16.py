import numpy as np

from xtrain import ops


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return ops.cat([a * cos - b * sin, b * cos + a * sin], -1)


def orthogonalize(x):
    a, b, c = 3.4445, -4.7750, 2.0315  # a s + b s³ + c s⁵
    x = x / (np.linalg.norm(x) + 1e-12)  # a gradient of zeros stays zeros
    for _ in range(5):
        gram = x @ x.T
        cubed = gram @ x
        x = a * x + b * cubed + c * gram @ cubed
    return x
