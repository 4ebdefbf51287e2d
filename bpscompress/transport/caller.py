"""The end of a conversation that connects, and connects again when the line breaks."""

import math
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import zmq

from .._log import log
from . import addresses, control, line, sockets
from .envelopes import Sealer
from .line import Line
from .link import Bytes
from .probe import probe
from .sockets import Socket, Sockets
from .stream import Piece, Stream, cut

_LOOK_SECONDS, _WELCOME_SECONDS = 0.1, 3.0
_READ_BYTES = 1 << 20  # so that what is decrypted is still in the cache when it is decoded
_LONGEST_HANDSHAKE_SECONDS = 5.0  # after that, another connection may fare better


class _Attempt:
    def __init__(
        self, owner: Sockets, endpoint: str, data: bool, key: bytes, is_urgent: bool = True
    ) -> None:
        self.socket, self.monitor = owner.connection(
            endpoint, data=data, key=key, is_urgent=is_urgent
        )
        self.began = time.monotonic()
        self.line: Line | None = None  # while it is connected
        self.connected_at = 0.0
        self.has_failed = False  # to connect, at least once


class Caller:
    """`loss` says why, once the other end is gone for good. It is worded to follow its name."""

    def __init__(
        self,
        owner: Sockets,
        endpoint: str,
        peer_timeout: float,
        *,
        data: bool,
        key: bytes = b"",
        before_welcome: Callable[[int], None] = lambda event: None,
    ) -> None:
        """`before_welcome` hears ZeroMQ's events until the listener has first answered."""
        self.loss: str | None = None
        self.welcomes = 0
        self._owner, self._endpoint, self._timeout = owner, endpoint, peer_timeout
        self._data, self._before_welcome = data, before_welcome
        self._stream, self._token = Stream(data), secrets.token_hex(16)
        self._dial = partial(_Attempt, owner, endpoint, data, key)
        self._sealer = Sealer(key)
        self._stamps = self._sealer.new_line()
        self._current: _Attempt | None = None  # the one that has had our greeting
        self._spare: _Attempt | None = self._dial(is_urgent=False)  # nobody counts its seconds
        self._greetings, self._welcome_seconds, self._welcome_due = 0, _WELCOME_SECONDS, 0.0
        self._is_welcome = self._may_send = self._is_direct = False
        self._heard = self._next_look = self._next_knock = time.monotonic()
        self._closed_at: float | None = None
        self._troubled_since: float | None = None
        self._doubted_since: float | None = None

    @property
    def sockets(self) -> list[Socket]:
        """Those that `read` wants to hear of."""
        attempts = filter(None, (self._current, self._spare))
        return [socket for each in attempts for socket in (each.socket, each.monitor)]

    def send(self, data: Bytes) -> None:
        for piece in map(self._sealer.seal, cut(data, self._data)):
            if self._stream.owes_receipt_soon:
                self.confirm()
            self._stream.keep(piece)
            if self._may_send:
                self._transmit([piece])

    def confirm(self) -> None:
        """Sends a receipt now, if one is owed."""
        if self._is_welcome and self._stream.owes_receipt:
            self._transmit([self._sealer.seal(self._stream.receipt())])

    def doubt(self) -> None:
        """Another line along the same way had to be replaced. Behind a proxy, this one's own
        kernel would never notice."""
        self._doubted_since = time.monotonic()

    def read(self, ready: dict[object, int], most: int = 256) -> list[memoryview]:
        """Call this after every wait, and several times a second."""
        messages: list[memoryview] = []
        if (current := self._current) and (current.socket in ready or current.monitor in ready):
            # The monitor is read first, so that last words are never overtaken by the closing.
            seen = sockets.events(current.monitor) if current.monitor in ready else []
            is_closed = any(event == zmq.EVENT_DISCONNECTED for event, _ in seen)
            limits = (sys.maxsize, math.inf) if is_closed else (most, _READ_BYTES)
            for frames in sockets.receive(current.socket, *limits):
                if (piece := self._stamps.opened([frame.buffer for frame in frames])) is None:
                    log.warning("a message from %s was altered on its way", self._endpoint)
                    is_closed = True  # so it is sent again, on another line
                    break
                if (message := self._take(piece)) is not None:
                    messages.append(message)
            if is_closed:
                self._on_closing()
            elif self._stream.owes_receipt_now:
                self.confirm()
        if self._spare and self._spare.monitor in ready:
            self._follow(self._spare)
        now = time.monotonic()
        if self._data and self._current and not self._is_welcome and now > self._welcome_due:
            self._welcome_seconds *= 2  # the greeting may have been spoilt, or the server be slow
            self._on_closing()
        if now >= self._next_look and self.welcomes and not self.loss:
            self._next_look = now + _LOOK_SECONDS
            self._look(now)
        return messages

    def close(self, *, flush: bool = False) -> None:
        self._drop(self._current, flush)
        self._drop(self._spare)
        self._current = self._spare = None

    def _transmit(self, sealed: Iterable[Piece]) -> None:
        if self._current:
            for piece in sealed:
                sockets.send(self._current.socket, self._stamps.put_on(piece))

    def _take(self, frames: Sequence[memoryview]) -> memoryview | None:
        if len(frames) == len(line.FORGOTTEN) and not any(frames):
            self.loss = "has given this process up for lost, or has been started again"
            return None
        if self._is_welcome:
            return self._stream.add(frames)
        match control.decode(bytes(frames[0])):
            case {"type": "welcome", "received": int(received), "direct": bool(is_direct)}:
                self._stream.confirm(received)
                self._transmit(() if self._may_send else self._stream.unconfirmed)
                self._is_welcome, self._may_send, self._is_direct = True, True, is_direct
                self.welcomes, self._welcome_seconds = self.welcomes + 1, _WELCOME_SECONDS
                self._heard, self._closed_at, self._doubted_since = time.monotonic(), None, None
                return None
        return frames[0]  # the refusal of another release

    def _follow(self, spare: _Attempt) -> None:
        is_ready = False
        for event, value in sockets.events(spare.monitor):
            if event == zmq.EVENT_CONNECT_RETRIED:
                spare.has_failed = True
                continue
            if not self.welcomes:
                self._before_welcome(event)
            if event == zmq.EVENT_CONNECTED:
                spare.line, spare.connected_at = Line(value), time.monotonic()
            elif event == zmq.EVENT_DISCONNECTED:
                spare.line, is_ready = None, False
            is_ready |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if is_ready and spare.line:
            self._drop(self._current)
            self._current, self._spare = spare, None
            self._greet(spare.line.port)

    def _greet(self, port: int) -> None:
        self._greetings, self._stamps = self._greetings + 1, self._sealer.new_line()
        self._welcome_due = time.monotonic() + self._welcome_seconds
        hello = {
            "type": "hello",
            "token": self._token,
            "data": self._data,
            "attempt": self._greetings,
            "resumes": self.welcomes > 0,
            "received": self._stream.received,
            "port": port,
        }
        self._transmit([self._sealer.seal([control.encode(hello)])])
        # The first time, the listener can have nothing yet, which saves waiting for its answer.
        self._is_welcome, self._may_send = False, self._greetings == 1
        self._transmit(self._stream.unconfirmed if self._may_send else ())

    def _on_closing(self) -> None:
        self._drop(self._current)
        self._current, self._is_welcome, self._may_send = None, False, False
        self._closed_at = self._closed_at or time.monotonic()
        if not self.welcomes:
            self._before_welcome(zmq.EVENT_DISCONNECTED)
        elif self._endpoint.startswith("ipc:"):  # nothing lies between the two
            self.loss = f"died, or has been silent for {line.silence(self._timeout)}"
        self._spare = self._spare or self._dial()

    def _look(self, now: float) -> None:
        self.confirm()
        if self._current and self._endpoint.startswith("ipc:"):
            return  # ZeroMQ's heartbeats close it
        self._listen(now)
        is_quiet = now - self._heard > 2 * line.pulse(self._timeout) + _LOOK_SECONDS
        if self._current and not is_quiet and self._doubted_since is None:
            self._drop(self._spare)
            self._spare = self._troubled_since = None
            return
        # TCP would try the old connection at ever longer intervals, and from the old address.
        longest = min(max(self._timeout / 2, 1), _LONGEST_HANDSHAKE_SECONDS)
        if self._spare is None or now - max(self._spare.began, self._spare.connected_at) > longest:
            self._drop(self._spare)
            self._spare = self._dial()
        self._troubled_since = self._troubled_since or now
        self.loss = self._verdict(now, now - self._troubled_since > line.GRACE_SECONDS)

    def _listen(self, now: float) -> None:
        """Heartbeats show that the scheduler lives. A server's would wait behind its payloads, and
        it may be slow to read, so there an answer from its host will do."""
        if self._current and self._current.line and (signs := self._current.line.look()):
            self._heard = max(self._heard, signs.host if self._data else signs.data)
            if self._doubted_since and signs.data > self._doubted_since:
                self._doubted_since = None
        elif (
            self._data and self._spare and self._spare.line and now > self._spare.connected_at + 0.5
        ):
            self._heard = max(self._heard, self._spare.connected_at)

    def _verdict(self, now: float, has_had_grace: bool) -> str | None:
        if self._closed_at and self._is_direct and not self._current:
            if now >= self._next_knock and self._spare and self._spare.has_failed:
                self._next_knock = now + 1
                if self._is_refused():
                    return "died: its connection closed, and its port refuses new ones"
            # A launcher may hold the port of a scheduler that has died.
            if has_had_grace and not self._data and addresses.stays_on_host(self._endpoint):
                return "died: its connection closed, and it does not answer a new one"
        if has_had_grace and now - self._heard > line.patience(self._timeout):
            state = "lost its connection, and has not been back" if self._closed_at else ""
            return f"{state or 'has been silent'} for {line.silence(self._timeout)}"
        return None

    def _is_refused(self) -> bool:
        with suppress(OSError):
            try:
                probe(self._endpoint, 0.5)
            except ConnectionRefusedError:
                return True
        return False

    def _drop(self, attempt: _Attempt | None, flush: bool = False) -> None:
        if attempt:
            self._owner.drop(attempt.socket, attempt.monitor, flush)
