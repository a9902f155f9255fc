from unittest import mock

import numpy as np

from lessons.checks import engine
from lessons.checks.engine import normal, same_op
from lessons.judge import Wrong, compare, require
from xtrain import float64, ops, tensor


def _slopes(function, x, grad):
    """By finite differences: the gradient of x, if that of function(x) is `grad`."""
    nudges = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    changes = [((function(x + h) - function(x - h)) * grad).sum() for h in nudges]
    return np.reshape(changes, x.shape) / 2e-6


def _pair(found, given, names):
    two = isinstance(found, tuple | list) and len(found) == 2
    require(two, f"With {given}, the result is not a pair.\nHint: return {names}.")
    return found


def check_unbroadcast(unbroadcast):
    cases = [((3,), (2, 3)), ((2, 1), (2, 3)), ((3, 1), (2, 3, 4)), ((2, 3), (2, 3)), ((), (2, 2))]
    cases += [((3,), (3, 3)), ((1, 3), (3, 3, 3)), ((2, 1, 1), (2, 1, 4))]  # equal sizes mislead
    for shape, larger in cases:
        grad = np.arange(1.0, np.prod(larger) + 1).reshape(larger)
        expected = _slopes(lambda x: x, np.zeros(shape), grad)
        given = f"grad = 1, 2, 3, ... in shape {larger}, for an input of shape {shape}"
        causes = {
            "the gradient was not summed over a broadcast axis": grad,
            "an axis of length 1 was stretched too, and was not summed": grad.sum(0),
            "this is the mean of the uses, and it should be their sum": (
                expected * expected.size / grad.size
            ),
            "an axis of length 1 was dropped. Sum it with keepdims=True": expected.squeeze(),
        }
        hint = "line the shapes up from the right, and sum over every axis where they differ"
        compare(unbroadcast(grad.copy(), shape), expected, given, causes, hint)


def check_matmul_backward(matmul_backward):
    for m, k, n in [(3, 3, 3), (2, 3, 4)]:  # squares first: there a mistake still gives numbers
        _check_product(matmul_backward, m, k, n)


def _check_product(matmul_backward, m, k, n):
    rng = np.random.default_rng(0)
    a, b, dc = (rng.integers(1, 9, shape).astype(float) for shape in [(m, k), (k, n), (m, n)])
    given = f"a of shape {a.shape} and b of shape {b.shape}"
    da, db = _pair(matmul_backward(a, b, dc), given, "da, db")
    for name, found, expected, other in [
        ("da", da, _slopes(lambda a: a @ b, a, dc), b),
        ("db", db, _slopes(lambda b: a @ b, b, dc), a),
    ]:
        causes = {"the result is transposed": expected.T}
        if m == k == n:
            plain, swapped = (dc @ b, b.T @ dc) if name == "da" else (a @ dc, dc @ a.T)
            causes["a transpose is missing. Square matrices hide that: try the shapes"] = plain
            causes["the factors are in the wrong order"] = swapped
            causes["* multiplies elementwise, and the matrix product is @"] = dc * other.T
        compare(found, expected, given, causes, "dc is (m, n), a is (m, k), b is (k, n)", name)


def check_Tensor(Tensor):
    a, b = normal(2, 2), normal(2, 2, seed=1)
    x, y = Tensor(a), Tensor(b)
    require(x.data is a, "`data` should be the very array that was given, and not a copy.")
    require(Tensor(a[0]).shape == (2,), "`shape` should be the array's shape.")
    require(x.grad is None, "`grad` should be None until a gradient arrives.")
    for sign, name, run, expected in [
        ("+", "add", lambda: x + y, a + b),
        ("*", "mul", lambda: x * y, a * b),
        ("@", "matmul", lambda: x @ y, a @ b),
    ]:
        engine.mine.tape.clear()
        result, hint = run(), f"return {name}(self, other)"
        require(engine.mine.tape, f"x {sign} y put nothing on the tape.\nHint: {hint}.")
        compare(engine.data(result, f"x {sign} y"), expected, f"x {sign} y", hint=hint)


def check_record(record):
    tape, inputs, calls = engine.mine.tape, engine.tensors(normal(2)), []
    tape.clear()
    results = [record(values, inputs, calls.append) for values in (normal(3), normal(4))]
    compare(engine.data(results[1], "an array"), normal(4), "an array", what="the result's data")
    require(not calls, "The rule was called. Only keep it: its gradient does not exist yet.")
    require(
        [(a, list(b), c) for a, b, c in tape] == [(x, inputs, calls.append) for x in results],
        "After two calls the tape should hold two entries, the latest last. Each is (result, "
        "inputs, rule), where `result` is the very Tensor that was returned.",
    )


def check_backward(backward):
    def chain(x, y):
        return x * y

    def twice(x, y):
        return x * x + y

    def diamond(x, y):
        shared = x * y
        return (shared + x) * shared

    def same_array(x, y):
        return x * x + (x + y)

    def dead_end(x, y):
        return (x + x, x * y)[1]

    for function, shape, given, hint in [
        (chain, (3,), "x * y", "start from a gradient of 1, and take the latest op first"),
        (twice, (3,), "x * x + y", "a tensor that is used twice gets the sum of both gradients"),
        (same_array, (3,), "x * x + (x + y)", "a sum gives both inputs one array, so avoid +="),
        (diamond, (3,), "s = x * y and (s + x) * s", "run each rule once, the latest first"),
        (chain, (1,), "x * y, where y is broadcast", "unbroadcast each gradient"),
        (dead_end, (3,), "a result that is never used", "skip a result whose grad is None"),
    ]:
        mine, arrays = engine.mine, [normal(3), normal(*shape, seed=1)]
        theirs = [tensor(x, float64, requires_grad=True) for x in arrays]
        function(*theirs).sum().backward()
        mine.tape.clear()
        y = function(*(inputs := engine.tensors(*arrays)))
        try:
            backward(mine.record(y.data.sum(), [y], lambda grad: [grad * np.ones(3)]))
        except (TypeError, AttributeError) as error:
            if "NoneType" not in str(error):
                raise
            raise Wrong(f"With {given}, a gradient of None was used.\nHint: {hint}.") from None
        for name, x, right in zip("xy", inputs, theirs, strict=True):
            require(x.grad is not None, f"With {given}, {name} got no gradient.\nHint: {hint}.")
            compare(x.grad, right.grad, given, hint=hint, what=f"the gradient of {name}")
        require(not mine.tape, "The tape should end up empty, or the next step walks it again.")


def check_add(add):
    for shape in (2, 3), (3,):
        arrays, given = [normal(2, 3), normal(*shape, seed=1)], f"shapes (2, 3) and {shape}"
        same_op(add, ops.add, arrays, given, back_hint="a sum hands its gradient on unchanged")


def check_mul(mul):
    hint = "each factor gets the gradient times the other factor"
    for shape in (2, 3), (3,):
        arrays, given = [normal(2, 3), normal(*shape, seed=1)], f"shapes (2, 3) and {shape}"
        same_op(mul, lambda a, b: a * b, arrays, given, back_hint=hint)


def check_matmul(matmul):
    hint = "as in exercise 2, but .T turns every axis of a stack round. Use .swapaxes(-1, -2)"
    for left, right in [
        ((3, 3), (3, 3)),
        ((3, 3, 3), (3, 3, 3)),
        ((2, 5, 3, 4), (2, 5, 4, 2)),
        ((2, 3, 4), (4, 5)),
    ]:
        arrays, given = [normal(*left), normal(*right, seed=1)], f"shapes {left} and {right}"
        same_op(matmul, ops.matmul, arrays, given, back_hint=hint)
    hint = "all three products must be calls of `product`, or lesson 7 cannot take them over"
    with mock.patch.object(engine.mine, "product", lambda a, b: 2 * a @ b):
        given = "a `product` that doubles"
        same_op(matmul, lambda a, b: 2 * a @ b, arrays, given, hint=hint, back_hint=hint)


def check_reshape(reshape):
    for shape in (3, 2), (-1,), (2, 1, 3):
        same_op(
            lambda x, shape=shape: reshape(x, shape),
            lambda x, shape=shape: x.reshape(shape),
            [normal(2, 3)],
            f"shape (2, 3) to {shape}",
            back_hint="give the gradient the input's shape again",
        )


def check_transpose(transpose):
    for shape, i, j in [((3, 3, 3), 0, 1), ((2, 3, 4), -1, -2), ((2, 3, 4, 5), 1, 2)]:
        same_op(
            lambda x, i=i, j=j: transpose(x, i, j),
            lambda x, i=i, j=j: x.transpose(i, j),
            [normal(*shape)],
            f"axes {i} and {j} of shape {shape}",
            back_hint="swap the same two axes of the gradient",
        )


def check_embedding(embedding):
    for ids, hint in [
        ([2, 0], "the table's gradient is 0, but for the rows that were looked up"),
        ([[1, 1, 3], [0, 1, 3]], "a row that is used several times gets the sum. Use np.add.at"),
    ]:
        same_op(
            lambda table, ids=ids: embedding(table, np.array(ids)),
            lambda table, ids=ids: ops.embedding(tensor(np.array(ids)), table),
            [normal(5, 2)],
            f"a table of 5 rows and ids {ids}",
            back_hint=hint,
        )


def check_Gate(Gate):
    rng = np.random.default_rng(0)
    a, b, grad = rng.uniform(-2, 2, (3, 2, 3)).round(1)
    given = f"a = {a.tolist()} and b = {b.tolist()}"
    op, tanh = Gate(), np.tanh(b)
    compare(op.forward(a.copy(), b.copy()), a * tanh, given, hint="it is a * np.tanh(b)")
    Gate().forward(b.copy(), a.copy())  # what another use keeps must not disturb this one's
    sent = grad.copy()
    da, db = _pair(op.backward(sent), given, "the gradient of a, and that of b")
    if not np.array_equal(sent, grad):
        raise Wrong("backward changed `grad` in place, and another op may hold the same array.")
    right_a = _slopes(lambda a: a * tanh, a, grad)
    right_b = _slopes(lambda b: a * np.tanh(b), b, grad)
    alone = "this is the op's own slope. The chain rule multiplies it by `grad`"
    causes = {alone: tanh, "the two gradients are in the wrong order": right_b}
    compare(da, right_a, given, causes, "a is multiplied by tanh(b)", "the gradient of a")
    causes = {
        alone: a * (1 - tanh**2),
        "the factor a is missing: tanh(b) is multiplied by it": grad * (1 - tanh**2),
        "the slope is 1 - tanh(b)**2, not 1 - b**2": grad * a * (1 - b**2),
    }
    hint = "a nudge to b goes through tanh, and is then multiplied by a"
    compare(db, right_b, given, causes, hint, "the gradient of b")

    x, row = (tensor(values, float64, requires_grad=True) for values in (a, b[0]))
    Gate.apply(x, row).backward(tensor(grad, float64))
    expected = _slopes(lambda row: a * np.tanh(row), b[0], grad)
    hint = "leave the sum over a broadcast axis to the tape"
    compare(row.grad, expected, "b of shape (3,), on the tape", hint=hint, what="the gradient of b")
