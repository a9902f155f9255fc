"""Squares, boxes and arrows for the diagrams. One unit is one square, and y points down."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Rectangle

from experiments.drawing import COLORS, GREY

INK, PAPER = "#22272e", "#f1f3f5"
TINTS = ["#bcd6f2", "#fbd5b0", "#bde5d0", "#f3c1c7", "#d8cbee", "#b8e6ec", "#ece1a6"]
BLUE, ORANGE, GREEN, RED = TINTS[:4]  # fills; COLORS are the matching lines


class Picture(Figure):
    """Shows itself when it is the last expression of a cell."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=90)
        return image.getvalue()


def canvas(width: float, height: float, inches: float = 0.42) -> tuple[Figure, Any]:
    """A blank page of `width` x `height` units, each `inches` long."""
    figure = Picture(figsize=(width * inches, height * inches))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure, axes


def chart(columns: int = 1, width: float = 6.5, height: float = 3.0) -> tuple[Figure, Any]:
    """A figure for ordinary plots, and its axes (an array of them if there are several)."""
    figure = Picture(figsize=(width, height), layout="constrained")
    axes = figure.subplots(1, columns)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
        each.set_prop_cycle(color=COLORS)
    return figure, axes


def curves(
    lines: Mapping[str, Sequence[float]], ylabel: str = "loss", same: bool = False
) -> Figure:
    """Values against the step. If they should be the `same`, each is thinner than the last."""
    figure, axes = chart()
    for i, (label, values) in enumerate(lines.items()):
        width = 1.5 + 3 * same * (len(lines) - 1 - i)
        axes.plot(range(1, len(values) + 1), values, label=label, lw=width)
    axes.set(xlabel="step", ylabel=ylabel)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)
    return figure


def text(axes: Any, x: float, y: float, words: Any, **style: Any) -> None:
    style = {"ha": "center", "va": "center", "size": 10, "color": INK} | style
    axes.text(x, y, str(words), **style)


def cells(
    axes: Any, x: float, y: float, values: Any, fills: Any = PAPER, title: str = "", wide: float = 1
) -> None:
    """A row or a matrix of squares with its top left corner at (x, y). `fills` is broadcast."""
    values = np.atleast_2d(np.array(values, object))
    fills = np.broadcast_to(np.array(fills, object), values.shape)
    for (row, column), value in np.ndenumerate(values):
        left, top = x + column * wide, y + row
        axes.add_patch(Rectangle((left, top), wide, 1, fc=fills[row, column], ec=GREY, lw=0.8))
        text(axes, left + wide / 2, top + 0.53, value)
    text(axes, x + values.shape[1] * wide / 2, y - 0.45, title)


def box(
    axes: Any, x: float, y: float, words: str, fill: str = PAPER, size: Any = (3, 1), **style: Any
) -> None:
    """A rounded box of `size` (width, height), centred on (x, y)."""
    corner, rounded = (x - size[0] / 2, y - size[1] / 2), "round,pad=0,rounding_size=0.2"
    axes.add_patch(FancyBboxPatch(corner, *size, boxstyle=rounded, fc=fill, ec=GREY, lw=0.8))
    text(axes, x, y + 0.03, words, **style)


def arrow(axes: Any, start: Any, end: Any, color: str = INK, bend: float = 0) -> None:
    style = {"arrowstyle": "-|>", "color": color, "connectionstyle": f"arc3,rad={bend}"}
    axes.annotate("", end, start, arrowprops=style | {"shrinkA": 0, "shrinkB": 0})
