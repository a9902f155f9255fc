"""An optimizer is a rule: from a weight, its gradient and some state, the new weight and state.

The rule is written in plain tensor ops. This file decides which parameters it is called for, and
with which hyperparameters. `buckets.py` hands it the tensors and stores its results, and fusion
makes one kernel of it.
"""

import copy
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from xtrain import backend, ops
from xtrain.aliases import read_only
from xtrain.backend.types import Array
from xtrain.config import OptimConfig
from xtrain.nn import Module
from xtrain.nn.module import check_shapes
from xtrain.optim import groups as grouping
from xtrain.optim import schedule, stored
from xtrain.optim.buckets import Bucket, RuleLayout, State, what_must_match
from xtrain.optim.formulas import FormulaOptimizer
from xtrain.optim.groups import Group
from xtrain.optim.reach import MissedSteps
from xtrain.optim.roles import hidden_matrices, input_embeddings
from xtrain.optim.shards import Shards
from xtrain.tensor import Tensor

_SHARED = "other parameters share this hyperparameter"


class Hyper(NamedTuple):
    """A rule's hyperparameters. Those that change from step to step are tensors with no axes."""

    lr: Tensor
    weight_decay: Tensor
    momentum: Tensor
    step: Tensor  # which update of this weight it is, counting from 1
    betas: tuple[float, float]
    eps: float


class Treatment(NamedTuple):
    """All that decides how a parameter is updated."""

    optimizer_class: Any  # the subclass of `Optimizer` whose rule it gets
    group: Group
    decays: bool  # unless its group says otherwise


# On a first reading, take `FormulaOptimizer` for `BaseOptimizer`. What it adds serves only the
# subclasses that write their own `update`.
class Optimizer(FormulaOptimizer):
    """A subclass writes `rule`, and `init_state` if it has state."""

    # What `rule` gets as its weight: "each" parameter in turn; many as one "flat" vector, which
    # suits a pointwise rule; or matrices of one shape "stacked" as (count, rows, columns).
    layout: ClassVar[RuleLayout] = "each"
    # With this, the rule is only for hidden matrices, and this optimizer takes everything else.
    for_the_rest: ClassVar[type["Optimizer"] | None] = None

    def init_state(self, weight: Tensor) -> dict[str, Tensor]:
        """What the rule remembers about this weight between steps. Checkpoints keep it."""
        return {}

    def rule(self, weight: Tensor, grad: Tensor, state: State, hyper: Hyper) -> Tensor | None:
        """Put the new state in `state`, and return the new weight. `grad` has been clipped."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `rule`, or `update`")

    def peak_lr(self) -> float:
        """The rule's learning rate when the schedule is at `config.lr`."""
        return self.config.lr

    def __init__(self, model: Module, config: OptimConfig | None = None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"an optimizer takes the model itself, not a {type(model).__name__}")
        config = config or OptimConfig()
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.hidden = hidden_matrices(model)
        self._tables = input_embeddings(model) if self.for_the_rest else []
        groups = grouping.by_parameter(config.groups, trained, config, self.embeddings)

        def place(name: str) -> tuple[Any, ...]:
            """Parameters that are updated alike lie side by side, so that one call takes all."""
            p, group = trained[name], groups.get(name, Group())
            shape = p.shape if name in self.hidden else ()
            return p.ndim < 2, group.number, name not in self.hidden, shape

        super().__init__({name: trained[name] for name in sorted(trained, key=place)}, config)
        self.groups = groups
        self.given_groups: Sequence[Mapping[str, Any]] = ()  # by `set_groups`
        self._known_config = copy.deepcopy(config)  # to notice if somebody changes it
        self._scheduled = schedule.Scheduled(0, config.lr)
        self._missed = MissedSteps(self.flat)  # for parameters that get no gradient in some step
        self._lenders: dict[type, Optimizer] = {}  # other classes, whose rules some groups use
        self._has_loaded = False
        self._make_buckets()

    # ---- The update ----

    def update(self, scale: Array) -> None:
        """Apply the rules. Clipping has chosen `scale`, by which the gradients are multiplied.

        Plain AdamW has two buckets: the matrices, which decay, and the vectors. `rule` is then
        `self.rule`, and the inner loop runs once, over the whole bucket.
        """
        for bucket, treatment in self.buckets:
            rule = self.optimizer_of(treatment.optimizer_class).rule
            scheduled = [Tensor(x) for x in self._table.row(treatment)]  # lr, decay and momentum
            betas = treatment.group.betas or self.config.betas
            eps = self.config.eps if treatment.group.eps is None else treatment.group.eps
            for names, step in self._missed.reached(bucket.names, self.update_number):
                lr, decay, momentum, step = (read_only(x, _SHARED) for x in (*scheduled, step))
                hyper = Hyper(lr, decay, momentum, step, betas, eps)
                with self.undo.paused():  # a bucket needs no undo: it writes nothing if blocked
                    bucket.update(names, rule, scale, hyper, self.blocked)
        backend.sync()

    def run_update(self, scale: Array) -> None:
        self._missed.count(self.blocked)
        if type(self).update is Optimizer.update:
            self.update(scale)
        else:
            self.run_own_update(scale, self.has_rule)

    @property
    def has_rule(self) -> bool:
        """If not, the subclass has an `update` of its own, as `formulas.py` describes."""
        return type(self).rule is not Optimizer.rule or type(self).update is Optimizer.update

    # ---- Hyperparameters ----

    def set_clock(
        self,
        steps: int,
        lr: float,
        momentum: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        """Before a step: how many came before it, and its learning rate. Unless they are given,
        its momentum and weight decay follow from the config."""
        super().set_clock(steps, lr)
        self._scheduled = schedule.Scheduled(steps, lr, momentum, weight_decay)
        self._known_config.lr = self.config.lr
        self.follow_config()

    def follow_config(self) -> None:
        if self.config.lr != self._known_config.lr:
            self._known_config.lr = self.config.lr
            self._scheduled = self._scheduled._replace(lr=self.config.lr)
            backend.write(self.lr, self.config.lr)
        known = self._known_config
        if (self.config.groups, self.config.embedding_lr) != (known.groups, known.embedding_lr):
            self.regroup()
        self._scheduled = self._scheduled._replace(step=self.steps_begun)
        self._table.write(self._numbers_for)
        if not self.has_rule and schedule.changes_more_than_lr(self.config, self._scheduled):
            raise self.needs_rule("follow a schedule for the momentum or the weight decay")

    def _numbers_for(self, treatment: Treatment) -> tuple[float, float, float]:
        """This step's learning rate, weight decay and momentum."""
        group, now = treatment.group, self._scheduled
        peak_lr = group.lr
        if peak_lr is None:
            peak_lr = self.optimizer_of(treatment.optimizer_class).peak_lr()
        lr = now.lr if peak_lr == self.config.lr else now.lr * self.multiple_of(peak_lr)
        weight_decay = 0.0
        if treatment.decays or group.weight_decay is not None:
            weight_decay = schedule.weight_decay(self.config, now, group.weight_decay)
        return lr, weight_decay, schedule.momentum(self.config, now, group.momentum)

    # ---- Which rule each parameter gets ----

    @property
    def embeddings(self) -> list[str]:
        """The parameters that `config.embedding_lr` is for."""
        return [name for name in self._tables if name not in self.hidden]

    def treatment(self, name: str) -> Treatment:
        group = self.groups.get(name, Group())
        optimizer_class = group.optimizer or type(self)
        if self.for_the_rest and not group.optimizer and name not in self.hidden:
            optimizer_class = self.for_the_rest
        # Only matrices decay: not biases, nor the gains of norms.
        return Treatment(optimizer_class, group, decays=self.parameters[name].ndim > 1)

    def optimizer_of(self, optimizer_class: type["Optimizer"]) -> "Optimizer":
        """Another class only lends its rule, so it is made for a model with no parameters."""
        if optimizer_class is type(self):
            return self
        if optimizer_class not in self._lenders:
            lender = optimizer_class(Module(), replace(self.config, groups=()))
            if type(lender).update is not Optimizer.update:
                raise lender.needs_rule("be a group's optimizer")
            lender.config = self.config
            self._lenders[optimizer_class] = lender
        return self._lenders[optimizer_class]

    def _make_buckets(self) -> None:
        """Neighbours that are treated alike share a bucket, which has new state."""

        def key(name: str) -> tuple[Treatment, Hashable]:
            treatment = self.treatment(name)
            layout = self.optimizer_of(treatment.optimizer_class).layout
            return treatment, what_must_match(layout, self.parameters[name])

        self.buckets: list[tuple[Bucket, Treatment]] = []
        for (treatment, _), names in itertools.groupby(
            self.parameters if self.has_rule else (), key
        ):
            layout = self.optimizer_of(treatment.optimizer_class).layout
            self.buckets.append((Bucket(self.flat, list(names), layout), treatment))
        self.shards.share_out([bucket for bucket, _ in self.buckets])
        for bucket, treatment in self.buckets:
            bucket.make_state(self.optimizer_of(treatment.optimizer_class).init_state)
        self._table = schedule.Table(treatment for _, treatment in self.buckets)
        self._table.write(self._numbers_for)

    # ---- Changes to that choice. A first reading can stop here ----

    def set_hidden(self, names: set[str]) -> None:
        """Choose the hidden matrices otherwise than `roles.py` did. The state starts anew."""
        if names != self.hidden:
            self.hidden = names
            self._choose_groups()
            self._make_buckets()

    def regroup(self) -> None:
        """Let other groups take effect. A parameter keeps the state that its new rule has too."""
        self._choose_groups()
        self.set_shards(self.shards)

    def set_shards(self, shards: Shards) -> None:
        """Make the buckets anew for these, and move the state into them."""
        old = self.state_dict() if self.steps_begun or self._has_loaded else {}
        self.shards = shards
        self._make_buckets()
        for name, part in self.state_parts().items():
            if name in old and old[name].shape == part.shape:
                part.load(old[name])

    def _choose_groups(self) -> None:
        groups = [*self.given_groups, *self.config.groups]
        self.groups = grouping.by_parameter(groups, self.parameters, self.config, self.embeddings)
        self._known_config.embedding_lr = self.config.embedding_lr
        self._known_config.groups = copy.deepcopy(self.config.groups)

    # ---- State, for checkpoints ----

    def state_dict(self) -> dict[str, np.ndarray]:
        """Host copies, named "kind.parameter". If it is sharded, every rank must ask."""
        return dict(self.state_items())

    def state_items(self) -> Iterator[tuple[str, np.ndarray]]:
        yield from stored.whole_arrays(self.state_parts(), self.shards.gather)
        yield from self._missed.state_dict().items()

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """The count of steps is not part of the state: give it to `set_clock`."""
        state = self._missed.load_from(state)
        self._divide_as_in(state)
        parts = self.state_parts()
        check_shapes(state, stored.outline(parts, self.shards.gather), "the optimizer's values")
        for name, part in parts.items():
            part.load(state[name])
        self._has_loaded = True

    def _divide_as_in(self, state: Mapping[str, np.ndarray]) -> None:
        """A stored run keeps its own choice of hidden matrices, which the kinds of state show."""
        if not self.for_the_rest:
            return
        probe = ops.zeros(1, 2, 2)
        ours = self.init_state(probe if self.layout == "stacked" else probe[0]).keys()
        theirs = self.optimizer_of(self.for_the_rest).init_state(probe[0]).keys()
        hidden = set(self.hidden)
        for name in self.parameters:
            kinds = {kind for kind in {*ours, *theirs} if f"{kind}.{name}" in state}
            if kinds == ours != theirs and self.parameters[name].ndim > 1:
                hidden.add(name)
            elif kinds == theirs != ours:
                hidden.discard(name)
        self.set_hidden(hidden)

    def state_parts(self) -> dict[str, stored.Part]:
        parts = super().state_parts()
        for bucket, _ in self.buckets:
            parts |= bucket.state_parts()
        return parts


def set_groups(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> None:
    """Add parameter groups that take precedence over `[[optim.groups]]`, before the first step."""
    optimizer.given_groups = grouping.checked(groups)
    optimizer.regroup()
