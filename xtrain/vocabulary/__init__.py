"""The rest of PyTorch's everyday names, as short compositions of the core's ops.

`xtrain`, `ops` and `nn` load them when one is first asked for. They need no kernels of their own,
since fusion makes a composition fast. An argument that is not supported raises.
"""

# ruff: noqa: F403

import math

import numpy as np

from xtrain.autograd import no_grad
from xtrain.backend import types
from xtrain.vocabulary import creation, linalg, losses, mathematics, matmuls, shapes
from xtrain.vocabulary.creation import *
from xtrain.vocabulary.init import normal_ as normal_
from xtrain.vocabulary.init import uniform_ as uniform_
from xtrain.vocabulary.losses import *
from xtrain.vocabulary.mathematics import *
from xtrain.vocabulary.matmuls import *
from xtrain.vocabulary.shapes import *

half, float, double = types.float16, types.float32, types.float64
int, long = types.int32, types.int64
dtype, Size = np.dtype, tuple
inf, nan, pi = math.inf, math.nan, math.pi
inference_mode = no_grad

__all__ = [
    "Size", "double", "dtype", "float", "half", "inf", "inference_mode", "int", "linalg", "long",
    "nan", "normal_", "pi", "uniform_",
]  # fmt: skip
for _family in creation, losses, mathematics, matmuls, shapes:
    __all__ += _family.__all__
