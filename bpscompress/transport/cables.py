"""The direct way between two ranks that share no memory: a TCP connection.

The loop's own thread reads and writes it. The caller first sends the listener's token and its own
rank. Then each message follows its length, and with a secret both of those are sealed.
"""

import hmac
import secrets
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from .. import _limits
from .._errors import JobError
from .lanes import Watch
from .link import Bytes
from .sealing import Seal

_LENGTH, _GREETING = struct.Struct("<Q"), struct.Struct("<32sI")
# A slow link would otherwise wake the loop for each packet. Do not raise it: with 64 KiB, a round
# on a long link takes several round trips more (benchmarks/round_trips.py --backend torch).
_WAKING_BYTES = 1 << 14
_LONG_BYTES = 1 << 16
_IDLE_SECONDS = 60  # before a probe, so that no firewall forgets the connection
_FLAGS = int(socket.MSG_NOSIGNAL)


class Seals(NamedTuple):
    outgoing: Seal
    incoming: Seal


class Cable:
    """It is used as a `Lane` is."""

    def __init__(
        self,
        peer: socket.socket,
        rank: int,
        seals: Seals | None,
        allocate: Callable[[int], memoryview],
        watch: Watch,
    ) -> None:
        """`rank` is that of the other end."""
        self.fd, self.is_closed = peer.fileno(), False
        self._socket, self._rank, self._seals = peer, rank, seals
        self._allocate, self._watch = allocate, watch
        self._unsent: deque[Bytes] = deque()  # sealed only in their turn, since that copies them
        self._parts: list[memoryview] = []  # what is left of the one on its way
        self._waking_bytes = 1
        self._expect(_LENGTH.size, is_length=True)
        peer.setblocking(False)
        peer.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        peer.setsockopt(socket.SOL_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
        watch(self.fd, select.POLLIN)

    def send(self, data: Bytes) -> None:
        """Never blocks. If the connection has broken, `read` finds that out."""
        if self.is_closed:
            return
        self._unsent.append(data)
        if not self._parts and not self._flush():
            self._watch(self.fd, select.POLLIN | select.POLLOUT)

    def read(self) -> list[memoryview]:
        """Call this when its descriptor is ready. It returns after one long message, so that a
        server that falls behind leaves the rest with their senders."""
        messages: list[memoryview] = []
        if self._parts and self._flush():
            self._watch(self.fd, select.POLLIN)
        try:
            with suppress(BlockingIOError):
                while sum(map(len, messages[-1:])) < _LONG_BYTES:
                    self._receive(messages)
            due = min(len(self._coming) - self._filled, _WAKING_BYTES)
            if due != self._waking_bytes:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, due)
                self._waking_bytes = due
        except OSError:
            self.close()
        return messages

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed, self._parts, self._coming = True, [], memoryview(b"")
            self._unsent.clear()
            self._watch(self.fd, 0)
            self._socket.close()

    def _flush(self) -> bool:
        """Returns whether nothing is left."""
        try:
            while self._parts or self._unsent:
                if not self._parts:
                    data = self._unsent.popleft()
                    self._parts = [self._sealed(_LENGTH.pack(len(data))), self._sealed(data)]
                sent = self._socket.sendmsg(self._parts, (), _FLAGS)
                while self._parts and sent >= len(self._parts[0]):
                    sent -= len(self._parts.pop(0))
                if self._parts:
                    self._parts[0] = self._parts[0][sent:]
                    return False
        except BlockingIOError:
            return False
        except OSError:
            self._parts = []
            self._unsent.clear()
        return True

    def _receive(self, messages: list[memoryview]) -> None:
        while self._filled < len(self._coming):
            if not (count := self._socket.recv_into(self._coming[self._filled :])):
                raise ConnectionError("the other end has closed it")
            self._filled += count
        plain = self._opened(self._coming)
        if not self._is_length:
            messages.append(plain)
            self._expect(_LENGTH.size, is_length=True)
        elif (size := _LENGTH.unpack(plain)[0]) <= _limits.DATA_MESSAGE_BYTES:
            self._expect(size, is_length=False)
        else:
            raise JobError(f"a message has {size:,} bytes, which is past the limit")

    def _expect(self, size: int, is_length: bool) -> None:
        self._size, self._is_length, self._filled = size, is_length, 0
        self._coming = self._allocate(Seal.grown([size])[0] if self._seals else size)

    def _sealed(self, plain: Bytes) -> memoryview:
        if self._seals is None:
            return memoryview(plain)
        array = np.frombuffer(plain, np.uint8)
        return self._seals.outgoing.wrap(array, [len(plain)], self._rank).data

    def _opened(self, sealed: memoryview) -> memoryview:
        if self._seals is None:
            return sealed
        array = np.frombuffer(sealed, np.uint8)
        return self._seals.incoming.unwrap(array, [self._size], self._rank).data


class Outlet(NamedTuple):
    """Where a rank listens."""

    address: str
    port: int
    token: str

    def dial(self, own_rank: int, seconds: float) -> socket.socket:
        peer = socket.create_connection((self.address, self.port), seconds)
        with suppress(OSError):  # the listener will miss it
            peer.sendall(_GREETING.pack(self.token.encode(), own_rank), _FLAGS)
        return peer


class Listener:
    """It is open only while the ranks join."""

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        self.outlet = Outlet(address, self._socket.getsockname()[1], secrets.token_hex(16))

    def accept(self, ranks: Collection[int], seconds: float) -> dict[int, socket.socket]:
        """Those of the ranks that call in time. It hangs up on anyone else."""
        found: dict[int, socket.socket] = {}
        unknown: dict[int, socket.socket] = {}
        (poller := select.poll()).register(self._socket, select.POLLIN)
        deadline = time.monotonic() + seconds
        while len(found) < len(ranks) and (seconds := deadline - time.monotonic()) > 0:
            for fd, _ in poller.poll(1000 * seconds):
                if fd == self._socket.fileno():
                    with suppress(OSError):
                        peer = self._socket.accept()[0]
                        unknown[peer.fileno()] = peer
                        poller.register(peer, select.POLLIN)
                    continue
                poller.unregister(peer := unknown.pop(fd))
                if (rank := self._caller_of(peer)) in ranks and rank not in found:
                    found[rank] = peer
                else:
                    peer.close()
        for peer in unknown.values():
            peer.close()
        return found

    def close(self) -> None:
        self._socket.close()

    def _caller_of(self, peer: socket.socket) -> int:
        """Its rank, or -1."""
        with suppress(OSError, struct.error):
            token, rank = _GREETING.unpack(peer.recv(_GREETING.size, socket.MSG_DONTWAIT))
            if hmac.compare_digest(token, self.outlet.token.encode()):
                return int(rank)
        return -1
