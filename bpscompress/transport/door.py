"""Hangs up on strangers who send a server more than a greeting.

The limit on a frame holds for each connection, and a stranger may open many. A worker sends next
to nothing until it has been welcomed, so the kernel's count of bytes tells the two apart.
"""

import os
import socket
import struct
import sys
import time
from contextlib import suppress

import zmq

from . import addresses

REFUSALS = frozenset({zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_AUTH})
EVENTS = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | sum(REFUSALS)

_GREETING_BYTES = 8192
_ROUND_SECONDS = 0.002
_PAUSE_FACTOR = 4  # times what the last round took, so that idle strangers cannot stall a server
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)
_BYTES_RECEIVED = struct.Struct("=128xQ")  # in Linux's tcp_info


class Door:
    def __init__(self, monitor: "zmq.Socket[bytes]", endpoint: str) -> None:
        """`monitor` reports `EVENTS` of the socket that listens at `endpoint`."""
        self.monitor, self.endpoint = monitor, endpoint
        self._unknown: set[int] = set()  # descriptors, which are ZeroMQ's
        self._due = 0.0
        self.seen: set[int] = set()  # the kinds of event, for an owner that would have read them

    def welcome(self, fd: int) -> None:
        """That connection is one of the job's."""
        self._read_monitor()
        self._unknown.discard(fd)

    def patience(self, seconds: float) -> float:
        """How long a wait may last before `look` is due."""
        return min(seconds, self._due - time.monotonic()) if self._unknown else seconds

    def look(self, has_news: bool) -> None:
        if has_news:
            self._read_monitor()
        if self._unknown and time.monotonic() >= self._due:
            began = time.thread_time()
            self._unknown -= {fd for fd in self._unknown if self._hung_up_on(fd)}
            pause = _PAUSE_FACTOR * (time.thread_time() - began)
            self._due = time.monotonic() + max(pause, _ROUND_SECONDS)

    def _read_monitor(self) -> None:
        while self.monitor.poll(0):
            event = self.monitor.recv_multipart()[0]
            kind, fd = (int.from_bytes(part, sys.byteorder) for part in (event[:2], event[2:6]))
            self.seen.add(kind)
            if kind not in REFUSALS:
                (self._unknown.add if kind == zmq.EVENT_ACCEPTED else self._unknown.discard)(fd)

    def _hung_up_on(self, fd: int) -> bool:
        # ZeroMQ may close it at any moment, and the number go to another file. A copy stays put.
        with suppress(OSError, struct.error):
            copy = os.dup(fd)
            try:
                with addresses.borrowed(copy) as found:
                    info = found.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                    talks = _BYTES_RECEIVED.unpack(info)[0] > _GREETING_BYTES
                    if talks and self.endpoint in addresses.spellings(found.getsockname()):
                        found.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
                        found.shutdown(socket.SHUT_RDWR)
                        return True
            finally:
                os.close(copy)
        return False
