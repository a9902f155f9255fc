"""From B texts, as lists of ids, to the logits (B, V) of the token that follows each.

That has two phases. Prefill reads the prompts, and each decode step then reads one more token of
every text. The caller sees to eval mode and `no_grad`.
"""

import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import cast

import numpy as np

from xtrain import backend, nn, ops
from xtrain.backend import writes
from xtrain.backend.matmuls import groups_on_device
from xtrain.backend.types import Array, Destination, Value, float32, int32, round_up
from xtrain.data.tokenizer import shared_length
from xtrain.models.cache import FromTheStart, KVCache
from xtrain.models.experts import Experts
from xtrain.tensor import Tensor
from xtrain.user_model.interface import checked_logits, logits_with_cache
from xtrain.user_model.probe import fingerprint

Texts = list[list[int]]

SHORTEST_PREFILL = 128  # tokens of a padded prompt. On a GPU, fewer take about as long


class Decoder:
    """It follows `rows` texts, and sees `slots` tokens of each. Both phases overwrite `logits`."""

    longest: float  # the length of a text that it can still read

    def __init__(self, model: nn.Module, rows: int, slots: int) -> None:
        self.rows, self.slots = rows, slots
        # Each row's newest token and its position. On a GPU the sampling kernel writes them.
        self.ids = backend.empty((rows,), int32)
        self.positions = backend.empty((rows,), int32)
        self.logits: Array = None  # (B, V). The first pass shows V

        # With weak references, a kept decoder does not keep its model alive, and the memory of one
        # that is dropped does not wait for the garbage collector.
        self._model = cast(nn.Module, weakref.proxy(model))
        self.step = _replay(model, functools.partial(type(self)._step, weakref.proxy(self)))

    def prefill(self, prompts: Texts, known: int = 0) -> None:
        """Read the prompts. It has already read the first `known` tokens of a single one."""
        raise NotImplementedError

    def decode(self, texts: Texts) -> None:
        """Read each text's last token. One that is too long for that gets useless logits."""
        backend.write(self.ids, [text[-1] for text in texts])
        backend.write(self.positions, [min(len(text), self.longest) - 1 for text in texts])
        self.step()

    def host_logits(self) -> np.ndarray:
        return _to_host(self.logits)

    def _step(self) -> None:
        """From `ids` and `positions` to `logits`. It is replayed."""
        raise NotImplementedError

    def _keep(self, logits: Array) -> None:
        if self.logits is None and backend.current().device == "cuda":
            self.logits = backend.primitives(".sampling").empty_logits(logits.shape, logits.dtype)
        elif self.logits is None:
            self.logits = backend.empty(logits.shape, float32)
        backend.deposit(logits, Destination(self.logits))


class CachedDecoder(Decoder):
    """With a KV cache. A batch's prompts are padded, and with `pads` a single one is too, so that
    one graph serves many lengths. Padding comes after the text, where attention cannot see it, and
    the steps overwrite it. The last position's logits would be the padding's, so the last token of
    a padded prompt is left to a decode step."""

    def __init__(self, model: nn.Module, rows: int, slots: int, pads: bool = False) -> None:
        super().__init__(model, rows, slots)
        self.longest, self.pads = slots, pads or rows > 1
        self.cache = KVCache(slots, Tensor(self.positions[:, None] if rows > 1 else self.positions))
        method = CachedDecoder._prefill_batch if rows > 1 else CachedDecoder._prefill_one
        prefill = functools.partial(method, weakref.proxy(self))
        # A model that bears padding keeps nothing of a text but what is in the cache.
        self._prefill = backend.replay(prefill, optional=True, repeatable=self.pads)
        for dtype in float32, int32:  # masks and indices need these, and no capture can make them
            backend.arange(slots, dtype)

    def prefill(self, prompts: Texts, known: int = 0) -> None:
        if self.rows > 1:
            self._read_padded_batch([prompt[:-1] for prompt in prompts])
            self.decode(prompts)
        elif self.pads:
            self._read_padded(prompts[0][:-1], known)
            self.decode(prompts)
        else:
            self._read_whole(prompts[0], known)

    def _read_whole(self, text: list[int], known: int) -> None:
        if not self.step.captured:  # then it may count on what the prefill's Python has set
            self._prefill.clear()
        backend.write(self.positions, len(text) - 1)
        ids = np.array([text[known:]], int32)
        self._prefill(ids, np.arange(known, len(text), dtype=int32), known == 0)

    def _read_padded(self, text: list[int], known: int) -> None:
        count = max(1, len(text) - known)
        multiple = max(SHORTEST_PREFILL, 1 << count.bit_length() >> 2)  # 128, 256, 384, 512, 768
        length = min(self.slots, round_up(count, multiple))
        start = min(known, self.slots - length)  # the padding needs slots too
        ids = _padded([text[start:]], length)
        self._prefill(ids, np.arange(start, start + length, dtype=int32), start == 0)

    def _read_padded_batch(self, texts: Texts) -> None:
        distinct: dict[tuple[int, ...], int] = {}  # each is read once
        sources = [distinct.setdefault(tuple(text), len(distinct)) for text in texts]
        length = max(1, *map(len, distinct))
        if backend.current().device == "cuda":  # so that the next batch can have the same graph
            length = min(self.slots, round_up(length, 16))
        ids = _padded([list(text) for text in distinct], length)
        self._prefill(ids, np.arange(length, dtype=int32), np.array(sources, int32))

    # ---- What is replayed ----

    def _step(self) -> None:
        logits = logits_with_cache(self._model, Tensor(self.ids[:, None]), self.cache)
        self._keep(logits.array[:, -1])

    def _prefill_one(self, ids: Array, positions: Array, from_the_start: bool) -> None:
        if from_the_start:
            self.cache.clear()
        of_a_step = self.cache.positions
        self.cache.positions = FromTheStart(positions) if from_the_start else Tensor(positions)
        try:
            logits = logits_with_cache(self._model, Tensor(ids), self.cache)
        finally:
            self.cache.positions = of_a_step
        if not self.pads:
            self._keep(logits.array[:, -1])

    def _prefill_batch(self, ids: Array, positions: Array, sources: Array) -> None:
        """Into a short cache, from which each row copies its prompt's keys and values."""
        short = KVCache(min(self.slots, round_up(ids.shape[1], 8)), FromTheStart(positions))
        logits_with_cache(self._model, Tensor(ids), short)
        self.cache.copy_rows(short, sources)


class WindowDecoder(Decoder):
    """The reference implementation: for every token, a pass over each text's last `slots`."""

    longest = math.inf

    def __init__(self, model: nn.Module, rows: int, slots: int) -> None:
        super().__init__(model, rows, slots)
        self.windows = backend.empty((rows, slots + 1), int32)  # a spare column, to slide from

    def prefill(self, prompts: Texts, known: int = 0) -> None:
        earlier = [prompt[:-1][-self.slots :] for prompt in prompts]
        backend.write(self.windows, _padded(earlier, self.slots + 1))
        self.decode(prompts)

    def _step(self) -> None:
        slots = self.slots

        def moved_on(old: Value, following: Value, column: Value, new: Value, at: Value) -> Value:
            kept = np.where(at < slots, old, following)
            return np.where(column == np.minimum(at, slots - 1), new, kept)

        def last_of(row: Value, at: Value) -> Value:
            return row * slots + np.minimum(at, slots - 1)

        old, following = self.windows[:, :-1], self.windows[:, 1:]
        newest = self.ids[:, None], self.positions[:, None]
        columns, rows = backend.arange(slots, int32), backend.arange(self.rows, int32)
        ids = backend.elementwise(moved_on, old, following, columns, *newest, dtype=int32)
        backend.deposit(ids, Destination(old))
        last = backend.elementwise(last_of, rows, self.positions, dtype=int32)
        logits = checked_logits(self._model(Tensor(ids)), ids.shape, 1)  # (B, slots, V)
        # With fusion, the head computes only these rows.
        self._keep(ops.embedding(Tensor(last), logits.reshape(ids.size, -1)).array)


def without_padding(model: nn.Module, text: list[int]) -> np.ndarray:
    """The logits (1, V) after a text, for a model that is not causal, and would see padding."""
    ids = backend.array(np.array([text], int32))
    return _to_host(checked_logits(model(Tensor(ids)), ids.shape, 1).array[:, -1])


def _padded(texts: Texts, length: int) -> np.ndarray:
    return np.array([text + [0] * (length - len(text)) for text in texts], int32)


def _to_host(logits: Array) -> np.ndarray:
    return backend.to_numpy(backend.cast(logits, float32))


def _replay(model: nn.Module, function: Callable[..., Array]) -> backend.replay:
    """Experts whose counts the host must read cannot be captured, and that needs no warning."""
    settings = backend.current()
    on_host = settings.graph == "auto" and not groups_on_device(settings.dtype)
    optional = on_host and any(isinstance(module, Experts) for module in model.modules())
    return backend.replay(function, optional)


# ---- From one call to the next ----


class KeptCache:
    """A KV cache that lasts between calls. Pass the same one as `cache=` to each of them.

    The model then runs only on the tokens that a prompt adds to the last call's text. If the model
    or its weights have changed in between, it runs on the whole prompt again.
    """

    def __init__(self) -> None:
        self.decoder: Decoder | None = None
        self.ids: list[int] = []  # the tokens whose keys and values it holds
        self._made_for: list[object] = []
        self._weights: _WeightWatcher | None = None  # of the weights that made those

    @contextlib.contextmanager
    def prefilled(
        self,
        kind: type[Decoder],
        model: nn.Module,
        texts: Texts,
        slots: int,
        reuse_prefix: bool = False,
        **options: bool,
    ) -> Iterator[Decoder]:
        """Lend out a decoder that has read the texts, which the borrower then extends in place.
        Meanwhile this cache is empty, so two unfinished calls never share a decoder."""
        contents = nn.walk(model)
        tensors = [x for _, x in contents if isinstance(x, Tensor)]
        wanted = [weakref.ref(model), len(texts), slots, options]
        wanted += _baked_into_a_graph(contents, tensors)
        decoder, self.decoder = self.decoder, None
        known = 0
        if decoder is None or wanted != self._made_for:
            decoder = None  # so that the new one can have its memory
            decoder = kind(model, len(texts), slots, **options)
        elif reuse_prefix and self._weights and self._weights.unchanged(tensors):
            # The last token is read in any case, for its logits.
            known = shared_length(self.ids, texts[0][:-1])
        weights = _WeightWatcher(tensors) if reuse_prefix else None
        decoder.prefill(texts, known)

        def take_back() -> None:
            with backend.lock:
                self.decoder, self._made_for, self._weights = decoder, wanted, weights
                self.ids = texts[0][:-1]  # the last token was sampled, and not yet read

        try:
            yield decoder
        except GeneratorExit:  # the reader has had enough. After any error, the decoder is dropped
            take_back()
            raise
        take_back()


def _baked_into_a_graph(contents: list[tuple[str, object]], tensors: list[Tensor]) -> list[object]:
    """Everything except the tensors' values, which a replay reads where they lie."""
    baked = [backend.current(), fingerprint(contents)]
    if backend.current().graph:
        arrays = [x for tensor in tensors for x in (tensor.array, tensor.half_copy)]
        baked += [(x.ptr, x.strides) for x in arrays if hasattr(x, "ptr")]
    return baked


class _WeightWatcher:
    """A reader in the sense of `backend/writes.py`, which tells it of the first write to these
    tensors. So watching costs nothing for each token."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.arrays = [weakref.ref(tensor.array) for tensor in tensors]
        self.overwritten = False
        writes.watch(self)

    def watched_memory(self) -> list[writes.Memory]:
        return writes.memory_in([array() for array in self.arrays])

    def before_write(self, memory: writes.Memory) -> None:
        self.overwritten = True

    def unchanged(self, tensors: list[Tensor]) -> bool:
        arrays = [tensor.array for tensor in tensors]
        if self.overwritten or any(map(writes.changes_unannounced, arrays)):
            return False
        return [id(old()) for old in self.arrays] == [id(array) for array in arrays]


_last_calls: dict[int, dict[Hashable, KeptCache]] = {}  # by a model's id, for as long as it lives


def last_call(model: nn.Module, purpose: Hashable) -> KeptCache:
    """Where a model's decoders wait between calls, so that their graphs are captured only once."""
    if id(model) not in _last_calls:
        _last_calls[id(model)] = collections.defaultdict(KeptCache)
        weakref.finalize(model, _last_calls.pop, id(model)).atexit = False
    return _last_calls[id(model)][purpose]
