"""Whatever happens around a trainer, it gives the bits of one that was left alone, or it raises."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import asdict, replace

import xtrain
from tests.support.helpers import assert_same_bits, toy_config, toy_corpus
from xtrain import XtrainError, nn, optim
from xtrain.config import OptimConfig
from xtrain.hooks import QuitNow
from xtrain.trainer import Trainer


def make(device="cpu", sections=None, **parts):
    return Trainer(toy_config(device, **sections or {}), corpus=toy_corpus(), **parts)


def table(config):
    return nn.Sequential(nn.Embedding(65, 8), nn.Linear(8, config.vocab_size))


def trained(trainer, steps):
    while trainer.steps < steps:
        trainer.step()
    with xtrain.use(trainer.settings):
        return trainer.model.state_dict() | trainer.optimizer.state_dict()


# ---- Threads and seeds ----


def test_trainers_in_two_threads_give_the_bits_of_one_after_the_other():
    def run(seed):
        trainer = make(sections=dict(model=dict(dropout=0.1), train=dict(seed=seed)))
        for _ in range(8):
            trainer.step()
        return trainer.model.state_dict(), trainer.evaluate()

    alone, interval = [run(0), run(1)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            together = list(threads.map(run, [0, 1]))
    finally:
        sys.setswitchinterval(interval)
    for got, expected in zip(together, alone, strict=True):
        assert_same_bits(got[0], expected[0])
        assert got[1] == expected[1]


def test_a_trainer_leaves_the_programs_seed_alone():
    xtrain.manual_seed(5)
    expected = nn.Linear(4, 4).state_dict()
    xtrain.manual_seed(5)
    make().step()
    assert_same_bits(nn.Linear(4, 4).state_dict(), expected)


# ---- Signals ----


@pytest.fixture
def handling():
    before = {}

    def handle(number, handler):
        before.setdefault(number, signal.signal(number, handler))

    yield handle
    for number, handler in before.items():
        signal.signal(number, handler)


def signalling(*numbers):
    """An optimizer that gets these signals in its second update, when half of it is done."""

    class Signalled(optim.AdamW):
        calls = 0

        def rule(self, *args):
            self.calls += 1
            for number in numbers if self.calls == 4 else ():
                signal.raise_signal(number)
            return super().rule(*args)

    return Signalled


@pytest.mark.parametrize(
    "number, error", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_handler_that_raises_waits_for_the_step_and_its_callback(number, error, handling):
    def handler(*_):
        raise error

    handling(number, handler)
    seen = []
    trainer = make(optimizer=signalling(number), callback=lambda t: seen.append(t.steps))
    with pytest.raises(error):
        trained(trainer, 4)
    assert seen == [1, 2] and signal.getsignal(number) is handler
    assert_same_bits(trained(trainer, 4), trained(make(), 4))


@pytest.mark.parametrize("error, times", [(KeyboardInterrupt, 2), (QuitNow, 1)])
def test_a_second_ctrl_c_does_not_wait_and_ends_the_trainer(error, times, handling):
    def handler(*_):
        raise error

    handling(signal.SIGINT, handler)
    trainer = make(optimizer=signalling(*[signal.SIGINT] * times))
    with pytest.raises(KeyboardInterrupt):
        trained(trainer, 4)
    assert (trainer.steps, trainer.optimizer.calls) == (1, 4)
    with pytest.raises(XtrainError, match="half done"):
        trainer.step()


# ---- Changes to the config ----

FREE_TRAIN_KEYS = "steps log_every eval_every eval_tokens save_every sample_every sample_tokens"


def test_every_key_that_cannot_take_effect_is_refused_and_put_back():
    trainer = make(model=table)
    expected = repr(trainer.config)
    free = {"train.prompt", *(f"train.{key}" for key in FREE_TRAIN_KEYS.split())}
    free |= {f"optim.{key}" for key in OptimConfig.__struct_fields__ if key != "name"}
    for name, section in asdict(trainer.config).items():
        for key in section.__struct_fields__:
            setattr(section, key, None)
            problem = "= None: expected" if f"{name}.{key}" in free else "cannot change"
            with pytest.raises(XtrainError, match=f"{name}.{key} {problem}"):
                trainer.step()
    trainer.config.model.options["more"] = 1
    with pytest.raises(XtrainError, match="model.options cannot change"):
        trainer.evaluate()
    assert repr(trainer.config) == expected
    assert_same_bits(trained(trainer, 2), trained(make(model=table), 2))


@pytest.mark.parametrize(
    "name, changes",
    [
        ("adamw", dict(betas=(0.5, 0.6), eps=1e-3, weight_decay=2.0, clip=0.01)),
        ("adamw", dict(lr=np.float32(0.5), min_lr=0.1, warmup=9, schedule="linear")),
        ("sgd", dict(momentum=0.1)),
        ("muon", dict(lr=0.5)),
    ],
)
def test_the_optimizers_keys_take_effect_under_replay(name, changes, device):
    """Against a new trainer with the new keys, which is given the old one's state."""
    compute = dict(graph=device == "cuda")
    trainer = make(device, dict(optim=dict(name=name), compute=compute), model=table)
    trained(trainer, 2)
    fresh = make(device, dict(optim=dict(name=name, **changes), compute=compute), model=table)
    fresh.model.load_state_dict(trainer.model.state_dict())
    fresh.optimizer.load_state_dict(trainer.optimizer.state_dict())
    fresh.steps = 2
    for key, value in changes.items():
        setattr(trainer.optimizer.config, key, value)
    assert_same_bits(trained(trainer, 4), trained(fresh, 4))
    assert trainer.config == fresh.config and trainer.replay.captured == (device == "cuda")


def test_keys_that_a_part_from_python_overrules_are_refused():
    scheduled = make(schedule=lambda step: 0.1)
    scheduled.config.optim.lr = 0
    with pytest.raises(XtrainError, match="optim.lr cannot change"):
        scheduled.step()

    trainer = make(optimizer=lambda model, config: optim.AdamW(model, replace(config, eps=0.1)))
    trainer.config.optim.clip = 5
    with pytest.raises(XtrainError, match="optim.clip cannot change"):
        trainer.step()
    trainer.optimizer.config.lr = 0
    with pytest.raises(XtrainError, match="optimizer.config.lr cannot change"):
        trainer.step()


def test_the_config_that_was_given_stays_the_callers():
    config = toy_config("cpu")
    trainer = Trainer(config, corpus=toy_corpus())
    assert config == toy_config("cpu")
    config.train.batch = 8
    assert_same_bits(trained(trainer, 1), trained(make(), 1))
