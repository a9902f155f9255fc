from matplotlib.figure import Figure

from lessons import draw


def timelines() -> Figure:
    figure, axes = draw.canvas(22, 11.6, inches=0.38)
    ask, left = 2.4, 2.2
    for y, title, length, graph in [
        (1.1, "Long kernels: the GPU always has work", 3.3, False),
        (4.8, "Short kernels: the GPU waits for Python", 0.7, False),
        (8.5, "The same short kernels, replayed as a graph", 0.7, True),
    ]:
        draw.text(axes, left, y - 0.5, title, ha="left", weight="bold")
        draw.text(axes, left - 0.3, y + 0.5, "host", ha="right")
        draw.text(axes, left - 0.3, y + 1.7, "GPU", ha="right")
        if graph:
            draw.cells(axes, left, y, ["replay"], wide=ask)
        free = 0.0
        for i in range(5):
            if not graph:
                draw.cells(axes, left + i * ask, y, [f"launch {i}"], draw.TINTS[i], wide=ask)
            start = max(free, ask if graph else (i + 1) * ask)
            draw.cells(axes, left + start, y + 1.2, [i], draw.TINTS[i], wide=length)
            free = start + length
    draw.arrow(axes, (17, 11), (21, 11), draw.GREY)
    draw.text(axes, 16.7, 11, "time", ha="right", color=draw.GREY)
    return figure


def pool() -> Figure:
    figure, axes = draw.canvas(22, 5.6, inches=0.38)
    draw.box(axes, 2, 2.9, "the driver", draw.RED, (3.2, 1.4))
    draw.box(axes, 19.8, 2.9, "the step", draw.GREEN, (3.2, 1.4))
    draw.text(axes, 11.3, 0.5, "the pool's idle pieces", weight="bold")
    for i, (size, count, wide) in enumerate([("1 kB", 4, 0.7), ("2 kB", 1, 1.4), ("4 kB", 2, 2.4)]):
        draw.text(axes, 9.1, 1.7 + 1.2 * i, size, ha="right")
        draw.cells(axes, 9.4, 1.2 + 1.2 * i, [""] * count, draw.BLUE, wide=wide)
    draw.arrow(axes, (3.8, 2.9), (7.4, 2.9))
    draw.text(axes, 5.6, 1.9, "only if a shelf\nis empty")
    draw.arrow(axes, (14.8, 2.5), (18, 2.5))
    draw.arrow(axes, (18, 3.3), (14.8, 3.3))
    draw.text(axes, 16.4, 2, "take")
    draw.text(axes, 16.4, 3.9, "give back")
    return figure
