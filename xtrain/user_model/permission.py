"""Which class a run may import. That is kept in the user's own state, and never in the folder.

A note there says what its user named for the folder at one path. It holds only while that folder
is the one that xtrain wrote, as shown by facts of the file system that no copy or archive can set.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from xtrain.config.family import file_of
from xtrain.data.cache import digest, identify
from xtrain.errors import XtrainError, quoted
from xtrain.files import replace_atomically

ORIGIN = ".origin.json"  # written once, when a run folder is made


class _Note(msgspec.Struct):
    family: str
    known_as: list[str]  # in the folder's files, which may be from before the class moved
    seal: str


def grant(run: Path, family: str, formerly: Sequence[str]) -> None:
    """For a class that the user has named, or that `allowed` gave."""
    note = _Note(family, [family, *formerly], _seal(run, family))
    path = _note_path(run)
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with replace_atomically(path) as temporary:
        temporary.write_bytes(msgspec.json.encode(note))


def allowed(run: Path, recorded: str) -> str:
    """The class to import where the folder says `recorded`, or "" if there is none."""
    with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
        note = msgspec.json.decode(_note_path(run).read_bytes(), type=_Note)
        if recorded in note.known_as and note.seal == _seal(run, note.family):
            return note.family
    return ""


def refusal(source: Path, family: str) -> XtrainError:
    return XtrainError(
        f"{source} needs a class that you have not named for it on this machine, and importing "
        "it runs its code. If you trust that code, add to the command: "
        f"{quoted([f'model.family={family}'])}"
    )


def _note_path(run: Path) -> Path:
    import platformdirs

    state = os.environ.get("XTRAIN_STATE") or platformdirs.user_state_path("xtrain")
    return Path(os.path.expanduser(state), "allowed", digest(os.path.realpath(run))[:32] + ".json")


def _seal(run: Path, family: str) -> str:
    """Code inside the folder could be replaced along with the rest, so it is sealed too."""
    home = Path(os.path.realpath(run))
    code = file_of(family)
    sources = []
    if code and Path(os.path.realpath(code.parent)).is_relative_to(home):
        sources = sorted(code.parent.glob("*.py"))
    return digest(identify([home / ORIGIN, *sources]))
