"""From B texts, as lists of ids, to the logits (B, V) of the token that follows each.

With a KV cache that has two phases. Prefill reads the prompts in one pass, and each decode step
then reads one more token of every text. The caller sees to eval mode and `no_grad`.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from xtrain import backend, nn
from xtrain.backend import writes
from xtrain.backend.matmuls import groups_on_device
from xtrain.backend.types import Array, Destination, float32, int32, round_up
from xtrain.data.tokenizer import shared_length
from xtrain.models.cache import FromTheStart, KVCache
from xtrain.models.experts import Experts
from xtrain.tensor import Tensor
from xtrain.user_model.interface import checked_logits, is_causal, logits_with_cache
from xtrain.user_model.probe import fingerprint

Texts = list[list[int]]


class Decoder:
    """A KV cache for `rows` texts of up to `slots` tokens. Both phases overwrite `logits`."""

    def __init__(self, model: nn.Module, rows: int, slots: int) -> None:
        self.rows, self.slots = rows, slots
        # Each row's newest token and its position. On a GPU the sampling kernel writes them.
        self.ids = backend.empty((rows,), int32)
        self.positions = backend.empty((rows,), int32)
        self.cache = KVCache(slots, Tensor(self.positions[:, None] if rows > 1 else self.positions))
        self.logits: Array = None  # (B, V). The first pass shows V

        # With weak references, a kept decoder does not keep its model alive, and the memory of one
        # that is dropped does not wait for the garbage collector.
        self._model = cast(nn.Module, weakref.proxy(model))
        this = weakref.proxy(self)
        prefill = Decoder._prefill_batch if rows > 1 else Decoder._prefill_one
        self._prefill = backend.replay(functools.partial(prefill, this), optional=True)
        self.step = _replay(model, functools.partial(Decoder._step, this))

    def prefill(self, prompts: Texts, known: int = 0) -> None:
        """Read the prompts. The cache already holds the first `known` tokens of a single one."""
        if not self.step.captured:  # then it may count on what the prefill's Python has set
            self._prefill.clear()
        self._set_newest(prompts)
        if self.rows == 1:
            ids = np.array([prompts[0][known:]], int32)
            self._prefill(ids, np.arange(known, len(prompts[0]), dtype=int32), known == 0)
            return
        # Each different prompt is read once. The last position's logits would be the padding's,
        # so each prompt's last token is left to a decode step.
        distinct: dict[tuple[int, ...], int] = {}
        sources = [distinct.setdefault(tuple(prompt[:-1]), len(distinct)) for prompt in prompts]
        length = max(1, *map(len, distinct))
        if backend.current().device == "cuda":  # so that the next batch can have the same graph
            length = min(self.slots, round_up(length, 16))
        ids = _padded([list(prompt) for prompt in distinct], length)
        self._prefill(ids, np.arange(length, dtype=int32), np.array(sources, int32))
        self.step()

    def decode(self, texts: Texts) -> None:
        """Read each text's last token. One that has outgrown the slots gets useless logits."""
        self._set_newest(texts)
        self.step()

    def host_logits(self) -> np.ndarray:
        return _to_host(self.logits)

    def _set_newest(self, texts: Texts) -> None:
        backend.write(self.ids, [text[-1] for text in texts])
        backend.write(self.positions, [min(len(text), self.slots) - 1 for text in texts])

    # ---- What is replayed ----

    def _step(self) -> None:
        self._keep(logits_with_cache(self._model, Tensor(self.ids[:, None]), self.cache))

    def _prefill_one(self, ids: Array, positions: Array, from_the_start: bool) -> None:
        if from_the_start:
            self.cache.clear()
        of_a_step = self.cache.positions
        self.cache.positions = FromTheStart(positions) if from_the_start else Tensor(positions)
        try:
            self._keep(logits_with_cache(self._model, Tensor(ids), self.cache))
        finally:
            self.cache.positions = of_a_step

    def _prefill_batch(self, ids: Array, positions: Array, sources: Array) -> None:
        """Into a short cache, from which each row copies its prompt's keys and values. Padding
        comes after the text, where attention cannot see it, and the steps overwrite it."""
        short = KVCache(min(self.slots, round_up(ids.shape[1], 8)), FromTheStart(positions))
        logits_with_cache(self._model, Tensor(ids), short)
        self.cache.copy_rows(short, sources)

    def _keep(self, logits: Tensor) -> None:
        last = logits.array[:, -1]  # (B, V)
        if self.logits is None and backend.current().device == "cuda":
            self.logits = backend.primitives(".sampling").empty_logits(last.shape, last.dtype)
        elif self.logits is None:
            self.logits = backend.empty(last.shape, float32)
        backend.deposit(last, Destination(self.logits))


def uncached(model: nn.Module, slots: int) -> Callable[[Texts], np.ndarray]:
    """The reference implementation: for every token, a pass over each text's last `slots`."""

    def forward(ids: Array, last: Array) -> Array:
        logits = checked_logits(model(Tensor(ids)), ids.shape, 1).array  # (B, slots, V)
        return backend.take_rows(logits.reshape(ids.size, -1), last)

    replayed = _replay(model, forward)

    def host_logits(texts: Texts) -> np.ndarray:
        windows = [text[-slots:] for text in texts]
        last = [row * slots + len(window) - 1 for row, window in enumerate(windows)]
        return _to_host(replayed(_padded(windows, slots), np.array(last, int32)))

    def without_padding(texts: Texts) -> np.ndarray:
        """For a model that would see it."""
        windows = [backend.array(np.array([text[-slots:]], int32)) for text in texts]
        logits = [checked_logits(model(Tensor(ids)), ids.shape, 1) for ids in windows]
        return np.concatenate([_to_host(x.array[:, -1]) for x in logits])

    return host_logits if is_causal(model) else without_padding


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
    """Give one as `cache=` to call after call, and only what a prompt adds to the last call's text
    is read. Once the model has changed, the whole prompt is read again."""

    def __init__(self) -> None:
        self.decoder: Decoder | None = None
        self.ids: list[int] = []  # the tokens whose keys and values it holds
        self._made_for: list[object] = []
        self._weights: _WeightWatcher | None = None  # of the weights that made those

    @contextlib.contextmanager
    def prefilled(
        self, model: nn.Module, texts: Texts, slots: int, reuse_prefix: bool
    ) -> Iterator[Decoder]:
        """Lend out a decoder that has read the texts, which the borrower then extends in place.
        Meanwhile this cache is empty, so two unfinished calls never share a decoder."""
        tensors = [tensor for _, tensor in model.named(Tensor)]
        wanted = [weakref.ref(model), len(texts), slots, *_baked_into_a_graph(model, tensors)]
        decoder, self.decoder = self.decoder, None
        known = 0
        if decoder is None or wanted != self._made_for:
            decoder = None  # so that the new one can have its memory
            decoder = Decoder(model, len(texts), slots)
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


def _baked_into_a_graph(model: nn.Module, tensors: list[Tensor]) -> list[object]:
    """Everything except the tensors' values, which a replay reads where they lie."""
    baked = [backend.current(), fingerprint(model)]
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


_last_calls: dict[int, KeptCache] = {}  # by a model's id, for as long as it lives


def last_call(model: nn.Module) -> KeptCache:
    """Where a model's decoder waits between calls, so that its graphs are captured only once."""
    if id(model) not in _last_calls:
        _last_calls[id(model)] = KeptCache()
        weakref.finalize(model, _last_calls.pop, id(model)).atexit = False
    return _last_calls[id(model)]
