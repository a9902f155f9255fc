"""The norms of `torch.linalg`."""

from xtrain.tensor import Axes, Tensor
from xtrain.vocabulary import mathematics


def vector_norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return mathematics.norm(x, ord, dim, keepdim)


def norm(
    x: Tensor, ord: float | str | None = None, dim: Axes = None, keepdim: bool = False
) -> Tensor:
    is_of_vectors = isinstance(dim, int) or x.ndim == 1
    if not is_of_vectors and ord not in (None, "fro"):
        raise ValueError(f'the only norm of a matrix is "fro", not {ord!r}; see `vector_norm`')
    return mathematics.norm(x, 2 if ord is None else ord, dim, keepdim)
