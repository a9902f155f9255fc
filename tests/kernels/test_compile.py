"""Every kernel that the engine launches compiles for every supported GPU, and fits it."""

import contextlib
import functools
import importlib
import itertools
import pkgutil
import re
import struct

import numpy as np
import pytest

from tests.support.helpers import slow

pytest.importorskip("numba_cuda")
import xtrain
import xtrain_kernels
from tests.emulator.driver import PROPERTIES, emulated_gpu
from tests.support.helpers import toy_config, toy_corpus
from xtrain import ops, tensor
from xtrain.backend.cuda import driver, flash, fp8, launcher
from xtrain.generate import generate_ids
from xtrain.trainer import Trainer
from xtrain_kernels import compiler, tilings
from xtrain_kernels.limits import LIMITS, REGISTERS

# The most shared memory that one block may ask for, in KiB, from the CUDA programming guide.
BLOCK_KIB = {
    (7, 5): 64,
    (8, 0): 163,
    (8, 6): 99,
    (8, 9): 99,
    (9, 0): 227,
    (10, 0): 227,
    (12, 0): 99,
}


def step(precision, compute=(), **model):
    config = toy_config(
        "cuda",
        model=dict(width=128, dropout=0.1) | model,
        compute=dict(compute, precision=precision),
    )
    trainer = Trainer(config, corpus=toy_corpus())
    trainer.step()
    return trainer


def attend(size, value_size, batch=1, length=8):
    shapes = [(batch, length, 1, size)] * 2 + [(batch, length, 1, value_size)]
    ops.attention(
        *(tensor(np.ones(shape), requires_grad=True) for shape in shapes)
    ).sum().backward()


def training(precision, capability):
    step(precision, dict(gemm="tiled"), bias=True)
    step(precision, family="llama", heads=1)
    attend(64, 64)
    ops.cross_entropy(tensor(np.ones((1, 50304)), requires_grad=True), tensor([0]))
    x = tensor(np.ones((8, 192)), requires_grad=True)
    for y in x.to(xtrain.backend.current().dtype), tensor([1, 2]):
        best = y.topk(1).values.cumsum(0)
        if best.requires_grad:
            best.sum().backward()
    routes = ops.route(tensor([[0, 1]] * 8), 2)
    ops.combine(ops.dispatch(x, routes), routes, x[:, :2]).sum().backward()


def the_rest(precision, capability):
    """Other heads, documents, our own GEMM, FP8, and sampling."""
    for size, value_size in (64, 64), (128, 128), (80, 80), (192, 128), (256, 256):
        attend(size, value_size)
        attend(size, value_size, batch=20, length=1024)  # on Hopper, in specialised blocks
    x = tensor(np.ones((1, 8, 1, 64)))
    ops.attention(x, x, x, documents=tensor([[0] * 8]))
    if precision == "bf16":
        step(precision, dict(gemm="tensor_core"), experts=2, dropout=0.0)
        with xtrain.use(device="cuda", precision=precision, gemm="tensor_core"):
            logits = ops.linear(tensor(np.ones((8, 8))), tensor(np.ones((256, 8))))
            ops.cross_entropy(logits, tensor([0] * 8), final=True)
    if capability >= (8, 9):
        step("fp8", width=1024, heads=16, context=32, dropout=0.0)
    model = step(precision, family="llama", heads=1, context=1024, dropout=0.0).model
    with contextlib.suppress(xtrain.XtrainError):  # no kernel ran, so the logits may be NaN
        next(iter(generate_ids(model, [1, 2], tokens=1000, top_p=0.9)))


@functools.cache
def launches(work, precision, capability):
    """What it launches on such a GPU, noted down instead of run: (kernel, kinds, threads)."""
    seen = {}

    def note(kernel, grid, block, shared_bytes, args, maps=b""):
        kinds = launcher.flatten(args, isinstance(kernel, compiler.Kernel), [])
        seen[kernel, kinds, int(np.prod(block))] = None

    with emulated_gpu(), pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(launcher, "start", note)
        patch.setattr(driver, "tensor_map", lambda *_: b"")
        patch.setattr(driver, "sm_count", lambda: 40)
        patch.setattr(flash, "_tensor_map", lambda *_: b"")  # which would remember those
        # No kernel fills this array, so later tests must not find it in the cache.
        patch.setattr(fp8, "_guesses", functools.cache(fp8._guesses.__wrapped__))
        patch.setattr(
            "tests.emulator.driver.PROPERTIES", PROPERTIES._replace(capability=capability)
        )
        patch.setattr("xtrain.optim.Optimizer.raise_if_diverged", lambda *_, **__: None)  # none ran
        with xtrain.use(device="cuda", precision=precision):
            work(precision, capability)
    return list(seen)


def name_of(kernel):
    return getattr(kernel, "function", kernel).__qualname__.partition(".")[0]


def registers_in(cubin):
    """The attribute 0x2f of the section .nv.info holds a function's number and its registers."""
    records = re.findall(rb"\x04\x2f\x08\x00.{4}(.\x00\x00\x00)", cubin, re.DOTALL)
    return max(struct.unpack("<I", record)[0] for record in records)


def check(kernel, kinds, threads, capability):
    name, ptx = name_of(kernel), compiler.to_ptx(kernel, kinds, capability)
    assert ".f64" not in ptx, name
    static = sum(map(int, re.findall(r"\.shared .*\[(\d+)\];", ptx)))
    shared_bytes = static + getattr(kernel, "shared_bytes", 0)
    assert shared_bytes <= BLOCK_KIB[capability] << 10 and threads <= 1024, name

    cubin = compiler.to_cubin(ptx, capability)
    registers = -(-registers_in(cubin) // 8) * 8
    blocks = min(
        LIMITS[capability].resident(threads, shared_bytes), REGISTERS // registers // threads
    )
    plans_on_it = name.startswith(("flash", "gemm_ampere", "gemm_hopper"))
    assert blocks >= (kernel.resident if plans_on_it else 1), name
    if "setmaxnreg" in ptx:
        assert b"\x01\x54\x00\x00" in cubin, name  # the attribute that says it was not ignored
        assert registers == REGISTERS // threads // 8 * 8, name  # or a group would wait for ever


def test_the_work_reaches_every_kernel():
    everything = launches(training, "bf16", (9, 0)) + launches(the_rest, "bf16", (9, 0))
    everything += launches(the_rest, "bf16", (8, 0))
    factories = {"gemm_tiled"}
    for module in pkgutil.walk_packages(xtrain_kernels.__path__, "xtrain_kernels."):
        if ".ladder" not in module.name:  # the lessons' kernels are in test_ladder.py
            for name, value in vars(importlib.import_module(module.name)).items():
                is_cached = hasattr(value, "cache_info")
                if is_cached and value.__annotations__["return"] is compiler.Kernel:
                    factories.add(name)
    assert factories <= {name_of(kernel) for kernel, _, _ in everything}


@pytest.mark.parametrize(
    "work, precision, capability",
    [
        (training, "bf16", (9, 0)),
        slow(training, "fp16", (7, 5)),
        slow(training, "bf16", (12, 0)),
        slow(training, "fp32", (7, 5)),
        slow(the_rest, "fp16", (7, 5)),
        *[slow(training, "bf16", capability) for capability in [(8, 0), (8, 6), (8, 9), (10, 0)]],
        *[slow(training, "fp16", capability) for capability in [(8, 0), (8, 9), (9, 0)]],
        *[slow(the_rest, "bf16", capability) for capability in LIMITS if capability >= (8, 0)],
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_no_float64_and_no_more_than_the_gpu_has(work, precision, capability):
    noted = launches(work, precision, capability)
    if work is not training:
        noted = [
            launch for launch in noted if launch not in launches(training, precision, capability)
        ]
    for launch in noted:
        check(*launch, capability)


@pytest.mark.parametrize("capability", LIMITS, ids=str)
def test_every_size_of_head_fits_or_is_refused(capability):
    most = {64: 256, 99: 384}.get(BLOCK_KIB[capability], 512)  # columns of a key and a value
    for sizes in itertools.product(range(16, 257, 16), repeat=2):
        assert flash.fits(*sizes, capability) == (
            sum(-(-size // 64) * 64 for size in sizes) <= most
        )
        for role in ("forward", "queries", "keys") if flash.fits(*sizes, capability) else ():
            streams = [tilings.simple(role, *sizes, capability)]
            if capability == tilings.HOPPER:
                streams.append(tilings.specialised(role, *sizes))
            for stream in streams:
                assert stream.resident >= 1
                assert stream.resident * stream.shared_bytes <= BLOCK_KIB[capability] << 10


def test_every_variant_has_its_own_name_in_the_cache():
    cases = [("fp32", (8, 0)), ("bf16", (8, 0)), ("bf16", (8, 6)), ("fp16", (7, 5))]
    everything = {launch[:2] for case in cases for launch in launches(training, *case)}
    assert len({compiler.fingerprint(*launch, (8, 0)) for launch in everything}) == len(everything)
