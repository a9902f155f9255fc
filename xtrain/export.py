"""Write a run's model and tokenizer as a folder that transformers loads."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from xtrain import backend, cli, hub
from xtrain.errors import XtrainError
from xtrain.pretrained import read_model

__all__ = ["export"]


def export(source: str | Path, folder: str | Path) -> Path:
    """Write into a new or empty folder. Returns the path that the weights were read from."""
    folder = Path(os.path.expanduser(folder))
    if os.path.lexists(folder) and not (folder.is_dir() and not os.listdir(folder)):
        raise XtrainError(f"{folder} exists and is not an empty folder. Name a new one")
    found = read_model(source)
    with backend.use(device="cpu"):
        found.build()  # refuses weights that are not those of one of our families
    hub.write_folder(folder, found.config, found.weights, found.tokenizer)
    return found.path


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain export", description=__doc__)
    parser.add_argument(
        "run", metavar="RUN", help="a run folder for its best weights, or a checkpoint in it"
    )
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    args = parser.parse_args(argv)
    print(f"Exported {export(args.run, args.folder)} to {args.folder}")


if __name__ == "__main__":
    main()
