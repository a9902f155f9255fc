"""What `compute.fused` does. Nothing here changes what a model computes.

`patterns.py` lists what is fused, and `lazy.py` puts ops off until their consumer is known.
`chain.py` then turns a chain of lazy ops into a program, `rules.py` differentiates that, and
`fused.py` runs it as one op. The other files each hold the patterns of one kind of op.
"""

import inspect

from xtrain import autograd
from xtrain.fusion.patterns import PATTERNS

autograd.patterns.update({inspect.unwrap(op): pattern for op, pattern in PATTERNS.items()})
