"""Activation checkpointing: a module keeps only its inputs, and runs again in backward.

The first pass records its tape as usual, and the ops then drop the arrays that they saved. When
backward reaches one of them, a second pass makes the same ops again, which hand their arrays over.
Gradients flow along the first tape alone, so whatever else the module produced, such as an
`extra_loss`, counts once.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from xtrain import autograd, backend, forward_pass, nn, trees
from xtrain.autograd import Op
from xtrain.backend import writes
from xtrain.backend.types import Array, is_array
from xtrain.errors import XtrainError
from xtrain.tensor import Tensor

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def recompute(module: AnyModule) -> AnyModule:
    """Make a module recompute its activations in backward, and return the module."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"recompute takes a module, not a {type(module).__name__}")
    if not isinstance(module.forward, _CheckpointedForward):
        vars(module)["forward"] = _CheckpointedForward(module)
    return module


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """What `compute.recompute` takes: the outermost modules in a list or a `ModuleList`."""
    blocks: list[nn.Module] = []
    inside: set[int] = set()
    for holder in module.modules():  # each comes before those inside it
        if id(holder) not in inside:
            values = list(vars(holder).values())
            if not isinstance(holder, nn.ModuleList):
                values = [x for x in values if isinstance(x, list | tuple)]
            for block in trees.leaves(values):
                if isinstance(block, nn.Module) and type(block) is not nn.ModuleList:
                    blocks.append(block)
                    inside.update(map(id, block.modules()))
    return blocks


class _CheckpointedForward:
    """Stands in the place of a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__ = module.forward  # `inspect.signature` follows this name
        self.verified = False  # whether its two passes have been seen to agree

    def __call__(self, *args: Any, **options: Any) -> Any:
        is_nested = autograd.new_ops.get() is not None  # and so has nothing to add
        if is_nested or not autograd.grad_enabled.get():
            return self.__wrapped__(*args, **options)
        with backend.lock:
            writes.flush()  # so that both passes are fused alike
            call = _Call(self, args, options)
            result, ops = self.run(args, options)
            call.drop_activations(ops, result)
        return result

    def run(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, list[Op]]:
        """The result, and the ops that saved arrays on the way to it."""
        made: list[weakref.ref[Op]] = []
        with autograd.new_ops.using(made):
            result = self.__wrapped__(*args, **options)
            writes.flush()
        ops = [reference() for reference in made]
        return result, [op for op in ops if op is not None and _saved(op)]


class _Call:
    """One call of a module, and the state that it started from."""

    def __init__(
        self, forward: _CheckpointedForward, args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self.forward = forward
        self.arguments = _copied((args, options))
        self.context = contextvars.copy_context()
        self.settings = backend.current()
        self.forward_pass = forward_pass.current().snapshot()
        held = [*trees.leaves(self.arguments), *(x for _, x in nn.walk(forward.module))]
        self.owners = list({id(x): x for x in held if isinstance(x, nn.Module | Tensor)}.values())
        self.attributes = [_copied(vars(owner)) for owner in self.owners]
        writes.watch(self)

    def watched_memory(self) -> list[writes.Memory]:
        return writes.memory_in(self.attributes)

    def before_write(self, memory: writes.Memory) -> None:
        """So the second pass reads a buffer's old values, and updates a copy that nobody keeps."""
        self.attributes = writes.with_copies(self.attributes, memory)

    def drop_activations(self, ops: list[Op], result: object) -> None:
        self.ops = [weakref.ref(op) for op in ops]
        self.outline = _outline(ops)
        self.checksums = None if self.forward.verified else _checksums(result)
        for op in ops:
            vars(op).update(dict.fromkeys(_saved(op)))
            vars(op)["backward"] = functools.partial(self.backward, weakref.ref(op))

    def backward(self, reached: weakref.ref[Op], *grads: Array) -> Any:
        """Stands in for the `backward` of each op of the first pass, until one is reached."""
        checksums, repeats = self.context.run(self._run_again)
        if checksums != self.checksums or _outline(repeats) != self.outline:
            raise XtrainError(
                f"{type(self.forward.module).__name__} cannot be recomputed: its second pass "
                "differs from its first. It may draw random numbers of its own, or read "
                "something outside it that has changed"
            )
        self.forward.verified = True
        for reference, repeat in zip(self.ops, repeats, strict=True):
            if (op := reference()) is not None:
                vars(op).update(_saved(repeat))
                del op.backward
        del repeats, repeat  # or they would keep what each op frees as backward passes it
        op = reached()
        assert op is not None  # the tape is calling it
        return op.backward(*grads)

    def _run_again(self) -> tuple[list[bytes] | None, list[Op]]:
        writes.flush()  # an input may have been changed in place since, and be lazy again
        with backend.using(self.settings), self.forward_pass, self._old_attributes():
            result, ops = self.forward.run(*self.arguments)
            return None if self.checksums is None else _checksums(result), ops

    @contextlib.contextmanager
    def _old_attributes(self) -> Iterator[None]:
        present = [vars(owner) for owner in self.owners]
        try:
            for owner, attributes in zip(self.owners, self.attributes, strict=True):
                owner.__dict__ = attributes
            yield
        finally:
            for owner, attributes in zip(self.owners, present, strict=True):
                owner.__dict__ = attributes


def _saved(op: Op) -> dict[str, Any]:
    """The op's attributes that hold arrays."""
    tape = ("_edges", "_grads")
    return {name: x for name, x in vars(op).items() if name not in tape and _arrays(x)}


def _arrays(tree: object) -> list[Array]:
    return [x for x in trees.leaves(tree) if is_array(x) and x.shape]


def _outline(ops: list[Op]) -> list[object]:
    return [(type(op), [x.shape for x in _arrays(_saved(op))]) for op in ops]


def _checksums(result: object) -> list[bytes]:
    """To read them is to wait for the device, so only a module's first call is checked."""
    arrays = [x.array for x in trees.leaves(result) if isinstance(x, Tensor) and x.requires_grad]
    sums = [backend.reduce("squares", x, tuple(range(x.ndim))) for x in arrays]
    return [backend.to_numpy(x).tobytes() for x in sums]


def _copied(tree: Any) -> Any:
    """New lists and dicts, which a pass may change in place, around the same leaves."""
    return trees.map_leaves(lambda leaf: leaf, tree)
