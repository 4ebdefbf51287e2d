"""Tells when an array's producer has done the work that it had queued."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

from .._errors import Error
from . import driver

Callback = Callable[[Error | None], None]

_SLEEPING_AND_UNTIMED = 3

_spare: defaultdict[int, list[int]] = defaultdict(list)


class Event:
    """This moment in a stream."""

    _handle = 0

    def __init__(self, device: int, stream: int) -> None:
        self._device, self._spare = device, _spare[device]
        with driver.on(device):
            try:
                self._handle = self._spare.pop()
            except IndexError:
                self._handle = driver.made("cuEventCreate", _SLEEPING_AND_UNTIMED)
            driver.call("cuEventRecord", self._handle, stream)

    def done(self) -> bool:
        with driver.on(self._device):
            return driver.call("cuEventQuery", self._handle, or_else=driver.NOT_READY)

    def wait(self) -> None:
        if not self.done():
            with driver.on(self._device):
                driver.call("cuEventSynchronize", self._handle)

    def then(self, callback: Callback) -> None:
        """Has another thread wait, so that neither the caller nor other tensors do."""
        _awaited(self._device).put((self, callback))

    def __del__(self) -> None:
        if self._handle:
            self._spare.append(self._handle)


@functools.cache
def _awaited(device: int) -> SimpleQueue[tuple[Event, Callback]]:
    events: SimpleQueue[tuple[Event, Callback]] = SimpleQueue()

    def watch() -> None:
        waiting: deque[tuple[Event, Callback]] = deque()
        while True:
            if not waiting:
                waiting.append(events.get())
            _see_through(waiting, events)

    Thread(target=watch, name=f"bpscompress-gpu{device}", daemon=True).start()
    return events


def _see_through(
    waiting: deque[tuple[Event, Callback]], more: SimpleQueue[tuple[Event, Callback]]
) -> None:
    """Waits for the first. All that are done by then are told together, so they share a launch."""
    done, problem = [waiting.popleft()], None
    try:
        done[0][0].wait()
        while not more.empty():
            waiting.append(more.get())
        while waiting and waiting[0][0].done():
            done.append(waiting.popleft())
    except Error as error:
        problem = error
    for _, callback in done:
        callback(problem)
