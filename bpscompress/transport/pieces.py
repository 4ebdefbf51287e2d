"""Long messages travel in pieces, so that no socket has to accept a long frame.

ZeroMQ takes in a whole frame before it knows who sent it, and has one limit for strangers and
peers. The first piece follows a frame that holds the whole length. The others come alone.
"""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from .._errors import JobError
from .link import Bytes

Peer = TypeVar("Peer")

_LENGTH_BYTES = 8


def cut(data: memoryview, longest: int) -> Iterator[list[Bytes]]:
    """The frames of each piece."""
    yield [len(data).to_bytes(_LENGTH_BYTES, "little"), data[:longest]]
    for start in range(longest, len(data), longest):
        yield [data[start : start + longest]]


class Assembly(Generic[Peer]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unfinished: dict[Peer, tuple[memoryview, int]] = {}  # and how much has come

    def add(self, peer: Peer, frames: Sequence[memoryview]) -> memoryview | None:
        """The message, once it is whole."""
        piece = frames[-1]
        if peer in self._unfinished:
            whole, filled = self._unfinished.pop(peer)
        elif len(frames) == 1:
            return piece
        else:
            length = int.from_bytes(frames[0][:_LENGTH_BYTES], "little")
            if length > self._limit:
                raise JobError(f"a message has {length:,} bytes, and the limit is {self._limit:,}")
            whole, filled = np.empty(length, np.uint8).data, 0
        end = filled + len(piece)
        if end > len(whole):
            raise JobError("a message is longer than its sender said")
        whole[filled:end] = piece
        if end < len(whole):
            self._unfinished[peer] = whole, end
            return None
        return whole
