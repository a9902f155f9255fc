"""From the `[compute]` keys that were asked for to what this machine can do."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Any

from xtrain.backend.hardware import cudnn_problem, find_card
from xtrain.backend.settings import Settings
from xtrain.config import ComputeConfig
from xtrain.errors import XtrainError

FLASH_HEAD_SIZES = (64, 128)


def choose(
    gemm: str | Callable[..., None] = "auto", *, scales_loss: bool = False, **keys: Any
) -> Settings:
    """Settle the "auto"s among the `[compute]` keys. An explicit choice is honoured or refused.

    `gemm` may also be your own function f(a, b, out), for float32 stacks of matrices.
    `scales_loss` says that the caller trains with a loss scale, without which "auto" is never fp16.
    """
    asked = ComputeConfig(gemm="auto" if callable(gemm) else gemm, **keys)  # type: ignore[arg-type]
    card, remarks = None, []
    if asked.device != "cpu":
        card, why_not = find_card()
        if not card and asked.device == "cuda":
            raise XtrainError(f'compute.device = "cuda", but {why_not}')
        remarks += [] if card else [f"using the CPU: {why_not}"]

    precision: str = asked.precision
    if card:
        modern = card.capability >= (8, 0)
        age = "needs compute capability 8.0, and {} has {}.{}".format(card.name, *card.capability)
        if precision == "fp8" and card.capability < (8, 9):
            raise XtrainError(
                f'compute.precision = "fp8" {age.replace("8.0", "8.9", 1)}. '
                f'Use "{"bf16" if modern else "fp16"}"'
            )
        if precision in ("bf16", "tf32") and not modern:
            raise XtrainError(f'compute.precision = "{precision}" {age}. Use "fp16" or "fp32"')
        if gemm == "tensor_core" and not (modern and precision in ("auto", "bf16")):
            why = 'needs compute.precision = "bf16"' if modern else age
            raise XtrainError(f'compute.gemm = "tensor_core" {why}')
        if precision == "fp8" and gemm not in ("auto", "cublas"):
            raise XtrainError('compute.precision = "fp8" needs compute.gemm = "cublas"')
        if precision == "auto":
            precision = "bf16" if modern else "fp16" if scales_loss else "fp32"
            scaling = " with loss scaling" * scales_loss
            remarks += [] if modern else [f"using {precision}{scaling}: bf16 {age}"]
    else:
        gemms = [("gemm", "cublas"), ("gemm", "tensor_core")]
        for key, value in [("precision", "tf32"), *gemms, ("graph", True)]:
            if getattr(asked, key) == value:
                raise XtrainError(
                    f"compute.{key} = {str(value).lower()} needs a GPU, and this is the CPU"
                )
        precision = "fp32" if precision == "auto" else precision
        if gemm == "tiled":
            if not importlib.util.find_spec("numba"):
                raise XtrainError(
                    'compute.gemm = "tiled" on the CPU needs numba: pip install numba'
                )
            remarks.append("the tiled GEMM runs in numba's simulator, which suits only tiny models")
    if precision == "tf32" and gemm not in ("auto", "cublas"):
        raise XtrainError('compute.precision = "tf32" needs compute.gemm = "cublas"')

    return Settings(
        device="cuda" if card else "cpu",
        precision=precision,
        gemm=gemm if gemm != "auto" else "cublas" if card else "numpy",
        attention=asked.attention,
        fused=asked.fused is not False,
        graph=asked.graph if card else False,
        tuning=asked.tuning,
        capability=card.capability if card else (0, 0),
        remarks=tuple(remarks),
        cpu="numpy" if card else _cpu_backend(asked.cpu),
    )


def _cpu_backend(asked: str) -> str:
    asked = os.environ.get("XTRAIN_CPU") or asked if asked == "auto" else asked
    if asked not in ("auto", "numpy", "numba"):
        raise XtrainError(f'XTRAIN_CPU is {asked!r}: expected "auto", "numpy" or "numba"')
    if asked == "numba" and numba_problem():
        raise XtrainError(f'compute.cpu = "numba", but {numba_problem()}')
    return "numpy" if asked == "numpy" or numba_problem() else "numba"


@functools.cache
def numba_problem() -> str | None:
    remedy = 'In xtrain\'s folder, run: pip install ".[cpu]"'
    try:
        import numba
    except Exception as error:  # it may be absent, or refuse this NumPy, or lack its library
        return f"numba does not load ({error}). {remedy}"
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    return f"numba is older than 0.61. {remedy}" if numba.version_info.short < (0, 61) else None


def is_turing(settings: Settings) -> bool:
    """Whether the card is of compute capability 7.5, as a T4 is. It has fp16 and no bf16."""
    return settings.device == "cuda" and settings.capability < (8, 0)


def without_flash(settings: Settings) -> str:
    """Turing cards have little memory, and no cuDNN attention for what our kernels do not take."""
    return "recomputed" if is_turing(settings) and settings.precision == "fp16" else "batched"


def attention_for(settings: Settings, head_size: int, dropout: bool) -> str:
    if settings.attention != "auto":
        obstacle = _obstacle(settings, settings.attention, head_size, dropout)
        if settings.attention == "cudnn":
            obstacle = obstacle or cudnn_problem()
        if obstacle:
            raise XtrainError(f'compute.attention = "{settings.attention}" {obstacle}')
        return settings.attention
    # The oracle is meant to see every product, and fused attention does its own.
    candidates = {"cublas": ["flash", "cudnn"], "tensor_core": ["flash"]}.get(
        str(settings.gemm), []
    )
    fitting = (name for name in candidates if not _obstacle(settings, name, head_size, dropout))
    if (best := next(fitting, without_flash(settings))) == "cudnn" and (problem := cudnn_problem()):
        warnings.warn(f"using batched attention: cuDNN {problem}", stacklevel=1)
        return "batched"
    return best


def _obstacle(settings: Settings, attention: str, head_size: int, dropout: bool) -> str | None:
    if attention in ("loop", "batched"):
        return None
    if settings.device != "cuda" or settings.precision not in ("bf16", "fp16", "fp8"):
        return (
            f"needs cuda and bf16 or fp16, and this is {settings.device} and {settings.precision}"
        )
    if attention == "flash":
        fits = head_size in FLASH_HEAD_SIZES
        return None if fits else f"needs heads of size 64 or 128, not {head_size}"
    if is_turing(settings):
        return "needs compute capability 8.0"
    if not importlib.util.find_spec("cudnn"):
        return "needs the extra cudnn-cu12 or cudnn-cu13"
    if dropout and settings.attention == "auto":
        return "draws its own dropout masks"
    fits = head_size % 8 == 0 and head_size <= 128
    return None if fits else f"needs heads of a multiple of 8 up to 128, not {head_size}"
