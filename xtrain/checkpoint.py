"""The checkpoint format, as docs/formats.md describes it: a safetensors file, and no pickle."""

import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from xtrain.config import Config, config_from_dict, config_to_dict
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.files import replace_atomically

FORMAT_VERSION = 1


@dataclasses.dataclass
class Checkpoint:
    config: Config
    tokenizer: Tokenizer
    step: int
    weights: dict[str, np.ndarray]
    optimizer: dict[str, np.ndarray]  # empty in best.safetensors
    corpus: str = ""  # the fingerprint of the tokens trained on
    seconds: float = 0.0
    val_loss: float | None = None


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(np.ascontiguousarray(tensors[name]).data, total)
    return f"{total:08x}"


def save(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"model.{name}": x for name, x in checkpoint.weights.items()}
    tensors |= {f"optim.{name}": x for name, x in checkpoint.optimizer.items()}
    if not all(np.isfinite(x).all() for x in tensors.values()):
        raise XtrainError(
            f"training diverged at step {checkpoint.step}: the weights are not finite. Try a lower optim.lr"
        )
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "step": str(checkpoint.step),
        "config": json.dumps(config_to_dict(checkpoint.config)),
        "tokenizer": checkpoint.tokenizer.to_json(),
        "corpus": checkpoint.corpus,
        "seconds": json.dumps(checkpoint.seconds),
        "val_loss": json.dumps(checkpoint.val_loss),
        "crc32": _checksum(tensors),
    }
    try:
        with replace_atomically(path) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise XtrainError(f"cannot write {path}: {error}. Any earlier one is untouched") from None


def load(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "format_version" not in metadata:
                raise XtrainError("it is not an xtrain checkpoint")
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise XtrainError(
                    f"it has format version {version}, and this xtrain reads up to {FORMAT_VERSION}. Upgrade xtrain"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != metadata["crc32"]:
            raise ValueError("its checksum does not match")

        def part(prefix: str) -> dict[str, np.ndarray]:
            return {
                name.removeprefix(prefix): x
                for name, x in tensors.items()
                if name.startswith(prefix)
            }

        return Checkpoint(
            config_from_dict(json.loads(metadata["config"])),
            Tokenizer.from_json(metadata["tokenizer"]),
            int(metadata["step"]),
            part("model."),
            part("optim."),
            metadata["corpus"],
            float(metadata["seconds"]),
            json.loads(metadata["val_loss"]),
        )
    except XtrainError as error:
        raise XtrainError(f"cannot use {path}: {error}") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise XtrainError(f"{path} is damaged: {error}") from None
