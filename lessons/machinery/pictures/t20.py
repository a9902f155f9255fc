from matplotlib.figure import Figure

from lessons import draw


def chain() -> Figure:
    figure, axes = draw.canvas(23, 8, inches=0.38)
    draw.box(axes, 15.6, 4.3, "", draw.PAPER, (13.4, 4.4))
    draw.text(axes, 15.6, 1.5, "the steps: one kernel, with its values in registers", weight="bold")
    draw.text(axes, 6, 0.6, "the leaves: in memory", weight="bold")
    for x, y, words, fill in [
        (1.6, 1.7, "x", draw.BLUE),
        (1.6, 3.3, "w", draw.BLUE),
        (1.6, 6, "log_gain", draw.BLUE),
        (6, 2.5, "matmul", draw.ORANGE),
        (6, 4.25, "bias", draw.BLUE),
        (6, 6, "exp", draw.ORANGE),
        (11, 3.3, "add", draw.GREEN),
        (15.5, 3.3, "tanh", draw.GREEN),
        (15.5, 5.5, "multiply", draw.GREEN),
        (20.2, 4.4, "add: the root", draw.GREEN),
    ]:
        draw.box(axes, x, y, words, fill, (3.4 if x > 20 else 2.6, 1))
    for start, end in [
        ((2.9, 1.7), (4.7, 2.3)),
        ((2.9, 3.3), (4.7, 2.7)),
        ((2.9, 6), (4.7, 6)),
        ((7.3, 2.5), (9.7, 3.1)),
        ((7.3, 4.25), (9.7, 3.5)),
        ((7.3, 6), (14.2, 5.7)),
        ((12.3, 3.3), (14.2, 3.3)),
        ((12, 3.8), (14.2, 5.2)),
        ((16.8, 3.3), (18.5, 4.2)),
        ((16.8, 5.5), (18.5, 4.6)),
    ]:
        draw.arrow(axes, start, end)
    draw.text(axes, 6, 7.2, "orange: an op that runs by itself first", color=draw.GREY)
    return figure


def trap() -> Figure:
    figure, axes = draw.canvas(23, 5.2, inches=0.38)
    rows = {
        "at once": ["reads w: 1, 2\nmakes 2, 4", "w becomes 0, 0", "gives 2, 4"],
        "waiting": ["notes where w is", "w becomes 0, 0", "reads w: 0, 0\ngives 0, 0"],
    }
    for i, line in enumerate(["y = 2 * w", "w[...] = 0", "print(y)"]):
        draw.text(axes, 6.5 + 6.5 * i, 0.6, line, family="monospace", weight="bold")
    for row, (name, events) in enumerate(rows.items()):
        y = 2 + 2 * row
        draw.text(axes, 3.2, y, name, ha="right", color=draw.GREY)
        for i, words in enumerate(events):
            fill = [draw.GREEN, draw.RED][row] if "reads" in words else draw.PAPER
            draw.box(axes, 6.5 + 6.5 * i, y, words, fill, (5, 1.5))
            if i:
                draw.arrow(axes, (2.5 + 6.5 * i, y), (4 + 6.5 * i, y))
    return figure
