import math

import numpy as np

from lessons import trainer as t
from xtrain import ops


def probabilities(scores):
    return np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))


def cross_entropy(logits, targets):
    rows = zip(logits, targets, strict=True)
    return sum(np.logaddexp.reduce(row - row[target]) for row, target in rows) / len(targets)


def mean_loss(logits, targets):
    shares = t.probabilities(logits.data)
    one_hot = np.arange(logits.shape[-1]) == targets[..., None]
    loss = np.logaddexp.reduce(logits.data, -1).mean() - logits.data[one_hot].mean()
    return t.record(loss, [logits], lambda grad: [grad * (shares - one_hot) / targets.size])


def softmax(x):
    y = t.probabilities(x.data)
    slopes = y[..., None] * (np.eye(y.shape[-1], dtype=y.dtype) - y[..., None, :])  # every pair
    return t.record(y, [x], lambda grad: [(slopes @ grad[..., None])[..., 0]])


def attend(q, k, v):
    T, size = q.shape
    rows = [ops.softmax(q[i : i + 1] @ k[: i + 1].T / size**0.5) @ v[: i + 1] for i in range(T)]
    return ops.cat(rows)


def attention(q, k, v):
    scores = t.transpose(k @ t.transpose(q, -2, -1), -2, -1)
    mask = np.float32(-1e9) * ~np.tri(q.shape[-2], dtype=bool)
    return t.softmax(scores * t.Tensor(np.float32(q.shape[-1] ** -0.5)) + t.Tensor(mask)) @ v


def standardize(x):
    centred, n = x.data - x.data.mean(-1, keepdims=True), x.shape[-1]
    variance = x.data.var(-1, keepdims=True) + 1e-5

    def rule(grad):  # one step of the chain rule at a time
        dvariance = -0.5 * (grad * centred).sum(-1, keepdims=True) * variance**-1.5
        dcentred = grad * variance**-0.5 + dvariance * 2 * centred / n
        return [dcentred - dcentred.sum(-1, keepdims=True) / n]

    return t.record(centred * variance**-0.5, [x], rule)


def gelu(x):
    a, c = x.data, 2 * math.sqrt(2 / math.pi)
    gate = 1 / (1 + np.exp(-c * (a + 0.044715 * a**3)))
    slope = gate + a * gate * (1 - gate) * c * (1 + 0.134145 * a**2)
    return t.record(a * gate, [x], lambda grad: [grad * slope])


class Linear:
    def __init__(self, inputs, outputs, rng, std=0.02):
        self.weight = t.Tensor(rng.normal(0, std, (outputs, inputs)).astype(np.float32))

    def __call__(self, x):
        return x @ t.transpose(self.weight, -1, -2)


class LayerNorm(t.LayerNorm):
    def __call__(self, x):
        y, w = t.standardize(x), self.weight
        return t.record(y.data * w.data, [y, w], lambda grad: [grad * w.data, grad * y.data])


class Attention(t.Attention):
    def __call__(self, x):  # a head at a time, picked out by a matrix of zeros and ones
        total = None
        for rows in np.split(np.eye(x.shape[-1], dtype=np.float32), self.heads):
            q, k, v = (part(x) @ t.Tensor(rows.T) for part in (self.q, self.k, self.v))
            y = t.attention(q, k, v) @ t.Tensor(rows)
            total = y if total is None else total + y
        return self.out(total)


class MLP(t.MLP):
    def __call__(self, x):
        for part in self.up, t.gelu, self.down:
            x = part(x)
        return x


def layer(x, attention_norm, attention, mlp_norm, mlp):
    for norm, part in (attention_norm, attention), (mlp_norm, mlp):
        x = part(norm(x)) + x
    return x


class Block(t.Block):
    def __call__(self, x):
        gathered = self.attention(self.attention_norm(x))
        return x + (gathered + self.mlp(self.mlp_norm(x + gathered)))


class GPT(t.GPT):
    def __call__(self, ids):
        places = np.indices(ids.shape)[1]
        x = t.embedding(self.positions, places) + t.embedding(self.tokens.weight, ids)
        for block in [*self.blocks, self.final_norm]:
            x = block(x)
        return x @ t.transpose(self.tokens.weight, 0, 1)


def parameters(part):
    found, waiting = [], [part]
    while waiting:
        item = waiting.pop()
        if isinstance(item, t.Tensor):
            found.append(item)
        else:
            waiting += item if isinstance(item, list) else getattr(item, "__dict__", {}).values()
    return found


_ANSWERS = (
    probabilities,
    cross_entropy,
    mean_loss,
    softmax,
    attend,
    attention,
    standardize,
    gelu,
    Linear,
    LayerNorm,
    Attention,
    MLP,
    layer,
    Block,
    GPT,
    parameters,
)
RIGHT = [(answer.__name__, answer) for answer in _ANSWERS]
