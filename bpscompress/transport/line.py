"""What the kernel knows of one of ZeroMQ's connections, and how long a broken one is waited for."""

import socket
import struct
import time
from contextlib import suppress
from typing import Any, NamedTuple

from . import addresses

# A peer that closed its connection is dead unless it calls again so soon. Only where a tunnel or a
# proxy may have done the closing does it get the whole peer timeout.
GRACE_SECONDS = 1.5
# Stands in for a piece, and says that the listener does not know the caller's conversation.
FORGOTTEN = (b"", b"")

# In Linux's tcp_info: unanswered retransmissions and probes, and the ages of the last data and ACK.
_INFO = struct.Struct("=2xBB48xII")


def pulse(peer_timeout: float) -> float:
    """The seconds between two heartbeats."""
    return min(peer_timeout / 4, 1.0)


def patience(peer_timeout: float) -> float:
    """The longest silence of a live peer: an outage, the pause before it and a new connection."""
    return peer_timeout + pulse(peer_timeout) + 1.0


def silence(peer_timeout: float) -> str:
    return f"{peer_timeout:g} s (BPSCOMPRESS_PEER_TIMEOUT)"


class Signs(NamedTuple):
    data: float  # when the other end last sent something
    host: float  # when its kernel last answered, or now if nothing awaits an answer


class Line:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._ends: tuple[Any, Any] | None = None
        with suppress(OSError), addresses.borrowed(fd) as found:
            if found.family != socket.AF_UNIX:
                self._ends = found.getsockname(), found.getpeername()
        # A tunnel or a proxy shows in the two ends disagreeing on the caller's port.
        self.port: int = self._ends[0][1] if self._ends else 0
        self.peer_port: int = self._ends[1][1] if self._ends else 0

    def hang_up(self) -> None:
        with suppress(OSError), addresses.borrowed(self._fd) as found:
            if (found.getsockname(), found.getpeername()) == self._ends:
                found.shutdown(socket.SHUT_RDWR)

    def look(self) -> Signs | None:
        """None for a Unix socket, or once ZeroMQ has closed it, which it may do at any moment."""
        with suppress(OSError, struct.error), addresses.borrowed(self._fd) as found:
            info = found.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _INFO.size)
            if (found.getsockname(), found.getpeername()) == self._ends:
                (resent, probes, data, answer), now = _INFO.unpack(info), time.monotonic()
                unanswered = min(data, answer) if resent or probes else 0
                return Signs(now - data / 1000, now - unanswered / 1000)
        return None
