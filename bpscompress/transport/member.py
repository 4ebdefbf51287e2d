"""A worker's or a server's connection to the scheduler."""

import math
import os
import sys
import time
from dataclasses import asdict
from socket import gethostname
from typing import Any

import zmq

from .._errors import JobError
from .._log import log
from .._settings import Cluster, Settings
from .._version import __version__
from . import addresses, control, sockets
from .control import Control
from .membership import Applicant
from .scheduler import REMINDER_SECONDS, never_joined

_VERDICT_SECONDS = 3.0
_REFUSED = {zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_AUTH}


class _TryAgain(Exception):
    """The scheduler at that address belongs to a job that is ending."""


class Member:
    def __init__(self, settings: Settings, cluster: Cluster, endpoint: str | None = None) -> None:
        """`endpoint` stands in for the cluster's address."""
        self.sockets = sockets.Sockets(settings)
        self.failure: str | None = None
        self._settings, self._cluster, self._endpoint = settings, cluster, endpoint
        self._scheduler = f"the scheduler at {cluster}"
        self._absence = f"{self._scheduler} (DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT)"
        if endpoint:
            self._scheduler = self._absence = "the scheduler inside worker 0"
        self._missing: str | None = None
        self._answered = False
        self._deadline = time.monotonic() + settings.timeout
        self._next_reminder = time.monotonic() + REMINDER_SECONDS
        self._refused_since: float | None = None
        self.address = "127.0.0.1"  # of this host, on the way to the scheduler

    def locate(self) -> None:
        """Finds the scheduler's address. A name may appear only once its host is up."""
        while self._endpoint is None:
            address = addresses.resolve(self._cluster.host)
            if address and (route := addresses.route_to(address)):
                self.address = route
                self._endpoint = addresses.tcp(address, self._cluster.port)
            else:
                self._keep_waiting(
                    ", to which there is no route" if address else ", an unknown host"
                )
                time.sleep(0.25)

    def join(self, role: str, **details: Any) -> Control:
        """Returns the scheduler's `start` message, once everybody has joined."""
        self.locate()
        assert self._endpoint is not None
        host = gethostname() if addresses.is_loopback(self.address) else self.address
        cluster = self._cluster
        applicant = Applicant(
            role, __version__, host, os.getpid(), cluster.machines, cluster.servers, **details
        )
        if role == "server" and self._settings.job_folder:
            self._next_reminder = math.inf  # under a launcher, the workers' word is enough
        while True:
            self._socket, self._monitor = self.sockets.connection(self._endpoint, data=False)
            self._connected = False
            self.send({"type": "join", "applicant": asdict(applicant)})
            try:
                return self._await_start()
            except _TryAgain:
                self.sockets.drop(self._socket, self._monitor)
                time.sleep(0.1)

    def send(self, message: Control) -> None:
        sockets.send(self._socket, control.encode(message))

    def read(self, ready: dict[Any, int]) -> list[Control]:
        """The scheduler's messages. Raises `JobError` for an abort, or if the scheduler is gone."""
        if self._socket not in ready and self._monitor not in ready:
            return []
        # The monitor is read first, so that last words are never overtaken by the disconnection.
        seen = sockets.events(self._monitor)
        messages = []
        for frames in sockets.receive(self._socket, most=sys.maxsize):
            message = control.decode(frames[0].bytes) or {"type": "foreign", "version": "unknown"}
            if message["type"] == "abort":
                raise self._failed(message["reason"])
            if message["type"] == "foreign":
                raise self._failed(
                    f"{self._scheduler} speaks protocol version {message['version']}, and this "
                    f"process version {control.VERSION}. Install one release on all hosts"
                )
            if message["type"] == "later":
                raise _TryAgain
            self._answered = True
            messages.append(message)
        if not any(message["type"] == "stop" for message in messages):
            self._judge(seen)
        return messages

    def fail(self, reason: str) -> JobError:
        """Reports to the scheduler and waits a moment for its word, which names the first cause:
        a peer that closes its sockets on hearing of a failure must not be blamed for it."""
        if self.failure is None and self._answered:
            self.send({"type": "fail", "reason": reason})
            self._await("abort")
        return self._failed(reason)

    def leave(self) -> None:
        self.send({"type": "leave"})
        self._await("stop")

    def _await(self, kind: str) -> None:
        deadline = time.monotonic() + _VERDICT_SECONDS
        both: dict[Any, int] = {self._socket: zmq.POLLIN, self._monitor: zmq.POLLIN}
        try:
            while (left := deadline - time.monotonic()) > 0:
                zmq.select(list(both), [], [], left)
                if any(message["type"] == kind for message in self.read(both)):
                    return
        except JobError:
            pass  # kept in `failure`

    def _await_start(self) -> Control:
        while True:
            for message in self.read(self.sockets.wait(0.25)):
                if message["type"] == "start":
                    return message
                self._missing = message.get("missing")
            self._keep_waiting()

    def _judge(self, seen: set[int]) -> None:
        now = time.monotonic()
        if zmq.EVENT_HANDSHAKE_SUCCEEDED in seen:
            self._connected, self._refused_since = True, None
        if not self._connected:
            if zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL in seen and self._refused_since is None:
                self._refused_since = now
            # A wrong key looks like a proxy with nothing behind it yet, so it gets some time.
            patience = self._settings.peer_timeout
            if seen & _REFUSED or (seen and now - (self._refused_since or now) > patience):
                raise self._failed(
                    f"{self._absence} refuses this process. "
                    "Is BPSCOMPRESS_SECRET the same on all hosts?"
                )
        elif zmq.EVENT_DISCONNECTED in seen:
            if not self._answered:
                raise _TryAgain
            raise self._failed(
                f"{self._scheduler} died, or has been silent for "
                f"{self._settings.peer_timeout:g} s (BPSCOMPRESS_PEER_TIMEOUT)"
            )

    def _keep_waiting(self, detail: str = "") -> None:
        if self._refused_since is not None:
            detail = ", which hangs up (is BPSCOMPRESS_SECRET the same on all hosts?)"
        now, timeout = time.monotonic(), self._settings.timeout
        if now > self._deadline and self._missing:
            raise self.fail(never_joined(self._missing, timeout))
        if now > self._deadline:
            raise self.fail(
                f"no answer in {timeout:g} s (BPSCOMPRESS_TIMEOUT) from {self._absence}{detail}"
            )
        if now >= self._next_reminder:
            self._next_reminder = now + REMINDER_SECONDS
            whom = f"{self._missing} to join" if self._missing else self._absence + detail
            log.warning("waiting for %s", whom)

    def _failed(self, reason: str) -> JobError:
        self.failure = self.failure or reason
        return JobError(self.failure)
