"""Whether a call has ended, and how.

A `concurrent.futures.Future` would do, but it is a dozen objects. With one for each tensor and
step, making them and scanning them for cycles takes longer than exchanging small tensors does. It
also has a lock, which a signal's handler could find held by the very line that it interrupted.
"""

import time
from collections.abc import Callable
from threading import Lock

from .._errors import Error

Callback = Callable[[Error | None], None]

# A signal that comes just before a wait, or to another thread, is handled only when the wait ends.
_WAKING_SECONDS = 0.2
_LONGEST_DELAY_SECONDS = 0.005  # as long as Python itself lets a thread wait for the GIL


class Future:
    __slots__ = ("_callbacks", "awaited", "done", "error")

    def __init__(self) -> None:
        self.done = self.awaited = False
        self.error: Error | None = None
        # Whoever takes one out calls it. Each says whether it only wakes a thread.
        self._callbacks: dict[Callback, bool] = {}

    def settle(self, error: Error | None = None, wakes: bool = True) -> None:
        self.error = error
        self.done = True
        for callback, only_wakes in self._callbacks.copy().items() if self._callbacks else ():
            if (wakes or not only_wakes) and self._take(callback):
                callback(error)

    def then(self, callback: Callback, only_wakes: bool = False) -> None:
        """Has `callback` run when the call ends, or now if it has."""
        self._callbacks[callback] = only_wakes
        if self.done and self._take(callback):
            callback(self.error)

    def wait(self, seconds: float | None = None) -> Error | None:
        if not self.done:
            pending = Lock()
            pending.acquire()

            def release(_: Error | None) -> None:
                pending.release()

            try:
                self.awaited = True
                self.then(release, only_wakes=True)
                while not pending.acquire(True, seconds or _WAKING_SECONDS) and not seconds:
                    pass
            finally:
                self.awaited = False
                self._callbacks.pop(release, None)
        return self.error

    def _take(self, callback: Callback) -> bool:
        return self._callbacks.pop(callback, None) is not None

    @property
    def has_waiters(self) -> bool:
        return bool(self._callbacks)


class Waiters(list[Future]):
    """The ended calls whose threads a loop has yet to wake. A thread that is woken for each of a
    step's tensors takes the GIL and the core from the loop each time, only to wait for the next."""

    _due = 0.0

    def settle(self, future: Future, error: Error | None) -> None:
        future.settle(error, wakes=False)
        if future.has_waiters:
            self._due = self._due if self else time.monotonic() + _LONGEST_DELAY_SECONDS
            self.append(future)

    def wake(self, is_at_rest: bool) -> None:
        if self and (is_at_rest or time.monotonic() > self._due):
            while self:
                (future := self.pop()).settle(future.error)
