import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def corner_turn() -> Figure:
    figure, axes = draw.canvas(22.5, 7)
    numbers = np.arange(16).reshape(4, 4)
    row, column = np.indices((4, 4))
    written = np.where(row == 1, draw.BLUE, draw.PAPER).astype(object)
    read = np.where(column == 2, draw.ORANGE, draw.PAPER).astype(object)
    both = np.where(column == 2, read, written)
    both[1, 2] = draw.TINTS[4]
    draw.cells(axes, 0.5, 1.2, numbers, written, "x")
    draw.cells(axes, 9.2, 1.2, numbers, both, "the tile, in shared memory")
    draw.cells(axes, 18, 1.2, numbers.T, read.T, "out")
    draw.arrow(axes, (4.7, 2.7), (9, 2.7), draw.COLORS[0])
    draw.text(axes, 6.85, 2.2, "row to row")
    draw.arrow(axes, (13.4, 3.7), (17.8, 3.7), draw.COLORS[1])
    draw.text(axes, 15.6, 3.2, "column to row")
    draw.text(axes, 11.2, 6.2, "A warp touches global memory along rows only.")
    return figure


def banks(size: int = 8) -> Figure:
    """A tile in a toy memory of `size` banks. Each word shows the column that it holds."""
    figure, axes = draw.canvas(3 * size + 6, size + 5.4, inches=0.3)
    row, column = np.indices((size, size))
    layouts = {
        "plain": row * size + column,
        "padded": row * (size + 1) + column,
        "swizzled": row * size + (column ^ row),
    }
    for i, (name, words) in enumerate(layouts.items()):
        left, memory = (
            0.8 + i * (size + 2.2),
            np.full(words.max() // size * size + size, "", object),
        )
        memory[words] = column
        memory = memory.reshape(-1, size)
        turns = np.bincount(words[:, 2] % size).max()
        fills = np.where(memory == "", "white", draw.PAPER).astype(object)
        fills[memory == 2] = draw.GREEN if turns == 1 else draw.RED
        draw.cells(axes, left, 2.8, memory, fills)
        draw.text(axes, left + size / 2, 0.6, name, weight="bold")
        draw.text(axes, left + size / 2, 1.5, "bank", color=draw.GREY)
        for bank in range(size):
            draw.text(axes, left + bank + 0.5, 2.3, bank, color=draw.GREY)
        words = f"column 2 takes {turns} turn" + "s" * int(turns > 1)
        draw.text(axes, left + size / 2, size + 4.6, words)
    return figure
