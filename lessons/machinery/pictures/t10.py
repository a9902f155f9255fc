import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def occupancy() -> Figure:
    figure, axes = draw.canvas(33, 8.4, inches=0.27)
    blank, head = np.full((4, 4), ""), np.indices((4, 4))[0]
    tints = np.array(draw.TINTS)[head]
    for i in range(4):
        draw.cells(axes, 1 + 5.4 * i, 2.6, blank, np.where(head == i, tints, "white"), f"head {i}")
    draw.cells(axes, 26.5, 2.6, blank, tints, "all heads")
    draw.text(axes, 11.1, 0.8, "A loop: four launches, one after another", weight="bold")
    draw.text(axes, 28.5, 0.8, "Batched: one launch", weight="bold")
    words = "A toy GPU with 16 SMs. A coloured one has a tile; a white one is idle."
    draw.text(axes, 16.5, 7.6, words, color=draw.GREY)
    return figure


def heads() -> Figure:
    figure, axes = draw.canvas(21.5, 6)
    x = np.arange(12).reshape(3, 4)
    wanted, reshaped = np.split(x, 2, 1), x.reshape(2, 3, 2)

    def put(left, values, title):
        fills = np.where(values % 4 < 2, draw.BLUE, draw.ORANGE)
        draw.cells(axes, left, 2.2, values, fills, title)

    put(2.4, x, "head 0     head 1")
    for t in range(3):
        draw.text(axes, 2.1, 2.7 + t, f"token {t}", ha="right")
    for i in range(2):
        put(8.6 + 2.6 * i, wanted[i], f"matrix {i}")
        put(15.6 + 2.6 * i, reshaped[i], f"matrix {i}")
    for middle, words in [(4.4, "What we have"), (10.9, "What we want")]:
        draw.text(axes, middle, 0.7, words, weight="bold")
    draw.text(axes, 17.9, 0.7, "reshape(2, 3, 2)", weight="bold", color=draw.COLORS[3])
    return figure
