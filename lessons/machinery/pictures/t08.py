import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def step(shares: list[list[int]]) -> Figure:
    figure, axes = draw.canvas(22.5, 5.2)
    count, total = sum(map(len, shares)), sum(map(sum, shares))
    for x, title in [(4, "its sequences' gradients"), (9.3, "its part"), (14.7, "all-reduce")]:
        draw.text(axes, x, 0.5, title)
    draw.text(axes, 19.8, 0.5, "the same update")
    for rank, share in enumerate(shares):
        y, fill = 1.8 + 2.3 * rank, draw.TINTS[rank]
        draw.text(axes, 1.1, y, f"rank {rank}", weight="bold")
        draw.cells(axes, 2.5, y - 0.5, share, fill)
        draw.arrow(axes, (5.8, y), (7.4, y))
        draw.box(axes, 9.3, y, f"{sum(share)} / {count} = {sum(share) / count:g}", fill, (3.6, 1))
        for other in range(len(shares)):
            draw.arrow(axes, (11.2, y), (13.8, 1.8 + 2.3 * other), draw.COLORS[rank])
        draw.box(axes, 14.7, y, f"{total / count:g}", draw.GREEN, (1.6, 1))
        draw.arrow(axes, (15.6, y), (17.8, y))
        draw.box(axes, 19.8, y, "optimizer", size=(3.8, 1))
    return figure


def ring() -> Figure:
    """Three ranks' pieces after each turn. A piece that has just arrived is coloured."""
    figure, axes = draw.canvas(28.5, 6.3, inches=0.36)
    held, ranks = np.outer([1, 2, 3], [1, 10, 100]), np.arange(3)
    totals, fills = held.sum(0), np.full((3, 3), draw.PAPER, object)
    for turn, title in enumerate(["at the start", "add", "add", "overwrite", "overwrite"]):
        if turn:
            piece = (ranks - turn) % 3
            held[ranks, piece] = held[ranks - 1, piece] + held[ranks, piece] * (title == "add")
            fills[:] = draw.PAPER
            fills[ranks, piece] = draw.ORANGE
            fills[held == totals] = draw.GREEN
        left = 2.6 + 5.2 * turn
        draw.cells(axes, left, 1.2, held, fills, f"{turn}: {title}" if turn else title, wide=1.4)
    for rank in ranks:
        draw.text(axes, 1.3, 1.7 + rank, f"rank {rank}", weight="bold")
    note = "A column is a piece. Orange: a part of the sum has just arrived. Green: the total."
    draw.text(axes, 15, 5.3, note, color=draw.GREY)
    return figure
