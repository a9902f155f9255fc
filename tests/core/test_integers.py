"""Integers and bools, against PyTorch: the same values and the same types, or an error in both."""

import math

import numpy as np
import pytest
import torch

import xtrain
from xtrain import backend, nn, ops
from xtrain.backend.program import erf
from xtrain.backend.types import Destination
from xtrain.parallel import World

LOWEST, HIGHEST = -(2**63), 2**63 - 1
VALUES = {
    "a": np.array([[0, 1, -1, 50256], [2**24 + 1, -(2**40) - 3, HIGHEST, LOWEST + 1]]),
    "b": np.array([3, -7, 2**33 + 1, -1]),
    "n": np.array([[0, 1, 5, 63], [64, -1, 2, -2]]),
    "m": np.array([[True, False, True, False], [False, False, True, True]]),
    "k": np.array([True, True, False, False]),
    "x": np.array([[0.5, -7.25, 3.0, 1.0], [-0.0, 9.5, -1e10, 6.0]], np.float32),
    "y": np.array([2.0, 0.1, -1.5, -3.0], np.float32),
}
ON_EVERY_BACKEND = [
    "a * 50257 + b - 2**53 - 1", "a // b", "a % b", "n ** n", "(a << n) ^ (~a >> n)", "a > b",
    "x // y", "x % y", "(x > 0) & ~k | m", "m * x", "a / b", "F.where(m, a, -(2**60) - 1)",
    "a.sum(0)", "m.sum()", "a.amax(1)", "a.cumsum(1)", "a.topk(3, 1).indices", "x.long()",
    "a.float()", "F.cat([a, m]).T.reshape(-1)", "a[n[0, :2]]", "a.clamp(min=2**40 + 1).abs()",
]  # fmt: skip
OTHERS = [
    "-a", "5 - a", "2**62 // b", "-7 % b", "a ** 2", "b ** 3", "3 ** n.abs()", "a & b", "a | 6",
    "1 << n", "-5 >> n", "a * 0x9E3779B97F4A7C15", "a == 2**24", "a != b", "n >= 0.5", "n * 0.5",
    "n ** 0.5", "n // 2.0", "n % y", "7 // y", "n * np.int64(2**40 + 1)", "n * np.float64(2)",
    "n + True", "m + k", "m * k", "m + 1", "m * 2.5", "m ^ k", "m & True", "m & n", "m == k",
    "m / 2", "m > 0", "m ** 2", "m.long()", "m.float() + k.float() > 1", "(m + k) * x", "m.sum(1)",
    "m.sum(1, keepdim=True)", "a.sum(1, keepdim=True)", "m.cumsum(1)", "m.amax(0)", "a.max()",
    "a.min()", "m.min()", "a.argmax()", "x.argmax(1)", "a.min(1).values", "a.relu()", "n.exp()",
    "F.maximum(a, b)", "F.minimum(m, k)", "F.maximum(n, x)", "a.clamp(-5, 2**60 + 1)",
    "n.clamp(0.5, 3)", "F.where(m, 1, 0)", "F.where(m, 0, -math.inf)", "F.where(m, k, m)",
    "F.where(m, a, x)", "a.masked_fill(m, 2**50 + 1)", "m.masked_fill(k, False)", "a.tril()",
    "m.triu(1)", "a.bool()", "x.bool()", "x.to(F.bool)", "a.to(F.int32)", "a.to(F.float64)",
    "a * y.to(F.float64)",
    "a == a.to(F.float64)", "m * x.to(F.float16)", "n + y.to(F.float16)[0]", "b.expand(3, 4)",
    "a.clone()", "F.cat([m, m], 1)", "F.cat([x > 0, m], 1)[:, 2:6]", "F.cat([n, x])", "a @ n.T",
    "a.gather(1, n.abs() % 4)", "F.arange(2**60, 2**60 + 7, 2)", "F.arange(5, -3, -3)",
    "F.ones(2, dtype=F.bool)", "F.zeros(2, dtype=F.int64)", "F.tensor([1, 2])", "F.tensor([True])",
    "F.tensor([2**62 + 1])", "(x > 0).sum(1, keepdim=True) * 2**40 + 1", "(x * 2).long() + a",
]  # fmt: skip
REFUSED = ["a // 0", "a % n", "a ** -1", "-m", "m - k", "m // k", "x << 1", "a & x", "a + 2**64"]


class Names:
    """PyTorch has its functions and its types in one module."""

    def __getattr__(self, name):
        return getattr(ops if hasattr(ops, name) else xtrain, name)


def evaluate(expression, library):
    tensors = {name: library.tensor(x) for name, x in VALUES.items()}
    return eval(expression, {"F": library, "np": np, "math": math, **tensors})


def check(expressions):
    for expression in expressions:
        ours, theirs = evaluate(expression, Names()).numpy(), evaluate(expression, torch).numpy()
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), expression
        if ours.dtype.kind == "f" and ours.itemsize < 8:
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, err_msg=expression)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=expression)


@pytest.mark.parametrize("fused", [False, True])
def test_expressions_agree_with_pytorch(real_device, fused):
    with xtrain.use(device=real_device, precision="fp32", fused=fused):
        on_host_only = ("float64",) if real_device == "cuda" else ()
        check([x for x in ON_EVERY_BACKEND + OTHERS if not any(y in x for y in on_host_only)])


@pytest.mark.slow_to_emulate
def test_the_integer_kernels_agree_with_pytorch(cuda):
    check(ON_EVERY_BACKEND)


@pytest.mark.slow
def test_every_expression_on_the_cuda_backend(cuda):
    check([x for x in OTHERS if "float64" not in x])


@pytest.mark.parametrize("expression", REFUSED)
def test_what_pytorch_refuses_is_refused(expression):
    with pytest.raises((RuntimeError, TypeError, OverflowError)):
        evaluate(expression, torch)
    errors = TypeError, ValueError, ArithmeticError
    with xtrain.use(device="cpu"), pytest.raises(errors):
        evaluate(expression, Names()).numpy()


def test_arithmetic_on_int32_ids_is_exact(device):
    ids = xtrain.tensor([50256, 3], xtrain.int32)
    hashed = ids * 50257 + ids
    assert hashed.dtype == xtrain.int64 and hashed.tolist() == [2525766048, 150774]
    assert (ids * 36313).long().tolist()[0] == 1824946128


def test_zeros_and_ones_in_integers_are_ids_and_no_mask(real_device):
    table, b = xtrain.tensor([[1.0], [2.0]]), xtrain.tensor([0, 1, 1, 0])
    assert table[1 - b].tolist() == [[2], [1], [1], [2]]


def test_python_gets_its_own_types(real_device):
    assert xtrain.tensor(2**62 + 1).item() == 2**62 + 1
    assert (xtrain.ones(1) > 0).item() is True
    assert "abc"[xtrain.tensor(1)] == "b"
    with pytest.raises(TypeError):
        range(xtrain.tensor(1.0))
    with pytest.raises(ValueError, match="int64 cannot hold"):
        xtrain.tensor([2**63])
    with pytest.raises(ValueError, match="int64 cannot hold"):
        xtrain.tensor([1, 2**64])


def test_an_id_beyond_32_bits_does_not_wrap_into_the_table(device):
    table, ids = xtrain.ones(3, 4), xtrain.tensor([2**32 + 1])
    if device == "cpu":
        with pytest.raises(IndexError):
            ops.embedding(ids, table)
    else:
        assert np.isnan(ops.embedding(ids, table).numpy()).all()


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("dtype", ["int64", "int32", "bool"])
def test_the_primitives_move_and_add_integers_exactly(device, dtype):
    values = (np.arange(48).reshape(3, 16) % 3 * (2**24 + 1)).astype(dtype)
    table, ids = backend.array(values), backend.array(np.array([2, 0, 2]))
    rows = backend.take_rows(table, ids)
    np.testing.assert_array_equal(backend.to_numpy(rows), values[[2, 0, 2]])
    backend.add_rows(rows, ids, Destination(table, add=True))
    np.add.at(values, [2, 0, 2], values[[2, 0, 2]])
    np.testing.assert_array_equal(backend.to_numpy(table), values)
    backend.put_rows(table, ids[:2], backend.array(values[:2]))
    values[[2, 0]] = values[:2].copy()
    replayed = backend.replay(lambda x: x.T)
    np.testing.assert_array_equal(backend.to_numpy(replayed(backend.to_numpy(table))), values.T)


@pytest.mark.slow_to_emulate
def test_long_rows_of_integers(device):
    values = np.random.default_rng(0).integers(-5, 5, (3, 300)) * 2**55 + 1
    x, theirs = xtrain.tensor(values), torch.tensor(values)
    assert x.sum().item() == theirs.sum().item()
    assert x.amax(1).tolist() == theirs.amax(1).tolist()
    assert x.cumsum(1).tolist() == theirs.cumsum(1).tolist()
    for largest in True, False:
        order = theirs.sort(dim=1, descending=largest, stable=True).indices
        assert x.topk(40, 1, largest).indices.tolist() == order[:, :40].tolist()


@pytest.mark.parametrize("ids", [[2**24, 2**24 + 1], [5, 5 + 2**32]])
def test_large_document_ids_stay_apart(real_device, ids):
    q = xtrain.tensor(np.random.default_rng(0).normal(size=(1, 2, 1, 8)))
    y = ops.attention(q, q, q, documents=xtrain.tensor([ids]))
    np.testing.assert_allclose(y.numpy(), q.numpy(), rtol=1e-5)


def test_a_comparison_stays_in_the_kernel_that_reads_it():
    with xtrain.use(device="cpu", fused=True):
        x, ids = xtrain.ones(2, 4, requires_grad=True), xtrain.arange(4)
        y = ops.where((x > 0) & ~(x > 2), x * ids, 0) * (x != 3)
        assert {"greater", "bitwise_and", "where", "not_equal"} <= set(y.origin.node.names)


def test_a_rank_gets_the_integer_buffers_of_the_first_exactly(real_device):
    def counter(values):
        module = nn.Module()
        module.register_buffer("counts", values)
        return module

    sums, values = [], [2**60 + 1, -3, LOWEST]
    first, second = World(), World()
    second.rank = 1
    first.all_reduce = lambda x, by: sums.append(x)
    second.all_reduce = lambda x, by: backend.deposit(sums.pop(0), Destination(x, add=True))
    first.copy_buffers_of_first(counter(values), "mpi")
    second.copy_buffers_of_first(other := counter([2**60, 5, 0]), "mpi")
    assert other.counts.tolist() == values


def test_the_gradients_of_a_remainder(real_device):
    ours = [xtrain.tensor(VALUES[name][..., :2], requires_grad=True) for name in "xy"]
    theirs = [torch.tensor(VALUES[name][..., :2], requires_grad=True) for name in "xy"]
    for x, y in ours, theirs:
        (x % y).sum().backward()
    assert [x.grad.tolist() for x in ours] == [x.grad.tolist() for x in theirs]


def test_buffers_keep_their_integers_and_bools(real_device):
    def module(counts, flags):
        made = nn.Module()
        made.register_buffer("counts", xtrain.tensor(counts))
        made.register_buffer("flags", xtrain.tensor(flags))
        return made

    first, second = module([2**60], [True]), module([0], [False])
    first.counts += 1
    second.load_state_dict(first.state_dict())
    assert second.counts.tolist() == [2**60 + 1] and second.flags.item() is True


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize(
    "name", ["floor", "ceil", "rint", "trunc", "expm1", "isnan", "isinf", "erf"]
)
def test_formulas_have_the_special_functions(device, name):
    special = [0, 1e-6, -1e-20, 0.5, 1.5, -2.5, 2**23 + 1, np.inf, -np.inf, np.nan]
    values = np.concatenate([np.linspace(-6, 6, 64), special]).astype(np.float32)
    function = erf if name == "erf" else getattr(np, name)
    expected = getattr(torch, name.replace("rint", "round"))(torch.tensor(values).double()).float()
    found = backend.elementwise(lambda x: function(x), backend.array(values))
    np.testing.assert_allclose(backend.to_numpy(found), expected, rtol=1e-6)
