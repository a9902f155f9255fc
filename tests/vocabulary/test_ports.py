"""Models that were written for PyTorch give its loss and gradients, with other imports alone."""

import functools
import inspect

import numpy as np
import pytest
import torch

import xtrain
from tests.support import ports
from tests.support.helpers import assert_close, switched, toy_config, toy_corpus
from xtrain import backend
from xtrain.trainer import Trainer

VOCAB = 13
NAMES = [model.__name__ for model in ports.MODELS]
IMPORTS = "import xtrain as torch\nimport xtrain.nn.functional as F\nfrom xtrain import nn\n"


@functools.cache
def with_imports(imports):
    source = inspect.getsource(ports)
    assert IMPORTS in source and "xtrain" not in source.partition(IMPORTS)[2]
    exec(source.replace(IMPORTS, imports), names := {"__name__": "ports"})
    return names


def in_pytorch():
    return with_imports(IMPORTS.replace("xtrain as torch", "torch").replace("xtrain", "torch"))


def pair(name, names=None):
    torch.manual_seed(0)
    theirs, ours = in_pytorch()[name](VOCAB), (names or vars(ports))[name](VOCAB)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def batch(seed, rows=2, length=7):
    ids, targets = np.random.default_rng(seed).integers(0, VOCAB, (2, rows, length))
    targets[0, 1] = -100
    return ids, targets


def assert_agrees(theirs, ids, targets, loss, gradients):
    theirs.zero_grad()
    expected = in_pytorch()["loss_of"](theirs, torch.tensor(ids), torch.tensor(targets))
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert gradients.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        assert (gradients[name] is None) == (parameter.grad is None), name
        if parameter.grad is not None:
            assert_close(gradients[name], parameter.grad, 1e-4, name)


def check_once(name, names):
    (theirs, ours), (ids, targets) = pair(name, names), batch(0)
    loss = names["loss_of"](ours, xtrain.tensor(ids), xtrain.tensor(targets))
    loss.backward()
    gradients = {name: p.grad for name, p in ours.named_parameters()}
    assert_agrees(theirs, ids, targets, loss.item(), gradients)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_loss_and_gradients(name, fused):
    with switched(fused=fused):
        check_once(name, vars(ports))


@pytest.mark.parametrize("name", NAMES)
def test_ops_can_stand_for_functional(name):
    imports = IMPORTS.replace("import xtrain.nn.functional", "from xtrain import ops")
    check_once(name, with_imports(imports))


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("name", NAMES)
def test_under_replay(name, device):
    theirs, ours = pair(name)

    def step(ids, targets):
        ours.zero_grad()
        loss = ports.loss_of(ours, xtrain.Tensor(ids), xtrain.Tensor(targets))
        loss.backward()
        return loss.array, {
            n: p.grad.array for n, p in ours.named_parameters() if p.grad is not None
        }

    with switched(graph=device == "cuda"):
        replay = backend.replay(step)
        for seed in range(3):
            ids, targets = batch(seed, length=4)
            loss, arrays = replay(ids, targets)
            gradients = dict.fromkeys(name for name, _ in ours.named_parameters())
            gradients |= {name: backend.to_numpy(x) for name, x in arrays.items()}
            assert_agrees(theirs, ids, targets, backend.to_numpy(loss).item(), gradients)
        assert replay.captured == (device == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model", ports.MODELS)
def test_the_trainer_trains_them(model, precision, real_device):
    compute = dict(precision=precision, recompute=precision == "bf16", graph=real_device == "cuda")
    config = toy_config(real_device, compute=compute, optim=dict(lr=2e-2), train=dict(steps=40))
    trainer = Trainer(config, corpus=toy_corpus(), model=lambda config: model(config.vocab_size))
    before = trainer.evaluate()["val_loss"]
    for _ in range(40):
        trainer.step()
    assert trainer.evaluate()["val_loss"] < before - 0.5
