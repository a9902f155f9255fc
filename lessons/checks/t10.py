import numpy as np

from lessons.judge import compare, require
from xtrain import Tensor, backend, tensor


def _on_the_tape(result):
    require(
        isinstance(result, Tensor) and result.requires_grad,
        "The values are right, but no gradient can flow back through them.\n"
        "Likely cause: the work was done in NumPy. Use the Tensors' own methods.",
    )


def check_to_stack(to_stack):
    for B, T, heads, size in [(1, 3, 2, 2), (2, 5, 3, 4)]:
        x = np.arange(B * T * heads * size, dtype=np.float32).reshape(B, T, -1)
        parts = np.split(x, heads, 2)
        expected = np.array([part[b] for b in range(B) for part in parts])
        causes = {
            "a reshape alone keeps the numbers in their order. Cut C into (heads, size), and "
            "transpose so that heads is next to B": x.reshape(expected.shape),
            "B and heads have not been joined into one axis": expected.reshape(B, heads, T, size),
            "the stack is in the order of heads, and should be in the order of sequences": (
                np.concatenate(parts)
            ),
        }
        found = to_stack(tensor(x, requires_grad=True), heads)
        given = f"x = 0, 1, 2, ... of shape {x.shape} and {heads} heads"
        compare(found, expected, given, causes, "go by way of (B, T, heads, size)")
        _on_the_tape(found)


def _each_head(q, k, v, scale, causal=True):
    weights = np.exp(q @ k.swapaxes(1, 2) * scale)
    weights = np.tril(weights) if causal else weights
    return weights / weights.sum(2, keepdims=True) @ v


def check_attend(attend):
    B, T, heads, size = 2, 5, 3, 4
    qkv = np.random.default_rng(0).standard_normal((3, B * heads, T, size))
    given, calls = f"{B} sequences of {T} tokens, and {heads} heads of size {size}", []

    def gemm(a, b, out):
        calls.append(np.matmul(a, b, out=out))

    def side_by_side(y):
        return np.array([np.hstack(sequence) for sequence in np.split(y, B)])

    with backend.use(device="cpu", gemm=gemm):
        found = attend(*(tensor(x, requires_grad=True) for x in qkv), heads)
    right = _each_head(*qkv, size**-0.5)
    causes = {
        "the result is still a stack. Undo the steps of to_stack, last first": right,
        "the way back needs its transpose too": right.reshape(B, T, -1),
        "the scores were not scaled by 1 / √size": side_by_side(_each_head(*qkv, 1)),
        "tokens can see the future": side_by_side(_each_head(*qkv, size**-0.5, False)),
    }
    compare(found, side_by_side(right), given, causes, "the scores are (B * heads, T, T)")
    _on_the_tape(found)
    require(
        len(calls) == 2,
        f"With {given}, the values are right, but they took {len(calls)} products and not 2.\n"
        "Likely cause: a loop. Give `@` the whole stacks.",
    )
