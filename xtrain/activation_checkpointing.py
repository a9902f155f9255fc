"""Less memory for more time: a module keeps only its inputs, and runs again in backward.

The first pass makes its tape as ever, and the ops then let go of the arrays that they saved. When
backward reaches one of them, a second pass makes the same ops again, which hand their arrays over.
Gradients flow along the first tape alone, so whatever else the module gave out, such as an
`extra_loss`, counts once.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from xtrain import autograd, backend, nn
from xtrain.autograd import Op
from xtrain.backend import writes
from xtrain.errors import XtrainError
from xtrain.models import extra_loss
from xtrain.ops import randomness
from xtrain.tensor import Tensor
from xtrain.user_model import packing

AnyModule = TypeVar("AnyModule", bound=nn.Module)
# The variables that a pass depends on, besides its own arguments and attributes.
_SURROUNDINGS = [
    (autograd, "recording"), (randomness, "_noise"), (randomness, "seeds"), (extra_loss, "piece"),
    (packing.packed, "__dict__"),
]  # fmt: skip


def recompute(module: AnyModule) -> AnyModule:
    """From now on this module works its activations out again in backward. Returns the module."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"recompute takes a module, not a {type(module).__name__}")
    if not isinstance(module.forward, _Forward):
        vars(module)["forward"] = _Forward(module)
    return module


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """What `compute.recompute` takes: the outermost modules that stand in a list or a sequence."""
    blocks: list[nn.Module] = []
    inside: set[int] = set()
    for holder in module.modules():  # each comes before those inside it
        if id(holder) not in inside:
            in_turn = isinstance(holder, nn.Sequential)
            lists = [x for x in vars(holder).values() if in_turn or isinstance(x, list | tuple)]
            for block in _found(lists, nn.Module):
                blocks.append(block)
                inside.update(map(id, block.modules()))
    return blocks


class _Forward:
    """Stands in the place of a module's `forward`."""

    running = False  # one inside another has nothing to add

    def __init__(self, module: nn.Module) -> None:
        self.module, self.__wrapped__ = module, module.forward
        self.verified = False  # whether its two passes have been seen to agree

    def __call__(self, *args: Any, **options: Any) -> Any:
        if _Forward.running or not autograd.recording:
            return self.__wrapped__(*args, **options)
        _settle()
        call = _Call(self, args, options)
        result, ops = self.run(args, options)
        call.take_arrays_from(ops, result)
        return result

    def run(self, args: Any, options: Any) -> tuple[Any, list[Op]]:
        """The result, and the ops that saved arrays on the way to it."""
        first, _Forward.running = next(autograd.numbers), True
        try:
            result = self.__wrapped__(*args, **options)
            _settle()
        finally:
            _Forward.running = False
        made = [x for number, x in writes.readers.items() if number > first and isinstance(x, Op)]
        return result, [op for op in made if _saved(op)]


class _Call:
    """One call of a module, and how everything stood at its start."""

    def __init__(self, forward: _Forward, args: Any, options: Any) -> None:
        self.forward, self.arguments = forward, _copied((args, options))
        self.settings = backend.current()
        self.surroundings = [copy.copy(getattr(home, name)) for home, name in _SURROUNDINGS]
        modules = forward.module.modules()
        tensors = _found([self.arguments, *map(vars, modules)], Tensor)
        self.owners = list({id(x): x for x in [*modules, *tensors]}.values())
        self.attributes = [_copied(vars(owner)) for owner in self.owners]
        writes.readers[next(autograd.numbers)] = self

    def _before_write(self, memory: Any) -> None:
        """So the second pass reads a buffer's old values, and updates a copy that nobody keeps."""
        if memory is not None:
            self.attributes = writes.spared(self.attributes, memory)

    def take_arrays_from(self, ops: list[Op], result: Any) -> None:
        self.ops, self.outline = [weakref.ref(op) for op in ops], _outline(ops)
        self.checksums = None if self.forward.verified else _checksums(result)
        for op in ops:
            vars(op).update(dict.fromkeys(_saved(op)))
            vars(op)["backward"] = functools.partial(self.backward, weakref.ref(op))

    def backward(self, reached: Any, *grads: Any) -> Any:
        with self.as_it_stood():
            result, twins = self.forward.run(*self.arguments)
        other_values = self.checksums is not None and self.checksums != _checksums(result)
        if other_values or _outline(twins) != self.outline:
            raise XtrainError(
                f"{type(self.forward.module).__name__} cannot be recomputed: its second pass "
                "differs from its first. It may draw random numbers of its own, or read "
                "something outside it that has changed"
            )
        self.forward.verified = True
        for reference, twin in zip(self.ops, twins, strict=True):
            if (op := reference()) is not None:
                vars(op).update(_saved(twin))
                del op.backward
        del result, twins, twin  # or they would keep what each op frees as backward passes it
        return reached().backward(*grads)

    @contextlib.contextmanager
    def as_it_stood(self) -> Iterator[None]:
        places = [*_SURROUNDINGS, (writes, "ops_running"), *[(x, "__dict__") for x in self.owners]]
        then = [*self.surroundings, 0, *self.attributes]
        now = [getattr(home, name) for home, name in places]
        try:
            _put(places, then)
            with backend.use(self.settings):  # as it ends, this also waits for queued kernels
                yield
        finally:
            _put(places, now)


def _put(places: list[tuple[Any, str]], values: list[Any]) -> None:
    for (home, name), value in zip(places, values, strict=True):
        setattr(home, name, value)


def _settle() -> None:
    """Run every op that waits, so that both passes are fused alike."""
    for reader in list(writes.readers.values())[::-1]:
        if not isinstance(reader, Op):
            reader._before_write(None)


def _saved(op: Op) -> dict[str, Any]:
    tape = ("_edges", "_grads")
    return {name: x for name, x in vars(op).items() if name not in tape and _arrays(x)}


def _arrays(value: Any) -> list[Any]:
    return [x for x in _found(value, object) if hasattr(x, "strides") and x.shape]


def _outline(ops: list[Op]) -> list[Any]:
    return [(type(op), [x.shape for x in _arrays(_saved(op))]) for op in ops]


def _checksums(result: Any) -> list[bytes]:
    """To read them is to wait for the device, so only a module's first call is checked."""
    arrays = [x.array for x in _found(result, Tensor) if x.requires_grad]
    sums = [backend.reduce("squares", x, tuple(range(x.ndim))) for x in arrays]
    return [backend.to_numpy(x).tobytes() for x in sums]


def _found(value: Any, kind: type) -> list[Any]:
    """Everything of this kind in nested lists, tuples and dicts."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [x for item in items for x in _found(item, kind)]
    return [value] if isinstance(value, kind) else []


def _copied(value: Any) -> Any:
    """New lists and dicts, which a pass may change in place, around the same things."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
