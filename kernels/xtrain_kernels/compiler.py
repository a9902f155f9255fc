"""From a Python function and its argument types to machine code, for any GPU, without one."""

import contextvars
import dataclasses
import functools
import hashlib
import re
import types as python_types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias
from unittest import mock

import numba
import numba_cuda
from numba import cuda
from numba.cuda import dispatcher, types
from numba.cuda.cudadrv.nvvm import NVVM

Capability = tuple[int, int]
compiling_for = contextvars.ContextVar("compiling_for", default=(8, 0))  # `ptx.py` asks


class LinkError(RuntimeError):
    """The linker refused some PTX. The message holds its log."""


class UnknownGPU(LinkError):
    """The linker cannot make code for this compute capability."""


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A function that takes arrays as flat pointers, with what its launch needs to know."""

    function: Callable[..., None]
    threads: int
    shared_bytes: int = 0
    resident: int = 1  # blocks that must fit on an SM at once; this caps the registers
    tensor_maps: int = 0  # how many it is given, in a first parameter that is added to its PTX


Compilable: TypeAlias = Kernel | Callable[..., None]  # or a plain numba function
# An argument's type: None, "int64", "*float32" (a pointer), "float32[2]" (a 2-D array), or a tuple.
Kind: TypeAlias = "str | None | tuple[Kind, ...]"


def kernel(*fields: int, **named: int) -> Callable[..., Kernel]:
    """A decorator, which takes the fields of `Kernel` that follow its function."""
    return lambda function: Kernel(function, *fields, **named)


def _numba_type(kind: Kind) -> types.Type:
    if kind is None:
        return types.none
    if isinstance(kind, tuple):
        return types.Tuple([_numba_type(item) for item in kind])
    if kind.startswith("*"):
        return types.CPointer(_numba_type(kind[1:]))
    if kind.endswith("]"):
        element, dimensions = kind[:-1].split("[")
        return types.Array(_numba_type(element), int(dimensions), "A")
    if kind.startswith("float8"):
        return types.uint8
    return getattr(types, {"bfloat16": "uint16", "bool": "boolean"}.get(kind, kind))


def _architecture(capability: Capability) -> tuple[int | str, ...]:
    return (9, 0, "a") if capability == (9, 0) else capability  # "a" admits Hopper's own wgmma


def _function_and_bounds(target: Compilable) -> tuple[Callable[..., None], tuple[int, int] | None]:
    if isinstance(target, Kernel):
        return target.function, (target.threads, target.resident)
    return target, None


def to_ptx(target: Compilable, kinds: tuple[Kind, ...], capability: Capability) -> str:
    """Compile a `Kernel`, or a plain numba function, to PTX."""
    function, launch_bounds = _function_and_bounds(target)
    gpu = python_types.SimpleNamespace(compute_capability=capability)
    context = contextvars.copy_context()
    context.run(compiling_for.set, capability)
    signature = types.void(*map(_numba_type, kinds))
    compile_ptx = functools.partial(
        cuda.compile_ptx, cc=_architecture(capability), launch_bounds=launch_bounds
    )
    with (
        # A call to a device function asks for the current GPU, and there may be none.
        mock.patch.object(dispatcher, "get_current_device", lambda: gpu),
        # numba leaves reference cycles that hold every frame of its stack. On the caller's thread
        # they would keep a model's activations alive until the next garbage collection.
        ThreadPoolExecutor(1) as thread,
    ):
        code, _ = thread.submit(lambda: context.run(compile_ptx, function, signature)).result()
    if isinstance(target, Kernel) and target.tensor_maps:  # numba has no way to declare them
        maps = f".param .align 64 .b8 tensor_maps[{128 * target.tensor_maps}],"
        return re.sub(r"\.entry \S+\(", rf"\g<0>\n\t{maps}", str(code))
    return str(code)


def _as_whole_program(ptx: str, architecture: str) -> bytes:
    """The PTX as the inline assembly of an empty module for link-time optimisation.

    Given plain PTX, the linker expects further files, and so ignores a trade of registers.
    """
    from cuda.bindings import nvvm

    lines = ptx.partition(".address_size 64")[2].replace('"', r"\22").splitlines()
    module = [
        'target triple = "nvptx64-nvidia-cuda"',
        f'target datalayout = "{NVVM().data_layout}"',
        *(f'module asm "{line}"' for line in lines),
        "!nvvmir.version = !{!0}",
        "!0 = !{i32 2, i32 0}",
    ]
    source, program = "\n".join(module).encode(), nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, source, len(source), "kernel")
        options = [f"-arch={architecture.replace('sm', 'compute')}", "-gen-lto"]
        nvvm.compile_program(program, len(options), options)
        result = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, result)
        return bytes(result)
    finally:
        nvvm.destroy_program(program)


def to_cubin(ptx: str, capability: Capability) -> bytes:
    """Assemble here, since a driver refuses PTX from a toolkit newer than itself."""
    from cuda.bindings import nvjitlink  # cuda.core's Linker needs a driver in its older versions

    linker_name = "nvJitLink {}.{}".format(*nvjitlink.version())
    architecture = "sm_" + "".join(map(str, _architecture(capability)))
    options, kind, source = [f"-arch={architecture}"], nvjitlink.InputType.PTX, ptx.encode() + b"\0"
    if "setmaxnreg" in ptx:
        options.append("-lto")
        kind, source = nvjitlink.InputType.LTOIR, _as_whole_program(ptx, architecture)
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        raise UnknownGPU(f"{linker_name} does not know {architecture} ({error})") from None
    try:
        nvjitlink.add_data(linker, kind, source, len(source), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        reason = " ".join(log.rstrip(b"\0").decode(errors="replace").split())
        raise LinkError(f"{linker_name} cannot assemble a kernel ({error}): {reason}") from None
    finally:
        nvjitlink.destroy(linker)


@functools.cache
def _source_digest() -> str:
    """Covers every file here, since any kernel may inline a helper from any other."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


@functools.cache
def _toolkit() -> tuple[object, ...]:
    """What compiles and assembles. NVVM calls every release 2.0, so its file's size stands in."""
    from cuda.bindings import nvjitlink
    from cuda.pathfinder import load_nvidia_dynamic_lib

    files = [Path(load_nvidia_dynamic_lib(name).abs_path) for name in ("nvvm", "nvJitLink")]
    sizes = [file.stat().st_size for file in files]
    return numba.__version__, numba_cuda.__version__, nvjitlink.version(), sizes


def _constants(function: Callable[..., object]) -> list[object]:
    """What a kernel's factory fixed at compile time: the variables that the kernel closes over."""
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return [
        (value.__qualname__, _constants(value)) if callable(value) else value for value in values
    ]


def fingerprint(target: Compilable, kinds: tuple[Kind, ...], capability: Capability) -> str | None:
    """A name that changes whenever the machine code would. None for functions that are not ours."""
    function, launch_bounds = _function_and_bounds(target)
    if not function.__module__.startswith(f"{__package__}."):
        return None
    facts = _source_digest(), _toolkit(), function.__qualname__, _constants(function)
    digest = hashlib.sha256(repr((facts, launch_bounds, kinds, capability)).encode()).hexdigest()
    return f"{function.__qualname__.partition('.')[0]}-{digest[:24]}"
