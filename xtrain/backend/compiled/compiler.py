"""Python source to object code, by numba. `native.py` runs this file as a process of its own.

A first step is watched for its memory, which would count the compiler's and slow it threefold.
"""

import json
import sys

import llvmlite.binding as llvm
import numba

from xtrain.backend.compiled.kernels import vectors
from xtrain.backend.compiled.native import machine


def to_llvm(source: str) -> llvm.ModuleRef:
    """The source may use all of `vectors`, and defines `entry`, a function of three int64."""
    names = dict(vars(vectors))
    exec(source, names)
    compiled = numba.cfunc("void(int64, int64, int64)", error_model="numpy")(names["entry"])
    module = llvm.parse_assembly(compiled.inspect_llvm())
    # With nothing else visible, LLVM sees that no error can arise, and drops the calls into Python.
    for item in [*module.functions, *module.global_variables]:
        if item.name == compiled.native_name:
            item.name = "entry"
        elif not item.is_declaration:
            item.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine(), llvm.PipelineTuningOptions()))
    if any(x.is_declaration and not x.name.startswith("llvm.") for x in module.functions):
        raise TypeError("a kernel can neither raise, nor allocate, nor call a library")
    return module


if __name__ == "__main__":
    for line in sys.stdin:
        print("code", machine().emit_object(to_llvm(json.loads(line))).hex(), flush=True)
