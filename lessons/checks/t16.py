import numpy as np

from lessons.judge import compare, require
from xtrain import Tensor, tensor


def _halves(z):
    return np.concatenate([z.real, z.imag], -1)


def check_rotate(rotate):
    angles = np.outer(np.arange(3), [1.0, 0.3])
    cos, sin = np.cos(angles), np.sin(angles)
    for shape in [(3, 4), (2, 5, 3, 4)]:
        x = np.arange(1.0, np.prod(shape) + 1).reshape(shape)
        a, b, turn = x[..., :2], x[..., 2:], np.exp(1j * angles)  # turning is a complex product
        right, neighbours = (a + 1j * b) * turn, (x[..., ::2] + 1j * x[..., 1::2]) * turn
        paired = "neighbours were paired. Element i goes with element i + size / 2"
        causes = {
            "it turns clockwise: the minus sign belongs in the first half": (
                _halves((a + 1j * b) / turn)
            ),
            "the second half was made from the new `a`, and needs the old one": (
                _halves(right.real + 1j * (b * cos + right.real * sin))
            ),
            paired: _halves(neighbours),
            f"{paired}, in the result too": neighbours.view(float),
        }
        found = rotate(tensor(x, requires_grad=True), tensor(cos), tensor(sin))
        given = f"x = 1, 2, 3, ... of shape {shape}, and angles of t and 0.3 t at position t"
        hint = "cut and join along the last axis, however many come before it: x[..., :half]"
        compare(found, _halves(right), given, causes, hint)
        require(
            isinstance(found, Tensor) and found.requires_grad,
            "The values are right, but no gradient can flow back through them.\n"
            "Likely cause: the work was done in NumPy. Use the Tensors' own operations.",
        )


def _polynomial(s, times):
    for _ in range(times):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return s


@np.errstate(all="ignore")
def check_orthogonalize(orthogonalize):
    for rows in ([[2.4, -0.18], [1.8, 0.24]], [[1, 2, 3], [4, 5, 7]], [[1, 4], [2, 5], [3, 7]]):
        x = np.array(rows, float)
        (left, s, right), norm = np.linalg.svd(x, full_matrices=False), np.linalg.norm(x)
        causes = {
            "the powers were taken element by element, and should be matrix products": (
                _polynomial(x / norm, 5)
            ),
            "the polynomial was applied once, and should be five times": (
                left * _polynomial(s / norm, 1) @ right
            ),
            "that is the exact answer, which a GPU is slow to find. Use the polynomial": (
                left @ right
            ),
            "it blew up. x must be divided by its norm first, and b is negative already": (
                lambda found: not np.abs(found).max() < 100
            ),
        }
        hint = "work out gram = x @ x.T afresh in each turn. s³ is gram @ x, and s⁵ is gram @ that"
        found, given = orthogonalize(mine := x.copy()), f"x = {rows}"
        compare(found, left * _polynomial(s / norm, 5) @ right, given, causes, hint, tolerance=1e-3)
        require(
            np.array_equal(mine, x),
            f"With {given}, the result is right, but x itself was changed.\n"
            "Likely cause: `x /= ...` writes to the caller's array. Use `x = x / ...`.",
        )
