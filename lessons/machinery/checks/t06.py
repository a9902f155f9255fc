import contextlib
import io
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
from numpy.random import default_rng

from lessons._training import copy_weights, losses, tiny_trainer
from lessons.checks import engine
from lessons.checks.engine import normal
from lessons.judge import compare, require
from xtrain import nn, ops, optim, tensor
from xtrain.config import OptimConfig
from xtrain.data.splits import windows
from xtrain.optim import learning_rate


def check_adamw(adamw):
    w, lr = np.array([1.0, -2.0, 3.0]), 0.1
    gradients = np.array([[0.5, -4, 0], [1, 2, 0], [-3, 1, 0]])  # the last weight is never used
    mean, square = np.zeros((2, 3))
    for t, decay in [(1, 0), (2, 0), (3, 0.5)]:
        g, ages = gradients[t - 1], np.arange(t)[::-1]
        given = f"w = {w.tolist()}, g = {g.tolist()}, t = {t}, lr = {lr} and decay = {decay}"
        with np.errstate(all="ignore"):
            found = adamw(w.copy(), g.copy(), mean, square, t, lr, decay)
        three = isinstance(found, tuple | list) and len(found) == 3
        require(three, f"With {given}, the result is not three arrays.\nHint: w, mean, square.")

        # Each average from its definition, as a weighted sum of all the gradients so far.
        mean, square = 0.1 * 0.9**ages @ gradients[:t], 0.01 * 0.99**ages @ gradients[:t] ** 2
        full_mean, full_square = mean / (1 - 0.9**t), square / (1 - 0.99**t)
        corrected = "the corrected average was returned. Correct a copy, for this step alone"
        causes = {corrected: full_mean}
        if decay:
            causes["the decay was added to the gradient"] = mean + 0.1 * decay * w
        compare(found[1], mean, given, causes, "it is 0.9 * mean + 0.1 * g", "mean")
        causes = {corrected: full_square}
        compare(found[2], square, given, causes, "it is 0.99 * square + 0.01 * g * g", "square")

        kept, step = w * (1 - lr * decay), lr * full_mean / (full_square**0.5 + 1e-8)
        causes = {
            "0 / 0, for a weight with no gradient. Add 1e-8 below the line": lambda w: np.isnan(
                w[2]
            ),
            "the bias correction is missing": kept - lr * mean / (square**0.5 + 1e-8),
            "square needs its bias correction too": kept - lr * full_mean / (square**0.5 + 1e-8),
            "the square root is missing": kept - lr * full_mean / (full_square + 1e-8),
            "the step goes uphill. Subtract it": kept + step,
            "the weight decay is missing": w - step,
            "the decay should be multiplied by lr": w * (1 - decay) - step,
            "the decay came after the step. Shrink w first": (w - step) * (1 - lr * decay),
        }
        compare(found[0], kept - step, given, causes, "each correction has its own beta**t", "w")
    found = adamw(np.zeros(1), np.full(1, 1e-5), np.zeros(1), np.zeros(1), 1, lr, 0)[0]
    hint = "a small gradient should move a weight as far as a large one. Add 1e-8 after the root"
    compare(found, [-lr / 1.001], f"w = 0, g = 1e-5, t = 1 and lr = {lr}", hint=hint, what="w")


def check_schedule(schedule):
    _check_rates(schedule, 1.0, 0.2, 4, 14)
    _check_rates(schedule, 3.0, 0.5, 7, 11)


def _check_rates(schedule, peak, floor, warmup, total):
    config = OptimConfig(lr=peak, min_lr=floor, warmup=warmup, decay_steps=total)
    for step in range(20):
        wave = (1 + np.cos(np.pi * (step - warmup) / (total - warmup))) / 2
        late = (1 + np.cos(np.pi * step / total)) / 2
        if step < warmup:
            causes = {"the first step has a rate of 0. Use step + 1 and warmup + 1": step / warmup}
        elif step <= total:
            causes = {
                "the wave starts at step 0, and should start at step `warmup`": (
                    floor + (peak - floor) * late
                ),
                "the wave falls to 0, and should fall to `floor`": peak * wave,
                "the wave's height is peak - floor": floor + peak * wave,
            }
        else:
            causes = {"past `total` the cosine climbs again. Hold x at 1": lambda lr: lr > floor}
        given = f"step {step}, {peak = }, {floor = }, {warmup = } and {total = }"
        found, hint = schedule(step, peak, floor, warmup, total), "compare with the picture"
        compare(found, learning_rate(config, step), given, causes, hint, "the learning rate")


def check_clip(clip):
    for scale, limit in (1, 1.0), (1, 2.6), (0.01, 1.0):
        shared, given = (
            scale * np.array([3.0, 4.0]),
            f"gradients of length {13 * scale}, {limit = }",
        )
        grads = [shared, scale * np.array([[-10.0], [3], [3], [1]]), shared]
        weights, before = engine.tensors(*grads), np.concatenate(grads, None)
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        hint = "the length is the root of the sum of the squares of all the elements"
        compare(clip(weights, limit), 13 * scale, given, hint=hint, what="the length returned")
        causes = {"a short gradient was stretched. Leave it": before * limit / (13 * scale)}
        hint = "multiply all by one factor, and not in place: two weights may share an array"
        found, factor = np.concatenate([w.grad for w in weights], None), limit / (13 * scale)
        compare(found, before * min(factor, 1), given, causes, hint, "the whole gradient")


def check_AdamW(AdamW):
    engines = nn.Linear(3, 2, std=1)  # a matrix, which decays, and a vector, which does not
    engines.bias.assign([1, -2])
    weights = engine.tensors(*(x.numpy() for x in engines.parameters()))
    mine, theirs = AdamW(weights), optim.AdamW(engines, OptimConfig(clip=0))
    require(list(mine.weights) == weights, "`weights` should be the list that was given.")
    for step, lr in enumerate([0.1, 0.3, 0.2]):
        for weight, reference in zip(weights, engines.parameters(), strict=True):
            weight.grad = normal(*weight.shape, seed=step).astype(np.float32)
            reference.grad = tensor(weight.grad)
        mine.step(lr)
        theirs.set_clock(step, lr)
        theirs.step()
        hint = "count t up once a step, and keep each weight's new mean and square for the next"
        hint = hint if step else "t starts at 1. A matrix has a decay of 0.1, and a vector none"
        for weight, reference in zip(weights, engines.parameters(), strict=True):
            what = f"the weight of shape {weight.shape}"
            compare(weight.data, reference, f"{step + 1} of 3 steps taken", hint=hint, what=what)
    engine.stays_float32(*(weight.data for weight in weights))


def _twins(*settings):
    """xtrain's trainer, a GPT with the same weights, and the batch that xtrain takes at a step."""
    sizes = "model.width=8", "model.context=4", "train.batch=3", "optim.warmup=1"
    theirs = tiny_trainer(*sizes, *settings, text="abracadabra, said the cat. " * 3)
    model = engine.mine.GPT(
        theirs.corpus.tokenizer.vocab_size, 4, 8, 2, 1, np.random.default_rng(0)
    )
    for seed, weight in enumerate(theirs.model.parameters()):  # large, so that clipping is needed
        weight.assign(0.5 * normal(*weight.shape, seed=seed) + (weight.ndim == 1))
    copy_weights(theirs.model, model)
    engine.mine.tape.clear()
    return theirs, model, lambda step: theirs.corpus.train.batch(0, step, 3, 4)


def check_train_step(train_step):
    theirs, model, batches = _twins("optim.lr=0.05")
    optimizer = engine.mine.AdamW(engine.mine.parameters(model))
    hints = [
        "return the loss from before the update, as a float",
        "call backward, and then optimizer.step(lr)",
        "first set each weight's grad to None, and clip to 1.0 between backward and the step",
    ]
    for step, expected in enumerate(losses(theirs, 6)):
        found = train_step(
            model, optimizer, *batches(step), learning_rate(theirs.config.optim, step)
        )
        require(not isinstance(found, engine.mine.Tensor), f"It returned a Tensor: {hints[0]}.")
        given, what = "xtrain's weights and batches", f"the loss of step {step + 1}"
        compare(found, expected, given, hint=hints[min(step, 2)], what=what, tolerance=1e-4)


def check_Tokenizer(Tokenizer):
    for text, characters in ("banana", "abn"), ("Zoë said\n", "\n Zadiosë"):
        tokenizer, given = Tokenizer(text), f"the text {text!r}"
        require(
            list(tokenizer.characters) == list(characters),
            f"With {given}, `characters` is {tokenizer.characters}.\nHint: each one once, sorted, "
            "so that the ids are the same in every run.",
        )
        ids, expected = tokenizer.encode(text[::-1]), [characters.index(x) for x in text[::-1]]
        whole = isinstance(ids, np.ndarray) and ids.dtype.kind in "iu"
        require(whole, "`encode` should return a NumPy array of whole numbers.")
        compare(ids, expected, f"{given}, backwards", hint="an id is a place in `characters`")
        found = tokenizer.decode(expected)
        require(found == text[::-1], f"With {given}, {expected} is decoded as {found!r}.")


def check_batch(batch):
    ids, given = 10 * np.arange(8), "ids 0, 10, ..., 70, size 200 and context 3"
    inputs, targets = batch(ids, 200, 3, np.random.default_rng(0))
    require(np.shape(inputs) == (200, 3), f"With {given}, inputs has shape {np.shape(inputs)}.")
    compare(inputs, inputs[:, :1] + [0, 10, 20], given, hint="a row is a slice", what="inputs")
    hint = "each target is the token after its input"
    compare(targets, inputs + 10, given, hint=hint, what="targets")
    require(
        (starts := sorted(set(inputs[:, 0].tolist()))) == [0, 10, 20, 30, 40],
        f"With {given}, the rows start at {starts}.\nHint: each row draws its own start, and any "
        "that leaves room for context + 1 tokens can come up.",
    )
    same, other = (batch(ids, 200, 3, np.random.default_rng(seed))[0] for seed in (0, 1))
    seeded = np.array_equal(same, inputs) and not np.array_equal(other, inputs)
    require(seeded, "The places should come from `rng`, so that a seed fixes them.")


def check_epoch(epoch):
    ids, given = 10 * np.arange(61), "61 ids and a context of 3"
    rng = default_rng(0)
    epochs = [[int(start) for start in epoch(ids, 3, rng)] for _ in range(30)]
    for starts in epochs:
        expected = range(min(starts, default=0) % 3, 58, 3)
        require(
            sorted(starts) == list(expected),
            f"With {given}, the sorted starts are {sorted(starts)}.\nHint: they are places in "
            "`ids`, `context` apart, and each one that leaves room for context + 1 tokens comes "
            "once.",
        )
    offsets = sorted({min(starts) for starts in epochs})
    require(
        offsets == [0, 1, 2],
        f"With {given}, the offsets of 30 epochs are {offsets}.\nHint: each epoch draws its own "
        "offset, from 0 to context - 1.",
    )
    orders = {tuple(starts) for starts in epochs}
    require(len(orders) == 30, "Some epochs have the same order.\nHint: shuffle, with `rng`.")
    seeded = list(epoch(ids, 3, default_rng(0))) == epochs[0]
    require(seeded, "The offset and the order should come from `rng`, so that a seed fixes them.")


def check_rows_at(rows_at):
    ids, given = 10 * np.arange(8), "ids 0, 10, ..., 70, starts [4, 1] and context 3"
    inputs, targets = rows_at(ids, [4, 1], 3)
    expected = np.array([[40, 50, 60], [10, 20, 30]])
    compare(inputs, expected, given, hint="a row is a slice, from its start on", what="inputs")
    hint = "each target is the token after its input"
    compare(targets, expected + 10, given, hint=hint, what="targets")


def _leaves_no_tape():
    require(not engine.mine.tape, "The tape still holds activations. Call tape.clear().")


class _Watched:
    """A model that objects if the tape still holds its last forward pass."""

    def __init__(self, model):
        self.model, self.logits = model, None

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, ids):
        require(
            not any(result is self.logits for result, *_ in engine.mine.tape),
            "The tape still holds the last forward pass when the next begins, so it grows with "
            "the text. Call tape.clear() inside the loop.",
        )
        self.logits = self.model(ids)
        return self.logits


def check_evaluate(evaluate):
    theirs, model, _ = _twins()
    for length, hint in [
        (9, "a row has context + 1 tokens, and its last is the next row's first"),
        (10, "the last row is short, so weigh each row's loss by its number of targets"),
    ]:
        ids = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3][:length])
        inputs, targets = map(tensor, windows(ids, 4))
        expected = ops.cross_entropy(theirs.model(inputs), targets)
        given = f"{length} ids and a context of 4"
        found = evaluate(_Watched(model), ids)
        compare(found, expected, given, hint=hint, what="the loss", tolerance=1e-4)
        _leaves_no_tape()


def check_train(train):
    settings = "optim.lr=0.005", "optim.min_lr=0.0005", "optim.warmup=2", "train.steps=40"
    (theirs, model, batches), val_ids = _twins(*settings), np.arange(9)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        found = train(model, batches, val_ids, 40, 0.005)
    hint = "make one optimizer before the loop, and give each step its batch and learning rate"
    given = "40 steps on xtrain's weights and batches"
    compare(found, losses(theirs, 40), given, hint=hint, what="the list of losses", tolerance=1e-4)
    expected = engine.mine.evaluate(model, val_ids)
    figures = np.array(re.findall(r"\d+\.\d+", printed.getvalue()), float)
    require(
        any(abs(figures - expected) < 0.006),
        f"After the last step it should print the validation loss, here {expected:.3f}.",
    )


class _Counter:
    """A model whose next token is the sum of those it sees, modulo 5, unless given `logits`."""

    context = 3

    def __init__(self, logits=None):
        self.logits = logits

    def __call__(self, ids):
        fits = np.ndim(ids) == 2 and len(ids) == 1 and np.shape(ids)[1] <= self.context
        require(fits, f"The model was given shape {np.shape(ids)}: (1, T) up to its context, 3.")
        logits = np.eye(5, dtype=np.float32)[np.cumsum(ids, 1) % 5]
        logits[0, -1] = logits[0, -1] if self.logits is None else self.logits
        return engine.mine.record(logits, [], lambda grad: [])


def check_sample(sample):
    def drawn(model, count, temperature, seed=0):
        prompt = np.array([1, 2])
        return np.array(sample(_Watched(model), prompt, count, temperature, default_rng(seed)))

    engine.mine.tape.clear()
    hint = "start from the prompt, show the model the latest ids, and read its last position"
    given = "a model that adds up its last 3 ids modulo 5, the prompt [1, 2] and temperature 0"
    compare(drawn(_Counter(), 6, 0), [1, 2, 3, 1, 1, 0, 2, 3], given, hint=hint)
    _leaves_no_tape()
    model = _Counter([np.log(4), 0, -50, -50, -50])
    for temperature in 1, 0.5, 2:
        share = np.mean(drawn(model, 1000, temperature)[2:] == 0)
        right = 1 / (1 + 4 ** (-1 / temperature))
        require(
            abs(share - right) < 0.05,
            f"With odds of 4 to 1 and temperature {temperature}, the likelier token is {share:.0%} "
            f"of the draws, and should be about {right:.0%}.\nHint: divide the logits by the "
            "temperature, and draw by their probabilities.",
        )
    first, again, other = (drawn(model, 50, 2, seed).tolist() for seed in (0, 0, 1))
    require(first == again != other, "The draws should come from `rng`, so that a seed fixes them.")


def check_main(main):
    first, again, other = (_run_main(main, seed) for seed in (0, 0, 1))
    for name in first:
        require(
            np.array_equal(first[name], again[name]),
            f"Two runs with one seed differ in {name}.\nHint: make one generator from "
            "options.seed, and hand it to everything that draws.",
        )
        require(
            not np.array_equal(first[name], other[name]),
            f"Seeds 0 and 1 agree in {name}.\nHint: the generator's seed is options.seed.",
        )


def _run_main(main, seed):
    """Check one run, and return its random choices."""
    drawn = {}
    sizes = dict(layers=1, heads=2, width=8, context=4, batch=50, steps=20, tokens=7)
    options, calls = SimpleNamespace(**sizes, lr=0.05, temperature=0.5, seed=seed, prompt="ca"), []

    def train(model, batches, val_ids, steps, peak):
        found = len(model.blocks), model.blocks[0].attention.heads, *model.tokens.weight.shape
        right = (*found, model.context, steps, peak) == (1, 2, 6, 8, 4, 20, 0.05)
        require(right, "The sizes, steps or learning rate are not those of the options.")
        given, hint = "a text of 100 characters", "hold out the last tenth"
        compare(val_ids, [3, 4, 5] * 3 + [3], given, hint=hint, what="val_ids")
        first, second, last = np.array(batches(0)), np.array(batches(1)), None
        with contextlib.suppress(ValueError):  # np.stack refuses an empty list
            last = np.array(batches(steps - 1))
        require(first.shape == (2, 50, 4), "A batch has options.batch rows of options.context.")
        require(np.shape(last) == first.shape, "The starts run out: collect more epochs.")
        require(not np.array_equal(first, second), "Every step gets the same batch.")
        require(max(first.max(), second.max()) < 3, "The batches hold some of the validation text.")
        calls.append(model)
        drawn["the weights"], drawn["the batches"] = model.tokens.weight.data.copy(), first
        return [1.0] * steps

    def sample(model, prompt, count, temperature, rng):
        require(calls == [model], "It should train once, and then sample from that model.")
        right = (list(prompt), count, temperature) == ([2, 0], 7, 0.5)
        require(right, "`sample` takes the prompt's ids, options.tokens and options.temperature.")
        drawn["the sample"] = rng.random()
        return [*prompt, 5, 4, 3, 2, 1, 0, 0]

    with (
        mock.patch.multiple(engine.mine, train=train, sample=sample),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        main("abc" * 30 + "xyzxyzxyzx", options)
    require("cazyxcbaa" in printed.getvalue(), "It should print the sample, decoded into text.")
    return drawn


def check_merge(merge):
    cases = [
        ("a b c a b", "a b", "ab c ab", "after a merge, move on by two tokens and not one"),
        ("a b r a", "a b", "ab r a", "the last token has no neighbour, but must be kept"),
        ("a a a b", "a a", "aa a b", "a token can be part of only one merge"),
        ("ab c a bc", "a bc", "ab c abc", "compare the two tokens, and not their joined text"),
        ("a b a b", "a b", "ab ab", "every occurrence is merged, even the one at the very end"),
        ("b a", "a b", "b a", "the order within the pair matters"),
    ]
    for text, pair, expected, hint in cases:
        tokens, pair, expected = text.split(), tuple(pair.split()), expected.split()
        found = merge(list(tokens), pair)
        require(
            found == expected,
            f"With {tokens} and the pair {pair}, the result is {found}, and should be {expected}."
            f"\nHint: {hint}.",
        )
