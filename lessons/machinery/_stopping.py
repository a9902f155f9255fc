"""An interrupt reaches only the main thread, and a learner's code may be running in another."""

import ctypes
import threading


def stop(thread: threading.Thread) -> None:
    """End a thread that may be in an endless loop. Python's own library has no way to."""
    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
    raise_in(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
