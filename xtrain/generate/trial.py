"""Whether a model that takes a cache can do more with it than continue one text from its start.

Its `forward` may take one row's position for all, or hold some state of its own. No signature says
so, and the logits would look plausible. So it is tried on a few short texts.
"""

import warnings

import numpy as np

from xtrain import backend, nn
from xtrain.generate.steps import Cached
from xtrain.tensor import tensor

ROWS = 7  # seldom a number of heads, so rows that are mistaken for heads do not broadcast
TOLERANCE = 1e-4  # of the largest logit


def passes(model: nn.Module, vocab: int, context: int) -> bool:
    """In fp32, where a mistake cannot pass for rounding."""
    now = backend.current()
    with backend.use(device=now.device, cpu=now.cpu, precision="fp32", graph=False):
        try:
            problem = "" if _agrees(model, vocab, min(context, 8)) else "gave other logits"
        except Exception as error:  # whatever it is, the plain way may still work
            problem = f"raised {error!r}"
    if problem:
        warnings.warn(
            "prompts are read one at a time, and from their start: in a trial with several rows "
            f"and with a cache that is read on, the model {problem}",
            stacklevel=1,
        )
    return not problem


def _agrees(model: nn.Module, vocab: int, length: int) -> bool:
    """Against one pass with no cache."""
    ids = np.random.default_rng(0).integers(0, vocab, (ROWS, length))
    whole, texts = np.asarray(model(tensor(ids)), np.float32), ids.tolist()
    rows, batch, single = np.arange(ROWS), Cached(model, ROWS, length), Cached(model, 1, length)
    ends = 1 + (rows + 2) % (length - 1)
    got = [batch.start([text[:end] for text, end in zip(texts, ends, strict=True)])]
    got += [batch.advance([text[: end + 1] for text, end in zip(texts, ends, strict=True)])]
    half = length // 2
    single.start([texts[0][:half] + texts[1][half:]])
    got += [single.start(texts[:1], known=half)]
    expected = np.concatenate([whole[rows, ends - 1], whole[rows, ends], whole[:1, -1]])
    seen = np.isfinite(expected)  # a model may rule tokens out
    reach = TOLERANCE * np.abs(expected[seen]).max()
    return np.allclose(np.concatenate(got), expected, rtol=0, atol=reach)


def could_hide_a_mistake(model: nn.Module, among: list[int] | None = None) -> list[int]:
    """The numbers of the parameters that are all zero. Until trained, one switches a branch off."""
    arrays = [parameter.array for parameter in model.parameters()] if among != [] else []
    numbers = range(len(arrays)) if among is None else among
    sums = [backend.reduce("squares", arrays[n].reshape(-1), (0,)) for n in numbers]
    return [n for n, total in zip(numbers, sums, strict=True) if not backend.to_numpy(total)]
