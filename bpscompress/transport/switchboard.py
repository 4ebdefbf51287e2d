"""The end of many conversations that listens. Each goes by a token, whichever connection has it."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import zmq

from .._errors import JobError
from .._log import log
from . import control, line, sockets
from .door import Door
from .envelopes import Sealer, Stamps
from .line import Line
from .link import Bytes
from .stream import Piece, Stream, cut

_HELLO_BYTES = 4096
_LOOK_SECONDS, _PROBE_SECONDS = 0.1, 1.0


class Arrival(NamedTuple):
    token: bytes
    is_data: bool  # for a server, and not for the scheduler
    message: memoryview | None  # None for one that is garbled


@dataclass(eq=False)
class _Conversation:
    token: bytes
    is_data: bool
    stream: Stream
    stamps: Stamps  # those of its connection
    peer: bytes = b""  # ZeroMQ's name for its connection
    attempt: int = 0
    line: Line | None = None
    is_direct: bool = True
    is_watched: bool = False
    heard: float = field(default_factory=time.monotonic)
    closed_at: float | None = None


class Switchboard:
    def __init__(
        self,
        socket: sockets.Socket,
        peer_timeout: float,
        door: Door | None = None,
        key: bytes = b"",
    ) -> None:
        self._socket, self._timeout, self._door = socket, peer_timeout, door
        self._sealer = Sealer(key)
        self._ended: set[bytes] | None = set() if key else None  # or a recording could begin one
        self._by_token: dict[bytes, _Conversation] = {}
        self._by_peer: dict[bytes, _Conversation] = {}
        self._owing: set[_Conversation] = set()
        self._next_look = self._next_probe = 0.0

    def receive(self, most: int, room: float = float("inf")) -> list[Arrival]:
        arrivals = []
        for peer, *frames in sockets.receive(self._socket, most, room):
            received = [*map(sockets.kept, frames)]
            if (found := self._by_peer.get(peer.bytes)) is None:
                self._answer(peer.bytes, received, frames[0])
                continue
            if (piece := found.stamps.opened(received)) is None:
                self._hang_up_on(found)
                continue
            try:
                if (message := found.stream.add(piece)) is not None:
                    arrivals.append(Arrival(found.token, found.is_data, message))
            except JobError:
                arrivals.append(Arrival(found.token, found.is_data, None))
            if found.stream.owes_receipt_now:
                self._say(found, found.stream.receipt())
            self._owing.add(found)
        if self._owing and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            while self._owing:
                if (found := self._owing.pop()).stream.owes_receipt:
                    self._say(found, found.stream.receipt())
        return arrivals

    def send(self, tokens: Iterable[bytes], data: Bytes) -> None:
        """It arrives at each caller that is not lost. All of them are of one kind, and they share
        one copy."""
        if callers := [*filter(None, map(self._by_token.get, tokens))]:
            for piece in map(self._sealer.seal, cut(data, callers[0].is_data)):
                for each in callers:
                    if each.stream.owes_receipt_soon:
                        self._say(each, each.stream.receipt())
                    each.stream.keep(piece)
                    self._send(each, piece)

    def forget(self, token: bytes) -> None:
        if found := self._by_token.pop(token, None):
            self._say(found, line.FORGOTTEN)
            self._by_peer.pop(found.peer, None)
            self._owing.discard(found)
            if self._ended is not None:
                self._ended.add(token)

    def trust_launcher(self, token: bytes) -> None:
        """The caller's launcher would report its death."""
        if found := self._by_token.get(token):
            found.is_watched = True

    def silence_of(self, token: bytes) -> float:
        if (found := self._by_token.get(token)) is None:
            return 0.0
        signs = found.line and found.line.look()
        return max(time.monotonic() - (signs.data if signs else found.heard), 0)

    def awaits_receipt(self, token: bytes) -> bool:
        """From a caller that may yet come back for what it lacks."""
        return bool((found := self._by_token.get(token)) and found.stream.unconfirmed)

    def note_closing(self) -> None:
        """ZeroMQ does not say whose connection has ended. A send that fails does."""
        self._next_probe = min(self._next_probe, time.monotonic() + 0.02)

    def seconds_to_next_look(self) -> float:
        return self._next_probe - time.monotonic()

    def losses(self) -> list[tuple[bytes, str]]:
        """Forgets the scheduler's callers that are gone. Each reason follows its caller's name."""
        lost, now = [], time.monotonic()
        if now < self._next_probe:
            return []
        self._next_probe = now + min(_PROBE_SECONDS, line.pulse(self._timeout))
        for each in (x for x in self._by_token.values() if not x.is_data):
            self._say(each, each.stream.receipt())
            if each.line and (signs := each.line.look()):
                each.heard = max(each.heard, signs.data)
            if reason := self._verdict(each, now):
                lost.append((each.token, reason))
        for token, _ in lost:
            self.forget(token)
        return lost

    def _verdict(self, each: _Conversation, now: float) -> str | None:
        timeout = line.silence(self._timeout)
        if not (each.line and each.line.port):  # a Unix socket, which ZeroMQ's heartbeats close
            return f"died, or has been silent for {timeout}" if each.closed_at else None
        deadline, reason = (
            each.heard + line.patience(self._timeout),
            f"has been silent for {timeout}",
        )
        if each.closed_at and each.closed_at < deadline - line.pulse(self._timeout):
            reason = f"lost its connection, and has not been back for {timeout}"
            if each.is_direct or not each.is_watched:
                deadline = each.closed_at + line.GRACE_SECONDS
                reason = "died: its connection closed, and it has not made a new one"
        self._next_probe = min(self._next_probe, deadline if deadline > now else self._next_probe)
        return reason if now >= deadline else None

    def _say(self, to: _Conversation, piece: Sequence[Bytes]) -> None:
        """For one that is not counted."""
        self._send(to, self._sealer.seal(piece))

    def _send(self, to: _Conversation, sealed: Piece) -> None:
        if to.closed_at is None and not sockets.send(
            self._socket, to.stamps.put_on(sealed), to.peer
        ):
            to.closed_at = time.monotonic()

    def _hang_up_on(self, found: _Conversation) -> None:
        """Its caller then sends the rest again, on another line."""
        log.warning("a message from a worker was altered on its way")
        del self._by_peer[found.peer]
        found.closed_at = time.monotonic()
        if found.line:
            found.line.hang_up()

    def _answer(self, peer: bytes, frames: Sequence[memoryview], hello: zmq.Frame) -> None:
        """A connection's first message says whose it is. Anything else is ignored."""
        stamps = self._sealer.answered_line(frames)
        first = stamps.opened(frames) if len(frames[-1]) < _HELLO_BYTES else None

        def refuse(piece: Sequence[Bytes]) -> None:
            sockets.send(self._socket, stamps.put_on(self._sealer.seal(piece)), peer)

        match control.decode(bytes(first[0])) if first else None:
            case {"type": "foreign"}:
                reason = f"the scheduler speaks protocol version {control.VERSION}"
                refuse([control.encode({"type": "abort", "reason": reason})])
            case {
                "type": "hello", "token": str(text), "data": bool(is_data), "attempt": int(attempt),
                "resumes": bool(resumes), "received": int(received), "port": int(port),
            } if text.isascii():  # fmt: skip
                found = self._by_token.get(token := text.encode())
                if found is None and (resumes or token in (self._ended or ())):
                    refuse(line.FORGOTTEN)
                    return
                found = found or _Conversation(token, is_data, Stream(is_data), stamps)
                if attempt > found.attempt:  # or else it has been overtaken
                    with suppress(JobError):
                        found.stream.confirm(received)
                        found.attempt, found.stamps = attempt, stamps
                        self._put_through(found, peer, hello, port)

    def _put_through(self, found: _Conversation, peer: bytes, hello: zmq.Frame, port: int) -> None:
        self._by_peer.pop(found.peer, None)
        self._by_token[found.token] = self._by_peer[peer] = found
        found.peer, found.line = peer, Line(fd := sockets.descriptor_of(hello))
        found.is_direct = found.line.peer_port == port
        found.heard, found.closed_at = time.monotonic(), None
        if self._door:
            self._door.welcome(fd)
        welcome = {"type": "welcome", "received": found.stream.received, "direct": found.is_direct}
        self._say(found, [control.encode(welcome)])
        for piece in found.stream.unconfirmed:
            self._send(found, piece)
