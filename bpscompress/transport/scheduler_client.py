"""A worker's or a server's conversation with the scheduler."""

import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import asdict
from socket import gethostname
from typing import Any

import zmq

from .._errors import JobError
from .._log import log
from .._version import __version__
from ..settings import Cluster, Settings
from . import addresses, control, line, sockets
from .caller import Caller
from .control import Control
from .door import REFUSALS
from .link import JobOver, PeerLost
from .members import JoinRequest
from .probe import probe, secret_problem
from .scheduler import REMINDER_SECONDS, never_joined

_VERDICT_SECONDS = 3.0
# A launcher holds the scheduler's port while the scheduler is still starting.
_STARTING_SECONDS = 3.0


class _TryAgain(Exception):
    """The scheduler at that address belongs to a job that is ending."""


class SchedulerClient:
    def __init__(
        self, settings: Settings, cluster: Cluster, watch: Callable[[], None] = lambda: None
    ) -> None:
        """`watch` runs while this waits to join, and raises if the wait is pointless."""
        self.sockets = sockets.Sockets(settings, cluster.servers or cluster.workers)
        self.failure: JobError | None = None
        self.is_cut_off = False  # the failure is not the scheduler's word, but the lack of it
        self.introduction: Control = {}  # what it has said of itself in joining
        self.address = "127.0.0.1"  # of this host, on the way to the scheduler
        self.scheduler_host = "127.0.0.1"  # as an endpoint has it
        self.endpoint = addresses.rendezvous(cluster.label) if cluster.label else ""
        self._settings, self._cluster, self._watch = settings, cluster, watch
        self._scheduler = self._absence = f"the scheduler at {cluster}"
        if cluster.label:
            self._scheduler = self._absence = "the scheduler of worker 0"
        elif not cluster.is_served:
            self._absence += " (DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT)"
        self._caller: Caller | None = None
        self._unread: deque[memoryview] = deque()
        self._answered = self._has_stopped = False
        self._hang_ups = self._refusals = 0
        self._accepted_at: float | None = None
        self._is_quiet = False  # while it waits
        self.begin_wait()

    @property
    def connections(self) -> int:
        """How many the conversation has had."""
        return self._caller.welcomes if self._caller else 0

    def locate(self) -> None:
        """Finds the scheduler's address. A name may appear only once its host is up."""
        while not self.endpoint:
            address = addresses.resolve(self._cluster.host)
            if address and (route := addresses.route_to(address)):
                self.address, self.scheduler_host = route, addresses.bracketed(address)
                self.endpoint = addresses.tcp(address, self._cluster.port)
            else:
                self._keep_waiting(
                    ", to which there is no route" if address else ", an unknown host"
                )
                time.sleep(0.25)

    def join(self, role: str, **details: Any) -> Control:
        """Returns the scheduler's `start` message, or `seated` if the job is running already."""
        self.locate()
        self.introduction, cluster = details, self._cluster
        is_named = cluster.is_served or addresses.is_loopback(self.address)
        host = gethostname() if is_named else self.address
        counts = cluster.machines, cluster.servers, cluster.workers
        request = JoinRequest(
            role, __version__, host, os.getpid(), *counts, cluster.is_served, **details
        )
        # The scheduler's or the workers' word is enough.
        self._is_quiet = role == "server" and bool(self._settings.launcher or not request.endpoint)
        return self._ask({"type": "join", "request": asdict(request)}, ("start", "seated"))

    def inquire(self) -> Control:
        """How the job stands, without joining it."""
        self.locate()
        self._is_quiet = True
        return self._ask({"type": "inquire"}, ("status",))

    def report_death(self, ticket: str, how: str) -> None:
        """For a launcher."""
        self.locate()
        self._is_quiet = True
        self._ask({"type": "died", "ticket": ticket, "how": how}, ("noted",))

    def send(self, message: Control) -> None:
        assert self._caller is not None
        self._caller.send(control.encode(message))

    def read(self, ready: dict[object, int], until: str = "") -> list[Control]:
        """The scheduler's messages, up to one of the kind `until`. Raises `JobError` for an abort,
        or if the scheduler is gone."""
        assert self._caller is not None
        self._unread += self._caller.read(ready, sys.maxsize)
        messages: list[Control] = []
        while self._unread:
            messages.append(message := self._understood(self._unread.popleft()))
            if message["type"] == until:
                self.sockets.wake()  # for those that are left
                return messages
        if self._caller.loss and not self._has_stopped:
            if not self._answered:
                raise _TryAgain
            self.is_cut_off |= self.failure is None
            raise self._failed(f"{self._scheduler} {self._caller.loss}", lost=True)
        return messages

    def begin_wait(self) -> None:
        self._missing: str | None = None
        self._deadline = time.monotonic() + self._settings.timeout
        self._next_reminder = time.monotonic() + REMINDER_SECONDS

    def answer_among(self, messages: Sequence[Control], kinds: Container[str]) -> Control | None:
        """For each pass of a wait. Logs what it is for, and raises once it is in vain."""
        for message in messages:
            if message["type"] in kinds:
                return message
            self._missing = message.get("missing", self._missing)
        if self._has_stopped:
            raise JobOver("the job has finished before this process could take part")
        self._check_for_silence(_STARTING_SECONDS)
        self._keep_waiting(", which hangs up" if self._hang_ups else "")
        return None

    def fail(self, reason: str, lost: bool = False) -> JobError:
        """Reports to the scheduler and waits a moment for its word, which names the first cause:
        a peer that closes its sockets on hearing of a failure must not be blamed for it."""
        if self.failure is None and self._answered and not self._has_stopped:
            self.send({"type": "fail", "reason": reason[: control.REASON_LENGTH], "lost": lost})
            with suppress(JobError):  # kept in `failure`
                self._await_stop(_VERDICT_SECONDS)
        return self._failed(reason, lost)

    def leave(self, is_early: bool = False) -> None:
        if self._has_stopped:
            return
        self.send({"type": "leave", "is_early": is_early})
        # Heartbeats find a dead scheduler sooner. A live one may be waiting for worker 0's GIL.
        if not self._await_stop(timeout := self._settings.timeout):
            reason = f"{self._scheduler} has not answered in {timeout:g} s (BPSCOMPRESS_TIMEOUT)"
            raise self._failed(reason, lost=True)

    def close(self) -> None:
        if self._caller:
            self._caller.close(flush=self._has_stopped)  # the scheduler waits for that receipt
        self.sockets.close(flush=False)

    def _understood(self, data: memoryview) -> Control:
        assert self._caller is not None
        message = control.decode(bytes(data)) or {"type": "foreign", "version": "unknown"}
        if message["type"] in ("abort", "stop"):
            self._caller.confirm()
            self._has_stopped |= message["type"] == "stop"
        if message["type"] == "abort":
            raise self._failed(message["reason"], message.get("lost", False))
        if message["type"] == "foreign":
            raise self._failed(
                f"{self._scheduler} speaks protocol version {message['version']}, and this "
                f"process version {control.VERSION}. Install one release on all hosts"
            )
        if message["type"] == "later":
            raise _TryAgain
        if not self._answered:
            self._answered = True
            log.debug("%s has answered", self._scheduler)
        return message

    def _ask(self, question: Control, answers: Sequence[str]) -> Control:
        timeout = self._settings.peer_timeout
        while True:
            self._accepted_at = None
            self._caller = Caller(
                self.sockets, self.endpoint, timeout, data=False, before_welcome=self._judge
            )
            self.send(question)
            try:
                while True:
                    messages = self.read(self.sockets.wait(0.25), until=answers[0])
                    if answer := self.answer_among(messages, answers):
                        return answer
            except _TryAgain:
                self._caller.close()
                self._unread.clear()
                self._keep_waiting(", which still serves an earlier job")
                time.sleep(0.1)

    def _await_stop(self, seconds: float) -> bool:
        assert self._caller is not None
        deadline = time.monotonic() + seconds
        while not self._has_stopped and (left := deadline - time.monotonic()) > 0:
            # Other sockets may have much to read, which nobody will.
            own = self._caller.sockets
            self.read(dict.fromkeys(zmq.select(own, [], [], min(left, 0.25))[0], zmq.POLLIN))
        return self._has_stopped

    def _judge(self, event: int) -> None:
        if event == zmq.EVENT_CONNECTED:
            self._accepted_at = time.monotonic()
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._hang_ups = self._refusals = 0
        elif event != zmq.EVENT_DISCONNECTED:
            self._ask_why(final=event in REFUSALS)
        else:
            self._check_for_silence(0)
            self._accepted_at = None

    def _ask_why(self, final: bool) -> None:
        """A wrong key looks like a scheduler that is closing, or a proxy with none behind it."""
        self._hang_ups += 1
        why = "it is no scheduler"
        with suppress(OSError):
            if (listener := probe(self.endpoint, 1)) not in ("something else", "silent"):
                self._refusals += 1
                why = secret_problem(listener, self._settings)
        if final or self._refusals >= 3:
            raise self._failed(f"{self._absence} refuses this process: {why}")

    def _check_for_silence(self, grace: float) -> None:
        patience = self._settings.peer_timeout
        since = None if self._answered else self._accepted_at
        if since is not None and time.monotonic() - since > patience + grace:
            self.is_cut_off = True
            raise self._failed(
                f"{self._absence} has been silent for {line.silence(patience)}. "
                "It is frozen, or another program has its port",
                lost=True,
            )

    def _keep_waiting(self, detail: str) -> None:
        self._watch()
        now, timeout = time.monotonic(), self._settings.timeout
        if now > self._deadline and self._missing:
            raise self.fail(never_joined(self._missing, timeout))
        if now > self._deadline:
            raise self.fail(
                f"no answer in {timeout:g} s (BPSCOMPRESS_TIMEOUT) from {self._absence}{detail}"
            )
        if now >= (math.inf if self._is_quiet else self._next_reminder):
            self._next_reminder = now + REMINDER_SECONDS
            if self._missing:
                log.warning("waiting for %s to join", self._missing)
            elif not self._answered:
                log.warning("waiting for %s%s", self._absence, detail)

    def _failed(self, reason: str, lost: bool = False) -> JobError:
        self.failure = self.failure or (PeerLost if lost else JobError)(reason)
        return type(self.failure)(*self.failure.args)
