"""Whether a call has ended, and how.

A `concurrent.futures.Future` would do, but it is a dozen objects. With one for each tensor and
step, making them and scanning them for cycles takes longer than exchanging small tensors does.
"""

import os
from collections.abc import Callable
from threading import Lock, RLock

from .._errors import Error

Callback = Callable[[Error | None], None]

_settling = RLock()


class Outcome:
    __slots__ = ("_callbacks", "done", "error")

    def __init__(self) -> None:
        self.done = False
        self.error: Error | None = None
        self._callbacks: tuple[Callback, ...] = ()

    def settle(self, error: Error | None = None) -> None:
        with _settling:
            self.error, self.done = error, True
            callbacks, self._callbacks = self._callbacks, ()
        for callback in callbacks:
            callback(error)

    def then(self, callback: Callback) -> None:
        """Has `callback` run when the call ends, or now if it has."""
        with _settling:
            if not self.done:
                self._callbacks += (callback,)
                return
        callback(self.error)

    def wait(self) -> Error | None:
        if not self.done:
            pending = Lock()
            pending.acquire()
            self.then(lambda _: pending.release())
            pending.acquire()
        return self.error


def _after_fork() -> None:
    """Another thread may have held the lock, and that thread is not in the child."""
    global _settling
    _settling = RLock()


os.register_at_fork(after_in_child=_after_fork)
