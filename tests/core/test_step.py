"""`train_step`, and the core that it stands on."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import assert_close
from tests.support.runs import ROOT
from xtrain import nn, optim, tensor
from xtrain.config import ModelConfig, OptimConfig
from xtrain.forward_pass import Batch, dropout_key
from xtrain.models import GPT2
from xtrain.step import train_step

CORE = (
    "__init__.py errors.py files.py context.py trees.py on_demand.py config backend tensor.py "
    "aliases.py autograd.py forward_pass.py ops nn optim models step.py"
)
IDS = np.random.default_rng(0).integers(0, 11, (5, 9))
TARGETS = np.where(IDS[:, 1:] < 3, -1, IDS[:, 1:])


def example_in_the_manual():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    return page.split("```python\n")[1].split("```")[0]


def test_the_core_trains_a_gpt_with_everything_else_absent(tmp_path):
    (package := tmp_path / "xtrain").mkdir()
    fast_backends = shutil.ignore_patterns("cuda", "compiled", "__pycache__")
    for name in CORE.split():
        if name.endswith(".py"):
            shutil.copy(ROOT / "xtrain" / name, package)
        else:
            shutil.copytree(ROOT / "xtrain" / name, package / name, ignore=fast_backends)
    afterwards = """
import sys
files = [vars(m).get("__file__") for name, m in sys.modules.items() if name.startswith("xtrain")]
assert all(file.startswith(sys.argv[1]) for file in files), files
"""
    done = subprocess.run(
        [sys.executable, "-c", example_in_the_manual() + afterwards, str(tmp_path)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.1


class Bigram(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(11, 11, std=1.0)

    def forward(self, ids):
        logits = self.table(ids)
        self.extra_loss = (logits * logits).mean((1, 2)).sum()
        return logits


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("parts", [1, 2, 5])
def test_micro_batches_add_up_to_pytorchs_gradient_of_the_batch(parts, scaled):
    model = Bigram()
    table = torch.tensor(model.table.weight.numpy(), dtype=torch.float64, requires_grad=True)
    logits, targets = table[IDS[:, :-1]], torch.tensor(TARGETS).ravel()
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, ignore_index=-1)
    (expected + (logits**2).mean()).backward()

    optimizer = optim.SGD(model, OptimConfig(lr=1, clip=0, weight_decay=0))
    batches = Batch(tensor(IDS[:, :-1]), tensor(TARGETS)).split(parts)
    loss = train_step(model, optimizer, batches, loss_scaler=optim.LossScaler() if scaled else None)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert_close(model.table.weight.numpy(), (table - table.grad).detach(), 1e-6)


def test_dropout_follows_the_key_and_without_one_differs_from_step_to_step():
    def losses(parts, key):
        xtrain.manual_seed(0)
        model = GPT2(ModelConfig(layers=1, width=16, context=8, vocab_size=11, dropout=0.5))
        optimizer = optim.SGD(model, OptimConfig(lr=0))
        batch = Batch(tensor(IDS[:, :-1]), tensor(TARGETS), dropout_key=key)
        return [train_step(model, optimizer, batch.split(parts)).item() for _ in range(2)]

    key = dropout_key(0, 0)
    assert losses(2, key) == pytest.approx([losses(1, key)[0]] * 2, rel=1e-6)
    assert len(set(losses(1, None))) == 2


def test_a_change_to_the_configs_learning_rate_takes_effect():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = optim.SGD(layer, OptimConfig(lr=1, momentum=0, weight_decay=0))
    for lr in 0.0, 0.25:
        optimizer.config.lr, before = lr, layer.weight.item()
        optimizer.zero_grad()
        layer(tensor([0.5])).sum().backward()
        optimizer.step()
        assert layer.weight.item() == pytest.approx(before - lr * 0.5)


def test_whole_batches_are_not_taken_for_the_parts_of_one():
    model, batch = Bigram(), Batch(tensor(IDS[:, :-1]), tensor(TARGETS))
    with pytest.raises(ValueError, match="batch.split"):
        train_step(model, optim.SGD(model), [batch, batch])
