"""One token's kernels, against PyTorch in float64, and how many of them a step launches."""

import collections

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from tests.support.decoding import cached_logits, random_model
from tests.support.helpers import assert_close, precision_of, switched
from xtrain import bfloat16, float32, nn, ops, tensor
from xtrain.generate import generate_batch
from xtrain.generate.decoder import CachedDecoder
from xtrain.models import KVCache
from xtrain.user_model import probe

slowly = pytest.mark.slow_to_emulate
TOLERANCE = {float32: 2e-5, bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def without_gradients():
    with xtrain.no_grad():
        yield


@pytest.fixture
def launches(cuda, monkeypatch):
    """Our kernels as they start: each with its name and the kinds of its arguments."""
    from xtrain.backend.cuda import launcher

    seen, start = [], launcher.start

    def note(kernel, grid, block, shared_bytes, args, maps=b""):
        name = kernel.function.__qualname__.partition(".")[0]
        seen.append((name, kernel, launcher.flatten(args, True, [])))
        start(kernel, grid, block, shared_bytes, args, maps)

    monkeypatch.setattr(launcher, "start", note)
    return seen


def names(launches):
    return [name for name, *_ in launches]


def random(dtype, *shapes):
    """Tensors, and the same values for PyTorch."""
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    return [tensor(x) for x in values], [torch.tensor(x.astype(float)) for x in values]


# ---- The matmul ----

BEFORE = {
    "nothing": (lambda x, y, g: x, lambda x, y, g: x),
    "rms": (
        lambda x, y, g: ops.rms_norm(x + y, g),
        lambda x, y, g: F.rms_norm(x + y, g.shape, g, 1e-5),
    ),
    "layer": (
        lambda x, y, g: ops.layer_norm(x, g, g),
        lambda x, y, g: F.layer_norm(x, g.shape, g, g),
    ),
    "gate": (lambda x, y, g: ops.silu(x) * y, lambda x, y, g: F.silu(x) * y),
    "join": (
        lambda x, y, g: ops.cat([x[..., 8:] * y[..., :1], x[..., 1:9]], -1),
        lambda x, y, g: torch.cat([x[..., 8:] * y[..., :1], x[..., 1:9]], -1),
    ),
}


@pytest.mark.parametrize(
    "before, shape, count, dtype",
    [
        ("rms", (2, 1, 576), 21, bfloat16),
        pytest.param("gate", (1, 1, 1536), 1027, bfloat16, marks=slowly),
        pytest.param("layer", (1, 3, 768), 130, bfloat16, marks=slowly),
        pytest.param("layer", (8, 2056), 3, float32, marks=slowly),
        pytest.param("rms", (1, 1, 4864), 9, bfloat16, marks=slowly),
        pytest.param("gate", (1, 16384), 2, bfloat16, marks=slowly),
        pytest.param("join", (2, 64), 5, float32, marks=slowly),
        pytest.param("nothing", (72,), 1, float32, marks=slowly),
    ],
    ids=str,
)
def test_a_matmul_of_a_few_rows_takes_the_formula_before_it(launches, before, shape, count, dtype):
    ours, theirs = random(dtype, shape, shape, shape[-1:], (count, shape[-1]), (count,))
    with precision_of(dtype):
        got = ops.linear(BEFORE[before][0](*ours[:3]), *ours[3:]).numpy()
    assert names(launches) == ["matvec"] and got.dtype == dtype
    expected, reach = F.linear(BEFORE[before][1](*theirs[:3]), *theirs[3:]), shape[-1] ** 0.5
    assert_close(got.astype(float) / reach, expected / reach, TOLERANCE[dtype])


@slowly
def test_weights_with_no_bf16_copy_are_rounded_as_they_are_read(launches):
    weight = np.full((2, 64), 1 + 2**-9, np.float32)  # which rounds to 1
    weight[:, ::2] = [[-1], [1]]
    with switched(precision="bf16"):
        got = ops.linear(tensor(np.ones((1, 64), bfloat16)), tensor(weight)).numpy()
    assert got.tolist() == [[0, 64]] and names(launches) == ["matvec"]


@slowly
def test_a_matmul_of_a_few_rows_leaves_the_residual_stream_behind(launches):
    ours, (x, y, weight) = random(float32, (3, 1, 264), (3, 1, 264), (40, 264))
    stream = ours[0] + ours[1]
    normed = ops.rms_norm(stream)
    first, second = ops.linear(normed, ours[2]), ops.linear(normed, ours[2][:7])
    assert_close(stream.numpy(), x + y, 1e-6)
    assert names(launches) == ["matvec"] * 2
    expected = F.linear(F.rms_norm(x + y, [264], eps=1e-5), weight)
    assert_close(first.numpy(), expected, 2e-5)
    assert_close(second.numpy(), expected[..., :7], 2e-5)


@slowly
def test_dropout_before_it_runs_by_itself(launches):
    (x, weight), _ = random(float32, (2, 64), (5, 64))
    dropped = ops.dropout(x * 2, 0.5)
    assert_close(ops.linear(dropped, weight).numpy(), dropped.numpy() @ weight.numpy().T, 2e-5)
    assert names(launches) == ["rowwise", "matvec"]


# ---- Attention ----


def their_attention(q, k, v, positions, window=0):
    behind = torch.tensor(np.array(positions)[:, None, None, None] - np.arange(k.shape[1]))
    sees = (behind >= 0) & (behind < (window or 10**9))
    q, k, v = (x.transpose(1, 2) for x in (q, k.nan_to_num(), v.nan_to_num()))
    return F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True).transpose(1, 2)


def their_rotation(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, :, None], sin[:, :, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def filled_cache(positions, shape, dtype):
    """Its slots hold NaN from each row's position on, so that to read one would show."""
    rng, cache = np.random.default_rng(1), KVCache(shape[1], tensor(np.array(positions)[:, None]))
    tables = rng.normal(size=(2, *shape)).astype(dtype)
    tables[:, np.arange(shape[1]) >= np.array(positions)[:, None]] = np.nan
    for name, table in zip(("keys", "values"), tables, strict=True):
        cache.tables[0, name] = tensor(table.reshape(shape[0] * shape[1], -1)).array
    return cache, torch.tensor(tables.astype(float))


@pytest.mark.parametrize(
    "positions, slots, heads, kv_heads, size, window, dtype",
    [
        ([0, 70, 159], 160, 4, 2, 64, 0, bfloat16),
        pytest.param([299], 300, 1, 1, 128, 0, bfloat16, marks=slowly),
        pytest.param([3, 140], 144, 3, 1, 80, 17, float32, marks=slowly),
        pytest.param([9, 1], 10, 2, 2, 18, 1, float32, marks=slowly),
        pytest.param([0, 300, 2047], 2048, 2, 1, 64, 0, float32, marks=slowly),
        pytest.param([1500], 1600, 2, 1, 256, 700, bfloat16, marks=slowly),
        pytest.param(list(range(48)), 48, 3, 1, 64, 0, bfloat16, marks=slowly),
    ],
    ids=lambda x: str(x)[:16],
)
def test_attention_takes_the_norms_rotations_and_writes(
    launches, monkeypatch, positions, slots, heads, kv_heads, size, window, dtype
):
    if slots > 200:
        monkeypatch.setattr("xtrain.backend.cuda.driver.sm_count", lambda: 132)
    rows, sizes = len(positions), [heads, kv_heads, kv_heads]
    cache, tables = filled_cache(positions, (rows, slots, kv_heads, size), dtype)
    shapes = (rows, 1, sum(sizes), size), *[(rows, 1, size // 2)] * 2
    (qkv, *angles), (their_qkv, *their_angles) = random(dtype, *shapes)
    with precision_of(dtype):
        q, k, v = ops.split(qkv, sizes, 2)
        q, k = (ops.rotate(ops.rms_norm(x) * 0.7, *angles) for x in (q, k))
        stored = cache.extend(0, k, v)
        got = ops.attention(q, *stored, window=window, positions=cache.positions).numpy()
        stored = [x.numpy().astype(float) for x in stored]
    assert names(launches) == ["attend"] + ["merge"] * (slots > 512)

    q, k, v = their_qkv.split(sizes, 2)
    q, k = (their_rotation(F.rms_norm(x, [size], eps=1e-5) * 0.7, *their_angles) for x in (q, k))
    tables[:, range(rows), positions] = torch.stack([k, v])[:, :, 0]
    assert (np.isnan(stored) == tables.isnan().numpy()).all()
    assert_close(np.nan_to_num(stored), tables.nan_to_num(), TOLERANCE[dtype])
    assert_close(
        got.astype(float), their_attention(q, *tables, positions, window), TOLERANCE[dtype]
    )


@slowly
def test_keys_that_lie_anywhere_and_one_position_for_all(launches):
    (q, k, v), theirs = random(float32, (2, 1, 2, 16), (2, 1, 9, 16), (2, 1, 9, 16))
    got = ops.attention(q, k.transpose(1, 2), v.transpose(1, 2), positions=tensor([5]))
    assert names(launches) == ["attend"]
    expected = their_attention(theirs[0], *(x.transpose(1, 2) for x in theirs[1:]), [5, 5])
    assert_close(got.numpy(), expected, 2e-5)


@slowly
@pytest.mark.parametrize("then", ["nothing", "other positions", "a bias"])
def test_a_write_that_attention_does_not_take_still_happens(cuda, then):
    (q, k, v), theirs = random(float32, *[(1, 1, 1, 16)] * 3)
    cache = KVCache(4, tensor([0]))
    cache.extend(0, v, k)
    cache.positions = tensor([1])
    stored = cache.extend(0, k * 2, v)
    their_q, their_k, their_v = theirs
    tables = torch.cat([their_v, 2 * their_k], 1), torch.cat([their_k, their_v], 1)
    if then != "nothing":
        options = dict(positions=cache.positions, bias=tensor([1.0]))
        got = ops.attention(
            q, *stored, **options if then == "a bias" else {"positions": tensor([0])}
        )
        assert_close(got.numpy(), their_attention(their_q, *tables, [then == "a bias"]), 2e-5)
    del stored
    cache.positions = tensor([2])
    for got, expected in zip(cache.extend(0, k, v), tables, strict=True):
        assert_close(got.numpy()[:, :2], expected, 1e-6)


def test_mistakes_are_still_named(cuda):
    (q, k), _ = random(float32, (1, 1, 1, 16), (1, 4, 1, 16))
    for options, message in [({"window": -1}, "window"), ({"scale": np.nan}, "scale")]:
        with pytest.raises(ValueError, match=message):
            ops.attention(q, k, k, positions=tensor([0]), **options)
    with pytest.raises(TypeError, match="windw"):
        ops.attention(q, k, k, positions=tensor([0]), windw=None)


# ---- Whole steps ----

MODELS = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "qwen": ("llama", dict(qk_norm=True, head_size=48, qkv_bias=True, window=3, softcap=30.0)),
}


def model_of(kind, **sizes):
    family, more = MODELS[kind]
    model = random_model(family, **dict(width=64, hidden=64, context=8) | more | sizes).eval()
    for parameter in model.parameters():  # or attention would be so sharp that bf16 is no guide
        parameter.assign(parameter.numpy() / (3 if parameter.ndim > 1 else 1))
    return model


@slowly
@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("kind", MODELS)
def test_replayed_steps_give_the_logits_of_the_cpu(cuda, kind, dtype):
    ids = [3, 1, 4, 1, 5, 9, 2]
    with xtrain.use(device="cpu"):
        expected = model_of(kind)(tensor([ids])).numpy()[0, 1:]
    with precision_of(dtype), switched(graph=True):
        predict = cached_logits(model_of(kind), 8)
        assert_close([predict(ids[:end]) for end in range(2, 8)], expected, TOLERANCE[dtype])


@slowly
@pytest.mark.parametrize("rows", [3, 9])
def test_a_batch_gives_the_tokens_of_the_cpu(cuda, rows, monkeypatch):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: "")
    prompts = [list(range(i, i + 1 + i % 4)) for i in range(rows)]

    def work(model):
        done = generate_batch(model, None, prompts, tokens=4, top_p=0.9, seed=0, logprobs=True)
        return [row.ids for row in done], [row.logprobs for row in done]

    with xtrain.use(device="cpu"):
        expected = work(model_of("qwen"))
    with switched(graph=True):
        model = model_of("qwen")
        for ids, logprobs in [work(model) for _ in range(3)]:
            assert ids == expected[0]
            assert_close(logprobs, expected[1], 1e-4)


@slowly
@pytest.mark.parametrize("rows, window", [(1, 0), (2, 20)])
def test_a_long_prompt_stores_no_scores(launches, rows, window):
    ids = np.random.default_rng(0).integers(0, 32, (rows, 70))
    sizes = dict(layers=1, head_size=64, context=96, window=window)
    with xtrain.use(device="cpu"):
        expected = model_of("llama", **sizes)(tensor(ids)).numpy()[:, -1]
    with switched(precision="bf16"):
        model = model_of("llama", **sizes)
        decoder = CachedDecoder(model, rows, 96)
        decoder.prefill(ids.tolist())
        got = decoder.host_logits()
    assert "flash_forward" in names(launches) and "softmax" not in names(launches)
    assert_close(got, expected, TOLERANCE[bfloat16])


def noted_step(launches, monkeypatch, kind, slots=8):
    """Nothing is run, or even compiled."""
    monkeypatch.setattr("xtrain.backend.cuda.launcher.load", lambda *args: None)
    monkeypatch.setattr("xtrain.backend.cuda.driver.start", lambda *args: None)
    model = model_of(kind, layers=3)
    nn.keep_half_copies(model.parameters())
    step = CachedDecoder(model, 1, slots)
    step.prefill([[1, 2]])
    launches.clear()
    step.step()
    return step


@pytest.mark.parametrize("kind", MODELS)
def test_a_layer_is_five_launches(launches, monkeypatch, kind):
    with switched(precision="bf16", graph=False):
        noted_step(launches, monkeypatch, kind)
    counts = collections.Counter(names(launches))
    assert (counts["matvec"], counts["attend"]) == (3 * 4 + 1, 3)
    # Besides: up to three lookups, a soft cap, and the logits' copy.
    assert len(launches) - counts["matvec"] - counts["attend"] <= 5


@pytest.mark.parametrize(
    "capability, precision",
    [((7, 5), "fp32"), pytest.param((9, 0), "bf16", marks=pytest.mark.slow)],
    ids=str,
)
def test_the_kernels_compile_for_other_gpus(launches, monkeypatch, capability, precision):
    from xtrain.backend.cuda import launcher, sampling

    monkeypatch.setattr("xtrain.backend.cuda.driver.sm_count", lambda: 40)
    with switched(precision=precision, graph=False):
        step = noted_step(launches, monkeypatch, "llama", slots=1024)
        ended, results, points = (tensor(x).array for x in ([0], [0.0] * 3, [0.0]))
        state = step.ids, step.positions, ended, results
        sampling.sample(step.logits, points, 1, 0, 1, (), state)
    last = {name: (kernel, kinds) for name, kernel, kinds in launches}
    for name in ("matvec", "attend", "merge", "sample"):
        cubin, ptx = launcher.compile_kernel(*last[name], capability)
        assert cubin.startswith(b"\x7fELF") and ".f64" not in ptx
