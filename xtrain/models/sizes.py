"""How large a stock model is, for when it may be too large to build."""

from xtrain.config import ModelConfig
from xtrain.models import gpt2, llama, speedrun


def hidden_width(model: ModelConfig) -> int:
    return (llama if model.family == "llama" else gpt2).hidden_width(model)


def weight_count(model: ModelConfig) -> int:
    """The elements of the matrices, beside which norms, biases and gates are nothing."""
    kv_heads = model.kv_heads or model.heads
    mlp = (3 if model.family == "llama" else 2) * hidden_width(model)
    attention = 2 * (model.heads + kv_heads) * model.head_width
    layer = attention + mlp * max(model.experts, 1)
    is_tied = model.tied and model.family != "speedrun"
    count = model.width * (model.layers * layer + model.vocab_size * (1 if is_tied else 2))
    if model.family == "gpt2":
        count += model.width * model.longest
    if model.family == "speedrun":
        tables = len(speedrun.layers_with_value_embeddings(model))
        count += tables * model.vocab_size * kv_heads * model.head_width
    return count
