import numpy as np

from lessons.judge import compare, require
from lessons.solutions.t24 import E4M3, E5M2, FP16, Float
from xtrain import tensor
from xtrain.backend import fp8

_MADE_UP = Float("a made-up type", 4, 2.0**-3, 62.0)  # so that `astype` is no answer
_REAL = {E4M3: fp8.E4M3, E5M2: fp8.E5M2}


def _numbers(kind):
    """Every number of the type from 0 up, and then the one that would follow the largest."""
    steps = np.arange(2**kind.fraction) / 2**kind.fraction
    normals = np.outer(kind.normal * 2.0 ** np.arange(40), 1 + steps).ravel()
    return np.r_[kind.normal * steps, normals[: np.searchsorted(normals, kind.largest) + 2]]


def check_round_to(round_to):
    def expect(what, x, expected, causes, hint):
        """The first wrong element is shown, with its input."""
        for sign in 1, -1:
            given, right = np.float32(sign * np.array(x)), sign * np.array(expected)
            found = round_to(given.copy(), kind)
            if np.shape(found) != given.shape:
                compare(found, right, what)
            i = np.argmax(found != right)
            fits = (cause for cause, values in causes.items() if found[i] == sign * values[i])
            lost_sign = "only the positive side is right. Work with sizes, and keep the sign"
            cause = next(fits, lost_sign if sign < 0 else hint)
            require(
                found[i] == right[i],
                f"With {what} in {kind}, {given[i]:.9g} becomes {found[i]:.9g}, and should become "
                f"{right[i]:.9g}.\nLikely cause: {cause}.",
            )
            require(found.dtype == np.float32, f"Return float32, and not {found.dtype}.")

    for kind in E4M3, FP16, E5M2, _MADE_UP:
        numbers, count = _numbers(kind), 2**kind.fraction
        low, high, last = numbers[:-2], numbers[1:-1], numbers[-1] - numbers[-2]
        hint = "the gap is wrong. From 2 ** e up to 2 ** (e + 1) it is 2 ** (e - fraction)"
        under, over = low + 0.4 * (high - low), low + 0.6 * (high - low)
        expect("a normal number", under[count:], low[count:], {}, hint)
        causes = {"it was cut off, and not rounded to the nearest": low[count:]}
        expect("a normal number", over[count:], high[count:], causes, hint)
        hint = "below `normal` the gaps stop shrinking, and are those just above it"
        causes = {"all below `normal` went to zero, but the subnormals lie there": [0] * count}
        expect("a subnormal", over[:count], high[:count], causes, hint)
        expect("a subnormal", under[:count], low[:count], causes, hint)
        expect("next to nothing", [0, 1e-30], [0, 0], {}, "the logarithm of 0, or a gap of 0")
        even = np.where(np.arange(len(low)) % 2, high, low)
        expect("a tie", (low + high) / 2, even, {}, "a tie must go to an even count of gaps")
        hint = "it rounds down to `largest`. Look for an overflow after rounding, not before"
        expect("a number near the end", [kind.largest + 0.4 * last], [kind.largest], {}, hint)
        hint = "whatever rounds to more than `largest` must become infinite"
        expect("an overflow", [kind.largest + 0.6 * last, 1e30], [np.inf] * 2, {}, hint)


def check_lost_share(lost_share):
    rng = np.random.default_rng(0)
    grads = np.float32(rng.choice([-1, 0, 1], (20, 30)) * 2 ** rng.uniform(-40, -5, (20, 30)))
    grads[3, 4] = -0.125
    sizes = np.abs(grads[grads != 0])
    for kind, power in (FP16, 0), (FP16, 9), (E5M2, 18), (E4M3, 11):
        least, scale = _numbers(kind)[1], 2.0**power
        lost = np.sum(sizes * scale <= least / 2)
        causes = {
            "elements that were zero already were counted as lost": np.mean(
                np.abs(grads) * scale <= least / 2
            ),
            "the share is of all elements, and should be of the nonzero ones": lost / grads.size,
            "subnormals were counted, but they are not zero": np.mean(sizes * scale < kind.normal),
            "from half the least number up, it rounds to that": np.mean(sizes * scale < least),
            "the gradients were not multiplied by the scale": np.mean(sizes <= least / 2),
            "that is the share which survives": 1 - lost / sizes.size,
        }
        given = f"600 gradients, {sizes.size} of them not zero, in {kind.name} at 2 ** {power}"
        hint = "scale, round, and count the new zeros"
        compare(lost_share(grads.copy(), scale, kind), lost / sizes.size, given, causes, hint)
    for sign in 1, -1:
        given = f"one gradient of {sign * -0.125} among smaller ones, in fp16 at 2 ** 19"
        hint = "a single overflow, of either sign, loses the whole step"
        compare(lost_share(sign * grads, 2.0**19, FP16), 1, given, hint=hint)


def check_LossScaler(LossScaler):
    true = np.float32([0.5, -3, 0, 1e-3])
    bad = {"inf": np.inf, "-inf": -np.inf, "nan": np.nan}
    waits = "it must wait for `patience` good steps"
    # The patience, each step's gradients, the scale after each, and what a wrong scale suggests.
    stories = [
        (2, "good good", [8, 16], "it doubles on the good step that makes `patience` in a row"),
        (3, "good " * 6, [8, 8, 16, 16, 16, 32], f"{waits}, and count anew after each doubling"),
        (5, "inf -inf nan good", [4, 2, 1, 1], "each overflow halves it"),
        (3, "good good inf good good good", [8, 8, 4, 4, 4, 8], f"after an overflow {waits} again"),
    ]
    for patience, steps, scales, cause in stories:
        scaler, steps = LossScaler(8.0, patience), steps.split()
        for i, (step, before, after) in enumerate(zip(steps, [8, *scales], scales, strict=False)):
            given = f"LossScaler(8, {patience}) and the steps [{', '.join(steps[: i + 1])}]"
            grads = true * before
            grads[2] = bad.get(step, 0)
            found = scaler.unscale(grads)
            if step in bad:
                require(
                    found is None,
                    f"With {given}, the last step was not skipped. One {step} among the gradients "
                    "spoils it: return None.\nHint: np.isfinite finds infinities and NaN alike.",
                )
            else:
                causes = {
                    "they were not divided by the scale": true * before,
                    "they were divided by the new scale, but were made with the old": true / 2,
                }
                compare(found, true, given, causes, what="the last step's result")
            compare(scaler.scale, after, given, hint=cause, what="the scale")


def check_quantize(quantize):
    rng = np.random.default_rng(0)
    for kind, size in (E4M3, 1), (E5M2, 1e-12), (E4M3, 1e6):
        x = np.float32(size * rng.standard_normal((6, 10)))
        x[2, 3] = -9 * size
        found, top = quantize(x.copy(), kind), float(-x[2, 3])
        require(isinstance(found, tuple | list) and len(found) == 2, "Return (values, scale).")
        (values, scale), given = found, f"{kind.name} and x from {-top:.3g} to {x.max():.3g}"
        require(np.size(scale) == 1, "Return the values, and then one scale for the whole tensor.")
        causes = {
            "it is upside down: `values * scale` should give x": kind.largest**2 / top**2,
            "the element of greatest size is negative here": x.max() / top,
            "that puts the greatest element at 1, and wastes the range above": kind.largest,
        }
        hint = "divide the greatest size by kind.largest. Do not let a guard for zeros change that"
        what, ratio = "your scale over the right one", np.ravel(scale)[0] * kind.largest / top
        compare(ratio, 1, given, causes, hint, what)
        exact = x * (kind.largest / top)
        right = exact.astype(_REAL[kind]).astype(float)
        causes = {
            "they were not rounded": exact,
            "they were multiplied by the scale again. Return the two apart": right * scale,
        }
        hint = "they are x / scale, rounded to `kind`"
        if not np.isin(np.abs(values), _numbers(kind)).all():
            hint = "they are not numbers of `kind`. Was x rounded first? Divide, and then round"
        compare(values, right, given, causes, hint, "`values`")
    with np.errstate(all="ignore"):
        values, scale = quantize(np.zeros((2, 3), np.float32), E4M3)
        hint = "0 / 0 is NaN. Any scale but 0 will do here"
        compare(values * scale, np.zeros((2, 3)), "zeros", hint=hint, what="values * scale")


def _apart(x, kind):
    scale = np.abs(x).max() / np.float32(kind.largest)
    return (x / scale).astype(_REAL[kind]).astype(float), scale


def _in_8_bits(x, kind):
    return np.multiply(*_apart(x, kind))


def check_Fp8Linear(Fp8Linear):
    def run(op):
        leaves = [tensor(array, requires_grad=True) for array in (x, weight)]
        y = op.apply(*leaves)
        require(y.shape == dy.shape, f"With {given}, y has shape {y.shape}, and not {dy.shape}.")
        op.apply(*(tensor(array * 3) for array in (x, weight)))  # as a later layer would
        y.backward(tensor(dy))
        require(all(leaf.grad is not None for leaf in leaves), "Return both gradients.")
        return y.numpy(), *(leaf.grad.numpy() for leaf in leaves)

    rng = np.random.default_rng(0)
    for size in 1, 1e-9:
        x, weight, dy = (np.float32(rng.standard_normal(s)) for s in [(5, 7), (6, 7), (5, 6)])
        weight, dy = weight / 50, dy * size
        given = f"x (5, 7), weight (6, 7) and a dy of about {size:g}"
        operands = [
            {"x": (x, E4M3), "weight": (weight.T, E4M3)},
            {"dy": (dy, E5M2), "weight": (weight, E4M3)},
            {"dy": (dy.T, E5M2), "x": (x, E4M3)},
        ]
        for name, pair, found in zip(("y", "dx", "dweight"), operands, run(Fp8Linear), strict=True):
            expected = np.matmul(*(_in_8_bits(*operand) for operand in pair.values()))
            unit = np.abs(expected).max()
            causes = {cause: result / unit for cause, result in _wrong_products(pair).items()}
            hint = (
                f"multiply the values of {' and '.join(pair)}, and the result by their two scales"
            )
            what = f"{name}, as a share of its largest element,"
            compare(found / unit, expected / unit, given, causes, hint, what)


def _wrong_products(pair):
    """What one matmul would give with each typical mistake."""
    right = {name: _in_8_bits(*operand) for name, operand in pair.items()}
    found = {"neither operand was quantized": np.matmul(*(x for x, _ in pair.values()))}
    for name, (x, kind) in pair.items():
        other = E5M2 if kind == E4M3 else E4M3
        mistakes = {
            f"this matmul took {name} itself, and not its 8-bit copy": x,
            f"{name} was rounded to {other.name}, and needs {kind.name}": _in_8_bits(x, other),
            f"the scale of {name} is missing": _apart(x, kind)[0],
        }
        for cause, operand in mistakes.items():
            found[cause] = np.matmul(*(right | {name: operand}).values())
    return found
