"""What a model can do, found by running it.

Packing and the KV cache are right only for some models. No signature says which, and the wrong
logits would look plausible. So each question here runs the model on a few random ids, in a plain
way and in the optimised way, and the two must agree. The answer is an obstacle: a clause that says
what went wrong, or "" if nothing did.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from xtrain import backend, forward_pass, nn, trees
from xtrain.autograd import no_grad
from xtrain.forward_pass import Batch, ForwardPass
from xtrain.models.cache import FromTheStart, KVCache
from xtrain.nn.parameter import copy_of
from xtrain.tensor import Tensor, tensor
from xtrain.user_model.interface import logits_with_cache

# From a model and ids (ROWS, T) to the logits (N, V) that are expected, and those that it gave.
Trial = Callable[[nn.Module, np.ndarray], tuple[np.ndarray, np.ndarray]]

ROWS = 7  # seldom a number of heads, so rows that are mistaken for heads do not broadcast
TOLERANCE = 1e-3  # of a logit plus a typical one. Rounding in float32 stays well below it


# ---- The questions ----


def packing_obstacle(model: nn.Module, vocab: int, context: int) -> str:
    """An example must give the same logits after another as it does alone. A model that mixes
    positions outside attention, or counts them itself, does not."""
    code = [x for _, x in nn.walk(model) if callable(x)]  # modules and functions
    is_ours = all(str(getattr(x, "__module__", "")).startswith("xtrain.") for x in code)
    length = min(context, 64 if is_ours else 512)  # a user's layer may reach far back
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


# ---- Running a trial ----


def _run(model: nn.Module, trial: Trial, vocab: int, length: int, situation: str) -> str:
    ids = np.random.default_rng(0).integers(0, vocab, (ROWS, length))
    # In fp32, a mistake cannot pass for rounding. NumPy has no kernels to compile first.
    fp32 = backend.choose(device=backend.current().device, precision="fp32", cpu="numpy")
    with (
        backend.lock,  # so that no other thread computes with the disturbed weights
        backend.using(fp32),
        forward_pass.seeded(0),
        no_grad(),
        _state_restored(model),
        _weights_disturbed(model),
        nn.Evaluating(model),
        np.errstate(all="ignore"),
    ):
        try:
            expected, found = trial(model, ids)
            if _agree(expected[:, :vocab], found[:, :vocab]):
                return ""
        except Exception as error:  # if the plain way fails too, the caller will soon see how
            return f"the model fails {situation} ({type(error).__name__}: {error})"
    return f"the model gives other logits {situation}"


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    typical = np.median(np.abs(expected[np.isfinite(expected)]))  # -inf may rule a token out
    return np.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE * typical)


@contextlib.contextmanager
def _state_restored(model: nn.Module) -> Iterator[None]:
    """Undo what `forward` does to the model's attributes, lists, dicts and buffers."""
    held = [vars(x) if isinstance(x, nn.Module) else x for _, x in nn.walk(model)]
    containers = [(x, copy.copy(x)) for x in held if type(x) in (list, dict)]
    buffers = [(x, x.array, copy_of(x)) for _, x in model.named_buffers()]
    try:
        yield
    finally:
        for container, contents in containers:
            if isinstance(container, list):
                container[:] = contents
            else:
                for key in container.keys() - contents.keys():
                    del container[key]
                container.update(contents)
        for buffer, array, values in buffers:
            buffer.array = array
            buffer.assign(Tensor(values))


@contextlib.contextmanager
def _weights_disturbed(model: nn.Module) -> Iterator[None]:
    """Add noise to faint weights. A branch whose gate starts at zero would otherwise go wrong only
    once it is trained. Trained weights stay as they are, or rounding errors would swell."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(100_003, np.float32)  # repeated, which is quicker than more
    with contextlib.ExitStack() as undo:
        for weight in filter(_is_faint, model.parameters()):
            values = backend.to_numpy(weight.array)
            undo.callback(backend.write, weight.array, values)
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
    current = fingerprint(model)
    if id(model) not in _known:
        weakref.finalize(model, _known.pop, id(model)).atexit = False
    if id(model) not in _known or _known[id(model)][0] != current:
        _known[id(model)] = current, {}
    answers = _known[id(model)][1]
    question = trial, length
    if question not in answers:
        answers[question] = _run(model, trial, vocab, length, situation)
    return answers[question]


def fingerprint(model: nn.Module) -> list[object]:
    """What decides how a model computes, except its tensors' values and its mode: the attributes
    of its modules and of their classes. The result does not keep the model alive."""
    classes = dict.fromkeys(kind for x in model.modules() for kind in type(x).__mro__[:-1])
    everything = nn.walk([model, *(dict(vars(kind)) for kind in classes)])
    return [(name, _summary(x)) for name, x in everything if not name.endswith(".training")]


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, nn.Module):
        return id(value), id(type(value))
    if isinstance(value, trees.CONTAINERS):  # the walk goes on to its items
        return len(value)
    return repr(value)
