"""From the `[compute]` keys that were asked for to what this machine can do."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Any

from xtrain.backend import hardware
from xtrain.backend.settings import Settings, in_use, package, sync
from xtrain.config import ComputeConfig
from xtrain.errors import XtrainError

HEAD_SIZES = {"flash": (16, 256), "cudnn": (8, 128)}  # any multiple of the first, up to the second


def use(settings: Settings | None = None, **keys: Any) -> contextlib.ExitStack:
    """Switch to `settings`, or to `choose(**keys)`. In a `with`, switch back at its end.

    A thread that has not called this follows the main thread's choice.
    """
    sync()  # the next backend knows nothing of the kernels that this one has queued
    undo = in_use.set(settings or choose(**keys))
    undo.callback(sync)
    return undo


def choose(
    gemm: str | Callable[..., None] = "auto", *, scales_loss: bool = False, **keys: Any
) -> Settings:
    """Settle the "auto"s among the `[compute]` keys. An explicit choice is honoured or refused.

    `gemm` may also be your own function f(a, b, out), for float32 stacks of matrices.
    `scales_loss` says that the caller trains with a loss scale, without which "auto" is never fp16.
    """
    asked = ComputeConfig(gemm="auto" if callable(gemm) else gemm, **keys)  # type: ignore[arg-type]
    if asked.device == "cpu":
        return _for_cpu(asked, gemm, remarks=[])
    gpu, why_not = hardware.find_gpu()
    if gpu:
        return _for_gpu(asked, gemm, gpu, scales_loss)
    if asked.device == "cuda":
        raise XtrainError(f'compute.device = "cuda", but {why_not}')
    return _for_cpu(asked, gemm, remarks=[f"using the CPU: {why_not}"])


def _for_gpu(
    asked: ComputeConfig, gemm: str | Callable[..., None], gpu: hardware.GPU, scales_loss: bool
) -> Settings:
    def needs(capability: str) -> str:
        major, minor = gpu.capability
        return f"needs compute capability {capability}, and {gpu.name} has {major}.{minor}"

    precision: str = asked.precision
    has_bf16, remarks = gpu.capability >= (8, 0), []
    if precision == "fp8" and gpu.capability < (8, 9):
        instead = "bf16" if has_bf16 else "fp16"
        raise XtrainError(f'compute.precision = "fp8" {needs("8.9")}. Use "{instead}"')
    if precision in ("bf16", "tf32") and not has_bf16:
        raise XtrainError(f'compute.precision = "{precision}" {needs("8.0")}. Use "fp16" or "fp32"')
    if gemm == "tensor_core" and not has_bf16:
        raise XtrainError(f'compute.gemm = "tensor_core" {needs("8.0")}')
    if gemm == "tensor_core" and precision not in ("auto", "bf16"):
        raise XtrainError('compute.gemm = "tensor_core" needs compute.precision = "bf16"')
    if precision in ("fp8", "tf32") and gemm not in ("auto", "cublas"):
        raise XtrainError(f'compute.precision = "{precision}" needs compute.gemm = "cublas"')

    if precision == "auto" and has_bf16:
        precision = "bf16"
    elif precision == "auto":
        precision = "fp16" if scales_loss else "fp32"
        scaling = " with loss scaling" if scales_loss else ""
        remarks.append(f"using {precision}{scaling}: bf16 {needs('8.0')}")
    return Settings(
        device="cuda",
        precision=precision,
        gemm="cublas" if gemm == "auto" else gemm,
        our_epilogues=gemm == "auto" and gpu.capability == (9, 0),  # only there is it as fast
        attention=asked.attention,
        fused=asked.fused is not False,
        graph=asked.graph,
        tuning=asked.tuning,
        capability=gpu.capability,
        remarks=tuple(remarks),
    )


def _for_cpu(asked: ComputeConfig, gemm: str | Callable[..., None], remarks: list[str]) -> Settings:
    gpu_only = [("precision", "tf32"), ("gemm", "cublas"), ("gemm", "tensor_core"), ("graph", True)]
    for key, value in gpu_only:
        if getattr(asked, key) == value:
            choice = f"compute.{key} = {str(value).lower()}"
            raise XtrainError(f"{choice} needs a GPU, and this is the CPU")
    if gemm == "tiled":
        if not importlib.util.find_spec("numba"):
            raise XtrainError('compute.gemm = "tiled" on the CPU needs numba: pip install numba')
        remarks.append("the tiled GEMM runs in numba's simulator, which suits only tiny models")
    return Settings(
        precision="fp32" if asked.precision == "auto" else asked.precision,
        gemm="numpy" if gemm == "auto" else gemm,
        attention=asked.attention,
        fused=asked.fused is not False,
        tuning=asked.tuning,
        remarks=tuple(remarks),
        cpu=_cpu_backend(asked.cpu),
    )


def _cpu_backend(asked: str) -> str:
    if asked == "auto":
        asked = os.environ.get("XTRAIN_CPU") or "auto"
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
    return f"numba is older than 0.62. {remedy}" if numba.version_info.short < (0, 62) else None


def is_turing(settings: Settings) -> bool:
    """Whether the GPU is of compute capability 7.5, as a T4 is. It has fp16 and no bf16."""
    return settings.device == "cuda" and settings.capability < (8, 0)


def without_flash(settings: Settings) -> str:
    """Turing GPUs have little memory, and no cuDNN attention for what our kernels do not take."""
    if is_turing(settings) and settings.precision == "fp16" and settings.fused:
        return "recomputed"
    return "batched"


def attention_for(
    settings: Settings,
    head_size: int,
    dropout: bool,
    value_size: int | None = None,  # by default the same as that of the queries and keys
    suits_cudnn: bool = True,  # False keeps "auto" from it
) -> str:
    """Settle `compute.attention` for heads of this size: a name in `ops/attention.py`'s table."""
    asked, sizes = settings.attention, (head_size, head_size if value_size is None else value_size)
    if asked != "auto":
        obstacle = _obstacle(settings, asked, sizes)
        if asked == "cudnn" and not obstacle:
            obstacle = hardware.cudnn_problem()
        if obstacle:
            raise XtrainError(f'compute.attention = "{asked}" {obstacle}')
        return asked
    # Any other GEMM is there to see every matmul, and a fused attention kernel does its own.
    if settings.gemm not in ("cublas", "tensor_core"):
        return without_flash(settings)
    has_flash = not _obstacle(settings, "flash", sizes)
    if has_flash and not _outruns_our_kernels(settings):
        return "flash"
    # cuDNN draws its own dropout masks, and ours are to be the same on every device.
    wants_cudnn = suits_cudnn and not dropout and settings.gemm == "cublas"
    if wants_cudnn and not _obstacle(settings, "cudnn", sizes):
        if not (problem := hardware.cudnn_problem()):
            return "cudnn"
        name = "flash" if has_flash else "batched"
        warnings.warn(f"using {name} attention: cuDNN {problem}", stacklevel=1)
    return "flash" if has_flash else without_flash(settings)


def _outruns_our_kernels(settings: Settings) -> bool:
    """Whether the tensor cores need instructions that we lack for their speed, as a B200's do."""
    return settings.capability[0] in hardware.DATA_CENTRE_BLACKWELL


def _obstacle(settings: Settings, attention: str, sizes: tuple[int, int]) -> str | None:
    """Why this implementation cannot run with keys and values of these sizes, or None if it can."""
    if attention in ("loop", "batched"):
        return None
    if settings.device != "cuda" or settings.precision not in ("bf16", "fp16", "fp8"):
        return (
            f"needs cuda and bf16 or fp16, and this is {settings.device} and {settings.precision}"
        )
    step, most = HEAD_SIZES[attention]
    for size in sizes:
        if size % step or not 0 < size <= most:
            return f"needs heads of a multiple of {step} up to {most}, not {size}"
    if attention == "flash":
        fits_every_gpu = max(sizes) <= 128
        fits = fits_every_gpu or package("cuda.flash").fits(*sizes, settings.capability)
        return None if fits else f"needs more shared memory for heads of {max(sizes)} than there is"
    if is_turing(settings):
        return "needs compute capability 8.0"
    if not importlib.util.find_spec("cudnn"):
        return "needs the extra cudnn-cu12 or cudnn-cu13"
    return None
