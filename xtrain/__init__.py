"""xtrain: a transformer trainer that you can read. docs/reference.md describes the public names."""

import importlib
import importlib.util

from xtrain import backend, nn, ops, optim
from xtrain.autograd import Op, no_grad
from xtrain.backend import use
from xtrain.backend.types import bfloat16, float16, float32, float64, int32, int64
from xtrain.backend.types import bool_ as bool
from xtrain.config import Config, load_config
from xtrain.errors import XtrainError
from xtrain.forward_pass import manual_seed
from xtrain.on_demand import on_demand
from xtrain.ops import arange, ones, rand, randint, randn, zeros
from xtrain.tensor import Tensor, tensor

# The imports above are the core, which needs nothing else. The rest plugs in, or loads on demand.
if importlib.util.find_spec("xtrain.fusion"):
    importlib.import_module("xtrain.fusion")
__getattr__, __dir__ = on_demand(
    __name__,
    "xtrain.ops",
    "xtrain.vocabulary",
    gradcheck="xtrain.diagnostics.gradcheck",
    recompute="xtrain.activation_checkpointing",
    where="xtrain.vocabulary.shapes",
)

__version__ = "0.1.0"
__all__ = [
    "Config", "Op", "Tensor", "XtrainError", "arange", "backend", "bfloat16", "bool", "float16",
    "float32", "float64", "gradcheck", "int32", "int64", "load_config", "manual_seed", "nn",
    "no_grad", "ones", "ops", "optim", "rand", "randint", "randn", "recompute", "tensor", "use",
    "zeros",
]  # fmt: skip
