"""Attention's options, through the op, against PyTorch's own attention in float64."""

import numpy as np
import pytest
import torch

from tests.support.helpers import check, switched
from xtrain import XtrainError, bfloat16, float32, ops, tensor


def document_ids(batch, length):
    """Uneven documents, of which the first comes back at the end."""
    return (np.arange(length) * (np.arange(batch)[:, None] + 4) // max(length, 1)) % 3


def in_torch(q, k, v, bias=None, scale=None, causal=True, window=0, documents=None, mask=None):
    i, j = torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
    sees = ((j <= i) | (not causal)) & (((i - j).abs() < window) | (not window))
    if documents is not None:
        sees = sees & torch.tensor(documents[:, None, :, None] == documents[:, None, None, :])
    if mask is not None:
        sees = sees & torch.tensor(mask != 0)
    added = torch.where(sees, torch.zeros((), dtype=q.dtype) if bias is None else bias, -torch.inf)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, added, scale=scale, enable_gqa=True
    )
    return y.transpose(1, 2)


def compare(options, length=7, keys=None, size=4, batch=2, dtype=float32, view=lambda x: x):
    options, keys = dict(options), length if keys is None else keys
    shapes = [(batch, length, 4, size), *[(batch, keys, 2, size)] * 2]
    shapes += [options.pop("bias")(length, keys)] if "bias" in options else []
    if "documents" in options:
        options["documents"] = document_ids(batch, length)
    if "mask" in options:  # its first query sees nothing
        options["mask"] = np.random.default_rng(0).integers(0, 2, (batch, 1, length, keys))
        options["mask"][:, :, :1] = 0
    ours = {name: tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    check(
        shapes,
        lambda q, k, v, bias=None: ops.attention(*map(view, (q, k, v)), bias=bias, **ours),
        lambda q, k, v, bias=None: in_torch(*map(view, (q, k, v)), bias, **options),
        dtype,
        ops=3,
    )


OPTIONS = {
    "scale": dict(scale=0.05),
    "negative scale": dict(scale=-0.1),
    "both ways": dict(causal=False),
    "window": dict(window=3),
    "window both ways": dict(window=3, causal=False),
    "documents": dict(documents=True),
    "all that flash takes": dict(documents=True, window=4, causal=False, scale=0.1),
    "mask": dict(mask=True),
    "bias": dict(bias=lambda t, s: (4, t, s)),
    "bias of the keys, and a mask": dict(bias=lambda t, s: (s,), mask=True, causal=False),
}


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
def test_options_together_on_a_card(cuda, name, dtype):
    compare(OPTIONS[name], size=64, batch=1, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["cuda"], indirect=True)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("size", [64, 96, 128])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_in_whichever_kernel_auto_takes(cuda, name, size, fused):
    with switched(fused=fused):
        compare(OPTIONS[name], length=200, size=size, dtype=bfloat16)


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
