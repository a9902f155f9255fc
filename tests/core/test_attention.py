"""Attention's options, through the op, against PyTorch's own attention in float64."""

import numpy as np
import pytest

from tests.support.attention import OPTIONS, compare
from tests.support.helpers import switched
from xtrain import XtrainError, bfloat16, float32, ops, tensor


@pytest.mark.parametrize("kind", ["loop", "batched"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(real_device, name, fused, kind):
    with switched(fused=fused, attention=kind):
        compare(OPTIONS[name])
        compare(OPTIONS[name], length=1)
        compare(OPTIONS[name], size=8, view=lambda x: x[..., ::2])
        compare(OPTIONS[name], dtype=bfloat16)


@pytest.mark.parametrize("name", ["all that flash takes", "bias of the keys, and a mask"])
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_options_together_on_a_gpu(cuda, name, dtype):
    compare(OPTIONS[name], size=64, batch=1, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["cuda"], indirect=True)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("size", [64, 96, 128])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_in_whichever_kernel_auto_takes(cuda, name, size, fused):
    with switched(fused=fused):
        compare(OPTIONS[name], length=200, size=size, dtype=bfloat16)


@pytest.mark.parametrize("wider", [-3, 13])
def test_values_of_another_size_with_every_option(real_device, wider):
    for options in OPTIONS.values():
        compare(options | dict(wider_values=wider))


def test_keys_of_another_length(real_device):
    compare(dict(causal=False), keys=5)
    compare(dict(causal=False, mask=True), keys=9)


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 0, 2, 4)])
def test_nothing_to_attend_to(device, shape):
    q, k, v = (tensor(np.ones(shape), requires_grad=True) for _ in range(3))
    for y in ops.attention(q, k, v), ops.attention(q, k, v, window=2):
        y.sum().backward()
        assert y.shape == q.grad.shape == k.grad.shape == v.grad.shape == shape


def test_positions_keep_the_window():
    qkv = tensor(np.random.default_rng(0).standard_normal((1, 6, 3, 4)))
    q, k, v = ops.split(qkv, [1, 1, 1], 2)
    late = ops.attention(q[:, 3:5], k, v, window=2, positions=tensor([3, 4]))
    np.testing.assert_allclose(late, ops.attention(q, k, v, window=2)[:, 3:5], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(window=-1), "window"),
        (dict(window=1.5), "window"),
        (dict(scale=tensor(1.0)), "scale"),
        (dict(mask=np.ones((3, 3))), "tensor as `mask`"),
        (dict(bias=tensor(np.ones((2, 3)))), "bias has shape"),
        (dict(documents=tensor([0, 0, 1])), "document ids"),
        (dict(is_causal=True), "is_causal"),
    ],
)
def test_a_bad_option_is_named(options, words):
    x = tensor(np.ones((1, 3, 1, 2)))
    with pytest.raises((ValueError, TypeError, XtrainError), match=words):
        ops.attention(x, x, x, **options)
