"""Lesson 16's recipe, a Llama with Muon, at the starter's size."""

from xtrain.models import Llama

KEYS = [
    "data.tokenizer=char",
    "model.layers=2",
    "model.width=96",
    "model.heads=3",
    "model.context=64",
    "train.batch=16",
    "optim.name=muon",
    "optim.lr=0.006",
    "optim.muon_lr=0.02",
    "optim.min_lr=0",
    "optim.warmup=20",
    "optim.schedule=linear",
    "optim.hold=0.4",
    "optim.weight_decay=0.02",
]

model = Llama
