"""Turn Parquet files into the JSON Lines that xtrain reads, keeping one column of text.

pip install pyarrow
python data/parquet_to_jsonl.py OUTPUT_FOLDER FILE.parquet ...
"""

import argparse
import json
import sys
from pathlib import Path

import pyarrow.parquet

from xtrain.files import replace_atomically


def convert(source: Path, target: Path, column: str) -> None:
    table = pyarrow.parquet.ParquetFile(source)
    if column not in (names := table.schema_arrow.names):
        raise ValueError(f"it has no column {column!r}, only {names}. Set --column")
    batches = table.iter_batches(1000, columns=[column])
    target.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(target) as temporary, temporary.open("w", encoding="utf-8") as file:
        for batch in batches:
            for text in filter(None, batch.column(0).to_pylist()):
                file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--column", default="text")
    args = parser.parse_args()
    if len({source.stem for source in args.files}) < len(args.files):
        parser.error("two files have the same name: convert them into different folders")
    for source in args.files:
        try:
            convert(source, args.folder / f"{source.stem}.jsonl", args.column)
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            sys.exit(f"cannot convert {source}: {error}")
        print(args.folder / f"{source.stem}.jsonl")


if __name__ == "__main__":
    main()
