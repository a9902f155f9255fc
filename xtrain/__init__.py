"""xtrain: a transformer trainer that you can read. docs/api.md describes the public names."""

from xtrain import backend, fusion, nn, ops, optim  # noqa: F401
from xtrain.activation_checkpointing import recompute
from xtrain.autograd import Op, no_grad
from xtrain.backend import use
from xtrain.backend.types import bfloat16, float16, float32, float64, int32
from xtrain.config import Config, load_config
from xtrain.diagnostics.gradcheck import gradcheck
from xtrain.errors import XtrainError
from xtrain.ops.randomness import manual_seed
from xtrain.ops.shapes import arange, ones, zeros
from xtrain.tensor import Tensor, tensor

__version__ = "0.1.0"
__all__ = [
    "Config", "Op", "Tensor", "XtrainError", "arange", "backend", "bfloat16", "float16", "float32",
    "float64", "gradcheck", "int32", "load_config", "manual_seed", "nn", "no_grad", "ones", "ops",
    "optim", "recompute", "tensor", "use", "zeros",
]  # fmt: skip
