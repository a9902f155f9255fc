"""All of a model's trained parameters, side by side in one array.

Their gradients lie likewise in a second array. The gradient's norm is then one sum, the ranks add
their gradients in one message, and an update can be one pass over memory, whatever the model.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from xtrain import backend
from xtrain.autograd import start_gradient
from xtrain.backend import writes
from xtrain.backend.types import HALVES, Array, CaptureError, Destination, round_up
from xtrain.errors import XtrainError
from xtrain.nn import Parameter

ALIGNMENT = 128  # elements, so that even a 16-bit copy starts on the 256 bytes that cuBLAS likes


class FlatParameters:
    """Moves the parameters into `weights`, in the order given. Each becomes a view of its part."""

    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self.parameters = parameters
        self.index = {name: i for i, name in enumerate(parameters)}
        sizes = [round_up(p.numel(), ALIGNMENT) for p in parameters.values()]
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self.spans = {name: slice(*pair) for name, pair in zip(parameters, bounds, strict=True)}
        self.weights = backend.full((sum(sizes),), 0)
        self.message = backend.full((sum(sizes) + len(sizes),), 0)  # see `sum_over_ranks`
        self.grads, self.flags = self.message[: sum(sizes)], self.message[sum(sizes) :]
        for name, p in parameters.items():
            p.array = backend.deposit(p.array, Destination(self.view(self.weights, name)))
            p.grad_buffer = self.view(self.grads, name)
            p.grad = p.half_copy = None
        self._weight_views = {name: p.array for name, p in parameters.items()}
        self._reached_by_a_rank: set[str] = set()

        # In mixed precision, matmuls read a 16-bit copy of the float32 master weights.
        self.half_weights = None
        if backend.current().dtype in HALVES:
            self.half_weights = backend.cast(self.weights, backend.current().dtype)
            for name, p in parameters.items():
                p.half_copy = self.view(self.half_weights, name)
        backend.trim()  # give back the memory that the parameters had before

    def view(self, flat: Array, name: str) -> Array:
        """One parameter's part of a flat array, in its shape."""
        parameter = self.parameters[name]
        return flat[self.spans[name]][: parameter.numel()].reshape(parameter.shape)

    def span(self, names: Sequence[str]) -> slice:
        """The part of a flat array that covers these neighbouring parameters."""
        if not names:
            return slice(0)
        return slice(self.spans[names[0]].start, self.spans[names[-1]].stop)

    def positions(self, names: Sequence[str]) -> slice:
        """The same, in an array with one number for each parameter."""
        return slice(self.index[names[0]], self.index[names[-1]] + 1)

    def gather_grads(self) -> Array:
        """`grads`, once every parameter's gradient is known to be in it."""
        for name, p in self.parameters.items():
            if p.array is not self._weight_views[name]:
                raise XtrainError(
                    f"{name} has left this optimizer: another optimizer was made for it, or its "
                    "`data` was replaced. Keep to one optimizer, and change values with `assign`"
                )
            if not p.requires_grad:
                raise XtrainError(f"{name} was frozen too late: do that before making an optimizer")
            if p.grad is not None and p.grad.array is not p.grad_buffer:  # it was set by hand
                given, buffer = p.grad, start_gradient(p)
                backend.deposit(given.array, Destination(buffer))
        for names in self.unreached():  # an earlier step's gradient must not count in the norm
            for name in names:
                start_gradient(self.parameters[name])  # whoever has kept that one gets a copy
                self.parameters[name].grad = None
            backend.deposit(0.0, Destination(self.grads[self.span(names)]))
        return self.grads

    def unreached(self) -> list[list[str]]:
        """The unused parameters, which backward did not reach, as runs of neighbours."""
        runs = itertools.groupby(self.parameters, lambda name: self.parameters[name].grad is None)
        return [list(names) for is_unreached, names in runs if is_unreached]

    # ---- A first reading can stop here ----

    def count_as_reached(self, names: Iterable[str]) -> None:
        for name in names:
            if self.parameters[name].grad is None:
                start_gradient(self.parameters[name])

    def sum_over_ranks(self, all_reduce: Callable[[Array], None]) -> None:
        """Add up the ranks' gradients. All must update a parameter if any has reached it, so after
        the gradients the message has a flag for each parameter."""
        self.gather_grads()
        flags = backend.deposit(1.0, Destination(self.flags))
        unreached = self.unreached()
        for names in unreached:
            backend.deposit(0.0, Destination(flags[self.positions(names)]))
        all_reduce(self.message)
        if unreached:
            with contextlib.suppress(CaptureError):  # a captured step does as the one before it
                sums = backend.to_numpy(flags)
                self._reached_by_a_rank = {name for name, i in self.index.items() if sums[i]}
            self.count_as_reached(self._reached_by_a_rank)

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        """Backward and `.data` write without announcing it, so fusion distrusts these arrays.
        During an update nothing does, and ops on them may be lazy."""
        noted = [
            (x, table)
            for x in (self.weights, self.grads)
            for table in (writes.gradients, writes.handed_out)
            if table.pop(id(writes.memory_of(x)), None) is not None
        ]
        try:
            yield
        finally:
            for x, table in noted:
                writes.announce(x)  # a lazy op that is still alive runs now
                writes.note(x, table)
