"""State that a `with` block sets for the code that it calls, such as `no_grad`.

Such state lives in context variables, so that threads do not disturb each other, and so that
`contextvars.copy_context()` can save all of it at once. `using` sets a value for one thread and one
block. `set` is for lasting choices, and in the main thread it also sets the other threads' default.
"""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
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

    @contextlib.contextmanager
    def using(self, value: T) -> Iterator[None]:
        """Set it for this thread, until the `with` block ends."""
        before = self._own.get()
        self._own.set(value)
        try:
            yield
        finally:
            self._own.set(before)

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
