"""The NumPy backend's primitives, each made to wait for the kernels that were queued before it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xtrain.backend import cpu
from xtrain.backend.compiled import ahead

if TYPE_CHECKING:
    from xtrain.backend.cpu import *  # noqa: F403


def _in_turn(primitive: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(primitive)
    def call(*args: Any, **options: Any) -> Any:
        ahead.sync()
        return primitive(*args, **options)

    return call


globals().update({name: _in_turn(getattr(cpu, name)) for name in cpu.__all__})
overlap = cpu.overlap  # it touches no array
