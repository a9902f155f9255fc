"""The error that reaches users as one message, without a traceback."""

import shlex
import subprocess
import sys


class XtrainError(Exception):
    """Bad input, or a machine that cannot do what was asked. The message names the cause."""


class Diverged(XtrainError):
    """A step's loss or gradient was not finite."""

    def __init__(self, step: int, problem: str, advice: str) -> None:
        super().__init__(step, problem, advice)
        self.step, self.problem, self.advice = step, problem, advice

    def __str__(self) -> str:
        return f"training diverged at step {self.step}: {self.problem}. {self.advice}"


def quoted(words: list[str]) -> str:
    """For a message that suggests a command: as they must be typed in this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
