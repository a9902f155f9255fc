"""The parts of sampling, called one at a time."""

from xtrain.generate.decoder import Decoder
from xtrain.generate.sampling import Sampling, sample_tokens


def cached_logits(model, slots):
    """A function from one text, which grows by a token between calls, to the logits after it."""
    decoder = Decoder(model, 1, slots)

    def predict(ids, model=model):  # the decoder does not keep the model alive
        if decoder.logits is None:
            decoder.prefill([ids])
        else:
            decoder.decode([ids])
        return decoder.host_logits()[0]

    return predict


def pick(logits, temperature, top_k, top_p, rng):
    return int(sample_tokens(logits[None], Sampling(temperature, top_k, top_p), [rng])[0])
