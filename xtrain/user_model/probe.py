"""What a model can do, found by running it.

Training on the next token, packing and the KV cache are right only for some models. No signature
says which, and the wrong logits would look plausible. So each question here runs the model on a few
random ids in two ways that must agree. The answer is an obstacle: a clause that says what went
wrong, or "" if nothing did.
"""

import contextlib
import copy
import dataclasses
import random
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xtrain import backend, forward_pass, nn, trees
from xtrain.autograd import Op, no_grad
from xtrain.backend.strides import Layout
from xtrain.backend.types import Array, is_array
from xtrain.errors import XtrainError
from xtrain.forward_pass import Batch, ForwardPass
from xtrain.models.cache import FromTheStart, KVCache
from xtrain.ops.grouped import GroupedLinear
from xtrain.ops.matmuls import Linear, MatMul
from xtrain.ops.views import Embedding
from xtrain.optim.roles import Uses, bare_matrices
from xtrain.tensor import Tensor, tensor
from xtrain.tracing import Observer
from xtrain.user_model.interface import has_only_our_code, is_causal, logits_with_cache

# From a model and ids (ROWS, T) to the logits (N, V) that are expected, and those that it gave.
Trial = Callable[[nn.Module, np.ndarray], tuple[np.ndarray, np.ndarray]]

ROWS = 7  # seldom a number of heads, so rows that are mistaken for heads do not broadcast
TOLERANCE = 1e-3  # of a logit plus a typical one. Rounding in float32 stays well below it
CONFIRMATIONS = 16  # texts, in every one of which a model must look ahead before it is refused


# ---- Is it causal? ----


def require_causal(model: nn.Module, vocab: int, context: int) -> None:
    """A model that sees the token which it is to predict gets a fine loss, and learns nothing."""
    if not is_causal(model) or has_only_our_code(model) or min(vocab, context) < 2:
        return
    # Some models take only whole chunks, or whole sequences.
    for length in sorted({_affordable_length(model, context), min(context, 128), context}):
        try:
            with weights_disturbed(model):
                leak = _find_leak(model, vocab, length)
            break
        except MemoryError:
            return
        except Exception:  # if it fails at every length, the first step will show how
            leak = None
    if leak:
        name = type(model).__name__
        raise XtrainError(
            f"{name} is not causal: its logits at position {leak[0]} depend on the token at "
            f"position {leak[1]}, so it can read what it is meant to predict. Look for attention "
            "without a causal mask, or a convolution, mean or reshape across positions. "
            f"If it is meant to see later tokens, write `causal = False` in the class {name}"
        )


def _find_leak(model: nn.Module, vocab: int, length: int) -> tuple[int, int] | None:
    """A position, and a later one that it sees."""
    rng = np.random.default_rng(0)

    def moved(ids: np.ndarray, start: int, stop: int, tolerance: float = 3e-5) -> np.ndarray:
        """Which positions before `start` get other logits if `ids[start:stop]` are changed."""
        other = ids.copy()
        other[start:stop] = (ids[start:stop] + rng.integers(1, vocab, stop - start)) % vocab
        before, after = (logits_alone(model, x)[:start, :vocab] for x in (ids, other))
        return np.count_nonzero(~_close(before, after, tolerance), axis=1) > 0

    # Most models give the very same bits, in any precision. So they need no kernel in fp32.
    ids, cut = rng.integers(0, vocab, length), length // 2 | 1  # odd, so inside any chunk
    with without_fp8():
        if not moved(ids, cut, length, tolerance=0).any():
            return None
    with _in_fp32():
        positions = np.flatnonzero(moved(ids, cut, length))
        is_random = moved(ids, cut, cut).any()  # although no token was changed
        if is_random or not len(positions):
            return None
        # Halve the changed part, until one token is left.
        position, start, stop = positions[0], cut, length
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if moved(ids, start, middle)[position] else (middle, stop)
        # Experts with a capacity may drop a token because of a later one. That happens only in some
        # texts, and tells the model next to nothing, whereas a missing mask shows in all of them.
        texts = rng.integers(0, vocab, (CONFIRMATIONS, length))
        always = all(moved(text, start, stop)[position] for text in texts)
    return (int(position), start) if always else None


def _affordable_length(model: nn.Module, context: int) -> int:
    """As long as a fraction of a second allows, since a fault may show only far apart."""
    weights = sum(p.numel() for p in model.parameters())
    return min(context, int(np.clip(2**29 // (weights + 1), 8, 128)))


# ---- Can it be packed, and can it use a KV cache? ----


def packing_obstacle(model: nn.Module, vocab: int, context: int) -> str:
    """An example must give the same logits after another as it does alone. A model that mixes
    positions outside attention, or counts them itself, does not."""
    if not is_causal(model):
        return "the model says causal = False"
    length = min(context, 64 if has_only_our_code(model) else 512)  # a user's may reach far back
    return _ask(model, _packed, vocab, length, "when examples share a sequence")


def _packed(model: nn.Module, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ids, length = ids[:2], ids.shape[1]
    places = np.arange(length)
    starts = np.array([[length // 8 | 1], [length // 2]])  # of each row's second example
    in_second = places >= starts  # (2, T)
    second_first = np.take_along_axis(ids, (places + starts) % length, axis=1)
    alone = model(tensor(second_first)).numpy()[places < length - starts]

    inputs = tensor(ids)
    positions, documents = tensor(places - starts * in_second), tensor(in_second.astype(int))
    with ForwardPass(Batch(inputs, inputs, positions, documents)):
        return alone, model(inputs).numpy()[in_second]


def decoding_obstacle(model: nn.Module, vocab: int, context: int) -> str:
    """The least that is asked of a KV cache: a prefill, and then one token at a time. A layer that
    reads earlier positions from anywhere but the cache, such as a token shift, fails here."""
    return _ask(model, _decoded, vocab, _affordable_length(model, context), "with a KV cache")


def _decoded(model: nn.Module, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ids, length = ids[:1], ids.shape[1]
    prompt = max(1, length - 3)
    uncached = model(tensor(ids)).numpy()[0, prompt - 1 :]
    cache = KVCache(length, FromTheStart(tensor(np.arange(prompt)).array))
    found = [logits_with_cache(model, tensor(ids[:, :prompt]), cache).numpy()[0, -1]]
    for position in range(prompt, length):
        cache.positions = tensor([position])
        found.append(logits_with_cache(model, tensor(ids[:, [position]]), cache).numpy()[0, -1])
    return uncached, np.stack(found)


def cache_obstacle(model: nn.Module, vocab: int, context: int) -> str:
    """A KV cache must serve rows at different positions, and a prompt whose start it already holds.
    A model that takes one row's position for all, or keeps state of its own, cannot do that."""
    return _ask(model, _cached, vocab, min(context, 8), "with a batched or continued KV cache")


def _cached(model: nn.Module, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, length = np.arange(ROWS), ids.shape[1]
    uncached = model(tensor(ids)).numpy()  # (ROWS, T, V)
    from_the_start = FromTheStart(tensor(np.arange(length)).array)
    expected, found = [], []

    # Prefill the rows in another order, and then decode twice, with each row at its own position.
    prefill = KVCache(length, from_the_start)
    logits_with_cache(model, tensor(ids[::-1]), prefill)
    cache = KVCache(length, from_the_start)
    cache.copy_rows(prefill, tensor(rows[::-1]).array)
    for step in range(2):
        positions = (rows + 2) % (length - 1) + step
        cache.positions = tensor(positions[:, None])
        expected.append(uncached[rows, positions])
        found.append(logits_with_cache(model, tensor(ids[rows, positions, None]), cache).numpy())

    # Prefill one text, and then read another that has the same first half.
    half = length // 2
    cache = KVCache(length, from_the_start)
    logits_with_cache(model, tensor(np.hstack([ids[:1, :half], ids[1:2, half:]])), cache)
    cache.positions = tensor(np.arange(half, length))
    expected.append(uncached[:1, -1])
    found.append(logits_with_cache(model, tensor(ids[:1, half:]), cache).numpy())
    return np.concatenate(expected), np.concatenate([logits[:, -1] for logits in found])


# ---- What does it do with its matrices? ----


def uses_of_matrices(model: nn.Module, context: int) -> Uses | None:
    """For Muon's choice. None if the model's structure says it all, or if it cannot be run."""
    if has_only_our_code(model) or not bare_matrices(model):
        return None
    for length in sorted({min(context, 8), context}):  # some models take only whole sequences
        watcher = _MatrixWatcher(model)
        with _in_fp32(), contextlib.suppress(Exception):  # the first step will show a failure
            settings = dataclasses.replace(backend.current(), fused=False, profiler=watcher)
            with backend.using(settings):
                width = logits_alone(model, np.zeros(length, int)).shape[-1]
            multiplied = {p for p, outputs in watcher.matmuls if outputs != width}
            head = [p for p, outputs in watcher.matmuls if outputs == width][-1:]
            return Uses(watcher.looked_up, multiplied, set(head))
    return None


class _MatrixWatcher(Observer):
    def __init__(self, model: nn.Module) -> None:
        self.bounds = {p: Layout.of(p.array).bounds() for p in model.parameters() if p.ndim > 1}
        self.looked_up: set[Tensor] = set()
        self.matmuls: list[tuple[Tensor, int]] = []  # each parameter, and its result's width

    def saw_forward(self, op: Op, operands: Sequence[Any], results: Sequence[Array]) -> None:
        if not isinstance(op, Embedding | Linear | MatMul | GroupedLinear):
            return
        addresses = [Layout.of(x).address for x in operands if is_array(x)]
        for p, (start, stop) in self.bounds.items():
            if any(start <= address < stop for address in addresses):  # it, or a view of it
                if isinstance(op, Embedding):
                    self.looked_up.add(p)
                else:
                    self.matmuls.append((p, results[0].shape[-1]))


# ---- Running a trial ----


def _run(model: nn.Module, trial: Trial, vocab: int, length: int, situation: str) -> str:
    ids = np.random.default_rng(0).integers(0, vocab, (ROWS, length))
    with _in_fp32(), weights_disturbed(model), _predicting(model):
        try:
            expected, found = trial(model, ids)
            if agree(expected[:, :vocab], found[:, :vocab]):
                return ""
        except Exception as error:  # if the plain way fails too, the caller will soon see how
            return f"the model fails {situation} ({type(error).__name__}: {error})"
    return f"the model gives other logits {situation}"


def logits_alone(model: nn.Module, ids: np.ndarray) -> np.ndarray:
    """(T, V) for one text (T,). Each call starts from the same state and random numbers."""
    with _predicting(model):
        return np.asarray(model(tensor(ids[None])).numpy()[0], np.float32)


def agree(expected: np.ndarray, found: np.ndarray) -> bool:
    return bool(_close(expected, found, TOLERANCE).all())


def _close(expected: np.ndarray, found: np.ndarray, tolerance: float) -> np.ndarray:
    finite = np.abs(expected[np.isfinite(expected)])  # -inf may rule a token out
    typical = np.median(finite[:: finite.size // 4096 | 1]) if finite.size else 0
    return np.isclose(found, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _in_fp32() -> contextlib.AbstractContextManager[None]:
    """In fp32, a mistake cannot pass for rounding. NumPy has no kernels to compile first."""
    device = backend.current().device
    return backend.using(backend.choose(device=device, precision="fp32", cpu="numpy"))


def without_fp8() -> contextlib.AbstractContextManager[None]:
    """On a GPU, the run's own kernels, which it must compile anyway. FP8 is left out, since all of
    a tensor's positions share a scale."""
    settings = backend.current()
    if settings.device == "cpu":
        return _in_fp32()
    precision = "bf16" if settings.precision == "fp8" else settings.precision
    return backend.using(dataclasses.replace(settings, precision=precision))


@contextlib.contextmanager
def _predicting(model: nn.Module) -> Iterator[None]:
    with (
        forward_pass.seeded(0),
        no_grad(),
        state_restored(model),
        nn.Evaluating(model),
        np.errstate(all="ignore"),
    ):
        yield


@contextlib.contextmanager
def global_generators_restored() -> Iterator[None]:
    """Those of NumPy and of Python, from which a user's code may draw."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


@contextlib.contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Undo what `forward` does to the model's attributes, lists, dicts, generators, and tensors
    other than its weights."""
    held = [vars(x) if isinstance(x, nn.Module) else x for _, x in nn.walk(model)]
    containers = [(x, copy.copy(x)) for x in held if type(x) in (list, dict)]
    generators = [(x, x.bit_generator.state) for _, x in model.named(np.random.Generator)]
    arrays = [(x, x.array) for _, x in model.named(Tensor) if not isinstance(x, nn.Parameter)]
    try:
        backend.sync()
        for x, array in arrays:
            x.array = array.copy()
        with global_generators_restored():
            yield
    finally:
        for container, contents in containers:
            if isinstance(container, list):
                container[:] = contents
            else:
                for key in container.keys() - contents.keys():
                    del container[key]
                container.update(contents)
        for generator, state in generators:
            generator.bit_generator.state = state
        for x, array in arrays:
            x.array = array


@contextlib.contextmanager
def weights_disturbed(model: nn.Module) -> Iterator[None]:
    """Add noise to faint weights. A branch whose gate starts at zero would otherwise go wrong only
    once it is trained. Trained weights stay as they are, or rounding errors would swell."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(100_003, np.float32)  # repeated, which is quicker than more
    # The lock keeps other threads from computing with the disturbed weights.
    with backend.lock, contextlib.ExitStack() as undo:
        for weight in filter(_is_faint, model.parameters()):
            values = backend.to_numpy(weight.array)
            undo.callback(backend.write, weight.array, values)
            undo.callback(setattr, weight, "half_copy", weight.half_copy)
            weight.half_copy = None
            shifted = np.resize(np.roll(noise, rng.integers(len(noise))), weight.shape)
            backend.write(weight.array, values + _noise_std(weight) * shifted)
        yield


def _noise_std(weight: nn.Parameter) -> float:
    return 0.25 / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 0.25


def _is_faint(weight: nn.Parameter) -> bool:
    """Whether its values are small, all alike or partly zero. A few thousand of them decide."""
    flat = weight.array.reshape(-1)
    if flat.size == 0:
        return False
    sample = backend.to_numpy(flat[:: flat.size // 4096 | 1])
    if not weight.requires_grad:  # it may be a mask, whose zeros are there to stay
        return not sample.any() and not weight.numpy().any()
    least_std = _noise_std(weight) if weight.ndim > 1 else 0.01
    return sample.std() < least_std or not sample.all()


# ---- Remembering the answers ----

# By a model's id, for as long as it lives: its fingerprint, and the answers that hold with that.
_known: dict[int, tuple[list[object], dict[object, str]]] = {}


def _ask(model: nn.Module, trial: Trial, vocab: int, length: int, situation: str) -> str:
    current = fingerprint(nn.walk(model))
    if id(model) not in _known:
        weakref.finalize(model, _known.pop, id(model)).atexit = False
    if id(model) not in _known or _known[id(model)][0] != current:
        _known[id(model)] = current, {}
    answers = _known[id(model)][1]
    question = trial, length
    if question not in answers:
        answers[question] = _run(model, trial, vocab, length, situation)
    return answers[question]


def fingerprint(contents: list[tuple[str, object]]) -> list[object]:
    """What decides how a model computes, except its tensors' values and its mode: the attributes
    of its modules, as `nn.walk` lists them, and of their classes. It does not keep the model alive.
    """
    kinds = dict.fromkeys(type(x) for _, x in contents if isinstance(x, nn.Module))
    classes = dict.fromkeys(base for kind in kinds for base in kind.__mro__[:-1])
    everything = contents + nn.walk([dict(vars(kind)) for kind in classes])
    return [(name, _summary(x)) for name, x in everything if name.rpartition(".")[2] != "training"]


def _summary(value: object) -> object:
    """Every sampling call waits for this, so the commonest values are spared `repr`."""
    if value is None or type(value) in (int, str):
        return value
    if type(value) is types.FunctionType:
        return weakref.ref(value)
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, nn.Module):
        return id(value), id(type(value))
    if isinstance(value, trees.CONTAINERS):  # the walk goes on to its items
        return len(value)
    return repr(value)
