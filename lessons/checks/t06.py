import numpy as np

from lessons.judge import compare, require
from xtrain.config import OptimConfig
from xtrain.optim import learning_rate


def check_adamw(adamw):
    w, lr = np.array([1.0, -2.0, 3.0]), 0.1
    gradients = np.array([[0.5, -4, 0], [1, 2, 0], [-3, 1, 0]])  # the last weight is never used
    mean, square = np.zeros((2, 3))
    for t, decay in [(1, 0), (2, 0), (3, 0.5)]:
        g, ages = gradients[t - 1], np.arange(t)[::-1]
        given = f"w = {w.tolist()}, g = {g.tolist()}, t = {t}, lr = {lr} and decay = {decay}"
        with np.errstate(all="ignore"):
            found = adamw(w.copy(), g.copy(), mean, square, t, lr, decay)
        three = isinstance(found, tuple | list) and len(found) == 3
        require(three, f"With {given}, the result is not three arrays.\nHint: w, mean, square.")

        # Each average from its definition, as a weighted sum of all the gradients so far.
        mean, square = 0.1 * 0.9**ages @ gradients[:t], 0.01 * 0.99**ages @ gradients[:t] ** 2
        full_mean, full_square = mean / (1 - 0.9**t), square / (1 - 0.99**t)
        corrected = "the corrected average was returned. Correct a copy, for this step alone"
        causes = {corrected: full_mean}
        if decay:
            causes["the decay was added to the gradient"] = mean + 0.1 * decay * w
        compare(found[1], mean, given, causes, "it is 0.9 * mean + 0.1 * g", "mean")
        causes = {corrected: full_square}
        compare(found[2], square, given, causes, "it is 0.99 * square + 0.01 * g * g", "square")

        kept, step = w * (1 - lr * decay), lr * full_mean / (full_square**0.5 + 1e-8)
        causes = {
            "0 / 0, for a weight with no gradient. Add 1e-8 below the line": lambda w: np.isnan(
                w[2]
            ),
            "the bias correction is missing": kept - lr * mean / (square**0.5 + 1e-8),
            "square needs its bias correction too": kept - lr * full_mean / (square**0.5 + 1e-8),
            "the square root is missing": kept - lr * full_mean / (full_square + 1e-8),
            "the step goes uphill. Subtract it": kept + step,
            "the weight decay is missing": w - step,
            "the decay should be multiplied by lr": w * (1 - decay) - step,
            "the decay came after the step. Shrink w first": (w - step) * (1 - lr * decay),
        }
        compare(found[0], kept - step, given, causes, "each correction has its own beta**t", "w")


def check_schedule(schedule):
    peak, floor, warmup, total = 1.0, 0.2, 4, 14
    config = OptimConfig(lr=peak, min_lr=floor, warmup=warmup, decay_steps=total)
    for step in range(20):
        wave = (1 + np.cos(np.pi * (step - warmup) / (total - warmup))) / 2
        late = (1 + np.cos(np.pi * step / total)) / 2
        if step < warmup:
            causes = {"the first step has a rate of 0. Use step + 1 and warmup + 1": step / warmup}
        elif step <= total:
            causes = {
                "the wave starts at step 0, and should start at step `warmup`": (
                    floor + (peak - floor) * late
                ),
                "the wave falls to 0, and should fall to `floor`": peak * wave,
                "the wave's height is peak - floor": floor + peak * wave,
            }
        else:
            causes = {"past `total` the cosine climbs again. Hold x at 1": lambda lr: lr > floor}
        given = f"step {step}, {peak = }, {floor = }, {warmup = } and {total = }"
        found, hint = schedule(step, peak, floor, warmup, total), "compare with the picture"
        compare(found, learning_rate(config, step), given, causes, hint, "the rate")


def check_merge(merge):
    cases = [
        ("a b c a b", "a b", "ab c ab", "after a merge, move on by two tokens and not one"),
        ("a b r a", "a b", "ab r a", "the last token has no neighbour, but must be kept"),
        ("a a a b", "a a", "aa a b", "a token can be part of only one merge"),
        ("ab c a bc", "a bc", "ab c abc", "compare the two tokens, and not their joined text"),
        ("b a", "a b", "b a", "the order within the pair matters"),
    ]
    for text, pair, expected, hint in cases:
        tokens, pair, expected = text.split(), tuple(pair.split()), expected.split()
        found = merge(list(tokens), pair)
        require(
            found == expected,
            f"With {tokens} and the pair {pair}, the result is {found}, and should be {expected}."
            f"\nHint: {hint}.",
        )
