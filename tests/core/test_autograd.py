import copy
import gc
import operator
import tracemalloc
import weakref

import numpy as np
import pytest

import xtrain
from tests.support.helpers import dropout_pass
from xtrain import backend, gradcheck, nn, no_grad, ops, tensor
from xtrain.forward_pass import dropout_key

rng = np.random.default_rng(0)


class Cube(xtrain.Op):
    def forward(self, x, slope=3):
        self.x, self.slope = x, slope
        return backend.elementwise(lambda x: x * x * x, x)

    def backward(self, grad):
        return backend.elementwise(lambda grad, x: grad * self.slope * x * x, grad, self.x)


def test_a_value_used_twice(device):
    x = tensor(3.0, requires_grad=True)
    y = x * x
    (y + y * x).backward()
    assert x.grad.item() == 2 * 3 + 3 * 9


def test_gradients_add_up_over_backward_passes(device):
    x = tensor([1.0, 2], requires_grad=True)
    for _ in range(3):
        (x[1:] * 2 + x.sum()).backward()
    assert x.grad.numpy().tolist() == [3, 9]


def test_a_long_chain_needs_no_recursion():
    y = x = tensor(1.0, requires_grad=True)
    for _ in range(5000):
        y = y + x
    y.backward()
    assert x.grad.item() == 5001


def test_mistakes_are_named():
    x = tensor([1.0, 2], requires_grad=True)
    y = (x * x).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="run the forward pass again"):
        y.backward()
    with pytest.raises(RuntimeError, match="needs a scalar"):
        (x * x).backward()
    with no_grad(), pytest.raises(RuntimeError, match="no gradient"):
        x.sum().backward()
    with pytest.raises(RuntimeError, match=r"shape \(3,\), and its input \(2,\)"):
        (x * x).backward(tensor([1.0, 1, 1]))
    with pytest.raises(ValueError, match="cannot multiply"):
        tensor(np.ones((2, 3))) @ tensor(np.ones((2, 3)))


def test_activations_are_freed_as_backward_passes_them():
    class Look(xtrain.Op):
        def forward(self, x):
            return x

        def backward(self, grad):
            seen.append(later() is None)
            return grad

    seen, hidden = [], Look.apply(tensor([1.0], requires_grad=True)) * 2
    later, loss = weakref.ref(hidden.array), Cube.apply(hidden).sum()
    del hidden
    assert later() is not None
    loss.backward()
    assert seen == [True]


def test_memory_is_flat_with_the_collector_off():
    layer, x = nn.Linear(64, 64), tensor(np.ones((256, 64)))
    gc.disable()
    for _ in range(500):  # Python keeps thousands of freed tuples, which would look like a leak
        ops.gelu(layer(x[:1])).sum().backward()
    tracemalloc.start()
    try:
        for step in range(100):
            ops.gelu(layer(x)).sum().backward()
            ops.gelu(layer(x))  # a tape that is dropped unused
            if step == 5:
                early = tracemalloc.get_traced_memory()[0]
        assert tracemalloc.get_traced_memory()[0] - early < x.data.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


def test_gradcheck_passes_a_right_op_and_names_a_wrong_one(device):
    x = rng.standard_normal((2, 3))
    assert gradcheck(Cube.apply, x)
    with pytest.raises(AssertionError, match=r"input 0 at \(\d, \d\)"):
        gradcheck(lambda x: Cube.apply(x, slope=2), x)


def test_a_transformer_layer_against_finite_differences():
    def layer(x, gain, weight):
        qkv = ops.linear(ops.layer_norm(x, gain), weight).reshape(1, 3, 3, 4)
        return ops.cross_entropy(
            ops.gelu(ops.attention(*qkv.chunk(3, 2))).reshape(3, 4), tensor([1, -1, 3])
        )

    assert gradcheck(layer, *(rng.standard_normal(shape) for shape in [(1, 3, 4), (4,), (12, 4)]))


def test_a_shared_parameter_is_listed_once():
    model = nn.Module()
    model.layers = [nn.Linear(2, 2, bias=False) for _ in range(2)]
    model.layers[1].weight = model.layers[0].weight
    assert list(model.state_dict()) == ["layers.0.weight"]
    with pytest.raises(xtrain.XtrainError, match=r"layers.0.weight they have shape \(3,\)"):
        model.load_state_dict({"layers.0.weight": np.ones(3)})


def test_dropout_masks_look_independent():
    """Every share below is a mean of about a million draws: 0.003 is six standard deviations."""

    def masks(step):
        with dropout_pass(dropout_key(0, step), 0):
            return [ops.dropout(tensor(np.ones((1024, 1024))), 0.5).numpy() > 0 for _ in range(2)]

    (first, other_site), (other_step, _) = masks(0), masks(1)
    assert first.mean() == pytest.approx(0.5, abs=0.003)
    shifts = [(0, 1), (0, 2), (0, 3), (0, 64), (0, 512), (1, 0), (1, 1), (64, 0)]
    for other in [other_site, other_step, first.T, *(np.roll(first, s, (0, 1)) for s in shifts)]:
        assert (first == other).mean() == pytest.approx(0.5, abs=0.004)
    corners = first[:-1, :-1] ^ first[1:, :-1] ^ first[:-1, 1:] ^ first[1:, 1:]
    assert corners.mean() == pytest.approx(0.5, abs=0.003)
    assert first.mean(1).std() == pytest.approx(0.5 / 32, rel=0.15)


def test_comparisons_give_masks(device):
    x, mask = tensor([1.0, 2, 3], requires_grad=True), tensor([1, 0, 1])
    y = ops.where(mask == 0, -9.0, x)
    y.sum().backward()
    assert (y.numpy().tolist(), x.grad.numpy().tolist()) == ([1, -9, 3], [1, 0, 1])


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_each_comparison(name):
    compare, values = getattr(operator, name), np.array([1.0, 2, 3])
    x = tensor(values, requires_grad=True)
    assert compare(x, tensor(2)).numpy().tolist() == compare(values, 2).tolist()
    assert compare(2, x).numpy().tolist() == compare(2, values).tolist()
    assert not compare(x, 2).requires_grad and x in {x} and x not in [None, "x"]


def test_a_parameter_changes_in_place_only_under_no_grad():
    p = nn.Parameter(tensor([1.0, 2]))
    with pytest.raises(RuntimeError, match="no_grad"):
        p -= 1
    with no_grad():
        p -= 1
    y = p * 2
    y += 1
    assert np.asarray(y).tolist() == [1, 3]


def test_an_id_comes_to_the_host_as_an_integer():
    assert "abc"[tensor([2, 0])[0].item()] == "c"


def test_a_numpy_number_does_not_widen_a_loss(device):
    assert (tensor(3.0) / np.sqrt(4)).dtype == xtrain.float32


def test_a_deep_copy_has_weights_of_its_own(device):
    layer = nn.LayerNorm(2)
    copied = copy.deepcopy(layer)
    layer.weight.assign([5, 6])
    assert copied.weight.numpy().tolist() == [1, 1]


def test_a_shared_module_is_listed_once():
    model = nn.Module()
    model.layers = [nn.Dropout(0.5)] * 2
    assert model.modules() == [model, model.layers[0]]


def test_gradcheck_sets_bf16_aside():
    with xtrain.use(device="cpu", precision="bf16"):
        assert gradcheck(ops.matmul, *rng.standard_normal((2, 2, 2)))


def test_gradcheck_looks_at_every_output():
    x = rng.standard_normal((2, 3))
    assert gradcheck(lambda x: (x.sum(), Cube.apply(x)), x)
    with pytest.raises(AssertionError, match="input 0"):
        gradcheck(lambda x: (x.sum(), Cube.apply(x, slope=2)), x)


@pytest.mark.parametrize("op", [ops.softmax, nn.LayerNorm(4), nn.Dropout(0.3)])
def test_results_from_integers_are_not_rounded_to_integers(op):
    results = []
    for dtype in xtrain.int32, xtrain.float32:
        xtrain.manual_seed(0)
        results.append(op(tensor([[1, 2, 3, 5]], dtype)).numpy().tolist())
    assert results[0] == results[1]
