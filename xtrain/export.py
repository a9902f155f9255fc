"""Write a run's model and tokenizer as a folder that transformers loads."""

import argparse
import dataclasses
import json
import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from xtrain import backend, checkpoint, cli, hub
from xtrain.autograd import no_grad
from xtrain.backend.types import float32
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.hub.adapter import write_adapter
from xtrain.hub.families import model_type
from xtrain.hub.folder import CONFIG, tokenizer_files
from xtrain.hub.layout import links
from xtrain.hub.staging import require_empty, staging
from xtrain.models import GPT2, Llama
from xtrain.pretrained import Pretrained, read_model
from xtrain.tensor import tensor

__all__ = ["export"]
TOLERANCE = 1e-3  # of the largest logit. Rounding in float32 comes to 1e-6 to 1e-4 of it
MAX_POSITIONS, MAX_LOGITS = 1024, 1 << 26
_QWEN_SPLIT = r"\\p{L}+|\\p{N}| ?"  # from the pattern in Qwen's tokenizer.json: digits stand alone


def export(source: str | Path, folder: str | Path, *, adapter: bool = False) -> Path:
    """Export a model into a new or empty folder, and return the path that it was read from.

    With `adapter`, the LoRA weights are written alone, and not merged into the model's.
    """
    folder = Path(os.path.expanduser(folder))
    require_empty(folder)
    found = read_model(source)
    kind = model_type(found.config)
    with _on_cpu():
        built = type(found.build())  # refuses weights that are not those of the source
    if built not in (GPT2, Llama):
        raise XtrainError(f"{built.__name__} cannot be exported: transformers has no class for it")
    saved = _run_with_adapters(source, found) if adapter else None
    with staging(folder) as draft:
        hub.write_folder(draft, found.config, found.weights, found.tokenizer)
        obstacle = compare_with_transformers(draft, found)
        if saved:  # the merged model has shown that transformers' class computes what ours does
            for file in draft.iterdir():
                file.unlink()
            _write_adapter(draft, saved)
    if obstacle:
        warnings.warn(f"the export's logits were not compared with ours: {obstacle}", stacklevel=1)
    if kind == "qwen2" and _QWEN_SPLIT not in found.tokenizer.to_json():
        warnings.warn(
            "for a Qwen2 model, AutoTokenizer splits text by Qwen's rules and not by this "
            "tokenizer's. Load it with PreTrainedTokenizerFast.from_pretrained",
            stacklevel=1,
        )
    return found.path


def _run_with_adapters(source: str | Path, found: Pretrained) -> checkpoint.Checkpoint:
    """The checkpoint before merging. All that it learnt must be in adapters that PEFT can place."""
    saved = None if found.path.is_dir() else checkpoint.load(found.path, own_model=True)
    if saved is None or not saved.config.model.lora:
        raise XtrainError(f"{source} has no adapter: it is not a run with model.lora")
    if not saved.config.model.init:
        raise XtrainError(
            f"{source} had no model.init, so its adapter fits no other model. Leave out --adapter"
        )
    _, frozen = checkpoint.load_base(found.path.with_name(checkpoint.BASE))
    names = [link.ours for link in links(found.config) if link.ours in saved.weights]
    changed = [x for x in names if not np.array_equal(saved.weights[x], frozen.get(x, ()))]
    if changed:
        raise XtrainError(
            f"the run also trained {', '.join(changed[:4])}, which a LoRA adapter cannot express. "
            "Leave out --adapter"
        )
    return saved


def _write_adapter(folder: Path, saved: checkpoint.Checkpoint) -> None:
    """With the tokenizer, since the run may have given it a chat template."""
    config, tokenizer = saved.config.model, saved.tokenizer
    base: str | None = config.init
    rows = tokenizer.hub_settings.get("model", {}).get("vocab_size", tokenizer.vocab_size)
    if os.path.exists(config.init) and not Path(config.init, CONFIG).exists():
        warnings.warn(
            f"the adapter is for the run {config.init}: export that too, and load it on the result",
            stacklevel=1,
        )
        base = None
        rows = tokenizer.vocab_size
    write_adapter(folder, replace(config, vocab_size=rows), saved.weights, base)
    for name, text in tokenizer_files(config, tokenizer).items():
        (folder / name).write_text(text + "\n", "utf-8")


def _on_cpu() -> AbstractContextManager[None]:
    return backend.using(backend.choose(device="cpu", precision="fp32"))


def compare_with_transformers(folder: Path, ours: Pretrained) -> str | None:
    """Refuse a folder that differs from `ours`. If they cannot be compared, return why not.

    An edit to the model's source shows in nothing else. PyTorch is imported here and nowhere else.
    """
    name = json.loads((folder / CONFIG).read_bytes())["architectures"][0]
    try:
        import_module("torch")  # transformers imports without it, and then has no models
        their_class = getattr(import_module("transformers"), name)
    except Exception as error:  # an install can be absent, too old or broken
        return f"that needs torch and transformers ({str(error)[:200]})"
    _compare(their_class, folder, ours)
    variant = _exaggerated(ours)
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        hub.write_folder(Path(scratch), variant.config, variant.weights, variant.tokenizer)
        _compare(their_class, Path(scratch), variant)
    return None


def _exaggerated(ours: Pretrained) -> Pretrained:
    """The same source, with two layers of large random weights. A barely trained model works near
    0, where a soft cap does nothing and one activation is much like another."""
    config = replace(ours.config, layers=min(ours.config.layers, 2), vocab_size=320)
    rng = np.random.default_rng(0)
    weights = {}
    for link in links(config):
        if link.ours in ours.weights:
            x = rng.standard_normal(link.shape, float32)
            weights[link.ours] = x * (1.5 / x.shape[-1] ** 0.5) if x.ndim > 1 else 1 + x / 4
    weights["final_norm.weight"] *= 10
    return dataclasses.replace(
        ours, config=config, weights=weights, tokenizer=Tokenizer.from_bytes()
    )


def _compare(their_class: Any, folder: Path, ours: Pretrained) -> None:
    # Rounding can tip a router's close choice, which changes the rest of that sequence. So experts
    # get several short ones, and the best counts.
    rows, positions = (4, 128) if ours.config.experts else (1, MAX_POSITIONS)
    vocab = ours.tokenizer.vocab_size
    length = min(ours.config.longest, positions, MAX_LOGITS // (rows * vocab))
    ids = np.random.default_rng(0).integers(0, vocab, (rows, length))
    with _on_cpu(), no_grad():  # one model in memory at a time
        logits = ours.build()(tensor(ids)).numpy()[..., :vocab]
    difference = _their_logits(their_class, folder, ids)
    difference -= logits
    error = np.abs(difference).max((1, 2)).min()
    largest = np.abs(logits).max()
    if not error <= TOLERANCE * largest:
        raise XtrainError(
            f"the export would be a different model: {their_class.__name__}'s logits differ from "
            f"ours by {error:.2g}, where the largest is {largest:.2g}. An edit to the model's "
            "source cannot be exported; a key, such as model.activation, can"
        )


def _their_logits(their_class: Any, folder: Path, ids: np.ndarray) -> np.ndarray:
    torch = import_module("torch")
    logging = import_module("transformers.utils.logging")
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model = their_class.from_pretrained(folder.absolute(), local_files_only=True)
    finally:
        if shown:
            logging.enable_progress_bar()
    with torch.no_grad():
        return model(torch.tensor(ids, device=model.device), use_cache=False).logits.cpu().numpy()


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain export", description=__doc__)
    parser.add_argument(
        "run", metavar="RUN", help="a run folder for its best weights, or a checkpoint in it"
    )
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--adapter", action="store_true", help="write the LoRA weights alone, for PEFT"
    )
    args = parser.parse_args(argv)
    print(f"Exported {export(args.run, args.folder, adapter=args.adapter)} to {args.folder}")


if __name__ == "__main__":
    main()
