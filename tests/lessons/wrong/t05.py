import numpy as np

from lessons.solutions import t05 as right
from xtrain import ops, tensor


def overflows(logits, targets):
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return -np.log(probabilities[np.arange(len(targets)), targets]).mean()


def every_target(logits, targets):
    return -np.log(np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, targets].mean()


def norms_the_stream(x, attention_norm, attention, mlp_norm, mlp):
    x = attention_norm(x)
    x = mlp_norm(x + attention(x))
    return x + mlp(x)


WRONG = [
    ("cross_entropy", overflows, "exp overflowed"),
    ("cross_entropy", every_target, "every target from every row"),
    ("cross_entropy", lambda x, targets: len(x) * right.cross_entropy(x, targets), "the mean"),
    ("attend", lambda q, k, v: ops.softmax(q @ k.T / q.shape[1] ** 0.5) @ v, "see their future"),
    ("attend", lambda q, k, v: ops.softmax(q @ k.T, causal=True) @ v, "not divided by √size"),
    ("attend", lambda q, k, v: right.attend(k, q, v), "transposed"),
    ("attend", lambda q, k, v: tensor(right.attend(q, k, v).numpy()), "no gradient reaches"),
    ("layer", lambda x, a, b, c, d: d(c(b(a(x)))), "replaces the stream"),
    ("layer", lambda x, a, b, c, d: x + b(a(x)) + d(c(x)), "reads the old stream"),
    ("layer", norms_the_stream, "the stream itself was normed"),
]
