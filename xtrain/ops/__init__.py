"""Differentiable functions of tensors. Each file holds one family, forward beside backward."""

from xtrain.ops.activations import bias_gelu, dropout, gelu, softmax, swiglu
from xtrain.ops.arithmetic import (
    add,
    divide,
    exp,
    log,
    multiply,
    power,
    relu,
    sigmoid,
    sqrt,
    subtract,
    tanh,
    where,
)
from xtrain.ops.attention import attention, rope
from xtrain.ops.loss import cross_entropy
from xtrain.ops.mlp import gelu_mlp
from xtrain.ops.norm import add_norm, layer_norm, rms_norm
from xtrain.ops.products import grouped_linear, linear, matmul
from xtrain.ops.reductions import amax, mean, sum
from xtrain.ops.views import cat, embedding, index, permute, reshape, split

__all__ = [
    "add", "add_norm", "amax", "attention", "bias_gelu", "cat", "cross_entropy", "divide",
    "dropout", "embedding", "exp", "gelu", "gelu_mlp", "grouped_linear", "index", "layer_norm",
    "linear", "log", "matmul", "mean", "multiply", "permute", "power", "relu", "reshape",
    "rms_norm", "rope", "sigmoid", "softmax", "split", "sqrt", "subtract", "sum", "swiglu", "tanh",
    "where",
]  # fmt: skip
