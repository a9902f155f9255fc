"""`ops.attention` against PyTorch's, with each of its options."""

import numpy as np
import torch

from tests.support.helpers import check
from xtrain import float32, ops, tensor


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
    value_size = size + options.pop("wider_values", 0)
    shapes = [(batch, length, 4, size), (batch, keys, 2, size), (batch, keys, 2, value_size)]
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
    "wider values": dict(wider_values=16),
    "mask": dict(mask=True),
    "bias": dict(bias=lambda t, s: (4, t, s)),
    "bias of the keys, and a mask": dict(bias=lambda t, s: (s,), mask=True, causal=False),
}
