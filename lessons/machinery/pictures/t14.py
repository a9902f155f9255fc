import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def running(scores: np.ndarray, values: np.ndarray) -> Figure:
    figure, axes = draw.canvas(21, 6.6)
    for row, name in enumerate(["top", "total", "result"]):
        draw.text(axes, 2, 3.6 + row, name, ha="right")
    top, total, result = -np.inf, 0.0, 0.0
    for i, (score, value) in enumerate(zip(scores, values, strict=True)):
        left, new_top = 2.4 + 7 * i, max(top, score)
        shrink, weight = np.exp(top - new_top), np.exp(score - new_top)
        top, total, result = new_top, total * shrink + weight, result * shrink + weight * value
        draw.box(axes, left + 1.5, 1, f"score {score:g}\nvalue {value:g}", draw.GREEN, (3, 1.5))
        draw.arrow(axes, (left + 1.5, 1.85), (left + 1.5, 3))
        draw.cells(axes, left, 3.1, [[f"{x:.3g}"] for x in (top, total, result)], draw.BLUE, wide=3)
        if i:
            for y, added in [(4.6, weight), (5.6, weight * value)]:
                draw.arrow(axes, (left - 3.9, y + 0.15), (left - 0.1, y + 0.15), draw.GREY)
                draw.text(axes, left - 2, y - 0.2, f"× {shrink:.2f}, + {added:g}")
            draw.text(axes, left - 2, 3.5, f"rises by {-np.log(shrink):g}", color=draw.COLORS[3])
    return figure


def walk(length: int = 7, query: int = 5, key: int = 3) -> Figure:
    figure, axes = draw.canvas(28, 10.6, inches=0.33)
    row, column = np.indices((length, length))
    blank = np.full(row.shape, "")
    draw.cells(axes, 2, 2.2, np.where(column > row, "0", ""), draw.RED, "keys")
    draw.text(axes, 1.4, 2.2 + length / 2, "queries", rotation=90)
    draw.text(axes, 5.5, 0.6, "Batched: all stored", weight="bold")
    draw.text(axes, 5.5, 9.9, "T × T numbers in global memory", color=draw.GREY)

    fills = np.where(column > row, "white", "#d5d9de").astype(object)
    fills[query, key] = draw.GREEN
    draw.cells(axes, 13, 2.2, blank, fills, "keys")
    draw.text(axes, 12.7, 2.7 + query, f"query {query}", ha="right")
    draw.arrow(axes, (13.3, 2.7 + query), (12.9 + key, 2.7 + query))
    draw.arrow(axes, (13.5 + key, 2.7 + query), (22.8, 2.7 + query), draw.COLORS[2], -0.25)
    draw.cells(axes, 23, 1.2 + query, [["top"], ["total"], ["result"]], draw.BLUE, wide=3)
    draw.text(axes, 24.5, 0.7 + query, "in registers")
    draw.text(axes, 19, 0.6, "Flash: made, absorbed, forgotten", weight="bold")
    draw.text(axes, 19, 9.9, "grey: never stored      white: never computed", color=draw.GREY)
    return figure
