"""The flash attention launchers against PyTorch in float64, and the cases to run them on."""

import importlib

import numpy as np
import pytest
import torch

from tests.support.helpers import ROUNDING, ROUNDINGS, assert_close
from xtrain import backend, bfloat16, tensor
from xtrain.backend import cpu
from xtrain.backend.types import AttentionParams, Mask

LARGE = [(2, 1024, 3, 3, 64, 0), (23, 256, 6, 2, 64, 0.2), (1, 777, 4, 1, 128, 0.1)]
KEY = np.array([20240607], np.int32)


def launchers(kind):
    if kind == "cudnn":
        pytest.importorskip("cudnn")
    return importlib.import_module(f"xtrain.backend.cuda.{kind}")


def as_on(monkeypatch, capability):
    """Take the blocks, and the kind of matmul, that such a GPU would."""
    from xtrain_kernels import tilings

    def stream_for(role, size, value_size, *_):
        return tilings.simple(role, size, value_size, capability)

    monkeypatch.setattr(launchers("flash"), "stream_for", stream_for)


def specialise(monkeypatch):
    """Hopper does so only for work that fills it. Three blocks have to take many laps."""
    from xtrain_kernels import tilings

    if backend.current().capability != tilings.HOPPER:
        return
    flash = launchers("flash")
    monkeypatch.setattr(flash, "stream_for", lambda *args: tilings.specialised(*args[:3]))
    monkeypatch.setattr(flash.driver, "sm_count", lambda: 3)


def upload(values):
    return tensor(values, values.dtype).data


def dropout_mask(key, p):
    return Mask(key, 1, 777, int(p * 2**32), 1 / (1 - p)) if p else None


def sections(*parts):
    rows = [x.reshape(*x.shape[:2], -1) for x in parts]
    whole, ends = upload(np.concatenate(rows, 2)), np.cumsum([0, *(x.shape[2] for x in rows)])
    return [whole[:, :, ends[i] : ends[i + 1]].reshape(*x.shape) for i, x in enumerate(parts)]


def draw(batch, length, heads, kv_heads, size, dtype=bfloat16):
    """q, k, v and dout. `size` may be a pair: that of the keys, and that of the values."""
    size, value_size = size if isinstance(size, tuple) else (size, size)
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size), (heads, value_size)
    rng = np.random.default_rng(0)
    return [rng.standard_normal((batch, length, *shape)).astype(dtype) for shape in shapes]


def on_device(kind, values, p=0.0, layouts=(sections, sections), **options):
    module, (*inputs, dout) = launchers(kind), values
    mask = dropout_mask(backend.array(KEY), p)
    if "documents" in options:
        options["documents"] = backend.array(options["documents"])
    out, saved = module.forward(*layouts[0](*inputs), mask, AttentionParams(**options))
    grads = layouts[1](*(np.full_like(x, np.nan) for x in inputs))
    module.backward(upload(dout), saved, *grads)
    return [backend.to_numpy(x) for x in (out, *grads)]


def hidden(length, causal=True, window=0, documents=None):
    """Whether query i cannot see key j, in a shape that broadcasts to (B, heads, T, T)."""
    i, j = np.ogrid[:length, :length]
    result = (causal & (j > i)) | (abs(i - j) >= (window or length))
    if documents is not None:
        result = result | (documents[:, None, :, None] != documents[:, None, None, :])
    return torch.tensor(result)


def in_torch(values, p=0.0, scale=None, stored=None, **options):
    """Flash attention takes sum(out * dout) from the `stored` result, which is rounded. Without
    dropout, a row that sees one key is stored exactly; with it, that rounding is all its error."""
    *inputs, dout = (torch.tensor(x.astype(np.float64), requires_grad=True) for x in values)
    _, length, heads, size = inputs[0].shape
    q, k, v = (x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1) for x in inputs)
    scores = q @ k.mT * (scale or size**-0.5)  # (B, heads, T, T)
    scores = scores.masked_fill(hidden(length, **options), -np.inf)
    weights = scores.softmax(-1)
    kept = torch.tensor(cpu.dropout(np.ones(weights.shape), dropout_mask(KEY, p)))
    out = (weights * kept @ v).transpose(1, 2)
    total = (out * dout).sum()
    if stored is not None:
        lost = ((out - torch.tensor(stored.astype(np.float64))) * dout).sum(-1).detach()
        total = total + (lost * scores.logsumexp(-1).transpose(1, 2)).sum()
    return [out.detach(), *torch.autograd.grad(total, inputs)]


def compare(kind, case, layouts=(sections, sections), dtype=bfloat16, **options):
    values, p = draw(*case[:5], dtype), case[5]
    got = on_device(kind, values, p, layouts, **options)
    expected = in_torch(values, p, stored=got[0] if p else None, **options)
    for name, ours, theirs in zip(["out", "dq", "dk", "dv"], got, expected, strict=True):
        assert_close(ours, theirs, ROUNDING[dtype] * ROUNDINGS[dtype], name)


def runs(*rows):
    """Sorted ids, from the lengths of each row's documents."""
    return np.array([np.repeat(np.arange(len(row)), row) for row in rows], np.int32)


def scattered(batch, length):
    """Ids that come back, of both signs, and some so close that float32 cannot tell them apart."""
    ids = np.array([-(2**31), -1, 7, 2**31 - 2, 2**31 - 1], np.int32)
    return np.random.default_rng(0).choice(ids, (batch, length))


def returning(*lengths):
    """Two documents that take turns."""
    return runs(lengths) % 2 + (2**31 - 2)


SMALL = (1, 200, 1, 1, 64, 0)
OPTIONS = {
    "window within a tile": (SMALL, dict(window=5)),
    "window of a tile": (SMALL, dict(window=64)),
    "window of a tile and one": (SMALL, dict(window=65)),
    "window of two tiles less one": (SMALL, dict(window=127)),
    "window of two tiles": (SMALL, dict(window=128)),
    "window past the end": (SMALL, dict(window=2**40)),
    "not causal": (SMALL, dict(causal=False)),
    "not causal, whole tiles": ((1, 128, 1, 1, 64, 0), dict(causal=False)),
    "window both ways": (SMALL, dict(causal=False, window=66)),
    "wide window both ways": (SMALL, dict(causal=False, window=128)),
    "one document": (SMALL, dict(documents=runs([200]))),
    "documents": ((2, 200, 2, 1, 64, 0), dict(documents=runs([64, 135, 1], [3, 130, 67]))),
    "scattered ids": (SMALL, dict(documents=scattered(1, 200))),
    "an id that returns": (SMALL, dict(documents=returning(64, 64, 72))),
    "documents, not causal": (SMALL, dict(causal=False, documents=returning(64, 64, 72))),
    "everything": (
        (2, 150, 2, 1, 128, 0.25),
        dict(scale=0.05, causal=False, window=70, documents=runs([20, 130], [128, 22])),
    ),
}
PACKED = runs([700, 1, 323, 1024], [64, 1500, 484])
LARGE_OPTIONS = {
    "window": ((2, 2048, 4, 2, 64, 0), dict(window=512)),
    "window, heads of 128": ((1, 1500, 4, 1, 128, 0.1), dict(window=300)),
    "not causal": ((23, 333, 6, 2, 64, 0.1), dict(causal=False)),
    "documents": ((2, 2048, 4, 2, 64, 0), dict(documents=PACKED)),
    "documents, heads of 128": ((2, 2048, 2, 2, 128, 0), dict(documents=PACKED)),
    "scattered ids": ((3, 777, 2, 2, 64, 0), dict(documents=scattered(3, 777))),
    "everything": ((2, 2048, 4, 2, 64, 0.1), dict(causal=False, window=300, documents=PACKED)),
}


def distinct_results(kind, case, dtype=bfloat16, runs=4, **options):
    values, p = draw(*case[:5], dtype), case[5]
    tries = (on_device(kind, values, p, **options) for _ in range(runs))
    return len({b"".join(x.tobytes() for x in results) for results in tries})
