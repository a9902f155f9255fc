"""What this machine supports, and why not the rest."""

import contextlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence

from xtrain import __version__, backend
from xtrain.backend import choices, hardware
from xtrain.backend.cpu.measuring import usable_cores
from xtrain.config import Config, apply_overrides
from xtrain.diagnostics import self_test
from xtrain.errors import XtrainError
from xtrain.files import cache_dir

PACKAGES = [
    "numpy",
    "tokenizers",
    "numba",
    "numba-cuda",
    "cuda-bindings",
    "cuda-core",
    "cuda-toolkit",
    "nvidia-nvjitlink",
    "nvidia-nvjitlink-cu12",
    "nvmath-python",
    "nvidia-cublas",
    "nvidia-cublas-cu12",
    "nvidia-cudnn-frontend",
    "mpi4py",
    "nccl4py",
]
CHOICES: dict[str, list[str | bool]] = {
    "device": ["cpu", "cuda"],
    "precision": ["fp32", "tf32", "bf16", "fp16", "fp8"],
    "gemm": ["cublas", "tiled"],
    "attention": ["loop", "batched", "flash", "cudnn"],
    "graph": [True],
}
# The start of a path on Unix or Windows, and then names that each end in a slash of either kind.
_FOLDERS = re.compile(r"""(?<!\w)(~|[A-Za-z]:)?[\\/]+([^\\/\n'":]+[\\/]+)+""")


def compile_problem(capability: tuple[int, int]) -> str | None:
    """Packages that import may still not work together. The cache is passed by, to see that."""
    try:
        from xtrain.backend.cuda.launcher import compile_kernel
        from xtrain_kernels.ladder.naive import gemm_naive

        compile_kernel(gemm_naive, ("*float32",) * 3 + ("int64",) * 3, capability)
    except Exception as error:  # each library fails in its own way
        return f"{error}" if isinstance(error, XtrainError) else f"{type(error).__name__}: {error}"
    return None


def _verdict(key: str, value: str | bool, compiles: bool) -> str:
    try:
        settings = backend.choose(scales_loss=True, **{key: value})  # type: ignore[arg-type]
        backend.attention_for(settings, head_size=64, dropout=False)
    except XtrainError as error:
        return f"no: {error}"
    if settings.device == "cuda" and not compiles:
        return "no: kernels do not compile"
    emulated = settings.device == "cpu" and key == "precision" and value != "fp32"
    return "yes, emulated by rounding" if emulated else "yes"


def _about_cpu() -> str:
    if problem := choices.numba_problem():
        return f"NumPy alone. Compiled kernels train 1.5 to 3 times as fast, but {problem}"
    if backend.choose(device="cpu").cpu == "numpy":
        return "NumPy alone, as XTRAIN_CPU asks"
    from xtrain.backend.compiled import native

    return f"kernels compiled by numba for {native.PROCESSOR}; threads: {usable_cores()}"


def _about_machine() -> tuple[list[str], bool]:
    """Lines on the packages and the processors, and whether a GPU's kernels compile."""
    lines = [f"xtrain {__version__} on Python {platform.python_version()}, {platform.platform()}"]
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append(f"  {name} {importlib.metadata.version(name)}")
    gpu, why_not = hardware.find_gpu()
    about = "GPU: {}, compute capability {}.{}, driver for CUDA {}.{}"
    problem = gpu and compile_problem(gpu.capability)
    if gpu:
        lines.append(about.format(gpu.name, *gpu.capability, *gpu.driver))
        lines.append(f"kernels do not compile: {problem}" if problem else "kernels compile")
    else:
        lines.append(f"GPU: none, since {why_not}")
    return [*lines, f"CPU: {_about_cpu()}"], not problem


def show() -> None:
    lines, compiles = _about_machine()
    print(*lines, f"cache: {cache_dir()}", sep="\n")
    auto = backend.choose(scales_loss=True)
    attention = backend.attention_for(auto, head_size=64, dropout=False)
    picks = f"{auto.device}, {auto.precision}, gemm {auto.gemm}, attention {attention}"
    print(f"auto picks: {picks} (for heads of 64)")
    if auto.precision == "fp16":
        print(f"  and {backend.choose().precision} for sampling, scoring and a loop of your own")
    for key, values in CHOICES.items():
        for value in values:
            print(f"  {f'{key} = {value}'.lower():<21}{_verdict(key, value, compiles)}")


def check(overrides: Sequence[str]) -> bool:
    """Print the self-test's report, and return whether every fast path passed."""
    asked = apply_overrides(Config(), overrides).compute
    print(*map(_without_folders, _about_machine()[0]), sep="\n")
    print("\nEach row turns on one more fast path, and trains and samples three small models.")
    print(f"{'':<22}{'result':<8}{'error':>8}{'tokens/s':>13}", flush=True)
    for outcome in self_test.run(asked):
        name, off = outcome.path.name, outcome.path.off
        if outcome.problem:
            print(f"{name:<22}FAILED: {_without_folders(outcome.problem)}")
            if off:
                others = [x for x in overrides if x.split("=")[0] != off.split("=")[0]]
                again = " ".join(["xtrain info --check", *others, off])
                print(f"\nTo turn this path off, add {off} to your commands.")
                print(f"To check the others without it: {_without_folders(again)}")
            return False
        print(f"{name:<22}{'ok':<8}{outcome.error:8.0e}{outcome.tokens_per_s:13,.0f}", flush=True)
    print("\nEvery fast path agrees with the reference.")
    return True


def _without_folders(text: str) -> str:
    """Of each path only the file's name is kept, since a folder may name its owner."""
    text = re.sub(re.escape(os.path.expanduser("~")) + r"\b", "~", text)
    return _FOLDERS.sub(".../", text)
