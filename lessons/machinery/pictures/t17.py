import numpy as np
from matplotlib.figure import Figure

from lessons import draw

_NUMBERS = [3, 1, 4, 1, 5, 9, 2, 6]
_LEFT, _WIDE, _DOWN = 4.2, 1.5, 2.4


def _rounds(rows: list, fills: list, sources: list, labels: list[str], title: str) -> Figure:
    """Rows of numbers. Each round's `sources` are pairs (from, to) of places in the row."""
    figure, axes = draw.canvas(_LEFT + 8 * _WIDE + 0.5, 3 * _DOWN + 2.6)
    for place in range(8):
        draw.text(axes, _LEFT + (place + 0.5) * _WIDE, 0.75, place, color=draw.GREY)
    draw.text(axes, _LEFT - 0.4, 0.75, title, ha="right", color=draw.GREY)
    for turn, (row, fill) in enumerate(zip(rows, fills, strict=True)):
        draw.cells(axes, _LEFT, 1.2 + turn * _DOWN, row, fill, wide=_WIDE)
    for turn, (pairs, label) in enumerate(zip(sources, labels, strict=True)):
        top = 2.25 + turn * _DOWN
        draw.text(axes, _LEFT - 0.4, top + 0.65, label, ha="right")
        for source, target in pairs:
            x, to = (_LEFT + (place + 0.5) * _WIDE for place in (source, target))
            draw.arrow(axes, (x, top), (to, top + 1.3), draw.COLORS[int(source < target)])
    return figure


def tree() -> Figure:
    rows, halves = [np.array(_NUMBERS)], (4, 2, 1)
    for half in halves:
        rows.append(rows[-1][:half] + rows[-1][half:])
    sources = [[(t + half, t) for t in range(half)] for half in halves]
    labels = [f"half = {half}" for half in halves]
    return _rounds(rows, [draw.BLUE] * 3 + [draw.GREEN], sources, labels, "slot")


def butterfly() -> Figure:
    rows, lanes, distances = [np.array(_NUMBERS)], np.arange(8), (1, 2, 4)
    for distance in distances:
        rows.append(rows[-1] + rows[-1][lanes ^ distance])
    sources = [[(lane ^ distance, lane) for lane in lanes] for distance in distances]
    labels = [f"distance = {distance}" for distance in distances]
    return _rounds(rows, [draw.BLUE] * 3 + [draw.GREEN], sources, labels, "lane")
