from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from lessons import draw
from lessons.cluster import TICKS, Timeline

_BLANK = "white"


def halves() -> Figure:
    figure, axes = draw.canvas(27, 5.6, inches=0.36)
    start, mine = np.outer([1, 2, 3], [1, 10, 100]), np.eye(3, dtype=bool)
    totals = np.tile(start.sum(0), (3, 1))
    draw.cells(axes, 2.6, 1, start, wide=1.4)
    scattered = np.where(mine, totals.astype(str), "")
    draw.cells(axes, 12.2, 1, scattered, np.where(mine, draw.GREEN, _BLANK), wide=1.4)
    draw.cells(axes, 21.8, 1, totals, draw.GREEN, wide=1.4)
    for left, name in (7.2, "reduce-scatter"), (16.8, "all-gather"):
        draw.arrow(axes, (left, 2.5), (left + 4.6, 2.5))
        draw.text(axes, left + 2.3, 1.9, name)
    for rank in range(3):
        draw.text(axes, 1.3, 1.5 + rank, f"rank {rank}", weight="bold")
    draw.text(axes, 14.3, 4.8, "A column is a piece. Rank r owns piece r.", color=draw.GREY)
    return figure


def stages(size: int) -> Figure:
    """What rank 1 holds, at each stage of ZeRO."""
    figure, axes = draw.canvas(27, 7.4, inches=0.36)
    for x, title in [(7.6, "weights"), (11.9, "gradients"), (18.3, "AdamW's two averages")]:
        draw.text(axes, x, 0.6, title)
    draw.text(axes, 24.6, 0.6, "bytes a weight")
    for stage, name in enumerate(["data parallelism", "ZeRO-1", "ZeRO-2", "ZeRO-3, or FSDP"]):
        y, total = 1.2 + 1.25 * stage, 0
        draw.text(axes, 5.1, y + 0.5, name, weight="bold", ha="right")
        for column, fill in enumerate([draw.BLUE, draw.ORANGE, draw.GREEN, draw.GREEN]):
            is_sharded = stage >= [3, 2, 1, 1][column]
            held = [not is_sharded or piece == 1 for piece in range(size)]
            fills = np.where(held, fill, _BLANK)
            draw.cells(axes, 5.6 + 4.3 * column, y, [""] * size, fills, wide=4 / size)
            total += 4 * np.mean(held)
        draw.text(axes, 24.6, y + 0.5, f"{total:g}")
    draw.text(axes, 14, 6.7, f"In colour: what rank 1 of {size} keeps.", color=draw.GREY)
    return figure


def split_mlp() -> Figure:
    figure, axes = draw.canvas(27, 8.6, inches=0.36)
    units = np.repeat([draw.BLUE, draw.ORANGE], 3)
    draw.cells(axes, 0.5, 3, np.full((2, 3), ""), title="x: (N, C)")
    draw.text(axes, 4.2, 4, "@", size=13)
    draw.cells(axes, 4.9, 2.5, np.full((3, 6), ""), units, "up: (C, H)")
    draw.arrow(axes, (11.2, 4), (13, 4))
    draw.text(axes, 12.1, 3.4, "ReLU")
    draw.cells(axes, 13.3, 3, np.full((2, 6), ""), units, "hidden: (N, H)", wide=0.7)
    draw.text(axes, 18.2, 4, "@", size=13)
    draw.cells(axes, 18.9, 1, np.full((6, 3), ""), units[:, None], "down: (H, C)")
    draw.text(axes, 22.6, 4, "=", size=13)
    draw.cells(axes, 23.3, 1.5, np.full((2, 3), ""), draw.BLUE, "y: (N, C)")
    draw.text(axes, 24.8, 4, "+", size=13)
    draw.cells(axes, 23.3, 4.5, np.full((2, 3), ""), draw.ORANGE)
    draw.text(
        axes, 13.5, 7.9, "Blue: on rank 0. Orange: on rank 1. Grey: on both.", color=draw.GREY
    )
    return figure


def timelines(runs: Mapping[str, Timeline]) -> Figure:
    longest = max(run.ticks for run in runs.values())
    height = sum(len(run.starts) + 1.8 for run in runs.values())
    figure, axes = draw.canvas(longest + 4, height + 1, inches=0.3)
    top = 1.4
    for name, run in runs.items():
        draw.text(
            axes, 3.3, top - 0.6, f"{name}: {run.ticks} ticks, {run.idle:.0%} idle", ha="left"
        )
        for stage, starts in enumerate(run.starts):
            y = top + stage
            draw.text(axes, 1.7, y + 0.5, f"stage {stage}", weight="bold")
            draw.cells(axes, 3.3, y, [""] * run.ticks, _BLANK)
            for (kind, number), start in starts.items():
                fill = draw.BLUE if kind == "F" else draw.ORANGE
                draw.cells(axes, 3.3 + start, y, number, fill, wide=TICKS[kind])
        top += len(run.starts) + 1.8
    note = "Time runs to the right. Blue: a micro-batch's forward. Orange: its backward."
    draw.text(axes, 3.3, height + 0.3, note, color=draw.GREY, ha="left")
    return figure
