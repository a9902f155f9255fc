from matplotlib.figure import Figure

from lessons import draw


def graph() -> Figure:
    figure, axes = draw.canvas(21.5, 6.4)
    red = draw.COLORS[3]
    nodes = [
        (1.9, 1.3, "w\n2", 12, draw.BLUE),
        (7, 1.3, "w * 3\n6", 4, draw.PAPER),
        (7, 4.3, "b\n1", 4, draw.BLUE),
        (12.7, 2.8, "error = ... + b - 5\n2", 4, draw.PAPER),
        (19, 2.8, "error * error\n4", 1, draw.GREEN),
    ]
    for (x, y, words, grad, fill), wide in zip(nodes, [2.6, 2.6, 2.6, 4, 3.4], strict=True):
        draw.box(axes, x, y, words, fill, (wide, 1.5))
        draw.text(axes, x, y + 1.25, grad, color=red, weight="bold", size=12)
    edges = [
        ((3.2, 1.3), (5.7, 1.3), "× 3", -0.45),
        ((8.3, 1.3), (10.7, 2.4), "× 1", -0.6),
        ((8.3, 4.3), (10.7, 3.2), "× 1", 0.65),
        ((14.7, 2.45), (17.3, 2.45), "× 2", -0.45),
        ((14.7, 3.15), (17.3, 3.15), "× 2", 0.5),
    ]
    for start, end, slope, lift in edges:
        draw.arrow(axes, start, end)
        draw.text(axes, (start[0] + end[0]) / 2, (start[1] + end[1]) / 2 + lift, slope, color=red)
    draw.text(axes, 21, 5.2, "black: values, computed left to right", ha="right")
    draw.text(axes, 21, 5.9, "red: slopes and gradients, right to left", ha="right", color=red)
    return figure
