"""fp16 with its loss scale, and whole runs in it and in FP8, as the CPU emulates them."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import runs
from tests.support.helpers import assert_same_bits, slow, toy_config, toy_corpus
from tests.support.runs import bits, lines, succeeds
from tests.support.training import MODELS, check_gradients, set_scale, state_after, toy_trainer
from xtrain import XtrainError, backend, checkpoint, ops
from xtrain.optim import loss_scale
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FP16, NO_CLIP = dict(precision="fp16"), dict(clip=0)
WIDE = dict(width=128, context=16)


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    monkeypatch.setattr(ops.fp8, "BREAK_EVEN", 0)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "gpt2-odd", "llama", "all-experts"])
def test_fp16_has_pytorch_s_gradients(name, fused):
    """Sixteen roundings to 11 bits, which add up as √16."""
    model = MODELS.get(name) or dict(experts=2, active_experts=2, balance=0.5)
    sections = dict(model=model, optim=NO_CLIP, train=dict(accumulate=2))
    trainer = toy_trainer("cpu", **sections, compute=FP16 | dict(fused=fused))
    set_scale(trainer, 1024)
    check_gradients(trainer, 4 * 2.0**-11)
    assert trainer.metrics()["overflows"] == 0


def test_the_scale_saves_gradients_that_would_be_lost():
    def faint(logits, targets):
        return ops.cross_entropy(logits, targets) * 1e-6

    def gradient(scale=None, **compute):
        config = toy_config("cpu", optim=NO_CLIP, compute=compute)
        trainer = Trainer(config, corpus=toy_corpus(), loss=faint)
        if scale:
            set_scale(trainer, scale)
        trainer.step()
        return trainer.optimizer.grads.copy()

    exact = gradient()
    errors = [
        np.linalg.norm(gradient(s, **FP16) - exact) / np.linalg.norm(exact) for s in (1, 2**24)
    ]
    assert errors[0] > 0.2 and errors[1] < 0.002


@pytest.mark.parametrize("name", ["adamw", "muon", "normuon", "sgd"])
def test_an_overflow_skips_a_step_and_halves_the_scale(name):
    trainer = toy_trainer("cpu", model=dict(dropout=0.1), optim=dict(name=name), compute=FP16)
    set_scale(trainer, 1024)
    before = state_after(trainer, 2)
    set_scale(trainer, 2**30)
    assert_same_bits(state_after(trainer, 1), before)
    found = trainer.metrics()
    assert (found["loss_scale"], found["overflows"]) == (2**29, 1) and 3 < found["loss"] < 5
    after = state_after(trainer, 17)
    assert 5 < trainer.metrics()["overflows"] < 17
    assert all(np.isfinite(x).all() and (x != before[k]).any() for k, x in after.items() if x.any())


def test_the_scale_grows_again(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    trainer, scales = toy_trainer("cpu", compute=FP16), []
    set_scale(trainer, 4)
    for _ in range(7):
        trainer.step()
        scales.append(trainer.metrics()["loss_scale"])
    assert scales == [4, 4, 8, 8, 8, 16, 16]


def test_activations_that_do_not_fit_fp16_get_the_remedy():
    def step(precision):
        trainer = toy_trainer("cpu", compute=dict(precision=precision))
        for name, p in trainer.model.named_parameters():
            p.assign(p.numpy() * (1e7 if "mlp" in name and p.ndim > 1 else 1))
        trainer.step()
        return trainer.metrics()

    assert np.isfinite(step("bf16")["loss"])
    with pytest.raises(XtrainError, match=r'at step 1.*65,504, use compute.precision = "bf16"'):
        step("fp16")


def test_a_gradient_that_no_scale_mends_is_a_divergence():
    def steep(logits, targets):
        return ops.cross_entropy(logits, targets) + ops.sqrt(logits * 0).sum()

    trainer = Trainer(toy_config("cpu", compute=FP16), corpus=toy_corpus(), loss=steep)
    before = trainer.model.state_dict()
    with pytest.raises(XtrainError, match="diverged at step 17"):
        state_after(trainer, 20)
    assert_same_bits(trainer.model.state_dict(), before)


def test_the_optimizer_keeps_its_own_guard():
    trainer = toy_trainer("cpu", compute=FP16)
    before = state_after(trainer, 1)
    with backend.use(trainer.settings):
        trainer.optimizer.flat_grads()[:] = np.nan
        trainer.optimizer.step()
    assert_same_bits(state_after(trainer, 0), before)


def test_ranks_agree_on_an_overflow(on_cpu, no_plot, ranks):
    """Only rank 1's gradient overflows, in its third step."""
    spoil = f"""{runs.NO_PLOT}
from xtrain import parallel
steps = iter(range(5))
def all_reduce(world, x, by, usual=parallel.World.all_reduce):
    if x.ndim and (world.rank, next(steps)) == (1, 2):  # the gradients, and not the loss
        x[7] = float("inf")
    usual(world, x, by)
parallel.World.all_reduce = all_reduce
from xtrain.optim import LossScaler
def step(scaler, optimizer, loss, usual=LossScaler.step):
    print(f"\\nrank sees {{optimizer.steps_begun}} {{scaler.factor}}\\n", flush=True)
    return usual(scaler, optimizer, loss)
LossScaler.step = step"""
    keys = "compute.precision=fp16", "train.steps=5", "run.dir=two"
    out = succeeds("tiny.toml", *keys, **ranks(2, before=spoil))
    assert [line["overflows"] for line in lines("two")] == [0, 0, 1, 1, 1]
    assert out.count("rank sees 2 65536") == out.count("rank sees 3 32768") == 2


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_a_run_resumes_to_the_same_bits(on_cpu, no_plot, monkeypatch, precision):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    keys = f"compute.precision={precision}", "model.width=128", "optim.lr=1e-3"
    train("tiny.toml", *keys, "run.dir=whole")
    train("tiny.toml", *keys, "run.dir=halves", "train.steps=5")
    train("halves", "train.steps=20")
    assert bits("halves") == bits("whole") and lines("halves") == lines("whole")
    assert precision == "fp8" or lines("whole")[-1]["overflows"] > 0


def test_a_run_continues_in_any_other_precision(on_cpu, no_plot):
    keys = "model.width=128", "optim.lr=1e-3"
    train("tiny.toml", *keys, "run.dir=exact")
    train("tiny.toml", *keys, "run.dir=mixed", "train.steps=4")
    for steps, precision in (8, "fp16"), (12, "fp8"), (16, "fp16"), (20, "bf16"):
        train("mixed", f"train.steps={steps}", f"compute.precision={precision}")
        saved = checkpoint.load(Path("mixed/checkpoint.safetensors"))
        assert (saved.loss_scale is None) == (precision != "fp16")
    assert lines("mixed")[-1]["val_loss"] == pytest.approx(lines("exact")[-1]["val_loss"], rel=0.01)


@pytest.mark.parametrize("cpu", ["numpy", slow("numba")])
@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_low_precisions_learn_as_fp32_does_also_with_activation_checkpointing(precision, cpu):
    def loss(**compute):
        sections = dict(model=WIDE | dict(dropout=0.1), optim=dict(lr=1e-3), train=dict(batch=8))
        trainer = toy_trainer("cpu", **sections, compute=compute | dict(cpu=cpu))
        state_after(trainer, 20)
        return trainer.evaluate()["val_loss"]

    plain = loss(precision=precision)
    assert plain == pytest.approx(loss(), rel=0.01) and plain < 3
    assert loss(precision=precision, recompute=True) == pytest.approx(plain, rel=0.01)
