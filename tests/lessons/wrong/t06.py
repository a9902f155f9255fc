import numpy as np

from lessons.solutions import t06 as right
from tests.lessons.wrong.slips import slip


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
    ("batch", lambda ids, *rest: right.batch(ids[:-1], *rest), "can come up"),
    ("batch", lambda *rest: right.batch(*rest[:3], np.random.default_rng(0)), "a seed fixes them"),
    slip("evaluate", "    tape.clear()", "tape.clear()", "inside the loop"),
    slip("sample", "tape.clear()", "tape.clear() if _ == count - 1 else None", "inside the loop"),
    slip("main", "options.seed", "", "one seed differ in the weights"),
    slip("main", "options.seed", "0", "agree in the weights"),
    slip("main", "seen, options.context, rng", "seen, 4, np.random.default_rng()", "the batches"),
    slip("main", "temperature, rng", "temperature, np.random.default_rng(0)", "the sample"),
    ("adamw", uncorrected, "the bias correction is missing"),
    ("adamw", keeps_the_correction, "the corrected average was returned"),
    ("adamw", decays_the_gradient, "added to the gradient"),
    ("adamw", no_epsilon, "Add 1e-8"),
    ("schedule", keeps_waving, "climbs again"),
    ("schedule", lambda step, peak, _, *rest: right.schedule(step, peak, 0, *rest), "falls to 0"),
    ("merge", loses_the_last, "the last token"),
    slip("adamw", "(corrected_square) + 1e-8", "(corrected_square + 1e-8)", "after the root"),
    slip("schedule", "(total - warmup)", "10", "the learning rate"),
    slip("clip", "norm > limit", "True", "was stretched"),
    slip("clip", "w.grad = w.grad * (limit / norm)", "w.grad *= limit / norm", "not in place"),
    slip("clip", "w.grad * (limit / norm)", "np.clip(w.grad, -limit, limit)", "one factor"),
    slip("AdamW", "0.1 if w.data.ndim > 1 else 0", "0.1", "a vector none"),
    slip("AdamW", "mean[:], square[:]", "mean, square", "keep each weight's new mean"),
    slip("train_step", "w.grad = None", "pass", "grad to None"),
    slip("train_step", "clip(optimizer.weights, 1.0)", "", "clip to 1.0"),
    slip("Tokenizer", "sorted(set(text))", "list(dict.fromkeys(text))", "sorted"),
    slip("epoch", "len(ids) - context,", "len(ids) - context - 1,", "leaves room"),
    slip("epoch", "len(ids) - context,", "len(ids),", "leaves room"),
    slip("epoch", "rng.integers(context)", "0", "its own offset"),
    slip("epoch", "rng.permutation", "list", "same order"),
    slip("epoch", "rng.permutation", "np.random.permutation", "a seed fixes them"),
    slip("rows_at", "rows[:, 1:]", "rows[:, :-1]", "the token after"),
    slip("evaluate", "(len(row) - 1)", "model.context", "last row is short"),
    slip("evaluate", "tape.clear()", "", "still holds"),
    slip(
        "train",
        "schedule(step, peak, peak / 10, steps // 20, steps)",
        "peak",
        "batch and learning rate",
    ),
    slip("train", "evaluate(model, val_ids)", "losses[-1]", "validation loss"),
    slip("sample", "ids[-model.context :]", "ids[: model.context]", "the latest ids"),
    slip("sample", "ids[-model.context :]", "ids", "up to its context"),
    slip("sample", "logits / temperature", "logits * temperature", "divide the logits"),
    slip("sample", "temperature == 0", "True", "100% of the draws"),
    slip("main", "(seen,", "(ids,", "some of the validation text"),
    slip("main", "options.steps * options.batch", "2 * options.batch", "more epochs"),
]
