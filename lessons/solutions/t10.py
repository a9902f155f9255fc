from xtrain import ops


def to_stack(x, heads):
    B, T, C = x.shape
    x = x.reshape(B, T, heads, C // heads).transpose(1, 2)  # (B, heads, T, size)
    return x.reshape(B * heads, T, C // heads)


def attend(q, k, v, heads):
    _, T, size = q.shape
    weights = ops.softmax(q @ k.transpose(1, 2), scale=size**-0.5, causal=True)
    y = (weights @ v).reshape(-1, heads, T, size)  # (B, heads, T, size)
    return y.transpose(1, 2).reshape(-1, T, heads * size)
