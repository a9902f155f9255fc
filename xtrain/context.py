"""State that a `with` block sets for the code that it calls, such as `no_grad`.

Such state lives in context variables, so that threads do not disturb each other, and so that
`contextvars.copy_context()` can save all of it at once. `using` sets a value for one thread and one
block. `set` is for lasting choices, and in the main thread it also sets the other threads' default.
"""

import contextlib
import contextvars
import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Variable(Generic[T]):
    """A context variable with a default, which is shared by the threads that have not set it."""

    def __init__(self, name: str, default: T) -> None:
        self._own: contextvars.ContextVar[T | None] = contextvars.ContextVar(name, default=None)
        self._default = default

    def get(self) -> T:
        own = self._own.get()
        return self._default if own is None else own

    def using(self, value: T) -> contextlib.AbstractContextManager[None]:
        """Set it for this thread, until the `with` block ends."""
        return _Using(self._own, value)

    def set(self, value: T) -> contextlib.ExitStack:
        """Set it from now on, or until the result is closed.

        A program makes its choices, such as the device, in the main thread and expects them to
        hold everywhere. That is why a value that is set there also becomes the default.
        """
        undo = contextlib.ExitStack()
        undo.callback(self._own.set, self._own.get())
        self._own.set(value)
        if threading.current_thread() is threading.main_thread():
            undo.callback(setattr, self, "_default", self._default)
            self._default = value
        return undo


class _Using:
    """Every op enters one, and `contextlib.contextmanager` would take three times as long."""

    def __init__(self, variable: contextvars.ContextVar, value: object) -> None:
        self.variable, self.value = variable, value

    def __enter__(self) -> None:
        self.before = self.variable.get()
        self.variable.set(self.value)

    def __exit__(self, *error: object) -> None:
        self.variable.set(self.before)
