from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from lessons import draw
from xtrain.config import OptimConfig
from xtrain.optim import learning_rate


def valley(paths: Mapping[str, np.ndarray]) -> Figure:
    figure, axes = draw.chart(width=8, height=3.7)
    a, b = np.meshgrid(np.linspace(-1.1, 0.25, 80), np.linspace(-0.24, 0.24, 80))
    axes.contour(a, b, np.hypot(a, 10 * b), 8, colors="#d0d4d9", linewidths=0.8)
    for label, path in paths.items():
        axes.plot(*path.T, "o-", ms=3, lw=1, label=label)
    axes.plot(0, 0, "*", color=draw.INK, ms=11, label="the bottom")
    axes.set(xlabel="a, the gentle direction", ylabel="b, the steep one", aspect="equal")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def schedule(peak: float, floor: float, warmup: int, total: int) -> Figure:
    config = OptimConfig(lr=peak, min_lr=floor, warmup=warmup, decay_steps=total)
    figure, axes = draw.chart(height=2.3)
    axes.plot([learning_rate(config, step) for step in range(total * 6 // 5)])
    axes.set_xticks([0, warmup, total], ["0", "warmup", "total"])
    axes.set_yticks([0, floor, peak], ["0", "floor", "peak"])
    axes.set(xlabel="step", ylabel="learning rate", xlim=(0, None), ylim=(0, None))
    axes.grid(color=draw.PAPER)
    return figure
