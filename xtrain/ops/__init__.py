"""Differentiable functions of tensors. Each file holds one family, forward beside backward.

The rest of PyTorch's names are compositions of these, and come from `xtrain.vocabulary`.
"""

from xtrain.on_demand import on_demand
from xtrain.ops import along as along
from xtrain.ops import in_place as in_place
from xtrain.ops import masks as masks
from xtrain.ops import views as views
from xtrain.ops.activations import dropout, erf, gelu, softmax, swiglu
from xtrain.ops.along import argmax, cumsum, gather, topk
from xtrain.ops.arithmetic import (
    add,
    divide,
    exp,
    log,
    multiply,
    relu,
    sigmoid,
    sqrt,
    subtract,
    tanh,
    where,
)
from xtrain.ops.attention import attention
from xtrain.ops.functions import (
    abs,
    clamp,
    cos,
    floor_divide,
    log_softmax,
    logsumexp,
    maximum,
    minimum,
    power,
    remainder,
    rsqrt,
    silu,
    sin,
    softplus,
    var,
)
from xtrain.ops.grouped import grouped_linear
from xtrain.ops.indexing import index, index_put
from xtrain.ops.joins import cat
from xtrain.ops.loss import cross_entropy
from xtrain.ops.masks import masked_fill, tril, triu
from xtrain.ops.matmuls import linear, matmul
from xtrain.ops.norms import layer_norm, rms_norm
from xtrain.ops.random import bernoulli, rand, rand_like, randint, randint_like, randn, randn_like
from xtrain.ops.reductions import amax, mean, sum
from xtrain.ops.rotary import rotate
from xtrain.ops.routing import combine, count_choices, dispatch, route
from xtrain.ops.shapes import (
    arange,
    chunk,
    clone,
    expand,
    flatten,
    ones,
    squeeze,
    stack,
    unsqueeze,
    zeros,
)
from xtrain.ops.views import embedding, permute, reshape, split, transpose

pow = power
__getattr__, __dir__ = on_demand(
    __name__, "xtrain.vocabulary", with_tensor_methods="xtrain.vocabulary.data"
)

__all__ = [
    "abs", "add", "amax", "arange", "argmax", "attention", "bernoulli", "cat", "chunk", "clamp",
    "clone", "combine", "cos", "count_choices", "cross_entropy", "cumsum", "dispatch", "divide",
    "dropout", "embedding", "erf", "exp", "expand", "flatten", "floor_divide", "gather", "gelu",
    "grouped_linear", "index", "index_put", "layer_norm", "linear", "log", "log_softmax",
    "logsumexp", "masked_fill", "matmul", "maximum", "mean", "minimum", "multiply", "ones",
    "permute", "pow", "power", "rand", "rand_like", "randint", "randint_like", "randn",
    "randn_like", "relu", "remainder", "reshape", "rms_norm", "rotate", "route", "rsqrt", "sigmoid",
    "silu", "sin", "softmax", "softplus", "split", "sqrt", "squeeze", "stack", "subtract", "sum",
    "swiglu", "tanh", "topk", "transpose", "tril", "triu", "unsqueeze", "var", "where", "zeros",
]  # fmt: skip
