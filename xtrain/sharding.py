"""A sharded optimizer (ZeRO-1; Rajbhandari et al., 2020): each rank updates a part of the weights,
and keeps the optimizer's state for that part alone.

An all-reduce is a reduce-scatter, which leaves each rank with the sum of one part, and then an
all-gather, which hands the parts round. Here the update comes between the two, so the second half
carries new weights in the place of gradients, and no more is sent than before.
"""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from xtrain import backend, nn
from xtrain.backend.types import Array, Destination, Shape
from xtrain.forward_pass import ForwardPass, Generator
from xtrain.optim import BY_NAME, Optimizer
from xtrain.optim.buckets import Bucket
from xtrain.optim.flat import FlatParameters
from xtrain.optim.shards import Shards
from xtrain.parallel import World
from xtrain.tensor import tensor

T = TypeVar("T")
WORTHWHILE = 1_000_000  # trained weights. With fewer, the added messages cost more than they save
GRAIN = 8  # elements. A vector is cut at multiples of it, so that kernels can load 16 bytes at once


class RankShards(Shards):
    """Every bucket is cut into one part for each rank, so all get some of each kind of work."""

    def __init__(self, flat: FlatParameters, world: World, by: str) -> None:
        self.flat, self.world, self.by = flat, world, by
        self.cuts: list[list[slice]] = []  # for each bucket, each rank's part of the flat arrays

    def share_out(self, buckets: Sequence[Bucket]) -> None:
        loads = [0] * self.world.size  # the elements that each rank has beyond an equal share
        self.cuts = []
        # The small rows come last, and even out what the large ones have left uneven.
        for bucket in sorted(buckets, key=lambda bucket: -math.prod(bucket.row_shape)):
            rows = deal(bucket, loads)
            bucket.own_rows = rows[self.world.rank]
            self.cuts.append([bucket.span(of_a_rank) for of_a_rank in rows])

    def sum_over_ranks(self, x: Array) -> None:
        """`train_step`'s `all_reduce`. Of the gradient, a rank needs only its own parts' sums."""
        if x is self.flat.message:
            self.world.reduce_scatter(self.flat.grads, self.cuts, self.by)
            x = self.flat.flags
        self.world.all_reduce(x, self.by)

    def sum_of_squares(self) -> Array:
        """Clipping needs the whole gradient's norm, which no rank could compute alone."""
        squares = backend.full((), 0)
        for span in _joined([parts[self.world.rank] for parts in self.cuts]):
            backend.reduce("squares", self.flat.grads[span], (0,), Destination(squares, add=True))
        self.world.all_reduce(squares, self.by)
        return squares

    def gather_weights(self) -> None:
        flat = self.flat
        self.world.all_gather(flat.weights, self.cuts, self.by)
        if flat.half_weights is not None:
            backend.deposit(flat.weights, Destination(flat.half_weights))
        for parameter in flat.parameters.values():
            parameter.grad = None  # only parts of it were summed, so nobody must read it

    def gather(self, value: T) -> list[T]:
        return self.world.gather(value)


def deal(bucket: Bucket, loads: list[int]) -> list[range]:
    """Each rank's rows. A row is a whole matrix for Muon, and one element for AdamW.

    Each row that is left over goes to the rank with the least of `loads`, and is added to that.
    """
    grain = GRAIN if bucket.layout == "flat" else 1
    each, left_over = divmod(len(bucket.rows) // grain, len(loads))
    counts = [each * grain] * len(loads)
    for _ in range(left_over):
        rank = loads.index(min(loads))
        counts[rank] += grain
        loads[rank] += grain * math.prod(bucket.row_shape)
    bounds = itertools.accumulate(counts, initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def _joined(spans: list[slice]) -> list[slice]:
    """Neighbours become one, so a single rank adds in the same order as without sharding."""
    joined: list[slice] = []
    for span in sorted(spans, key=lambda span: span.start):
        if span.start == span.stop:
            continue
        if joined and joined[-1].stop == span.start:
            joined[-1] = slice(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined


# ---- Whether a user's optimizer can be sharded ----


def obstacle(optimizer: Optimizer) -> str:
    """Why its result would depend on the shards, or ""."""
    kinds = dict.fromkeys([type(optimizer), *(x.optimizer_class for _, x in optimizer.buckets)])
    plain = Optimizer(nn.Module())
    for kind in kinds:
        if kind in BY_NAME.values():
            continue
        owner, name = optimizer.optimizer_of(kind), kind.__name__
        for method in "step", "update", "state_dict", "load_state_dict":
            if getattr(kind, method) is not getattr(Optimizer, method):
                return f"{name} has its own `{method}`, and only a `rule` can be shared out"
        for key, value in vars(owner).items():
            if key not in vars(plain) and not isinstance(value, float | int | str | tuple | None):
                return f"{name} keeps `{key}` outside the state that `init_state` makes"
        if any(_depends_on_others(owner, shape) for shape in _shapes_to_try(optimizer, kind)):
            return f"{name}'s rule draws random numbers, or lets one weight affect another's update"
    return ""


def _shapes_to_try(optimizer: Optimizer, kind: type[Optimizer]) -> list[Shape]:
    """The smallest for each number of axes, since a rule may treat matrices and vectors apart."""
    names = [name for name in optimizer.parameters if optimizer.treatment(name)[0] is kind]
    shapes = sorted((optimizer.parameters[name].shape for name in names), key=math.prod)
    return list({len(shape): shape for shape in reversed(shapes)}.values())


def _depends_on_others(optimizer: Optimizer, shape: Shape) -> bool:
    """Update a made-up parameter alone, and again beside another with a larger, steady gradient."""
    start, *grads = np.random.default_rng(0).normal(0, 0.02, (4, *shape)).astype(np.float32)
    random = Generator(np.random.SeedSequence(0))

    def change(has_neighbour: bool) -> np.ndarray:
        model = nn.Module()
        if has_neighbour:
            model.neighbour = nn.Parameter(10 * start)
        model.weight = weight = nn.Parameter(start)
        trial = copy.copy(optimizer)
        vars(trial)["for_the_rest"] = None
        Optimizer.__init__(trial, model, replace(optimizer.config, groups=(), clip=0, lr=0.01))
        for grad in grads:
            for parameter in model.parameters():
                parameter.grad = tensor(grad if parameter is weight else 100 * start)
            trial.step()
        return weight.numpy() - start

    with ForwardPass(random=random):
        alone, beside = change(has_neighbour=False), change(has_neighbour=True)
    rounding = 1e-3 if backend.current().precision == "fp32" else 5e-2
    differs = np.linalg.norm(beside - alone) > rounding * np.linalg.norm(alone)
    return bool(differs) or random.draws + random.dropouts > 0
