"""The links of a job of one: two queues between two threads."""

from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from .._errors import JobError
from .link import WINDOW_BYTES, Bytes, Message, PeerLost, room
from .placement import Placement, PlacementRequest, Placer
from .progress import Progress

Event = TypeVar("Event")


class End(Generic[Event]):
    """A link whose messages come from a thread of this process."""

    def __init__(self, failures: list[JobError]) -> None:
        self.inbox: SimpleQueue[Event | None] = SimpleQueue()
        self._failures = failures
        self.is_elastic, self.progress = False, Progress()

    def poll(self, seconds: float) -> list[Event]:
        # Before Python 3.13, a SimpleQueue that has not been found empty since its last item may
        # wait for ever, whatever the timeout.
        events = self._drain()
        if seconds > 0 and not events:
            with suppress(Empty):
                events = [self.inbox.get(timeout=seconds), *self._drain()]
        if self._failures:
            raise self._first_failure()
        return [event for event in events if event is not None]

    def wake(self) -> None:
        self.inbox.put(None)

    def fail(self, reason: str, lost: bool = False) -> JobError:
        self._failures.append((PeerLost if lost else JobError)(reason))
        return self._first_failure()

    def _drain(self) -> list[Event | None]:
        events = []
        try:
            while True:
                events.append(self.inbox.get_nowait())
        except Empty:
            return events

    def _first_failure(self) -> JobError:
        return type(self._failures[0])(*self._failures[0].args)


class LocalWorkerLink(End[Message | Placement]):
    label = "worker 0"
    window_bytes, busy, serves_groups = WINDOW_BYTES, False, False
    servers: Sequence[str] = ("the aggregator in this process",)

    def __init__(self) -> None:
        super().__init__([])
        self.server = LocalServerLink(self, self._failures)
        self._placer = Placer(1)

    def place(self, requests: list[PlacementRequest]) -> None:
        for request in requests:
            self.inbox.put(self._placer.place(request))

    def publish_lr(self, tensor: int, sequence: int, lr: float) -> frozenset[int]:
        return frozenset()

    def allocate(self, server: int, size: int) -> memoryview:
        return room(size)

    def send(self, server: int, data: Bytes) -> None:
        self.server.inbox.put(Message(0, memoryview(data)))

    def leave(self) -> None:
        """There is no scheduler to tell."""

    def close(self) -> None:
        self.server.stopped = True
        self.server.wake()


class LocalServerLink(End[Message]):
    label = LocalWorkerLink.servers[0]
    workers: Sequence[str] = (LocalWorkerLink.label,)

    def __init__(self, worker: LocalWorkerLink, failures: list[JobError]) -> None:
        super().__init__(failures)
        self.stopped = False
        self._worker = worker

    def read_lr(self, tensor: int, sequence: int) -> float | None:
        return None

    def allocate(self, size: int) -> memoryview:
        return room(size)

    def send(self, rank: int, data: Bytes) -> None:
        self._worker.inbox.put(Message(0, memoryview(data)))

    def send_to_all(self, data: Bytes) -> None:
        self.send(0, data)

    def close(self) -> None:
        self._worker.wake()
