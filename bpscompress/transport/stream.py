"""One end of a conversation that outlasts its connections, without I/O.

Long messages travel in pieces, because ZeroMQ takes in a whole frame before it knows who sent it,
and has one limit for strangers and peers. Both ends count the pieces. Each keeps those that it has
sent until a receipt covers them, so after a break the two go on from the first that was lost.

    [bytes]          a message, or a later piece of one
    [length, bytes]  the first piece of a long message
    [b"", count]     a receipt, which is not counted
"""

from collections import deque
from collections.abc import Sequence

import zmq

from .. import _limits
from .._errors import JobError
from .link import Bytes, room

Piece = Sequence[Bytes | zmq.Frame]  # as it is sent

_NUMBER_BYTES = 8
# So many bytes may come before their sender must be freed of them. A receipt costs little on the
# heels of another message, and as much as one by itself.
_RECEIPT_BYTES, _LONE_RECEIPT_BYTES = 1 << 18, 2 << 20


def cut(message: Bytes, data: bool) -> list[list[Bytes]]:
    step = _limits.DATA_PIECE_BYTES if data else _limits.CONTROL_PIECE_BYTES
    if (length := len(message)) <= step:
        return [[message]]
    pieces: list[list[Bytes]] = [
        [memoryview(message)[at : at + step]] for at in range(0, length, step)
    ]
    pieces[0].insert(0, length.to_bytes(_NUMBER_BYTES, "little"))
    return pieces


class Stream:
    def __init__(self, data: bool) -> None:
        """One that carries `data` has larger limits than one to the scheduler."""
        self._limit = _limits.DATA_MESSAGE_BYTES if data else _limits.CONTROL_MESSAGE_BYTES
        self.received = 0  # pieces
        self.unconfirmed: deque[Piece] = deque()
        self._confirmed = 0
        self._owed_bytes = 0  # those that no receipt has covered, with one more for each piece
        self._unfinished: tuple[memoryview, int] | None = None  # and how much of it has come

    @property
    def owes_receipt(self) -> bool:
        return self._owed_bytes > 0

    @property
    def owes_receipt_soon(self) -> bool:
        return self._owed_bytes > _RECEIPT_BYTES

    @property
    def owes_receipt_now(self) -> bool:
        return self._owed_bytes > _LONE_RECEIPT_BYTES

    def keep(self, piece: Piece) -> None:
        """One that is being sent. It must not change from now on."""
        self.unconfirmed.append(piece)

    def receipt(self) -> list[Bytes]:
        self._owed_bytes = 0
        return [b"", self.received.to_bytes(_NUMBER_BYTES, "little")]

    def confirm(self, count: int) -> None:
        """The other end has received so many pieces."""
        if not 0 <= count - self._confirmed <= len(self.unconfirmed):
            raise JobError("a receipt does not fit what was sent")
        while self._confirmed < count:
            self.unconfirmed.popleft()
            self._confirmed += 1

    def add(self, frames: Sequence[memoryview]) -> memoryview | None:
        """The message, once it is whole."""
        piece = frames[-1]
        if len(frames) > 1 and not frames[0]:
            self.confirm(int.from_bytes(piece[:_NUMBER_BYTES], "little"))
            return None
        self.received, self._owed_bytes = self.received + 1, self._owed_bytes + len(piece) + 1
        if self._unfinished:
            (whole, filled), self._unfinished = self._unfinished, None
        elif len(frames) == 1:
            return piece
        else:
            length = int.from_bytes(frames[0][:_NUMBER_BYTES], "little")
            if length > self._limit:
                raise JobError(f"a message has {length:,} bytes, and the limit is {self._limit:,}")
            whole, filled = room(length), 0
        end = filled + len(piece)
        if end > len(whole):
            raise JobError("a message is longer than its sender said")
        whole[filled:end] = piece
        if end < len(whole):
            self._unfinished = whole, end
            return None
        return whole
