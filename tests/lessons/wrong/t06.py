import numpy as np

from lessons.solutions import t06 as right


def uncorrected(w, g, mean, square, t, lr, decay):
    return right.adamw(w, g, mean, square, np.inf, lr, decay)


def keeps_the_correction(w, g, mean, square, t, lr, decay):
    w, mean, square = right.adamw(w, g, mean, square, t, lr, decay)
    return w, mean / (1 - 0.9**t), square / (1 - 0.99**t)


def decays_the_gradient(w, g, mean, square, t, lr, decay):
    return right.adamw(w, g + decay * w, mean, square, t, lr, 0)


def no_epsilon(w, g, mean, square, t, lr, decay):
    _, mean, square = right.adamw(w, g, mean, square, t, lr, decay)
    return w - lr * mean / (1 - 0.9**t) / np.sqrt(square / (1 - 0.99**t)), mean, square


def keeps_waving(step, peak, floor, warmup, total):
    return right.schedule(min(step, 2 * total - step), peak, floor, warmup, total)


def loses_the_last(tokens, pair):
    merged, i = [], 0
    while i < len(tokens) - 1:
        taken = 2 if (tokens[i], tokens[i + 1]) == pair else 1
        merged.append("".join(tokens[i : i + taken]))
        i += taken
    return merged


WRONG = [
    ("adamw", uncorrected, "the bias correction is missing"),
    ("adamw", keeps_the_correction, "the corrected average was returned"),
    ("adamw", decays_the_gradient, "added to the gradient"),
    ("adamw", no_epsilon, "Add 1e-8"),
    ("schedule", keeps_waving, "climbs again"),
    ("schedule", lambda step, peak, _, *rest: right.schedule(step, peak, 0, *rest), "falls to 0"),
    ("merge", loses_the_last, "the last token"),
]
