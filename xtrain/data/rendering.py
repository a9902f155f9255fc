"""Having a chat template rendered by `sandbox.py`, in a process that serves many requests."""

import atexit
import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from xtrain.errors import XtrainError

SECONDS = 3.0  # for one conversation. A real template needs a thousandth of that
_one_at_a_time = threading.Lock()


def render(template: str, variables: Mapping[str, object]) -> str:
    request = json.dumps([template, variables, SECONDS]) + "\n"
    with _one_at_a_time:
        began = time.monotonic()
        reply = _ask_sandbox(request)
    if not reply:
        if time.monotonic() - began < SECONDS:
            raise XtrainError("the process that renders the chat template has crashed")
        raise XtrainError(f"the chat template has not finished after {SECONDS:g} s")
    result = json.loads(reply)
    if "error" in result:
        raise XtrainError(f"the chat template {result['error']}")
    return result["text"]


def _ask_sandbox(request: str) -> str:
    """The line that it replies with, or "" if it has ended."""
    sandbox = _sandbox(os.getpid())
    assert sandbox.stdin and sandbox.stdout
    reply = ""
    try:
        with contextlib.suppress(BrokenPipeError):
            sandbox.stdin.write(request)
            sandbox.stdin.flush()
            reply = sandbox.stdout.readline()
    finally:
        if not reply:  # also after Ctrl-C, or the next request would get this one's reply
            _sandbox.cache_clear()
            _stop(sandbox)
    return reply


@functools.cache
def _sandbox(parent: int) -> subprocess.Popen[str]:
    """One for each `parent`, so that a fork does not share the pipes."""
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="ascii",
        start_new_session=True,  # Ctrl-C is not meant for it. It ends when its input does
    )
    atexit.register(_stop, process)
    return process


def _stop(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
