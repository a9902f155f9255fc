import numpy as np

from lessons import trainer as t


def adamw(w, g, mean, square, t, lr, decay):
    mean, square = mean + 0.1 * (g - mean), square + 0.01 * (g * g - square)
    root = (1 - 0.99**t) ** 0.5
    w -= lr * decay * w + lr * root / (1 - 0.9**t) * mean / (square**0.5 + 1e-8 * root)
    return w, mean, square


def schedule(step, peak, floor, warmup, total):
    angle = np.interp(step, [warmup, total], [0, np.pi / 2])
    return min(peak * (step + 1) / (warmup + 1), peak - (peak - floor) * np.sin(angle) ** 2)


def clip(weights, limit):
    norm = np.linalg.norm(np.concatenate([w.grad.ravel() for w in weights]))
    for w in weights:
        w.grad = w.grad / max(1, (norm + 1e-6) / limit)
    return norm


class AdamW:
    def __init__(self, weights):
        self.weights, self.state = weights, dict.fromkeys(weights, (0, 0, 1))

    def step(self, lr):
        for w, (mean, square, count) in self.state.items():
            decay = 0.1 * (len(w.shape) == 2)
            w.data, mean, square = t.adamw(w.data, w.grad, mean, square, count, lr, decay)
            self.state[w] = mean, square, count + 1


def train_step(model, optimizer, inputs, targets, lr):
    t.backward(loss := t.mean_loss(model(inputs), targets))
    t.clip(t.parameters(model), 1)
    optimizer.step(lr)
    for w in optimizer.weights:  # afterwards, and with zeros
        w.grad = np.zeros_like(w.data)
    return loss.data.item()


class Tokenizer:
    def __init__(self, text):
        self.characters = "".join(sorted(set(text)))

    def encode(self, text):
        return np.searchsorted(list(map(ord, self.characters)), list(map(ord, text)))

    def decode(self, ids):
        return "".join(np.array(list(self.characters))[ids])


def epoch(ids, context, rng):
    starts = list(range(rng.choice(context), len(ids) - context, context))
    rng.shuffle(starts)
    return starts


def batch(ids, size, context, rng):
    return rows_at(ids, rng.choice(len(ids) - context, size), context)


def rows_at(ids, starts, context):
    places = np.add.outer(starts, np.arange(context))
    return ids[places], ids[places + 1]


def evaluate(model, ids):
    rows = np.split(ids[:-1], range(model.context, len(ids) - 1, model.context))
    logits = []
    for row in rows:
        t.tape.clear()
        logits.extend(model(row[None]).data[0])
    t.tape.clear()
    return t.cross_entropy(np.array(logits), ids[1:])


def train(model, batches, val_ids, steps, peak):
    optimizer = t.AdamW(t.parameters(model))
    rates = [t.schedule(step, peak, 0.1 * peak, steps // 20, steps) for step in range(steps)]
    found = [t.train_step(model, optimizer, *batches(i), lr) for i, lr in enumerate(rates)]
    print("validation:", t.evaluate(model, val_ids))
    return found


def sample(model, prompt, count, temperature, rng):
    ids = np.array(prompt)
    while len(ids) < len(prompt) + count:  # the largest noisy logit is a fair draw
        logits = model(ids[None, -model.context :]).data[0, -1]
        ids = np.append(ids, np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
        t.tape.clear()
    return ids


def main(text, options):
    o, tokenizer, rng = options, t.Tokenizer(text), np.random.default_rng(options.seed)
    seen, val_ids = np.split(tokenizer.encode(text), [int(0.9 * len(text))])
    model = t.GPT(len(set(text)), o.context, o.width, o.heads, o.layers, rng)
    starts = np.concatenate([t.epoch(seen, o.context, rng) for _ in range(o.steps * o.batch)])
    batches = [
        t.rows_at(seen, x, o.context) for x in np.split(starts[: o.steps * o.batch], o.steps)
    ]
    t.train(model, batches.__getitem__, val_ids, peak=o.lr, steps=o.steps)
    ids = t.sample(model, tokenizer.encode(o.prompt), o.tokens, o.temperature, rng=rng)
    print("It writes:", tokenizer.decode(ids))


def merge(tokens, pair):
    merged, fresh = [], False
    for token in tokens:
        fresh = not fresh and merged[-1:] + [token] == list(pair)
        merged.append(merged.pop() + token if fresh else token)
    return merged


_ANSWERS = (
    adamw,
    schedule,
    clip,
    AdamW,
    train_step,
    Tokenizer,
    epoch,
    batch,
    rows_at,
    evaluate,
    train,
    sample,
    main,
    merge,
)
RIGHT = [(answer.__name__, answer) for answer in _ANSWERS]
