"""Places where an engine can give a wrong number and say nothing."""

import math

import numpy as np
import pytest

import xtrain
from tests.support.helpers import check, precision_of, switched
from xtrain import backend, bfloat16, float32, int32, nn, ops, optim, tensor

both_ways = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])


@both_ways
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_an_optimizers_step_does_not_reach_an_earlier_tape(device, dtype, fused):
    with switched(fused=fused), precision_of(dtype):
        layer, x = nn.Linear(1, 1, bias=False), tensor([[3.0]], requires_grad=True)
        layer.weight.assign(2)
        optimizer = optim.AdamW(layer, xtrain.config.OptimConfig(lr=0.5))
        y = (layer.weight * x + layer(x)).sum()
        layer.weight.sum().backward()
        optimizer.step()
        y.backward()
    assert layer.weight.item() < 1.6 and x.grad.item() == 4


def test_a_replayed_step_does_not_reach_an_earlier_tape(cuda):
    w, tapes = nn.Parameter([2.0]), []
    with switched(graph=True):
        step = backend.replay(lambda: backend.elementwise(np.add, w.array, 1, out=w.array))
        for _ in range(4):
            tapes.append((x := tensor([1.0], requires_grad=True), (w * x).sum()))
            step()
    for _, y in tapes:
        y.backward()
    assert [x.grad.item() for x, _ in tapes] == [2, 3, 4, 5] and step.captured


def test_a_write_does_not_reach_what_an_op_keeps_in_a_dict():
    class Times(xtrain.Op):
        def forward(self, x, w):
            self.saved = {"w": w}
            return x * w

        def backward(self, grad):
            return grad * self.saved["w"], None

    w, x = nn.Parameter([2.0]), tensor([1.0], requires_grad=True)
    y = Times.apply(x, w)
    w.assign(10)
    y.backward()
    assert x.grad.item() == 2


@both_ways
def test_a_gradient_that_is_used_counts_as_it_was_then(device, fused):
    p, x = nn.Parameter([1.0]), tensor([1.0], requires_grad=True)
    with switched(fused=fused):
        (p * 2).backward()
        y = (x * p.grad).sum()
        (p + 0).backward(p.grad)
        assert p.grad.item() == 4
        (p + p + p).backward(p.grad)
        y.backward()
        assert (p.grad.item(), x.grad.item()) == (16, 2)
        p.grad = tensor([5.0])
        p.backward(p.grad)
        assert p.grad.item() == 10


@both_ways
def test_a_flat_function_stops_an_infinite_slope(device, fused):
    x = tensor([-1.0, 0, 4], requires_grad=True)
    with switched(fused=fused):
        (ops.sqrt(ops.relu(x)) + x.relu() ** 0.5 + ops.sqrt(x**0 - 1)).sum().backward()
    assert x.grad.tolist() == [0, 0, 0.5]


@pytest.mark.parametrize("p", [0.5, 0.1])
def test_no_two_columns_or_rows_of_a_dropout_mask_are_alike(p):
    """Of half a million independent pairs, one is six standard deviations out once in 1,000."""
    xtrain.manual_seed(0)
    for shape, axis in ((4096, 1024), 0), ((1024, 4096), 1):
        kept = np.moveaxis(ops.dropout(xtrain.ones(shape), p).numpy(), axis, 1)
        assert np.abs(np.corrcoef(kept, dtype=float32) - np.eye(1024)).max() < 6 / math.sqrt(4096)


@pytest.mark.parametrize("values", [[2**31], [-(2**31) - 1], np.uint32(2**31), [1e10], [math.nan]])
def test_what_int32_cannot_hold_is_refused(values):
    with pytest.raises(ValueError, match="int32 cannot hold"):
        tensor(values, int32)
    assert tensor([2**31 - 1, -(2**31)]).tolist() == [2**31 - 1, -(2**31)]


@both_ways
def test_integers_have_no_gradient(fused):
    class Rounded(xtrain.Op):
        def forward(self, x):
            return x.astype(int32)

    x, ids = tensor([1.5], requires_grad=True), tensor([1])
    with switched(fused=fused):
        for y in x.to(int32), (x * 2).to(int32) * 1, Rounded.apply(x):
            with pytest.raises(RuntimeError, match="no gradient"):
                y.backward()
        ids.requires_grad = True
        with pytest.raises(TypeError, match="no gradient"):
            (ids * 0.5).backward()


def test_an_argument_in_pytorchs_place_means_what_it_does_there():
    assert (nn.Embedding(4, 2, 0).weight != 0).all(1).tolist() == [False, True, True, True]
    assert nn.LayerNorm(3, 1e-6).eps == 1e-6 and nn.LayerNorm(3, 1e-6).bias is not None
    # A value that PyTorch could not take in that place means `std`, or `bias`.
    assert (
        not nn.Embedding(4, 2, std=0).weight.any() and nn.Embedding(99, 9, 1.0).weight.std() > 0.9
    )
    norm = nn.LayerNorm(3, False, 1e-6)
    assert (norm.eps, norm.bias, norm.weight.shape) == (1e-6, None, (3,))
    with pytest.raises(ValueError, match="class weights"):
        ops.cross_entropy(xtrain.ones(2, 3), tensor([0, 1]), xtrain.ones(3))
    with pytest.raises(ValueError, match="last axis"):
        nn.LayerNorm((2, 3), elementwise_affine=False)


@pytest.mark.parametrize("shape, dim", [((3, 5), 1), ((300, 3), 0), ((3, 8320), 1)])
def test_the_maximum_of_a_nan_is_nan(device, shape, dim):
    values = np.zeros(shape)
    np.moveaxis(values, dim, 1)[[0, 1], [0, -1]] = math.nan
    assert np.isnan(tensor(values).amax(dim).numpy()).tolist() == [True, True, False]


def test_nothing_has_no_maximum(device):
    with pytest.raises(ValueError, match="maximum"):
        xtrain.zeros(2, 0).amax(1)


@both_ways
@pytest.mark.parametrize("dim", [0, -1])
def test_a_scalar_has_one_axis_to_reduce(device, dim, fused):
    with switched(fused=fused):
        check([()], lambda x: x.sum(dim) * x.mean(dim, True) + x.amax(dim) * x.softmax(dim))
        with pytest.raises(IndexError):
            xtrain.ones(()).sum(1)


def test_arguments_that_would_be_misread_are_refused():
    with pytest.raises(ValueError, match="last axis"):
        ops.softmax(xtrain.ones(2, 2), 0, causal=True)
    with pytest.raises(TypeError, match="not a dict"):
        nn.Sequential({"first": ops.relu}, ops.tanh)
