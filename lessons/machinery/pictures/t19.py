import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def outer_product() -> Figure:
    figure, axes = draw.canvas(21, 7.4)
    a, b = np.array([[2], [1], [3], [5]]), np.array([[1, 4, 2, 3]])
    draw.cells(axes, 4, 3, a, draw.BLUE)
    draw.cells(axes, 5.6, 1.4, b, draw.ORANGE, "4 numbers of b's tile")
    draw.cells(axes, 5.6, 3, [[f"+{x}" for x in row] for row in a * b], draw.GREEN)
    draw.text(axes, 3.7, 5, "4 numbers\nof a's tile", ha="right")
    words = "One thread's 16 sums, in registers.\nOne step along k adds to them all:\n"
    draw.text(axes, 10.3, 5, words + "8 loads for 16 multiplications.", ha="left")
    return figure


def timeline() -> Figure:
    figure, axes = draw.canvas(27, 8.6, inches=0.36)
    for y, name, period, wait in [(1.2, "One buffer", 7, 3), (5.4, "Two buffers", 4, 3)]:
        draw.text(axes, 0.3, y - 0.6, name, ha="left", weight="bold")
        draw.text(axes, 4.2, y + 0.5, "memory", ha="right")
        draw.text(axes, 4.2, y + 1.7, "arithmetic", ha="right")
        for turn in range(3):
            sums = 4.6 + wait + turn * period
            fetch = sums - (period if turn and period < 7 else wait)
            draw.cells(axes, fetch, y, [f"fetch {turn}"], draw.TINTS[turn], wide=wait)
            draw.cells(axes, sums, y + 1.2, [f"sums {turn}"], draw.TINTS[turn], wide=4)
    draw.arrow(axes, (21, 7.1), (25.6, 7.1), draw.GREY)
    draw.text(axes, 23.3, 7.7, "time", color=draw.GREY)
    return figure


def fragments(lane: int = 5) -> Figure:
    """Where one lane's numbers lie, each marked with its place in the lane's list."""
    figure, axes = draw.canvas(42, 19.6, inches=0.235)
    g, q = divmod(lane, 4)
    pair = 2 * q, 2 * q + 1
    of_a = [(g + down, i + right) for right in (0, 8) for down in (0, 8) for i in pair]
    of_b = [(i + down, g) for down in (0, 8) for i in pair]
    for left, name, width, places, fill in [
        (2, "a (16, 16)", 16, of_a, draw.BLUE),
        (21.5, "b (16, 8)", 8, of_b, draw.ORANGE),
        (33, "c (16, 8)", 8, of_a[:4], draw.GREEN),
    ]:
        marks, fills = np.full((16, width), "", object), np.full((16, width), "white", object)
        for number, place in enumerate(places):
            marks[place], fills[place] = number, fill
        draw.cells(axes, left, 3, marks, fills)
        draw.text(axes, left + width / 2, 1, name, weight="bold")
        for row in sorted({row for row, _ in places}):
            draw.text(axes, left - 0.3, 3.55 + row, row, ha="right", color=draw.GREY, size=8)
        for column in sorted({column for _, column in places}):
            draw.text(axes, left + column + 0.5, 2.4, column, color=draw.GREY, size=8)
    return figure
