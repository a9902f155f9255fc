"""Modules: objects that own parameters and call ops on them."""

from xtrain.nn import functional as functional
from xtrain.nn.initial import blank_weights as blank_weights
from xtrain.nn.initial import normal
from xtrain.nn.layers import Dropout, Embedding, LayerNorm, Linear, ModuleList, RMSNorm, Sequential
from xtrain.nn.module import Evaluating as Evaluating
from xtrain.nn.module import Module
from xtrain.nn.module import walk as walk
from xtrain.nn.parameter import Buffer as Buffer
from xtrain.nn.parameter import Parameter
from xtrain.nn.parameter import keep_half_copies as keep_half_copies
from xtrain.on_demand import on_demand

__getattr__, __dir__ = on_demand(__name__, "xtrain.vocabulary.layers")

__all__ = [
    "Dropout", "Embedding", "LayerNorm", "Linear", "Module", "ModuleList", "Parameter", "RMSNorm",
    "Sequential", "normal",
]  # fmt: skip
