"""Flash attention, ours and cuDNN's, against attention written out in PyTorch's float64."""

import numpy as np
import pytest

from tests.support.flash import (
    LARGE,
    LARGE_OPTIONS,
    OPTIONS,
    SMALL,
    as_on,
    compare,
    distinct_results,
    draw,
    in_torch,
    launchers,
    on_device,
    runs,
    sections,
    specialise,
    upload,
)
from tests.support.helpers import ROUNDING, ROUNDINGS, assert_close, slow, switched
from xtrain import backend, bfloat16, float16
from xtrain.backend.types import AttentionParams
from xtrain.errors import XtrainError

# batch, length, heads, kv_heads, size, dropout
CASES = [
    (1, 1, 1, 1, 64, 0),
    (2, 127, 2, 2, 64, 0),
    (1, 200, 4, 2, 64, 0.25),
    (1, 130, 2, 1, 128, 0),
    (2, 64, 1, 1, 128, 0.25),
]
# Heads that end within a panel, values of their own size, and heads that take two launches.
SIZES = [
    (1, 70, 2, 1, 16, 0),
    (1, 67, 2, 2, (48, 80), 0.25),
    (1, 70, 2, 1, (192, 128), 0),
    (1, 65, 1, 1, 256, 0),
]
TOLERANCE = ROUNDING[bfloat16] * ROUNDINGS[bfloat16]


# ---- Layouts: each puts three arrays (B, T, its heads, size) on the device ----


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


# ---- Causal attention ----

LAYOUTS = [(separate, three_strides), (three_strides, unusable), (unusable, separate)]


@pytest.mark.parametrize("case", CASES + SIZES[:2], ids=str)
def test_flash(cuda, case):
    compare("flash", case)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("case", SIZES[2:], ids=str)
def test_wide_heads(cuda, case):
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
@pytest.mark.parametrize("capability", [(8, 0), (8, 6)], ids=str)
@pytest.mark.parametrize("case", CASES + SIZES[:3], ids=str)
def test_the_kernels_for_other_gpus_on_hopper(gpu, case, capability, monkeypatch):
    as_on(monkeypatch, capability)
    compare("flash", case)


@pytest.mark.slow_to_emulate
def test_a_ring_of_one_stage(cuda, monkeypatch):
    """With so little shared memory, the statistics are read where they lie."""
    as_on(monkeypatch, (8, 6))
    compare("flash", (1, 130, 2, 1, (144, 80), 0), window=70)


# ---- Windows, documents, and looking ahead ----


@pytest.mark.parametrize(
    "name",
    [
        x if x == "everything" else pytest.param(x, marks=pytest.mark.slow_to_emulate)
        for x in OPTIONS
    ],
)
def test_options(cuda, name):
    case, options = OPTIONS[name]
    compare("flash", case, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_OPTIONS)
def test_options_at_size(gpu, name):
    case, options = LARGE_OPTIONS[name]
    compare("flash", case, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    ("case", "options"),
    [*((case, {}) for case in CASES + LARGE), *OPTIONS.values(), *LARGE_OPTIONS.values()],
)
def test_specialised_blocks(gpu, case, options, size, monkeypatch):
    specialise(monkeypatch)
    compare("flash", (*case[:4], size, case[5]), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [16, 80, (48, 64), (64, 144), (192, 128), 208, 256], ids=str)
def test_specialised_blocks_with_other_heads(gpu, size, monkeypatch):
    specialise(monkeypatch)
    compare("flash", (2, 333, 4, 2, size, 0))


@pytest.mark.parametrize(
    "size, heads, length, options, expected",
    [
        (128, 96, 1024, {}, True),
        (128, 96, 1024, dict(window=128), False),
        (128, 8, 1024, {}, False),
        (64, 192, 1024, {}, True),
        (64, 384, 256, {}, False),
        (64, 192, 1024, dict(documents=runs([1024])), False),
    ],
)
def test_hopper_specialises_for_many_long_jobs(
    cuda, size, heads, length, options, expected, monkeypatch
):
    flash = launchers("flash")
    monkeypatch.setattr(flash, "is_hopper", lambda: True)
    monkeypatch.setattr(flash.driver, "sm_count", lambda: 132)
    reach = flash._reach(AttentionParams(**options), length)
    assert flash.stream_for("keys", size, size, heads, length, reach).specialised == expected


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
@pytest.mark.parametrize(
    "case", [(2, 127, 2, 2, 64, 0), (1, 256, 4, 2, 128, 0), (1, 64, 2, 2, (128, 64), 0)], ids=str
)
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
@pytest.mark.parametrize("size", [64, slow(128)])
def test_all_options_compile_for_hopper_without_a_division(cuda, size, dtype, monkeypatch):
    """An exact division is a call, and one call anywhere slows every matmul of the kernel."""
    from xtrain.backend.cuda import launcher
    from xtrain_kernels import compiler, tilings

    flash, launches = launchers("flash"), []
    monkeypatch.setattr(flash, "stream_for", lambda *args: tilings.specialised(*args[:3]))
    monkeypatch.setattr(
        flash, "run", lambda kernel, grid, *args, **maps: launches.append((kernel, args))
    )
    monkeypatch.setattr(flash, "_tensor_map", lambda *args: b"")
    values = draw(1, 2, 1, 1, size, dtype)
    on_device("flash", values, 0.1, causal=False, window=1, documents=runs([2]))
    assert len(launches) == 4
    for kernel, args in launches:
        ptx = compiler.to_ptx(kernel, launcher.flatten(args, True, []), (9, 0))
        assert not any(word in ptx for word in (".f64", "div.rn", "rcp.rn"))
        assert compiler.to_cubin(ptx, (9, 0)).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flash", "cudnn"])
def test_the_same_bits_every_time(gpu, kind):
    assert distinct_results(kind, (8, 1024, 4, 4, 64, 0.1)) == 1
    assert distinct_results(kind, (2, 4096, 4, 2, 128, 0)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_specialised_blocks_give_the_bits_of_simple_ones(gpu, size, monkeypatch):
    """So the size of a batch, which decides between them, changes no sequence's result."""
    values = draw(2, 777, 4, 2, size)
    simple = on_device("flash", values)
    specialise(monkeypatch)
    for got, expected in zip(on_device("flash", values), simple, strict=True):
        assert got.tobytes() == expected.tobytes()


@pytest.mark.gpu
def test_the_next_job_does_not_overwrite_tiles_that_are_being_read(gpu, monkeypatch):
    """With short jobs, the producer refills a group's own tiles the moment that they are free."""
    specialise(monkeypatch)
    assert distinct_results("flash", (23, 256, 6, 2, 128, 0.2), runs=40) == 1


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
