"""How many bytes may be on their way to one server, without I/O."""

import math
from collections import deque
from typing import NamedTuple

_SHORTEST_MESSAGE, _LONGEST_MESSAGE, _MESSAGE_SECONDS = 1 << 18, 1_000_000, 0.002


def message_bytes_at(speed: float) -> int:
    """How long to make messages, at so many bytes a second. On a slow link a long one would keep
    the other end waiting, and on a fast link short ones would cost more than their bytes."""
    return int(min(max(speed * _MESSAGE_SECONDS, _SHORTEST_MESSAGE), _LONGEST_MESSAGE))


class _Flight(NamedTuple):
    size: int
    began: float
    delivered: int  # the bytes that had been acknowledged by then


class Window:
    """Twice what the link holds in a round trip. With less the link would idle, and with more a
    higher priority would have longer to wait. It doubles with each round trip that it limits."""

    def __init__(self, least: int) -> None:
        self.size, self.message_bytes = least, _SHORTEST_MESSAGE
        self._least, self._delivered = least, 0
        self._flights: deque[_Flight] = deque()
        self._round_trip, self._speed = math.inf, 0.0  # the shortest and the highest so far

    def add(self, size: int, now: float) -> None:
        self._flights.append(_Flight(size, now, self._delivered))

    def acknowledge(self, now: float) -> int:
        """The oldest message has arrived. Returns its size."""
        flight = self._flights.popleft()
        self._delivered += flight.size
        if (seconds := now - flight.began) > 0:
            self._round_trip = min(self._round_trip, seconds)
            self._speed = max(self._speed, (self._delivered - flight.delivered) / seconds)
            self.size = max(self._least, int(2 * self._round_trip * self._speed))
            self.message_bytes = message_bytes_at(self._speed)
        return flight.size
