"""Every op's value and gradient, on every backend, against PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from tests.support.helpers import assert_close, check, check_cross_entropy, dropout_pass, switched
from xtrain import bfloat16, float32, ops, tensor
from xtrain.forward_pass import dropout_key

both_types = pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
both_ways = pytest.mark.parametrize("fused", [True, False], ids=["fused", "composed"])
pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    "shapes", [[(3, 8), (3, 8)], [(4, 1), (1, 4)], [(2, 3, 5), (5,)], [(3,), ()]]
)
def test_arithmetic_broadcasts(shapes):
    check(shapes, lambda a, b: (a + b) * a - b / a, positive=True)


def test_arithmetic_in_bf16():
    check([(3, 16), (16,)], lambda a, b: a * b + a, dtype=bfloat16, ops=2)


def test_numbers_on_either_side():
    check([(3, 4)], lambda x: (2 - x) * 3 + 1 / x - -x / 4 + np.float32(2) * x, positive=True)


@pytest.mark.parametrize("exponent", [0, 2, 3, -0.5])
def test_power(exponent):
    check([(3, 4)], lambda x: x**exponent, positive=exponent < 0)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "relu", "sigmoid"])
def test_pointwise(name):
    check([(3, 4)], getattr(ops, name), getattr(torch, name), positive=name in ("log", "sqrt"))


def test_where():
    mask = np.eye(4)
    check(
        [(4, 4), (4,)],
        lambda a, b: ops.where(tensor(mask), a, b),
        lambda a, b: torch.where(torch.tensor(mask) > 0, a, b),
    )


@pytest.mark.parametrize("dim", [None, 0, -1, 1, (0, 2), (1, 2)])
def test_reductions(dim):
    axes = (0, 1, 2) if dim is None else dim
    check([(3, 5, 4)], lambda x: x.sum(axes) + x.mean(axes) * x.amax(axes))
    check([(3, 5, 4)], lambda x: x.sum(dim, keepdim=True))


@both_types
@pytest.mark.parametrize(
    "shape, dim", [((8320,), 0), ((300, 33), 0), ((300, 64), 0), ((2, 700), 1)]
)
def test_long_sums(shape, dim, dtype):
    check([shape], lambda x: x.sum(dim), dtype=dtype)


def test_a_tied_maximum_shares_its_gradient():
    x = tensor([1.0, 3, 3], requires_grad=True)
    x.amax().backward()
    assert x.grad.numpy().tolist() == [0, 0.5, 0.5]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.reshape(4, -1),
        lambda x: x.permute(2, 0, 1).reshape(8, 3),
        lambda x: x.transpose(0, 1).reshape(3, 2, 2, 2),
        lambda x: x[1],
        lambda x: x[1, 2, 3],
        lambda x: x[..., None, 1::2] * x[0, :, None, :2],
        lambda x: x[:, -1:, :],
        lambda x: x[[1, 1, 0, -1]],
    ],
)
def test_views(view):
    check([(2, 3, 4)], view)


def test_a_negative_step():
    check([(5, 4)], lambda x: x[::-2], lambda x: x.flip(0)[::2])


def test_split_and_cat():
    def shuffle(library):
        return lambda x: library.cat(library.split(x, [1, 4, 3], 1)[:0:-1], 1)

    check([(3, 8)], shuffle(ops), shuffle(torch))


@both_types
@pytest.mark.parametrize("width, count", [(33, 7), (160, 600)])
def test_embedding_with_repeated_ids(width, count, dtype):
    ids = np.random.default_rng(0).integers(0, 9, (2, count))
    check([(11, width)], lambda t: ops.embedding(tensor(ids), t), lambda t: t[ids], dtype)


@both_types
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 7), (7, 3)],
        [(2, 5, 7), (7, 3)],
        [(2, 3, 5, 7), (2, 3, 7, 4)],
        [(2, 1, 5, 7), (3, 7, 4)],
        [(7,), (7, 3)],
        [(5, 7), (7,)],
        [(1, 1), (1, 1)],
    ],
)
def test_matmul(shapes, dtype):
    check(shapes, lambda a, b: a @ b, dtype=dtype)


def test_matmul_of_views():
    check([(2, 7, 5), (2, 6, 14)], lambda a, b: a.transpose(1, 2) @ b[..., ::2].transpose(1, 2))


@both_types
@pytest.mark.parametrize("inputs, outputs", [(16, 24), (33, 65)])
def test_linear(inputs, outputs, dtype):
    shapes = [(2, 7, inputs), (outputs, inputs), (outputs,)]
    check(shapes, ops.linear, F.linear, dtype, masters=(1, 2))
    check(
        shapes[:2],
        lambda x, w: ops.linear(x, w) * ops.linear(x, w),
        lambda x, w: F.linear(x, w) ** 2,
        dtype,
        ops=2,
        masters=[1],
    )


@both_types
def test_grouped_linear_with_an_idle_expert(dtype):
    counts = [3, 0, 9]

    def theirs(x, weights):
        return torch.cat([F.linear(*pair) for pair in zip(x.split(counts), weights, strict=True)])

    check(
        [(12, 16), (3, 8, 16)],
        lambda x, w: ops.grouped_linear(x, w, counts),
        theirs,
        dtype,
        masters=[1],
    )


@both_types
@both_ways
@pytest.mark.parametrize("width", [33, 272])
def test_bias_gelu(width, fused, dtype):
    with switched(fused=fused):
        check(
            [(3, 23, width), (width,)],
            lambda x, bias: ops.gelu(x + bias.to(x.dtype)),
            lambda x, b: F.gelu(x + b, approximate="tanh"),
            dtype,
            masters=[1],
        )


@both_types
@both_ways
@pytest.mark.parametrize("rows, width, hidden", [(1, 16, 64), (7, 33, 132), (64, 64, 256)])
def test_gelu_mlp(rows, width, hidden, fused, dtype):
    def theirs(x, up, up_bias, down, down_bias):
        return F.linear(F.gelu(F.linear(x, up, up_bias), approximate="tanh"), down, down_bias)

    def ours(x, up, up_bias, down, down_bias):
        return ops.linear(ops.gelu(ops.linear(x, up, up_bias)), down, down_bias)

    shapes = [(1, rows, width), (hidden, width), (hidden,), (width, hidden), (width,)]
    with switched(fused=fused):
        check(shapes, ours, theirs, dtype, ops=2, masters=(1, 2, 3, 4))


@both_types
@both_ways
def test_swiglu(fused, dtype):
    with switched(fused=fused):
        check([(2, 3, 32)], ops.swiglu, lambda x: F.silu(x[..., :16]) * x[..., 16:], dtype, ops=2)


@both_types
@pytest.mark.parametrize("length", [1, 7, 127, 264])
def test_softmax(length, dtype):
    future = torch.full((length, length), -np.inf).triu(1)
    check([(5, length)], ops.softmax, lambda x: x.softmax(-1), dtype)
    check(
        [(1, length, length)],
        lambda x: ops.softmax(x, scale=0.5, causal=True),
        lambda x: (x / 2 + future).softmax(-1),
        dtype,
    )


def test_softmax_along_another_axis_of_large_numbers():
    check([(5, 3)], lambda x: ops.softmax(x * 8 + 100, 0), lambda x: (x * 8).softmax(0), ops=8)


def keep_mask(shape, p, site=1):
    """What dropout multiplies by, from the CPU's definition."""
    with xtrain.use(device="cpu"), noise():
        for _ in range(site):
            kept = ops.dropout(tensor(np.ones(shape)), p)
        return torch.tensor(kept.numpy().astype(np.float64))


def noise():
    return dropout_pass(dropout_key(3, 5), 2)


@both_types
@pytest.mark.parametrize("shape", [(3, 5, 16), (4, 33)])
def test_dropout(shape, dtype):
    with noise():
        check([shape], lambda x: ops.dropout(x, 0.25), lambda x: x * keep_mask(shape, 0.25), dtype)


@pytest.mark.parametrize("width, dtype", [(33, float32), (1600, float32), (384, bfloat16)], ids=str)
def test_norms(width, dtype):
    shapes = [(3, 7, width), (width,), (width,)]
    check(
        shapes,
        ops.layer_norm,
        lambda x, w, b: F.layer_norm(x, [width], w, b),
        dtype,
        masters=(0, 1, 2),
    )
    check(
        shapes[:2],
        ops.rms_norm,
        lambda x, w: F.rms_norm(x, [width], w, 1e-5),
        dtype,
        masters=(0, 1),
    )


def test_layer_norm_equals_its_composition_from_basic_ops():
    x, weight = (tensor(xtrain.nn.normal(shape, 1.0)) for shape in [(4, 33), (33,)])
    centred = x - x.mean(-1, keepdim=True)
    composed = centred / ops.sqrt((centred**2).mean(-1, keepdim=True) + 1e-5) * weight
    assert_close(ops.layer_norm(x, weight).numpy(), composed.numpy(), 1e-6)


@both_types
@both_ways
def test_add_norm_with_dropout(fused, dtype):
    shape = (3, 7, 40)

    def ours(x, branch, weight, bias):
        total = (x + ops.dropout(branch, 0.25)).to(x.dtype)
        return total + ops.layer_norm(total, weight, bias)

    def theirs(x, branch, weight, bias):
        total = x + branch * keep_mask(shape, 0.25)
        return total + F.layer_norm(total, [40], weight, bias)

    with switched(fused=fused), noise():
        check([shape, shape, (40,), (40,)], ours, theirs, dtype, masters=(0, 2, 3))


@both_types
@both_ways
@pytest.mark.parametrize("width, vocab", [(65, 65), (128, 65), (2056, 2050), (16448, 16400)])
def test_cross_entropy_ignores_and_masks(width, vocab, fused, dtype):
    check_cross_entropy(width, vocab, fused, dtype)


def test_cross_entropy_spares_the_logits_unless_told_and_survives_no_targets():
    logits = tensor([[1.0, 2], [3, 4]], requires_grad=True)
    loss = ops.cross_entropy(logits, tensor([-1, -1]))
    loss.backward()
    assert (loss.item(), logits.numpy().tolist()) == (0, [[1, 2], [3, 4]])
    assert not logits.grad.numpy().any()


@both_types
@both_ways
def test_rope(fused, dtype):
    angles = np.random.default_rng(0).uniform(0, 6, (5, 8))

    def ours(x):
        (q, k, v), cos, sin = x.split([2, 1, 1], 2), tensor(np.cos(angles)), tensor(np.sin(angles))
        return ops.cat([ops.rotate(q, cos, sin), ops.rotate(k, cos, sin), v], 2)

    def theirs(x):
        turned = (
            torch.complex(x[:, :, :3, :8], x[:, :, :3, 8:])
            * torch.tensor(np.exp(1j * angles))[:, None]
        )
        return torch.cat([torch.cat([turned.real, turned.imag], 3), x[:, :, 3:]], 2)

    with switched(fused=fused):
        check(
            [(2, 5, 4, 16)],
            ours,
            theirs,
            dtype,
        )


def attention_in_torch(qkv, heads, p=0.0):
    batch, length, all_heads, size = qkv.shape
    kv_heads = (all_heads - heads) // 2
    q, k, v = qkv.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
    k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    scores = q @ k.mT / size**0.5 + torch.full((length, length), -np.inf).triu(1)
    return (scores.softmax(-1) * keep_mask((batch, heads, length, length), p) @ v).transpose(1, 2)


@both_types
@pytest.mark.parametrize("kind, fused", [("loop", True), ("batched", False), ("batched", True)])
@pytest.mark.parametrize(
    "length, heads, kv_heads, p", [(1, 2, 2, 0), (7, 4, 2, 0.25), (8, 2, 2, 0)]
)
def test_attention(kind, fused, length, heads, kv_heads, p, dtype):
    with switched(attention=kind, fused=fused), noise():
        shape = (2, length, heads + 2 * kv_heads, 8)
        check(
            [shape],
            lambda x: ops.attention(*x.split([heads, kv_heads, kv_heads], 2), p),
            lambda x: attention_in_torch(x, heads, p),
            dtype,
            ops=2,
        )


@both_ways
def test_cross_entropy_of_logits_masked_with_minus_infinity(fused):
    mask, targets = np.where(np.arange(65) % 2, -np.inf, 0), np.array([0, 64])
    with switched(fused=fused):
        check(
            [(2, 65)],
            lambda x: ops.cross_entropy(x + tensor(mask), tensor(targets)),
            lambda x: F.cross_entropy(x + torch.tensor(mask), torch.tensor(targets)),
        )


def test_one_tensor_as_a_norms_weight_and_bias_gets_both_gradients():
    check(
        [(5, 40), (40,)],
        lambda x, w: ops.layer_norm(x, w, w),
        lambda x, w: F.layer_norm(x, [40], w, w),
    )


def test_rope_refuses_heads_of_odd_size():
    with pytest.raises(ValueError, match="even size"):
        ops.rotate(tensor(np.ones((1, 2, 3, 5))), *[tensor(np.ones((2, 2)))] * 2)


def test_the_reduce_primitive_takes_negative_axes_and_names_its_kinds():
    x = tensor([[1.0, 2, 3], [4, 5, 6]]).data
    assert xtrain.Tensor(xtrain.backend.reduce("sum", x, (-1,))).numpy().tolist() == [6, 15]
    with pytest.raises(ValueError, match="squares"):
        xtrain.backend.reduce("min", x, (0,))


def test_a_formula_reads_its_inputs_before_it_writes_any():
    a, b = tensor([1.0]), tensor([2.0])
    xtrain.backend.elementwise(lambda a, b: (b, a), a.data, b.data, out=(a.data, b.data))
    assert (a.item(), b.item()) == (2, 1)


def test_cross_entropy_takes_a_number_as_its_count():
    loss = ops.cross_entropy(tensor(np.zeros((2, 65))), tensor([0, 1]), count=4)
    assert loss.item() == pytest.approx(np.log(65) / 2, rel=1e-5)
