"""Which of transformers' tensors make each of ours. One table serves both directions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xtrain.backend.types import Shape, float32
from xtrain.config import ModelConfig
from xtrain.errors import XtrainError
from xtrain.models.sizes import hidden_width

HEAD = "lm_head.weight"
Weights = dict[str, np.ndarray]


class Link(NamedTuple):
    """Our tensor is the concatenation of theirs, along the first axis."""

    ours: str
    theirs: dict[str, Shape]
    transposed: bool = False  # GPT-2 stores its matrices as (in, out)
    experts: int = 0  # ours has an axis for these, in front
    zeros: bool = False  # we have no such tensor, so theirs must be zeros

    @property
    def shape(self) -> Shape:
        """Of our tensor."""
        shapes = [shape[::-1] if self.transposed else shape for shape in self.theirs.values()]
        rows, rest = sum(shape[0] for shape in shapes), shapes[0][1:]
        return (self.experts, rows // self.experts, *rest) if self.experts else (rows, *rest)

    def join(self, parts: list[np.ndarray]) -> np.ndarray:
        x = np.concatenate([part.T if self.transposed else part for part in parts], dtype=float32)
        return np.ascontiguousarray(x.reshape(self.experts, -1, x.shape[1]) if self.experts else x)

    def split(self, x: np.ndarray) -> dict[str, np.ndarray]:
        edges = np.cumsum([shape[0] for shape in self.theirs.values()])[:-1]
        if self.experts:
            x = x.reshape(-1, x.shape[-1])
        elif self.transposed:
            x = x.T
        return dict(zip(self.theirs, map(np.ascontiguousarray, np.split(x, edges)), strict=True))


def links(config: ModelConfig) -> Iterator[Link]:
    """The token embedding comes first."""
    yield from _gpt2(config) if config.family == "gpt2" else _llama(config)
    if not config.tied:
        yield Link("head.weight", {HEAD: (config.vocab_size, config.width)})


def their_tensors(config: ModelConfig, weights: Weights) -> Weights:
    """Every weight must have a place of its shape, and only a bias may be missing."""
    places = {link.ours: link for link in links(config)}
    if extra := [name for name in weights if name not in places]:
        more = f" and {len(extra) - 4:,} more" if len(extra) > 4 else ""
        raise XtrainError(
            f"{', '.join(extra[:4])}{more} cannot be exported: transformers' model has no place "
            "for such weights. A usual variation, such as model.qk_norm, has a key that it knows"
        )
    tensors: Weights = {}
    for name, link in places.items():
        x = weights.get(name)
        if x is None and name.endswith(".bias"):
            x = np.zeros(link.shape, float32)
        if x is not None and name in ("token_embedding.weight", "head.weight"):
            x = x[: config.vocab_size]  # without the padding
        if x is None or x.shape != link.shape:
            found = "is missing" if x is None else f"has shape {x.shape}"
            raise XtrainError(f"{name} {found}, and transformers' model needs shape {link.shape}")
        tensors |= link.split(x)
    return tensors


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
    C, block = config.width, list(_llama_block(config))
    yield Link("token_embedding.weight", {"model.embed_tokens.weight": (config.vocab_size, C)})
    for i in range(config.layers):
        for link in block:
            theirs = {f"model.layers.{i}.{name}": shape for name, shape in link.theirs.items()}
            yield link._replace(ours=f"blocks.{i}.{link.ours}", theirs=theirs)
    yield Link("final_norm.weight", {"model.norm.weight": (C,)})


def _llama_block(config: ModelConfig) -> Iterator[Link]:
    C, H, E, size = config.width, hidden_width(config), config.experts, config.head_width
    q, kv = config.heads * size, (config.kv_heads or config.heads) * size
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    yield Link("attention_norm.weight", {"input_layernorm.weight": (C,)})
    yield Link("attention.qkv.weight", {f"{name}.weight": (n, C) for name, n in qkv.items()})
    yield Link("attention.out.weight", {"self_attn.o_proj.weight": (C, q)})
    if config.qkv_bias is True:
        yield Link("attention.qkv.bias", {f"{name}.bias": (n,) for name, n in qkv.items()})
    if config.qk_norm:
        yield Link("attention.q_norm.weight", {"self_attn.q_norm.weight": (size,)})
        yield Link("attention.k_norm.weight", {"self_attn.k_norm.weight": (size,)})
    if config.qk_norm and config.qkv_bias is True:  # Qwen3 has all four biases or none
        yield Link("attention.out.bias", {"self_attn.o_proj.bias": (C,)}, zeros=True)

    yield Link("mlp_norm.weight", {"post_attention_layernorm.weight": (C,)})
    if E:  # Mixtral calls an expert's gate w1, its up projection w3, and its down projection w2
        each = [f"block_sparse_moe.experts.{e}" for e in range(E)]
        up = [f"{expert}.{w}.weight" for expert in each for w in ("w1", "w3")]
        yield Link("mlp.router", {"block_sparse_moe.gate.weight": (E, C)})
        yield Link("mlp.up", dict.fromkeys(up, (H, C)), experts=E)
        yield Link("mlp.down", {f"{expert}.w2.weight": (C, H) for expert in each}, experts=E)
    else:
        yield Link("mlp.up.weight", {"mlp.gate_proj.weight": (H, C), "mlp.up_proj.weight": (H, C)})
        yield Link("mlp.down.weight", {"mlp.down_proj.weight": (C, H)})
