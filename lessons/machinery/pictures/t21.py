from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def orders() -> Figure:
    figure, axes = draw.canvas(23, 8.4, inches=0.36)
    by_rows = np.arange(54).reshape(6, 9)
    by_bands = np.arange(54).reshape(2, 9, 3).transpose(0, 2, 1).reshape(6, 9)
    for left, numbers, title in [(1, by_rows, "Row by row"), (13, by_bands, "In bands of 3 rows")]:
        first = numbers < 9
        draw.cells(axes, left, 1.2, numbers, np.where(first, draw.GREEN, draw.PAPER), title)
        of_a, of_b = first.any(1).sum(), first.any(0).sum()
        draw.text(axes, left + 4.5, 7.8, f"strips for nine tiles: {of_a} of a, and {of_b} of b")
    return figure


def swizzle() -> Figure:
    figure, axes = draw.canvas(23, 10.4, inches=0.33)
    row, place = np.indices((8, 8))
    for left, chunks, title in [(2.5, place, "As in the matrix"), (14, place ^ row, "Swizzled")]:
        draw.cells(axes, left, 1.2, chunks, np.where(chunks == 2, draw.ORANGE, draw.PAPER), title)
        for i in range(8):
            draw.text(axes, left - 0.3, 1.7 + i, f"row {i}", ha="right", color=draw.GREY)
            draw.text(axes, left + i + 0.5, 9.7, 4 * i, color=draw.GREY)
        draw.text(axes, left - 0.3, 9.7, "bank", ha="right", color=draw.GREY)
    return figure


def timelines(cards: list[Any]) -> Figure:
    """What each stage was doing in runs of `lessons.ring.Card`, as its first warp saw it."""
    rows = sum(card.stages + 1.6 for card in cards)
    figure, axes = draw.canvas(max(card.now for card in cards) + 5, rows + 1, inches=0.27)
    top = 1.4
    for card in cards:
        title = f"{card.stages} stages: {card.now} ticks"
        draw.text(axes, 4, top - 0.6, title, ha="left", weight="bold")
        for stage in range(card.stages):
            draw.text(axes, 3.6, top + stage + 0.5, f"stage {stage}", ha="right", color=draw.GREY)
        for spans, fill in [(card.copies, draw.BLUE), (card.products[0], draw.GREEN)]:
            for step, stage, start, end in spans:
                draw.cells(axes, 4 + start, top + stage, [step], fill, wide=end - start)
        top += card.stages + 1.6
    draw.text(axes, 4, top - 0.9, "blue: a step is copied     green: it is multiplied", ha="left")
    return figure
