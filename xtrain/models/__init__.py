"""The model families. A model takes token ids (B, T) and gives logits (B, T, V)."""

from xtrain.models.build import FAMILIES as FAMILIES
from xtrain.models.build import build_model
from xtrain.models.cache import KVCache
from xtrain.models.gpt2 import GPT2
from xtrain.models.llama import Llama
from xtrain.models.speedrun import Speedrun
from xtrain.models.transformer import Transformer

__all__ = ["GPT2", "KVCache", "Llama", "Speedrun", "Transformer", "build_model"]
