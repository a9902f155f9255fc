"""The model of the GPT-2 speedruns, on a small BPE vocabulary, with a schedule of its own."""

from xtrain.models.speedrun import Speedrun

KEYS = [
    "data.tokenizer=bpe",
    "data.vocab_size=1024",
    "model.layers=2",
    "model.width=64",
    "model.heads=2",
    "model.context=64",
    "train.batch=24",
    "optim.name=muon",
    "optim.lr=0.01",
    "optim.embedding_lr=0.3",
    "optim.muon_lr=0.03",
    "optim.betas=0.8,0.95",
    "optim.weight_decay=0.1",
    "optim.clip=0",
]

model = Speedrun


def schedule(step, steps):
    """Hold `optim.lr` for 40% of the run, and then go straight down to zero."""
    return 0.01 * min(1, (1 - step / steps) / 0.6)
