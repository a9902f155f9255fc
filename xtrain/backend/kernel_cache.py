"""Compiled kernels on the disk, for the GPU and for the CPU.

The caller chooses a name that changes whenever the code would. An entry is one file: a SHA-256 and
then the code. It appears whole or not at all, so any number of processes may share the cache
without a lock. The digest keeps damaged code from the loaders, which would trust it and crash.
"""

import contextlib
import hashlib
from pathlib import Path

from xtrain.files import cache_dir, replace_atomically

_DIGEST_BYTES = 32


def read(name: str) -> bytes | None:
    """The code, or None if its entry is missing or damaged."""
    try:
        entry = _file(name).read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if digest == hashlib.sha256(code).digest() else None


def write(name: str, code: bytes) -> None:
    file = _file(name)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        file.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(file) as temporary:
            temporary.write_bytes(hashlib.sha256(code).digest() + code)


def _file(name: str) -> Path:
    return cache_dir() / "kernels" / f"{name}.kernel"
