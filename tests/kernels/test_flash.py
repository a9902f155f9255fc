"""Flash attention, ours and cuDNN's, against attention written out in PyTorch's float64."""

import importlib

import numpy as np
import pytest
import torch

import xtrain
from tests.support.helpers import ROUNDING, ROUNDINGS, assert_close, slow, switched
from xtrain import backend, bfloat16, float16, tensor
from xtrain.backend import cpu
from xtrain.backend.types import AttentionParams, Mask
from xtrain.errors import XtrainError

# batch, length, heads, kv_heads, size, dropout
CASES = [
    (1, 1, 1, 1, 64, 0),
    (2, 127, 2, 2, 64, 0),
    (1, 200, 4, 2, 64, 0.25),
    (1, 130, 2, 1, 128, 0),
    (2, 64, 1, 1, 128, 0.25),
]
LARGE = [(2, 1024, 3, 3, 64, 0), (23, 256, 6, 2, 64, 0.2), (1, 777, 4, 1, 128, 0.1)]
KEY = np.array([20240607], np.int32)
TOLERANCE = ROUNDING[bfloat16] * ROUNDINGS[bfloat16]


@pytest.fixture
def gpu():
    with xtrain.use(device="cuda"):
        yield


def launchers(kind):
    if kind == "cudnn":
        pytest.importorskip("cudnn")
    return importlib.import_module(f"xtrain.backend.cuda.{kind}")


def upload(values):
    return tensor(values, values.dtype).data


def dropout_mask(key, p):
    return Mask(key, 1, 777, int(p * 2**32), 1 / (1 - p)) if p else None


# ---- Layouts: each puts three arrays (B, T, its heads, size) on the device ----


def sections(*parts):
    whole, ends = upload(np.concatenate(parts, 2)), np.cumsum([x.shape[2] for x in parts])
    return [whole[:, :, end - x.shape[2] : end] for x, end in zip(parts, ends, strict=True)]


def separate(*parts):
    return [upload(x) for x in parts]


def three_strides(q, k, v):
    return [upload(q), sections(q, k)[1], sections(v, q, k)[0]]


def unusable(q, k, v):
    """Heads outermost; a gap between sequences; an address that is not aligned."""
    return [
        upload(q.swapaxes(1, 2).copy()).swapaxes(1, 2),
        upload(np.concatenate([k, k], 1))[:, : k.shape[1]],
        upload(np.append(v.flat[:1], v))[1:].reshape(v.shape),
    ]


# ---- The two ways, each giving out, dq, dk and dv ----


def draw(batch, length, heads, kv_heads, size, dtype=bfloat16):
    """q, k, v and dout."""
    rng, counts = np.random.default_rng(0), (heads, kv_heads, kv_heads, heads)
    return [rng.standard_normal((batch, length, n, size)).astype(dtype) for n in counts]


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
    _, length, heads, size = dout.shape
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


# ---- Causal attention ----

LAYOUTS = [(separate, three_strides), (three_strides, unusable), (unusable, separate)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_flash(cuda, case):
    compare("flash", case)


@pytest.mark.parametrize("layouts", LAYOUTS, ids=lambda pair: pair[0].__name__)
def test_layouts(cuda, layouts):
    compare("flash", (2, 70, 2, 1, 64, 0), layouts)


@pytest.mark.parametrize("layout", [sections, separate, three_strides])
def test_regular_layouts_are_not_copied(cuda, layout):
    flash = launchers("flash")
    for x in layout(*draw(2, 3, 4, 2, 64)[:3]):
        with flash.writable(x) as target:
            assert flash.readable(x) is target is x


def test_a_scale(cuda):
    compare("flash", (1, 70, 1, 1, 64, 0), scale=0.05)


@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-50, 1e39, np.nan])
def test_a_scale_that_is_refused(cuda, scale):
    with pytest.raises(ValueError, match="positive scale"):
        on_device("flash", draw(1, 1, 1, 1, 64), scale=scale)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_flash_at_size(gpu, case):
    compare("flash", case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_for_other_gpus_on_hopper(gpu, case, monkeypatch):
    monkeypatch.setattr(launchers("flash"), "is_hopper", lambda: False)
    compare("flash", case)


# ---- Windows, documents, and looking ahead ----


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


@pytest.mark.parametrize("name", OPTIONS)
def test_options(cuda, name):
    case, options = OPTIONS[name]
    compare("flash", case, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_OPTIONS)
def test_options_at_size(gpu, name):
    case, options = LARGE_OPTIONS[name]
    compare("flash", case, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "options"),
    [*((case, {}) for case in CASES + LARGE), *OPTIONS.values(), *LARGE_OPTIONS.values()],
)
def test_paired_blocks(gpu, case, options, monkeypatch):
    """Hopper pairs them only for long sequences, and other GPUs never."""
    monkeypatch.setattr(launchers("flash"), "PAIRED_FROM", 0)
    compare("flash", (*case[:4], 128, case[5]), **options)


def test_a_window_of_one_passes_the_values_through(cuda):
    _, _, v, dout = values = draw(*SMALL[:5])
    out, _, _, dv = on_device("flash", values, window=1)
    assert np.array_equal(out, v) and np.array_equal(dv, dout)


@pytest.mark.parametrize(
    "options", [dict(window=65), dict(documents=runs([128, 128]))], ids=["window", "documents"]
)
def test_hidden_tiles_are_not_read(cuda, options):
    """Masking would not do: a weight of 0 times NaN is NaN."""
    for poisoned, clean in [(np.s_[:64], np.s_[192:]), (np.s_[192:], np.s_[:64])]:
        values = draw(1, 256, 1, 1, 64)
        for x in values:
            x[:, poisoned] = np.nan
        for result in on_device("flash", values, **options):
            assert np.isfinite(result[:, clean]).all()


def test_the_spans_of_sorted_documents_are_tight(cuda):
    _, spans = launchers("flash")._survey(backend.array(runs([128, 100, 102])), 1, 330)
    visited, whole = np.split(backend.to_numpy(spans)[0], 2, 1)
    assert visited.tolist() == [[0, 2], [0, 2], [2, 4], [2, 6], [3, 6], [3, 6]]
    assert whole.tolist() == [[0, 2], [0, 2], [2, 3], [4, 3], [4, 6], [4, 6]]


@pytest.mark.parametrize(
    "options, words",
    [
        (dict(window=-1), "a window"),
        (dict(documents=runs([3])), "document ids"),
        (dict(documents=np.zeros((1, 2), np.float32)), "document ids"),
    ],
)
def test_options_that_are_refused(cuda, options, words):
    with pytest.raises(ValueError, match=words):
        on_device("flash", draw(1, 2, 1, 1, 64), **options)


# ---- cuDNN ----


@pytest.mark.gpu
@pytest.mark.parametrize("case", [(2, 127, 2, 2, 64, 0), (1, 256, 4, 2, 128, 0)], ids=str)
def test_cudnn(gpu, case):
    compare("cudnn", case)
    compare("cudnn", case, scale=0.05)
    compare("cudnn", case, causal=False)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [dict(window=1), dict(documents=runs([2]))], ids=str)
def test_cudnn_refuses_what_it_would_ignore(gpu, options):
    with pytest.raises(XtrainError, match="no window and no document ids"):
        on_device("cudnn", draw(1, 2, 1, 1, 64), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("layouts", LAYOUTS, ids=lambda pair: pair[0].__name__)
def test_cudnn_layouts(gpu, layouts):
    compare("cudnn", (2, 128, 4, 2, 64, 0), layouts)


@pytest.mark.gpu
def test_cudnn_dropout_uses_one_mask_in_forward_and_backward(gpu):
    _, _, v, dout = values = draw(2, 64, 1, 1, 64)
    v[:, :, 0] = dout[:, :, 0] = np.eye(64)  # so out is the dropped weights, and dv their transpose
    out, _, _, dv = (x[:, :, 0].astype(np.float64) for x in on_device("cudnn", values, 0.25))
    assert np.mean(out[:, *np.tril_indices(64)] == 0) == pytest.approx(0.25, abs=0.03)
    assert_close(dv, out.mT, 2.0**-7)


# ---- Promises ----


def test_a_replay_follows_new_documents(cuda):
    flash, values = launchers("flash"), draw(1, 130, 1, 1, 64)
    inputs, ids, out = separate(*values[:3]), backend.array(runs([130])), upload(values[3])

    def step():
        result, _ = flash.forward(*inputs, None, AttentionParams(documents=ids))
        backend.elementwise(lambda x: x, result, out=out)

    with switched(graph=True):
        replay = backend.replay(step)
    for lengths in [[64, 66], [130], [100, 30]]:  # eager, captured, replayed
        backend.write(ids, runs(lengths))
        replay()
        assert_close(backend.to_numpy(out), in_torch(values, documents=runs(lengths))[0], TOLERANCE)


@pytest.mark.parametrize("dtype", [bfloat16, slow(float16)], ids=str)
@pytest.mark.parametrize("size", [64, 128])
def test_all_options_compile_for_hopper_without_a_division(cuda, size, dtype, monkeypatch):
    """An exact division is a call, and one call anywhere slows every matmul of the kernel."""
    from xtrain.backend.cuda import launcher
    from xtrain_kernels import compiler

    flash, launches = launchers("flash"), []
    monkeypatch.setattr(flash, "is_hopper", lambda: True)
    monkeypatch.setattr(
        flash, "run", lambda kernel, grid, *args, **maps: launches.append((kernel, args))
    )
    monkeypatch.setattr(flash, "PAIRED_FROM", 0)
    monkeypatch.setattr(flash, "_tensor_map", lambda x, stride: b"")
    values = draw(1, 2, 1, 1, size, dtype)
    on_device("flash", values, 0.1, causal=False, window=1, documents=runs([2]))
    assert len(launches) == 4
    for kernel, args in launches:
        ptx = compiler.to_ptx(kernel, launcher.flatten(args, True, []), (9, 0))
        assert not any(word in ptx for word in (".f64", "div.rn", "rcp.rn"))
        assert compiler.to_cubin(ptx, (9, 0)).startswith(b"\x7fELF")


def distinct_results(kind, case, dtype=bfloat16, **options):
    values, p = draw(*case[:5], dtype), case[5]
    tries = (on_device(kind, values, p, **options) for _ in range(4))
    return len({b"".join(x.tobytes() for x in results) for results in tries})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flash", "cudnn"])
def test_the_same_bits_every_time(gpu, kind):
    assert distinct_results(kind, (8, 1024, 4, 4, 64, 0.1)) == 1
    assert distinct_results(kind, (2, 4096, 4, 2, 128, 0)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_OPTIONS)
def test_the_same_bits_with_options(gpu, name):
    case, options = LARGE_OPTIONS[name]
    assert distinct_results("flash", case, **options) == 1


@pytest.mark.gpu
def test_memory_grows_linearly_with_the_context(gpu):
    from xtrain.backend.cuda.memory import pool

    def needed(length):
        backend.trim()
        pool.peak = before = pool.reserved
        on_device("flash", draw(1, length, 4, 4, 64))
        return pool.peak - before

    assert needed(8192) <= 8 * needed(1024) * 1.01
