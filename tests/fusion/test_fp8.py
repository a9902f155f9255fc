"""FP8 layers against PyTorch's roundings in float64, on the CPU, the emulator and a GPU."""

from unittest import mock

import numpy as np
import pytest
import torch

import xtrain
from tests.release import batches
from tests.support.helpers import assert_close, assert_same_bits, switched, toy_config, toy_corpus
from tests.support.runs import bits
from tests.support.training import state_after, toy_trainer
from xtrain import XtrainError, backend, nn, ops
from xtrain.backend import fp8, hardware
from xtrain.backend.types import Destination
from xtrain.fusion import head
from xtrain.train import train

FP8, NO_CLIP = dict(precision="fp8"), dict(clip=0)
THEIRS = {fp8.E4M3: (torch.float8_e4m3fn, 4), fp8.E5M2: (torch.float8_e5m2, 256)}
heavy = pytest.mark.slow_to_emulate


@pytest.fixture(autouse=True)
def every_layer(monkeypatch, request):
    """Tiny layers take FP8 too, and the emulated GPU is new enough."""
    monkeypatch.setattr(ops.fp8, "BREAK_EVEN", 0)
    if "emulated" in request.node.name:
        driver = pytest.importorskip("tests.emulator.driver")
        monkeypatch.setattr(driver, "PROPERTIES", hardware.GPU("Emulated GPU", (8, 9), (13, 0), 1))
    elif request.node.get_closest_marker("gpu") and hardware.find_gpu()[0].capability < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")


def rounded_by_torch(x, kind):
    (dtype, base), x, scale = THEIRS[kind], torch.as_tensor(x).double(), 2.0**-112
    while x.abs().max() / scale > torch.finfo(dtype).max:
        scale *= base
    return (x / scale).float().to(dtype).double() * scale


def in_bf16(x):
    return np.asarray(x).astype(xtrain.bfloat16).astype(np.float32)


@pytest.mark.parametrize("kind", [fp8.E4M3, fp8.E5M2], ids=str)
def test_rounding_is_exact_whatever_was_guessed(device, kind):
    """Sizes rise and fall past the scales' steps, and some lie just on one."""
    x = np.random.default_rng(0).uniform(-1, 1, (144, 80))
    x[7, 9], total = 1, backend.empty((80,), xtrain.float32)
    for size in 1, 1, 448, 450, 57344, 57600, 0, 1e-12, 1e20, 1.1e20, 3:
        values = in_bf16(x * size)
        given = xtrain.tensor(values, xtrain.bfloat16).array
        got = fp8.quantize(given, fp8.empty(x.shape, kind, "site"), [Destination(total)])
        scale, expected = backend.to_numpy(got.scale)[0], rounded_by_torch(values, kind).numpy()
        assert np.array_equal(backend.to_numpy(got.values).astype(float) * scale, expected)
        assert np.array_equal(backend.to_numpy(got.transposed).astype(float) * scale, expected.T)
        assert_close(backend.to_numpy(total), values.astype(float).sum(0), 2.0**-18)


@pytest.mark.parametrize("fused", [True, pytest.param(False, marks=heavy)])
@pytest.mark.parametrize("shape", [(32, 48, 80), (7, 35, 17)], ids=str)
def test_matmuls_are_those_of_pytorch_s_roundings(device, shape, fused):
    (rows, inputs, outputs), rng = shape, np.random.default_rng(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    for size, outlier in (1, 1), (0, 1), (1, 1e4), (1e-12, 1), (1e12, 1):
        values = [rng.standard_normal(shape) for shape in shapes]
        for x in values[0], values[3]:
            x *= size
            x[0, 0] *= outlier
        values = list(map(in_bf16, values))
        with switched(precision="fp8", fused=fused):
            leaves = [xtrain.tensor(x, requires_grad=True) for x in values[:3]]
            for _ in range(2):  # the second adds to the gradients
                y = ops.linear(*leaves)
                y.backward(xtrain.tensor(values[3], y.dtype))

        x, w, bias, dy = map(torch.tensor, values)
        x, w = (rounded_by_torch(v, fp8.E4M3) for v in (x, w))
        dbias, dy = dy.double().sum(0), rounded_by_torch(dy, fp8.E5M2)
        # Hopper's tensor cores keep 14 bits of each FP8 term, counted from the largest one's top.
        sums = 2.0**-18 if device == "cpu" else 2.0**-10
        assert_close(y.numpy(), x @ w.T + bias, 2.0**-8 + sums)
        for leaf, expected in zip(leaves, [dy @ w, dy.T @ x, dbias], strict=True):
            assert_close(leaf.grad.numpy(), 2 * expected, sums)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_no_overflow_is_hidden_or_remembered(device, bad):
    x, layer = np.ones((16, 16), np.float32), nn.Linear(16, 16)
    with switched(precision="fp8"):
        before = layer(xtrain.tensor(x)).numpy()
        spoilt = np.where(np.eye(16), bad, x)
        assert not np.isfinite(layer(xtrain.tensor(spoilt, xtrain.float32)).numpy()).any()
        assert np.array_equal(layer(xtrain.tensor(x)).numpy(), before)


def test_what_stays_in_bf16(monkeypatch):
    def result(precision, outputs, inputs):
        with xtrain.use(device="cpu", precision=precision):
            xtrain.manual_seed(0)
            return nn.Linear(inputs, outputs)(xtrain.tensor(nn.normal((4, inputs), 1))).numpy()

    def same(*shape):
        return result("fp8", *shape).tobytes() == result("bf16", *shape).tobytes()

    monkeypatch.undo()
    assert same(16, 4096) and same(4096, 16) and same(1536, 384) and not same(2048, 1024)
    with xtrain.no_grad():
        assert same(2048, 1024)
    assert "so all work in bf16" in toy_trainer("cpu", compute=FP8).remarks[0]


def gate(x, up, down, extra):
    a, b = ops.split(up(x), [32, 32], -1)
    return down(ops.silu(a) * b)


def used_twice(x, up, down, extra):
    hidden = up(x)
    return down(ops.gelu(hidden)[..., :32]) + hidden[..., 32:]


def residual(x, up, down, extra):
    x = x + extra(x)
    normed = ops.layer_norm(x, extra.bias + 1, extra.bias)
    return x + down(ops.relu(up(normed)[..., :32]) * extra(normed))


@heavy
@pytest.mark.parametrize("rows", [24, 5])
@pytest.mark.parametrize("block", [gate, used_twice, residual])
def test_formulas_that_write_8_bits_agree_with_the_reference(device, block, rows):
    """The reference rounds to bf16 first. So one value in 16 falls to the other 8-bit neighbour,
    which is up to a quarter away in a gradient, and the next layer's roundings then differ too."""

    def results(fused):
        xtrain.manual_seed(0)
        layers = nn.Linear(32, 64, std=0.2), nn.Linear(32, 32, std=0.2), nn.Linear(32, 32, std=0.2)
        x, dy = (xtrain.tensor(nn.normal((2, rows, 32), 1), requires_grad=g) for g in (True, False))
        with switched(precision="fp8", fused=fused):
            y = block(x, *layers).to(xtrain.float32)
            y.backward(dy)
        grads = [p.grad for layer in layers for p in layer.parameters() if p.grad is not None]
        return [z.numpy() for z in (y, x.grad, *grads)]

    for ours, expected in zip(results(True), results(False), strict=True):
        assert np.linalg.norm(ours - expected) < 0.1 * np.linalg.norm(expected)


@heavy
@pytest.mark.parametrize("after", ["nothing", "cap", "temperature"])
@pytest.mark.parametrize("rows", [48, 37])
def test_the_head_has_the_gradients_of_its_rounded_operands(device, monkeypatch, rows, after):
    """In chunks of 32 rows, with a bias, ignored targets and columns that only pad."""
    monkeypatch.setattr(head, "MOST_LOGITS", 32 * 80)
    rng = np.random.default_rng(0)
    values = [in_bf16(rng.standard_normal(s) / 2) for s in [(rows, 32), (80, 32), (80,), (1,)]]
    targets = rng.integers(-1, 75, rows) * np.where(np.arange(rows) % 7, 1, 0) - (rows % 2)
    targets = targets.clip(-1)

    def changed(logits, heat, tanh):
        return {"nothing": logits, "cap": 3 * tanh(logits / 3), "temperature": logits * heat}[after]

    with switched(precision="fp8"):
        leaves = [xtrain.tensor(x, requires_grad=True) for x in values]
        logits = changed(ops.linear(*leaves[:3]), leaves[3], ops.tanh)
        loss = ops.cross_entropy(logits, xtrain.tensor(targets), vocab=75)
        assert isinstance(loss.edge.node, head.HeadLoss)
        loss.backward()

    x, w = (rounded_by_torch(v, fp8.E4M3) for v in values[:2])
    z = (x @ w.T + torch.tensor(values[2])).bfloat16().double().requires_grad_()
    theirs = changed(z, torch.tensor(values[3]), torch.tanh)[:, :75]
    expected = torch.nn.functional.cross_entropy(theirs, torch.tensor(targets), ignore_index=-1)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=2.0**-8)
    dy = rounded_by_torch(z.grad, fp8.E5M2)
    for leaf, right in zip(leaves, [dy @ w, dy.T @ x, z.grad.sum(0)], strict=False):
        # Rounding to 8 bits moves dy by 1/20. Here a few elements fall the other way.
        assert np.linalg.norm(leaf.grad.numpy() - right.numpy()) < right.norm() / 30


@pytest.fixture
def fixed_batch(monkeypatch):
    """Rounding errors differ from batch to batch, so the rows must not depend on the sampler."""
    batches.feed(monkeypatch)


@heavy
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.usefixtures("fixed_batch")
def test_gradients_are_near_the_exact_ones(device, family, fused):
    """With a tied head and accumulation. An e5m2 is off by up to 1/8, and 1/20 on average; a
    gradient has passed through up to five of those and ten of half the size, in all about 1/7."""
    model = dict(width=128, context=16, family=family, bias=family == "gpt2", tied=True)
    sections = dict(model=model, optim=NO_CLIP, train=dict(accumulate=2))
    exact = toy_trainer("cpu", **sections)
    ours = toy_trainer(device, **sections, compute=FP8 | dict(fused=fused))
    for trainer in exact, ours:
        trainer.step()
    assert ours.metrics()["loss"] == pytest.approx(exact.metrics()["loss"], rel=0.005)
    for name, p in ours.optimizer.parameters.items():
        expected = exact.optimizer.parameters[name].grad.array
        assert 0.01 < np.linalg.norm(p.grad.numpy() - expected) / np.linalg.norm(expected) < 1 / 7


@heavy
def test_replay_and_recomputation_give_the_same_bits(cuda):
    """Each run starts from the guesses that the one before left."""

    def state(**compute):
        model = dict(width=32, layers=2, dropout=0.1, bias=True)
        return state_after(toy_trainer(cuda, model=model, compute=FP8 | compute), 4)

    first = state(graph=False)
    assert_same_bits(state(graph=True), first)
    assert_same_bits(state(graph=True, recompute=True), state(graph=False, recompute=True))


@heavy
def test_adapters_train_over_frozen_layers(device):
    def loss(precision):
        model = dict(width=32, family="llama", lora=16)
        trainer = toy_trainer(device, model=model, compute=dict(precision=precision))
        state_after(trainer, 3)
        return trainer.metrics()["loss"]

    assert loss("fp8") == pytest.approx(loss("bf16"), rel=0.005)


@pytest.mark.gpu
def test_a_run_on_a_gpu_resumes_to_the_same_bits(tmp_path):
    def start(name, steps):
        config = toy_config(
            "cuda",
            model=dict(width=128, context=16, dropout=0.1),
            optim=dict(lr=1e-3, decay_steps=20),
            train=dict(batch=8, steps=steps),
            compute=FP8,
            run=dict(dir=str(tmp_path / name)),
        )
        train(config, corpus=toy_corpus())

    start("whole", 20)
    start("halves", 5)
    train(tmp_path / "halves", "train.steps=20", corpus=toy_corpus())
    assert bits(tmp_path / "halves") == bits(tmp_path / "whole")


def test_an_older_gpu_is_refused_by_name():
    gpu = hardware.GPU("A100", (8, 0), (13, 0), 1)
    with (
        mock.patch.object(backend.hardware, "find_gpu", lambda: (gpu, "")),
        pytest.raises(XtrainError, match=r'"fp8" needs compute capability 8.9, and A100 has 8.0'),
    ):
        backend.choose(precision="fp8")


def test_another_gemm_is_refused(cuda):
    with pytest.raises(XtrainError, match=r'"fp8" needs compute.gemm = "cublas"'):
        backend.choose(precision="fp8", gemm="tiled")
