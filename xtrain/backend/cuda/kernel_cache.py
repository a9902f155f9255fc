"""Compiled kernels on the disk, which any number of processes may share without a lock.

An entry is one file: a SHA-256, the PTX, a zero byte and the cubin. The two must come from the same
process, because the PTX names the cubin's function, and numba numbers its functions as it meets
them. The digest keeps damaged code from the driver, which trusts a cubin's own account of its size.
"""

import contextlib
import hashlib
from pathlib import Path

from xtrain.files import cache_dir, replace_atomically


def read(name: str) -> tuple[bytes, str] | None:
    """The cubin and the PTX, or None if there is no whole entry."""
    try:
        content = _file(name).read_bytes()
    except OSError:
        return None
    digest, code = content[:32], content[32:]
    if digest != hashlib.sha256(code).digest():
        return None
    ptx, _, cubin = code.partition(b"\0")
    return cubin, ptx.decode()


def write(name: str, cubin: bytes, ptx: str) -> None:
    file, code = _file(name), ptx.encode() + b"\0" + cubin
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        file.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(file) as temporary:
            temporary.write_bytes(hashlib.sha256(code).digest() + code)


def _file(name: str) -> Path:
    return cache_dir() / "kernels" / f"{name}.kernel"
