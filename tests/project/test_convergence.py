"""The presets reach their losses, and the fast path learns what the plain one does. All slow.

The Shakespeare tests read the corpus from the file that $XTRAIN_SHAKESPEARE names.
"""

import os

import pytest

from tests.support.runs import lines
from xtrain import load_config
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def shakespeare():
    if not (path := os.environ.get("XTRAIN_SHAKESPEARE")):
        pytest.skip("set XTRAIN_SHAKESPEARE to a copy of the corpus")
    return f"data.path={path}"


def best(key, folder, preset, *overrides):
    train(preset, f"run.dir={folder}", "train.sample_tokens=0", *overrides)
    return min(line[key] for line in lines(folder) if key in line)


def test_quickstart(tmp_path):
    assert best("val_bits_per_byte", tmp_path, "quickstart", "compute.device=cpu") <= 1.9


def test_shakespeare_cpu(tmp_path, shakespeare):
    assert best("val_loss", tmp_path, "shakespeare-cpu", shakespeare, "compute.device=cpu") <= 1.95


@pytest.mark.gpu
def test_shakespeare(tmp_path, shakespeare):
    assert best("val_loss", tmp_path, "shakespeare", shakespeare) <= 1.48


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_shakespeare_fast(tmp_path, shakespeare, seed):
    assert best("val_loss", tmp_path, "shakespeare-fast", shakespeare, f"train.seed={seed}") <= 1.47


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["shakespeare", "gpt2-124m"])
def test_the_fast_path_ends_within_a_percent_of_unfused_fp32(preset, request):
    data = [request.getfixturevalue("shakespeare")] if preset == "shakespeare" else []

    def loss_after_300_steps(*switches):
        trainer = Trainer(load_config(preset, [*data, "train.steps=300", *switches]))
        for _ in range(300):
            trainer.step()
        losses = trainer.metrics()["loss"], trainer.evaluate()["val_loss"]
        print(preset, switches, "training and validation loss:", losses)
        return losses

    unfused = "compute.precision=fp32", "compute.fused=false", "compute.attention=batched"
    plain = loss_after_300_steps(*unfused, "train.accumulate=4")  # leaves memory for other tests
    assert loss_after_300_steps("compute.precision=bf16") == pytest.approx(plain, rel=0.01)
