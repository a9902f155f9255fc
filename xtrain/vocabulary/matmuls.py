"""Sums of products: `einsum` and its special cases, convolution, and attention."""

import math
import re
import string

from xtrain import ops
from xtrain.backend.types import bool_
from xtrain.ops.matmuls import matmul_type
from xtrain.tensor import Tensor, as_shape
from xtrain.vocabulary.shapes import pad

__all__ = [
    "addmm", "baddbmm", "bmm", "conv1d", "dot", "einsum", "mm", "outer",
    "scaled_dot_product_attention",
]  # fmt: skip


def _check_axes(name: str, ndim: int, a: Tensor, b: Tensor) -> None:
    if not a.ndim == b.ndim == ndim or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"{name} cannot multiply shapes {a.shape} and {b.shape}")


def outer(a: Tensor, b: Tensor) -> Tensor:
    _check_axes("outer", 1, a, b)
    return a[:, None] * b


def dot(a: Tensor, b: Tensor) -> Tensor:
    _check_axes("dot", 1, a, b)
    return a @ b


def mm(a: Tensor, b: Tensor) -> Tensor:
    _check_axes("mm", 2, a, b)
    return a @ b


def bmm(a: Tensor, b: Tensor) -> Tensor:
    _check_axes("bmm", 3, a, b)
    return a @ b


def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _blend(x, mm(mat1, mat2), beta, alpha)


def baddbmm(
    x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _blend(x, bmm(batch1, batch2), beta, alpha)


def _blend(x: Tensor, y: Tensor, beta: float, alpha: float) -> Tensor:
    """As in BLAS, x is not read if beta is 0, so it may hold NaN."""
    return beta * x + alpha * y if beta else alpha * y


# ---- einsum. A tensor goes together with a string that has a letter for each of its axes ----


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """The operands are multiplied from left to right, each with one batched matmul."""
    if len(operands) == 1 and not isinstance(operands[0], Tensor):
        operands = tuple(operands[0])
    terms, result = _letters(equation, operands)
    x, axes = operands[0], terms[0]
    for i in range(1, len(operands)):
        needed = result + "".join(terms[i + 1 :])
        x, axes = _contract(x, axes, operands[i], terms[i], needed)
    return _arranged(*_summed(x, axes, result), result)


def _letters(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """Of each operand and of the result. Letters that the equation lacks stand in for "..."."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    problem = f"{equation!r} does not fit shapes {[x.shape for x in operands]}"
    is_well_formed = all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", x) for x in [*terms, result])
    if not is_well_formed or len(terms) != len(operands):
        raise ValueError(problem)
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    most = 0
    for i, x in enumerate(operands):
        if "..." in terms[i]:
            count = max(0, x.ndim - len(terms[i]) + 3)
            terms[i] = terms[i].replace("...", spare[:count][::-1])  # aligned on the right
            most = max(most, count)
        if len(terms[i]) != x.ndim:
            raise ValueError(problem)
    if not arrow:
        result = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result = result.replace("...", spare[:most][::-1])
    if any(len(set(term)) < len(term) for term in [*terms, result]):
        raise ValueError(f"{equation!r} has a letter twice in one term, which is not supported")
    if not set(result) <= set("".join(terms)):
        raise ValueError(problem)
    return terms, result


def _contract(a: Tensor, of_a: str, b: Tensor, of_b: str, needed: str) -> tuple[Tensor, str]:
    """(batch, rows, inner) @ (batch, inner, columns), where each of those is a group of axes."""
    a, of_a = _summed(a, of_a, needed + of_b)
    b, of_b = _summed(b, of_b, needed + of_a)
    batch = "".join(x for x in of_a if x in of_b and x in needed)
    inner = "".join(x for x in of_a if x in of_b and x not in needed)
    rows = "".join(x for x in of_a if x not in of_b)
    columns = "".join(x for x in of_b if x not in of_a)
    sizes = dict(zip(of_a, a.shape, strict=True))
    sizes |= {x: size for x, size in zip(of_b, b.shape, strict=True) if sizes.get(x, 1) == 1}

    def grouped(x: Tensor, axes: str, *groups: str) -> Tensor:
        x = _arranged(x.expand([sizes[letter] for letter in axes]), axes, "".join(groups))
        return x.reshape([math.prod(sizes[letter] for letter in group) for group in groups])

    a, b = grouped(a, of_a, batch, rows, inner), grouped(b, of_b, batch, inner, columns)
    y = a @ b if inner else a * b  # with nothing to sum, nothing need be rounded to 16 bits
    return y.reshape([sizes[x] for x in batch + rows + columns]), batch + rows + columns


def _summed(x: Tensor, axes: str, kept: str) -> tuple[Tensor, str]:
    dims = tuple(dim for dim, letter in enumerate(axes) if letter not in kept)
    return x.sum(dims) if dims else x, "".join(letter for letter in axes if letter in kept)


def _arranged(x: Tensor, axes: str, order: str) -> Tensor:
    return x if axes == order else x.permute([axes.index(letter) for letter in order])


# ---- Convolution ----


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    """x (B, in, T) and weight (out, in / groups, K) give (B, out, T'): a sum of K shifted copies.

    It is depthwise if `groups` is the number of channels, and then that sum is one fused pass.
    """
    if isinstance(padding, str):
        raise ValueError(f"padding is a number of positions here, not {padding!r}")
    [stride], [padding], [dilation] = (as_shape([n]) for n in (stride, padding, dilation))
    outputs, group_size, taps = weight.shape
    length = x.shape[-1] + 2 * padding - dilation * (taps - 1)  # before the stride
    fits = x.ndim in (2, 3) and x.shape[-2] == groups * group_size and outputs % groups == 0
    if not fits or min(length, stride, dilation, padding + 1) < 1:
        raise ValueError(f"cannot convolve {x.shape} with {weight.shape} in {groups} groups")

    x = x.mT  # (B, T, in), which is how a transformer has it in memory
    if padding:  # the clone stores it once, or fusion would pad again for each of the shifts
        x = pad(x, (0, 0, padding, padding)).clone()
    shifted = [x[..., k * dilation : k * dilation + length : stride, :] for k in range(taps)]
    if group_size == 1 and outputs == groups:
        rows = weight[:, 0].T.clone()  # (K, out)
        y = shifted[0] * rows[0]
        for k in range(1, taps):
            y = y + shifted[k] * rows[k]
    else:
        windows = ops.stack(shifted, -1).reshape(*shifted[0].shape[:-1], groups, -1)
        kernels = weight.reshape(groups, outputs // groups, -1)
        y = einsum("...gi,goi->...go", windows, kernels).flatten(-2)
    if bias is not None:
        y = y + bias
    return y.to(matmul_type(x, weight)).mT


# ---- Attention ----


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`ops.attention` for (B, heads, T, size). A bool mask hides keys, and a float one is added."""
    if not 2 <= query.ndim == key.ndim == value.ndim <= 4:
        raise ValueError(f"attention takes (B, heads, T, size), not {query.shape} and {key.shape}")
    q, k, v = (
        x.reshape((1,) * (4 - x.ndim) + x.shape).transpose(1, 2) for x in (query, key, value)
    )
    if k.shape[2] not in (1, q.shape[2]) and not enable_gqa:
        raise ValueError(
            f"{q.shape[2]} query heads and {k.shape[2]} key heads need enable_gqa=True"
        )
    if attn_mask is not None and attn_mask.dtype.kind == "i":
        raise TypeError(f"attn_mask is bool or float, not {attn_mask.dtype}")

    is_bool = attn_mask is not None and attn_mask.dtype == bool_
    y = ops.attention(
        q,
        k,
        v,
        dropout_p,
        scale=scale,
        causal=is_causal,
        mask=attn_mask if is_bool else None,
        bias=None if is_bool else attn_mask,
        # As in PyTorch, the first query stands at the first key, however many keys there are.
        positions=ops.arange(q.shape[1]) if is_causal and q.shape[1] != k.shape[1] else None,
    )
    return y.transpose(1, 2).reshape(*query.shape[:-1], value.shape[-1])
