"""A server that shares the scheduler's port. The scheduler's thread has the socket."""

from collections import deque
from collections.abc import Callable, Iterable

from .link import Bytes
from .switchboard import Arrival, Switchboard


class Extension:
    """To the server's thread it is a `Switchboard`."""

    def __init__(self, wake_scheduler: Callable[[], None]) -> None:
        self.wake_server: Callable[[], None] = lambda: None
        self._wake_scheduler = wake_scheduler
        self._inbox: deque[Arrival] = deque()
        self._outbox: deque[tuple[list[bytes], Bytes | None]] = deque()

    def receive(self, most: int, room: float) -> list[Arrival]:
        """The workers' windows limit what can be waiting."""
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def send(self, tokens: Iterable[bytes], data: Bytes) -> None:
        self._outbox.append(([*tokens], data))
        self._wake_scheduler()

    def forget(self, token: bytes) -> None:
        self._outbox.append(([token], None))
        self._wake_scheduler()

    def pass_in(self, arrival: Arrival) -> None:
        self._inbox.append(arrival)
        self.wake_server()

    def pass_out(self, switchboard: Switchboard) -> None:
        while self._outbox:
            tokens, data = self._outbox.popleft()
            if data is None:
                switchboard.forget(*tokens)
            else:
                switchboard.send(tokens, data)
