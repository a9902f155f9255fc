"""Tokens on disk: our own shards, nanoGPT's and llm.c's. docs/formats.md describes the formats."""

import hashlib
import pickletools
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from xtrain.data.cache import cached, identify
from xtrain.data.examples import Conversations, Examples
from xtrain.data.records import Record
from xtrain.data.sources import inside
from xtrain.data.splits import Split
from xtrain.data.streaming import encode_conversations, encode_documents, encode_pairs
from xtrain.data.tokenizer import Tokenizer
from xtrain.errors import XtrainError

TokenType = Literal["<u2", "<u4"]
FORMAT = 1
MANIFEST = "shards.json"
# From the magic number of an llm.c shard to its version and its type of token.
_LLMC: dict[int, tuple[int, TokenType]] = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_LLMC_HEADER_BYTES = 1024
SCAN_BYTES = 1 << 22  # read at a time
_T = TypeVar("_T")


class Entry(msgspec.Struct, omit_defaults=True):
    """What the manifest says of one file."""

    dtype: TokenType
    tokens: int
    examples: int | None  # None for running text
    turns: int | None = None  # the assistant's, if the examples are conversations


class _Version(msgspec.Struct):
    format: int


class _Manifest(_Version):
    files: dict[str, Entry]


class _Scan(msgspec.Struct):
    sha256: str
    largest: int


class _Shard(NamedTuple):
    path: Path
    entry: Entry
    offset: int  # the bytes of its header


# ---- Writing ----


def write_documents(path: Path, tokenizer: Tokenizer, records: Iterable[Record]) -> Entry:
    """One end token goes between documents, unless the text itself has one there."""
    entry = _empty_entry(tokenizer)
    needs_separator = False
    with path.open("wb") as file:
        for chunks in encode_documents(tokenizer, records):
            ids = next(chunks)
            starts_with_one = len(ids) > 0 and int(ids[0]) in tokenizer.end_tokens
            if needs_separator and not starts_with_one:
                _append(file, entry, tokenizer.end_tokens[:1])
            _append(file, entry, ids)
            for ids in chunks:
                _append(file, entry, ids)
            needs_separator = not _has_ended(tokenizer, ids)
    return entry


def write_pairs(path: Path, tokenizer: Tokenizer, records: Iterable[Record]) -> Entry:
    """An end token follows each completion, unless the completion ends with one."""
    entry = _empty_entry(tokenizer)
    index = array("q")
    with path.open("wb") as file:
        for ids, spans in encode_pairs(tokenizer, records):
            prompt_length = int(spans[0, 0])
            index.append(entry.tokens + prompt_length)
            _append(file, entry, ids)
            if not _has_ended(tokenizer, ids[prompt_length:]):
                _append(file, entry, tokenizer.end_tokens[:1])
            index.append(entry.tokens)
    path.with_suffix(".index").write_bytes(np.array(index, "<i8").tobytes())
    entry.examples = len(index) // 2
    return entry


def write_conversations(
    path: Path, tokenizer: Tokenizer, records: Iterable[Record], context: int
) -> Entry:
    entry = _empty_entry(tokenizer)
    entry.examples = 0
    turns = array("q")
    with path.open("wb") as file:
        for ids, spans in encode_conversations(tokenizer, records, context):
            start = entry.tokens
            for first, stop in spans.tolist():
                turns.extend([start, start + first, start + stop])
            _append(file, entry, ids)
            entry.examples += 1
    path.with_suffix(".turns").write_bytes(np.array(turns, "<i8").tobytes())
    entry.turns = len(turns) // 3
    return entry


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    (folder / "tokenizer.json").write_bytes(tokenizer.to_json().encode())


def write_manifest(folder: Path, tokenizer: Tokenizer, files: dict[str, Entry]) -> None:
    write_tokenizer(folder, tokenizer)
    (folder / MANIFEST).write_bytes(msgspec.json.encode(_Manifest(FORMAT, files)))


def _empty_entry(tokenizer: Tokenizer) -> Entry:
    return Entry("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4", tokens=0, examples=None)


def _append(file: BinaryIO, entry: Entry, ids: np.ndarray | tuple[int, ...]) -> None:
    file.write(np.asarray(ids, entry.dtype).tobytes())
    entry.tokens += len(ids)


def _has_ended(tokenizer: Tokenizer, ids: np.ndarray) -> bool:
    return len(ids) > 0 and int(ids[-1]) in tokenizer.end_tokens


# ---- Reading ----


def open_shards(files: list[Path], tokenizer: Tokenizer) -> tuple[Split, str]:
    """The files as one split, and a hash of its content. Every id is checked, once."""
    shards = [_describe(file) for file in files]
    scan = _cached_scan(shards)
    if scan.largest >= tokenizer.vocab_size:
        culprit = f"{files[0]} or a later shard" if len(files) > 1 else files[0]
        raise XtrainError(
            f"{culprit} holds token {scan.largest:,}, but the tokenizer has only "
            f"{tokenizer.vocab_size:,}: it is damaged, or was made with another data.tokenizer"
        )
    parts = [_map(path, entry.dtype, entry.tokens, offset) for path, entry, offset in shards]
    if all(shard.entry.examples is None for shard in shards):
        return Split(*parts), scan.sha256
    if len(shards) > 1:
        raise XtrainError(f"{files[0]}: shards of examples cannot be joined")
    table = _read_table(files[0], shards[0].entry)
    kind = Examples if shards[0].entry.turns is None else Conversations
    return kind(parts[0], table), scan.sha256 + hashlib.sha256(table.data).hexdigest()


def recorded_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer that the shards in a folder were made with, if they say."""
    has_manifest = (folder / MANIFEST).exists()
    if has_manifest:
        _read_manifest(folder)  # a newer format is named as such, whatever else has changed
    if has_manifest or (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(inside(folder / "tokenizer.json"))
    if (folder / "meta.pkl").is_file():
        return _read_meta(inside(folder / "meta.pkl"))
    return None


def _read_meta(path: Path) -> Tokenizer:
    """nanoGPT's characters. Loading a pickle can run code, so its constants are only listed."""
    try:
        values = [value for _, value, _ in pickletools.genops(_read_small(path))]
    except ValueError:
        values = []
    letters = list(dict.fromkeys(v for v in values if isinstance(v, str) and len(v) == 1))
    is_a_vocabulary = (
        letters
        and letters == sorted(letters)
        and "itos" in values
        and len(letters) in values  # its vocab_size
        and not any("\ud800" <= letter <= "\udfff" for letter in letters)  # half a character
    )
    if not is_a_vocabulary:
        raise XtrainError(f"{path} is not a list of characters: put a tokenizer.json beside it")
    return Tokenizer.from_characters(letters)


def _describe(path: Path) -> _Shard:
    size = path.stat().st_size
    header = np.fromfile(path, "<i4", count=3).tolist()
    offset = 0
    if (path.parent / MANIFEST).exists():
        entry = _read_manifest(path.parent).files.get(path.name)
        if entry is None:
            raise XtrainError(f"{path} is not listed in the {MANIFEST} beside it")
    elif len(header) == 3 and header[0] in _LLMC:
        version, dtype = _LLMC[header[0]]
        if header[1] != version:
            raise XtrainError(f"{path} is an llm.c shard of version {header[1]}, not {version}")
        entry = Entry(dtype, header[2], examples=None)
        offset = _LLMC_HEADER_BYTES
    else:
        entry = Entry("<u2", size // 2, examples=None)  # nanoGPT's have no header
    if entry.tokens < 0 or size != offset + entry.tokens * np.dtype(entry.dtype).itemsize:
        raise XtrainError(f"{path} is damaged: {size:,} bytes are not {entry.tokens:,} tokens")
    return _Shard(path, entry, offset)


def _read_manifest(folder: Path) -> _Manifest:
    path = inside(folder / MANIFEST)
    if (version := _read_json(path, _Version).format) != FORMAT:
        raise XtrainError(
            f"{path} has format {version}, and this xtrain reads {FORMAT}: upgrade it"
        )
    return _read_json(path, _Manifest)


def _read_table(shard: Path, entry: Entry) -> np.ndarray:
    """The .index of prompts and completions, or the .turns of conversations."""
    has_turns = entry.turns is not None
    path = inside(shard.with_suffix(".turns" if has_turns else ".index"))
    rows, columns = (entry.turns, 3) if has_turns else (entry.examples, 2)
    damaged = XtrainError(f"{path} is damaged or missing")
    if rows is None or not path.is_file() or path.stat().st_size // (8 * columns) != rows:
        raise damaged
    table = np.fromfile(path, "<i8", rows * columns).reshape(rows, columns)

    # In both tables, the last two columns are where a run of targets starts and stops.
    first, stop = table.T[-2:]
    stops = np.append(0, stop)
    previous_stop = stops[:-1]
    in_order = (previous_stop <= first) & (first <= stop)
    if has_turns:
        conversation = table[:, 0]
        opens_a_conversation = conversation == previous_stop
        continues_one = conversation == np.append(0, conversation)[:-1]
        in_order &= (opens_a_conversation | continues_one) & (first < stop)
    if not in_order.all() or stops[-1] != entry.tokens:
        raise damaged
    return table


def _cached_scan(shards: list[_Shard]) -> _Scan:
    """Read rather than mapped, so that a large corpus leaves no pages behind in our memory."""

    def write(folder: Path) -> None:
        content = hashlib.sha256()
        largest = 0
        for path, entry, offset in shards:
            with path.open("rb") as file:
                file.seek(offset)
                while len(block := np.frombuffer(file.read(SCAN_BYTES), entry.dtype)):
                    content.update(block.astype("<u4").data)
                    largest = max(largest, int(block.max()))
        (folder / "scan.json").write_bytes(msgspec.json.encode(_Scan(content.hexdigest(), largest)))

    layouts = [(e.dtype, e.tokens, offset, e.examples, e.turns) for _, e, offset in shards]
    key = (identify(shard.path for shard in shards), layouts)
    return _read_json(cached("scans", key, write) / "scan.json", _Scan)


def _map(path: Path, dtype: str, count: int, offset: int = 0) -> np.ndarray:
    if count == 0:  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    # A plain array slices faster than an np.memmap.
    return np.asarray(np.memmap(path, dtype, "r", offset, count))


def _read_json(path: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(_read_small(path), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise XtrainError(f"{path} is damaged: {error}") from None


def _read_small(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > 1 << 20:
        raise XtrainError(f"{path} is damaged: expected a file of at most 1 MiB")
    return path.read_bytes()
