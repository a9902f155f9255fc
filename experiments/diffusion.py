"""Masked diffusion: a model that sees in both directions learns to restore hidden tokens.

    python -m experiments.diffusion [section.key=value ...]

The texts are palindromes, so a hidden letter can be found on either side. The same command
continues a run that was stopped. In the shapes, B counts sequences, T positions and C the width.
"""

import argparse
from pathlib import Path

import numpy as np

import xtrain
from xtrain import Tensor, nn, ops
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer, from_arrays
from xtrain.train import train
from xtrain.trainer import Trainer

TOKENIZER = Tokenizer.from_characters("_abcdefgh")
MASK = int(TOKENIZER.encode("_")[0])
LENGTH = 8
KEYS = f"model.layers=2 model.heads=2 model.width=64 model.context={LENGTH} train.batch=64"
KEYS += " train.steps=400 train.eval_every=100 train.sample_tokens=0"


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        q, k, v = self.qkv(self.attention_norm(x)).reshape(B, T, 3 * self.heads, -1).chunk(3, 2)
        x = x + self.out(ops.attention(q, k, v, causal=False).reshape(B, T, C))
        return x + self.down(ops.gelu(self.up(self.mlp_norm(x))))


class Denoiser(nn.Module):
    causal = False  # it is meant to see later tokens

    def __init__(self, config: ModelConfig) -> None:
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.positions = nn.Parameter(nn.normal((config.context, config.width), 0.02))
        self.blocks = [Block(config.width, config.heads) for _ in range(config.layers)]
        self.norm, self.head = nn.RMSNorm(config.width), nn.Linear(config.width, config.vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def denoising(model: nn.Module, inputs: Tensor, targets: Tensor) -> dict[str, object]:
    """Each sequence hides a random share of its tokens. Their loss, divided by that share, is on
    average a bound on the negative log-likelihood of a token."""
    B, T = inputs.shape
    share = 0.05 + 0.95 * xtrain.rand(B, 1)
    hidden = xtrain.rand(B, T) < share
    logits = model(ops.where(hidden, MASK, inputs))[:, :, : TOKENIZER.vocab_size]
    nll = ops.cross_entropy(logits, targets, vocab=TOKENIZER.vocab_size, reduction="none")
    is_right = logits.argmax(-1) == targets
    # The loss is a mean over all the targets, and the accuracy a mean over the hidden ones.
    return {"loss": nll * hidden / share, "accuracy": (is_right, hidden)}


@xtrain.no_grad()
def fill_in(model: nn.Module, text: str) -> str:
    """Reveal one token at a time: the one that the model is surest of."""
    ids = np.array(TOKENIZER.encode(text), int)
    while (hidden := ids == MASK).any():
        logits = model(xtrain.tensor(ids[None]))[0, :, : TOKENIZER.vocab_size].float()
        probabilities = ops.softmax(logits, -1).numpy() * hidden[:, None]  # (T, V)
        probabilities[:, MASK] = 0
        position, token = np.unravel_index(probabilities.argmax(), probabilities.shape)
        ids[position] = token
    return TOKENIZER.decode(ids)


def main(argv: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion"))
    parser.add_argument("keys", nargs="*", metavar="section.key=value")
    args = parser.parse_intermixed_args(argv)

    halves = np.random.default_rng(0).choice(TOKENIZER.encode("abcdefgh"), (4096, LENGTH // 2))
    val, rest = np.split(np.concatenate([halves, halves[:, ::-1]], axis=1), [512])
    corpus = from_arrays(TOKENIZER, (rest, rest), (val, val))  # each token is its own target
    config = xtrain.load_config("quickstart", [*KEYS.split(), *args.keys])
    source = args.out if (args.out / "config.toml").exists() else config
    parts = dict(model=Denoiser, corpus=corpus, objective=denoising)
    trainer = train(source, f"run.dir={args.out}", **parts)
    with xtrain.use(trainer.settings):
        for text in "bead____", "____face", "a_c_d_b_":
            print(text, "->", fill_in(trainer.model, text))
    return trainer


if __name__ == "__main__":
    main()
