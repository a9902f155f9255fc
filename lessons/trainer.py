"""A whole GPT trainer, from the tape to the sampled text. It needs NumPy and nothing else.

    python lessons/trainer.py    # learns from Shakespeare, a 1 MB download, and then writes some
    python lessons/trainer.py notes.txt --steps 500 --prompt Today

From the same weights and batches it has xtrain's losses. In lessons 4 to 7 you write it yourself.
In the shapes, B counts sequences, T positions, C the model's width and V its vocabulary.
"""

import argparse
import math
import urllib.request
from pathlib import Path

import numpy as np

# ---- Lesson 4. Autograd: each op computes its result, and notes how a gradient goes back ----

tape = []  # (result, inputs, rule) for each op that has run, the latest last
product = np.matmul  # every matrix product goes through this name, which lesson 7 replaces


class Tensor:
    """An array, and the loss's slope in each of its elements."""

    def __init__(self, data):
        self.data = data
        self.shape = data.shape
        self.grad = None

    def __add__(self, other):
        return add(self, other)

    def __mul__(self, other):
        return mul(self, other)

    def __matmul__(self, other):
        return matmul(self, other)


def record(data, inputs, rule):
    """An op's result. `rule` turns the result's gradient into a gradient for each input."""
    result = Tensor(data)
    tape.append((result, inputs, rule))
    return result


def unbroadcast(grad, shape):
    """An input that was broadcast was used many times, and gets the sum over its uses."""
    if grad.shape == shape:
        return grad
    missing = tuple(range(grad.ndim - len(shape)))
    stretched = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return grad.sum(missing).sum(stretched, keepdims=True)


def backward(loss):
    """Empty the tape, latest first: by a result's turn, all its uses have added their part."""
    loss.grad = np.ones_like(loss.data)
    while tape:
        result, inputs, rule = tape.pop()
        if result.grad is None:  # the loss does not depend on it
            continue
        for x, grad in zip(inputs, rule(result.grad), strict=True):
            grad = unbroadcast(grad, x.shape)
            x.grad = grad if x.grad is None else x.grad + grad  # not +=: arrays are shared


def add(a, b):
    return record(a.data + b.data, [a, b], lambda grad: [grad, grad])


def mul(a, b):
    return record(a.data * b.data, [a, b], lambda grad: [grad * b.data, grad * a.data])


def matmul(a, b):
    """Two matrices, or stacks of them: one product forward, and two back."""

    def rule(grad):
        da = product(grad, b.data.swapaxes(-1, -2))
        db = product(a.data.swapaxes(-1, -2), grad)
        return [da, db]

    return record(product(a.data, b.data), [a, b], rule)


def reshape(x, shape):
    return record(x.data.reshape(shape), [x], lambda grad: [grad.reshape(x.shape)])


def transpose(x, i, j):
    return record(x.data.swapaxes(i, j), [x], lambda grad: [grad.swapaxes(i, j)])


def embedding(table, ids):
    """The table's row for each id."""

    def rule(grad):
        dtable = np.zeros_like(table.data)
        np.add.at(dtable, ids, grad)  # dtable[ids] += grad would count a repeated id once
        return [dtable]

    return record(table.data[ids], [table], rule)


# ---- Lesson 5. The transformer: four more ops, and a model that the tape differentiates ----


def probabilities(scores):
    """The softmax of a plain array, along its last axis."""
    powers = np.exp(scores - scores.max(-1, keepdims=True))  # so that none is above 1
    return powers / powers.sum(-1, keepdims=True)


def cross_entropy(logits, targets):
    """The mean surprise at the right tokens, for plain arrays (N, V) and (N,)."""
    logits = logits - logits.max(1, keepdims=True)
    right = logits[np.arange(len(targets)), targets]
    return (np.log(np.exp(logits).sum(1)) - right).mean()  # -log(exp(right) / total)


def mean_loss(logits, targets):
    """Cross-entropy as an op, for logits (B, T, V) and an array of targets (B, T)."""
    rows = logits.data.reshape(-1, logits.shape[-1])
    targets = targets.reshape(-1)

    def rule(grad):
        slopes = probabilities(rows)
        slopes[np.arange(len(targets)), targets] -= 1  # what it said, less what was so
        return [slopes.reshape(logits.shape) * grad / len(targets)]

    return record(cross_entropy(rows, targets), [logits], rule)


def softmax(x):
    y = probabilities(x.data)

    def rule(grad):
        average = (grad * y).sum(-1, keepdims=True)  # what one share gains, the others lose
        return [y * (grad - average)]

    return record(y, [x], rule)


def attention(q, k, v):
    """For (..., T, size): each position's weighted average of the values up to its own."""
    T, size = q.shape[-2:]
    scale = Tensor(np.float32(size**-0.5))
    future = Tensor(np.triu(np.full((T, T), -np.inf, np.float32), 1))
    scores = (q * scale) @ transpose(k, -1, -2)  # (..., T, T)
    return softmax(scores + future) @ v


def standardize(x):
    """Each row less its mean, over its standard deviation."""
    centred = x.data - x.data.mean(-1, keepdims=True)
    deviation = np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    y = centred / deviation

    def rule(grad):
        shift = grad.mean(-1, keepdims=True)  # neither shifting a row nor stretching it changes y
        stretch = y * (grad * y).mean(-1, keepdims=True)
        return [(grad - shift - stretch) / deviation]

    return record(y, [x], rule)


def gelu(x):
    """x times a gate, which opens smoothly as x passes 0."""
    c, square = math.sqrt(2 / math.pi), x.data * x.data
    tanh = np.tanh(c * x.data * (1 + 0.044715 * square))
    gate = (1 + tanh) / 2

    def rule(grad):
        gate_slope = (1 - tanh * tanh) * (c / 2) * (1 + 3 * 0.044715 * square)
        return [grad * (gate + x.data * gate_slope)]

    return record(x.data * gate, [x], rule)


class Linear:
    def __init__(self, inputs, outputs, rng, std=0.02):
        self.weight = Tensor(std * rng.standard_normal((outputs, inputs), np.float32))

    def __call__(self, x):
        rows = reshape(x, (-1, x.shape[-1]))  # one large product is quicker than a stack of them
        y = rows @ transpose(self.weight, 0, 1)
        return reshape(y, (*x.shape[:-1], -1))


class LayerNorm:
    def __init__(self, width):
        self.weight = Tensor(np.ones(width, np.float32))

    def __call__(self, x):
        return standardize(x) * self.weight


class Attention:
    def __init__(self, width, heads, rng, std):
        self.heads = heads
        self.q = Linear(width, width, rng)
        self.k = Linear(width, width, rng)
        self.v = Linear(width, width, rng)
        self.out = Linear(width, width, rng, std)

    def __call__(self, x):
        B, T, C = x.shape

        def by_head(y):
            y = reshape(y, (B, T, self.heads, C // self.heads))
            return transpose(y, 1, 2)  # (B, heads, T, size)

        y = attention(by_head(self.q(x)), by_head(self.k(x)), by_head(self.v(x)))
        y = reshape(transpose(y, 1, 2), (B, T, C))  # the heads' results, end to end
        return self.out(y)


class MLP:
    def __init__(self, width, rng, std):
        self.up = Linear(width, 4 * width, rng)
        self.down = Linear(4 * width, width, rng, std)

    def __call__(self, x):
        return self.down(gelu(self.up(x)))


def layer(x, attention_norm, attention, mlp_norm, mlp):
    """Each part reads a normed copy of the residual stream, and adds to the stream itself."""
    x = x + attention(attention_norm(x))
    return x + mlp(mlp_norm(x))


class Block:
    def __init__(self, width, heads, rng, std):
        self.attention_norm = LayerNorm(width)
        self.attention = Attention(width, heads, rng, std)
        self.mlp_norm = LayerNorm(width)
        self.mlp = MLP(width, rng, std)

    def __call__(self, x):
        return layer(x, self.attention_norm, self.attention, self.mlp_norm, self.mlp)


class GPT:
    def __init__(self, vocab, context, width, heads, layers, rng):
        std = 0.02 / math.sqrt(2 * layers)  # for each of the branches that add to the stream
        self.context = context
        self.tokens = Linear(width, vocab, rng)  # a row for each token, used at both ends
        self.positions = Tensor(0.02 * rng.standard_normal((context, width), np.float32))
        self.blocks = [Block(width, heads, rng, std) for _ in range(layers)]
        self.final_norm = LayerNorm(width)

    def __call__(self, ids):
        places = np.arange(ids.shape[1])
        x = embedding(self.tokens.weight, ids) + embedding(self.positions, places)  # (B, T, C)
        for block in self.blocks:
            x = block(x)
        return self.tokens(self.final_norm(x))  # the logits, (B, T, V)


def parameters(part):
    """Every Tensor that a part of the model holds, however deep."""
    if isinstance(part, Tensor):
        return [part]
    if isinstance(part, list):
        return [weight for item in part for weight in parameters(item)]
    if hasattr(part, "__dict__"):
        return parameters(list(vars(part).values()))
    return []


# ---- Lesson 6. Training: the optimizer, the text, the loop, and writing ----


def adamw(w, g, mean, square, t, lr, decay):
    """Step t, from 1: along the gradient's running mean, over its running root mean square."""
    mean = 0.9 * mean + 0.1 * g
    square = 0.99 * square + 0.01 * g * g
    corrected_mean = mean / (1 - 0.9**t)  # both began at 0, and are too small at first
    corrected_square = square / (1 - 0.99**t)
    step = lr * corrected_mean / (np.sqrt(corrected_square) + 1e-8)
    return w * (1 - lr * decay) - step, mean, square


def schedule(step, peak, floor, warmup, total):
    """The learning rate: a straight climb, and then half a cosine wave down."""
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    done = min((step - warmup) / (total - warmup), 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2


def clip(weights, limit):
    """Shorten the gradients, taken as one long vector, to `limit`. Return the length before."""
    norm = math.sqrt(sum((w.grad * w.grad).sum() for w in weights))
    if norm > limit:
        for w in weights:
            w.grad = w.grad * (limit / norm)
    return norm


class AdamW:
    def __init__(self, weights):
        self.weights = weights
        self.means = [np.zeros_like(w.data) for w in weights]
        self.squares = [np.zeros_like(w.data) for w in weights]
        self.t = 0

    def step(self, lr):
        self.t += 1
        for w, mean, square in zip(self.weights, self.means, self.squares, strict=True):
            decay = 0.1 if w.data.ndim > 1 else 0  # a norm's weights should stay near 1
            w.data[:], mean[:], square[:] = adamw(w.data, w.grad, mean, square, self.t, lr, decay)


def train_step(model, optimizer, inputs, targets, lr):
    for w in optimizer.weights:
        w.grad = None  # or backward would add to the last step's
    loss = mean_loss(model(inputs), targets)
    backward(loss)
    clip(optimizer.weights, 1.0)
    optimizer.step(lr)
    return float(loss.data)


class Tokenizer:
    """One token for each character that the text holds."""

    def __init__(self, text):
        self.characters = sorted(set(text))
        self.ids = {character: i for i, character in enumerate(self.characters)}

    def encode(self, text):
        return np.array([self.ids[character] for character in text])

    def decode(self, ids):
        return "".join(self.characters[i] for i in ids)


def epoch(ids, context, rng):
    """The starts of consecutive rows, from a random offset on, in a shuffled order."""
    offset = rng.integers(context)  # so that the next epoch cuts the text in other places
    return rng.permutation(np.arange(offset, len(ids) - context, context))


def rows_at(ids, starts, context):
    """Inputs and targets, both (len(starts), context)."""
    rows = np.stack([ids[start : start + context + 1] for start in starts])
    return rows[:, :-1], rows[:, 1:]


def evaluate(model, ids):
    """The mean loss over every token but the first, read a context at a time."""
    total = 0.0
    for start in range(0, len(ids) - 1, model.context):
        row = ids[start : start + model.context + 1]
        loss = mean_loss(model(row[None, :-1]), row[None, 1:])
        total += float(loss.data) * (len(row) - 1)  # the last row may be short
        tape.clear()  # no backward follows, and the tape holds every activation
    return total / (len(ids) - 1)


def train(model, batches, val_ids, steps, peak):
    """`batches(step)` gives inputs and targets. Return the loss of each step."""
    optimizer = AdamW(parameters(model))
    losses = []
    for step in range(steps):
        inputs, targets = batches(step)
        lr = schedule(step, peak, peak / 10, steps // 20, steps)
        losses.append(train_step(model, optimizer, inputs, targets, lr))
        if len(losses) % 100 == 0:
            print(f"step {len(losses)}: loss {np.mean(losses[-100:]):.3f}", flush=True)
        if len(losses) % 1000 == 0 or len(losses) == steps:
            print(f"validation loss {evaluate(model, val_ids):.3f}", flush=True)
    return losses


def sample(model, prompt, count, temperature, rng):
    """The prompt's ids and `count` more, each drawn by the last position's probabilities."""
    ids = list(prompt)
    for _ in range(count):
        recent = np.array([ids[-model.context :]])
        logits = model(recent).data[0, -1]
        tape.clear()
        if temperature == 0:
            ids.append(logits.argmax())
        else:
            ids.append(rng.choice(len(logits), p=probabilities(logits / temperature)))
    return ids


# ---- Lesson 7. To hand the products to a kernel, or to cuBLAS: product = stacked(gemm) ----


def stacked(gemm):
    """What np.matmul does, from a gemm(a, b, c) that fills one matrix c with a @ b."""

    def product(a, b):
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a = np.broadcast_to(a, stack + a.shape[-2:])
        b = np.broadcast_to(b, stack + b.shape[-2:])
        c = np.empty((*stack, a.shape[-2], b.shape[-1]), a.dtype)
        for index in np.ndindex(stack):
            gemm(a[index], b[index], c[index])
        return c

    return product


# ---- The command ----


def main(text, options):
    rng = np.random.default_rng(options.seed)
    tokenizer = Tokenizer(text)
    ids = tokenizer.encode(text)
    cut = len(ids) * 9 // 10
    seen, val_ids = ids[:cut], ids[cut:]
    vocab = len(tokenizer.characters)
    model = GPT(vocab, options.context, options.width, options.heads, options.layers, rng)
    print(f"{sum(w.data.size for w in parameters(model)):,} parameters")

    starts = []  # of every row of the run, one epoch after another
    while len(starts) < options.steps * options.batch:
        starts.extend(epoch(seen, options.context, rng))

    def batches(step):
        first = step * options.batch
        return rows_at(seen, starts[first : first + options.batch], options.context)

    train(model, batches, val_ids, options.steps, options.lr)
    prompt = tokenizer.encode(options.prompt)
    written = sample(model, prompt, options.tokens, options.temperature, rng)
    print(tokenizer.decode(written))


SHAKESPEARE = (  # collected for Andrej Karpathy's char-rnn
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)


def command_line():
    """The text and the options. The defaults take a few minutes on a laptop."""
    sizes = dict(layers=2, heads=4, width=128, context=64, batch=12, steps=2000, tokens=400)
    parser = argparse.ArgumentParser(description="Train a small GPT, and let it write.")
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: Shakespeare)")
    for name, default in (sizes | dict(lr=0.003, temperature=0.8, seed=0, prompt="")).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=repr(default))
    options = parser.parse_args()
    if min(vars(options)[name] for name in sizes) < 1 or options.width % options.heads:
        parser.error("every size must be at least 1, and --width a multiple of --heads")
    path = options.file or Path(__file__).with_name("shakespeare.txt")
    try:
        if not options.file and not path.exists():
            path.write_bytes(urllib.request.urlopen(SHAKESPEARE, timeout=60).read())
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.file or SHAKESPEARE}: {error}")
    options.prompt = options.prompt or text[:1]
    if len(text) < 20 + 2 * options.context:
        parser.error(f"{path} is too short for a context of {options.context}")
    if unknown := set(options.prompt) - set(text):
        parser.error(f"the prompt has characters that are not in the text: {sorted(unknown)}")
    return text, options


if __name__ == "__main__":
    main(*command_line())
