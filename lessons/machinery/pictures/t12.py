import numpy as np
from matplotlib.figure import Figure

from lessons import draw
from xtrain import bfloat16


def formats(value: float) -> Figure:
    figure, axes = draw.canvas(37.5, 9.6, inches=0.25)
    for i, (dtype, exponent) in enumerate([(np.float32, 8), (bfloat16, 8), (np.float16, 5)]):
        x, y = np.array(value, dtype), 1.5 + 3 * i
        count = 8 * x.itemsize
        bits = format(int(x.view(f"u{x.itemsize}")), f"0{count}b")
        fraction = count - 1 - exponent
        fills = [draw.RED] + [draw.BLUE] * exponent + [draw.GREEN] * fraction
        draw.cells(axes, 4.5, y, list(bits), fills)
        draw.text(axes, 4, y + 0.5, x.dtype.name, ha="right", weight="bold")
        draw.text(axes, 4.7, y - 0.6, "sign")
        draw.text(axes, 5.7 + exponent / 2, y - 0.6, f"exponent: {exponent}")
        draw.text(axes, 5.5 + exponent + fraction / 2, y - 0.6, f"fraction: {fraction}")
        left, top = (21.2, y + 0.5) if i else (31.5, y + 1.7)
        draw.text(axes, left, top, f"= {float(x):.8g}", ha="left")
    return figure


def updates() -> Figure:
    figure, axes = draw.canvas(22, 7.4, inches=0.38)
    gap = 12
    step = gap * 0.001 * 128
    for y, title in [(2.2, "bf16 weight"), (5.7, "fp32 master")]:
        axes.plot([4.5, 21], [y, y], color=draw.GREY, lw=1)
        axes.plot([5.5, 5.5 + gap], [y, y], "o", color=draw.INK)
        axes.plot([5.5 + gap / 2] * 2, [y - 0.3, y + 0.3], color=draw.GREY)
        draw.text(axes, 4, y, title, ha="right", weight="bold")
    draw.text(axes, 5.5, 4, "1")
    draw.text(axes, 5.5 + gap / 2, 4, "halfway", color=draw.GREY)
    draw.text(axes, 5.5 + gap, 4, "1.0078, the next bf16 number")
    draw.arrow(axes, (5.5, 2), (5.5 + step, 2), draw.COLORS[0], -0.6)
    draw.arrow(axes, (5.5 + step, 2.4), (5.5, 2.4), draw.COLORS[3], -0.6)
    draw.text(axes, 7.3, 1.4, "add 0.001", ha="left", color=draw.COLORS[0])
    draw.text(axes, 7.3, 3, "round: back to 1", ha="left", color=draw.COLORS[3])
    for i in range(5):
        draw.arrow(axes, (5.5 + i * step, 5.5), (5.5 + (i + 1) * step, 5.5), draw.COLORS[0], -0.6)
    words = "from the fourth update on, its copy rounds to 1.0078"
    draw.text(axes, 13, 6.7, words, color=draw.COLORS[2])
    return figure
