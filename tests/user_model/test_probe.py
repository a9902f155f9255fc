"""The probe finds what a model can do, remembers it, and leaves the model as it was."""

import gc
import weakref

import numpy as np
import pytest

import xtrain
from xtrain import forward_pass, nn, ops, tensor
from xtrain.config import ModelConfig
from xtrain.models import GPT2, Llama
from xtrain.user_model import interface, probe

QUESTIONS = [probe.packing_obstacle, probe.cache_obstacle]


def small(kind=Llama, **keys):
    family = "gpt2" if issubclass(kind, GPT2) else "llama"
    sizes = dict(vocab_size=32, context=16, layers=1, heads=2, width=16)
    return kind(ModelConfig(family=family, **sizes | keys))


class GatedShift(Llama):
    """Adds the previous token's embedding, which neither packing nor a cache knows about."""

    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Parameter(np.zeros(16))

    def embed(self, ids, positions):
        x, angles = super().embed(ids, positions)
        return x + self.gate * ops.cat([x[:, :1] * 0, x[:, :-1]], 1), angles


class Restless(Llama):
    """Changes whatever it can in each pass, except its logits."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("added_to", np.zeros(1))
        self.register_buffer("replaced", np.zeros(1))
        self.passes, self.history = 0, []

    def forward(self, ids, cache=None):
        self.added_to.add_(1)
        self.replaced = self.replaced + 1
        self.passes += 1
        self.history.append(nn.normal((1,), 1))
        self.latest = ops.dropout(tensor([1.0]), 0.5)
        return super().forward(ids, cache)


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("kind, keys", [(GPT2, {"dropout": 0.5}), (Llama, {"experts": 2})])
def test_stock_models_have_no_obstacle(question, kind, keys):
    assert question(small(kind, **keys), 32, 16) == ""


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("trained", [True, False])
def test_a_mistake_behind_a_gate_that_is_still_zero_is_found(question, trained):
    model = small(GatedShift)
    model.gate.requires_grad = trained
    assert "gives other logits" in question(model, 32, 16)


@pytest.mark.parametrize("question", QUESTIONS)
def test_the_probe_leaves_no_trace(question):
    model = small(Restless)
    model.final_norm.eval()
    state, names, array = model.state_dict(), set(vars(model)), model.replaced.array
    with forward_pass.seeded(1):
        expected = nn.normal((3,), 1)
    with forward_pass.seeded(1) as outer:
        assert question(model, 32, 16) == ""
        assert np.array_equal(nn.normal((3,), 1), expected) and outer.random.dropouts == 0
    for name, values in model.state_dict().items():
        assert np.array_equal(values, state[name]), name
    assert set(vars(model)) == names and model.replaced.array is array
    assert (model.passes, model.history) == (0, [])
    assert model.training and not model.final_norm.training


def test_an_answer_holds_until_more_than_the_weights_change(monkeypatch):
    passes = []

    class Counted(Llama):
        def embed(self, ids, positions):
            passes.append(ids.shape)
            return super().embed(ids, positions)

    def is_run_again():
        passes.clear()
        assert probe.cache_obstacle(model, 32, 16) == ""
        return bool(passes)

    model = small(Counted)
    assert is_run_again() and not is_run_again()
    model.eval().final_norm.weight.assign(2)
    assert not is_run_again()
    model.blocks[0].attention.window = 4
    assert is_run_again() and not is_run_again()
    monkeypatch.setattr(Counted, "embed", lambda *args: 1 / 0)
    assert "ZeroDivisionError" in probe.cache_obstacle(model, 32, 16)


def test_an_answer_does_not_keep_the_model_alive():
    model = small()
    probe.cache_obstacle(model, 32, 16)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_on_a_gpu(cuda):
    with xtrain.use(device="cuda", precision="bf16"):
        model = small(width=8, heads=1)
        state = model.state_dict()
        assert probe.cache_obstacle(model, 32, 4) == ""
        assert all(np.array_equal(x, state[name]) for name, x in model.state_dict().items())


def test_a_stock_model_is_one_that_its_config_builds_again():
    changes = [
        lambda model: setattr(model.final_norm, "eps", 0.1),
        lambda model: setattr(model, "positions", model.positions * 0),
        lambda model: setattr(model.final_norm, "weight", model.blocks[0].mlp_norm.weight),
        lambda model: model.blocks.append(model.blocks[0]),
    ]
    for change in changes:
        model = small().eval()
        assert interface.is_stock(model, model.config)
        change(model)
        assert not interface.is_stock(model, model.config)
