"""An objective of the user's, against PyTorch in float64, however the batch is split."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from tests.support.helpers import assert_close, assert_same_bits, toy_config, toy_corpus
from tests.support.runs import NO_PLOT, bits, command, lines
from xtrain import XtrainError, checkpoint, nn, ops
from xtrain.data import from_arrays
from xtrain.split_check import SplitCheck
from xtrain.train import train
from xtrain.trainer import Trainer

TOKENIZER = toy_corpus().tokenizer


class Table(nn.Module):
    def __init__(self, config):
        self.table = nn.Embedding(65, 65, 1.0)

    def forward(self, ids):
        return self.table(ids)


def uneven(*shape):
    """Rows with from one to eight targets."""
    rng = np.random.default_rng(0)
    inputs, targets = rng.integers(0, 65, (2, *shape, 8))
    targets[np.arange(8) >= rng.integers(1, 9, (*shape, 1))] = -1
    return inputs, targets


def make(objective, accumulate=1, corpus=None, device="cpu", model=Table, sizes=None, **sections):
    keys = dict(train=dict(batch=6, accumulate=accumulate, eval_tokens=0), model=sizes or {})
    corpus = corpus or from_arrays(TOKENIZER, uneven(12), uneven(9))
    config = toy_config(device, **keys | sections)
    return Trainer(config, corpus=corpus, model=model, objective=objective)


def each(model, inputs, targets):
    return ops.cross_entropy(model(inputs), targets, reduction="none")


def all_forms(loss):
    def objective(model, inputs, targets):
        losses = each(model, inputs, targets)
        chosen = (inputs > 30) * (targets >= 0)
        terms = {
            "target": losses,
            "example": losses.sum(1),
            "weighted": (losses, chosen),
            "target_mean": ops.cross_entropy(model(inputs), targets),
            "example_mean": losses.sum(1).mean(),
        }
        return terms | {"loss": terms[loss]}

    return objective


def expected_terms(table, inputs, targets):
    inputs, targets = torch.tensor(inputs).long(), torch.tensor(targets).long()
    losses = F.cross_entropy(table[inputs].mT, targets, ignore_index=-1, reduction="none")
    target, example = losses[targets >= 0].mean(), losses.sum(1).mean()
    weighted = losses[(inputs > 30) & (targets >= 0)].mean()
    means = dict(target_mean=target, example_mean=example)
    return dict(target=target, example=example, weighted=weighted) | means


def check_step(trainer, loss, tolerance=1e-5):
    table = torch.tensor(trainer.model.table.weight.numpy()).double().requires_grad_()
    expected = expected_terms(table, *trainer.corpus.train.batch(0, trainer.steps, 6, 8))
    expected["loss"] = expected[loss]
    expected["loss"].backward()
    trainer.step()
    found = trainer.metrics()
    for name, value in expected.items():
        assert found[name] == pytest.approx(value.item(), rel=tolerance), name
    assert_close(trainer.model.table.weight.grad.numpy(), table.grad, tolerance)


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("loss", ["target", "example", "weighted", "target_mean", "example_mean"])
def test_terms_gradient_and_validation_are_those_of_the_whole_batch(loss, accumulate):
    trainer = make(all_forms(loss), accumulate)
    check_step(trainer, loss)
    expected = expected_terms(torch.tensor(trainer.model.table.weight.numpy()).double(), *uneven(9))
    expected["loss"] = expected[loss]
    assert trainer.evaluate() == pytest.approx({f"val_{k}": x.item() for k, x in expected.items()})


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("loss", ["weighted", "target_mean"])
def test_the_terms_are_new_in_every_replay(loss, device):
    trainer = make(all_forms(loss), 2, device=device)
    for _ in range(4):
        check_step(trainer, loss)
        trainer.evaluate()
    assert trainer.replay.captured == (device == "cuda")


@pytest.mark.parametrize("loss", ["weighted", "example_mean"])
def test_the_loss_scale_of_fp16_changes_no_term(loss):
    trainer = make(all_forms(loss), 3, compute=dict(precision="fp16"))
    xtrain.backend.write(trainer.loss_scaler.factor, 256)
    check_step(trainer, loss, 3e-3)


def test_a_scalar_is_settled_by_the_first_batch_that_can_tell():
    inputs, targets = uneven(12)
    corpus = from_arrays(TOKENIZER, (inputs, targets))
    first_batch = (corpus.train.batch(0, 0, 6, 8)[0][:, None] == inputs).all(-1).any(0)
    targets[first_batch] = 5
    trainer = make(all_forms("target_mean"), 2, from_arrays(TOKENIZER, (inputs, targets)))
    for _ in range(2):
        check_step(trainer, "target_mean")


def test_only_part_of_the_split_is_tried_if_memory_is_short(monkeypatch):
    def objective(model, inputs, targets):
        if len(inputs) > most:
            raise MemoryError
        return all_forms("target_mean")(model, inputs, targets)

    most = 3
    check_step(make(objective, 2), "target_mean")
    most = 1
    with pytest.raises(XtrainError, match="memory is too short"):
        make(objective, 6).step()


def preference(model, inputs, targets):
    losses = each(model, inputs.reshape(-1, 8), targets.reshape(-1, 8)).sum(1).reshape(-1, 2)
    return ops.softplus(0.1 * (losses[:, 0] - losses[:, 1]))


def test_a_pair_stays_together():
    pairs = from_arrays(TOKENIZER, uneven(12, 2), uneven(5, 2))
    whole, split = make(preference, 1, pairs), make(preference, 4, pairs)
    whole.step()
    split.step()
    assert_close(split.optimizer.grads, whole.optimizer.grads, 1e-5)
    assert split.evaluate() == pytest.approx(whole.evaluate())
    with pytest.raises(XtrainError, match="need an objective"):
        make(None, 1, pairs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_random_masks_and_dropout_do_not_depend_on_the_split(precision):
    def denoising(model, inputs, targets):
        inputs, targets = inputs.flatten(0, 1), targets.flatten(0, 1)
        hidden = xtrain.rand(*inputs.shape) < xtrain.rand(len(inputs), 1)
        losses = each(model, ops.where(hidden, 0, inputs), targets)
        return {"loss": (losses, hidden), "hidden": hidden.float().mean()}

    pairs = from_arrays(TOKENIZER, uneven(12, 2), uneven(5, 2))
    keys = dict(model=None, compute=dict(precision=precision), sizes=dict(dropout=0.2))
    whole, split = (make(denoising, parts, pairs, **keys) for parts in (1, 4))
    tolerance = 1e-5 if precision == "fp32" else 2e-2
    whole.step()
    split.step()
    assert_close(split.optimizer.grads, whole.optimizer.grads, tolerance)
    assert split.metrics() == pytest.approx(whole.metrics(), rel=tolerance)
    assert split.evaluate() == pytest.approx(whole.evaluate(), rel=tolerance)


def halves(model, inputs, targets):
    chosen, rejected = each(model, inputs, targets).sum(1).chunk(2)
    return ops.softplus(chosen - rejected).mean()


def masked_mean(model, inputs, targets):
    """Its value tells nothing, as at the start of training."""
    loss = ops.cross_entropy(model(inputs), ops.where(inputs > 30, targets, -1).long())
    return loss - loss.detach()


def centred(model, inputs, targets):
    losses = each(model, inputs, targets).sum(1)
    return (losses - losses.mean()) ** 2


@pytest.mark.parametrize(
    "objective, message",
    [
        (halves, "loss changes by .* mean over neither"),
        (masked_mean, r"loss changes by .* \(values, weights\)"),
        (lambda *x: each(*x).sum(), "loss changes by"),
        (centred, "depends on the other examples"),
        (lambda *x: {"loss": each(*x), "worst": each(*x).amax()}, "worst changes by"),
    ],
)
def test_what_depends_on_the_split_is_refused_only_when_it_is_split(objective, message):
    make(objective).step()
    trainer = make(objective, 3)
    before = trainer.model.state_dict()
    with pytest.raises(XtrainError, match=message):
        trainer.step()
    assert_same_bits(trainer.model.state_dict(), before)


@pytest.mark.parametrize(
    "objective, message",
    [
        (lambda *x: 1.0, "loss is float"),
        (preference, r"loss is shape \(3,\).* make one example"),
        (lambda *x: {"nll": each(*x)}, 'expected a "loss"'),
        (lambda *x: {"loss": each(*x), "lr": each(*x)}, "cannot log 'lr'"),
        (lambda *x: (each(*x), each(*x)), "weights that need no gradient"),
        ("dpo", "expected a function"),
    ],
)
def test_mistakes_are_named(objective, message):
    with pytest.raises(XtrainError, match=message):
        make(objective).step()


@pytest.mark.parametrize(
    "train, message",
    [
        (([[1, 2], [3]], [[1, 2], [3]]), "padded to one length"),
        (([[1, 2]], [[1]]), "expected one shape"),
        (([[1, 65]], [[1, 2]]), "inputs: expected integers from 0 to 64"),
        (([[1, 2]], [[1, -100]]), "targets: expected integers from -1"),
        (([[1] * 9], [[1] * 9]), "model.context = 8"),
    ],
)
def test_bad_arrays_are_refused(train, message):
    with pytest.raises(XtrainError, match=message):
        make(each, corpus=from_arrays(TOKENIZER, train))


class Running(Table):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("mean", xtrain.zeros(65))
        self.passes = 0

    def forward(self, ids):
        self.passes += 1
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * self.table(ids).detach().mean((0, 1))
        return self.table(ids)


def test_the_trial_leaves_no_trace(monkeypatch):
    tried = make(each, 2, model=Running)
    tried.step()
    monkeypatch.setattr(SplitCheck, "is_due", lambda *_: False)
    untried = make(each, 2, model=Running)
    untried.step()
    assert_same_bits(tried.model.state_dict(), untried.model.state_dict())
    assert tried.model.passes == 2


def test_validation_draws_the_same_random_numbers_each_time_in_eval_mode():
    def noisy(model, inputs, targets):
        assert not model.training
        return ops.dropout(each(model, inputs, targets), 0.5)

    trainer = make(noisy)
    assert trainer.evaluate() == trainer.evaluate() == pytest.approx(make(noisy, 3).evaluate())
    assert trainer.evaluate() != make(each).evaluate() and trainer.model.training


def test_a_run_logs_plots_keeps_its_best_and_needs_its_objective_again(on_cpu, monkeypatch, capsys):
    def unlearn(model, inputs, targets):
        losses = each(model, inputs, targets)
        return {"loss": -losses, "nll": losses.sum(1).mean()}

    titles = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda x, *_, **__: titles.append(x))
    keys = "tiny.toml", "train.accumulate=2", "train.eval_every=2"
    train(*keys, "run.dir=whole", "train.steps=4", objective=unlearn)
    assert [axes.get_ylabel() for axes in titles[0].axes] == ["loss", "nll"]
    assert [len(axes.lines) for axes in titles[0].axes] == [2, 2]
    assert "val nll" in capsys.readouterr().out
    last, best = lines("whole")[-1], checkpoint.load(Path("whole", checkpoint.BEST))
    assert "val_bits_per_byte" not in last and (best.step, best.val_loss) == (4, last["val_loss"])

    train(*keys, "run.dir=run", "train.steps=2", objective=unlearn)
    with pytest.raises(XtrainError, match="custom objective"):
        train("run", "train.steps=4")
    train("run", "train.steps=4", objective=unlearn)
    assert bits("run") == bits("whole") and lines("run") == lines("whole")


# ---- Extra losses and modes ----


def penalised(penalty):
    class Penalised(Table):
        def forward(self, ids):
            logits = self.table(ids)
            self.extra_loss = penalty(logits)
            return logits

    return Penalised


@pytest.mark.parametrize("objective", [None, each])
def test_an_extra_loss_is_logged_and_a_mean_is_refused(objective):
    trainer = make(objective, 4, model=penalised(lambda x: (x * x).mean((1, 2)).sum()))
    logits = trainer.model.table.weight.numpy()[trainer.corpus.train.batch(0, 0, 6, 8)[0]]
    trainer.step()
    assert trainer.metrics()["extra_loss"] == pytest.approx((logits**2).mean(), rel=1e-5)
    with pytest.raises(XtrainError, match="Penalised.extra_loss .* multiply a mean"):
        make(objective, 2, model=penalised(lambda x: (x * x).mean())).step()
    with pytest.warns(UserWarning, match="depends on train.accumulate"):
        make(objective, 2, model=penalised(lambda x: len(x) * x.amax())).step()


def test_a_teacher_stays_in_eval_mode_and_the_rest_trains_after_sampling():
    class Taught(Table):
        def __init__(self, config):
            super().__init__(config)
            self.teacher, self.student = nn.Dropout(0.5).eval(), nn.Dropout(0.5)

        def forward(self, ids):
            seen.append((self.teacher.training, self.student.training))
            return self.table(ids)

    seen = []
    trainer = make(None, model=Taught)
    seen.clear()
    trainer.step()
    trainer.model.eval()
    trainer.step()
    trainer.model.teacher.train()
    trainer.step()
    assert seen == [(False, True), (False, True), (True, True)]


# ---- Several ranks ----

ON_RANKS = """
import json, numpy as np, xtrain
from tests.trainer.test_objective import *
from xtrain.parallel import world

found = {}
for loss in "weighted", "target_mean":
    trainer = make(all_forms(loss), 2)
    check_step(trainer, loss)
    found[loss] = trainer.evaluate()

class Drawn(Running):
    def __init__(self, config):
        super().__init__(config)
        self.table.weight.assign(np.random.default_rng(world().rank).normal(size=(65, 65)))

    def forward(self, ids):
        return super().forward(ids) - 5 * self.mean

parts = dict(model=Drawn, corpus=toy_corpus())
whole = train("tiny.toml", "run.dir=whole", "train.steps=4", **parts)
assert_same_bits(*world().gather(whole.model.state_dict()))
train("tiny.toml", "run.dir=run", "train.steps=2", **parts)
train("run", "train.steps=4", **parts)
if world().rank == 0:
    Path("found.json").write_text(json.dumps(found))
raise SystemExit
"""


@pytest.mark.slow
def test_two_ranks_give_what_one_does_and_share_weights_and_buffers(on_cpu, ranks):
    done = command(**ranks(2, NO_PLOT + ON_RANKS))
    assert done.returncode == 0, done.stderr
    assert bits("run") == bits("whole")
    for loss, found in json.loads(Path("found.json").read_text()).items():
        trainer = make(all_forms(loss))
        trainer.step()
        assert found == pytest.approx(trainer.evaluate(), rel=1e-5)
