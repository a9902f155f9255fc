import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Wedge

from lessons import draw

_AROUND = np.linspace(0, 2 * np.pi, 200)
_CIRCLE = np.array([np.cos(_AROUND), np.sin(_AROUND)])


def arrows(pairs: list[tuple[int, int]], degrees: float) -> Figure:
    """A query and a key that both began by pointing right, at each pair of positions."""
    figure, panels = draw.chart(len(pairs), width=8, height=2.8)
    for axes, (query, key) in zip(panels, pairs, strict=True):
        axes.plot(*_CIRCLE, color=draw.GREY, lw=0.6)
        axes.add_patch(Wedge((0, 0), 0.45, key * degrees, query * degrees, fc=draw.GREEN))
        for name, position, color in [("q", query, draw.COLORS[0]), ("k", key, draw.COLORS[1])]:
            angle = np.radians(position * degrees)
            tip = np.array([np.cos(angle), np.sin(angle)])
            draw.arrow(axes, (0, 0), tip, color)
            draw.text(axes, *tip * [1.35, 1.18], f"{name} at {position}", color=color)
        gap = (query - key) * degrees
        draw.text(axes, 0, -0.4, f"{gap}° apart\nscore {np.cos(np.radians(gap)):.2f}")
        axes.set(xlim=(-1.2, 1.7), ylim=(-1.05, 1.35), aspect="equal")
        axes.set_axis_off()
    return figure


def ellipses(matrix: np.ndarray) -> Figure:
    figure, panels = draw.chart(3, width=8, height=2.4)
    left, _, right = np.linalg.svd(matrix)
    maps = {"inputs": np.eye(2), "after the gradient": matrix, "orthogonalized": left @ right}
    for axes, (title, each) in zip(panels, maps.items(), strict=True):
        axes.fill(*each @ _CIRCLE, fc=draw.PAPER, ec=draw.GREY)
        for direction, color in zip(right, draw.COLORS, strict=False):
            tip = each @ -direction
            length = np.linalg.norm(tip)
            draw.arrow(axes, (0, 0), tip, color)
            draw.text(axes, *tip * (1 + 0.4 / length), f"{length:.2g}", color=color)
        axes.set(xlim=(-3, 3), ylim=(-2.3, 2.3), aspect="equal")
        axes.set_title(title, size=10)
        axes.set_axis_off()
    return figure


def scores(runs: dict[str, dict[int, float]]) -> Figure:
    figure, axes = draw.chart()
    for label, run in runs.items():
        axes.plot(list(run), list(run.values()), "o-", ms=4, label=label)
    axes.set(xlabel="step", ylabel="validation loss")
    axes.legend(frameon=False)
    return figure


_ABLATED = {
    "gpt2": "all of it: GPT-2 with AdamW",
    "adamw": "Muon",
    "no_embedding_lr": "the embeddings' learning rate",
    "no_lr_decay": "the learning rate's decay",
    "no_value_embeddings": "value embeddings",
    "no_window": "the sliding window",
    "no_qk_norm": "QK-norm",
    "no_zero_init": "zero initialisation",
    "gelu": "ReLU² (GELU instead)",
    "no_soft_cap": "the soft cap",
    "no_x0_mixing": "mixing in x0",
}


def ablations(rows: list[dict]) -> Figure:
    """How much each ablation raises the validation loss, beside the spread between seeds."""
    by_case = {row["case"]: row for row in rows}
    whole = by_case["recipe"]
    figure, axes = draw.chart(width=8, height=4)
    for place, case in enumerate(_ABLATED):
        rises = np.subtract(by_case[case]["seeds"], whole["bits_per_byte"])
        axes.barh(place, rises.mean(), color=draw.COLORS[0], alpha=0.6)
        axes.plot(rises, [place] * len(rises), ".", color="black", ms=4)
        axes.text(max(rises) + 0.004, place, f"{rises.mean():z.3f}", va="center")
    own = np.subtract(whole["seeds"], whole["bits_per_byte"])
    axes.axvspan(own.min(), own.max(), color=draw.GREY, alpha=0.3, lw=0)
    axes.set_yticks(range(len(_ABLATED)), [f"without {name}" for name in _ABLATED.values()])
    axes.invert_yaxis()
    axes.set(xlim=(-0.01, 0.39), xlabel=f"rise in bits per byte, from {whole['bits_per_byte']:.3f}")
    return figure
