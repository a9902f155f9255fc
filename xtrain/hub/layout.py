"""Which of transformers' tensors make each of ours. One table serves both directions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xtrain.backend.types import Shape, float32
from xtrain.config import ModelConfig
from xtrain.hub.fields import hidden_width

HEAD = "lm_head.weight"


class Link(NamedTuple):
    """Our tensor is theirs, one on top of the other."""

    ours: str
    theirs: dict[str, Shape]
    transposed: bool = False  # GPT-2 stores its matrices as (in, out)
    experts: int = 0  # ours has an axis for these, in front

    def join(self, parts: list[np.ndarray]) -> np.ndarray:
        x = np.concatenate([part.T if self.transposed else part for part in parts], dtype=float32)
        return np.ascontiguousarray(x.reshape(self.experts, -1, x.shape[1]) if self.experts else x)

    def split(self, x: np.ndarray) -> dict[str, np.ndarray]:
        edges = np.cumsum([shape[0] for shape in self.theirs.values()])[:-1]
        x = x.reshape(-1, x.shape[-1]) if self.experts else x.T if self.transposed else x
        return dict(zip(self.theirs, map(np.ascontiguousarray, np.split(x, edges)), strict=True))


def links(config: ModelConfig) -> Iterator[Link]:
    """The token embedding comes first."""
    yield from _gpt2(config) if config.family == "gpt2" else _llama(config)
    if not config.tied:
        yield Link("head.weight", {HEAD: (config.vocab_size, config.width)})


def _gpt2(config: ModelConfig) -> Iterator[Link]:
    C, H = config.width, hidden_width(config)

    def layer(ours: str, theirs: str, *shape: int) -> Iterator[Link]:
        yield Link(f"{ours}.weight", {f"transformer.{theirs}.weight": shape}, transposed=True)
        yield Link(f"{ours}.bias", {f"transformer.{theirs}.bias": shape[-1:]})

    yield Link("token_embedding.weight", {"transformer.wte.weight": (config.vocab_size, C)})
    yield Link("position_embedding.weight", {"transformer.wpe.weight": (config.longest, C)})
    for i in range(config.layers):
        yield from layer(f"blocks.{i}.attention_norm", f"h.{i}.ln_1", C)
        yield from layer(f"blocks.{i}.attention.qkv", f"h.{i}.attn.c_attn", C, 3 * C)
        yield from layer(f"blocks.{i}.attention.out", f"h.{i}.attn.c_proj", C, C)
        yield from layer(f"blocks.{i}.mlp_norm", f"h.{i}.ln_2", C)
        yield from layer(f"blocks.{i}.mlp.up", f"h.{i}.mlp.c_fc", C, H)
        yield from layer(f"blocks.{i}.mlp.down", f"h.{i}.mlp.c_proj", H, C)
    yield from layer("final_norm", "ln_f", C)


def _llama(config: ModelConfig) -> Iterator[Link]:
    C, H, E = config.width, hidden_width(config), config.experts
    kv = (config.kv_heads or config.heads) * (C // config.heads)
    block: dict[str, dict[str, Shape]] = {
        "attention_norm.weight": {"input_layernorm": (C,)},
        "attention.qkv.weight": {
            "self_attn.q_proj": (C, C),
            "self_attn.k_proj": (kv, C),
            "self_attn.v_proj": (kv, C),
        },
        "attention.out.weight": {"self_attn.o_proj": (C, C)},
        "mlp_norm.weight": {"post_attention_layernorm": (C,)},
    }
    if E:  # Mixtral calls an expert's gate w1, what it gates w3, and the way down w2
        experts = [f"block_sparse_moe.experts.{e}" for e in range(E)]
        block["mlp.router"] = {"block_sparse_moe.gate": (E, C)}
        block["mlp.up"] = {f"{expert}.{w}": (H, C) for expert in experts for w in ("w1", "w3")}
        block["mlp.down"] = {f"{expert}.w2": (C, H) for expert in experts}
    else:
        block["mlp.up.weight"] = {"mlp.gate_proj": (H, C), "mlp.up_proj": (H, C)}
        block["mlp.down.weight"] = {"mlp.down_proj": (C, H)}

    yield Link("token_embedding.weight", {"model.embed_tokens.weight": (config.vocab_size, C)})
    for i in range(config.layers):
        for ours, parts in block.items():
            theirs = {f"model.layers.{i}.{name}.weight": shape for name, shape in parts.items()}
            yield Link(f"blocks.{i}.{ours}", theirs, experts=E * (ours in ("mlp.up", "mlp.down")))
    yield Link("final_norm.weight", {"model.norm.weight": (C,)})
