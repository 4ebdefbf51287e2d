"""The short way between a worker and a server on one host: a Unix socket, and two arenas.

The loop's own thread reads and writes it. Nothing lies between the two ends, so nothing is
encrypted or kept to be sent again. Each end first sends a byte with its arena's descriptor, which a
listener does only once it knows its caller. Then each message has a header, and either follows that
or stays in the arena.
"""

import os
import secrets
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .. import _limits
from .._errors import JobError
from . import addresses, forks
from .arena import Arena, Loan, PeersArena
from .link import Bytes, room

# Tells a poller which events of a descriptor to wait for. With 0, it is to forget the descriptor.
Watch = Callable[[int, int], None]
Received = TypeVar("Received")

_HEADER = struct.Struct("<QIi")  # the length, and the loan or a flag of -1
_READ_BYTES, _INTRODUCTION_BYTES = 65536, 256
_BUFFER_BYTES = 1 << 20  # the system may grant less
_FLAGS = int(socket.MSG_NOSIGNAL)


class Lane:
    def __init__(self, peer: socket.socket, arena: Arena, watch: Watch) -> None:
        self.fd, self.is_closed = peer.fileno(), False
        self._socket, self._arena, self._watch = peer, arena, watch
        self._peers_arena: PeersArena | None = None
        self._is_trusted = False
        self._unsent: deque[memoryview] = deque()
        self._unread = b""  # the start of a header
        self._unfinished: tuple[memoryview, int] | None = None  # and how much of it has come
        peer.setblocking(False)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        watch(self.fd, select.POLLIN)

    def trust(self) -> None:
        """The other end is one of the job's. Until then it may only say who it is."""
        self._is_trusted = True
        with suppress(OSError):  # it has gone
            socket.send_fds(self._socket, [b"\1"], [self._arena.fd], _FLAGS)

    def send(self, data: Bytes) -> None:
        """Never blocks. If the other end has gone, `read` finds that out."""
        if self.is_closed:
            return
        loan = self._arena.lend(data := self._arena.placed(data))
        header = _HEADER.pack(len(data), *(loan or (0, -1)))
        parts = [header] if loan else [header, data] if len(data) > _READ_BYTES else [header + data]
        was_sending = bool(self._unsent)
        self._unsent += map(memoryview, parts)
        if not was_sending and not self._flush():
            self._watch(self.fd, select.POLLIN | select.POLLOUT)

    def read(self) -> list[memoryview]:
        """Call this when its descriptor is ready. It returns after one long message, so that a
        server that falls behind leaves the rest with their senders."""
        messages: list[memoryview] = []
        if self._unsent and self._flush():
            self._watch(self.fd, select.POLLIN)
        try:
            while not self.is_closed and self._receive(messages):
                pass
        except BlockingIOError:
            pass
        except ConnectionError:
            self.close()
        except (JobError, OSError, ValueError):
            if self._is_trusted:
                raise
            self.close()
        return messages

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed, self._peers_arena, self._unfinished = True, None, None
            self._unsent.clear()
            self._watch(self.fd, 0)
            self._socket.close()

    def _flush(self) -> bool:
        """Returns whether nothing is left."""
        try:
            while self._unsent:
                sent = self._socket.send(part := self._unsent[0], _FLAGS)
                if sent < len(part):
                    self._unsent[0] = part[sent:]
                    return False
                self._unsent.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:
            self._unsent.clear()
        return True

    def _receive(self, messages: list[memoryview]) -> bool:
        """Returns whether to read on."""
        if self._peers_arena is None:
            _, fds, *_ = socket.recv_fds(self._socket, 1, 1)
            self._peers_arena = PeersArena(_unless_closed(fds)[0])
            os.set_inheritable(fds[0], False)
            return True
        if self._unfinished:
            whole, filled = self._unfinished
            filled += _unless_closed(self._socket.recv_into(whole[filled:]))
            self._unfinished = (whole, filled) if filled < len(whole) else None
            messages += () if self._unfinished else (whole,)
            return bool(self._unfinished)
        data = _unless_closed(self._socket.recv(_READ_BYTES))
        rest = memoryview(self._unread + data)
        while len(rest) >= _HEADER.size:
            size, start, flag = _HEADER.unpack_from(rest)
            rest = rest[_HEADER.size :]
            if not self._is_trusted and (flag >= 0 or size > _INTRODUCTION_BYTES):
                raise JobError("that is no introduction")
            if flag >= 0:
                messages.append(self._peers_arena.borrow(Loan(start, flag), size))
            elif size <= len(rest):
                messages.append(rest[:size])
                rest = rest[size:]
            elif size <= _limits.DATA_MESSAGE_BYTES:
                whole = room(size)
                whole[: len(rest)] = rest
                self._unfinished, rest = (whole, len(rest)), rest[:0]
            else:
                raise JobError(f"a message has {size:,} bytes, which is past the limit")
        self._unread = bytes(rest)
        return bool(self._unfinished)


class Lanes:
    """Those of one worker or one server, which share its arena."""

    def __init__(self, watch: Watch) -> None:
        self._arena: Arena | None = None  # from its first lane on
        self.address = ""  # where it listens
        self._watch = watch
        self._listener: socket.socket | None = None
        self._all: list[Lane] = []
        self._guarded: list[str] = []

    @property
    def fd(self) -> int | None:
        """It is ready when there is a lane to `accept`."""
        return self._listener.fileno() if self._listener else None

    @property
    def are_in_use(self) -> bool:
        return bool(self._all)

    def listen(self) -> None:
        if self._make_arena():
            self.address = f"bpscompress-lane-{secrets.token_hex(16)}"
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(self._guard(self.address))
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self._watch(self._listener.fileno(), select.POLLIN)

    def accept(self) -> list[Lane]:
        """Those that have called so far."""
        callers: list[Lane | None] = []
        with suppress(BlockingIOError):
            while self._listener and len(callers) < socket.SOMAXCONN:
                callers.append(self._opened(self._listener.accept()[0]))
        return [*filter(None, callers)]

    def dial(self, address: str) -> Lane | None:
        """None unless its listener is of this user, and in this network namespace."""
        if not address:
            return None
        peer = socket.socket(socket.AF_UNIX)
        peer.setblocking(False)
        if peer.connect_ex(self._guard(address)) or not self._make_arena():
            peer.close()
            return None
        if lane := self._opened(peer):
            lane.trust()
        return lane

    def allocate(self, size: int) -> memoryview:
        arena = self._arena
        return arena.allocate(size) if arena and self._all else room(size)

    def placed(self, data: Bytes) -> Bytes:
        """For a message that several lanes are to carry, so that they share one copy."""
        return self._arena.placed(data) if self._arena and self._all else data

    def trim(self) -> None:
        if self._arena:
            self._arena.trim()

    def close(self) -> None:
        while self._all:
            self._all.pop().close()
        self.stop_listening()
        while self._guarded:
            forks.release(self._guarded.pop())
        self._arena = None

    def stop_listening(self) -> None:
        if self._listener:
            self._watch(self._listener.fileno(), 0)
            self._listener.close()
            self._listener = None

    def _make_arena(self) -> bool:
        if self._arena is None and hasattr(os, "memfd_create"):  # some builds of Python lack it
            with suppress(OSError):
                self._arena = Arena()
        return self._arena is not None

    def _guard(self, address: str) -> str:
        """Returns it as the system spells it."""
        self._guarded.append(endpoint := f"ipc://@{address}")
        forks.guard(endpoint)
        return f"\0{address}"

    def _opened(self, peer: socket.socket) -> Lane | None:
        assert self._arena is not None
        if not addresses.is_own_user(peer):
            peer.close()
            return None
        self._all = [each for each in self._all if not each.is_closed]
        self._all.append(lane := Lane(peer, self._arena, self._watch))
        return lane


def _unless_closed(received: Received) -> Received:
    if not received:
        raise ConnectionError("the other end has closed it")
    return received
