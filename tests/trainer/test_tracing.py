"""A step that is not finite is done again, and the op and the line at fault are named."""

import inspect
import math
from pathlib import Path

import numpy as np
import pytest

import xtrain
from tests.support.helpers import assert_same_bits, toy_config, toy_corpus
from tests.support.runs import command
from xtrain import XtrainError, nn, ops, tensor, tracing
from xtrain.trainer import Trainer


class Net(nn.Module):
    """Masks its scores with -inf, and discards some NaNs, before it comes to `fault`."""

    def __init__(self, config, fault):
        self.embedding = nn.Embedding(config.vocab_size, 8)
        self.head, self.fault = nn.Linear(8, config.vocab_size), fault
        self.future = tensor(np.triu(np.ones((8, 8), bool), 1))
        self.register_buffer("mean", np.zeros(1))
        self.register_buffer("shift", np.full(1, 10.0))

    def forward(self, ids):
        x, T = ops.dropout(self.embedding(ids), 0.1 * self.training), ids.shape[1]
        future = self.future[:T, :T]
        x = x + (x @ x.transpose(1, 2)).masked_fill(future, -math.inf).softmax(-1) @ x
        x = x + 0.01 * ops.where(x > 0, x.detach().log(), 0)
        x = self.fault(x, self.shift)
        self.mean = x.detach().mean().reshape(1)
        return self.head(x)


def logarithm(x, shift):
    return (x + shift).log()


def root_of_zero(x, shift):
    return x + (x * x * (shift > 0)).sum(-1, keepdim=True).sqrt()


def overflow(x, shift):
    y = (x + 10 * (10 - shift)).exp()
    return y / y.sum(-1, keepdim=True)


def hidden_row(x, shift):
    y = x.masked_fill(shift < 0, -math.inf)
    return y.softmax(-1)


def failing_trainer(fault, device="cpu", train=None, compute=None, **parts):
    """Its fourth step is the first that is not finite."""
    config = toy_config(device, train=train or {}, compute=compute or {})
    trainer = Trainer(config, corpus=toy_corpus(), model=lambda c: Net(c, fault), **parts)
    for _ in range(3):
        trainer.step()
    with xtrain.use(trainer.settings):
        trainer.model.shift.assign(-10)
    trainer.step()
    return trainer


def message_of(work):
    with pytest.raises(XtrainError) as caught:
        work()
    return str(caught.value)


def line_of(function, offset=1):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}:"


@pytest.mark.parametrize(
    "fault, words, offset",
    [
        (logarithm, "nan came from log, in the forward pass", 1),
        (root_of_zero, "came from sqrt, in the backward pass", 1),
        (overflow, "inf came from exp, in the forward pass", 1),
        (hidden_row, "nan came from Softmax, in the forward pass", 2),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_op_and_its_line_are_named(fault, words, offset, accumulate):
    trainer = failing_trainer(fault, train={"accumulate": accumulate})
    message = message_of(trainer.metrics)
    assert "diverged at step 4" in message and words in message
    assert line_of(fault, offset) in message
    assert ("Try a lower optim.lr" in message) == (fault is overflow)
    assert message_of(trainer.step) == message


@pytest.mark.slow_to_emulate
def test_a_replayed_step_that_is_noticed_late(cuda):
    trainer = failing_trainer(logarithm, "cuda", compute={"graph": True})
    for _ in range(3):
        trainer.step()
    message = message_of(trainer.metrics)
    assert trainer.replay.captured and "at step 4" in message and line_of(logarithm) in message


@pytest.mark.parametrize("precision, recompute", [("bf16", True), ("fp16", False)])
def test_in_mixed_precision(precision, recompute):
    trainer = failing_trainer(logarithm, compute={"precision": precision})
    if recompute:
        xtrain.recompute(trainer.model)
    assert line_of(logarithm) in message_of(trainer.metrics)


def test_a_nan_is_followed_through_writes_in_place():
    def fault(x, shift):
        part = (x + shift).log()[..., :4]
        y = x * 1
        y[..., 4:] = part
        y += 1
        return y

    assert line_of(fault) in message_of(failing_trainer(fault).metrics)


@pytest.mark.slow
def test_rank_0_names_a_nan_that_only_rank_1_met(on_cpu, ranks):
    Path("mine.py").write_text("""
from xtrain import forward_pass
from xtrain.models import GPT2

class Mine(GPT2):
    def forward(self, ids):
        shift = -9 if forward_pass.current().random.first_sequence else 9
        return (super().forward(ids) + shift).log()
""")
    result = command("tiny.toml", "model.family=mine.py:Mine", **ranks(2))
    assert result.returncode and result.stderr.count("mine.py:8: `return (super()") == 1


def test_an_objectives_line_is_named():
    def objective(model, inputs, targets):
        return ops.cross_entropy(model(inputs), targets, vocab=65) * model.shift.sqrt().sum()

    trainer = failing_trainer(lambda x, shift: x, objective=objective)
    assert line_of(objective) in message_of(trainer.metrics)


def test_the_trace_changes_nothing_that_is_saved():
    trainer = failing_trainer(logarithm)
    trainer.model.mean.assign(7)
    before = trainer.model.state_dict() | trainer.optimizer.state_dict()
    assert line_of(logarithm) in message_of(trainer.metrics)
    assert_same_bits(before, trainer.model.state_dict() | trainer.optimizer.state_dict())


def test_the_plain_message_stands_if_memory_runs_out(monkeypatch):
    def exhausted(*args):
        raise MemoryError

    trainer = failing_trainer(logarithm)
    monkeypatch.setattr(tracing.Observer, "source", exhausted)
    assert message_of(trainer.metrics).endswith("is not finite. Try a lower optim.lr")


@pytest.mark.parametrize("lr", [1e6, 1e15, 1e30])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_real_blow_up_keeps_the_advice(lr, family):
    config = toy_config("cpu", optim={"lr": lr}, model={"family": family})
    trainer = Trainer(config, corpus=toy_corpus())
    assert "Try a lower optim.lr" in message_of(lambda: [trainer.step() for _ in range(20)])
