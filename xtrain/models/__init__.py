"""The model families. A model takes token ids (B, T) and gives logits (B, T, V)."""

from xtrain import nn
from xtrain.config import ModelConfig
from xtrain.models.cache import KVCache
from xtrain.models.gpt2 import GPT2
from xtrain.models.llama import Llama
from xtrain.models.transformer import Transformer
from xtrain.user_model import own

__all__ = ["GPT2", "KVCache", "Llama", "Transformer", "build_model"]
FAMILIES = {"gpt2": GPT2, "llama": Llama}


def build_model(config: ModelConfig) -> nn.Module:
    """A model with fresh weights, on the current device. `config.vocab_size` must be set."""
    return (FAMILIES.get(config.family) or own.find(config.family))(config)
