"""ops/functions.py and PyTorch's vocabulary, against PyTorch in float64, from one expression."""

import math
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from tests.support.helpers import assert_close, check, switched
from xtrain import backend, bfloat16, float32, float64, ops, tensor

INF, NAN = math.inf, math.nan
both_ways = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
OURS = types.SimpleNamespace(**{name: getattr(ops, name) for name in ops.__all__}, tensor=tensor)
THEIRS = types.SimpleNamespace(**vars(torch) | dict(silu=F.silu, softplus=F.softplus))


def compare(expression, *operands):
    """The value, its type and the gradients, element by element, infinities and NaNs included.

    An operand is a shape or an array. `t` in the expression is `ops` or `torch`.
    """
    rng = np.random.default_rng(0)
    values = [rng.standard_normal(x) if isinstance(x, tuple) else np.array(x) for x in operands]
    values = [x.astype(float32).astype(float64) if x.dtype == float64 else x for x in values]
    ours = [tensor(x, requires_grad=x.dtype == float64) for x in values]
    theirs = [torch.tensor(x, requires_grad=x.dtype == float64) for x in values]
    got = eval(expression, dict(zip("xyz", ours, strict=False), t=OURS, inf=INF))
    with warnings.catch_warnings(action="ignore"):  # of a variance with no degrees of freedom
        expected = eval(expression, dict(zip("xyz", theirs, strict=False), t=THEIRS, inf=INF))

    def agree(a, b):
        assert a.shape == b.shape, expression
        exact = b.dtype == torch.int64
        close = dict(rtol=0) if exact else dict(rtol=1e-5, atol=2e-6)
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), **close, err_msg=expression)

    agree(got, expected)
    dtype = float32 if expected.is_floating_point() else expected.numpy().dtype
    assert got.dtype == dtype, expression
    assert got.requires_grad == expected.requires_grad, expression
    if got.requires_grad:
        grad = rng.uniform(0.5, 1, got.shape).astype(float32)
        got.backward(tensor(grad))
        expected.backward(torch.tensor(grad).double())
        for x, reference in zip(ours, theirs, strict=True):
            if reference.grad is not None:
                agree(x.grad, reference.grad)


# Each of these is tried on every operand below.
ANY_SHAPE = """
    t.abs(x); abs(x); t.sin(x); x.cos(); t.rsqrt(x * x + 1); t.silu(x); t.softplus(x)
    t.softplus(x, 2, 1); t.softplus(x, beta=-0.5); x.clamp(-0.5, 0.5); t.clamp(x, min=0.1)
    x.clamp(max=0); t.maximum(x, x * x); x.minimum(-x); 2 ** x; (x * x + 1) ** x; x.pow(2)
    t.pow(x.exp(), x); x.log_softmax(0); t.log_softmax(x, -1); x.logsumexp(0)
    t.logsumexp(x, -1, True); x.var(); x.var(0); x.var(-1, keepdim=True, correction=0)
    x.var(False); x.var(dim=0, unbiased=False); x.cumsum(0); t.cumsum(x, -1)
    x.masked_fill(x > 0, -inf); x[x > 0]; x[(x > 0) & ~(x > 1) | (x < -1)]; (x > 0) ^ (x > 1)
    x.squeeze(); x.squeeze(0); t.squeeze(x, -1); x.unsqueeze(0); t.unsqueeze(x, -1); x.flatten()
    x.expand(2, *x.shape); x.unsqueeze(-1).expand(*x.shape, 3); t.stack([x, 2 * x])
    t.stack((x, x.sin(), x), -1); x.where(x > 0, x * 3); x.sub(1).mul(x).div(2).add(x).tanh()
    x.sigmoid().log().relu(); x.contiguous().view(x.size()); x.bool()
    x.clone() * x.numel() + x.dim(); (x > 0).type_as(x) * x
"""
OPERANDS = {
    "matrix": ("x", (3, 8)),
    "scalar": ("x", ()),
    "one": ("x", (1, 1)),
    "no rows": ("x", (0, 3)),
    "no columns": ("x", (2, 0)),
    "strided": ("x.permute(2, 0, 1)[1:, :, ::2]", (2, 5, 4)),
}


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


@both_ways
@pytest.mark.parametrize("operand", OPERANDS)
def test_on_any_operand(real_device, operand, fused):
    view, shape = OPERANDS[operand]
    with switched(fused=fused):
        for expression in expressions(ANY_SHAPE):
            compare(f"(lambda x: {expression})({view})", shape)


ALONG_AXES = """
    x.argmax(); x.argmax(keepdim=True); x.argmax(1); t.argmax(x, -1, True); x.argmax(dim=0)
    x.topk(2).values; x.topk(2).indices; t.topk(x, 3, 1)[0]; x.topk(2, dim=0, largest=False)[1]
    x.topk(0)[0]; x.topk(1, -2)[0]; x.gather(1, x.argmax(1, keepdim=True).expand(-1, 5, -1))
    x.gather(-1, t.tensor([[[3, 3, 0, 3, 1]]])); t.gather(x, 0, t.tensor([[[1], [1]], [[0], [1]]]))
    x[:0].argmax(1); x[:0].topk(2)[0]; x.gather(2, x.topk(0)[1]); x.cumsum(1)
    x[0, 0, 0].argmax(); x[0, 0, 0].argmax(0); x[0, 0, 0].topk(1)[0]
    x[0, 0].gather(0, x.argmax().clamp(max=2))
    x.tril(); t.tril(x, -1); x.tril(diagonal=2); x.triu(1); x[:, :0].tril()
    x.logsumexp((0, 2)); x.var((0, -1), keepdim=True); x.var(1, False, True); x.var(1, correction=2)
    x.log_softmax(1); x.softmax(dim=1); x.flatten(1); x.flatten(0, -2); x[:1, :, :1].squeeze((0, 1))
    t.stack([x, x], 2); x[:, :1].expand((2, -1, 3, -1)); x[:, :1].expand(-1, 0, -1)
    x.chunk(2, -1)[1]; t.chunk(x, 2, 1)[1]; x.chunk(3, 2)[-1]; x[:0].chunk(3)[2]; x.split(3, 2)[1]
    x[x[:, :, 0] > 0]; x[:, x[0] > 0]; x[..., x[0, 0] > 0]; x[1, x[0, :, 0] > 0, 1:]
    x[None, ..., x[0, :, 0] > 0, 2]; x[[True, False]]; x[x.detach().numpy() > 0]; x[x > 9]
    x.matmul(x[0].T); x.masked_fill(x[0, 0] > 0, x[0, 0, 0]); x.max(); x.min()
    x.max(1).values; x.max(dim=-1, keepdim=True)[1]; x.min(0)[0]; x.min(1, True).indices
"""


@both_ways
@pytest.mark.parametrize("view, shape", [("x", (2, 3, 4)), ("x.transpose(0, 2)[::2]", (4, 3, 4))])
def test_along_axes(real_device, view, shape, fused):
    with switched(fused=fused):
        for expression in expressions(ALONG_AXES):
            compare(f"(lambda x: {expression})({view})", shape)


ROWS = [[1e4, 1e4 - 1, -1e4], [-INF, 0, 1], [-INF] * 3, [INF, 0, -INF], [NAN, 0, 1]]
BOUNDS = [0.0, 1, 2, 0, 1, 2, 3, 1], [1.0, 1, 1, 2, 2, 2, 2, 0], [1.0, 1, 1, 1, 1, 1, 1, 1]
EDGES = [
    ("x.abs()", [0.0, -0.0, -2, INF]),
    ("x.clamp(-1, 1)", [-1.0, 1, 0, 2, -INF, NAN]),
    ("x.clamp(min=0) + x.clamp(max=0)", [0.0, 1, -1, INF]),
    ("x.clamp(2, 1)", [0.0, 1, 2, 3]),
    ("x.clamp(y, z)", *BOUNDS),
    ("x.clamp(min=y) * x.clamp(max=z)", *BOUNDS),
    ("x.maximum(y)", [1.0, 2, NAN, -INF, 0], [1.0, 1, 0, -INF, NAN]),
    ("x.minimum(y)", [[1.0], [2]], [1.0, 2, NAN]),
    ("t.softplus(x)", [-1e4, -30, 0, 20, 21, 1e4, INF, -INF]),
    ("t.softplus(x, threshold=500)", [100.0, 400]),
    ("t.silu(x)", [-1e4, -100, 0, 1e4]),
    ("x.rsqrt()", [0.0, INF, -1]),
    ("x.logsumexp(1)", ROWS),
    ("x.log_softmax(1)", ROWS),
    ("0 ** x", [0.0, 1, 0.5, -1]),
    ("x ** y", [0.0, 0, 0, 0, -2, -2, 3], [0.0, 1, 2, -1, 2, 3, 0]),
    ("x.var(-1)", [[1e4, 1e4 + 1, 1e4 + 2]]),
    ("x.argmax(1)", [[1.0, 3, 3], [-INF] * 3, [0, NAN, NAN], [-0.0, 0, -1], [INF, NAN, 0]]),
    ("x.topk(3)[0]", [1.0, NAN, -INF, INF, -2]),
    ("x.cumsum(0)", [1.0, INF, 2, -INF]),
    ("x.tril()", [[1.0, NAN], [-INF, INF]]),
    ("x.masked_fill(y, 2)", [NAN, 1.0], [True, False]),
    ("x[y] * x[~y].sum()", [1.0, 2, 3], [True, False, True]),
    ("x.gather(0, y.clamp(min=0))", [1.0, 2], [-1, 1, 1]),
    ("t.stack([x.abs(), x.maximum(x[1]), x.masked_fill(x < 0, 7), x.cumsum(0)]).tril()", [-3, 4]),
    ("x.clamp(0.5)", [0, 1]),
    ("x.cumsum(0)", [2**24, 1, 1, -5]),
    ("x.topk(2)[0]", [2**24, 2**24 + 1, -7]),
    ("t.arange(5) * x", [1.0]),
    ("t.stack([t.arange(2, 9, 3), t.arange(3, 0, -1), t.arange(end=3)])",),
    ("t.arange(0, 1, 0.3)",),
    ("t.arange(0)",),
    ("t.arange(2**24, 2**24 + 3)",),
    ("t.ones(2, 3).tril() + t.zeros((3,)) + t.ones(())",),
]


@both_ways
@pytest.mark.parametrize("case", EDGES, ids=lambda case: case[0])
def test_at_the_edges(real_device, case, fused):
    with switched(fused=fused):
        compare(*case)


@pytest.mark.parametrize(
    "case",
    [
        ("t.softplus(x.sin()).abs().rsqrt().clamp(y) ** x.cos().maximum(y)", (3,), (3,)),
        ("x[(x > 0) & ~(x > 1)]", (2, 4)),
        ("x.T.topk(3)[0].cumsum(0)", (70, 5)),
        ("x.topk(70, largest=False)[1]", (70,)),
        ("x.cumsum(1)", (5, 70)),
        ("x.gather(1, y)", (5, 3), np.arange(35).reshape(5, 7) ** 2 % 3),
        ("x.argmax(1)", [[1.0, 3, 3], [-INF] * 3, [0, NAN, NAN], [-0.0, 0, -1], [INF, NAN, 0]]),
        ("x.topk(3)[0].cumsum(0)", [2**24, 2**24 + 1, -7, -9]),
        ("x.topk(2)[0].cumsum(1)", (0, 3)),
        ("x.topk(0)[0].cumsum(1)", (2, 3)),
    ],
    ids=lambda case: case[0],
)
def test_the_kernels(cuda, case):
    compare(*case)


@both_ways
def test_in_bf16(real_device, fused):
    with switched(fused=fused):
        for expression in expressions("""
            t.softplus(x); t.silu(x); x.clamp(-1, 1); x.tril(); x.log_softmax(1); x.logsumexp(0)
            x.var(1); x.cumsum(1); x.topk(1)[0]; x.gather(1, t.tensor([[2] * 600] * 4)); x[x > 0]
        """):
            ours, theirs = (eval(f"lambda x: {expression}", dict(t=t)) for t in (OURS, THEIRS))
            check([(4, 16)], ours, theirs, bfloat16, ops=2)
        x = tensor(np.ones((2, 2)), bfloat16)
        assert x.masked_fill(x > 0, 0).dtype == x.tril().dtype == x.topk(1)[0].dtype == bfloat16


def test_float64_stays_float64():
    def function(x):
        y = ops.softplus(x).cumsum(1).topk(2)[0] ** x.var(1, keepdim=True)
        return y.log_softmax(0) * xtrain.arange(0.1, 0.3, 0.1, dtype=float64)

    assert xtrain.gradcheck(function, np.random.default_rng(0).standard_normal((3, 4)))


def test_equal_values_keep_their_order_in_topk(device):
    x = tensor([1.0, 2] * 20)
    assert x.topk(3).indices.tolist() == [1, 3, 5]
    assert x.topk(3, largest=False).indices.tolist() == [0, 2, 4]


def test_places_beyond_what_float32_can_count(real_device):
    rows, width = (16384, 50304) if real_device == "cuda" else (340, 50304)
    targets = width - 1 - np.arange(rows) % 7
    x = (xtrain.arange(width) == tensor(targets)[:, None]).float().detach()
    x.requires_grad = True
    assert np.array_equal(x.argmax(1).numpy(), targets)
    picked = x.gather(1, tensor(targets)[:, None])
    picked.sum().backward()
    assert picked.sum().item() == (x.grad * x).sum().item() == x.grad.sum().item() == rows
    last = xtrain.zeros(2**24 + 2)
    backend.write(last.data[-1:], 1)
    assert last.argmax().item() == 2**24 + 1


def test_a_replayed_step_gives_what_an_eager_one_does(cuda):
    x, kept = tensor(np.zeros((3, 4)), requires_grad=True), []

    def step():
        x.grad = None
        y = x + xtrain.zeros(4) + xtrain.ones(3, 4).tril() * xtrain.arange(4)
        y = y.topk(2).values.cumsum(1) + y.gather(1, y.argmax(1, keepdim=True))
        y.sum().backward()
        kept[:] = y, x.grad

    with switched(graph=True):
        replay = backend.replay(step)
        for seed in range(4):
            values = np.random.default_rng(seed).standard_normal((3, 4))
            backend.write(x.data, values)
            replay()
            reference = torch.tensor(values, requires_grad=True)
            top = (reference + torch.ones(3, 4).tril() * torch.arange(4)).topk(2).values
            (expected := top.cumsum(1) + top[:, :1]).sum().backward()
            assert_close(kept[0].numpy(), expected.detach(), 1e-6)
            assert_close(kept[1].numpy(), reference.grad, 1e-6)
        assert replay.captured


@both_ways
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_a_loss_for_each_token(device, reduction, fused):
    targets = np.array([[0, 4, -1], [-1, 2, 2]])

    def theirs(x):
        classes = x[..., :5].transpose(1, 2)
        return F.cross_entropy(classes, torch.tensor(targets), ignore_index=-1, reduction=reduction)

    def ours(x):
        return ops.cross_entropy(x, tensor(targets), vocab=5, reduction=reduction)

    with switched(fused=fused):
        check([(2, 3, 8)], ours, theirs)


@both_ways
@pytest.mark.parametrize("shape", [(), (0,), (3,)])
def test_the_losses_of_one_token_of_none_and_of_a_view(real_device, shape, fused):
    targets = np.ones(shape, int)
    with switched(fused=fused):
        check(
            [(8, *shape)],
            lambda x: ops.cross_entropy(x[::2].T, tensor(targets), reduction="none"),
            lambda x: F.cross_entropy(x[::2].t(), torch.tensor(targets), reduction="none"),
        )


@both_ways
@pytest.mark.parametrize("shape", [(3, 8), (0, 8), (8,)])
def test_norms_without_weights(real_device, shape, fused):
    layer_norm, rms_norm = (
        kind(8, elementwise_affine=False) for kind in (xtrain.nn.LayerNorm, xtrain.nn.RMSNorm)
    )
    assert not layer_norm.parameters() and not rms_norm.parameters()
    with switched(fused=fused):
        for ours in ops.layer_norm, layer_norm:
            check([shape], ours, lambda x: F.layer_norm(x, [8]))
        for ours in ops.rms_norm, rms_norm:
            check([shape], ours, lambda x: F.rms_norm(x, [8], eps=1e-5))
        check(
            [shape, (8,)],
            lambda x, b: ops.layer_norm(x, bias=b),
            lambda x, b: F.layer_norm(x, [8], bias=b),
        )


def test_python_and_numpy_take_a_tensor():
    x = tensor([[1.0, 2, 6]]) * 1
    assert (len(x), x.size(-1), float(x[0, 1]), int(x.argmax())) == (1, 3, 2.0, 2)
    assert tensor([1]).float().dtype == float32 and x.long().tolist() == [[1, 2, 6]]
    assert (np.array([True, False, True]) & (x > 1)).tolist() == [[0, 0, 1]]
    assert (np.var(x), np.size(x), np.argmax(x)) == (np.var(x.numpy()), 3, 2)
    assert type(np.squeeze(x, axis=0)) is np.ndarray and np.concatenate([x, x]).shape == (2, 3)


@pytest.mark.parametrize(
    "expression, words",
    [
        ("len(x.sum())", "scalar"),
        ("x.clamp()", "min"),
        ("x.gather(1, t.tensor([[0.0]]))", "integers"),
        ("x.gather(1, t.tensor([0]))", "does not fit"),
        ("x.gather(1, t.tensor([[0]] * 3))", "does not fit"),
        ("x.gather(1, t.tensor([[3]]))", "out of bounds"),
        ("x.gather(1, t.tensor([[-1]]))", "negative"),
        ("x.topk(4)", "best 4"),
        ("x[:, :0].argmax(1)", "best 1"),
        ("x.cumsum(2)", "out of bounds"),
        ("x[x[0] > 0]", "does not fit"),
        ("x[t.arange(2) + 1]", "out of bounds"),
        ("x[:, t.arange(2) / 1]", "cannot be float32"),
        ("t.arange(2) & x[0, 0]", "not defined"),
        ("x[0].tril()", "matrix"),
        ("x.expand(4, 3)", "cannot expand"),
        ("x.expand(-1, 2, 3)", "cannot expand"),
        ("x.flatten(1, 0)", "after"),
        ("x.chunk(0)", "at least 1"),
        ("t.stack([x, x[0]])", "one shape"),
        ("t.arange(3, 0)", "do not lead"),
        ("t.zeros(2, dtype='int16')", "int16"),
        ("t.rms_norm(x, (2, 3))", "last axis"),
        ("t.cross_entropy(x, t.arange(2), reduction='max')", "reduction"),
        ("t.cross_entropy(x, t.arange(2), 2, reduction='sum')", "no count"),
    ],
)
def test_a_mistake_is_named(expression, words):
    with pytest.raises((TypeError, ValueError, IndexError), match=words):
        eval(expression, dict(t=OURS, x=xtrain.ones(2, 3)))
