"""Optimizers, and the learning-rate schedule."""

from xtrain.optim.adamw import AdamW
from xtrain.optim.groups import set_groups
from xtrain.optim.loss_scale import LossScaler as LossScaler
from xtrain.optim.muon import Muon
from xtrain.optim.muon import orthogonalize as orthogonalize
from xtrain.optim.optimizer import Optimizer
from xtrain.optim.schedule import learning_rate
from xtrain.optim.sgd import SGD

__all__ = ["SGD", "AdamW", "Muon", "Optimizer", "learning_rate", "set_groups"]
