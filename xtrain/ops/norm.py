"""LayerNorm and RMSNorm, alone or fused with the residual addition before them."""

from typing import Any

from xtrain import backend
from xtrain.autograd import Op
from xtrain.backend.types import Array, Destination, Mask, bfloat16
from xtrain.ops.activations import dropout, mask_for
from xtrain.ops.arithmetic import as_float
from xtrain.tensor import Tensor


class AddNorm(Op):
    def forward(
        self,
        x: Array,
        branch: Array,
        weight: Array,
        bias: Array,
        mask: Mask | None,
        eps: float,
        centre: bool,
    ) -> Any:
        for name, array, shape in [
            ("branch", branch, x.shape),
            ("weight", weight, x.shape[-1:]),
            ("bias", bias, x.shape[-1:]),
        ]:
            if array is not None and array.shape != shape:
                raise ValueError(f"the norm's {name} has shape {array.shape}, not {shape}")
        x = as_float(x)
        # A matrix product comes next, so the result is written in the type that it wants.
        dtype = bfloat16 if backend.current().dtype == bfloat16 else x.dtype
        total, y, self.notes = backend.norm(x, branch, mask, weight, bias, eps, centre, dtype)
        self.recipe = weight, mask, centre, None if branch is None else branch.dtype
        return total, y

    def backward(self, dtotal: Array, dy: Array) -> Any:
        weight = self.recipe[0]
        dy = backend.full(dtotal.shape, 0, dtotal.dtype) if dy is None else dy
        unwanted = Destination(backend.empty(weight.shape, weight.dtype))
        dweight = self.destination(2) if self.needs_grad(2) else unwanted
        dbias = self.destination(3) if self.needs_grad(3) else None
        dx, dbranch = backend.norm_backward(dy, dtotal, self.notes, *self.recipe, dweight, dbias)
        return dx, dbranch, dweight.array, dbias and dbias.array


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Each row less its mean, over its standard deviation, times `weight`, plus `bias`."""
    return AddNorm.apply(x, None, weight, bias, None, eps, True)[1]


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    """Each row over its root mean square, times `weight`."""
    return AddNorm.apply(x, None, weight, None, None, eps, False)[1]


def add_norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.0,
    eps: float = 1e-5,
    centre: bool = True,
) -> tuple[Tensor, Tensor]:
    """x + dropout(branch, p), and the LayerNorm of that (or, if not `centre`, its RMSNorm)."""
    if backend.current().fused:
        mask = None if branch is None else mask_for(branch, p)
        return AddNorm.apply(x, branch, weight, bias, mask, eps, centre)
    total = x if branch is None else x + dropout(branch, p)
    return total, AddNorm.apply(total, None, weight, bias, None, eps, centre)[1]
