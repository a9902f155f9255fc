import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lessons import draw


def game(text: str) -> Figure:
    count = len(text) - 1
    figure, axes = draw.canvas(count + 13.5, count + 1.5)
    draw.text(axes, 0.5 + count / 2, 0.6, "what it may see")
    for row in range(count):
        seen = [letter if i <= row else "" for i, letter in enumerate(text[:-1])]
        fills = [draw.BLUE if letter else "white" for letter in seen]
        draw.cells(axes, 0.5, 1.1 + row, seen, fills)
        draw.arrow(axes, (count + 0.8, 1.6 + row), (count + 2.2, 1.6 + row))
    draw.cells(axes, count + 2.5, 1.1, [[letter] for letter in text[1:]], draw.GREEN, "target")
    for y, name, letters, fill in [
        (2, "inputs", text[:-1], draw.BLUE),
        (4, "targets", text[1:], draw.GREEN),
    ]:
        draw.text(axes, count + 7.5, y + 0.5, name, ha="right")
        draw.cells(axes, count + 7.8, y, list(letters), fill)
    return figure


def attention(tokens: str, scores: np.ndarray, values: np.ndarray) -> Figure:
    past = np.tri(len(tokens), dtype=bool)
    weights = np.exp(scores) * past
    weights /= weights.sum(1, keepdims=True)
    figure, axes = draw.canvas(23.5, 5.3)
    stages = [
        ("scores, q @ k.T", scores, draw.PAPER),
        ("masked", np.where(past, scores.astype(str), "−∞"), np.where(past, draw.PAPER, draw.RED)),
        ("weights, by softmax", np.char.mod("%.2g", weights), np.where(past, draw.BLUE, "white")),
    ]
    for i, (title, numbers, fills) in enumerate(stages):
        left = 1.2 + 5.6 * i
        draw.cells(axes, left, 1.9, numbers, fills, wide=1.25)
        draw.text(axes, left + 1.9, 0.55, title)
        for j, token in enumerate(tokens):
            draw.text(axes, left + 1.25 * j + 0.62, 1.45, token, weight="bold")
        if i:
            draw.arrow(axes, (left - 1.5, 3.4), (left - 0.4, 3.4))
    for j, token in enumerate(tokens):
        draw.text(axes, 0.7, 2.4 + j, token, weight="bold")
    draw.text(axes, 17, 3.4, "@", size=13)
    draw.cells(axes, 17.8, 1.9, values, draw.ORANGE, "values", wide=1.4)
    draw.text(axes, 20, 3.4, "=", size=13)
    draw.cells(axes, 20.8, 1.9, (weights @ values).round(1), draw.GREEN, "result", wide=1.6)
    return figure


def layer() -> Figure:
    figure, axes = draw.canvas(28.6, 6.6, inches=0.35)
    draw.box(axes, 2.1, 1.9, "token and\nposition\nembeddings", draw.BLUE, (3.6, 2.4))
    for start, end in [(3.9, 10.4), (11.2, 19), (19.8, 22.9)]:
        draw.arrow(axes, (start, 1.9), (end, 1.9))
    for left, name, fill in [(6, "attention", draw.ORANGE), (14.6, "MLP", draw.GREEN)]:
        draw.arrow(axes, (left, 1.9), (left, 3.9))
        draw.box(axes, left, 4.4, "norm", size=(1.9, 1))
        draw.arrow(axes, (left + 0.95, 4.4), (left + 3.3, 4.4))
        draw.box(axes, left + 4.8, 4.4, name, fill)
        draw.arrow(axes, (left + 4.8, 3.9), (left + 4.8, 2.3))
        draw.box(axes, left + 4.8, 1.9, "+", "white", (0.8, 0.8))
    draw.text(axes, 7.6, 1.35, "x, the residual stream")
    axes.add_patch(Rectangle((4.6, 0.5), 17.5, 5, fill=False, ec=draw.GREY, ls="--"))
    draw.text(axes, 13.3, 6.05, "one layer, which is repeated", color=draw.GREY)
    draw.box(axes, 23.85, 1.9, "norm", size=(1.9, 1))
    draw.arrow(axes, (24.8, 1.9), (25.7, 1.9))
    draw.box(axes, 26.9, 1.9, "Linear,\nto logits", draw.BLUE, (2.4, 1.8))
    return figure
