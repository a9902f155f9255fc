"""Matrix products on cuBLAS. A pair of matrices gets a cuBLASLt plan, kept for the next step."""

import contextlib
import functools
import json
import math
from pathlib import Path

import msgspec

from xtrain import blas
from xtrain.backend import formulas, hardware
from xtrain.backend.cuda import driver, tensor_core
from xtrain.backend.cuda.arrays import empty, packed
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.settings import current
from xtrain.backend.types import Array, bfloat16, float32
from xtrain.errors import XtrainError
from xtrain.files import replace_atomically

# One grouped call beats a loop only while the products are too small to fill the card.
GROUPED_BELOW_FLOPS = 2e9
# A kernel that wants only this much workspace hands out its tiles with a counter. Clearing that
# before each call stalls the stream, and costs more than dealing the tiles out beforehand does.
COUNTER_BYTES = 4
_plans: dict[tuple, blas.MatmulPlan | None] = {}


def _as_operand(x: Array) -> Array:
    """cuBLAS takes any view whose rows or columns are gapless. Others are copied."""
    (rows, columns), (down, right) = x.shape[-2:], x.strides[-2:]
    by_rows = (right == 1 or columns == 1) and (down >= columns or rows == 1)
    by_columns = (down == 1 or rows == 1) and (right >= rows or columns == 1)
    stacked = x.ndim == 2 or x.shape[0] == 1 or x.strides[0] > 0
    return x if (by_rows or by_columns) and stacked else x.copy()


def _tf32(a: Array) -> bool:
    return current().precision == "tf32" and a.dtype == float32


def _is_ours(a: Array, b: Array) -> bool:
    return current().gemm == "tensor_core" and a.dtype == bfloat16 and 0 not in a.shape + b.shape


def gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    if _is_ours(a, b):
        return tensor_core.gemm(a, b, out, alpha, beta, bias)
    if a.dtype == float32 != out.dtype:  # cuBLAS can widen its result, but cannot narrow it
        gemm(a, b, wide := empty(out.shape, float32), alpha, 0, bias)
        apply_formula(lambda x, old: x + beta * old, [wide, out if beta else 0.0], [out], None)
        return
    a, b = _as_operand(a), _as_operand(b)
    fusable = bias is None or (
        bias.dtype == out.dtype and bias.is_contiguous() and bias.ptr % 16 == 0
    )
    if a.ndim == 2 and fusable and (plan := plan_for(a, b, out, None if bias is None else "bias")):
        plan.execute(a, b, out, alpha, beta, bias=bias)
        return
    (blas.gemm if a.ndim == 2 else blas.gemm_strided_batched)(a, b, out, alpha, beta, tf32=_tf32(a))
    if bias is not None:
        apply_formula(lambda x, bias: x + bias, [out, bias], [out], None)


def gemm_gelu(a: Array, b: Array, bias: Array, before: Array, out: Array) -> None:
    """before = a @ b + bias and out = gelu(before), both written straight from registers."""
    if _is_ours(a, b):
        return tensor_core.gemm_gelu(a, b, bias, before, out)
    a, b, bias = _as_operand(a), _as_operand(b), packed(bias)
    if plan := plan_for(a, b, out, "gelu_aux" if bias is None else "gelu_aux_bias"):
        plan.execute(a, b, out, bias=bias, aux=before)
    else:
        gemm(a, b, before, 1, 0, bias)
        apply_formula(formulas.gelu, [before], [out], None)


def gemm_gelu_backward(a: Array, b: Array, before: Array, out: Array) -> None:
    """out = (a @ b) * gelu'(before), the same way."""
    if _is_ours(a, b):
        return tensor_core.gemm_gelu_backward(a, b, before, out)
    a, b = _as_operand(a), _as_operand(b)
    if plan := plan_for(a, b, out, "dgelu"):
        plan.execute(a, b, out, aux=before)
    else:
        gemm(a, b, out, 1, 0, None)
        apply_formula(formulas.gelu_backward, [out, before], [out], None)


def gemm_groups(a: list[Array], b: list[Array], out: list[Array], beta: float) -> None:
    a, b = [_as_operand(x) for x in a], [_as_operand(x) for x in b]
    flops = sum(2 * x.size * y.shape[1] for x, y in zip(a, b, strict=True)) / len(a)
    # A grouped call cannot widen its output, and an empty sum still has to clear it.
    if flops < GROUPED_BELOW_FLOPS and out[0].dtype == a[0].dtype and all(x.shape[1] for x in a):
        blas.gemm_grouped(a, b, out, beta=beta, tf32=_tf32(a[0]))
    else:
        for operands in zip(a, b, out, strict=True):
            blas.gemm(*operands, 1.0, beta, tf32=_tf32(a[0]))


def plan_for(a: Array, b: Array, out: Array, epilogue: str | None) -> blas.MatmulPlan | None:
    layouts = [(x.shape, x.strides, x.dtype.char) for x in (a, b, out)]
    problem = (*layouts, math.gcd(256, a.ptr, b.ptr, out.ptr), epilogue, _tf32(a))
    key = (problem, current().tuning)
    if key not in _plans:
        try:
            _plans[key] = _make_plan(a, b, out, epilogue, str(problem))
        except blas.NoAlgorithmError:  # an empty or oddly laid out product: plain cuBLAS has it
            _plans[key] = None
    return _plans[key]


def _make_plan(a: Array, b: Array, out: Array, epilogue: str | None, name: str) -> blas.MatmulPlan:
    """The first heuristic, unless there is a tuning file: timing afresh could change the bits."""
    plan = functools.partial(blas.MatmulPlan.like, a, b, out, epilogue=epilogue, tf32=_tf32(a))
    if not current().tuning:
        first = plan()
        if first.workspace_bytes == COUNTER_BYTES:
            with contextlib.suppress(blas.NoAlgorithmError):
                return plan(workspace=False)
        return first
    path, card = Path(current().tuning).expanduser(), hardware.find_card()[0]
    try:
        stored = (
            msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, int]])
            if path.exists()
            else {}
        )
        choices = stored.setdefault(card.name if card else "", {})
        if name in choices or driver.capturing:
            return plan(algorithm=choices.get(name))
        tuned = plan(tune=True)
        choices[name] = tuned.algorithm
        with replace_atomically(path) as temporary:
            temporary.write_text(json.dumps(stored, indent=1))
        return tuned
    except (OSError, msgspec.MsgspecError) as error:
        raise XtrainError(
            f"compute.tuning = {str(path)!r} is not a usable tuning file: {error}"
        ) from None
