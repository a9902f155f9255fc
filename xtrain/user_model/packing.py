"""Telling a model where the examples of a packed batch lie, and seeing whether it listens.

The layout is left here and not passed down, so that `forward(ids)` and a block's
`forward(x, angles, cache)` need know nothing of it.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from xtrain import backend, nn
from xtrain.autograd import no_grad
from xtrain.forward_pass import Batch, ForwardPass
from xtrain.nn import Evaluating
from xtrain.tensor import Tensor, tensor

TOLERANCE = 1e-3  # of a logit plus a typical one. Rounding in float32 stays well below it


def with_layout(model: nn.Module, positions: Tensor, documents: Tensor) -> Callable[..., Tensor]:
    def forward(ids: Tensor) -> Tensor:
        with ForwardPass(Batch(ids, ids, positions, documents)):
            return model(ids)

    return forward


def obstacle(model: nn.Module, length: int, vocab: int) -> str:
    """Why the model cannot be packed, or "": an example must give the same logits alone as it does
    after another. Whatever mixes positions outside attention, or counts them itself, does not."""
    rng, places = np.random.default_rng(0), np.arange(length)
    ids = rng.integers(0, vocab, (2, length))
    before = np.array([[length // 8 | 1], [length // 2]])  # the tokens of each row's first example
    second = places >= before  # (2, length)
    layout = tensor(places - before * second), tensor(second.astype(int))
    moved = np.take_along_axis(ids, (places + before) % length, axis=1)  # the second comes first
    exact = backend.use(device=backend.current().device, precision="fp32", cpu="numpy")
    with exact, _disturbed(model, rng), no_grad(), Evaluating(model), np.errstate(all="ignore"):
        try:
            alone = model(tensor(moved)).numpy()[places < length - before, :vocab]
            after = with_layout(model, *layout)(tensor(ids)).numpy()[second, :vocab]
        except Exception as error:  # if it also fails unpacked, the first step will show how
            return f"the model fails on a packed sequence ({type(error).__name__}: {error})"
    if np.allclose(after, alone, TOLERANCE, TOLERANCE * np.median(np.abs(alone))):
        return ""
    return "the model gives an example other logits when it shares a sequence"


@contextlib.contextmanager
def _disturbed(model: nn.Module, rng: np.random.Generator) -> Iterator[None]:
    """With noise on weights that are faint, all alike or partly zero, as a new gate's are. Its
    branch would leak only once trained. Trained weights stay, or rounding errors would swell."""
    noise = rng.standard_normal(100_003, np.float32)  # repeated, which is quicker than more
    with contextlib.ExitStack() as undo:
        for weight in (p for p in model.parameters() if p.requires_grad and 0 not in p.shape):
            values = weight.numpy()
            size = 0.25 / values.shape[-1] ** 0.5 if values.ndim > 1 else 0.25
            if values.std() < (size if values.ndim > 1 else 0.01) or not values.all():
                undo.callback(weight.assign, values)
                some = np.resize(np.roll(noise, rng.integers(len(noise))), values.shape)
                weight.assign(values + size * some)
        yield
