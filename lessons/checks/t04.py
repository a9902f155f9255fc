import numpy as np

from lessons.judge import Wrong, compare, require
from xtrain import float64, tensor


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


def check_Gate(Gate):
    rng = np.random.default_rng(0)
    a, b, grad = rng.uniform(-2, 2, (3, 2, 3)).round(1)
    given = f"a = {a.tolist()} and b = {b.tolist()}"
    op, tanh = Gate(), np.tanh(b)
    compare(op.forward(a.copy(), b.copy()), a * tanh, given, hint="it is a * np.tanh(b)")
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
