import functools
from typing import Any, NamedTuple

import numpy as np

from lessons import tiny_trainer
from lessons.judge import compare, require
from lessons.solutions import t22
from xtrain import backend, tensor
from xtrain.diagnostics.profiler import profile

# Layers, width, heads, context and batch. The blocks, the head and the scores each lead in one.
_SIZES = [(2, 96, 2, 16, 16), (1, 24, 3, 32, 24), (3, 32, 8, 64, 6)]
_PLAIN = "compute.cpu=numpy", "compute.attention=batched"


class Measured(NamedTuple):
    given: str
    model: Any
    batch: int
    weights: int
    flops: float
    kept: int


@functools.cache
def _measure(layers, width, heads, context, batch):
    sizes = {"layers": layers, "width": width, "heads": heads, "context": context}
    keys = [f"model.{name}={size}" for name, size in sizes.items()]
    trainer = tiny_trainer(*keys, f"train.batch={batch}", *_PLAIN)
    flops = sum(entry.flops for entry in profile(trainer, repeats=1))
    with backend.use(trainer.settings):
        for _ in range(2):  # the first round also fills caches
            with backend.measure_memory(2**32) as usage:
                logits = trainer.model(tensor(np.zeros((batch, context), np.int32)))
                logits.numpy()
            del logits
    weights = sum(p.array.size for p in trainer.model.parameters())
    given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    given += f", vocab_size = {trainer.config.model.vocab_size} and batch = {batch}"
    return Measured(given, trainer.config.model, batch, weights, flops, usage.kept)


def check_count_weights(count_weights):
    for given, model, _, weights, *_ in (_measure(*sizes) for sizes in _SIZES):
        C = model.width
        causes = {
            "the head was counted, but it is the token table again": weights + model.vocab_size * C,
            "the table of positions is missing": weights - model.context * C,
            "the norms' weights are missing": weights - (2 * model.layers + 1) * C,
            "the last norm is missing": weights - C,
        }
        hint = "a block has matrices of 3C x C, C x C, 4C x C and C x 4C"
        compare(count_weights(model), weights, given, causes, hint, "the count", tolerance=0)


def check_step_flops(step_flops):
    for given, model, batch, weights, flops, _ in (_measure(*sizes) for sizes in _SIZES):
        tokens, C = batch * model.context, model.width
        scores = 12 * model.layers * model.context * C * tokens
        causes = {
            "that is forward alone, and backward makes two matmuls for each": flops / 3,
            "a multiplication and its addition are two FLOPs": flops / 2,
            "that is one token's share": flops / tokens,
            "attention's own two matmuls, which have no weights, are missing": flops - scores,
            "the masked half of the scores is computed too": flops - scores / 2,
            "the head's matmul is missing": flops - 6 * C * model.vocab_size * tokens,
            "six for each weight is only the rule of thumb": 6 * weights * tokens,
        }
        hint = "list the matmuls of one token's way forward. The profiler counted these"
        compare(step_flops(model, batch), flops, given, causes, hint, "the count")


def check_kept_bytes(kept_bytes):
    ratios = []
    for given, model, batch, *_, kept in (_measure(*sizes) for sizes in _SIZES):
        found, column = kept_bytes(model, batch), 4 * batch * model.context
        require(found is not None, "The result is None.\nLikely cause: a missing `return`.")
        scores = column * model.layers * model.heads * model.context
        causes = {
            "those are numbers, and each takes 4 bytes": kept / 4,
            "the logits are missing": kept - column * model.vocab_size,
            "the attention weights are missing: each head has a row for each token": kept - scores,
        }
        near = (cause for cause, value in causes.items() if abs(found / value - 1) < 0.02)
        # Python's own objects, and a number or two for each row of a norm, are the rest.
        require(
            abs(found / kept - 1) < 0.03,
            f"With {given}, you count {found:,.0f} bytes, and the engine holds {kept:,}.\n"
            f"Likely cause: {next(near, 'a row of the table is missing, or has the wrong width')}.",
        )
        ratios.append(f"{found / kept:.1%}")
    return f"Of what the engine holds for three models, you count {', '.join(ratios)}."


def _loss(law, compute):
    floor, scale, exponent = law
    return floor + scale * compute**-exponent


def check_fit_law(fit_law):
    compute = np.geomspace(1e8, 1e11, 7)
    for law in [(1.7, 60, 0.2), (0, 9, 0.06), (0.83, 900, 0.3)]:
        losses = _loss(law, compute)
        found = fit_law(compute.copy(), losses.copy())
        require(np.shape(found) == (3,), "Return three numbers: floor, scale and exponent.")
        straight = np.exp(np.polyval(np.polyfit(np.log(compute), np.log(losses), 1), np.log(1e13)))
        causes = {
            "the exponent has the wrong sign. It is minus the slope": lambda _, e=found[2]: e < 0,
            "the floor was left at 0. Try many, and keep the best": straight,
        }
        given = "seven runs that follow {} + {} * compute ** -{} exactly".format(*law)
        what, hint = "your law's loss at 1e13", "scale is exp of the line's intercept"
        compare(_loss(found, 1e13), _loss(law, 1e13), given, causes, hint, what, tolerance=0.005)
    losses = _loss((1.7, 60, 0.2), compute) + 0.03 * np.array([1, -1, 0, 1, -1, -1, 1])
    found, best = (
        np.sqrt(np.mean((_loss(fit(compute.copy(), losses.copy()), compute) - losses) ** 2))
        for fit in (fit_law, t22.fit_law)
    )
    require(
        found <= 1.1 * best,
        f"With seven noisy runs, your law is typically off by {found:.3f}, where {best:.3f} is "
        "possible.\nLikely cause: it uses only some of the runs, or it judges a floor by the error "
        "of the logarithms and not of the losses.",
    )


def check_forecasts(forecasts):
    compute, losses = np.geomspace(1e8, 1e10, 5), np.array([2.8, 2.7, 2.5, 2.45, 2.2])

    def fit(compute, losses):  # its law shows which runs it was given
        return np.mean(losses), np.sum(np.log(compute)), 0.25

    laws = [fit(np.delete(compute, i), np.delete(losses, i)) for i in range(5)]
    causes = {"every fit was given all the runs": [_loss(fit(compute, losses), 1e11)] * 5}
    hint = "call the `fit` that you are given, without run i in both arrays, for each i in turn"
    found = forecasts(fit, compute.copy(), losses.copy(), 1e11)
    found = None if found is None else sorted(found)
    compare(found, sorted(_loss(law, 1e11) for law in laws), "five runs", causes, hint)


def check_compute_for(compute_for):
    for law, compute in [((1.5, 50, 0.2), 1e10), ((0.5, 9, 0.06), 3e12)]:
        loss = _loss(law, compute)
        causes = {"the floor was not taken off the loss first": (law[1] / loss) ** (1 / law[2])}
        given, hint = f"law = {law} and loss = {loss:.4f}", "solve the law for `compute`"
        compare(compute_for(law, loss), compute, given, causes, hint)
    require(
        all(compute_for((1.5, 50, 0.25), loss) == np.inf for loss in (1.0, 1.5)),
        "No amount of compute reaches the floor, or a loss under it. Return np.inf for those.",
    )
