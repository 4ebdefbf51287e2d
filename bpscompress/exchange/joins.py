"""Horovod's `join`: a worker that has run out of batches stands by, and adds zeros to each sum.

It tells all workers so through the first server. They then describe each call that they begin, and
it makes the same call. So its residuals and its counts of rounds stay in step with theirs.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from threading import Event
from typing import NamedTuple

from .._errors import JobError
from ..transport.link import Bytes
from . import wire
from .channel import Channel, Channels
from .encoded import EncodedSum
from .signature import Signature


class Call(NamedTuple):
    """As another worker has begun it."""

    signature: Signature
    number: int  # of the calls on its name, from 0
    flags: int
    lr: float | None
    is_encoded: bool  # by an algorithm, which alone could make the payloads


class JoinRelay:
    """The first server's side."""

    def __init__(self, workers: Sequence[str]) -> None:
        self._workers = workers
        self._joined: set[int] = set()

    def hear(self, rank: int, entry: wire.Entry) -> Iterator[tuple[int, Bytes]]:
        if entry.kind == wire.BEGUN:
            word = wire.header(wire.BEGUN, len(entry.body)) + entry.body
            yield from ((each, word) for each in self._joined)
            return
        self._joined.add(rank)
        yield from ((each, wire.header(wire.JOINED, 0, rank)) for each in range(len(self._workers)))
        if len(self._joined) == len(self._workers):
            self._joined.clear()

    def check(self, left: Set[int]) -> None:
        if self._joined and left:
            raise JobError(left_without_joining(self._workers[min(left)]))


class Joins:
    """A worker's side. The pipeline's thread drives it, and `join` reads `heard`."""

    def __init__(self, size: int, channels: Channels, tell: Callable[[bytes], None]) -> None:
        self.joined: set[int] = set()
        self.heard: deque[Call | int] = deque()  # the calls to make, and then the last to join
        self.news = Event()
        self._size, self._channels, self._tell = size, channels, tell
        self.is_standing_by = False

    def join(self) -> None:
        self.is_standing_by = True
        self._tell(wire.header(wire.JOINED))

    def describe(self, channel: Channel) -> None:
        """Its call has begun."""
        if not self.is_standing_by:
            operation, number = channel.current, channel.made - len(channel.queue)
            fields = number, operation.flags, operation.lr, isinstance(operation, EncodedSum)
            body = json.dumps([operation.signature.encoded.decode(), *fields]).encode()
            self._tell(wire.header(wire.BEGUN, len(body)) + body)

    def hear(self, entry: wire.Entry) -> None:
        if entry.kind == wire.BEGUN:
            signature, *fields = json.loads(bytes(entry.body))
            self.heard.append(Call(Signature.decode(signature.encode()), *fields))
        else:
            self.joined.add(entry.tensor)
            for channel in (each for each in self._channels.busy if each.results_due):
                self.describe(channel)
            if len(self.joined) == self._size:
                self.joined, self.is_standing_by = set(), False
                self.heard.append(entry.tensor)
        self.news.set()


def left_without_joining(worker: str) -> str:
    return f"{worker} left while others were waiting for it in join(). All workers must call that"
