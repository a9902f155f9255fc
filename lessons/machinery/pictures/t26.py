from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def minhash() -> Figure:
    """Two sets that share three of their five shingles, under five made-up hash functions."""
    figure, axes = draw.canvas(24, 9.4, inches=0.38)
    table = np.array(
        [[71, 12, 55, 90, 8], [23, 64, 81, 47, 52], [88, 39, 17, 62, 95], [45, 77, 30, 14, 33]]
        + [[59, 26, 68, 5, 41]]
    )
    names = ["my old", "old cat", "cat sat", "sat down", "down here"]
    owners = ["A", "A and B", "A and B", "A and B", "B"]
    draw.text(axes, 1.8, 0.75, "shingle", weight="bold")
    draw.text(axes, 5.2, 0.75, "is in", weight="bold")
    for row, (name, owner) in enumerate(zip(names, owners, strict=True)):
        draw.text(axes, 1.8, 1.7 + row, name)
        draw.text(axes, 5.2, 1.7 + row, owner)
    first, second = table[:-1].min(0), table[1:].min(0)
    fills = np.where(first == second, draw.GREEN, draw.RED)
    winners = np.where(table == table.min(0), fills, draw.PAPER)
    draw.cells(axes, 7.2, 1.2, table, winners, "five hash functions", wide=1.4)
    draw.cells(axes, 7.2, 6.9, [first, second], fills, wide=1.4)
    for y, name in (7.4, "A"), (8.4, "B"):
        draw.text(axes, 6.8, y, f"the least of {name}'s", ha="right")
    for y, words in [
        (3, "In colour: each column's least."),
        (4, "Green if both have that shingle."),
        (7.9, "The signatures agree just there."),
    ]:
        draw.text(axes, 15, y, words, color=draw.GREY, ha="left")
    return figure


def estimates(exact: Sequence[float], estimated: Sequence[float]) -> Figure:
    figure, axes = draw.chart(width=4.2, height=3.4)
    axes.plot([0, 1], [0, 1], color=draw.GREY, ls=":")
    axes.plot(exact, estimated, "o", ms=3)
    axes.set(xlabel="Jaccard similarity", ylabel="share of the signature that agrees")
    return figure


def bands(length: int) -> Figure:
    figure, axes = draw.chart()
    similarity = np.linspace(0, 1, 200)
    for rows in (4, 8, 16):
        caught = 1 - (1 - similarity**rows) ** (length // rows)
        axes.plot(similarity, caught, label=f"{length // rows} bands of {rows} rows")
    axes.set(xlabel="Jaccard similarity", ylabel="chance that some band is equal")
    axes.legend(frameon=False)
    return figure


def stages(scores: Mapping[str, np.ndarray], names: Sequence[str]) -> Figure:
    """`scores` has, for each stage of the cleaning, an array of (seeds, validation sets)."""
    figure, columns = draw.chart(len(names), width=9, height=2.8)
    table, places = np.array(list(scores.values())), range(len(scores))
    for i, (axes, name) in enumerate(zip(columns, names, strict=True)):
        axes.plot(table[..., i].mean(1), places, color=draw.GREY)
        axes.plot(table[..., i], places, "o", ms=4, color=draw.COLORS[i])
        axes.set_yticks(places, [stage if i == 0 else "" for stage in scores])
        axes.set(title=name, xlabel="bits per byte")
        axes.invert_yaxis()
    return figure
