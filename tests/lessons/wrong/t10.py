import numpy as np

from lessons.solutions import t10
from xtrain import ops, tensor


def no_transpose_back(q, k, v, heads):
    _, T, size = q.shape
    weights = ops.softmax(q @ k.transpose(1, 2), scale=size**-0.5, causal=True)
    return (weights @ v).reshape(-1, T, heads * size)


def a_sequence_at_a_time(q, k, v, heads):
    starts = range(0, q.shape[0], heads)
    return ops.cat([t10.attend(*(x[i : i + heads] for x in (q, k, v)), heads) for i in starts])


def only_looks_taped(x, heads):
    return tensor(t10.to_stack(x, heads).numpy(), requires_grad=True)


def asks_the_engine(q, k, v, heads):
    _, T, size = q.shape
    parts = (x.reshape(-1, heads, T, size).transpose(1, 2) for x in (q, k, v))
    return ops.attention(*parts).reshape(-1, T, heads * size)


def one_tall_matrix(q, k, v, heads):
    count, T, size = q.shape
    hidden = tensor(np.where(np.kron(np.eye(count), np.ones((T, T))), 0, -1e9))
    scores = q.reshape(-1, size) @ k.reshape(-1, size).T + hidden
    y = ops.softmax(scores, scale=size**-0.5, causal=True) @ v.reshape(-1, size)
    return y.reshape(-1, heads, T, size).transpose(1, 2).reshape(-1, T, heads * size)


def joins_in_a_loop(q, k, v, heads):
    y = t10.attend(q, k, v, 1)
    return ops.cat([y[head::heads] for head in range(heads)], -1)


WRONG = [
    ("to_stack", lambda x, heads: x.reshape(x.shape[0] * heads, x.shape[1], -1), "reshape alone"),
    ("to_stack", lambda x, heads: t10.to_stack(x, heads).numpy(), "no gradient"),
    ("attend", no_transpose_back, "needs its transpose too"),
    ("attend", lambda q, k, v, heads: t10.attend(q * 2, k, v, heads), "not scaled"),
    ("attend", a_sequence_at_a_time, "4 matmuls and not 2"),
    ("to_stack", only_looks_taped, "no gradient can flow back to x"),
    ("attend", lambda q, k, v, heads: t10.attend(q, k.detach(), v, heads), "back to k"),
    ("attend", asks_the_engine, "Write its two matmuls yourself"),
    ("attend", one_tall_matrix, "one tall matrix"),
    ("attend", joins_in_a_loop, "a loop over heads"),
]
