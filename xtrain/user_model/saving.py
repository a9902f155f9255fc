"""A checkpoint holds a model's parameters and buffers, and `__init__` makes all the rest again.

So whatever else the model trains or draws at random would be lost, with no error. To find it, we
build the model twice and compare. A random tensor becomes a buffer, and the rest is refused.
"""

import contextlib
import random
from collections.abc import Callable, Collection

import numpy as np

from xtrain import forward_pass, nn
from xtrain.autograd import no_grad
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.nn.parameter import Buffer, copy_of, placement
from xtrain.tensor import Tensor, tensor
from xtrain.user_model import probe
from xtrain.user_model.interface import has_only_our_code, max_context

Build = Callable[[], nn.Module]
SMALL = 1 << 22  # weights. A model with fewer is built again in a few hundredths of a second


# ---- What it depends on ----


def build_checked(build: Build, config: ModelConfig) -> tuple[nn.Module, list[str]]:
    """`build()`, and the names of what is random in it, for `make_buffers`.

    The model that is returned is built last, in case `build` keeps what it makes.
    """
    sketch = None
    # Blank weights that never leave the host cost nothing, however many they are.
    with contextlib.suppress(Exception), probe.global_generators_restored():
        np.random.seed()  # or it would draw just what the model is about to draw
        random.seed()
        with forward_pass.seeded(1), nn.blank_weights(), placement.using(lambda _: None):
            sketch = build()
    if sketch is None:
        return build(), []
    if sum(p.numel() for p in sketch.parameters()) < SMALL:
        names = _find_random(build, config)
        return build(), names
    model = build()
    return model, _find_random(build, config) if _differences(sketch, model) else []


def _find_random(build: Build, config: ModelConfig) -> list[str]:
    names, problem = [], ""
    # If the model fails here, the first step will show how.
    with contextlib.suppress(Exception), probe.global_generators_restored():
        with forward_pass.seeded(1):
            first = build()
        with forward_pass.seeded(2):
            second = build()
            names = list(_differences(first, second))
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
    if not (config.is_stock and has_only_our_code(model)):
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
    differences = _differences(first, second)
    names = [name for name, x in differences.items() if isinstance(x, Buffer | np.ndarray)]
    return f"{_listed(names)} is random and is not saved" if names else ""


def _other_logits(trained: nn.Module, reopened: nn.Module, config: ModelConfig) -> str:
    """This finds random numbers anywhere, even outside the model, and state that a pass changes."""
    if has_only_our_code(trained) or trained is reopened:
        return ""
    ids = np.random.default_rng(0).integers(0, config.vocab_size, min(config.context, 8))
    with probe.without_fp8(), no_grad(), np.errstate(all="ignore"):
        trained.train()(tensor(np.stack([ids, ids[::-1]])))
        names = list(_differences(trained, reopened))
        with probe.weights_disturbed(trained):
            reopened.load_state_dict(trained.state_dict())
            expected, again = (trained.eval()(tensor(ids[None])).numpy()[0] for _ in range(2))
        is_repeatable = np.array_equal(expected, again)  # or it draws in `forward`, as it may
        if not is_repeatable or probe.agree(expected, probe.logits_alone(reopened, ids)):
            return ""
    suspects = _listed(names) or "a value outside its modules' attributes"
    return f"the logits depend on {suspects}, which is random or changes, and is not saved"


def _differences(first: nn.Module, second: nn.Module) -> dict[str, object]:
    """The tensors, arrays and numbers that are not saved, and that the two do not agree on."""
    saved = {id(x) for x in first.saved_tensors().values()}
    others = dict(nn.walk(second))
    found = {}
    for name, x in nn.walk(first):
        is_data = isinstance(x, Tensor | np.ndarray | np.number | int | float)
        is_saved = id(x) in saved or name.endswith(("training", "extra_loss"))
        if is_data and not is_saved and name in others and not _equal(x, others[name]):
            found[name] = x
    return found


def _equal(a: object, b: object) -> bool:
    return a is b or np.asarray(a).tobytes() == np.asarray(b).tobytes()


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
