"""Random programs of ops. A seed gives the same program however it is run."""

import contextlib
import copy
import operator

import numpy as np

import xtrain
from xtrain import backend, nn, no_grad, ops, tensor

UNARY = [
    ops.tanh,
    ops.sigmoid,
    ops.gelu,
    lambda x: ops.relu(x) ** 2,
    lambda x: ops.exp(-x * x),
    lambda x: ops.log(x * x + 1),
    lambda x: ops.sqrt(x * x + 1),
    lambda x: 0.5 - x / 3,
    lambda x: ops.where(x > 0, x, 0.1 * x),
    lambda x: x.detach(),
    lambda x: x.to(xtrain.float32),
    lambda x: ops.dropout(x, 0.25),
    lambda x: x - x.mean(-1, keepdim=True) * 0.5,
    lambda x: x * ((x * x).mean(-1, keepdim=True) + 1) ** -0.5,
    lambda x: x.sum(0, keepdim=True) * 0.5,
    lambda x: x.mean(-1, keepdim=True),
    ops.softmax,
    ops.sin,
    ops.cos,
    ops.silu,
    ops.softplus,
    ops.log_softmax,
    lambda x: ops.abs(x - 0.37),
    lambda x: ops.rsqrt(x * x + 1),
    lambda x: x.clamp(-0.71, 1.13),
    lambda x: 2 ** ops.tanh(x),
    lambda x: x.masked_fill((x > 0.31) & ~(x > 0.93), -1),
    lambda x: x.logsumexp(-1, keepdim=True),
    lambda x: ops.tanh(x.var(-1, keepdim=True, correction=0)),
    lambda x: ops.tril(x) if x.ndim > 1 else ops.tanh(x.cumsum(0)),
    lambda x: ops.rms_norm(x, eps=0.1),
    lambda x: ops.stack([x, x * x], -1).mean(-1),
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b,
    lambda a, b: a * ops.tanh(b),
    lambda a, b: a / (b * b + 1),
    lambda a, b: ops.maximum(a, b + 0.23),
    lambda a, b: ops.minimum(a - 0.19, b),
    lambda a, b: a.clamp(b - 0.41, b + 0.59),
    lambda a, b: (a * a + 1) ** ops.tanh(b),
]


class Program:
    def __init__(self, seed, length):
        self.rng, self.leaves, self.seen, self.aliases = np.random.default_rng(seed), [], [], []
        xtrain.manual_seed(seed)
        shape = self.pick([(2, 3, 8), (2, 3, 4, 8), (5, 12), (16,), (1, 1, 6), (3, 2, 40)])
        self.held = [self.leaf(shape) * 1.5, self.leaf(shape)]
        moves = [self.unary, self.binary, self.broadcast, self.norm, self.linear, self.view] * 2
        moves += [self.unary, self.binary, self.join, self.rotate, self.attend, self.loss]
        moves += [self.write, self.write, self.look, self.forget, self.forget]
        moves += [self.in_place, self.assign_slice, self.integers, self.masked, self.shift]
        for _ in range(length):
            move, quiet = self.pick(moves), self.rng.random() < 0.06
            with no_grad() if quiet else contextlib.nullcontext():
                self.held += move(self.recent()) or []

    def results(self):
        """What was looked at on the way, the values still held, and every leaf's gradient."""
        used = [x for x in self.held if self.rng.random() < 0.6] + self.held[-1:]
        total = sum((x * tensor(self.noise(x.shape))).sum() for x in used)
        if total.requires_grad:
            total.backward()
        grads = [np.zeros(p.shape) if p.grad is None else p.grad.numpy() for p in self.leaves]
        return [*self.seen, *(x.numpy() for x in self.held), *grads]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def recent(self):
        return self.pick(self.held[-2:] if self.rng.random() < 0.7 else self.held)

    def noise(self, shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def leaf(self, shape, scale=1.0):
        self.leaves.append(nn.Parameter(scale * self.noise(shape)))
        self.leaves[-1].requires_grad = self.rng.random() < 0.9
        return self.leaves[-1]

    def like(self, x):
        return self.pick([y for y in self.held if y.shape == x.shape])

    def unary(self, x):
        return [self.pick(UNARY)(x)]

    def binary(self, x):
        return [self.pick(BINARY)(x, self.like(x))]

    def broadcast(self, x):
        shape = [n if self.rng.random() < 0.5 else 1 for n in x.shape]
        other = self.leaf(tuple(shape[self.rng.integers(len(shape) + 1) :]))
        other = other if self.rng.random() < 0.6 else 1 + ops.sigmoid(other)
        return [self.pick(BINARY)(*[x, other][:: self.pick([1, -1])])]

    def norm(self, x):
        weight, bias = self.leaf(x.shape[-1:]), self.leaf(x.shape[-1:])
        if self.rng.random() < 0.5:
            return [ops.rms_norm(x, weight, 0.1)]
        total = (x + ops.dropout(self.like(x), self.pick([0, 0.25]))).to(x.dtype)
        return [total, ops.layer_norm(total, weight, bias, 0.1)]

    def linear(self, x, width=0):
        width = width or self.pick([x.shape[-1], 8, 5])
        weight = self.leaf((width, x.shape[-1]), x.shape[-1] ** -0.5)
        return [ops.linear(x, weight, self.leaf((width,)) if self.rng.random() < 0.5 else None)]

    def view(self, x):
        axis, kind = int(self.rng.integers(x.ndim)), self.rng.integers(5)
        size, before = x.shape[axis], (slice(None),) * axis
        if kind == 0:
            return [x.reshape(self.pick([(-1, x.shape[-1]), (x.shape[0], -1), (*x.shape, 1)]))]
        if kind == 1:
            return [x.transpose(axis, -1)]
        if kind == 2 and x.ndim > 1:
            return [x[(*before, int(self.rng.integers(size)))]]
        at = self.pick([size // 2, int(self.rng.integers(size))])
        return list(ops.split(x, [at, size - at], axis)) if at else [x[(*before, slice(1))]]

    def shift(self, x):
        axis = int(self.rng.integers(x.ndim))
        length = int(self.rng.integers(x.shape[axis])) + 1
        starts = self.rng.integers(x.shape[axis] - length + 1, size=3)
        first, second, third = (x.narrow(axis, int(start), length) for start in starts)
        return [self.pick(BINARY)(first, second), self.pick(UNARY)(third)]

    def join(self, x):
        other = self.like(x).to(x.dtype)
        return [ops.cat([x, other], int(self.rng.integers(x.ndim)))] * int(np.prod(x.shape) < 500)

    def rotate(self, x):
        if x.ndim == 4 and x.shape[3] % 2 == 0:
            angles = self.noise((x.shape[1], x.shape[3] // 2))
            return [ops.rotate(x, tensor(np.cos(angles)), tensor(np.sin(angles)))]

    def attend(self, x):
        if x.ndim == 4:
            parts = [x, self.like(x).to(x.dtype), self.like(x).to(x.dtype)]
            return [ops.attention(*ops.cat(parts, 2).chunk(3, 2))]

    def loss(self, x):
        [logits] = self.linear(x, 8)
        for _ in range(self.rng.integers(3)):
            [logits] = self.pick([self.unary, self.broadcast])(logits)
        targets = tensor(self.rng.integers(-1, min(6, logits.shape[-1]), logits.shape[:-1]))
        loss = ops.cross_entropy(logits, targets, vocab=min(6, logits.shape[-1]))
        return [logits, loss.reshape(1)][self.rng.integers(2) :]

    def write(self, x):
        leaf, way = self.pick(self.leaves), self.rng.integers(4)
        values = self.noise(leaf.shape) * 0.5
        if way == 0:
            leaf.assign(values)
        elif way == 1:
            backend.elementwise(lambda x: x * 0.5, leaf.array, out=leaf.array)
        elif way == 2:
            leaf.data = backend.array(values)
        elif isinstance(array := leaf.data, np.ndarray):
            array[...] = values
        else:
            backend.write(array, values)

    def ids(self, shape, below):
        """By way of a hash whose products need all 64 bits."""
        seeds = tensor(self.rng.integers(0, 50_000, shape))
        return ((seeds * 2_654_435_761_987 ^ seeds >> 3) // 7) % below

    def integers(self, x):
        axis, kind = int(self.rng.integers(x.ndim)), self.rng.integers(3)
        size = x.shape[axis]
        if kind == 0:  # half of them count from the end
            return [x[(*[slice(None)] * axis, self.ids((size,), 2 * size) - size)]]
        if kind == 1:
            return [x * (self.ids(x.shape[-1:], 3) - 1) / 2]
        return [x + (self.ids(x.shape, 5) > 1).sum(-1, keepdim=True) / x.shape[-1]]

    def masked(self, x):
        mask, kind = self.ids(x.shape, 3) == 0, self.rng.integers(3)
        if kind == 0:
            return [ops.where(mask ^ (self.like(x) > 0.43), x, 0.5 * self.like(x))]
        if kind == 1:
            return [x * ~mask + (mask & (x < -0.29))]
        self.seen.append(x[mask | (self.ids(x.shape, 1) == 0)].numpy())

    def in_place(self, x):
        if self.rng.random() < 0.5:
            x = x * 0.5  # which nothing else refers to
        change = self.pick([operator.iadd, operator.isub, operator.imul, xtrain.Tensor.copy_])
        other = ops.tanh(self.like(x)) if self.rng.random() < 0.7 else 0.75
        return self.unless_refused(lambda: [change(x, other)])

    def assign_slice(self, x):
        axis = int(self.rng.integers(x.ndim))
        size, before = x.shape[axis], (slice(None),) * axis
        start, distinct = int(self.rng.integers(size)), tensor(self.rng.permutation(size)[:2])
        key = (*before, self.pick([start, slice(start, None, 2), distinct, self.ids(size, 2) > 0]))
        if self.rng.random() < 0.2:
            return self.unless_refused(lambda: x.__setitem__(key, 0.25))
        return self.unless_refused(lambda: x.__setitem__(key, ops.tanh(self.like(x))[key]))

    def unless_refused(self, write):
        """A parameter is written to only under `no_grad`, with fusion or without."""
        try:
            return write()
        except RuntimeError as error:
            assert "no_grad" in str(error)
            self.seen.append(np.zeros(7))

    def look(self, x):
        self.seen.append((copy.deepcopy(x.detach()) if self.rng.random() < 0.3 else x).numpy())

    def forget(self, x):
        if len(self.held) > 2:
            del self.held[self.rng.integers(len(self.held) - 1)]
