"""A checkpoint holds a model's parameters and buffers, and `__init__` makes all the rest again.

So whatever else the model trains or draws at random would be lost, with no error. To find it, we
build the model twice and compare. A random tensor becomes a buffer, and the rest is refused.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator

import numpy as np

from xtrain import forward_pass, nn
from xtrain.autograd import no_grad
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models.build import Factory, construct, factory_for
from xtrain.nn.parameter import Buffer, copy_of, placement
from xtrain.tensor import Tensor, tensor
from xtrain.user_model import probe
from xtrain.user_model.interface import has_only_our_code, is_stock, max_context

Build = Callable[[], nn.Module]
SMALL = 1 << 22  # weights. A model with fewer is built again in a few hundredths of a second


# ---- What it depends on ----


def build_checked(factory: Factory, config: ModelConfig) -> tuple[nn.Module, list[str]]:
    """The model, and the names of what is random in it, for `make_buffers`.

    The model that is returned is built last, in case `factory` keeps what it makes.
    """

    def build() -> nn.Module:
        """As another process would, which runs the class's file again."""
        is_named = getattr(factory, "family", None) == config.family
        return construct(factory_for(config.family) if is_named else factory, config)

    weights, constants = _sketch(build)
    if weights < SMALL:
        names = _find_random(build, config)
        return construct(factory, config), names
    model = construct(factory, config)
    return model, _find_random(build, config) if _differing(constants, _unsaved(model)) else []


def _sketch(build: Build) -> tuple[int, dict[str, object]]:
    """A model's number of weights, and what it does not save.

    Blank weights that stay on the host cost nothing, but an `__init__` may want them on the GPU.
    """
    for place in (lambda _: None, placement.get()):
        with _on_trial(), forward_pass.seeded(1), nn.blank_weights(), placement.using(place):
            np.random.seed()  # or it would draw just what the model is about to draw
            random.seed()
            model = build()
            return sum(p.numel() for p in model.parameters()), _unsaved(model)
    return 0, {}


@contextlib.contextmanager
def _on_trial() -> Iterator[None]:
    """If a model fails here, its real build or its first step will show how."""
    with (
        contextlib.suppress(Exception),
        probe.global_generators_restored(),
        np.errstate(all="ignore"),
    ):
        yield


def _find_random(build: Build, config: ModelConfig) -> list[str]:
    names, problem = [], ""
    with _on_trial():
        with forward_pass.seeded(1):
            first = build()
        with forward_pass.seeded(2):
            second = build()
            names = _differences(first, second)
            make_buffers(first, names)
            make_buffers(second, names)
            problem = _random_arrays(first, second) or _other_logits(first, second, config)
    if problem:
        raise XtrainError(
            f"{problem}, so the model would be another once reopened. "
            "Keep such values in a buffer, with `self.register_buffer(name, values)`"
        )
    return names


def make_buffers(model: nn.Module, names: Collection[str]) -> None:
    """Have the plain tensors among these saved. Each stays the same object, wherever it is held."""
    for name, x in nn.walk(model):
        is_plain = isinstance(x, Tensor) and not isinstance(x, nn.Parameter | Buffer)
        if is_plain and name in names and not x.requires_grad:
            x.array = copy_of(x)  # it may be a view, and a load will write to it
            x.__class__ = Buffer
            vars(x)["persistent"] = True


def load_weights(model: nn.Module, weights: dict[str, np.ndarray], config: ModelConfig) -> None:
    """Into a newly built model. `config` is the one that they were saved with."""
    if weights.keys() - model.saved_tensors().keys() and not is_stock(model, config):
        make_buffers(model, weights)
    try:
        model.load_state_dict(weights)
    except XtrainError as error:
        if max_context(model) <= config.longest:
            raise
        raise XtrainError(
            f"model.context = {max_context(model)}: expected at most the {config.longest} "
            f"positions that the model has learnt. At that length, {error}. Rotary positions can "
            "grow, as can any model that saves no tensor whose size depends on the context"
        ) from None


def _random_arrays(first: nn.Module, second: nn.Module) -> str:
    """A global one need not be the model's, so that is left to `_other_logits`."""
    held = dict(first.named(np.ndarray)) | dict(first.named_buffers())
    names = [name for name in _differences(first, second) if name in held]
    return f"{_listed(names)} is random and is not saved" if names else ""


def _other_logits(trained: nn.Module, reopened: nn.Module, config: ModelConfig) -> str:
    """This finds random numbers anywhere, even outside the model, and state that a pass changes."""
    if has_only_our_code(trained) or trained is reopened:
        return ""
    ids = np.random.default_rng(0).integers(0, config.vocab_size, min(config.context, 8))
    with probe.without_fp8(), no_grad():
        trained.train()(tensor(np.stack([ids, ids[::-1]])))
        names = _differences(trained, reopened)
        with probe.weights_disturbed(trained):
            reopened.load_state_dict(trained.state_dict())
            expected, again = (trained.eval()(tensor(ids[None])).numpy()[0] for _ in range(2))
        is_repeatable = np.array_equal(expected, again)  # or it draws in `forward`, as it may
        if not is_repeatable or probe.agree(expected, probe.logits_alone(reopened, ids)):
            return ""
    attributes = [name for name in names if not name.startswith("the global")]
    suspects = _listed(attributes or names) or "a value outside its modules' attributes"
    return f"the logits depend on {suspects}, which is random or changes, and is not saved"


def _unsaved(model: nn.Module) -> dict[str, object]:
    """The tensors, arrays and numbers that it holds and does not save, and its file's arrays."""
    saved = {id(x) for x in model.saved_tensors().values()}
    found = {}
    for name, x in nn.walk(model):
        is_data = isinstance(x, Tensor | np.ndarray | np.number | int | float)
        if is_data and id(x) not in saved and not name.endswith(("training", "extra_loss")):
            found[name] = x
    for name, x in getattr(type(model).forward, "__globals__", {}).items():
        if isinstance(x, Tensor | np.ndarray):
            found[f"the global {name}"] = x
    return found


def _differences(first: nn.Module, second: nn.Module) -> list[str]:
    return _differing(_unsaved(first), _unsaved(second))


def _differing(first: dict[str, object], second: dict[str, object]) -> list[str]:
    def equal(a: object, b: object) -> bool:
        return a is b or np.asarray(a).tobytes() == np.asarray(b).tobytes()

    return [name for name, x in first.items() if name in second and not equal(x, second[name])]


def _listed(names: list[str]) -> str:
    more = f" (and {len(names) - 3} more)" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


# ---- What it trains ----


class ParameterWatch:
    """An optimizer trains the parameters that there were when it was made, and no others."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.known = set(model.parameters())
        self.frozen = [(name, p) for name, p in model.named_parameters() if not p.requires_grad]
        self.refuse_new(())

    def refuse_unfrozen(self, trained: Collection[str]) -> None:
        """This is quick enough for every step. What it refuses is frozen again."""
        unfrozen = {name: p for name, p in self.frozen if p.requires_grad and name not in trained}
        for parameter in unfrozen.values():
            parameter.requires_grad = False
        if unfrozen:
            raise XtrainError(
                f"{_listed(list(unfrozen))} was unfrozen after the optimizer was made, and would "
                "never be trained. Start a new run that does not freeze it, with this one as "
                "model.init"
            )

    def refuse_new(self, trained: Collection[str]) -> None:
        """Call it after a forward pass, which may have made a layer."""
        for name, x in self.model.named(Tensor):
            if isinstance(x, nn.Parameter):
                if x not in self.known and name not in trained:
                    raise XtrainError(
                        f"{name} was made after the model was built, so it would not be trained, "
                        "and the run could not be opened. Make every layer in __init__"
                    )
            elif x.requires_grad and x.origin is None and not name.endswith("extra_loss"):
                raise XtrainError(
                    f"{name} requires a gradient but is not an nn.Parameter, so it would be "
                    "neither trained nor saved. Make it one, with `nn.Parameter(values)`"
                )
