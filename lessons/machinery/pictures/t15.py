import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def sorting(chosen: np.ndarray) -> Figure:
    figure, axes = draw.canvas(24, 7.6, inches=0.38)
    order, tokens = np.argsort(chosen, kind="stable"), np.arange(len(chosen))
    for left, rows, word, title in [
        (0.4, tokens, "token", "x"),
        (6.4, order, "token", "x[order]"),
        (14.8, order, "result", "y"),
        (20.8, tokens, "result", "y[back]"),
    ]:
        fills = [[draw.TINTS[chosen[token]]] for token in rows]
        draw.cells(axes, left, 1.2, [[f"{word} {token}"] for token in rows], fills, title, 2.8)
    for row, token in enumerate(order):
        color = draw.COLORS[chosen[token]]
        draw.arrow(axes, (3.3, 1.7 + token), (6.3, 1.7 + row), color)
        draw.arrow(axes, (17.7, 1.7 + row), (20.7, 1.7 + token), color)
    counts = np.bincount(chosen)
    for expert, count in enumerate(counts):
        y = 1.2 + counts[:expert].sum() + count / 2
        draw.box(axes, 12, y, f"expert {expert}", draw.TINTS[expert], (3, count - 0.2))
        for left in (9.3, 13.6):
            draw.arrow(axes, (left, y), (left + 1.1, y))
    words = f"order = {order.tolist()}      counts = {counts.tolist()}"
    draw.text(axes, 12, 7, f"{words}      back = {np.argsort(order).tolist()}", color=draw.GREY)
    return figure


def loads(history: list[np.ndarray]) -> Figure:
    figure, axes = draw.chart(height=2.8)
    shares, steps = 100 * np.array(history).T, np.arange(len(history)) + 1
    labels = [f"expert {expert}" for expert in range(len(shares))]
    axes.stackplot(steps, shares, labels=labels, colors=draw.TINTS, ec=draw.GREY, lw=0.4)
    axes.set(xlabel="step", ylabel="% of the tokens", xlim=(1, len(history)), ylim=(0, 100))
    figure.legend(loc="outside right center", frameon=False, reverse=True)
    return figure
