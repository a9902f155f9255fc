"""An optimizer's lazy results, computed by one kernel that writes them in place."""

import functools
from collections.abc import Sequence

import numpy as np

from xtrain import backend
from xtrain.backend import writes
from xtrain.backend.program import Program, prune
from xtrain.backend.settings import primitives
from xtrain.backend.types import Array, Shape
from xtrain.fusion import rules
from xtrain.fusion.chain import Chain, ChainedOp
from xtrain.fusion.lazy import Input, LazyOp, evaluate, lazy_op
from xtrain.optim.assign import Pairs, apart_from, read
from xtrain.tensor import Tensor


def assign(pairs: Pairs, blocked: Array) -> bool | None:
    """The lazy values that have the first one's shape share the kernel. The rest are copied."""
    fused: list[tuple[Array, LazyOp]] = []
    others = []
    for target, x in pairs:
        op = lazy_op(x, ChainedOp)
        if op and _is_pointwise(op) and (not fused or op.shape == fused[0][1].shape):
            fused.append((target, op))
        else:
            others.append((target, x))
    if not fused:
        return None
    targets = [target for target, _ in pairs]
    copied = read(others, targets)
    # Reading the others may have run some of these, which are then inputs of the kernel.
    _write(fused, targets, blocked)
    for target, values in copied:
        backend.elementwise(lambda x: x, values, out=target, unless=blocked)
    return True


def _is_pointwise(op: LazyOp | None) -> bool:
    if op is None or op.operation is None or op.is_view:
        return False
    return not op.operation.along_rows and op.operation is not rules.DROPOUT


class _Several(Chain):
    """One program for several pointwise ops of one shape."""

    def __init__(self, roots: Sequence[LazyOp]) -> None:
        self.roots = roots
        super().__init__(roots[0], along_rows=False)

    def add_root(self) -> int:
        self.results = [self.step_of(op) for op in self.roots]
        return self.results[0]

    def joins(self, x: Input) -> bool:
        return _is_pointwise(lazy_op(x)) and x.shape == self.root.shape


def _write(pairs: list[tuple[Array, LazyOp]], targets: list[Array], blocked: Array) -> None:
    outs = tuple(y for y, _ in pairs)
    program, inputs = _program([op for _, op in pairs])
    # An element may be replaced by its own result, but any other view of a target is copied.
    args = [x.array if any(x.array is y for y in outs) else apart_from(x, targets) for x in inputs]
    # The write is about to be announced, which would run these ops, and those behind them. So each
    # lets go of its inputs, and keeps only a way to compute its value if somebody else asks first.
    for (_, op), n in zip(pairs, program.results, strict=True):
        if op.result is None and any(other is op and y.dtype == op.dtype for y, other in pairs):
            op.__class__, op.inputs, op.operation = LazyOp, [], None
            op.reference = functools.partial(_alone, program, n, args, op.shape, op.dtype)
    with writes.asynchronous.using(True):  # so the next rule's Python runs beside this kernel
        backend.elementwise(program, *args, out=outs, unless=blocked)
    for y, op in pairs:
        if op.result is None and y.dtype == op.dtype:
            op.set_result(Tensor(y))


def _program(roots: list[LazyOp]) -> tuple[Program, list[Tensor]]:
    """The program and its inputs. Those that are lazy scalars take one launch for them all."""
    chain = _Several(roots)
    scalars = [x for x in chain.inputs.values() if _is_pointwise(lazy_op(x)) and not x.shape]
    if scalars:
        _compute(scalars)
    return Program(chain.steps, chain.results), [evaluate(x) for x in chain.inputs.values()]


def _compute(ops: list[LazyOp]) -> None:
    """Into new arrays. No write is announced, since nobody can be waiting to read those."""
    program, inputs = _program(ops)
    outs = tuple(backend.empty((), op.dtype) for op in ops)
    with backend.lock:
        primitives().apply_formula(program, [x.array for x in inputs], outs, None)
    for op, y in zip(ops, outs, strict=True):
        op.set_result(Tensor(y))


def _alone(program: Program, n: int, args: list[Array], shape: Shape, dtype: np.dtype) -> Tensor:
    by_step = dict(zip(program.inputs, args, strict=True))
    pruned, given = prune(program, (n,), frozenset(by_step))
    out = backend.empty(shape, dtype)
    return Tensor(backend.elementwise(pruned, *[by_step[m] for m in given], out=out))
