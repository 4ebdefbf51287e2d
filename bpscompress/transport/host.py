"""Links between the workers of one host, over Unix sockets that only their user can use."""

import secrets
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

from .addresses import is_own_user
from .link import Bytes, room

_NUMBER = struct.Struct("<Q")
_JOINING_SECONDS = 10.0
_BUFFER_BYTES = 4 << 20  # the system may grant less


class HostLink:
    """Nothing here reports a peer's death, since the job's own links do."""

    def __init__(self, rank: int) -> None:
        self._rank, self.address = rank, f"\0bpscompress-host-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._sockets: dict[int, socket.socket] = {}
        self._queues: dict[int, SimpleQueue[Sequence[Bytes] | None]] = {}
        self._senders: list[Thread] = []
        self._readers: list[Thread] = []

    def call(self, addresses: Mapping[int, str]) -> bool:
        """Connects to the lower ranks. Returns False if one is out of reach, as in a container."""
        try:
            for rank in (rank for rank in addresses if rank < self._rank):
                peer = self._sockets[rank] = socket.socket(socket.AF_UNIX)
                peer.settimeout(_JOINING_SECONDS)
                peer.connect(addresses[rank])
                if not is_own_user(peer):
                    return False
                peer.sendall(_NUMBER.pack(self._rank))
        except OSError:
            return False
        return True

    def answer(self, ranks: Sequence[int]) -> None:
        """Once all of these have called. Raises `OSError` if one has gone since."""
        with self._listener:
            self._listener.settimeout(_JOINING_SECONDS)
            while due := {*ranks} - {self._rank, *self._sockets}:
                peer, _ = self._listener.accept()
                peer.settimeout(_JOINING_SECONDS)
                if is_own_user(peer) and (rank := _read_number(peer)) in due:
                    self._sockets[rank] = peer
                else:
                    peer.close()

    def start(self, deliver: Callable[[int, memoryview], None]) -> None:
        """`deliver` gets each message with its sender, on a thread for that sender."""
        for rank, peer in self._sockets.items():
            peer.settimeout(None)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            self._queues[rank] = SimpleQueue()
            self._senders.append(_started(_send_all, peer, self._queues[rank]))
            self._readers.append(_started(_read_all, peer, rank, deliver))

    def send(self, rank: int, *pieces: Bytes) -> None:
        """Returns at once. The pieces are read later, and arrive as one message."""
        self._queues[rank].put(pieces)

    def close(self, seconds: float = 0.0) -> None:
        """What is still to be sent gets so long."""
        deadline = time.monotonic() + seconds
        for queue in self._queues.values():
            queue.put(None)
        for sender in self._senders:
            sender.join(max(deadline - time.monotonic(), 0))
        for peer in self._sockets.values():
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        for thread in (*self._senders, *self._readers):
            thread.join()
        for each in (self._listener, *self._sockets.values()):
            each.close()


def _started(work: Callable[..., None], *arguments: object) -> Thread:
    thread = Thread(target=work, args=arguments, name="bpscompress-host-link", daemon=True)
    thread.start()
    return thread


def _send_all(peer: socket.socket, queue: SimpleQueue[Sequence[Bytes] | None]) -> None:
    with suppress(OSError):
        while pieces := queue.get():
            head, *rest = pieces
            peer.sendall(_NUMBER.pack(sum(map(len, pieces))) + head)
            for piece in rest:
                peer.sendall(piece)
            pieces = rest = []  # or the caller's arrays would live until the next message


def _read_all(peer: socket.socket, rank: int, deliver: Callable[[int, memoryview], None]) -> None:
    with suppress(OSError):
        while True:
            deliver(rank, _read(peer, _read_number(peer)))


def _read_number(peer: socket.socket) -> int:
    return int(_NUMBER.unpack(_read(peer, _NUMBER.size))[0])


def _read(peer: socket.socket, size: int) -> memoryview:
    whole = rest = room(size)
    while rest:
        if not (count := peer.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the peer has hung up")
        rest = rest[count:]
    return whole
