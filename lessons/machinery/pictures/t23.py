import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def turns() -> Figure:
    tokens = ["User:↵", "Who", "is", "Ruse", "?", "↵↵", "Assistant:↵"]
    reply = ["Someone", "who", "fishes", ".", "end"]
    figure, axes = draw.canvas(26.6, 5.4)
    fills = [draw.PAPER] * len(tokens) + [draw.GREEN] * len(reply)
    left, wide = 2.0, 2.2
    draw.cells(axes, left, 0.4, tokens + reply[:-1], fills[:-1], wide=wide)
    draw.cells(axes, left, 2.8, [-1] * (len(tokens) - 1) + reply, fills[1:], wide=wide)
    for label, y in ("inputs", 0.9), ("targets", 3.3):
        draw.text(axes, left - 0.2, y, label, ha="right")
    for i in range(len(reply)):
        x = left + (len(tokens) + i - 0.5) * wide
        draw.arrow(axes, (x, 1.5), (x, 2.7), draw.GREY)
    words = (
        "green: the assistant's turn        ↵: a newline        A header is really several tokens."
    )
    draw.text(axes, 13.2, 4.7, words, color=draw.GREY)
    return figure


def packed(lengths: list[int], context: int) -> Figure:
    figure, axes = draw.canvas(2 * context + 6.5, context + 1.6)
    spare = context - sum(lengths)
    documents = np.repeat(range(len(lengths) + 1), [*lengths, spare])
    fills = np.array([*draw.TINTS[: len(lengths)], draw.PAPER])[documents]
    inputs, targets, positions = [], [], []
    for letters, length in zip(["abcdefgh", "pqrstuvw"], lengths, strict=True):
        inputs += letters[:length]
        targets += [-1, -1, *letters[3 : length + 1]]
        positions += range(length)
    lists = {
        "inputs": inputs + [0] * spare,
        "targets": targets + [-1] * spare,
        "positions": positions + [0] * spare,
        "documents": documents,
    }
    for row, (name, values) in enumerate(lists.items()):
        title = "" if row else "Two examples, and padding"
        draw.cells(axes, 3, 2.8 + 1.5 * row, values, fills, title)
        draw.text(axes, 2.7, 3.3 + 1.5 * row, name, ha="right")
    sees = np.tril(documents[:, None] == documents)
    left, title = context + 6, "The keys that each query sees"
    draw.cells(axes, left, 1.2, np.where(sees, lists["inputs"], ""), np.where(sees, fills, "white"))
    draw.text(axes, left + context / 2, 0.7, title)
    for row, token in enumerate(lists["inputs"]):
        draw.text(axes, left - 0.3, 1.7 + row, f"query {token}", ha="right")
    return figure


def adapter(inputs: int, outputs: int, rank: int) -> Figure:
    figure, axes = draw.canvas(2 * inputs + rank + 9.5, outputs + 3.6, inches=0.3)
    middle, b, a = 1.6 + outputs / 2, inputs + 5.5, inputs + rank + 8
    for x, shape, fill, title in [
        (1, (outputs, inputs), draw.BLUE, "W: (outputs, inputs)"),
        (b, (outputs, rank), draw.ORANGE, "B: (outputs, rank)"),
        (a, (rank, inputs), draw.ORANGE, "A: (rank, inputs)"),
    ]:
        draw.cells(axes, x, middle - shape[0] / 2, np.full(shape, ""), fill, title)
    draw.text(axes, inputs + 3.25, middle, "+  scale ×", size=12)
    draw.text(axes, a - 1.25, middle, "@", size=12)
    words = "blue: frozen        orange: trained"
    draw.text(axes, inputs + rank / 2 + 4.75, outputs + 2.7, words, color=draw.GREY)
    return figure


def tuning(losses: list[float]) -> Figure:
    figure = draw.curves({"the assistant's tokens": losses}, ylabel="loss, on a log scale")
    figure.axes[0].set_yscale("log")
    figure.axes[0].set_yticks(ticks := [0.05, 0.1, 0.2, 0.5, 1, 2], [str(x) for x in ticks])
    return figure
