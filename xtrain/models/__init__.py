"""The model families. A model takes token ids (B, T) and gives logits (B, T, V)."""

from xtrain.config import ModelConfig
from xtrain.models.gpt2 import GPT2
from xtrain.models.llama import Llama
from xtrain.models.transformer import Transformer

__all__ = ["GPT2", "Llama", "Transformer", "build_model"]


def build_model(config: ModelConfig) -> Transformer:
    """A model with fresh weights, on the current device. `config.vocab_size` must be set."""
    return {"gpt2": GPT2, "llama": Llama}[config.family](config)
