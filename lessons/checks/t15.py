import numpy as np

from lessons.judge import compare, require
from xtrain import Tensor, tensor


def check_line_up(line_up):
    for chosen, experts in [([2, 0, 2, 1, 0], 3), ([2, 2, 0, 2, 0, 0], 4)]:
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
    p = np.array([[0.7, 0.2, 0.1], [0.5, 0.1, 0.4], [0.6, 0.3, 0.1], [0.2, 0.7, 0.1]])
    counts, load = np.array([3, 1, 0]), np.array([0.75, 0.25, 0])
    given = f"probabilities = {p.tolist()} and counts = {counts.tolist()}"
    found = imbalance(probabilities := tensor(p, requires_grad=True), counts)
    right = 3 * load @ p.mean(0)
    causes = {
        "it was not multiplied by the number of experts; or it is a mean over them": right / 3,
        "it grows with the number of tokens. A load is a count over the sum of the counts, and "
        "the probabilities are averaged over the tokens": right * len(p),
        "only the loads were used, and they have no slope": 3 * load @ load,
        "the experts' terms were not summed": 3 * load * p.mean(0),
    }
    compare(found, right, given, causes, "average over axis 0, the tokens")
    require(
        isinstance(found, Tensor) and found.requires_grad,
        "The value is right, but no gradient can flow back through it to the router.\n"
        "Likely cause: the probabilities went through NumPy. Use the Tensor's own methods.",
    )
    found.backward()
    expected = np.broadcast_to(3 * load / len(p), p.shape)
    compare(probabilities.grad, expected, given, hint="the load is a constant", what="the gradient")
