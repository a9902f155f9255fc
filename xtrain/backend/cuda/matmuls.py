"""Matmuls on cuBLAS. A pair of matrices gets a cuBLASLt plan, kept for the next step."""

import contextlib
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

import msgspec

from xtrain import blas
from xtrain.backend import formulas, hardware
from xtrain.backend.cuda import driver, tensor_core
from xtrain.backend.cuda.arrays import empty, is_packed, packed
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.matmuls import is_just
from xtrain.backend.program import Program
from xtrain.backend.settings import current
from xtrain.backend.types import Array, bfloat16, float32
from xtrain.errors import XtrainError
from xtrain.files import replace_atomically

# One grouped call beats a loop only while the matmuls are too small to fill the GPU.
GROUPED_BELOW_FLOPS = 2e9
# A kernel that wants only this much workspace hands out its tiles with a counter. Clearing that
# before each call stalls the stream, and costs more than dealing the tiles out beforehand does.
COUNTER_BYTES = 4
plans: dict[tuple, blas.MatmulPlan | None] = {}


def _as_operand(x: Array) -> Array:
    """cuBLAS takes any view whose rows or columns are gapless. Others are copied."""
    (rows, columns), (down, right) = x.shape[-2:], x.strides[-2:]
    by_rows = (right == 1 or columns == 1) and (down >= columns or rows == 1)
    by_columns = (down == 1 or rows == 1) and (right >= rows or columns == 1)
    stacked = x.ndim == 2 or x.shape[0] == 1 or x.strides[0] > 0
    return x if (by_rows or by_columns) and stacked else x.copy()


def _tf32(a: Array) -> bool:
    return current().precision == "tf32" and a.dtype == float32


def _uses_our_kernel(a: Array, b: Array) -> bool:
    return current().gemm == "tensor_core" and a.dtype == bfloat16 and 0 not in a.shape + b.shape


def gemm(a: Array, b: Array, out: Array, alpha: float, beta: float, bias: Array) -> None:
    if _uses_our_kernel(a, b):
        return tensor_core.gemm(a, b, out, alpha, beta, bias)
    if a.dtype == float32 and out.dtype != float32:  # cuBLAS can widen a result, but not narrow it
        wide = empty(out.shape, float32)
        gemm(a, b, wide, alpha, 0, bias)
        apply_formula(lambda x, old: x + beta * old, [wide, out if beta else 0.0], [out], None)
        return
    a, b = _as_operand(a), _as_operand(b)
    bias_fits = bias is None or (bias.dtype == out.dtype and is_packed(bias))
    if a.ndim == 2 and bias_fits:
        plan = plan_for(a, b, out, None if bias is None else "bias")
        if plan is not None:
            return plan.execute(a, b, out, alpha, beta, bias=bias)
    routine = blas.gemm if a.ndim == 2 else blas.gemm_strided_batched
    routine(a, b, out, alpha, beta, tf32=_tf32(a))
    if bias is not None:
        apply_formula(lambda x, bias: x + bias, [out, bias], [out], None)


def gemm_with_epilogue(
    a: Array,
    b: Array,
    bias: Array,
    formula: Program,
    position: int,
    extras: list[Array],
    outs: list[Array],
) -> None:
    """cuBLASLt has two formulas: GELU, which may also write its input, and GELU's gradient, which
    reads that. Any other takes a pass."""
    a, b, bias = _as_operand(a), _as_operand(b), packed(bias)
    out, *inputs = *outs, *extras
    name = "dgelu" if extras else "gelu_aux" if inputs else "gelu"
    if bias is not None:
        name += "_bias"
    is_gelu = is_just(formula, formulas.gelu_backward if extras else formulas.gelu)
    if is_gelu and all(map(is_packed, [out, *inputs])) and (plan := plan_for(a, b, out, name)):
        return plan.execute(a, b, out, bias=bias, aux=inputs[0] if inputs else None)
    gemm(a, b, outs[-1], 1, 0, bias)
    apply_formula(formula, [*extras[:position], outs[-1], *extras[position:]], outs, None)


def gemm_groups(a: list[Array], b: list[Array], out: list[Array], beta: float) -> None:
    a, b = [_as_operand(x) for x in a], [_as_operand(x) for x in b]
    mean_flops = sum(2 * x.size * y.shape[1] for x, y in zip(a, b, strict=True)) / len(a)
    # A grouped call cannot widen its output, and an empty sum still has to clear it.
    can_group = out[0].dtype == a[0].dtype and all(x.shape[1] > 0 for x in a)
    if can_group and mean_flops < GROUPED_BELOW_FLOPS:
        blas.gemm_grouped(a, b, out, beta=beta, tf32=_tf32(a[0]))
    else:
        for operands in zip(a, b, out, strict=True):
            blas.gemm(*operands, 1.0, beta, tf32=_tf32(a[0]))


def plan_for(a: Array, b: Array, out: Array, epilogue: str | None) -> blas.MatmulPlan | None:
    """The plan for these shapes and layouts, or None if cuBLASLt has no kernel for them."""
    layouts = [(x.shape, x.strides, x.dtype.char) for x in (a, b, out)]
    alignment = math.gcd(256, a.ptr, b.ptr, out.ptr)
    problem = (*layouts, alignment, epilogue, _tf32(a))
    key = (problem, current().tuning)
    if key not in plans:
        try:
            plans[key] = _make_plan(a, b, out, epilogue, str(problem))
        except blas.NoAlgorithmError:  # an empty or oddly laid out matmul: plain cuBLAS has it
            plans[key] = None
    return plans[key]


def _make_plan(a: Array, b: Array, out: Array, epilogue: str | None, name: str) -> blas.MatmulPlan:
    """The first heuristic, unless there is a tuning file: timing afresh could change the bits."""
    make = functools.partial(blas.MatmulPlan.like, a, b, out, epilogue=epilogue, tf32=_tf32(a))
    if current().tuning:
        return _tuned_plan(make, name, Path(current().tuning).expanduser())
    plan = make()
    if plan.workspace_bytes == COUNTER_BYTES:
        with contextlib.suppress(blas.NoAlgorithmError):
            return make(workspace=False)
    return plan


def _tuned_plan(make: Callable[..., blas.MatmulPlan], name: str, path: Path) -> blas.MatmulPlan:
    """The algorithm that the file has for this GPU and problem. A new one is timed and stored."""
    gpu, _ = hardware.find_gpu()
    stored: dict[str, dict[str, int]] = {}
    try:
        if path.exists():
            stored = msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, int]])
        algorithms = stored.setdefault(gpu.name if gpu else "", {})
        if name in algorithms or driver.capturing:  # nothing can be timed during a capture
            return make(algorithm=algorithms.get(name))
        plan = make(tune=True)
        algorithms[name] = plan.algorithm
        with replace_atomically(path) as temporary:
            temporary.write_text(json.dumps(stored, indent=1))
        return plan
    except (OSError, msgspec.MsgspecError) as error:
        raise XtrainError(
            f"compute.tuning = {str(path)!r} is not a usable tuning file: {error}"
        ) from None
