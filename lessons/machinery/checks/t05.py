import numpy as np

import xtrain
from lessons._training import copy_weights, paired_weights
from lessons.checks import engine
from lessons.checks.engine import normal, same_op
from lessons.judge import compare, require
from xtrain import Tensor, nn, ops, tensor
from xtrain.config import ModelConfig
from xtrain.models.gpt2 import GPT2

_HIDDEN = "arithmetic on .data is hidden from the tape. Use your ops"
_OVERFLOW = "exp overflowed or vanished. Subtract each row's own largest score"
_UNDERFLOW = (
    "the target's probability rounds to 0, and an epsilon only hides that. Never form it: "
    "-log(exp(right) / total) is log(total) - right"
)


def _softmax(x, axis=-1):
    return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


def _attention(q, k, v):
    return ops.softmax(q @ k.transpose(-1, -2), scale=q.shape[-1] ** -0.5, causal=True) @ v


def check_probabilities(probabilities):
    for shape in (3, 3), (4,), (2, 2, 2), (2, 3, 4):
        scores, given = normal(*shape), f"scores of shape {shape}"
        causes = {
            "the whole array adds up to 1, and each row should": _softmax(scores, None),
            "the softmax runs along the first axis, and not the last": _softmax(scores, 0),
        }
        hint = "work along axis -1, with keepdims=True"
        compare(probabilities(mine := scores.copy()), _softmax(scores), given, causes, hint)
        require(np.array_equal(mine, scores), "The scores were changed in place.")
    far = np.array([[2000, 1999, -3000], [-9000, -2000, -2001], [0, -np.inf, 1]])
    with np.errstate(all="ignore"):
        compare(probabilities(far.copy()), _softmax(far), f"scores {far.tolist()}", hint=_OVERFLOW)
    engine.stays_float32(probabilities(scores.astype(np.float32)))


def check_cross_entropy(cross_entropy):
    logits, targets = np.array([[2.0, 1, -1], [0, 3, 1]]), np.array([0, 2])
    given, rows = f"logits {logits.tolist()} and targets {targets.tolist()}", [0, 1]
    each = -np.log(_softmax(logits)[rows, targets])
    causes = {
        "these are the questions' own losses. Return their mean": each,
        "this is the sum over the questions, and it should be the mean": each.sum(),
        "the minus sign is missing": -each.mean(),
        "the logarithm should be the natural one, np.log": each.mean() / np.log(2),
        "the softmax runs down the columns. Each row should add up to 1": -np.log(
            _softmax(logits, 0)[rows, targets]
        ).mean(),
        "the softmax is over the whole matrix. Each row should add up to 1": -np.log(
            _softmax(logits, None)[rows, targets]
        ).mean(),
        "[:, targets] takes every target from every row. Use [np.arange(N), targets]": -np.log(
            _softmax(logits)[:, targets]
        ).mean(),
    }
    hint = "take each row's softmax, pick the target's probability, and average minus the logs"
    compare(cross_entropy(logits.copy(), targets), each.mean(), given, causes, hint, "the loss")
    with np.errstate(all="ignore"):
        found = cross_entropy(logits + [[1000], [0]], targets)
    causes = {"exp overflowed or vanished. Subtract each row's own largest logit": lambda _: True}
    compare(found, each.mean(), f"{given}, but 1000 added to row 0", causes, what="the loss")
    for shift in range(3):  # only the largest logit will do, wherever in the row it stands
        far, target = np.roll([[2000.0, 1999, -3000]], shift), np.array([(1 + shift) % 3])
        with np.errstate(all="ignore"):
            found = cross_entropy(far.copy(), target)
        given = f"logits {far.tolist()} and targets {target.tolist()}"
        compare(found, np.log(1 + np.e), given, causes, what="the loss")
    for gap, dtype in (120, np.float32), (5000, np.float64):  # sure, and wrong
        far, given = np.array([[gap, 0]], dtype), f"{dtype.__name__} logits [[{gap}, 0]]"
        with np.errstate(all="ignore"):
            found = cross_entropy(far, np.array([1]))
        compare(found, gap, f"{given} and targets [1]", hint=_UNDERFLOW, what="the loss")


def check_mean_loss(mean_loss):
    logits, targets = normal(2, 3, 4), np.array([[0, 3, 3], [1, 2, 0]])
    slopes = _softmax(logits) - np.eye(4)[targets]

    def causes(grad):
        return {
            "the loss is a mean, so divide by the number of questions, B * T": slopes * grad,
            "there are B * T questions, and not B": slopes * grad / 2,
            "the chain rule multiplies by `grad`, even if that is usually 1": slopes / 6,
            "1 should be taken off at each target": _softmax(logits) * grad / 6,
        }

    same_op(
        lambda x: mean_loss(x, targets),
        lambda x: ops.cross_entropy(x, tensor(targets)),
        [logits],
        f"logits of shape (2, 3, 4) and targets {targets.tolist()}",
        hint="make the logits (B * T, V) and the targets (B * T,), and call cross_entropy",
        back_causes=causes,
    )
    same_op(
        lambda x: mean_loss(x, targets),
        lambda x: ops.cross_entropy(x, tensor(targets)),
        [1000 * logits],
        "logits in the thousands",
        hint=f"call cross_entropy. Otherwise {_UNDERFLOW}",
    )


def check_softmax(softmax):
    for shape in (3, 3), (2, 3, 4):
        x, given = normal(*shape), f"scores of shape {shape}"

        def causes(grad, x=x):
            y = _softmax(x)
            alone = "a score moves every share of its row, and not just its own"
            plain = "the average of grad should be weighted by y"
            return {alone: grad * y * (1 - y), plain: y * (grad - grad.mean(-1, keepdims=True))}

        hint = "the sum runs along the last axis, with keepdims=True"
        same_op(softmax, ops.softmax, [x], given, back_causes=causes, back_hint=hint)
    same_op(softmax, ops.softmax, [1000 * x], "scores in the thousands", hint=_OVERFLOW)


def check_attend(attend):
    for length, size in [(3, 3), (5, 4)]:  # square first: there a mistake still gives numbers
        q, k, v = np.random.default_rng(0).standard_normal((3, length, size))
        inputs = [tensor(x, np.float32, requires_grad=True) for x in (q, k, v)]
        found, given = attend(*inputs), f"random q, k and v of shape {q.shape}"
        scores, past = q @ k.T / size**0.5, np.tri(length, dtype=bool)
        future = np.where(past, 0, -np.inf)
        weights = _softmax(scores + future)
        causes = {
            "the mask is missing, so positions see their future": _softmax(scores) @ v,
            "the scores were not divided by √size": _softmax(q @ k.T + future) @ v,
            "the scores were divided by size, and not by its square root": (
                _softmax(q @ k.T / size + future) @ v
            ),
            "transposed: row i holds query i's scores, so they are q @ k.T": (
                _softmax(scores.T + future) @ v
            ),
            "the softmax runs down the columns. Each row should add up to 1": (
                _softmax(scores + future, 0) @ v
            ),
            "these are the weights. Use them to average the values": weights,
            "the mask came after the softmax, or was multiplied in. Add it to the scores": (
                lambda found: not np.isfinite(found).all()
            ),
        }
        hint = "scores, scale, mask, softmax, values: in that order"
        compare(found, weights @ v, given, causes, hint)
        if isinstance(found, Tensor) and found.edge:
            found.sum().backward()
        require(
            all(x.grad is not None for x in inputs),
            f"With {given}, the values are right, but no gradient reaches q, k and v.\nLikely "
            "cause: a detour through NumPy, which the tape cannot follow.",
        )
        references = [tensor(x, np.float32, requires_grad=True) for x in (q, k, v)]
        _attention(*references).sum().backward()
        hint = "a part of it went through NumPy, which the tape cannot follow"
        for name, x, reference in zip("qkv", inputs, references, strict=True):
            compare(x.grad, reference.grad, given, hint=hint, what=f"the gradient of {name}")


def check_attention(attention):
    for shape in (3, 3), (2, 3, 5, 4):
        q, k, v = (normal(*shape, seed=seed) for seed in range(3))
        scores, size = q @ k.swapaxes(-1, -2), shape[-1]
        future = np.where(np.tri(shape[-2], dtype=bool), 0, -np.inf)
        causes = {
            "the mask is missing, so positions see their future": _softmax(scores / size**0.5) @ v,
            "the scores were not divided by √size": _softmax(scores + future) @ v,
        }
        hint = "as in `attend`, with T and size from the last two axes"
        given = f"q, k and v of shape {shape}"
        same_op(attention, _attention, [q, k, v], given, causes, hint, back_hint=_HIDDEN)


def check_standardize(standardize):
    for scale in 1, 0.003:  # in a row that hardly varies, the 1e-5 matters
        x = scale * normal(2, 3, 4) + 1
        centred, deviation = x - x.mean(-1, keepdims=True), (x.var(-1)[..., None] + 1e-5) ** 0.5
        causes = {
            "the mean was not taken off": x / deviation,
            "this divides by the variance, and not by its root": centred / deviation**2,
        }

        def back_causes(grad, deviation=deviation):
            return {
                "the mean and the deviation depend on x too": grad / deviation,
                "the deviation depends on x too": (grad - grad.mean(-1)[..., None]) / deviation,
            }

        hint = "work along the last axis, and add 1e-5 to the variance, under the root"
        given = f"rows of 4 numbers that vary by about {scale}"
        same_op(standardize, ops.layer_norm, [x], given, causes, hint, back_causes)


def check_gelu(gelu):
    x = np.linspace(-4, 4, 8)
    gate = ops.gelu(tensor(x)).numpy() / x

    def causes(grad):
        return {"the gate depends on x too, and that is a second road": grad * gate}

    hint = "the gate's slope has two factors: tanh's, and that of what is inside it"
    same_op(gelu, ops.gelu, [x], "8 numbers from -4 to 4", back_causes=causes, back_hint=hint)


def _starts_at(weight, std, what):
    """Random weights are normal, and of the right size."""
    values, rms = engine.data(weight, what), float(np.sqrt(np.mean(weight.data**2)))
    require(
        0.85 < rms / std < 1.15 and abs(values.mean()) < std / 4,
        f"The weights of {what} start with mean {values.mean():.2g} and typical size {rms:.2g}, "
        f"and should start with 0 and {std:.2g}.",
    )
    engine.stays_float32(values)


def _starts_from_rng(make):
    """A seed fixes every matrix of `make(rng)`, and no two of them are alike."""

    def matrices(seed):
        weights = engine.mine.parameters(make(np.random.default_rng(seed)))
        return [weight.data for weight in weights if weight.data.ndim == 2]

    first, again, other = map(matrices, (1, 1, 2))
    require(
        all(map(np.array_equal, first, again)) and not any(map(np.array_equal, first, other)),
        "The weights should come from `rng`, so that a seed fixes them.",
    )
    require(
        len({matrix.tobytes() for matrix in first}) == len(first),
        "Two of its matrices are the same.\nLikely cause: one part was made, and used under two "
        "names or repeated in a list. Make each by a call of its own.",
    )


def _engines(layers=1):
    """xtrain's GPT-2, with weights so large and so unlike each other that every mistake shows."""
    model = GPT2(ModelConfig(layers=layers, heads=2, width=6, context=5, vocab_size=7))
    for seed, weight in enumerate(model.parameters()):
        weight.assign(0.5 * normal(*weight.shape, seed=seed) + (weight.ndim == 1))
    return model


def _same_part(part, engines, hint, *more):
    """Given xtrain's weights, a part has xtrain's result and gradients."""
    for weight, values in (pairs := paired_weights(engines, part)):
        require(
            weight.shape == values.shape,
            f"A weight has shape {weight.shape}, and should have {values.shape}.",
        )
        weight.data[:] = values
    engine.mine.tape.clear()
    x, given = normal(4, 5, 6).astype(np.float32), "xtrain's weights and x of shape (4, 5, 6)"
    theirs, (mine,) = tensor(x, requires_grad=True), engine.tensors(x)
    _same_result(part(mine), engines(theirs, *more), given, hint)
    engine.reaches(mine, given)
    compare(mine.grad, theirs.grad, given, hint=_HIDDEN, what="x's gradient", tolerance=1e-3)
    for weight, _ in pairs:
        engine.reaches(weight, given)


def _same_result(result, expected, given, hint):
    compare(engine.data(result, given), expected, given, hint=hint, tolerance=1e-3)
    grad = normal(*expected.shape).astype(np.float32)
    engine.send_back(result, grad)
    expected.backward(xtrain.tensor(grad))
    engine.stays_float32(result.data)


def check_Linear(Linear):
    rng = np.random.default_rng(0)
    _starts_at(Linear(30, 40, rng).weight, 0.02, "Linear(30, 40, rng)")
    _starts_at(Linear(30, 40, rng, 0.5).weight, 0.5, "Linear(30, 40, rng, 0.5)")
    _starts_from_rng(lambda rng: Linear(2, 2, rng))
    for outputs in 6, 2:
        engines = nn.Linear(6, outputs, bias=False, std=1)
        _same_part(Linear(6, outputs, rng), engines, "multiply by the weight's transpose")


def check_LayerNorm(LayerNorm):
    norm = LayerNorm(6)
    compare(engine.data(norm.weight, "`weight`"), np.ones(6), "a new norm", what="the weight")
    _same_part(norm, _engines().final_norm, "standardize, and then multiply by the weight")


def check_Attention(Attention):
    rng = np.random.default_rng(0)
    part = Attention(32, 2, rng, 0.005)
    for name in "q", "k", "v", "out":
        _starts_at(getattr(part, name).weight, 0.005 if name == "out" else 0.02, f"`{name}`")
    _starts_from_rng(lambda rng: Attention(6, 2, rng, 0.02))
    hint = "reshape to (B, T, heads, size) and then transpose. On the way back, transpose first"
    _same_part(Attention(6, 2, rng, 0.02), _engines().blocks[0].attention, hint, None, None)


def check_MLP(MLP):
    part = MLP(16, rng := np.random.default_rng(0), 0.005)
    _starts_at(part.up.weight, 0.02, "`up`")
    _starts_at(part.down.weight, 0.005, "`down`")
    _starts_from_rng(lambda rng: MLP(6, rng, 0.02))
    _same_part(MLP(6, rng, 0.02), _engines().blocks[0].mlp, "up, then gelu, then down")


def check_layer(layer):
    x = tensor([1.0, 2.0, 3.0])
    first, attention, second, mlp = (
        (lambda x: x / 2),
        ops.tanh,
        (lambda x: x - 1),
        (lambda x: x * x),
    )
    middle = x + attention(first(x))
    after, normed = first(x + attention(x)), second(first(x) + attention(first(x)))
    causes = {
        "a part replaces the stream. Its result should be added to it": (
            mlp(second(attention(first(x))))
        ),
        "the MLP's result replaces the stream. It should be added to it": mlp(second(middle)),
        "the MLP reads the old stream, without what attention added": middle + mlp(second(x)),
        "the MLP's result was added to the old stream, so attention's is lost": (
            x + mlp(second(middle))
        ),
        "the norms sit on the stream. They belong on the branches, before each part": (
            second(after + mlp(after))
        ),
        "the stream itself was normed. Only the copy that a part reads is": normed + mlp(normed),
    }
    given, hint = "x = [1, 2, 3] and four simple functions", "each line is x + part(norm(x))"
    found = layer(x, first, attention, second, mlp)
    compare(found, middle + mlp(second(middle)), given, causes, hint)


def check_Block(Block):
    part = Block(32, 2, rng := np.random.default_rng(0), 0.005)
    _starts_at(part.attention.out.weight, 0.005, "`attention.out`")
    _starts_at(part.mlp.down.weight, 0.005, "`mlp.down`")
    _starts_from_rng(lambda rng: Block(6, 2, rng, 0.02))
    hint = "the two norms have weights of their own, and each stands before its part"
    _same_part(Block(6, 2, rng, 0.02), _engines().blocks[0], hint, None, None)


def check_GPT(GPT):
    model = GPT(40, 30, 32, 2, 8, rng := np.random.default_rng(0))
    require(model.context == 30, "`context` should be the context that was given.")
    require(len(model.blocks) == 8, f"With 8 layers, there are {len(model.blocks)} blocks.")
    _starts_at(model.tokens.weight, 0.02, "`tokens`")
    _starts_at(model.positions, 0.02, "`positions`")
    _starts_at(model.blocks[7].mlp.down.weight, 0.005, "`mlp.down`, in a model of 8 layers,")
    _starts_from_rng(lambda rng: GPT(7, 5, 6, 2, 2, rng))
    for ids in [[1, 6, 1, 0, 2], [3, 3, 5, 4, 1]], [[2, 4, 4]]:  # and fewer than a context
        model, engines, given = GPT(7, 5, 6, 2, 2, rng), _engines(2), f"the ids {ids}"
        copy_weights(engines, model)
        engine.mine.tape.clear()
        hint = "add the two embeddings, run each block (a new one for each layer), and norm"
        _same_result(model(np.array(ids)), engines(tensor(np.array(ids))), given, hint)
        for name, mine, theirs in [
            ("`tokens`, which is used twice,", model.tokens.weight, engines.token_embedding.weight),
            ("`positions`", model.positions, engines.position_embedding.weight),
        ]:
            engine.reaches(mine, given)
            what = f"the gradient of {name}"
            compare(mine.grad, theirs.grad, given, hint=_HIDDEN, what=what, tolerance=1e-3)


def check_parameters(parameters):
    model = engine.mine.GPT(7, 5, 6, 2, 2, np.random.default_rng(0))
    model.added_later = [model.blocks.pop()]  # so that no list of names can know them all
    for name, part, count, size in [
        ("a Linear(6, 7)", model.tokens, 1, 42),
        ("a Block", model.blocks[0], 8, 444),
        ("a GPT", model, 19, sum(weight.numpy().size for weight in _engines(2).parameters())),
    ]:
        found = parameters(part)
        flat = isinstance(found, list) and all(isinstance(x, engine.mine.Tensor) for x in found)
        require(flat, f"With {name}, the result should be one flat list of Tensors.")
        require(
            len(found) == len(set(map(id, found))) == count
            and sum(x.data.size for x in found) == size,
            f"With {name}, {len(found)} tensors were found, and it has {count}.\nHint: look inside "
            "every attribute, and inside lists.",
        )
