import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def trips() -> Figure:
    figure, axes = draw.canvas(25, 6.4, inches=0.38)
    draw.text(axes, 2.6, 2.1, "registers", ha="right", color=draw.GREY)
    draw.text(axes, 2.6, 4.9, "global\nmemory", ha="right", color=draw.GREY)

    def chain(left, gap, wide, kernels, values, title):
        for i, words in enumerate(kernels):
            middle = left + gap * (i + 0.5)
            draw.box(axes, middle, 2.1, words, draw.GREEN, (wide, 1.1))
            draw.arrow(axes, (middle - gap / 2 + 0.2, 4.3), (middle - 0.6, 2.75))
            draw.arrow(axes, (middle + 0.6, 2.75), (middle + gap / 2 - 0.2, 4.3))
        for i, (name, value) in enumerate(values.items()):
            fill = draw.BLUE if name in ("x", "result") else draw.RED
            draw.cells(axes, left + gap * i - 0.5, 4.4, [value], fill)
            draw.text(axes, left + gap * i, 5.9, name)
        draw.text(axes, left + gap * len(kernels) / 2, 0.6, title, weight="bold")

    values = {"x": 1, "shifted": 2, "positive": 2, "result": 4}
    chain(3.8, 3.8, 2.8, ["+ bias", "ReLU", "square"], values, "Three kernels: 6 crossings")
    chain(18.3, 5, 5.6, ["+ bias, ReLU, square"], {"x": 1, "result": 4}, "Fused: 2 crossings")
    return figure


def roofline(flop_rate: float, bandwidth: float) -> Figure:
    def roof(intensity):
        return np.minimum(intensity * bandwidth, flop_rate) / 1e12

    figure, axes = draw.chart(height=3.4)
    x = np.array([0.1, flop_rate / bandwidth, 1e4])
    axes.loglog(x, roof(x), color=draw.INK)
    for intensity, words, offset in [
        (1 / 4, "one small op", (8, -8)),
        (3 / 4, "three, fused", (8, -8)),
        (4096 / 3, "a matmul of two\n4096 × 4096 matrices", (-45, -32)),
    ]:
        axes.plot(intensity, roof(intensity), "o", ms=8)
        axes.annotate(words, (intensity, roof(intensity)), offset, textcoords="offset points")
    draw.text(axes, 3.5, 70, "memory-bound", color=draw.GREY)
    draw.text(axes, 1500, 1100, "compute-bound", color=draw.GREY)
    axes.set(xlabel="FLOPs for each byte", ylabel="trillions of FLOPs a second", ylim=(0.2, 2000))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    return figure
