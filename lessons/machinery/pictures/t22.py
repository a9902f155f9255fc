from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def floors() -> Figure:
    figure, (plain, less_floor) = draw.chart(2, width=8)
    compute = np.geomspace(1e8, 1e14, 13)
    losses = 1.5 + 50 * compute**-0.2
    plain.semilogx(compute, losses, "o-", color=draw.INK, ms=4)
    plain.axhline(1.5, color=draw.GREY, ls=":")
    plain.set(xlabel="FLOPs", ylabel="loss", title="A made-up law, with a floor of 1.5")
    for floor in (0, 1.2, 1.5, 1.57):
        less_floor.loglog(compute, losses - floor, "o-", ms=3, label=f"less {floor}")
    less_floor.set(
        xlabel="FLOPs", ylabel="loss less a floor", title="Only the true one is straight"
    )
    less_floor.legend(frameon=False)
    return figure


def forecast(compute: Any, losses: Any, law: Any, target: float, span: Any, found: float) -> Figure:
    figure, axes = draw.chart(height=3.4)
    (floor, scale, exponent), x = law, np.geomspace(compute.min(), target)
    axes.semilogx(x, floor + scale * x**-exponent, color=draw.GREY, ls="--", label="the law")
    axes.plot(compute, losses, "o", label="the family")
    axes.plot([target] * 2, span, "_-", color=draw.GREY, ms=14, label="the forecast's range")
    axes.plot(target, found, "*", ms=12, label="the larger model")
    axes.set(xlabel="FLOPs of the whole run", ylabel="validation loss")
    axes.legend(frameon=False)
    return figure
