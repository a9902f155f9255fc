"""Opening a MODEL: a run folder, one of its safetensors files, a Hugging Face folder or a hub name."""

import dataclasses
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from xtrain import backend, checkpoint
from xtrain.backend.types import bfloat16
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.models import Transformer, build_model

__all__ = ["load_model"]


@dataclasses.dataclass
class Pretrained:
    config: ModelConfig
    weights: dict[str, np.ndarray]
    tokenizer: Tokenizer

    def config_for_tuning(self, asked: ModelConfig) -> ModelConfig:
        """The weights fix the architecture. The run keeps only how it wants to train them."""
        if asked.context > self.config.longest:
            raise XtrainError(
                f"model.context = {asked.context}: expected at most the {self.config.longest} positions of {asked.init}"
            )
        kept = {key: getattr(asked, key) for key in ("context", "dropout", "balance", "init")}
        return replace(self.config, positions=self.config.longest, **kept)


def read_model(source: str | Path) -> Pretrained:
    path = Path(source).expanduser()
    if path.is_dir():  # a run's best weights, if it was ever evaluated
        path = next(
            (
                path / name
                for name in ("best.safetensors", "checkpoint.safetensors")
                if (path / name).is_file()
            ),
            path,
        )
    if not path.is_file():
        raise XtrainError(f"{source} is not a run folder with a checkpoint")
    saved = checkpoint.load(path)
    return Pretrained(saved.config.model, saved.weights, saved.tokenizer)


def load_model(source: str | Path) -> tuple[Transformer, Tokenizer]:
    """A model for sampling and scoring, on the current device, and its tokenizer."""
    found = read_model(source)
    model = build_model(found.config).eval()
    model.load_state_dict(found.weights)
    if backend.current().dtype == bfloat16:
        for parameter in model.parameters():
            parameter._bf16 = backend.cast(parameter.data, bfloat16)
    return model, found.tokenizer
