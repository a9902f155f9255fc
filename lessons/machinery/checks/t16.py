import numpy as np

from lessons.checks.conduct import compare_gradients, unchanged, without
from lessons.judge import compare
from xtrain import ops, optim, tensor

_REPLACED = "which your function is about to replace. Write out what it does"


def _halves(z):
    return np.concatenate([z.real, z.imag], -1)


def check_rotate(rotate):
    _check_rotate(rotate, (3, 4), [1.0, 0.3])
    _check_rotate(rotate, (2, 5, 3, 4), [1.0, 0.3])
    _check_rotate(rotate, (2, 4, 6), [0.7, 0.2, 0.05])


def _check_rotate(rotate, shape, speeds):
    angles, half = np.outer(np.arange(shape[-2]), speeds), len(speeds)
    x, turn = np.arange(1.0, np.prod(shape) + 1).reshape(shape), np.exp(1j * angles)

    def arrows(x):  # as complex numbers, which are turned by multiplying
        return x[..., :half] + 1j * x[..., half:]

    right, neighbours = arrows(x) * turn, (x[..., ::2] + 1j * x[..., 1::2]) * turn
    paired = "neighbours were paired. Element i goes with element i + size / 2"
    causes = {
        "it turns clockwise: the minus sign belongs in the first half": _halves(arrows(x) / turn),
        "the second half was made from the new `a`, and needs the old one": (
            _halves(right.real + 1j * (x[..., half:] * turn.real + right.real * turn.imag))
        ),
        paired: _halves(neighbours),
        f"{paired}, in the result too": neighbours.view(float),
    }
    with without(ops, "rotate", why=_REPLACED):
        found = rotate(mine := tensor(x, requires_grad=True), tensor(turn.real), tensor(turn.imag))
    given = f"x = 1, 2, 3, ... of shape {shape}, and angles of t * {speeds} at position t"
    hint = "cut and join along the last axis, however many come before it: x[..., :half]"
    compare(found, _halves(right), given, causes, hint)
    compare_gradients(found, {"x": mine}, lambda x: _halves(arrows(x) * turn), given)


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
            "the powers were taken element by element, and should be matmuls": (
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
        slow = "which is the slow way that Muon avoids. Use matmuls alone"
        with (
            without(np.linalg, "svd", "eig", "eigh", why=slow),
            without(optim.muon, "orthogonalize", why=_REPLACED),
        ):
            found, given = orthogonalize(mine := x.copy()), f"x = {rows}"
        compare(found, left * _polynomial(s / norm, 5) @ right, given, causes, hint, tolerance=1e-3)
        unchanged("x", mine, x, "`x /= ...` writes to the caller's array. Use `x = x / ...`")
