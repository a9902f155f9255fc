"""A warning for a positional argument that PyTorch would take in another sense."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from xtrain.autograd import Function


def unlike_pytorch(index: int, kind: Any, ours: str, theirs: str) -> Callable[[Function], Function]:
    """Warn if the method's argument at `index`, where `self` is 0, is of the type `kind`."""

    def decorate(method: Function) -> Function:
        @functools.wraps(method)
        def call(*args: Any, **options: Any) -> Any:
            if len(args) > index and isinstance(args[index], kind):
                warnings.warn(
                    f"{type(args[0]).__name__} takes {args[index]} as `{ours}`, where PyTorch has "
                    f"`{theirs}`; give the argument by name",
                    stacklevel=2,
                )
            return method(*args, **options)

        return call  # type: ignore[return-value]

    return decorate
