import collections
import contextlib
from unittest import mock

import numpy as np

from lessons.judge import Wrong, compare, require
from lessons.solutions import t20
from lessons.solutions.t20 import Pending, value_of
from xtrain.backend import cpu


def _arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@contextlib.contextmanager
def _launches():
    with mock.patch.object(cpu, "apply_formula", wraps=cpu.apply_formula) as launch:
        yield launch


def _counted(function, calls):
    def counted(*operands):
        calls[function.__name__] += 1
        return function(*operands)

    return counted


def check_Pending(Pending):
    x, w, bias = _arrays((2, 3), (3, 4), (4,))
    calls, given = collections.Counter(), "h = bias + x @ w and y = h * h"
    with _launches() as launch:
        product = Pending(np.matmul, x, w)
        h = Pending(_counted(np.add, calls), bias, product)
        y = Pending(_counted(np.multiply, calls), h, h)
        require(
            not calls and all(op.result is None for op in (product, h, y)),
            "An op ran as soon as it was made.\nLikely cause: the shape was found by running it.",
        )
        for name, op in [("x @ w", product), ("h", h), ("y", y)]:
            require(
                tuple(op.shape) == (2, 4),
                f"With {given}, the shape of {name} is {op.shape}, and should be (2, 4).\n"
                "Hint: a product has a's rows and b's columns. Other inputs broadcast.",
            )
        compare(y.run(), (bias + x @ w) ** 2, given)
        compare(y.run(), (bias + x @ w) ** 2, f"{given}, run a second time")
    require(
        launch.call_count == 2,
        f"With {given}, run twice, there were {launch.call_count} pointwise launches and not 2.\n"
        "Likely cause: the result is not kept, or an op does not go through backend.elementwise.",
    )
    require(
        not len(y.inputs),
        "An op that has run still holds its inputs, so their memory can never be freed.",
    )
    for function, other in [(np.add, w), (np.matmul, x)]:
        with contextlib.suppress(ValueError):
            Pending(function, x, other)
            raise Wrong(
                f"{function.__name__} of shapes {x.shape} and {other.shape} was accepted. "
                "It must raise ValueError at once, at the line that made the mistake."
            )


def _chains():
    """Each is in words, then its root, the leaves and steps that it has, and why."""
    x, z, w, bias = _arrays((2, 3), (2, 3), (3, 3), (3,))
    h = Pending(np.subtract, x, bias)
    root = Pending(np.tanh, h)
    yield "tanh(x - bias)", root, [x, bias], [h, root], "the walk must go through every input"
    bent = Pending(np.tanh, h)
    top = Pending(np.multiply, h, bent)
    root = Pending(np.subtract, top, x)
    why = "what is reached by two ways must be listed once"
    yield "h * tanh(h) - x, where h = x - bias", root, [x, bias], [h, bent, top, root], why
    same = x.copy()
    root = Pending(np.add, x, same)
    yield "two arrays of equal numbers", root, [x, same], [root], "tell things apart by `id`"
    done = Pending(np.exp, z)
    done.run()
    for words, leaf, why in [
        ("an op that has run", done, "its result exists, so the chain ends there"),
        ("a product", Pending(np.matmul, z, w), "a product is not pointwise, and ends the chain"),
        ("exp(bias)", Pending(np.exp, bias), "it is broadcast, and would be redone for every row"),
    ]:
        root = Pending(np.subtract, x, leaf)
        yield f"x minus {words}", root, [x, leaf], [root], why


def check_gather(gather):
    for given, root, leaves, steps, why in _chains():
        with _launches() as launch:
            found = gather(root)
        require(not launch.called, f"With {given}, an op was run. `gather` only looks.")
        require(
            isinstance(found, tuple | list) and len(found) == 2,
            "gather must return two lists: the leaves and the steps.",
        )
        for name, got, wanted in zip(("leaves", "steps"), found, (leaves, steps), strict=True):
            require(
                sorted(map(id, got)) == sorted(map(id, wanted)),
                f"With {given}, these are not the {name}: you have {len(got)}, and there are "
                f"{len(wanted)}.\nHint: {why}.",
            )
        known = set(map(id, leaves))
        for step in found[1]:
            require(
                known.issuperset(map(id, step.inputs)),
                f"With {given}, a step comes before one that it reads.\n"
                "Likely cause: it is listed on the way down. List it after its inputs.",
            )
            known.add(id(step))


def check_as_formula(as_formula):
    x, bias, other_x, other_bias = _arrays((2, 3), (3,), (2, 3), (3,))
    calls, given = collections.Counter(), "tanh(h) - h * h, where h = x - bias"
    h = Pending(_counted(np.subtract, calls), x, bias)
    bent, square = Pending(np.tanh, h), Pending(np.multiply, h, h)
    steps = [h, bent, square, Pending(np.subtract, bent, square)]

    def plain(x, bias):
        return np.tanh(x - bias) - (x - bias) ** 2

    with _launches() as launch:
        formula = as_formula([bias, x], steps)
        compare(formula(bias, x), plain(x, bias), given, hint="keep the operands in their order")
    require(
        not launch.called and all(step.result is None for step in steps),
        "The formula runs the ops one by one.\nLikely cause: it calls `run` or `value_of`. "
        "Call each step's `function` on plain values.",
    )
    require(
        calls["subtract"] == 1,
        f"With {given}, h was worked out {calls['subtract']} times.\n"
        "Likely cause: each use works it out again. Keep each step's value.",
    )
    causes = {
        "the formula reads the leaves themselves, or an earlier call's values, and not its "
        "arguments. A kernel is given one piece of each array at a time": plain(x, bias)
    }
    given += ", called on other numbers"
    compare(formula(other_bias, other_x), plain(other_x, other_bias), given, causes)


def check_write(write):
    for given, read, written in [
        ("an op that reads the array", lambda x: x, lambda x: x),
        ("an op that reads a view of the array", lambda x: x.T, lambda x: x),
        ("a write to one row of what an op reads", lambda x: x, lambda x: x[1]),
    ]:
        x, z = _arrays((3, 3), (3, 3))
        operand, old = read(x), read(x).copy()
        first = Pending(np.multiply, operand, 2.0)
        second = Pending(np.subtract, z, operand)
        root = Pending(np.add, first, second)
        with _launches() as launch:
            write(written(x), 7.0, [first, second, root])
        require((written(x) == 7).all(), f"With {given}, the array was not written.")
        require(not launch.called, f"With {given}, an op was run, and can no longer be fused.")
        require(
            second.inputs[0] is z,
            f"With {given}, another array was copied too. Copy only what the write would spoil.",
        )
        leaves = [leaf for leaf in t20.gather(root)[0] if np.ndim(leaf)]
        causes = {
            "the op saw the new values. Copy before you write, and remember that a view is "
            "another object over the same memory": read(x) + z
        }
        compare(value_of(root), old + z, given, causes, "every reader needs the old values")
        require(
            len(leaves) == 2,
            f"With {given}, two ops that read one array now read two copies, so their kernel "
            "would fetch both.\nHint: keep the copies that you have made, by the original's `id`.",
        )
    done = Pending(np.exp, z)
    reader = Pending(np.negative, done)
    write(done.run(), 7.0, [reader])
    hint = "an input that has run stands for its `result`, and that is an array like any other"
    compare(reader.run(), -np.exp(z), "a write to the result of an op that has run", hint=hint)


def check_epilogue(epilogue):
    a, b, bias, whole, column = _arrays((3, 2), (2, 3), (3,), (3, 3), (3, 1))

    def layer(bend=np.tanh, join=np.add, product=np.matmul, bias=bias, order=1, ran=None):
        inner = Pending(product, *((a, b) if product is np.matmul else (whole, whole)))
        total = Pending(join, *[inner, bias][::order])
        if ran:
            {"product": inner, "sum": total}[ran].run()
        return Pending(bend, total)

    for given, root in [
        ("tanh(a @ b + bias)", layer()),
        ("tanh(bias + a @ b)", layer(order=-1)),
        ("a bias that is itself pending", layer(bias=Pending(np.positive, bias))),
    ]:
        with _launches() as launch:
            found = epilogue(root)
        require(found is not None, f"With {given}, the pattern declined, and should match.")
        require(not launch.called, f"With {given}, an op was run. A pattern only looks.")
        left, right, row = map(value_of, found)
        compare(np.tanh(left @ right + row), np.tanh(a @ b + bias), given, hint="return a, b, bias")
    for given, root, why in [
        ("exp(a @ b + bias)", layer(bend=np.exp), "the kernel ends with tanh"),
        ("tanh(a @ b - bias)", layer(join=np.subtract), "the kernel adds"),
        ("tanh(a * b + bias)", layer(product=np.multiply), "there is no product"),
        ("tanh(x)", Pending(np.tanh, whole), "there is no product"),
        ("a matrix for a bias", layer(bias=whole), "the kernel reads one number for each column"),
        ("a bias for each row", layer(bias=column), "the kernel reads one number for each column"),
        ("a product that has run", layer(ran="product"), "its work is done already"),
        ("a sum that has run", layer(ran="sum"), "its work is done already"),
    ]:
        require(epilogue(root) is None, f"With {given}, the pattern must decline: {why}.")
