import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def two_readings() -> Figure:
    figure, axes = draw.canvas(20, 5.4)
    x = np.arange(1, 7).reshape(2, 3)
    fills = np.array([[draw.BLUE] * 3, [draw.ORANGE] * 3], object)
    draw.cells(axes, 1.2, 1.7, x, fills, "we see (2, 3)")
    draw.cells(axes, 7, 2.2, x.ravel(), fills.ravel(), "memory")
    draw.cells(axes, 16, 1.2, x.T, fills.T, "BLAS sees (3, 2)")
    draw.arrow(axes, (6.6, 2.7), (4.7, 2.7))
    draw.arrow(axes, (13.4, 2.7), (15.5, 2.7))
    draw.text(axes, 2.7, 4.8, "a row is 3 long")
    draw.text(axes, 17, 4.8, "a column is 3 long: ld = 3")
    return figure


def views() -> Figure:
    figure, axes = draw.canvas(21.5, 6.6)
    x = np.arange(15).reshape(3, 5)
    cases = [
        ("x[:, :2]", x[:, :2], "no flag, ld = 5"),
        ("x[:, :2].T", x[:, :2].T, "the flag, ld = 5"),
        ("x[:, ::2]", x[:, ::2], "must be copied"),
    ]
    for i, (title, view, verdict) in enumerate(cases):
        left, fills = 0.8 + 7.3 * i, np.full(15, "white", object)
        fills[view] = np.array(draw.TINTS, object)[: len(view), None]
        draw.cells(axes, left, 1, x, fills.reshape(x.shape), title)
        strides = tuple(stride // x.itemsize for stride in view.strides)
        draw.text(axes, left + 2.5, 4.5, f"strides {strides}")
        draw.text(axes, left + 2.5, 5.2, verdict, weight="bold")
    note = "Three views of a 3 × 5 matrix. Each colour is one row of the view."
    draw.text(axes, 10.6, 6.15, note, color=draw.GREY)
    return figure
