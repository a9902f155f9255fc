"""Many prompts at once, and what is kept between calls."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import torch

import xtrain
from tests.support.decoding import FAMILIES, OWN, Own, batch_ids, random_model, record_calls
from tests.support.folders import IDS, their_greedy, their_model
from tests.support.helpers import assert_close, switched, toy_config, toy_corpus
from xtrain import XtrainError, backend, nn, ops, tensor
from xtrain.autograd import grad_enabled
from xtrain.chat import Chat
from xtrain.data import Tokenizer, chat_prompt
from xtrain.generate import KeptCache, generate, generate_batch, generate_ids
from xtrain.generate.decoder import CachedDecoder
from xtrain.pretrained import load_model
from xtrain.trainer import Trainer
from xtrain.user_model import probe

# No test but those that expect it may pass by sampling one row at a time.
pytestmark = pytest.mark.filterwarnings("error:prompts are read one at a time")
PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5, 3, 5, 8, 9, 7], [2, 7]]


def one_by_one(model, prompts, **options):
    return [list(generate_ids(model, prompt, cache=False, **options)) for prompt in prompts]


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "mixtral", "qwen3"])
def test_greedy_tokens_are_those_of_transformers(real_device, tmp_path, kind):
    theirs, prompts = their_model(tmp_path, kind), [IDS[:9], IDS[3:4], IDS[20:50], IDS[:9]]
    expected = [their_greedy(theirs, prompt, 12) for prompt in prompts]
    assert batch_ids(load_model(tmp_path)[0], prompts, tokens=12, temperature=0) == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("how", [{}, {"batch": 3}, {"cache": False}], ids=str)
def test_a_row_is_what_it_would_be_alone_also_where_its_window_slides(real_device, family, how):
    model, options = random_model(family), dict(tokens=8, temperature=2, top_p=0.9, seed=3)
    prompts = [*PROMPTS, list(range(20)), list(range(24)), list(range(30))]
    assert batch_ids(model, prompts, **options, **how) == one_by_one(model, prompts, **options)


def test_seeds():
    model, options = random_model("gpt2"), dict(tokens=8, temperature=3)
    copies = batch_ids(model, [[1, 2]] * 3, seed=0, **options)
    assert len(set(map(tuple, copies))) == 3
    assert batch_ids(model, [[1, 2], [5], [1, 2]], seed=0, **options)[::2] == copies[:2]
    assert batch_ids(model, [[1, 2]] * 2, seed=[1, 0], **options)[1] == copies[0]
    assert batch_ids(model, [[1, 2]] * 3, **options) != batch_ids(model, [[1, 2]] * 3, **options)


@pytest.mark.parametrize("temperature", [0, 0.7, 2])
def test_log_probabilities_are_at_the_temperature_and_before_the_cuts(temperature):
    model, options = random_model("llama").eval(), dict(tokens=5, top_k=4, top_p=0.9, vocab=30)
    for row in generate_batch(
        model, None, PROMPTS, temperature=temperature, logprobs=True, seed=0, **options
    ):
        logits = model(tensor([row.prompt + row.ids])).numpy()[0, -6:-1, :30].astype(float)
        expected = scipy.special.log_softmax(logits / (temperature or 1), 1)[range(5), row.ids]
        assert_close(row.logprobs, expected, 2e-5)


def test_each_row_ends_by_itself(monkeypatch):
    tokenizer = Tokenizer.from_characters("abcdef")
    tokenizer.end_tokens = (5,)
    model, prompts = random_model("llama"), ["", "a", "bad", "cc", "deed", "e", "ab", "ba"]
    stops, options = ["ab", ["c"], [], ["dd", "a"]] * 2, dict(tokens=6, temperature=9)
    rows = generate_batch(model, tokenizer, prompts, stop=stops, seed=range(8), **options)
    for seed, (row, prompt, stop) in enumerate(zip(rows, prompts, stops, strict=True)):
        assert row.text == "".join(
            generate(model, tokenizer, prompt, stop=stop, seed=seed, **options)
        )
        sampled = tokenizer.decode(row.ids)
        endings = ("f", *([stop] if isinstance(stop, str) else stop))
        assert row.ended == sampled.endswith(endings) and (row.ended or len(sampled) == 6)
        assert not any(ending in sampled[:-1] for ending in endings)
    assert {row.ended for row in rows} == {True, False}
    assert len({len(row.ids) for row in rows}) > 2

    shapes = record_calls(model, monkeypatch)
    generate_batch(model, tokenizer, prompts, stop=list("abcde"), tokens=20)
    assert shapes.count((8, 1)) == 1


def test_a_shared_prompt_is_read_once_and_the_probe_is_not_repeated(monkeypatch):
    shapes = record_calls(model := random_model("llama").train(), monkeypatch)
    for _ in range(2):
        shapes.clear()
        batch_ids(model, PROMPTS[:2] * 5, tokens=3)
    assert shapes == [(2, 4), (10, 1), (10, 1), (10, 1)]


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        ("ab", {}, "one prompt"),
        ([1, 2], {}, "one prompt"),
        (["ab"], {}, "needs a tokenizer"),
        ([[1]], {"stop": "a"}, "needs a tokenizer"),
        ([[1], []], {}, "at least one token"),
        ([[1], [32]], {}, "not all tokens"),
        ([[1]], {"seed": [1, 2]}, "seed has 2 entries for 1 prompts"),
        ([[1]], {"seed": [-1]}, "seed is -1"),
        ([[1]], {"batch": -1}, "batch is -1"),
    ],
)
def test_bad_input_is_named(prompts, options, message):
    with pytest.raises(XtrainError, match=message):
        batch_ids(random_model("gpt2"), prompts, **options)


def test_nothing_to_do():
    assert batch_ids(random_model("gpt2"), []) == []
    assert batch_ids(random_model("gpt2"), PROMPTS[:2], tokens=0) == [[], []]


def test_attention_takes_positions_for_each_row(device):
    rng, positions = np.random.default_rng(0), np.array([[1, 2], [4, 0], [3, 5]])
    q, k, v = (rng.standard_normal((3, n, 3, 4)) for n in (2, 6, 6))
    got = ops.attention(*map(tensor, (q, k, v)), window=3, positions=tensor(positions))
    behind = torch.tensor(positions[:, None, :, None] - np.arange(6))
    q, k, v = (torch.tensor(x).transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, (behind >= 0) & (behind < 3)
    )
    assert_close(got.numpy(), expected.transpose(1, 2), 1e-5)


# ---- A model of one's own ----


class OnePositionForAll(Own):
    def embed(self, ids, positions):
        first = positions.reshape(-1)[:1]
        return super().embed(ids, (first + tensor(np.arange(ids.shape[1]))).to(xtrain.int32))


class OneRow(Own):
    def attend(self, x, cache):
        return super().attend(x.reshape(1, x.shape[1], 1, 8) if cache else x, cache)


class PromptsStartAtZero(Own):
    def attend(self, x, cache):
        cached = super().attend(x, cache)
        return super().attend(x, None) if x.shape[1] > 1 else cached


class RemembersATokenItself(Own):
    def embed(self, ids, positions):
        x = super().embed(ids, positions)
        fresh = positions.numpy().min() == 0
        before = ops.cat([x[:, :1] * 0 if fresh else self.last, x], 1)[:, :-1]
        self.last = x[:, -1:]
        return x + before


def test_a_model_of_ones_own_is_batched(monkeypatch):
    shapes = record_calls(model := Own(), monkeypatch)
    assert batch_ids(model, PROMPTS, **OWN) == one_by_one(model, PROMPTS, **OWN)
    assert shapes.count((4, 1)) == 6


@pytest.mark.parametrize(
    "kind", [OnePositionForAll, OneRow, PromptsStartAtZero, RemembersATokenItself]
)
def test_one_that_cannot_be_batched_is_still_right(kind):
    model, kept = kind(), KeptCache()
    expected = one_by_one(model, PROMPTS, **OWN)
    with pytest.warns(UserWarning, match="one at a time"):
        assert batch_ids(model, PROMPTS, **OWN) == expected
        list(generate_ids(model, PROMPTS[2][:4], cache=kept, **OWN))
        assert list(generate_ids(model, PROMPTS[2], cache=kept, **OWN)) == expected[2]


def test_a_mistake_behind_a_parameter_that_starts_at_zero_is_found():
    model = OnePositionForAll()
    for gain in 0, 1:
        model.gain.assign(gain)
        with pytest.warns(UserWarning, match="gives other logits"):
            assert batch_ids(model, PROMPTS, **OWN) == one_by_one(model, PROMPTS, **OWN)


# ---- Between calls ----


@pytest.fixture
def captures(cuda, monkeypatch):
    """Gains an item for each graph that is captured."""
    from xtrain.backend.cuda import driver

    made, capture = [], driver.Graph.__init__
    monkeypatch.setattr(driver.Graph, "__init__", lambda *args: made.append(capture(*args)))
    return made


def test_a_kept_cache_reads_only_what_is_new(real_device, monkeypatch):
    model, kept = random_model("llama", context=200), KeptCache()
    shapes, options = record_calls(model, monkeypatch), dict(tokens=4, temperature=2, seed=0)

    def turn(prompt, model=model):
        shapes.clear()
        sampled = list(generate_ids(model, prompt, cache=kept, **options))
        read = shapes[-4][1] if real_device == "cpu" else None  # a replay makes no call
        assert [sampled] == one_by_one(model, [prompt], **options)
        return prompt + sampled, read

    text, _ = turn([3, 1, 4])
    reads = [turn(text + [1, 5])[1], turn(text[:5] + [30, 31])[1], turn(text[:5])[1]]
    reads += [turn(text * 10)[1], turn(text * 11)[1], turn(text[:3])[1]]
    reads += [turn(text, random_model("llama", context=200, layers=1))[1]]
    assert real_device != "cpu" or reads[:4] + reads[5:] == [3, 2, 1, 70, 1, 7] and reads[4] <= 7


def test_a_kept_cache_outlives_a_stop_string(monkeypatch):
    model, tokenizer, kept = random_model("gpt2"), Tokenizer.from_characters("ab"), KeptCache()
    shapes = record_calls(model, monkeypatch)
    for prompt in ("abba", "abbaab"):
        assert "".join(generate(model, tokenizer, prompt, stop=["a", "b"], cache=kept)) == ""
    assert shapes[-1] == (1, 2)


def assign(model):
    model.gain.assign(-2)


def load(model):
    model.load_state_dict({name: 2 * x for name, x in model.state_dict().items()})


def replace(model):
    model.places = nn.Parameter(-3 * model.places.numpy())


@pytest.mark.parametrize("change", [assign, load, replace])
def test_a_kept_cache_is_dropped_when_a_weight_changes(change):
    model, kept, options = Own(), KeptCache(), OWN | dict(logprobs=True)
    generate_batch(model, None, PROMPTS[2:3], cache=kept, **options)
    change(model)
    [got] = generate_batch(model, None, PROMPTS[2:3], cache=kept, **options)
    [expected] = generate_batch(model, None, PROMPTS[2:3], cache=False, **options)
    assert_close(got.logprobs, expected.logprobs, 1e-5)


def test_also_when_it_is_written_through_data_that_was_taken_earlier():
    with xtrain.use(device="cpu"):
        model, kept, options = Own(), KeptCache(), OWN | dict(logprobs=True)
        places = model.places.data
        generate_batch(model, None, PROMPTS[2:3], cache=kept, **options)
        places *= -3
        [got] = generate_batch(model, None, PROMPTS[2:3], cache=kept, **options)
        [expected] = generate_batch(model, None, PROMPTS[2:3], cache=False, **options)
    assert_close(got.logprobs, expected.logprobs, 1e-5)


def test_also_when_a_replay_writes_it(cuda, monkeypatch):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: "")  # slow on the emulator
    with switched(graph=True):
        model, kept, options = Own(), KeptCache(), OWN | dict(tokens=1, logprobs=True)
        gain = model.gain.array
        update = backend.replay(lambda: backend.elementwise(lambda x: -x, gain, out=gain))
        update(), update()
        generate_batch(model, None, PROMPTS[:1], cache=kept, **options)
        update()
        [got] = generate_batch(model, None, PROMPTS[:1], cache=kept, **options)
    with xtrain.use(device="cpu"):
        (reference := Own()).gain.assign(-1)
        [expected] = generate_batch(reference, None, PROMPTS[:1], cache=False, **options)
    assert update.captured
    assert_close(got.logprobs, expected.logprobs, 1e-4)


def test_a_chat_reads_the_conversation_again_after_training(real_device, monkeypatch):
    config = toy_config(real_device, optim=dict(lr=0.05))
    model, tokenizer = random_model("llama", context=200, vocab_size=320), Tokenizer.from_bytes()
    optimizer, unread = xtrain.optim.SGD(model, config.optim), []
    prefill = CachedDecoder.prefill

    def noting_prefill(decoder, prompts, known=0):
        unread.append(len(prompts[0]) - known)
        prefill(decoder, prompts, known)

    monkeypatch.setattr(CachedDecoder, "prefill", noting_prefill)
    kept, fresh = (
        Chat(model, tokenizer, tokens=4, temperature=2, seed=0, **cache)
        for cache in ({}, {"cache": False})
    )
    assert "".join(kept.reply("ab")) == "".join(fresh.reply("ab"))
    ops.cross_entropy(model(tensor([[1, 2]])), tensor([[2, 3]])).backward()
    optimizer.step()
    whole = len(chat_prompt(tokenizer, [*kept.messages, {"role": "user", "content": "c"}]))
    assert "".join(kept.reply("c")) == "".join(fresh.reply("c"))
    assert unread[-1] == whole


def test_threads_sample_and_train_as_they_do_one_after_the_other(real_device):
    def weights_after_training():
        trainer = Trainer(toy_config(real_device, model=dict(dropout=0.1)), corpus=toy_corpus())
        for _ in range(4):
            trainer.step()
        return np.concatenate([x.ravel() for x in trainer.model.state_dict().values()]).tolist()

    def text(seed):
        with backend.using(settings):
            return list(generate_ids(model, [1, 2], tokens=28, temperature=2, seed=seed))

    model, settings = random_model("gpt2").train(), backend.current()
    jobs = [lambda: text(0), lambda: text(1), weights_after_training]
    expected, interval = [job() for job in jobs], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as threads:
            assert list(threads.map(lambda job: job(), jobs)) == expected
    finally:
        sys.setswitchinterval(interval)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("cache", [True, False])
def test_nothing_is_held_between_two_tokens(real_device, cache):
    def lock_is_free():
        if free := backend.lock.acquire(blocking=False):
            backend.lock.release()
        return free

    model, settings = random_model("gpt2").train(), backend.current()
    with ThreadPoolExecutor(1) as other:
        for _ in generate_ids(model, [1], tokens=3, cache=cache):
            assert grad_enabled.get() and backend.current() == settings
            assert all(module.training for module in model.modules())
            assert other.submit(lock_is_free).result()


@pytest.mark.parametrize("obstacle, graphs", [("", 2), ("it cannot be padded", 1)])
def test_prompts_of_new_lengths_need_no_new_graph(cuda, captures, monkeypatch, obstacle, graphs):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: obstacle)
    model, options = Own(), OWN | dict(tokens=3)
    prompts = [[1], [5, 2], [7, 3, 9]]
    with xtrain.use(device="cpu"):
        expected = one_by_one(Own(), prompts, **options)
    with switched(graph=True):
        assert [list(generate_ids(model, prompt, **options)) for prompt in prompts] == expected
    assert len(captures) == graphs


def test_batches_between_training_steps_see_the_new_weights(real_device):
    trainer = Trainer(toy_config(real_device, optim=dict(lr=0.05)), corpus=toy_corpus())
    options, seen = dict(tokens=3, temperature=0.2, seed=0, vocab=65), []
    for _ in range(4):
        seen.append(batch_ids(trainer.model, PROMPTS[::3], **options))
        assert seen[-1] == one_by_one(trainer.model, PROMPTS[::3], **options)
        trainer.step()
    assert seen[0] != seen[-1]


@pytest.mark.parametrize("prompts", [PROMPTS[:1], [[2, 7], [9], [2, 7]]], ids=["one", "three"])
def test_a_captured_step_is_kept_for_as_long_as_it_is_right(cuda, prompts, captures, monkeypatch):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: "")  # slow on the emulator: see below
    options, model = OWN | dict(tokens=3, context=8, logprobs=True), Own()
    with xtrain.use(device="cpu"):
        reference = Own()

    def check(change, count):
        with xtrain.use(device="cpu"):
            change(reference)
            expected = generate_batch(reference, None, prompts, cache=False, **options)
        change(model)
        got = generate_batch(model, None, prompts, **options)
        assert_close([x.logprobs for x in got], [x.logprobs for x in expected], 1e-4)
        assert len(captures) == count

    with switched(graph=True):
        check(lambda model: None, 2)  # the prefill and the step
        check(lambda model: model.gain.assign(2), 2)
        check(lambda model: model.gain.assign(-1), 2)
        check(lambda model: vars(model).update(gain=nn.Parameter(3.0)), 4)
        check(lambda model: vars(model).update(gain=4), 6)
        check(lambda model: vars(model).update(gain=5), 8)
        gc.disable()
        try:
            alive, model = weakref.ref(model), None
            assert alive() is None
        finally:
            gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("cache", [True, False])
def test_a_llama_in_bf16_is_replayed_in_a_batch(cuda, cache, monkeypatch):
    monkeypatch.setattr(probe, "cache_obstacle", lambda *_: "")
    sizes = dict(layers=1, width=8, hidden=8, context=8)
    with switched(graph=True, precision="bf16"):
        model = random_model("llama", **sizes)
        rows = generate_batch(
            model, None, [[2, 7, 1], [9]], tokens=3, seed=0, logprobs=True, cache=cache
        )
    with xtrain.use(device="cpu"):
        for row in rows:
            logits = random_model("llama", **sizes).eval()(tensor([row.prompt + row.ids])).numpy()
            expected = scipy.special.log_softmax(logits[0, -4:-1] / 0.8, 1)[range(3), row.ids]
            assert_close(row.logprobs, expected, 0.1)


def test_the_probe_on_a_gpu(cuda):
    assert not probe.cache_obstacle(Own(), 32, 4)


def test_two_unfinished_calls_do_not_share_a_step(real_device):
    model, options = random_model("llama"), dict(tokens=5, temperature=2, seed=0)
    kept, expected = KeptCache(), one_by_one(model, PROMPTS, **options)
    for cache in (True, kept, True, kept):
        calls = [generate_ids(model, prompt, cache=cache, **options) for prompt in PROMPTS]
        assert np.transpose(list(zip(*calls, strict=True))).tolist() == expected
