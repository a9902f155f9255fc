"""Fitting a run into memory: what is cut, what is refused, and that trying leaves no trace."""

import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.support import runs
from tests.support.helpers import assert_same_bits, toy_config, toy_corpus
from tests.support.runs import refusal
from xtrain import XtrainError, backend, nn, optim
from xtrain.backend.settings import package
from xtrain.memory import HEADROOM
from xtrain.models import build_model
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")
MIB = 1 << 20


@pytest.fixture
def free(monkeypatch):
    """Pretend that so many bytes may be used."""

    def pretend(limit, device="cpu"):
        monkeypatch.setattr(package(device), "free_memory", lambda: int(limit / HEADROOM))

    return pretend


class Hungry(nn.Module):
    """A few weights, and `appetite` bytes for each sequence, which no config tells of."""

    appetite = 4 * MIB

    def __init__(self, config):
        self.table, self.passes = nn.Embedding(65, config.vocab_size), 0

    def forward(self, ids):
        self.passes += 1
        backend.empty((ids.shape[0], self.appetite // 4), np.float32)
        return self.table(ids)


def make(device="cpu", build=None, optimizer=None, **sections):
    config = toy_config(device, **sections)
    return Trainer(config, corpus=toy_corpus(), model=build, optimizer=optimizer)


def sizes(trainer):
    return [rows.stop - rows.start for rows in trainer.micro_batches]


@pytest.mark.parametrize("rows_that_fit, expected", [(12, [12]), (5, [4] * 3), (1, [1] * 12)])
def test_auto_takes_the_fewest_equal_micro_batches_that_fit(rows_that_fit, expected, device, free):
    free((rows_that_fit + 0.5) * Hungry.appetite, device)
    trainer = make(device, Hungry, train=dict(batch=12))
    trainer.step()
    assert sizes(trainer) == expected and trainer.model.passes == len(expected)
    assert trainer.memory.peak == pytest.approx(expected[0] * Hungry.appetite, abs=MIB)


def test_an_evaluation_before_the_first_step_is_cut_too(device, free):
    expected = make(device, Hungry).evaluate()
    free(2.5 * Hungry.appetite, device)
    trainer = make(device, Hungry)
    assert trainer.evaluate() == pytest.approx(expected) and sizes(trainer) == [2, 2]


def test_a_model_of_your_own_is_sized_as_itself_and_not_called_to_size_it():
    calls = []

    class Counted(Hungry):
        def forward(self, ids):
            calls.append(ids.shape)
            return super().forward(ids)

    trainer = make(build=Counted, model=dict(width=8192, layers=1000))
    calls.clear()  # of the probe
    trainer.step()
    assert calls == [(4, 8)] and trainer.memory.peak < 5 * Hungry.appetite


@pytest.mark.parametrize("experts", [0, 3])
@pytest.mark.slow_to_emulate
def test_a_try_that_fails_leaves_no_trace(experts, device):
    """The first try runs out after a forward pass, and the second after a backward too."""

    def run(accumulate, failing_calls):
        calls = []

        def build(config):
            def forward(ids):
                logits = plain(ids)
                calls.append(ids.shape)
                if len(calls) in failing_calls:
                    backend.empty((1 << 40,), np.float32)
                return logits

            model = build_model(config)
            plain, model.forward = model.forward, forward
            return model

        model = dict(dropout=0.2, experts=experts)
        trainer = make(device, build, model=model, train=dict(accumulate=accumulate))
        calls.clear()  # of the probe
        lines = [trainer.step() or trainer.metrics() for _ in range(3)]
        return sizes(trainer), lines, trainer.model.state_dict() | trainer.optimizer.state_dict()

    tried, told = run("auto", failing_calls=(1, 3)), run(4, failing_calls=())
    assert tried[:2] == told[:2]
    assert_same_bits(tried[2], told[2])


def test_an_update_that_runs_out_is_not_made_twice(device):
    updates = []

    class Greedy(optim.AdamW):
        def update(self, scale):
            updates.append(super().update(scale))
            backend.empty((1 << 40,), np.float32)

    with pytest.raises(XtrainError, match=r"more than 4,096\.0 GiB.* Make the model smaller"):
        make(device, Hungry, Greedy).step()
    assert len(updates) == 1


@pytest.mark.parametrize(
    "accumulate, rows, remedy", [(2, 1.5, "Raise train.accumulate"), ("auto", 0.5, "model.context")]
)
@pytest.mark.slow_to_emulate
def test_a_micro_batch_that_cannot_fit_is_refused(accumulate, rows, remedy, device, free):
    free(rows * Hungry.appetite, device)
    with pytest.raises(XtrainError, match=f"GiB of memory.*GiB free.*{remedy}"):
        make(device, Hungry, train=dict(accumulate=accumulate)).step()


def test_weights_of_your_own_that_cannot_fit_are_refused(device, free):
    free(3 * MIB, device)
    with pytest.raises(XtrainError, match="Make the model smaller"):
        make(device, lambda config: nn.Embedding(512, 512))


def test_a_long_context_is_judged_by_its_square_before_the_data_is_read(on_cpu, free):
    free(16 << 30)
    keys = "model.context=131072", "model.dropout=0"
    message = refusal("tiny.toml", "data.path=not read.txt", *keys)
    needed = float(re.search(r"more than ([\d.]+) GiB", message)[1])
    scores = 2 * 131072**2 * 4 / 2**30  # of two heads, in float32
    assert needed == pytest.approx(scores, rel=0.05) and "Lower model.context" in message


@pytest.mark.parametrize("place", ["", "new/run", "."])
def test_a_refusal_in_the_first_step_leaves_nothing_behind(place, on_cpu, free):
    free(10 * MIB)
    before = set(Path().rglob("*"))
    keys = ["tiny.toml", f"run.dir={place}", "train.steps=1", "train.batch=256"]
    assert "Raise train.accumulate" in refusal(*keys, "model.width=64", "train.accumulate=1")
    assert set(Path().rglob("*")) == before
    assert len(train(*keys, "model.width=64").micro_batches) > 1


def test_the_header_gives_what_the_run_takes_even_while_it_is_traced(on_cpu, capsys):
    keys = "tiny.toml", "train.steps=2", "train.batch=64", "model.context=160", "model.heads=8"
    train(*keys)
    tracemalloc.start()
    try:
        train(*keys)
        assert tracemalloc.is_tracing()
        peak = tracemalloc.get_traced_memory()[1] / 2**30
    finally:
        tracemalloc.stop()
    said = re.findall(r"memory   about (\S+) GiB, with accumulate 1\n", capsys.readouterr().out)
    assert list(map(float, said)) == [pytest.approx(peak, rel=0.1)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_numpys_own_arrays_are_limited_too_and_only_meanwhile(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    with pytest.raises(MemoryError), backend.measure_memory(MIB):
        np.empty(1 << 30, np.uint8)
    assert np.empty(1 << 30, np.uint8).nbytes == 1 << 30


def test_a_later_step_enters_no_file_of_the_set_up():
    trainer, files = make(), set()
    trainer.step()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        trainer.step()
    finally:
        sys.setprofile(None)
    ours = {file for file in files if file.is_relative_to(runs.ROOT / "xtrain")}
    assert runs.ROOT / "xtrain/trainer.py" in ours
    assert not [f for f in ours if f.parent.name in ("run", "diagnostics") or f.stem == "measuring"]
