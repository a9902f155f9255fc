"""Model FLOPs utilisation."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.training import MODELS, toy_trainer
from xtrain import backend
from xtrain.backend import hardware
from xtrain.run import mfu
from xtrain.train import train


@pytest.mark.parametrize(
    "keys",
    [*MODELS.values(), dict(layers=2, window=3, full_layers=1), dict(family="speedrun", layers=2)],
)
def test_flops_are_those_of_the_models_own_matrices_and_masks(keys):
    trainer = toy_trainer("cpu", model=keys)
    model, config = trainer.model, trainer.config.model
    count = config.vocab_size * config.width  # the head
    distance = np.subtract.outer(*[np.arange(config.context)] * 2)
    for block in model.blocks:
        for name, x in block.named_parameters():
            if x.ndim > 1 and "embedding" not in name:
                count += x.numel() * (config.active_experts / len(x) if x.ndim == 3 else 1)
        seen = (distance >= 0) & (distance < (block.attention.window or config.context))
        count += 2 * seen.sum(1).mean() * config.width
    assert mfu.flops_per_token(model, config) == pytest.approx(6 * count)


@pytest.mark.parametrize(
    "name, keys, peak",
    [("H200", {}, 989e12), ("H200 NVL", {}, None), ("H200", dict(lora=2), None)],
)
def test_there_is_a_peak_only_where_all_is_known(name, keys, peak, monkeypatch):
    trainer = toy_trainer("cpu", model=keys)
    gpu = hardware.GPU(f"NVIDIA {name}", (9, 0), (13, 0), 1)
    monkeypatch.setattr(hardware, "find_gpu", lambda: (gpu, ""))
    assert mfu.peak_tokens_per_s(trainer) is None
    on_cpu = backend.using(trainer.settings)
    monkeypatch.setattr(backend, "using", lambda settings: on_cpu)
    trainer.settings = dataclasses.replace(trainer.settings, device="cuda", precision="bf16")
    trainer.has_stock_model = True
    speed = peak and peak / mfu.flops_per_token(trainer.model, trainer.config.model)
    assert mfu.peak_tokens_per_s(trainer) == pytest.approx(speed)


def test_it_is_shown_and_logged(on_cpu, no_plot, monkeypatch, capsys):
    monkeypatch.setattr(mfu, "peak_tokens_per_s", lambda trainer: 1e5)
    train("tiny.toml", "train.steps=1", "run.dir=run")
    line = json.loads(Path("run/metrics.jsonl").read_text())
    assert line["mfu"] == pytest.approx(line["tokens_per_s"] / 1e5, abs=1e-5)
    assert f"MFU {line['tokens_per_s'] / 1e5:.1%}" in capsys.readouterr().out
