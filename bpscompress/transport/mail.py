"""Letters from one worker to another, by way of the scheduler and without I/O.

They travel beside the rounds and outlast a formation. A window keeps them from piling up on the
scheduler, or in front of its other messages.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .control import Control

_PART_BYTES = 256 << 10
WINDOW_BYTES = 4 << 20


@dataclass
class _Outgoing:
    letters: deque[bytes] = field(default_factory=deque)
    offset: int = 0  # into the first letter
    posted: int = 0
    sent: int = 0
    confirmed: int = 0


class Mail:
    """A series is the letters of one purpose. One thread may post and read while another drives."""

    def __init__(self) -> None:
        self.arrived: deque[tuple[int, bytes]] = deque()  # each with its series
        self._outgoing: dict[tuple[int, int], _Outgoing] = {}  # by seat and series
        self._partial: dict[int, list[bytes]] = {}  # by series

    def post(self, seat: int, series: int, letters: Iterable[bytes]) -> None:
        outgoing = self._outgoing.setdefault((seat, series), _Outgoing())
        for letter in letters:
            outgoing.letters.append(letter)
            outgoing.posted += len(letter)

    def backlog(self, seat: int, series: int) -> int:
        """The bytes that its reader has yet to confirm."""
        found = self._outgoing.get((seat, series))
        return found.posted - found.confirmed if found else 0

    def is_sent(self, seat: int, series: int) -> bool:
        return not ((found := self._outgoing.get((seat, series))) and found.letters)

    def keep_only(self, series: Iterable[int]) -> None:
        """Gives up sending all others."""
        kept = set(series)
        for key in [key for key in list(self._outgoing) if key[1] not in kept]:
            self._outgoing.pop(key, None)

    def parts(self) -> Iterator[Control]:
        """The messages that may go now."""
        for (seat, series), each in list(self._outgoing.items()):
            while each.letters and each.sent - each.confirmed < WINDOW_BYTES:
                body = each.letters[0][each.offset : each.offset + _PART_BYTES]
                each.offset, each.sent = each.offset + len(body), each.sent + len(body)
                if is_last := each.offset == len(each.letters[0]):
                    each.letters.popleft()
                    each.offset = 0
                yield {
                    "type": "letter",
                    "to": seat,
                    "series": series,
                    "last": is_last,
                    "body": body,
                }

    def hear(self, message: Control) -> Iterator[Control]:
        """Takes a part or a confirmation, and yields the answer."""
        seat, series = message["from"], message["series"]
        if "body" not in message:
            if found := self._outgoing.get((seat, series)):
                found.confirmed += message["length"]
            return
        self._partial.setdefault(series, []).append(message["body"])
        if message["last"]:
            self.arrived.append((series, b"".join(self._partial.pop(series))))
        yield {"type": "letter", "to": seat, "series": series, "length": len(message["body"])}

    def drop_unread(self) -> None:
        self.arrived.clear()
        self._partial.clear()
