"""From B texts, as lists of ids, to the logits (B, V) of what follows each.

A step keeps its shapes and its arrays, so on a GPU it is replayed.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from xtrain import backend, nn
from xtrain.autograd import no_grad
from xtrain.backend.matmuls import groups_on_device
from xtrain.backend.settings import primitives
from xtrain.backend.types import Array, Destination, float32, int32, round_up
from xtrain.generate.ahead import Draws
from xtrain.models.cache import FromTheStart, KVCache
from xtrain.models.experts import Experts
from xtrain.nn import Evaluating
from xtrain.tensor import Tensor, tensor
from xtrain.user_model import own

Texts = list[list[int]]
PROMPT_PASSES = 32  # shapes whose graphs are kept


class Logits:
    """One array (B, V), which every pass overwrites. The first pass makes it."""

    array: Array = None

    def keep(self, result: Array) -> None:
        if self.array is None and backend.current().device == "cpu":
            self.array = backend.empty(result.shape, float32)
        elif self.array is None:
            self.array = primitives(".sampling").empty_logits(result.shape, result.dtype)
        backend.deposit(result, Destination(self.array))

    def numpy(self) -> np.ndarray:
        return backend.to_numpy(backend.cast(self.array, float32))


class Cached:
    """The prompts in one pass, and then a step for each token. The caller keeps the model alive.

    Whatever a pass is given lies in arrays that are made here. One that was made after a capture
    could take memory that the graph counts on, and the step would have to be captured again.
    """

    def __init__(self, model: nn.Module, rows: int, slots: int) -> None:
        self.rows, self.slots = rows, slots
        self.read: list[int] = []  # with one row, the tokens that are in the cache
        self.ids, self.positions = ids, positions = [tensor([0] * rows).array for _ in range(2)]
        self.cache = cache = KVCache(slots, Tensor(positions if rows == 1 else positions[:, None]))
        self.prompt_ids, self.prompt_positions, self.sources = (
            backend.empty((size,), int32) for size in (rows * slots, slots, rows)
        )
        self.prompt_passes: dict[Any, Callable[[], None]] = {}  # by shape, the latest last
        self.draws = Draws(rows) if backend.current().device == "cuda" else None
        self.logits = logits = Logits()
        self.model: Any = weakref.proxy(model)
        self.forward = forward = _last_logits(model)
        self.step = _replayable(model, lambda: logits.keep(forward(Tensor(ids[:, None]), cache)))

    def start(self, prompts: Texts, known: int = 0) -> np.ndarray:
        self.read_prompts(prompts, known)
        return self.logits.numpy()

    def advance(self, texts: Texts) -> np.ndarray:
        """Read each text's last token. One that has outgrown the slots gets useless logits."""
        self._stand_at_the_end_of(texts)
        if self.rows == 1:
            self.read.append(texts[0][-1])
        self.step()
        return self.logits.numpy()

    def read_prompts(self, prompts: Texts, known: int = 0) -> None:
        """A single prompt's first `known` tokens are those that the cache starts with."""
        self._stand_at_the_end_of(prompts)
        if self.rows == 1:
            self._read_one(prompts[0], known)
        else:
            self._read_all_but_the_last_tokens(prompts)
            self.step()

    def _stand_at_the_end_of(self, texts: Texts) -> None:
        backend.write(self.ids, [text[-1] for text in texts])
        backend.write(self.positions, [min(len(text), self.slots) - 1 for text in texts])

    def _read_one(self, prompt: list[int], known: int) -> None:
        self.read = []
        ids, positions = self._given(np.array([prompt[known:]]), known)
        cache, forward, logits = self.cache, self.forward, self.logits  # and no cycle through self

        def read() -> None:
            if not known:
                cache.clear()
            usual, cache.positions = cache.positions, positions
            try:
                logits.keep(forward(ids, cache))
            finally:
                cache.positions = usual

        self._run_prompt_pass((ids.shape, known > 0), read)
        self.read = list(prompt)

    def _read_all_but_the_last_tokens(self, prompts: Texts) -> None:
        """Each different prompt is read once. Padding comes after the text, where attention cannot
        see it, and the steps overwrite it. This pass's logits would be the padding's."""
        numbers: dict[tuple[int, ...], int] = {}
        which = [numbers.setdefault(tuple(x[: self.slots][:-1]), len(numbers)) for x in prompts]
        backend.write(self.sources, which)
        length = max(1, *map(len, numbers))
        if backend.current().device == "cuda":  # so that the next batch can have the same pass
            length = min(self.slots, round_up(length, 16))
        ids, positions = self._given(padded(list(map(list, numbers)), length), 0)
        cache, forward, sources = self.cache, self.forward, self.sources

        def read() -> None:
            short = KVCache(min(cache.slots, round_up(length, 8)), positions)
            forward(ids, short)
            cache.copy_rows(short, sources)

        self._run_prompt_pass(ids.shape, read)

    def _given(self, ids: np.ndarray, first: int) -> tuple[Tensor, Tensor]:
        """Ids (B, T) and their positions (T,), on the device."""
        there = self.prompt_ids[: ids.size].reshape(ids.shape)
        positions = self.prompt_positions[: ids.shape[1]]
        backend.write(there, ids)
        backend.write(positions, first + np.arange(ids.shape[1]))
        return Tensor(there), Tensor(positions) if first else FromTheStart(positions)

    def _run_prompt_pass(self, kind: Any, read: Callable[[], None]) -> None:
        """A kind of pass that comes a second time is captured, and replayed from then on. But only
        if the step is: one that runs its Python may count on what the prompt's Python has set."""
        if not backend.current().graph or (self.prompt_passes and not self._step_is_replayed()):
            return _in_eval_mode(self.model, read)()
        passes, capture = self.prompt_passes, primitives().replayable
        known = kind in passes
        passes[kind] = passes.pop(kind) if known else capture(_in_eval_mode(self.model, read), True)
        if len(passes) > PROMPT_PASSES:
            del passes[next(iter(passes))]
        passes[kind]()

    def _step_is_replayed(self) -> bool:
        return getattr(self.step, "graph", None) is not None


def _last_logits(model: nn.Module) -> Callable[[Tensor, KVCache], Array]:
    by_name = "cache" in inspect.signature(model.forward).parameters
    weakly = weakref.proxy(model)

    def forward(ids: Tensor, cache: KVCache) -> Array:
        cache.begin_pass()
        result = weakly(ids, cache=cache) if by_name else weakly(ids, cache)
        cache.finish_writing()
        if getattr(result, "shape", ())[:-1] != (ids.shape[0], 1):
            own.checked(result, ids.shape, 1)
        return result.array[:, -1]

    return forward


def uncached(model: nn.Module, rows: int, slots: int) -> Callable[[Texts], np.ndarray]:
    """A pass over each text's last `slots` tokens, with padding after them."""
    window, last = tensor(np.zeros((rows, slots), int)), tensor([0] * rows)
    logits = Logits()

    def forward() -> None:
        every = own.checked(model(window), window.shape, 1).array
        logits.keep(backend.take_rows(every.reshape(rows * slots, -1), last.array))

    step = _replayable(model, forward)

    def predict(texts: Texts) -> np.ndarray:
        texts = [text[-slots:] for text in texts]
        backend.write(window.array, padded(texts, slots))
        backend.write(last.array, [row * slots + len(x) - 1 for row, x in enumerate(texts)])
        step()
        return logits.numpy()

    return predict


def padded(texts: Texts, length: int) -> np.ndarray:
    return np.array([text + [0] * (length - len(text)) for text in texts])


def _in_eval_mode(model: Any, work: Callable[[], None]) -> Callable[[], None]:
    """To switch every module takes longer than a replay, which runs no Python and needs no mode.
    So on a GPU the work does it. On the CPU the caller does, with the modules found only once."""
    if backend.current().device == "cpu":
        return work

    def run() -> None:
        with no_grad(), Evaluating(model):
            work()

    return run


def _replayable(model: nn.Module, step: Callable[[], None]) -> Callable[[], None]:
    # Where the host must read the experts' counts, there is no point in trying to capture them.
    routed = any(isinstance(module, Experts) for module in model.modules())
    on_host = routed and not groups_on_device(backend.current().dtype)
    step = _in_eval_mode(weakref.proxy(model), step)
    return step if on_host and backend.current().graph == "auto" else backend.replayable(step)
