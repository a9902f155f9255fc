import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def layouts() -> Figure:
    figure, axes = draw.canvas(17, 5.6)
    weight = np.arange(1, 7).reshape(2, 3)
    fills = np.array([draw.TINTS[:3]] * 2)
    draw.cells(axes, 2, 1.6, weight, fills, "GPT-2: (inputs, outputs)")
    draw.cells(axes, 12.5, 1.1, weight.T, fills.T, "xtrain: (outputs, inputs)")
    draw.arrow(axes, (6, 2.6), (11.5, 2.6))
    draw.text(axes, 8.7, 2.1, "transpose")
    words = "A layer from 2 inputs to 3 outputs. Each colour is one output's weights."
    draw.text(axes, 8.5, 5, words, color=draw.GREY)
    return figure


def cache(length: int, slots: int) -> Figure:
    figure, axes = draw.canvas(length + slots + 11, length + 3.4)
    row, column = np.indices((length, length))
    fills = np.where(column > row, "white", np.where(row == length - 1, draw.GREEN, draw.RED))
    draw.cells(axes, 2.5, 1.2, np.full(fills.shape, ""), fills, "No cache: every query, again")
    for t in range(length):
        draw.text(axes, 2.2, 1.7 + t, f"query {t}", ha="right")
    left = length + 7.5
    fills = [draw.BLUE] * (length - 1) + [draw.GREEN] + ["white"] * (slots - length)
    names = [[f"{x}{t}" if t < length else "" for t in range(slots)] for x in "kv"]
    draw.cells(axes, left, 1.2, names, fills, "With a cache: one new slot, one row")
    draw.cells(axes, left, length + 0.2, [""] * length, draw.GREEN)
    draw.text(axes, left - 0.3, 2.2, "the cache", ha="right")
    draw.text(axes, left - 0.3, length + 0.7, f"query {length - 1}", ha="right")
    for t in range(length):
        draw.arrow(axes, (left + t + 0.5, 3.3), (left + t + 0.5, length + 0.1), draw.GREY)
    words = "green: new work        red: scores computed before        blue: kept from before"
    draw.text(axes, (length + slots + 11) / 2, length + 2.4, words, color=draw.GREY)
    return figure
