from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from lessons import draw


def estimates(found: Mapping[str, Sequence[float]], exact: float) -> Figure:
    figure, axes = draw.chart()
    bins = np.histogram_bin_edges(np.concatenate(list(found.values())), 40)
    for label, values in found.items():
        axes.hist(values, bins, label=label, alpha=0.7)
    axes.axvline(exact, color=draw.INK, ls=":", label="the true slope")
    axes.set(xlabel="estimated slope of the mean reward, for the best reply's logit")
    axes.set(ylabel="batches")
    axes.legend(frameon=False)
    return figure


def group() -> Figure:
    figure, axes = draw.canvas(24, 6.6, inches=0.38)
    replies, rewards = ["729", "279", "729", "297"], np.array([0, 1, 0, 0])
    advantages = (rewards - rewards.mean()) / rewards.std()
    for x, title in [
        (2, "prompt"),
        (7, "a group of replies"),
        (11.6, "reward"),
        (15.4, "advantage"),
    ]:
        draw.text(axes, x, 0.5, title)
    draw.box(axes, 2, 3.7, "729=")
    for i, (reply, reward) in enumerate(zip(replies, rewards, strict=True)):
        y, fill = 1.75 + 1.3 * i, draw.GREEN if reward else draw.RED
        draw.arrow(axes, (3.6, 3.7), (5.4, y))
        draw.cells(axes, 5.5, y - 0.5, list(reply), draw.BLUE)
        draw.arrow(axes, (8.7, y), (10.6, y))
        draw.box(axes, 11.6, y, str(reward), size=(1.6, 1))
        draw.arrow(axes, (12.6, y), (14.1, y))
        draw.box(axes, 15.4, y, f"{advantages[i]:+.2f}", fill, (2.2, 1))
        words = f"make its tokens {'more' if reward else 'less'} likely"
        draw.text(axes, 17, y, words, color=draw.GREY, ha="left")
    return figure


def clipping(clip: float) -> Figure:
    figure, columns = draw.chart(2, width=8, height=2.8)
    ratio = np.linspace(0.5, 1.5, 101)
    for axes, advantage in zip(columns, (1, -1), strict=True):
        gain = np.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage)
        axes.plot(ratio, ratio * advantage, color=draw.GREY, ls=":", label="not clipped")
        axes.plot(ratio, gain, label="the gain")
        axes.plot(1, advantage, "o", color=draw.INK, label="where a round starts")
        axes.set(xlabel="ratio", title=f"advantage {advantage:+}")
        axes.set_xticks([0.5, 1 - clip, 1, 1 + clip, 1.5])
    columns[0].legend(frameon=False)
    return figure


def hacking(runs: Mapping[str, np.ndarray]) -> Figure:
    """Each run has a row for each round: its mean reward, and the share of right replies."""
    figure, columns = draw.chart(2, width=8)
    for i, title in enumerate(["What we paid for", "What we wanted"]):
        for label, rounds in runs.items():
            columns[i].plot(range(1, len(rounds) + 1), rounds[:, i], label=label)
        columns[i].set(xlabel="round", ylabel=["mean reward", "share right"][i], title=title)
    columns[0].legend(frameon=False)
    return figure


def preferences(history: np.ndarray) -> Figure:
    """A row is a step, the accuracy, and the chosen and the rejected replies' log-probability."""
    figure, (likelihood, accuracy) = draw.chart(2, width=8)
    steps = history[:, 0]
    likelihood.plot(steps, history[:, 2], "o-", ms=3, label="chosen")
    likelihood.plot(steps, history[:, 3], "o-", ms=3, label="rejected")
    likelihood.set(xlabel="step", ylabel="mean log-probability")
    likelihood.legend(frameon=False)
    accuracy.plot(steps, history[:, 1], "o-", ms=3, color=draw.INK)
    accuracy.set(xlabel="step", ylabel="held-out accuracy", ylim=(0, 1))
    return figure
