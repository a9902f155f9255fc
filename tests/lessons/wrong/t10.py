from lessons.solutions import t10
from xtrain import ops


def no_transpose_back(q, k, v, heads):
    _, T, size = q.shape
    weights = ops.softmax(q @ k.transpose(1, 2), scale=size**-0.5, causal=True)
    return (weights @ v).reshape(-1, T, heads * size)


def a_sequence_at_a_time(q, k, v, heads):
    starts = range(0, q.shape[0], heads)
    return ops.cat([t10.attend(*(x[i : i + heads] for x in (q, k, v)), heads) for i in starts])


WRONG = [
    ("to_stack", lambda x, heads: x.reshape(x.shape[0] * heads, x.shape[1], -1), "reshape alone"),
    ("to_stack", lambda x, heads: t10.to_stack(x, heads).numpy(), "no gradient"),
    ("attend", no_transpose_back, "needs its transpose too"),
    ("attend", lambda q, k, v, heads: t10.attend(q * 2, k, v, heads), "not scaled"),
    ("attend", a_sequence_at_a_time, "4 products and not 2"),
]
