from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lessons import draw


def _as_powers(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda power, _: f"$2^{{{power:.0f}}}$"))


def number_line(kind: Any) -> Figure:
    figure, axes = draw.canvas(27, 4.6, inches=0.35)
    left, unit, count = 0.7, 3, 2**kind.fraction
    edges = [0, kind.normal]
    while edges[-1] < kind.largest:
        edges.append(2 * edges[-1])
    for low, high in zip(edges, edges[1:], strict=False):
        gap = (high - low) / count
        end = min(high, kind.largest + gap / 2)
        fill = draw.BLUE if low else draw.ORANGE
        axes.fill_between([left + unit * low, left + unit * end], 1.7, 2.5, fc=fill, ec="white")
        draw.text(axes, left + unit * (low + end) / 2, 1.2, f"gaps of {gap:g}")
        axes.plot(left + unit * np.arange(low, end, gap), [2.1] * count, "o", color=draw.INK, ms=4)
    axes.fill_between([left + unit * end, 26.7], 1.7, 2.5, fc=draw.RED, ec="white")
    draw.text(axes, (left + unit * end + 26.7) / 2, 1.2, "infinity", color=draw.COLORS[3])
    draw.text(axes, left + unit * kind.normal / 2, 0.5, "subnormal", color=draw.COLORS[1])
    for x in [*edges[:-1], kind.largest]:
        draw.text(axes, left + unit * x, 3.1, f"{x:g}")
    for name in "normal", "largest":
        draw.text(axes, left + unit * getattr(kind, name), 3.9, name, family="monospace")
    return figure


def ranges(tensors: Mapping[str, Any], kinds: Sequence[Any]) -> Figure:
    figure = draw.Picture(figsize=(8.5, 4.4), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[5, 2])
    bins = np.arange(-52, 19)
    for (name, x), color in zip(tensors.items(), draw.COLORS, strict=False):
        shares = 100 * np.histogram(np.log2(np.abs(x[x != 0])), bins)[0] / np.count_nonzero(x)
        above.stairs(shares, bins, fill=True, alpha=0.55, color=color, label=name)
    above.set(ylabel="% of those that are not 0", xlim=(bins[0], bins[-1]))
    above.legend(frameon=False, loc="upper left")
    for kind in kinds:
        normal, largest = np.log2([kind.normal, kind.largest])
        least = normal - kind.fraction
        subnormals = below.barh(kind.name, kind.fraction, 0.6, least, color=draw.ORANGE)
        normals = below.barh(kind.name, largest - normal, 0.6, normal, color=draw.BLUE)
    below.legend([subnormals, normals], ["subnormal", "normal"], frameon=False, loc="center left")
    below.set(xlabel="size")
    below.invert_yaxis()
    _as_powers(below.xaxis)
    for axes in above, below:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", color=draw.PAPER)
        axes.set_axisbelow(True)
    return figure


def losses_by_scale(powers: Any, shares: Mapping[str, Any]) -> Figure:
    figure, axes = draw.chart()
    for (name, share), color in zip(shares.items(), draw.COLORS[2:], strict=False):
        axes.plot(powers, 100 * np.array(share), "o-", ms=3, color=color, label=name)
    axes.set(xlabel="loss scale", ylabel="% lost in fp16")
    _as_powers(axes.xaxis)
    axes.legend(frameon=False, loc="upper center")
    return figure


def scaler_at_work(curves: Mapping[str, Any], scales: Any) -> Figure:
    figure, (left, right) = draw.chart(2, width=9.5, height=3.4)
    steps, powers = np.arange(1, len(scales) + 1), np.log2(scales)
    for name, curve in curves.items():
        left.plot(steps, curve, lw=1.2, label=name)
    left.set(xlabel="step", ylabel="loss")
    skipped = np.flatnonzero(np.diff(powers) < 0)
    right.step(steps, powers, where="mid", color=draw.COLORS[2])
    right.plot(steps[skipped], powers[skipped], "x", color=draw.COLORS[3], label="a skipped step")
    right.set(xlabel="step", ylabel="loss scale")
    _as_powers(right.yaxis)
    for axes in left, right:
        axes.legend(frameon=False)
    return figure
