"""The error that reaches users as one message, without a traceback."""

import shlex
import subprocess
import sys


class XtrainError(Exception):
    """Bad input, or a machine that cannot do what was asked. The message names the cause."""


def quoted(words: list[str]) -> str:
    """For a message that suggests a command: as they must be typed in this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
