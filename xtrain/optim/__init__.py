"""Optimizers. Read `flat.py`, `base.py`, `optimizer.py`, `adamw.py` and `schedule.py` in turn."""

from xtrain.optim.adamw import AdamW
from xtrain.optim.buckets import State
from xtrain.optim.groups import BY_NAME as BY_NAME
from xtrain.optim.loss_scale import LossScaler as LossScaler
from xtrain.optim.muon import Muon
from xtrain.optim.muon import orthogonalize as orthogonalize
from xtrain.optim.normuon import NorMuon
from xtrain.optim.optimizer import Hyper, Optimizer, set_groups
from xtrain.optim.schedule import learning_rate
from xtrain.optim.sgd import SGD

BY_NAME.update(adamw=AdamW, muon=Muon, normuon=NorMuon, sgd=SGD)

__all__ = [
    "SGD",
    "AdamW",
    "Hyper",
    "Muon",
    "NorMuon",
    "Optimizer",
    "State",
    "learning_rate",
    "set_groups",
]
