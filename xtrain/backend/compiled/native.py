"""From a kernel's source to machine code in memory, by way of the cache.

numba compiles the source, and what is kept is plain object code. Loading that takes a millisecond.
A run that compiles loads the same bytes as a later one, so the two give the same bits.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from xtrain.backend import kernel_cache
from xtrain.errors import XtrainError

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
TRIPLE = llvm.get_process_triple()
# numba's own variables choose another processor: "haswell" and "" give AVX2.
PROCESSOR = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
LANES = 32 if "+avx512f" in FEATURES else 16  # floats in a vector: two registers, or four on Arm
_PACKAGE = Path(__file__).parent
_compiling = threading.Lock()


@functools.cache
def address(source: str) -> int:
    """The address of the function `entry` that this Python source defines. It takes 3 int64."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code(source)))
    engine.finalize_object()
    result = engine.get_function_address("entry")
    engine.detach()  # never freed: a worker thread may still be in this code as Python exits
    return result


def machine_code(source: str) -> bytes:
    name = "cpu-" + hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:32]
    code = kernel_cache.read(name)
    if code is None:
        code = _compile(source)
        kernel_cache.write(name, code)
    return code


def _compile(source: str) -> bytes:
    """Send the compiler's process a line of JSON. It answers with "code", and the code in hex."""
    with _compiling:
        compiler = _compiler(os.getpid())
        assert compiler.stdout is not None
        try:
            print(json.dumps(source), file=compiler.stdin, flush=True)
            answer = next(line for line in compiler.stdout if line.startswith("code "))
            return bytes.fromhex(answer.removeprefix("code "))
        except BaseException as error:  # after Ctrl-C too, or its answer would go to the next asker
            compiler.kill()
            _compiler.cache_clear()
            if not isinstance(error, OSError | StopIteration):
                raise
    raise XtrainError('numba failed to compile a kernel. compute.cpu = "numpy" does without it')


@functools.cache
def _compiler(parent: int) -> subprocess.Popen[str]:
    """One for each `parent`, since a fork must not share it. It ends when its input does."""
    print("compiling kernels for this processor; later runs find them cached", file=sys.stderr)
    path = str(_PACKAGE.parents[2]), os.environ.get("PYTHONPATH")  # this very xtrain
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "xtrain.backend.compiled.compiler"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def machine() -> llvm.TargetMachine:
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(PROCESSOR, FEATURES, opt=3, jit=True)


@functools.cache
def _toolchain() -> bytes:
    """All that the machine code depends on, besides its own source."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {TRIPLE} {PROCESSOR} {FEATURES}".encode())
    for file in sorted(_PACKAGE.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.digest() + sys.version.encode()
