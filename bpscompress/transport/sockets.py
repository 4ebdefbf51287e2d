"""A process's ZeroMQ sockets: their options, their security, and waiting on all of them."""

import hmac
import math
import os
import resource
import select
import sys

import zmq
import zmq.utils.garbage  # now, or its exit handler would run before ours, and end large sends
from zmq.utils import z85

from .. import _limits
from .._errors import ConfigError
from ..settings import Settings
from ..settings.secret import stretched
from . import door, forks, line
from .bell import Bell
from .link import Bytes
from .stream import Piece

Socket = zmq.Socket[bytes]

# To lend ZeroMQ a buffer costs more than a copy of this size: pyzmq wakes a thread to free it.
_COPY_BELOW = 393216
_SHARED_BYTES = 32768  # a shorter frame is copied into each queue
_RECEIVE_BUFFER_BYTES = 8192  # ZeroMQ's; a longer message gets one of its own
_LONGEST_MS = 2**31 - 1
_FAREWELL_MS = 1000
_CONNECT_MS = 2000  # TCP itself would try at ever longer intervals
_SEAL_BYTES = 64  # more than encryption adds to a frame
# Plain numbers, since joining two of pyzmq's flags takes longer than sending a short message.
_NOW, _NOW_AND_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_CONNECTION_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def allow_descriptors(count: int) -> int:
    """Raises this process's limit on open files toward `count`, and returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        soft = count if hard < 0 else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft if soft >= 0 else count


def require_descriptors(who: str, count: int) -> None:
    """ZeroMQ waits in silence for a connection that it has no descriptor for."""
    needed = count + 64
    if (limit := allow_descriptors(needed + 768)) < needed:
        raise ConfigError(
            f"{who} needs {needed} open files, and may have {limit}; raise `ulimit -n`"
        )


def _key_pairs(secret: str) -> list[tuple[bytes, bytes]]:
    """The public and secret keys of the listening side, then of the connecting side."""
    seed = stretched(secret, b"bpscompress/curve/1")
    keys = z85.encode(seed[:32]), z85.encode(seed[32:])
    return [(zmq.curve_public(key), key) for key in keys]


def _password(key: bytes) -> bytes:
    """It travels in the clear, and only keeps strangers from sending more than a greeting."""
    return hmac.digest(key, b"password", "sha256").hex().encode()


def framed(data: Bytes) -> Bytes | zmq.Frame:
    """A frame that many peers' queues can share."""
    return data if len(data) < _SHARED_BYTES else zmq.Frame(data, copy=len(data) < _COPY_BELOW)


def send(socket: Socket, frames: Piece, peer: bytes | None = None) -> bool:
    """Never blocks, since no queue has a limit. Returns False if the peer is gone."""
    try:
        if peer is not None:
            socket.send(peer, _NOW_AND_MORE)
        for frame in frames[:-1]:
            socket.send(frame, _NOW_AND_MORE)
        socket.send(frames[-1], _NOW, copy=len(frames[-1]) < _COPY_BELOW)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
            raise
        return False
    return True


def receive(socket: Socket, most: int = 256, room: float = math.inf) -> list[list[zmq.Frame]]:
    """The messages that are waiting, up to a number that keeps the caller responsive, or up to
    the one that fills `room` bytes."""
    messages: list[list[zmq.Frame]] = []
    while len(messages) < most and room > 0 and int(socket.get(_EVENTS)) & _READABLE:
        frames = [socket.recv(_NOW, copy=False)]
        while frames[-1].more:
            frames.append(socket.recv(copy=False))
        messages.append(frames)
        room -= len(frames[-1])
    return messages


def kept(frame: zmq.Frame) -> memoryview:
    """For a message that may wait long. A small one would pin the whole buffer that it came in."""
    return memoryview(frame.bytes) if len(frame) < _RECEIVE_BUFFER_BYTES else frame.buffer


def descriptor_of(frame: zmq.Frame) -> int:
    """That of the connection which brought it."""
    return frame.get(zmq.SRCFD)


def events(monitor: Socket) -> list[tuple[int, int]]:
    """Each with its value, which for a connection is its descriptor."""
    seen = []
    while monitor.poll(0):
        # pyzmq's own reader would have every process import asyncio.
        record = monitor.recv_multipart()[0]
        event, value = (int.from_bytes(part, sys.byteorder) for part in (record[:2], record[2:6]))
        seen.append((event, value))
    return seen


class Sockets:
    def __init__(self, settings: Settings, most_connections: int = 0) -> None:
        self._settings = settings
        self._patience_ms = min(math.ceil(line.patience(settings.peer_timeout) * 1000), _LONGEST_MS)
        self._keys = _key_pairs(settings.secret) if settings.secret else None
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, min(3 * most_connections + 1023, 65535))
        self._context.setsockopt(zmq.LINGER, 0)
        self._endpoints: list[str] = []
        self._poller = zmq.Poller()
        self._open: list[Socket] = []
        self._gate: Socket | None = None
        self._door: door.Door | None = None
        self._bell, self._closed = Bell(), False
        self._poller.register(self._bell.fd, zmq.POLLIN)

    def listener(self, *, data: bool, fd: int | None = None, key: bytes = b"") -> Socket:
        """A socket to `bind`, and to `watch` when the caller is ready for its messages. With a
        server's `key`, encrypting is left to envelopes.py."""
        socket = self._socket(zmq.ROUTER, data)
        socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        socket.setsockopt(zmq.BACKLOG, 4096)
        if data:  # frees what waits on a connection that its caller has replaced
            socket.setsockopt(zmq.TCP_MAXRT, self._patience_ms)
        if key:
            self._admit_only(_password(key))
            socket.setsockopt(zmq.PLAIN_SERVER, 1)
        elif self._keys:
            self._admit_only(z85.decode(self._keys[1][0]))
            socket.setsockopt(zmq.CURVE_SERVER, 1)
            socket.setsockopt(zmq.CURVE_SECRETKEY, self._keys[0][1])
        if fd is not None:
            socket.setsockopt(zmq.USE_FD, fd)
        return socket

    def bind(self, socket: Socket, endpoint: str) -> str:
        """Returns the endpoint, with its port filled in."""
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        socket.bind(endpoint)
        return self._guarded(socket.getsockopt_string(zmq.LAST_ENDPOINT))

    def bind_with_door(self, socket: Socket, endpoint: str) -> door.Door:
        """From here on, every `wait` keeps the door."""
        monitor = self.monitor(socket, door.EVENTS)
        self._door = door.Door(monitor, self.bind(socket, endpoint))
        return self._door

    def connection(
        self, endpoint: str, *, data: bool, key: bytes = b"", is_urgent: bool = False
    ) -> tuple[Socket, Socket]:
        """A watched socket, and the monitor that tells when its connection ends. One that
        `is_urgent` keeps trying without longer pauses."""
        socket = self.watch(self._socket(zmq.DEALER, data))
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        socket.setsockopt(zmq.HANDSHAKE_IVL, 0)  # the caller judges a silence
        socket.setsockopt(zmq.CONNECT_TIMEOUT, _CONNECT_MS)
        socket.setsockopt(zmq.RECONNECT_IVL, 50)
        socket.setsockopt(zmq.RECONNECT_IVL_MAX, 0 if is_urgent else 500)
        if key:
            socket.setsockopt(zmq.PLAIN_USERNAME, b"worker")
            socket.setsockopt(zmq.PLAIN_PASSWORD, _password(key))
        elif self._keys:
            socket.setsockopt(zmq.CURVE_SERVERKEY, self._keys[0][0])
            socket.setsockopt(zmq.CURVE_PUBLICKEY, self._keys[1][0])
            socket.setsockopt(zmq.CURVE_SECRETKEY, self._keys[1][1])
        monitor = self.monitor(socket)
        socket.connect(self._guarded(endpoint))
        return socket, monitor

    def monitor(self, socket: Socket, wanted: int = _CONNECTION_EVENTS) -> Socket:
        address = f"inproc://monitor-{os.urandom(8).hex()}"
        socket.monitor(address, wanted)
        monitor = self._context.socket(zmq.PAIR)
        monitor.setsockopt(zmq.RCVHWM, 0)  # a full monitor would stall ZeroMQ's own thread
        monitor.connect(address)
        return self.watch(self._keep(monitor))

    def watch(self, socket: Socket) -> Socket:
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def watch_descriptor(self, fd: int, events: int) -> None:
        """Those of `select`. With none, it is not watched any more."""
        writes = zmq.POLLOUT if events & select.POLLOUT else 0
        self._poller.register(fd, events and int(zmq.POLLIN | writes))

    def drop(self, socket: Socket, monitor: Socket, flush: bool = False) -> None:
        if self._closed:
            return
        socket.disable_monitor()
        socket.setsockopt(zmq.LINGER, _FAREWELL_MS if flush else 0)
        for each in (socket, monitor):
            self._poller.unregister(each)
            self._open.remove(each)
            each.close()

    def wait(self, seconds: float) -> dict[object, int]:
        """Returns the watched sockets that have something to read, which may be none."""
        seconds = self._door.patience(seconds) if self._door else seconds
        ready = dict(self._poller.poll(math.ceil(max(seconds, 0) * 1000)))
        if self._door:
            self._door.look(self._door.monitor in ready)
        self._bell.reset(self._bell.fd in ready)
        if self._gate in ready:
            self._check_credential()
        return ready

    def wake(self) -> None:
        self._bell.ring()

    def close(self, *, flush: bool) -> None:
        """With `flush`, last words get a moment to leave."""
        if self._closed:
            return
        self._closed = True
        for socket in self._open:
            socket.disable_monitor()
        for socket in self._open:
            socket.close(linger=_FAREWELL_MS if flush else 0)
        self._context.term()
        for endpoint in self._endpoints:
            forks.release(endpoint)

    def _guarded(self, endpoint: str) -> str:
        if endpoint not in self._endpoints:
            self._endpoints.append(endpoint)
            forks.guard(endpoint)
        return endpoint

    def _keep(self, socket: Socket) -> Socket:
        self._open.append(socket)
        return socket

    def _socket(self, kind: int, data: bool) -> Socket:
        socket = self._keep(self._context.socket(kind))
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.RCVHWM, 0)
        longest = _limits.DATA_PIECE_BYTES if data else _limits.CONTROL_PIECE_BYTES
        socket.setsockopt(zmq.MAXMSGSIZE, longest + _SEAL_BYTES)
        if data:
            # A heartbeat would queue behind a large payload on a slow link, so TCP watches these.
            socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
            socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 1 if kind == zmq.DEALER else 60)
            socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, 1 if kind == zmq.DEALER else 10)
        else:
            # ZeroMQ's own thread sends and answers heartbeats, so they do not need the GIL.
            pulse = line.pulse(self._settings.peer_timeout)
            socket.setsockopt(zmq.HEARTBEAT_IVL, math.ceil(pulse * 1000))
            socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, self._patience_ms)
        return socket

    def _admit_only(self, credential: bytes) -> None:
        """For the one listener that a process has."""
        self._gate, self._credential = (
            self.watch(self._keep(self._context.socket(zmq.REP))),
            credential,
        )
        self._gate.bind("inproc://zeromq.zap.01")

    def _check_credential(self) -> None:
        """Answers ZeroMQ's question (ZAP) whether a connecting peer is one of the job's."""
        assert self._gate is not None
        version, request, *_, given = self._gate.recv_multipart()
        status = b"200" if hmac.compare_digest(given, self._credential) else b"400"
        self._gate.send_multipart([version, request, status, b"", b"", b""])
