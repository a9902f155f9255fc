"""What outlives a call: a model's captured step, the result of its trial, and a chat's cache."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xtrain import backend, nn
from xtrain.generate import trial
from xtrain.generate.steps import Cached
from xtrain.tensor import Tensor


@dataclass
class KeptCache:
    """Give one as `cache=` to call after call, and only what a prompt adds to the last call's text
    is read. It holds keys and values, so take a new one once the weights have changed."""

    step: Cached | None = None
    made_for: Any = None

    @contextlib.contextmanager
    def borrow(self, model: nn.Module, now: "About", rows: int, slots: int) -> Iterator[Cached]:
        """Meanwhile it is empty, so two unfinished calls never share a step."""
        wanted, step, self.step = (now, rows, slots), self.step, None
        if step is None or wanted != self.made_for:
            del step  # its memory is free for the next
            step = Cached(model, rows, slots)
        with contextlib.suppress(GeneratorExit):  # a stop string ended the call, and all is well
            yield step
        self.step, self.made_for = step, wanted


class About:
    """A model as it now is, but for its tensors' values: a replay reads those where they lie."""

    def __init__(self, description: list[Any]) -> None:
        self.description, self.last_call = description, KeptCache()
        self.passed: bool | None = None
        self.zeros: list[int] = []  # the parameters that were all zero when it passed


_models: dict[int, About] = {}  # by id, and for as long as the model lives


def about(model: nn.Module) -> About:
    description = [backend.current(), *_describe(model, set())]
    if id(model) not in _models:
        weakref.finalize(model, _models.pop, id(model)).atexit = False
    elif _models[id(model)].description == description:
        return _models[id(model)]
    _models[id(model)] = About(description)
    return _models[id(model)]


def _describe(value: Any, seen: set[int]) -> Iterator[Any]:
    """What a capture bakes in: where tensors lie, and the attributes of modules and classes."""
    if isinstance(value, Tensor):
        yield value.shape, value.dtype
        if backend.current().graph:
            yield [(x.ptr, x.strides) for x in (value.array, value.half_copy) if hasattr(x, "ptr")]
    elif not isinstance(value, nn.Module | type | dict | list | tuple):
        yield repr(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, nn.Module):
            for kind in type(value).__mro__[:-1]:
                yield id(kind)
                yield from _describe(kind, seen)
        children = dict(vars(value)) if isinstance(value, nn.Module | type) else value
        for key, child in (
            dict.items(children) if isinstance(children, dict) else enumerate(children)
        ):
            if key != "training":  # sampling sets that itself
                yield hash(key)
                yield from _describe(child, seen)
    else:
        yield id(value)


def passes_trial(model: nn.Module, vocab: int, context: int) -> bool:
    known = about(model)
    if known.passed is None or trial.could_hide_a_mistake(model, known.zeros) != known.zeros:
        known.passed = trial.passes(model, vocab, context)
        known.zeros = trial.could_hide_a_mistake(model) if known.passed else []
    return known.passed
