"""What `compute.fused` does. Nothing here changes what a model computes; start at `patterns.py`."""

from xtrain import autograd
from xtrain.fusion import fp8  # noqa: F401
from xtrain.fusion.patterns import PATTERNS

autograd.patterns.update(PATTERNS)
