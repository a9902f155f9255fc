import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def _fills(shape: tuple[int, int], where: object, fill: str) -> np.ndarray:
    fills = np.full(shape, draw.PAPER, object)
    fills[where] = fill  # type: ignore[call-overload]
    return fills


def one_result() -> Figure:
    a, b = np.array([[2, 0, 1], [1, 3, 2]]), np.array([[1, 0, 4, 2], [2, 1, 1, 0], [0, 3, 5, 1]])
    figure, axes = draw.canvas(16, 5.3)
    draw.cells(axes, 0.5, 1, a, _fills(a.shape, np.s_[1], draw.BLUE), "a (m, k)")
    draw.cells(axes, 5.3, 1, b, _fills(b.shape, np.s_[:, 2], draw.ORANGE), "b (k, n)")
    draw.cells(axes, 11.1, 1, a @ b, _fills((2, 4), np.s_[1, 2], draw.GREEN), "c (m, n)")
    draw.text(axes, 4.4, 2, "@", size=13)
    draw.text(axes, 10.2, 2, "=", size=13)
    draw.text(axes, 8, 4.75, "c[1, 2] = 1 × 4 + 3 × 1 + 2 × 5 = 17")
    return figure


def tiles() -> Figure:
    figure, axes = draw.canvas(44, 16.2, inches=0.21)
    blank = np.full((6, 6), "")
    for turn in range(3):
        left, now = 0.5 + 15 * turn, slice(2 * turn, 2 * turn + 2)
        a, b = _fills((6, 6), np.s_[2:4], draw.BLUE), _fills((6, 6), np.s_[:, 2:4], draw.ORANGE)
        a[2:4, now], b[now, 2:4] = draw.COLORS[:2]
        draw.cells(axes, left, 7.5, blank, a)
        draw.cells(axes, left + 6.7, 0.8, blank, b)
        draw.cells(axes, left + 6.7, 7.5, blank, _fills((6, 6), np.s_[2:4, 2:4], draw.COLORS[2]))
        draw.text(axes, left + 3, 2.5, f"start = {2 * turn}", weight="bold")
        for x, y, name in [(3, 14.2, "a"), (6, 1.3, "b"), (9.7, 14.2, "c")]:
            draw.text(axes, left + x, y, name)
    draw.text(
        axes, 22, 15.5, "One block's three rounds. The dark tiles of a and b are in shared memory."
    )
    return figure
