"""Models to sample from, and the parts of sampling called one at a time."""

import numpy as np
import scipy.special
import scipy.stats

from xtrain import nn, ops, tensor
from xtrain.config import ModelConfig
from xtrain.generate import generate_batch
from xtrain.generate.decoder import CachedDecoder
from xtrain.generate.sampling import Sampling, sample_tokens
from xtrain.models import build_model


def cached_logits(model, slots):
    """A function from one text, which grows by a token between calls, to the logits after it."""
    decoder = CachedDecoder(model, 1, slots)

    def predict(ids, model=model):  # the decoder does not keep the model alive
        if decoder.logits is None:
            decoder.prefill([ids])
        else:
            decoder.decode([ids])
        return decoder.host_logits()[0]

    return predict


def pick(logits, temperature, top_k, top_p, rng):
    return int(sample_tokens(logits[None], Sampling(temperature, top_k, top_p), [rng])[0])


FAMILIES = {
    "gpt2": {"bias": True},
    "llama": {"family": "llama", "kv_heads": 1, "tied": False},
    "experts": {"family": "llama", "experts": 3},
}


def random_model(family, **sizes):
    sizes = {
        "layers": 2,
        "heads": 2,
        "width": 16,
        "hidden": 16,
        "context": 24,
        "vocab_size": 32,
    } | sizes
    model = build_model(ModelConfig(dropout=0.5, **sizes | FAMILIES[family]))
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.assign(rng.normal(parameter.ndim == 1, 0.4, parameter.shape))
    return model


def by_sorting(logits, temperature, top_k, top_p):
    """The tokens that can be sampled, likeliest first, and their probabilities."""
    ids = np.argsort(-logits, kind="stable")[: top_k or None]
    shares = scipy.special.softmax(logits[ids].astype(float) / temperature)
    kept = np.cumsum(shares) - shares < top_p
    return ids[kept], shares[kept] / shares[kept].sum()


def batch_ids(model, prompts, **options):
    return [row.ids for row in generate_batch(model, None, prompts, **options)]


def record_calls(model, monkeypatch):
    shapes, forward = [], type(model).forward

    class Record:  # in a closure, where it is no attribute of the model
        def forward(self, ids, cache=None):
            shapes.append(ids.shape)
            return forward(self, ids, cache)

    monkeypatch.setattr(type(model), "forward", Record.forward)
    return shapes


class Own(nn.Module):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.tokens, self.places = (nn.Parameter(rng.normal(size=(32, 8))) for _ in range(2))
        self.gain = nn.Parameter(1.0)

    def embed(self, ids, positions):
        return self.tokens[ids] + self.gain * self.places[positions]

    def attend(self, x, cache):
        k, v = cache.extend(self, x, x) if cache else (x, x)
        return ops.attention(x, k, v, scale=0.05, positions=cache and cache.positions)

    def forward(self, ids, cache=None):
        x = self.embed(ids, cache.positions if cache else tensor(np.arange(ids.shape[1])))
        return ops.linear(self.attend(x[:, :, None], cache).reshape(x.shape), self.tokens)


OWN = dict(tokens=6, temperature=2, seed=0, context=16, vocab=32)
