"""fp16 on a GPU: its arrays, its kernels, its loss scale under replay, and Turing's variant."""

import functools
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import xtrain
from tests.support import attention, flash, runs
from tests.support.helpers import (
    assert_close,
    assert_same_bits,
    check,
    switched,
    toy_config,
    toy_corpus,
)
from tests.support.training import MODELS, check_gradients, set_scale, state_after, toy_trainer
from xtrain import XtrainError, backend, checkpoint, float16, float32, ops, tensor
from xtrain.backend import hardware, program
from xtrain.backend.matmuls import with_epilogue
from xtrain.optim import loss_scale
from xtrain.train import train
from xtrain.trainer import Trainer

FP16, NO_CLIP = dict(precision="fp16"), dict(clip=0)
SIXTEEN_ROUNDINGS = 4 * 2.0**-11  # they add up as √16
slow_to_emulate = pytest.mark.slow_to_emulate


@functools.cache
def assembled_for(present, kernel, kinds, capability, shared_bytes):
    from xtrain.backend.cuda import driver
    from xtrain_kernels import compiler

    ptx = compiler.to_ptx(kernel, kinds, capability)
    return driver.load(compiler.to_cubin(ptx, present), ptx, shared_bytes)


@pytest.fixture
def turing(cuda, request, monkeypatch):
    """The GPU passes for a T4. A real one runs the PTX for 7.5, assembled for itself."""
    present = hardware.find_gpu()[0]
    t4 = present._replace(name="Tesla T4", capability=(7, 5))
    monkeypatch.setattr(hardware, "find_gpu", lambda: (t4, ""))
    if request.node.get_closest_marker("gpu"):
        load = functools.partial(assembled_for, present.capability)
        monkeypatch.setattr("xtrain.backend.cuda.launcher.load", load)
    with xtrain.use(device="cuda", precision="fp16"):
        yield cuda


@pytest.fixture(params=["present", "turing"])
def either(cuda, request):
    """The GPU as it is, and as a T4."""
    return request.getfixturevalue("turing") if request.param == "turing" else cuda


# ---- Numbers ----


def hard_to_round():
    """Every finite float16, the ties between them, those ties' neighbours, and what overflows."""
    exact = np.arange(0x7C00, dtype=np.uint16).view(float16).astype(float32)
    ties = np.append((exact[1:] + exact[:-1]) / 2, float32.type(65520))
    near = [np.nextafter(ties, float32.type(to)) for to in (0, np.inf)]
    values = np.concatenate([exact, ties, *near, np.array([1e-30, 1e30, np.inf, np.nan], float32)])
    return np.concatenate([values, -values])


def check_rounding(values):
    expected, x = torch.tensor(values).half().numpy(), backend.array(values)
    narrow = backend.cast(x, float16)
    results = narrow, backend.cast(narrow, float32), backend.elementwise(program.round_to_fp16, x)
    for result in results:
        np.testing.assert_array_equal(backend.to_numpy(result), expected)


def test_rounding_is_pytorch_s(either):
    check_rounding(hard_to_round())
    check_rounding(hard_to_round()[::999])  # an odd number, which go one at a time


@pytest.mark.slow
def test_the_compiled_cpu_backend_rounds_as_pytorch_does():
    with xtrain.use(device="cpu", cpu="numba"):
        check_rounding(hard_to_round())


def test_a_cast_in_the_middle_of_a_chain_rounds(device):
    x = np.random.default_rng(0).standard_normal((4, 8), float32)
    got = (tensor(x) * 3).to(float16).to(float32) * 5
    np.testing.assert_array_equal(got.numpy(), (x * 3).astype(float16).astype(float32) * 5)


def test_other_libraries_see_float16(cuda):
    assert tensor([1.0], float16).data.__cuda_array_interface__["typestr"] == "<f2"


def test_matmuls_sum_in_float32(cuda):
    """In float16, a sum of ones would stop at 2,048."""
    ones = backend.array(np.ones((16, 8192), float16))
    for dtype in float16, float32:
        result = backend.matmul(ones, ones.T, backend.empty((16, 16), dtype))
        assert (backend.to_numpy(result) == 8192).all()


def test_gelu_is_an_epilogue_of_the_matmuls(cuda, monkeypatch):
    def mlp(lib, gelu, x, up, bias, down):
        return lib.linear(gelu(lib.linear(x / 8, up, bias)), down)

    theirs = functools.partial(torch.nn.functional.gelu, approximate="tanh")
    monkeypatch.setattr("xtrain.backend.matmuls.with_epilogue", spy := Mock(wraps=with_epilogue))
    check(
        [(48, 64), (256, 64), (256,), (64, 256)],
        functools.partial(mlp, ops, ops.gelu),
        functools.partial(mlp, torch.nn.functional, theirs),
        float16,
        ops=3,
    )
    assert spy.called


# ---- Flash attention ----

CASES = [(2, 127, 2, 2, 64, 0), (1, 200, 4, 2, 64, 0.25), (1, 130, 2, 1, 128, 0)]
EVERYTHING = flash.OPTIONS["everything"]
AT_SIZE = [*((case, {}) for case in flash.LARGE), *flash.LARGE_OPTIONS.values()]


def test_turing_s_flash(turing):
    flash.compare("flash", (1, 130, 2, 1, 64, 0.25), dtype=float16)


@slow_to_emulate
@pytest.mark.parametrize("case, options", [*((case, {}) for case in CASES), EVERYTHING])
def test_flash_against_float64(either, case, options):
    flash.compare("flash", case, dtype=float16, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["cuda"], indirect=True)
@pytest.mark.parametrize("case, options", AT_SIZE)
def test_flash_at_size(either, case, options):
    flash.compare("flash", case, dtype=float16, **options)
    assert flash.distinct_results("flash", case, float16, **options) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_for_other_gpus_on_hopper(gpu, case, monkeypatch):
    flash.as_on(monkeypatch, (8, 0))
    flash.compare("flash", case, dtype=float16)


@pytest.mark.gpu
def test_cudnn(gpu):
    for dtype in xtrain.bfloat16, float16:  # the second must not get the plan of the first
        flash.compare("cudnn", (2, 127, 2, 2, 64, 0), dtype=dtype)


@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
@pytest.mark.parametrize("size, blocks", [(64, 2), (128, 1)])
def test_turing_s_blocks_fit_its_shared_memory(cuda, size, blocks):
    from xtrain_kernels import tilings

    for role in "forward", "queries", "keys":
        assert blocks * tilings.simple(role, size, size, (7, 5)).shared_bytes <= 64 << 10


# ---- Attention on Turing, where flash does not apply ----


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "window" else slow_to_emulate)
        for name in attention.OPTIONS
    ],
)
def test_recomputed_attention(turing, name):
    assert backend.attention_for(backend.current(), 8, False) == "recomputed"
    attention.compare(attention.OPTIONS[name], size=8, dtype=float16)


@slow_to_emulate
@pytest.mark.parametrize("fused", [True, False])
def test_recomputed_attention_drops_what_the_stored_one_does(turing, fused):
    def results(kind):
        xtrain.manual_seed(0)
        *inputs, grad = (tensor(x, float16, True) for x in flash.draw(2, 24, 4, 2, 8, float16))
        with switched(attention=kind):
            y = ops.attention(*inputs, 0.25)
            y.backward(grad.detach())
        return y.numpy(), *(x.grad.numpy() for x in inputs)

    for ours, reference in zip(results("auto"), results("loop"), strict=True):
        assert_close(ours, reference, SIXTEEN_ROUNDINGS)


@pytest.mark.parametrize("size, option", [(64, ""), (64, "mask"), (8, ""), (8, "documents")])
def test_turing_keeps_no_weights_for_backward(turing, size, option, monkeypatch):
    monkeypatch.setattr("xtrain.backend.cuda.launcher.start", lambda *args: None)  # sizes will do
    length, heads = 512, 4
    ones = tensor(np.ones((1, length), np.int32))
    options = {option: ones} if option else {}

    def kept(kind):
        qkv = tensor(np.ones((1, length, 3 * heads, size)), float16, requires_grad=True)
        with switched(attention=kind), backend.measure_memory(2**30) as usage:
            y = ops.attention(*qkv.chunk(3, 2), **options)
            assert y.array.shape == (1, length, heads, size)
        return usage.kept

    one_head = 2 * length**2
    vectors = 5 * 2 * length * heads * size  # q, k, v, the result, and as much again
    mask = 2 * one_head * (option == "mask")  # it is kept in float32, once for all heads
    assert kept("auto") - mask < vectors + one_head / 4
    assert kept("batched") > heads * one_head


# ---- Training ----

FAST = dict(width=128, context=16)
TRAINED = {
    "gpt2 with flash": FAST | dict(bias=True),
    "llama with flash": FAST | dict(family="llama", kv_heads=1),
    "gpt2-odd": MODELS["gpt2-odd"],
    "llama": MODELS["llama"],
    "experts": dict(width=32, experts=2, active_experts=2, balance=0.5),
}


@slow_to_emulate
@pytest.mark.parametrize("name", TRAINED)
def test_gradients_are_pytorch_s(either, name):
    sections = dict(model=TRAINED[name], optim=NO_CLIP, train=dict(accumulate=2))
    trainer = toy_trainer(either, **sections, compute=FP16)
    set_scale(trainer, 1024)
    check_gradients(trainer, SIXTEEN_ROUNDINGS)
    assert trainer.metrics()["overflows"] == 0
    for p in trainer.model.parameters():  # the copies that the optimizer keeps
        assert p.to(float16).numpy().tobytes() == p.numpy().astype(float16).tobytes()


@pytest.mark.slow_to_emulate
def test_a_replay_skips_an_overflow(turing):
    trainer = toy_trainer(turing, optim=NO_CLIP, compute=dict(precision="auto", graph=True))
    assert trainer.settings.precision == "fp16"
    set_scale(trainer, 1024)
    check_gradients(trainer, SIXTEEN_ROUNDINGS)
    before = state_after(trainer, 1)
    assert trainer.replay.captured
    trainer.model.forward = None  # from here on only the graph may run
    set_scale(trainer, 2**30)
    assert_same_bits(state_after(trainer, 1), before)
    found = trainer.metrics()
    assert (found["loss_scale"], found["overflows"]) == (2**29, 1) and 3 < found["loss"] < 5
    set_scale(trainer, 1024)
    after = state_after(trainer, 1)
    assert all(np.isfinite(x).all() and (x != before[k]).any() for k, x in after.items())


@slow_to_emulate
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_runs_repeat_bit_for_bit_replayed_or_not(either, name, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)

    def run(graph):
        sections = dict(model=dict(width=64, heads=1, dropout=0.1), optim=dict(name=name))
        trainer = toy_trainer(either, **sections, compute=FP16 | dict(graph=graph))
        state_after(trainer, 2)
        set_scale(trainer, 2**32)
        state_after(trainer, 1)
        set_scale(trainer, 256)
        state = state_after(trainer, 2)
        assert trainer.metrics()["loss_scale"] == 512 and trainer.metrics()["overflows"] > 0
        return state

    assert_same_bits(run(True), run(False))


def test_muon_keeps_a_gradient_too_faint_for_fp16():
    def change(precision):
        trainer = toy_trainer("cpu", optim=dict(name="muon"), compute=dict(precision=precision))
        optimizer = trainer.optimizer
        before = optimizer.weights.copy()
        with backend.use(trainer.settings):
            optimizer.flat_grads()[:] = np.random.default_rng(0).normal(0, 2e-7, before.shape)
            optimizer.step()
        return optimizer.weights - before

    assert_close(change("fp16"), change("fp32"), 2.0**-6)  # five steps, which stretch by 3.4 each


@slow_to_emulate
def test_a_run_resumes_to_the_same_bits_and_in_another_precision(
    cuda, tmp_path, monkeypatch, no_plot
):
    runs.furnish(tmp_path, monkeypatch, cuda)
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    keys = "compute.precision=fp16", "compute.graph=true", "train.eval_tokens=16"
    train("tiny.toml", *keys, "run.dir=whole", "train.steps=10")
    train("tiny.toml", *keys, "run.dir=halves", "train.steps=5")
    train("halves", "train.steps=10")
    assert runs.bits("halves") == runs.bits("whole") and runs.lines("halves") == runs.lines("whole")
    saved = checkpoint.load(Path("halves/checkpoint.safetensors"))
    assert saved.loss_scale[0] == runs.lines("whole")[-1]["loss_scale"] != loss_scale.FIRST

    train("whole", "train.steps=15")
    train("halves", "train.steps=15", "compute.precision=fp32")
    ends = [runs.lines(name)[-1]["val_loss"] for name in ("whole", "halves")]
    assert ends[0] == pytest.approx(ends[1], rel=0.03)


@slow_to_emulate
def test_a_frozen_base_is_held_in_fp16(turing):
    trainer = toy_trainer(turing, model=dict(lora=2), compute=FP16)
    exact = toy_trainer("cpu", model=dict(lora=2))
    matrices = [p for p in trainer.model.parameters() if p.ndim > 1 and not p.requires_grad]
    assert matrices and all(p.dtype == float16 for p in matrices)
    with backend.use(exact.settings):
        weights = exact.model.state_dict()
        exact.step()
        grads = {name: p.grad.numpy() for name, p in exact.optimizer.parameters.items()}
    assert_same_bits(trainer.model.state_dict(), weights)
    set_scale(trainer, 1024)
    trainer.step()
    for name, p in trainer.optimizer.parameters.items():
        assert_close(p.grad.numpy(), grads[name], SIXTEEN_ROUNDINGS, name)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_scale_that_comes_after_the_loss_saves_small_probabilities(reduction):
    """Unscaled, most of this gradient is below fp16's least number."""
    logits = 3 * np.random.default_rng(0).standard_normal((64, 4096)).astype(float16)
    targets, scale = np.arange(64), 2.0**20
    with xtrain.use(device="cpu", precision="fp16"):
        x = tensor(logits, float16, requires_grad=True)
        (ops.cross_entropy(x, tensor(targets), reduction=reduction).mean() * scale).backward()
    reference = torch.tensor(logits.astype(float), requires_grad=True)
    (torch.nn.functional.cross_entropy(reference, torch.tensor(targets)) * scale).backward()
    np.testing.assert_allclose(x.grad.numpy(), reference.grad, rtol=2 * 2.0**-11, atol=2.0**-24)


@pytest.mark.slow_to_emulate
def test_turing_s_remedy_for_large_activations_is_fp32(turing):
    trainer = toy_trainer(turing, optim=NO_CLIP, compute=FP16)
    for name, p in trainer.model.named_parameters():
        p.assign(p.numpy() * (1e7 if "mlp" in name and p.ndim > 1 else 1))
    with np.errstate(all="ignore"):  # the emulator's cuBLAS overflows in NumPy
        trainer.step()
    with pytest.raises(XtrainError, match=r'at step 1.*65,504, use compute.precision = "fp32"'):
        trainer.metrics()


# ---- Choices ----


def test_auto_is_fp16_only_with_a_loss_scale(turing):
    age = "bf16 needs compute capability 8.0, and Tesla T4 has 7.5"
    trained = Trainer(toy_config(turing, compute=dict(precision="auto")), corpus=toy_corpus())
    assert trained.settings.remarks == (f"using fp16 with loss scaling: {age}",)
    assert backend.attention_for(trained.settings, 64, True) == "flash"
    plain = backend.choose()
    assert (plain.precision, plain.remarks) == ("fp32", (f"using fp32: {age}",))
    assert backend.attention_for(plain, 64, False) == "batched"


@pytest.mark.parametrize(
    "key, value",
    [("precision", x) for x in ("bf16", "tf32", "fp8")]
    + [("attention", "cudnn"), ("gemm", "tensor_core")],
)
def test_what_turing_lacks_is_refused_by_name(turing, key, value):
    with pytest.raises(XtrainError, match=f'compute.{key} = "{value}" needs compute capability 8'):
        toy_trainer(turing, compute=FP16 | {key: value})
