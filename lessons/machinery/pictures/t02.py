import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def layout(shape: tuple[int, int], strides: tuple[int, int], start: int = 0) -> Figure:
    """A view of twelve numbers. Each of its rows has a colour, there and in memory."""
    rows, columns = np.indices(shape)
    addresses = start + rows * strides[0] + columns * strides[1]
    figure, axes = draw.canvas(shape[1] + 17.5, shape[0] + 1.6)
    fills = np.array(draw.TINTS, object)[rows % len(draw.TINTS)]
    draw.cells(axes, 2.4, 1.3, addresses, fills)
    draw.arrow(axes, (2.9, 0.95), (3.9, 0.95))
    draw.text(axes, 3.4, 0.45, f"+{strides[1]}")
    draw.arrow(axes, (2, 1.8), (2, 2.8))
    draw.text(axes, 1.3, 2.3, f"+{strides[0]}")
    in_memory = np.full(12, "white", object)
    in_memory[addresses] = fills
    draw.cells(axes, shape[1] + 5, 1.3, range(12), in_memory, "memory")
    words = f"shape {tuple(shape)},  strides {tuple(strides)},  start {start}"
    draw.text(axes, shape[1] + 11, 3, words)
    return figure
