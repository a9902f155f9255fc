"""The loop that stays on a GPU: its tokens against the host's, and what it keeps between calls."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import xtrain
from tests.support.decoding import OWN, Own, batch_ids, by_sorting, pick, random_model, record_calls
from tests.support.helpers import assert_close, switched
from xtrain import XtrainError, backend, bfloat16, nn, tensor
from xtrain.backend.settings import primitives
from xtrain.backend.types import Destination
from xtrain.data import Tokenizer
from xtrain.generate import KeptCache, generate_batch, generate_ids
from xtrain.generate.sampling import Sampling, sample_tokens
from xtrain.user_model import probe

OPTIONS = [(1, 0, 1), (0.6, 0, 1), (1.5, 12, 1), (1, 0, 0.8), (1.4, 20, 0.9), (1, 1200, 0.7)]


def run_kernel(logits, points, options, ends=(), ended=0):
    """The results (3, B), and the next step's ids and positions."""
    rows, kernels = len(logits), primitives(".sampling")
    there = kernels.empty_logits(logits.shape, logits.dtype)
    backend.deposit(tensor(logits).array, Destination(there))
    state = [
        tensor(x).array for x in ([7] * rows, [7] * rows, np.full(rows, ended), np.zeros((3, rows)))
    ]
    kernels.sample(there, tensor(points).array, *options, ends, tuple(state))
    return backend.to_numpy(state[3]), np.array([backend.to_numpy(x) for x in state[:2]])


class At:
    def __init__(self, point):
        self.random = lambda: point


def check_against_the_host(logits, options):
    points = np.random.default_rng(1).random(len(logits))
    (tokens, logprobs, _), (ids, positions) = run_kernel(logits, points, options)
    logits = logits.astype(np.float32)
    expected = sample_tokens(logits, Sampling(*options), [At(point) for point in points])
    assert tokens.tolist() == ids.tolist() == expected.tolist() and (positions == 8).all()
    with np.errstate(over="ignore"):
        scores = (logits - logits.max(1, keepdims=True)).astype(float) / (options[0] or 1)
    assert_close(logprobs, scipy.special.log_softmax(scores, 1)[range(len(ids)), expected], 1e-5)


def rows_of_every_spread(vocab, dtype):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, (8, vocab)) * np.array([[0, 1e-3, 0.5, 1, 2, 4, 30, 300]]).T
    logits[2:4] -= 20
    logits[4] = logits[4].round()  # many ties, and zeros of both signs
    logits[1::2, rng.integers(0, vocab, vocab // 2)] = -np.inf
    return logits.astype(dtype)


@pytest.mark.parametrize("options", [(0, 0, 1), (0.7, 0, 1), (1.4, 20, 0.87)], ids=str)
def test_the_kernel_samples_what_the_host_does(cuda, options):
    check_against_the_host(rows_of_every_spread(45, np.float32), options)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(
    "options",
    [(0, 5, 0.5), (2, 1, 1), (1, 40, 1), (1, 10**6, 0.9137), (1, 0, 1e-60), (1e-320, 0, 0.4137)]
    + [(1e300, 0, 1), (1, 0, 1 - 1e-9), (1, 8000, 1)],
    ids=str,
)
def test_also_on_long_rows_and_at_the_extremes(cuda, options, dtype):
    check_against_the_host(rows_of_every_spread(9001, dtype), options)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_sampled_tokens_fit_the_exact_distribution(cuda, options):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 1500).astype(bfloat16)
    tokens = run_kernel(np.tile(logits, (400, 1)), rng.random(400), options)[1][0]
    counts = np.bincount(tokens, minlength=1500)
    ids, shares = by_sorting(logits.astype(np.float32), *options)
    assert counts[ids].sum() == 400
    cells = np.unique(((np.cumsum(shares) - shares) * 20).astype(int), return_inverse=True)[1]
    found, expected = np.bincount(cells, counts[ids]), np.bincount(cells, 400 * shares)
    assert scipy.stats.chisquare(found, expected).pvalue > 0.001


@pytest.mark.parametrize("options", [(0, 0, 1), (1, 2, 0.5)], ids=str)
def test_logits_that_are_not_finite_give_nan_and_a_token_that_exists(cuda, options):
    logits = np.array([[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3], np.float32)
    (_, logprobs, _), (ids, _) = run_kernel(logits, [0.5] * 3, options)
    assert np.isnan(logprobs).all() and set(ids) <= {0, 1, 2}


def test_a_row_that_has_ended_stands_still(cuda):
    logits = np.eye(3, dtype=np.float32)
    results, newest = run_kernel(logits, [0.0] * 3, (0, 0, 1), ends=(9, 1), ended=[0, 0, 1])
    assert results[2].tolist() == [0, 1, 1] and newest.tolist() == [[0, 1, 7], [8, 8, 7]]


def on_the_cpu(work):
    with xtrain.use(device="cpu"):
        return work(Own())


@pytest.mark.slow_to_emulate
def test_rows_end_by_themselves_and_then_slide_as_on_the_cpu(cuda, monkeypatch):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: "")
    tokenizer = Tokenizer.from_characters("abcdefgh")
    tokenizer.end_tokens = (7,)
    options = dict(tokens=18, temperature=9, top_p=0.95, seed=range(6), context=16, stop="ab")

    def work(model):
        rows = generate_batch(model, tokenizer, ["a", "bad", "cc", "deed", "e", "ba"], **options)
        return [(row.ids, row.text, row.ended) for row in rows]

    expected, model = on_the_cpu(work), Own()
    assert len({len(ids) for ids, _, _ in expected}) > 2
    with switched(graph=True):
        assert [work(model) for _ in range(3)] == [expected] * 3


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("lengths", [[3], [3, 1, 2]], ids=str)
def test_from_the_second_call_on_no_python_of_the_model_runs(cuda, lengths, monkeypatch):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: "")
    shapes, model, rng = record_calls(Own(), monkeypatch), Own(), np.random.default_rng(0)
    for call in range(4):
        prompts = [rng.integers(0, 32, length).tolist() for length in lengths]
        options = OWN | dict(temperature=call * 4, top_p=1 - call / 9)
        expected = on_the_cpu(lambda reference: batch_ids(reference, prompts, **options))  # noqa: B023
        shapes.clear()
        with switched(graph=True):
            assert batch_ids(model, prompts, **options) == expected
        assert bool(shapes) == (call == 0) and model.training


@pytest.mark.slow_to_emulate
def test_a_sliding_window_is_replayed_from_call_to_call(cuda, monkeypatch):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: "")
    monkeypatch.setattr("xtrain.generate.sampling.sample_tokens", None)  # the host samples nothing
    model, options = random_model("gpt2", layers=1, context=8), dict(tokens=6, temperature=2)
    shapes, made = record_calls(model, monkeypatch), []
    prompts = [[3, 1, 4, 1, 5], list(range(11)), list(range(8))]
    for prompt in prompts:
        shapes.clear()
        with switched(graph=True):
            made.append(list(generate_ids(model, prompt, seed=0, **options)))
    assert not shapes
    with xtrain.use(device="cpu"):
        reference = random_model("gpt2", layers=1, context=8).eval()
        for ids, tokens in zip(prompts, made, strict=True):
            rng = np.random.default_rng(0)
            for _ in range(6):
                ids.append(pick(reference(tensor([ids[-8:]])).numpy()[0, -1], 2, 0, 1, rng))
            assert tokens == ids[-6:]


@pytest.mark.slow_to_emulate
def test_a_kept_cache_forgets_what_the_device_sampled_past_the_end(cuda):
    def work(model):
        kept, options = KeptCache(), OWN | dict(tokens=12, temperature=9, context=32)
        sampled = generate_ids(model, [3, 1], cache=kept, **options)
        text = [3, 1, *(next(sampled) for _ in range(5))]
        sampled.close()
        assert kept.ids == text[:-1]
        return text, list(generate_ids(model, [*text, 4], cache=kept, **options))

    with switched(graph=True):
        assert work(Own()) == on_the_cpu(work)


@pytest.mark.slow_to_emulate
def test_broken_weights_are_refused(cuda):
    (model := Own()).gain.assign(np.nan)
    with pytest.raises(XtrainError, match="not finite"):
        list(generate_ids(model, [0], **OWN))


class Merging(nn.Module):
    """In either mode, token i is followed by i + 3."""

    def __init__(self):
        self.table = nn.Parameter(np.roll(np.eye(8), 1, 1))
        self.adapter = nn.Parameter(2 * np.roll(np.eye(8), 3, 1))

    def train(self, mode=True):
        if mode != self.training:
            with xtrain.no_grad():
                self.table.assign(self.table + self.adapter * (-1.0 if mode else 1.0))
        return super().train(mode)

    def forward(self, ids, cache=None):
        return self.table[ids] + self.adapter[ids] * float(self.training)


def test_a_model_s_own_train_stays_out_of_the_graph(cuda):
    model, options = Merging(), dict(tokens=5, temperature=0, context=16, vocab=8)
    with switched(graph=True):
        for mode in False, True, False:
            assert list(generate_ids(model.train(mode), [0], **options)) == [3, 6, 1, 4, 7]


class Counting(nn.Module):
    def __init__(self):
        self.table = nn.Parameter(np.eye(16))

    def forward(self, ids, cache=None):
        """Its logits say the position, which it counts in Python."""
        start = getattr(cache, "seen", 0) if ids.shape[1] == 1 else 0
        if ids.shape[1] == 1:
            positions = tensor([[start]])  # an upload, which cannot be captured
        else:
            positions = ids * 0 + xtrain.arange(ids.shape[1])
        if cache is not None:
            cache.seen = start + ids.shape[1]
        return self.table[positions]


def test_a_step_that_is_not_replayed_gets_the_prompt_s_python_too(cuda):
    model, options = Counting(), dict(tokens=4, temperature=0, context=16, vocab=16)
    with switched(graph="auto"), pytest.warns(match="without graph replay"):
        made = [list(generate_ids(model, [0, 1], **options)) for _ in range(4)]
    assert made == [[1, 2, 3, 4]] * 4
