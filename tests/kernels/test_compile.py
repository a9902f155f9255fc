"""Every kernel that the engine launches compiles for every GPU that it is meant for."""

import functools
import importlib
import itertools
import re

import numpy as np
import pytest

from tests.support.helpers import slow

pytest.importorskip("numba_cuda")
import xtrain
from tests.emulator.driver import PROPERTIES, emulated_gpu
from tests.support.helpers import toy_config, toy_corpus
from xtrain import ops, tensor
from xtrain.backend.cuda import launcher
from xtrain.trainer import Trainer
from xtrain_kernels import compiler, flash

SHARED_BYTES = {
    (7, 5): 64 << 10,
    (8, 0): 163 << 10,
    (8, 9): 99 << 10,
    (9, 0): 227 << 10,
}  # a block's
FLASH = [flash.flash_forward, flash.flash_backward_queries, flash.flash_backward_keys]


@functools.cache
def launches(precision, capability=PROPERTIES.capability):
    """What training steps launch, noted down instead of run."""
    seen = {}

    def note(kernel, grid, block, shared_bytes, args, maps=b""):
        seen[kernel, launcher.flatten(args, isinstance(kernel, compiler.Kernel), [])] = None

    def step(compute, **model):
        config = toy_config(
            "cuda",
            model=dict(width=128, dropout=0.1, **model),
            compute=dict(precision=precision, **compute),
        )
        Trainer(config, corpus=toy_corpus()).step()

    with emulated_gpu(), pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(launcher, "start", note)
        patch.setattr(
            "tests.emulator.driver.PROPERTIES", PROPERTIES._replace(capability=capability)
        )
        patch.setattr("xtrain.optim.Optimizer.raise_if_diverged", lambda *_, **__: None)  # none ran
        step(dict(gemm="tiled"), bias=True)
        step({}, family="llama", heads=1)
        with xtrain.use(device="cuda", precision=precision):
            qkv = tensor(np.ones((1, 8, 3, 64)), requires_grad=True)
            ops.attention(*qkv.chunk(3, 2)).sum().backward()
            ops.cross_entropy(tensor(np.ones((1, 50304)), requires_grad=True), tensor([0]))
            for x in qkv.to(xtrain.backend.current().dtype), tensor([1, 2]):
                best = x.topk(1).values.cumsum(0)
                if best.requires_grad:
                    best.sum().backward()
            routes, x = ops.route(tensor([[0, 1]] * 8), 2), qkv.reshape(8, -1)
            ops.combine(ops.dispatch(x, routes), routes, x[:, :2]).sum().backward()
    return list(seen)


def function_of(kernel):
    return getattr(kernel, "function", kernel)


def for_gpu(kernel, capability):
    """The launches were noted on a GPU that is not a Hopper, which has kernels of its own."""
    for_hopper = {
        factory(size, False, 1, half, False): factory(size, True, 1, half, False)
        for factory, size, half in itertools.product(FLASH, (64, 128), ("bf16", "f16"))
    }
    return for_hopper.get(kernel, kernel) if capability == (9, 0) else kernel


def test_the_steps_reach_every_kernel():
    reached = {function_of(kernel).__qualname__.partition(".")[0] for kernel, _ in launches("bf16")}
    for name in [
        "along",
        "dropout",
        "elementwise",
        "flash",
        "reduce",
        "routing",
        "rows",
        "rowwise",
        "softmax",
    ]:
        module = importlib.import_module(f"xtrain_kernels.{name}")
        factories = {name for name, value in vars(module).items() if hasattr(value, "cache_info")}
        assert factories <= reached
    assert "gemm_tiled" in reached


@pytest.mark.parametrize(
    "precision, capability",
    [
        ("fp16", (7, 5)),
        ("bf16", (8, 0)),
        ("bf16", (9, 0)),
        slow("fp32", (7, 5)),
        slow("bf16", (8, 9)),
    ]
    + [slow("fp16", capability) for capability in [(8, 0), (8, 9), (9, 0)]],
    ids=str,
)
def test_no_float64_and_no_more_shared_memory_than_the_gpu_has(precision, capability):
    for kernel, kinds in (
        launches(precision, (7, 5)) if capability < (8, 0) else launches(precision)
    ):
        kernel = for_gpu(kernel, capability)
        name, ptx = function_of(kernel).__qualname__, compiler.to_ptx(kernel, kinds, capability)
        assert ".f64" not in ptx, name
        static = sum(map(int, re.findall(r"\.shared .*\[(\d+)\];", ptx)))
        assert static + getattr(kernel, "shared_bytes", 0) <= SHARED_BYTES[capability], name
        assert compiler.to_cubin(ptx, capability).startswith(b"\x7fELF"), name


def test_every_variant_has_its_own_name_in_the_cache():
    everything = {*launches("fp32"), *launches("bf16"), *launches("fp16", (7, 5))}
    assert len({compiler.fingerprint(*launch, (8, 0)) for launch in everything}) == len(everything)
