"""Decisions that one worker may take alone, and that all must follow, such as to stop early."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from .._errors import Error
from ..compression.partition import Array
from ..runtime.handle import Handle
from ..runtime.job import Job

_NAMES = 16  # calls on one name go one after another, and each takes a round trip
_PRIORITY = 1 << 30
_ROLL_CALL_SECONDS = 5.0


class Votes:
    """All workers make the same calls, each with its own wishes, and get the same answers."""

    def __init__(self, job: Job) -> None:
        self._job, self._count = job, 0
        self._open: deque[tuple[int, Handle[Array]]] = deque()
        self.waited = 0.0  # seconds

    def now(self, wishes: Sequence[bool]) -> list[bool]:
        """What any worker wishes. This takes a round trip."""
        return [bool(count) for count in self._wait(_start(self._job, wishes, "now"))]

    def soon(self, wishes: Sequence[bool], lag: int) -> list[bool]:
        """What all wish now, and what only some wished `lag` calls ago.

        A worker without a wish knows that none is shared by all, so it need not wait.
        """
        self._count += 1
        size, handle = self._job.size, _start(self._job, wishes, str(self._count % _NAMES))
        decided = self._wait(handle) == size if any(wishes) else np.zeros(len(wishes), bool)
        self._open.append((self._count + lag, handle))
        while self._open and self._open[0][0] <= self._count:
            counts = self._wait(self._open.popleft()[1])
            decided |= (counts > 0) & (counts < size)
        return [bool(each) for each in decided]

    def close(self) -> None:
        while self._open:
            self._wait(self._open.popleft()[1])

    def _wait(self, handle: Handle[Array]) -> Array:
        began = time.monotonic()
        counts = handle.wait()
        self.waited += time.monotonic() - began
        return counts


def stop_together(job: Job, error: BaseException) -> None:
    """Fails the job unless all workers stop with an exception. The script may catch this one, and
    the others would then wait for ever."""
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    with suppress(Error):  # the job has failed already
        handle = _start(job, [True], "stopped")
        while not handle.done() and time.monotonic() < deadline:
            time.sleep(0.01)
        if handle.done():
            handle.wait()
            job.engine.withdraw_unmatched("an exception")
        else:
            job.crash(error)


def _start(job: Job, wishes: Sequence[bool], name: str) -> Handle[Array]:
    array = np.array(wishes, np.float32)
    operation = job.engine.sum(
        f"votes/{name}()", (array.dtype, array.shape), False, priority=_PRIORITY, announce=False
    )
    return Handle(job.engine, operation, array)
