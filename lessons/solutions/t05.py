import numpy as np

import xtrain
from xtrain import ops


def cross_entropy(logits, targets):
    logits = logits - logits.max(1, keepdims=True)  # so that no exp is above 1
    right = logits[np.arange(len(targets)), targets]
    return (np.log(np.exp(logits).sum(1)) - right).mean()  # -log(exp(right) / total)


def attend(q, k, v):
    T, size = q.shape
    future = xtrain.tensor(np.triu(np.full((T, T), -np.inf), 1))
    weights = ops.softmax(q @ k.T / size**0.5 + future)
    return weights @ v


def layer(x, attention_norm, attention, mlp_norm, mlp):
    x = x + attention(attention_norm(x))
    return x + mlp(mlp_norm(x))
