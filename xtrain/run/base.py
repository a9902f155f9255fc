"""A run's frozen weights, which are written once. Its checkpoints hold only the rest."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from xtrain import checkpoint, nn
from xtrain.checkpoint import BASE, BEST, LAST
from xtrain.errors import XtrainError
from xtrain.tuning.freeze import Frozen


class Base:
    def __init__(self, folder: Path) -> None:
        self.path, self.checksum = folder / BASE, ""
        self._seen: Any = None

    def rest_of(self, model: nn.Module) -> dict[str, np.ndarray]:
        """See that the file is there, and return the part of `state_dict` that it lacks. That
        includes a frozen weight that has since been given other values."""
        saved = model.saved_tensors()
        if not (frozen := {name: x for name, x in saved.items() if isinstance(x, Frozen)}):
            return model.state_dict()
        if not self._seen or self._seen != self._stamp():  # it may have been deleted meanwhile
            self._settle(frozen)
        stored = {name for name, x in frozen.items() if x.in_base and not x.data_handed_out}
        return {name: nn.module.stored_form(x) for name, x in saved.items() if name not in stored}

    def _settle(self, frozen: dict[str, Frozen]) -> None:
        """A whole base is never replaced while a checkpoint may stand on it."""
        weights = None
        if any(self.path.with_name(name).exists() for name in (LAST, BEST)):
            with contextlib.suppress(XtrainError):
                self.checksum, weights = checkpoint.load_base(self.path, self.checksum)
        if weights is None:
            self.checksum = checkpoint.save_base(
                self.path, {k: x.numpy() for k, x in frozen.items()}
            )
        for name, x in frozen.items():
            x.in_base = weights is None or np.array_equal(x.numpy(), weights.get(name, ()))
        self._seen = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            return (status := self.path.stat()).st_size, status.st_mtime_ns
        return None
