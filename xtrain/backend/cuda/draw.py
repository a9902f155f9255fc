"""The names that `generate/` calls `sampling.py` by."""

from xtrain.backend.cuda.sampling import empty_logits
from xtrain.backend.cuda.sampling import sample as draw

__all__ = ["draw", "empty_logits"]
