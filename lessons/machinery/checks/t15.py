import numpy as np

from lessons.checks.conduct import compare_gradients
from lessons.judge import compare, require
from xtrain import tensor


def check_line_up(line_up):
    longer = [5, 11, 1, 5, 3, 1, 1, 10, 5, 3, 11, 2, 5, 1]
    for chosen, experts in [([2, 0, 2, 1, 0], 3), ([2, 2, 0, 2, 0, 0], 4), (longer, 12)]:
        given, chosen = f"chosen = {chosen} and {experts} experts", np.array(chosen)
        found, tokens = line_up(chosen.copy(), experts), np.arange(len(chosen))
        require(
            isinstance(found, tuple | list) and len(found) == 3,
            "line_up must return three things: order, counts and back.",
        )
        order, counts, back = found
        for name, x in [("order", order), ("counts", counts), ("back", back)]:
            require(
                isinstance(x, np.ndarray) and x.dtype.kind in "iu",
                f"With {given}, {name} is {x!r}, and should be a NumPy array of integers.",
            )
        require(
            np.array_equal(np.sort(order), tokens),
            f"With {given}, order is {order.tolist()}, and should hold each token's number once.\n"
            "Likely cause: np.sort gives the sorted values, and np.argsort where they came from.",
        )
        causes = {"order and back have changed places": chosen[np.argsort(np.argsort(chosen))]}
        hint = "order[row] is the token that goes in that row"
        compare(chosen[order], np.sort(chosen), given, causes, hint, "chosen[order]")

        causes = {
            "an idle last expert was left out: see bincount's `minlength`": np.bincount(chosen),
            "the experts with no tokens were left out": np.unique(chosen, return_counts=True)[1],
        }
        expected = (chosen[:, None] == np.arange(experts)).sum(0)
        compare(counts, expected, given, causes, "count each expert's tokens", "counts")

        causes = {"that is `order` again, and shuffling twice does not unshuffle": order}
        compare(back, np.argsort(order), given, causes, "back[order[row]] must be row", "back")


def check_imbalance(imbalance):
    _check_imbalance(imbalance, [[7, 2, 1], [5, 1, 4], [6, 3, 1], [2, 7, 1]])
    _check_imbalance(imbalance, [[1, 9], [4, 6], [8, 2], [3, 7], [1, 9]])


def _check_imbalance(imbalance, tenths):
    p = np.array(tenths) / 10
    tokens, experts = p.shape
    counts = np.bincount(p.argmax(1), minlength=experts)
    given, load = f"probabilities = {p.tolist()} and counts = {counts.tolist()}", counts / tokens
    found = imbalance(probabilities := tensor(p, requires_grad=True), counts)
    right = experts * load @ p.mean(0)
    causes = {
        "it was not multiplied by the number of experts; or it is a mean over them": right
        / experts,
        "it grows with the number of tokens. A load is a count over the sum of the counts, and "
        "the probabilities are averaged over the tokens": right * tokens,
        "only the loads were used, and they have no slope": experts * load @ load,
        "the experts' terms were not summed": experts * load * p.mean(0),
    }
    if getattr(found, "shape", None) in [(1,), (1, 1)]:
        found = found.sum()
    hint = "average over axis 0, the tokens, and take both sizes from the arguments"
    compare(found, right, given, causes, hint)
    inputs = {"the probabilities": probabilities}
    compare_gradients(found, inputs, lambda p: experts * load @ p.mean(0), given)
