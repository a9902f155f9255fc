"""Moving elements about, and picking them by index.

Where PyTorch gives a new tensor, so do these, even if nothing moves: it may be changed in place.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from xtrain import ops
from xtrain.aliases import read_only
from xtrain.backend.types import int64
from xtrain.ops.arithmetic import Operand
from xtrain.tensor import Tensor, as_shape, tensor
from xtrain.vocabulary.creation import full

__all__ = [
    "bincount", "broadcast_to", "concat", "diag", "diagonal", "expand_as", "flip", "index_add",
    "index_select", "movedim", "narrow", "nonzero", "numel", "one_hot", "pad", "repeat",
    "repeat_interleave", "reshape_as", "roll", "scatter", "scatter_add", "t", "unbind", "unflatten",
    "view_as",
]  # fmt: skip

Ints = int | Sequence[int]
concat, broadcast_to, numel = ops.cat, ops.expand, Tensor.numel


def _along(x: Tensor, dim: int, item: int | slice | Tensor) -> Tensor:
    """x[:, :, item], with the item at axis `dim`."""
    axis = normalize_axis_index(dim, x.ndim)
    return x[(*[slice(None)] * axis, item)] if axis else x[item]


def _with_sizes(x: Tensor, dim: int, *sizes: int) -> tuple[int, ...]:
    """The shape of x, with these sizes in the place of axis `dim`."""
    axis = normalize_axis_index(dim, x.ndim)
    return *x.shape[:axis], *sizes, *x.shape[axis + 1 :]


# ---- Views ----


def view_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


reshape_as = view_as


def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return x.reshape(_with_sizes(x, dim, *sizes))


def unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(part.squeeze(dim) for part in x.split([1] * x.shape[dim], dim))


def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    size = x.shape[dim]
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"{length} elements from {start} on do not lie within {size}")
    return _along(x, dim, slice(first, first + length))


def t(x: Tensor) -> Tensor:
    if x.ndim > 2:
        raise ValueError(f"t() is for a matrix, and the shape is {x.shape}; use `mT`")
    return x.T


def movedim(x: Tensor, source: int, destination: int) -> Tensor:
    dims = list(range(x.ndim))
    dims.insert(normalize_axis_index(destination, x.ndim), dims.pop(source))
    return x.permute(dims)


# ---- Copies ----


def flip(x: Tensor, *sizes: Ints, dims: Ints = ()) -> Tensor:
    for dim in as_shape(sizes or [dims]):
        x = index_select(x, dim, ops.arange(x.shape[dim] - 1, -1, -1))
    return x


def roll(x: Tensor, shifts: Ints, dims: Ints | None = None) -> Tensor:
    if dims is None:
        return roll(x.flatten(), shifts, 0).reshape(x.shape)
    for shift, dim in zip(as_shape([shifts]), as_shape([dims]), strict=True):
        size = x.shape[dim]
        shift %= max(size, 1)
        x = ops.cat(x.split([size - shift, shift], dim)[::-1], dim) if shift else x.clone()
    return x


def pad(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` is (before, after) for the last axis, then for the one before. Negative sizes cut."""
    if mode != "constant":
        raise ValueError(f'the only mode of padding is "constant", not {mode!r}')
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"{tuple(pad)} is not two sizes for each of the last axes of {x.shape}")
    for i in range(len(pad) // 2):
        dim, before, after = -1 - i, pad[2 * i], pad[2 * i + 1]
        if min(before, after) < 0:
            x = narrow(x, dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        parts = [x]
        if before > 0:
            parts.insert(0, full(_with_sizes(x, dim, before), value or 0, dtype=x.dtype))
        if after > 0:
            parts.append(full(_with_sizes(x, dim, after), value or 0, dtype=x.dtype))
        x = ops.cat(parts, dim) if len(parts) > 1 else x
    return x if max(pad, default=0) > 0 else x.clone()


def repeat(x: Tensor, *sizes: Ints) -> Tensor:
    """Whole copies, one after another, so many along each axis."""
    counts = as_shape(sizes)
    if len(counts) < x.ndim:
        raise ValueError(f"repeat needs a count for each axis of {x.shape}, not {counts}")
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for dim, count in enumerate(counts):
        if count != 1:
            x = _copies(x, dim, count).flatten(dim, dim + 1)
    return x.clone() if math.prod(counts) == 1 else x


def repeat_interleave(x: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    """Each element so many times in a row."""
    if isinstance(repeats, Tensor):
        raise TypeError("`repeats` is one number here, so that the shape does not depend on values")
    if dim is None:
        return repeat_interleave(x.flatten(), repeats, 0)
    axis = normalize_axis_index(dim, x.ndim)
    return _copies(x, axis + 1, repeats).flatten(axis, axis + 1)


def _copies(x: Tensor, axis: int, count: int) -> Tensor:
    """Along a new axis."""
    if count < 0:
        raise ValueError(f"cannot make {count} copies")
    x = x.unsqueeze(axis)
    return ops.shapes.Expand.apply(x, tuple(_with_sizes(x, axis, count)))  # always a copy


# ---- By index ----


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _along(x, dim, _ids(index).reshape(-1))


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    if source.shape != _with_sizes(x, dim, index.numel()):
        raise ValueError(f"{source.shape} does not fit {index.numel()} places in {x.shape}")
    if alpha != 1:
        source = source * alpha
    rows = source.transpose(0, dim)
    y = ops.index_put(x.transpose(0, dim), (_ids(index).reshape(-1),), rows, accumulate=True)
    return y.transpose(0, dim)


def scatter(
    x: Tensor, dim: int, index: Tensor, src: Operand | None = None, *, value: float | None = None
) -> Tensor:
    """The reverse of `gather`: for matrices and dim 1, result[i, index[i, j]] = src[i, j]."""
    src = value if src is None else src
    if not isinstance(src, Tensor):
        src = full(index.shape, src, dtype=x.dtype)  # type: ignore[arg-type]
    return _scatter(x, dim, index, src, accumulate=False)


def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter(x, dim, index, src, accumulate=True)


def _scatter(x: Tensor, dim: int, index: Tensor, src: Tensor, accumulate: bool) -> Tensor:
    fits = all(n <= m for n, m in zip(index.shape, src.shape, strict=False))
    if not (fits and x.ndim == index.ndim == src.ndim):
        raise ValueError(f"an index {index.shape} does not fit {src.shape} and {x.shape}")
    # Along each of the other axes, an element stays where it is.
    places = [
        ops.arange(size).reshape(size, *[1] * (x.ndim - axis - 1))
        for axis, size in enumerate(index.shape)
    ]
    places[dim] = _ids(index)
    if src.shape != index.shape:
        src = src[tuple(map(slice, index.shape))]
    return ops.index_put(x, tuple(places), src, accumulate=accumulate)


def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes` the host has to read the largest id, so the step is not replayed."""
    classes = ops.arange(int(x.max()) + 1 if num_classes == -1 else num_classes)
    ids = classes.gather(0, x.reshape(-1))  # which refuses an id that is out of range
    return (ids.reshape(*x.shape, 1) == classes).to(int64)


def _ids(index: Tensor) -> Tensor:
    if index.dtype.kind != "i":
        raise TypeError(f"an index holds integers, not {index.dtype}")
    return index


def diag(x: Tensor) -> Tensor:
    """A matrix's diagonal, or the matrix that has this vector as its diagonal."""
    if x.ndim == 1:
        return x.expand(len(x), -1).tril().triu()
    rows, columns = x.shape
    return x.flatten()[:: columns + 1][: min(rows, columns)].clone()


def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The two axes give way to a last one."""
    axes = normalize_axis_tuple((dim1, dim2), x.ndim)
    x = x.permute(*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    places = ops.arange(min(x.shape[-2:]))
    return read_only(x[..., places, places], "a diagonal is a copy here, and not a view")


# ---- Results whose shape depends on values. The host reads those, so the step is not replayed ----


def nonzero(x: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    places = np.argwhere(x.numpy())  # (count, x.ndim)
    return tuple(map(tensor, places.T)) if as_tuple else tensor(places)


def where(condition: Tensor, *args: Operand, **options: Operand) -> Tensor | tuple[Tensor, ...]:
    """`ops.where`, or with a condition alone, the indices at which that holds."""
    if args or options:
        return ops.where(condition, *args, **options)
    return nonzero(condition, as_tuple=True)


def bincount(x: Tensor, *, minlength: int = 0) -> Tensor:
    return tensor(np.bincount(_ids(x).numpy(), minlength=minlength))
