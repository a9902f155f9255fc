"""What can go wrong when an op runs later than it was called."""

import copy
import gc
import pickle
import traceback
import tracemalloc
import weakref

import numpy as np
import pytest

import xtrain
from tests.support.helpers import assert_close, switched
from xtrain import backend, bfloat16, float32, nn, no_grad, ops, optim, tensor
from xtrain.fusion import head
from xtrain.fusion.lazy import LazyOp, LazyTensor

both_ways = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])


def test_a_write_does_not_reach_what_was_called_before_it(device):
    layer = nn.Linear(2, 2)
    p, optimizer = layer.bias, optim.AdamW(layer)
    p.assign([1, 2])
    doubled, view = p * 2, p[:1]
    through_view = view + 1
    p.assign([5, 6])
    assert [x.numpy().tolist() for x in (doubled, view, through_view)] == [[2, 4], [5], [2]]
    p.sum().backward()
    grad = p.grad * 1
    p.sum().backward()
    before = p * 1
    optimizer.step()
    assert grad.numpy().tolist() == [1, 1]
    assert before.numpy().tolist() == [5, 6] != p.numpy().tolist()


@pytest.mark.parametrize("how", ["numpy", "an earlier alias", "a primitive", "other data"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_raw_write_does_not_reach_a_lazy_op(how, rows):
    p, ones = tensor([1.0]), tensor(np.ones((rows, 1)))
    alias = p.data[:] if how == "an earlier alias" else p.array
    y = p * ones + 1
    if how == "numpy":
        p.data[...] = 0
    elif how == "an earlier alias":
        alias[...] = 0
    elif how == "a primitive":
        backend.elementwise(lambda: 0, out=alias)
    else:
        p.data = np.zeros(1, np.float32)
    assert (y.numpy().tolist(), p.item()) == ([[2]] * rows, 0)


@both_ways
def test_a_gradient_comes_from_the_values_that_forward_saw(device, fused):
    w, x = nn.Parameter([[2.0]]), tensor([[3.0]], requires_grad=True)
    with switched(fused=fused):
        y = ((w * x) ** 2 + ops.linear(x, w)).sum()
        w.assign(10)
        y.backward()
    assert (x.grad.item(), w.grad.item()) == (2 * 6 * 2 + 2, 2 * 6 * 3 + 3)


def test_an_op_keeps_the_settings_and_the_no_grad_of_its_call():
    p = nn.Parameter(np.ones((2, 2)))
    with no_grad():
        untracked = p * 2
    tracked = p * 3
    with no_grad():
        (tracked + 1).numpy()
    with switched(precision="bf16"):
        rounded = ops.linear(p, p)
    (untracked * 5 + tracked).sum().backward()
    assert p.grad.numpy()[0, 0] == 3 and rounded.numpy().dtype == bfloat16
    leaf = tensor([1.0]) * 2
    leaf.requires_grad = True
    (leaf * 3 + 1).backward()
    assert leaf.grad.item() == 3


def test_a_rounding_that_was_asked_for_happens(device):
    x = np.random.default_rng(0).standard_normal(8).astype(np.float32)
    lost = ((tensor(x) * 2).to(bfloat16).to(float32) - tensor(x) * 2).numpy()
    assert (
        lost.any() and lost.tolist() == ((2 * x).astype(bfloat16).astype(float32) - 2 * x).tolist()
    )


def test_a_tensor_that_a_replayed_step_keeps_is_made_by_every_replay(cuda):
    x, kept = tensor([1.0]), []

    def step():
        kept[:] = [x * 2 + 1]

    with switched(graph=True):
        replay = backend.replay(step)
        for n in range(4):
            backend.write(x.data, n)
            replay()
            assert kept[0].item() == 2 * n + 1


def ones(*shape):
    return tensor(np.ones(shape)) * 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones(3) + ones(2),
        lambda: ones(2, 3).reshape(4, 2),
        lambda: ones(2, 3)[2],
        lambda: ones(2, 3)[0, 0, 0],
        lambda: ones(2, 3).sum(2, keepdim=True),
        lambda: ones(2) + "text",
        lambda: ops.linear(ones(2, 3), ones(2, 2)),
        lambda: ops.linear(ones(2, 3), ones(2, 3), ones(3)),
        lambda: ops.rms_norm(ones(2, 3), ones(2)),
        lambda: ops.split(ones(4), [1, 2]),
        lambda: ops.cat([ones(2, 3), ones(2, 2)]),
        lambda: ops.cat([ones(2, 3), ones(2, 2).to(bfloat16)]),
        lambda: ops.dropout(ones(2), 1.5),
        lambda: ops.cross_entropy(ops.linear(ones(1, 2), ones(3, 2)), tensor([7]), final=True),
        lambda: ops.attention(ones(1, 2, 2, 4), ones(1, 3, 2, 4), ones(1, 3, 2, 4)),
    ],
)
def test_an_error_arises_at_its_line_and_is_that_of_the_reference(mistake):
    with switched(fused=False), pytest.raises((ValueError, IndexError, TypeError)) as plain:
        mistake()
    with pytest.raises(plain.type) as fused:
        mistake()
    lines = [frame.lineno for frame in traceback.extract_tb(fused.tb)]
    assert mistake.__code__.co_firstlineno in lines


@pytest.mark.parametrize(
    "link",
    [
        lambda x, w: ops.dropout(ops.linear(x, w), 1e-9) * 1,
        lambda x, w: (x * 0.5 + x * 0.5).reshape(2, 2),
        lambda x, w: ops.cat([x, x])[:2],
        lambda x, w: ops.cat([x[:, 1:], x[:, :1]], 1)[:, :2],
    ],
)
def test_long_chains_need_no_recursion(link):
    x = start = nn.Parameter(np.eye(2))
    for _ in range(1000):
        x = link(x, tensor(np.eye(2)))
    x.sum().backward()
    assert_close(start.grad.numpy(), np.ones((2, 2)), 1e-4)


def lazy_ops():
    return sum(issubclass(type(x), LazyOp | xtrain.Op) for x in gc.get_objects())


def test_a_formula_saves_only_what_backward_reads_and_leaves_no_cycle():
    gc.collect()
    gc.disable()
    try:
        p, nodes = nn.Parameter([1.0]), lazy_ops()
        a, b = p * 2, p * 3
        arrays = weakref.ref(a.array), weakref.ref(b.array)
        y = (ops.relu(a) ** 2 + b).sum()
        del a, b
        assert [array() is None for array in arrays] == [False, True]
        y.backward()
        ops.rms_norm(ops.cat(ops.split(ones(2, 4) * p, [2, 2], 1), 1), ones(4)).numpy()
        del y
        assert arrays[0]() is None and lazy_ops() == nodes
    finally:
        gc.enable()


def test_a_pending_tensor_can_be_copied_and_printed():
    for clone in copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)):
        assert clone(ones(1)).item() == 2
    assert isinstance(x := ones(1), LazyTensor) and "2." in repr(x) and type(x) is xtrain.Tensor


AFTER_THE_HEAD = {
    "nothing": lambda y, scalar, row: y,
    "a soft cap": lambda y, scalar, row: 3 * ops.tanh(y.to(float32) / 3),
    "reshapes": lambda y, scalar, row: (y.reshape(2, -1, y.shape[-1]) * 2).reshape(y.shape),
    "fewer columns": lambda y, scalar, row: ops.tanh(y[..., :-3]),
    "a learned temperature": lambda y, scalar, row: y / ops.exp(scalar),
    "a learned row": lambda y, scalar, row: ops.tanh(y * row + scalar) + row,
}


def head_loss(after, rows, columns, bias=True, **options):
    rng = np.random.default_rng(0)
    shapes = (rows, 8), (columns, 8), (columns,), (), (columns,)
    x, w, b, scalar, row = leaves = [nn.Parameter(rng.normal(0, 0.5, s)) for s in shapes]
    logits = AFTER_THE_HEAD[after](ops.linear(x, w, b if bias else None), scalar, row)
    targets = tensor(rng.integers(-1, columns - 4, rows))
    return ops.cross_entropy(logits, targets, vocab=columns - 4, **options), leaves


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize("after", AFTER_THE_HEAD)
def test_the_loss_takes_the_head_and_what_follows_it(device, after, final, monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 64)
    monkeypatch.setattr(head, "CrossEntropy", None)
    results = []
    for fused in True, False:
        with xtrain.use(device=device if fused else "cpu", precision="fp32", fused=fused):
            loss, leaves = head_loss(after, 10, 16, final=final)
            (loss if final else loss * loss * 0.3 + loss).backward()  # scaled, and used twice
            results.append([loss.numpy(), *(p.grad.numpy() for p in leaves if p.grad is not None)])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, 1e-5)


@pytest.mark.parametrize("after", AFTER_THE_HEAD)
def test_the_head_holds_only_a_chunk_of_the_logits(after, monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 1 << 14)
    tracemalloc.start()
    head_loss(after, 1024, 1024)[0].backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1024 * 1024 * 4 / 3


def test_a_loss_that_is_dropped_leaves_no_gradient_and_a_broken_promise_is_named(monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 64)
    assert all(p.grad is None for p in head_loss("a soft cap", 10, 16)[1])
    with pytest.raises(RuntimeError, match="final"):
        (head_loss("nothing", 10, 16, final=True)[0] * 2).backward()


def test_logits_that_are_held_through_a_step_cost_no_matmul(monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 64)
    layer, x = nn.Linear(4, 16), ones(10, 4)
    optimizer, expected = optim.AdamW(layer), layer(x).numpy()
    logits = layer(x)
    ops.cross_entropy(logits, tensor([0] * 10)).backward()
    optimizer.step()
    assert isinstance(logits, LazyTensor) and np.array_equal(logits.numpy(), expected)


@pytest.mark.parametrize("width", [1, 2, 33, 20_000])
def test_rows_of_any_width(device, width):
    def run():
        rng = np.random.default_rng(0)
        x, w, s = (nn.Parameter(rng.normal(1, 1, shape)) for shape in [(2, width), (width,), ()])
        y = ops.layer_norm(x * s, w, w, 0.1) * ops.sigmoid(x[:, :1]) + (x * x).mean(
            -1, keepdim=True
        )
        y.backward(tensor(rng.standard_normal(y.shape)))
        return [y.numpy(), x.grad.numpy(), w.grad.numpy()]

    got = run()
    with xtrain.use(device="cpu", fused=False):
        for ours, expected in zip(got, run(), strict=True):
            assert_close(ours, expected, 2e-5)


def test_only_the_chosen_rows_of_a_matmul_are_computed(device, monkeypatch):
    layer, x = nn.Linear(4, 5), np.random.default_rng(0).normal(size=(2, 3, 4))
    layer.bias.assign(np.arange(5))
    expected = (x @ layer.weight.numpy().T + np.arange(5)).reshape(6, 5)
    rows, matmul = [], backend.matmul
    monkeypatch.setattr(
        backend, "matmul", lambda a, *b, **c: rows.append(a.shape[0]) or matmul(a, *b, **c)
    )
    with no_grad():
        y = layer(tensor(x)).reshape(6, 5)
        assert_close(y[tensor([[4, 1], [1, 5]])].numpy(), expected[[[4, 1], [1, 5]]], 1e-5)
        assert rows == [4]
        assert_close(y.reshape(3, 10)[tensor([2])].numpy(), expected.reshape(3, 10)[2:], 1e-5)
