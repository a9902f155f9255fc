import numpy as np

from lessons.judge import compare, require
from xtrain import Tensor, ops, tensor


def _softmax(x, axis=-1):
    return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


def check_cross_entropy(cross_entropy):
    logits, targets = np.array([[2.0, 1, -1], [0, 3, 1]]), np.array([0, 2])
    given, rows = f"logits {logits.tolist()} and targets {targets.tolist()}", [0, 1]
    each = -np.log(_softmax(logits)[rows, targets])
    causes = {
        "these are the questions' own losses. Return their mean": each,
        "this is the sum over the questions, and it should be the mean": each.sum(),
        "the minus sign is missing": -each.mean(),
        "the logarithm should be the natural one, np.log": each.mean() / np.log(2),
        "the softmax runs down the columns. Each row should add up to 1": -np.log(
            _softmax(logits, 0)[rows, targets]
        ).mean(),
        "the softmax is over the whole matrix. Each row should add up to 1": -np.log(
            _softmax(logits, None)[rows, targets]
        ).mean(),
        "[:, targets] takes every target from every row. Use [np.arange(N), targets]": -np.log(
            _softmax(logits)[:, targets]
        ).mean(),
    }
    hint = "take each row's softmax, pick the target's probability, and average minus the logs"
    compare(cross_entropy(logits.copy(), targets), each.mean(), given, causes, hint, "the loss")
    with np.errstate(all="ignore"):
        found = cross_entropy(logits + [[1000], [0]], targets)
    causes = {"exp overflowed or vanished. Subtract each row's own largest logit": lambda _: True}
    compare(found, each.mean(), f"{given}, but 1000 added to row 0", causes, what="the loss")


def check_attend(attend):
    for length, size in [(3, 3), (5, 4)]:  # square first: there a mistake still gives numbers
        q, k, v = np.random.default_rng(0).standard_normal((3, length, size))
        inputs = [tensor(x, np.float32, requires_grad=True) for x in (q, k, v)]
        found, given = attend(*inputs), f"random q, k and v of shape {q.shape}"
        scores, past = q @ k.T / size**0.5, np.tri(length, dtype=bool)
        future = np.where(past, 0, -np.inf)
        weights = _softmax(scores + future)
        causes = {
            "the mask is missing, so positions see their future": _softmax(scores) @ v,
            "the scores were not divided by √size": _softmax(q @ k.T + future) @ v,
            "the scores were divided by size, and not by its square root": (
                _softmax(q @ k.T / size + future) @ v
            ),
            "transposed: row i holds query i's scores, so they are q @ k.T": (
                _softmax(scores.T + future) @ v
            ),
            "the softmax runs down the columns. Each row should add up to 1": (
                _softmax(scores + future, 0) @ v
            ),
            "these are the weights. Use them to average the values": weights,
            "the mask came after the softmax, or was multiplied in. Add it to the scores": (
                lambda found: not np.isfinite(found).all()
            ),
        }
        hint = "scores, scale, mask, softmax, values: in that order"
        compare(found, weights @ v, given, causes, hint)
        if isinstance(found, Tensor) and found.edge:
            found.sum().backward()
        require(
            all(x.grad is not None for x in inputs),
            f"With {given}, the values are right, but no gradient reaches q, k and v.\nLikely "
            "cause: a detour through NumPy, which the tape cannot follow.",
        )


def check_layer(layer):
    x = tensor([1.0, 2.0, 3.0])
    first, attention, second, mlp = (
        (lambda x: x / 2),
        ops.tanh,
        (lambda x: x - 1),
        (lambda x: x * x),
    )
    middle = x + attention(first(x))
    after, normed = first(x + attention(x)), second(first(x) + attention(first(x)))
    causes = {
        "a part replaces the stream. Its result should be added to it": (
            mlp(second(attention(first(x))))
        ),
        "the MLP's result replaces the stream. It should be added to it": mlp(second(middle)),
        "the MLP reads the old stream, without what attention added": middle + mlp(second(x)),
        "the MLP's result was added to the old stream, so attention's is lost": (
            x + mlp(second(middle))
        ),
        "the norms sit on the stream. They belong on the branches, before each part": (
            second(after + mlp(after))
        ),
        "the stream itself was normed. Only the copy that a part reads is": normed + mlp(normed),
    }
    given, hint = "x = [1, 2, 3] and four simple functions", "each line is x + part(norm(x))"
    found = layer(x, first, attention, second, mlp)
    compare(found, middle + mlp(second(middle)), given, causes, hint)
