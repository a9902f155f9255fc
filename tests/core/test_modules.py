"""Sequential, and buffers."""

import copy

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import assert_close, switched, toy_config, toy_corpus
from xtrain import backend, nn, ops, optim, tensor
from xtrain.trainer import Trainer


def test_sequential_has_pytorchs_names_and_results():
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    ours = nn.Sequential(nn.Linear(3, 4), ops.relu, nn.Linear(4, 2)).eval()
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_close(ours(tensor(x)).numpy(), theirs(torch.tensor(x)).detach(), 1e-6)
    assert len(ours) == 3 and list(ours[1:]) == [ops.relu, ours[-1]] and not ours[0].training
    assert list(nn.Sequential({"norm": nn.RMSNorm(2)}).state_dict()) == ["norm.weight"]
    with pytest.raises(TypeError, match="list"):
        nn.Sequential([ops.relu])


class Centred(nn.Module):
    """It subtracts a running mean, and uses the values from before each update."""

    def __init__(self):
        self.gain = nn.Parameter([1.0, 2])
        self.register_buffer("mean", xtrain.ones(2))
        self.register_buffer("total", np.zeros(2))
        self.register_buffer("calls", tensor(0))
        self.register_buffer("table", xtrain.arange(2), persistent=False)

    def forward(self, x):
        before, y = self.mean, self.gain * self.mean
        self.mean = 0.5 * self.mean + 0.5 * x
        self.total.mul_(0.5).add_(x, alpha=2)
        self.calls += 1
        return y + x - before


def test_buffers_are_saved_and_not_trained():
    model = nn.Sequential(Centred())
    model(tensor([3.0, 5]))
    state = model.state_dict()
    assert list(state) == ["0.gain", "0.mean", "0.total", "0.calls"]
    assert [x.dtype for x in state.values()] == [np.float32] * 3 + [np.int64]
    assert list(optim.AdamW(model).parameters) == ["0.gain"]
    (other := nn.Sequential(Centred())).load_state_dict(state)
    assert (other[0].mean.tolist(), other[0].calls.dtype, other[0].calls.item()) == (
        [2, 3],
        xtrain.int64,
        1,
    )
    copy.deepcopy(other)(tensor([9.0, 9]))
    assert other[0].total.tolist() == [6, 10]


@pytest.mark.parametrize("fused", [True, False])
def test_buffers_follow_every_call_of_a_replayed_step(device, fused):
    model, x, kept = Centred(), tensor([0.0, 0]), []

    def step():
        model.gain.grad = None
        (y := model(x)).sum().backward()
        kept[:] = y, model.gain.grad

    mean, total = np.ones(2), np.zeros(2)
    with switched(fused=fused, graph=device == "cuda"):
        replay = backend.replay(step)
        for n in range(5):
            backend.write(x.array, values := np.array([n, -2.0 * n]))
            replay()
            assert kept[0].tolist() == ([1, 2] * mean + values - mean).tolist()
            assert kept[1].tolist() == mean.tolist()
            mean, total = (mean + values) / 2, total / 2 + 2 * values
            assert (model.mean.tolist(), model.total.tolist()) == (mean.tolist(), total.tolist())
    assert model.calls.item() == 5


def test_a_trainer_updates_a_buffer_once_in_each_step(device):
    class Counting(nn.Embedding):
        def __init__(self, config):
            super().__init__(config.vocab_size, config.vocab_size)
            self.register_buffer("tokens", xtrain.zeros(()))

        def forward(self, ids):
            if self.training:
                self.tokens += (ids >= 0).sum()
            return super().forward(ids)

    trainer = Trainer(toy_config(device), corpus=toy_corpus(), model=Counting)
    for _ in range(4):
        trainer.step()
    assert trainer.model.state_dict()["tokens"] == 4 * 4 * 8


def test_a_buffer_may_be_given_a_view_of_itself(device):
    model = nn.Module()
    model.register_buffer("square", [[1.0, 2], [3, 4]])
    model.square = model.square.T
    assert model.square.tolist() == [[1, 3], [2, 4]]


def test_what_a_buffer_cannot_hold_is_refused():
    model = Centred()
    for values in xtrain.zeros(3), None:
        with pytest.raises(ValueError, match=r"mean takes a tensor of shape \(2,\)"):
            model.mean = values
    with pytest.raises(ValueError, match="no gradient"):
        model.register_buffer("other", model.gain)
    with pytest.raises(ValueError, match="cannot hold"):
        model.register_buffer("other", [2**63])


def test_a_buffer_changes_in_place_under_any_name(device):
    module = Centred()
    for _, buffer in module.named_buffers():
        buffer += 3
        buffer *= 2
    assert module.mean.tolist() == [8, 8] and module.calls.item() == 6
    x = module.mean
    with pytest.warns(UserWarning, match="passes no gradient"):
        x += module.gain
    x.sum().backward()
    assert module.gain.grad.tolist() == [1, 1] and module.mean.tolist() == [9, 10]


def test_a_module_may_know_its_parent():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False))
    model[0].parents = [model]
    model[1].itself = model[1]
    assert sorted(model.state_dict()) == ["0.bias", "0.weight", "1.weight"]
    assert len(model.modules()) == 3


def test_a_parameter_that_a_plain_tensor_replaces_is_warned_of(recwarn):
    layer = nn.Linear(2, 2)
    layer.weight, layer.bias = nn.Parameter(layer.weight * 2), None
    assert not recwarn
    with pytest.warns(UserWarning, match="weight.assign") as caught:
        layer.weight = layer.weight * 0.5
    assert caught[0].filename == __file__


@pytest.mark.parametrize("fused", [False, True])
def test_a_write_to_a_weights_data_counts_under_bf16(fused):
    with xtrain.use(device="cpu", precision="bf16", fused=fused):
        layer = nn.Linear(2, 1, bias=False)
        optim.SGD(layer)
        layer.weight.data[...] = 1
        assert layer(xtrain.ones(1, 2)).item() == 2
        layer.weight.data *= 3
        assert layer(xtrain.ones(1, 2)).item() == 6
        layer.weight.data = layer.weight * 2
        assert layer(xtrain.ones(1, 2)).item() == 12


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_skip_is_joined_to_a_layers_result_under_bf16(fused, dim):
    values = np.float32([[1.001, 2], [3, 4]])
    theirs = torch.tensor(values, requires_grad=True)
    expected = torch.cat([(theirs * 2).bfloat16(), theirs], dim)
    expected.sum().backward()
    with xtrain.use(device="cpu", precision="bf16", fused=fused):
        x = tensor(values, requires_grad=True)
        joined = ops.cat([(x * 2).to(xtrain.bfloat16), x], dim)
        joined.sum().backward()
        assert joined.tolist() == expected.tolist() and x.grad.tolist() == theirs.grad.tolist()
        assert ops.cat([xtrain.zeros(1), xtrain.arange(2)]).tolist() == [0, 0, 1]


def test_habits_from_pytorch_work_or_say_what_does():
    x = xtrain.ones(2, 3)
    assert x.permute((1, 0)).shape == (3, 2) and f"{x.sum():.2f}" == "6.00" and f"{x}" == repr(x)
    with pytest.raises(IndexError, match="axis 2 is out of bounds"):
        x.transpose(0, 2)
    with pytest.raises(TypeError, match="integer ids"):
        nn.Embedding(4, 2)(xtrain.arange(2) / 1)


def test_a_gradient_that_stops_at_a_buffer_is_warned_of(recwarn):
    module = Centred()
    module.mean = module.gain.detach() * 2
    with xtrain.no_grad():
        module.mean = module.gain
    assert not recwarn
    with pytest.warns(UserWarning, match="passes no gradient"):
        module.mean = module.gain * 3
    assert module.mean.tolist() == [3, 6]
