"""The scheduler's logic, without I/O: messages in, messages out.

joining --all have joined--> running --all workers have left--> finished
   '---------------------------'----- a loss, a report or the timeout --> failed
"""

import secrets
from dataclasses import dataclass
from typing import Any

from .._log import counted, listed
from .._version import __version__
from . import control
from .control import Control
from .placement import PlacementRequest, Placer

Outbox = list[tuple[bytes, Control]]


@dataclass(frozen=True)
class Applicant:
    """What a worker or a server says of itself when it joins."""

    role: str
    release: str
    host: str
    pid: int
    machines: int
    servers: int
    rank: int = 0
    local_size: int = 1
    endpoint: str = ""  # a server's
    rate_file: Any = None  # rank 0's

    @property
    def whereabouts(self) -> str:
        return f"({self.host}, pid {self.pid})"


class Membership:
    def __init__(self, machines: int, servers: int, peer_timeout: float) -> None:
        self._machines, self._server_count, self._peer_timeout = machines, servers, peer_timeout
        self._workers: dict[int, Applicant] = {}
        self._servers: list[Applicant] = []
        self._left: set[int] = set()
        self._placer = Placer(servers)
        self.members: dict[bytes, tuple[str, Applicant]] = {}  # those still here, with their labels
        self.running = False
        self.finished = False
        self.failure: str | None = None

    def receive(self, peer: bytes, message: Control) -> Outbox:
        if self.failure is not None:
            return [(peer, {"type": "abort", "reason": self.failure})]
        if peer not in self.members:
            return self._admit(peer, message)
        label, member = self.members[peer]
        try:
            match message["type"]:
                case "fail":
                    return self.fail(str(message["reason"]))
                case "place" if self.running:
                    requests = [PlacementRequest(*fields) for fields in message["requests"]]
                    placements = [self._placer.place(request) for request in requests]
                    return [(peer, {"type": "placed", "placements": placements})]
                case "leave" if self.running and member.role == "worker":
                    return self._leave(peer, member.rank)
        except (KeyError, TypeError):
            pass
        return self.fail(f"{label} sent the scheduler a message that makes no sense")

    def lose(self, peer: bytes) -> Outbox:
        if peer not in self.members or self.finished:
            return []
        return self.fail(
            f"{self.members.pop(peer)[0]} died, or has been silent for "
            f"{self._peer_timeout:g} s (BPSCOMPRESS_PEER_TIMEOUT)"
        )

    def fail(self, reason: str) -> Outbox:
        """The first cause stands, and everybody hears the same one."""
        if self.failure is not None:
            return []
        self.failure = reason
        return self.to_all({"type": "abort", "reason": reason})

    def to_all(self, message: Control) -> Outbox:
        return [(peer, message) for peer in self.members]

    def missing(self) -> str:
        local_size = next((worker.local_size for worker in self._workers.values()), None)
        parts = []
        if local_size is None:
            parts.append(f"the workers of {counted(self._machines, 'machine')} (DMLC_NUM_WORKER)")
        elif ranks := [r for r in range(self._machines * local_size) if r not in self._workers]:
            parts.append(f"worker{'s' * (len(ranks) > 1)} {listed(ranks)}")
        if absent := self._server_count - len(self._servers):
            parts.append(f"{absent} of {counted(self._server_count, 'server')} (DMLC_NUM_SERVER)")
        return " and ".join(parts)

    def _admit(self, peer: bytes, message: Control) -> Outbox:
        if message["type"] == "foreign":
            reason = f"the scheduler speaks protocol version {control.VERSION}"
            return [(peer, {"type": "abort", "reason": reason})]
        if message["type"] != "join" or (applicant := _read_applicant(message)) is None:
            return []
        if self.finished or (applicant.role == "worker" and applicant.rank in self._left):
            return [(peer, {"type": "later"})]  # an init() after shutdown() is for the next job
        if objection := self._objection(applicant):
            refusal: Outbox = [(peer, {"type": "abort", "reason": objection})]
            # A stray must not end a job that is under way.
            return refusal if self.running else refusal + self.fail(objection)

        if applicant.role == "worker":
            label = f"worker {applicant.rank} {applicant.whereabouts}"
            self._workers[applicant.rank] = applicant
        else:
            label = f"server {len(self._servers)} {applicant.whereabouts}"
            self._servers.append(applicant)
        self.members[peer] = label, applicant
        if missing := self.missing():
            return [(peer, {"type": "waiting", "missing": missing})]
        return self._start()

    def _objection(self, applicant: Applicant) -> str | None:
        who = f"a {applicant.role} {applicant.whereabouts}"
        comparisons: list[tuple[str, object, object, str]] = [
            ("bpscompress's release", applicant.release, __version__, "the scheduler"),
            ("DMLC_NUM_WORKER", applicant.machines, self._machines, "the scheduler"),
            ("DMLC_NUM_SERVER", applicant.servers, self._server_count, "the scheduler"),
        ]
        if applicant.role == "worker" and self._workers:
            first = next(iter(self._workers.values()))
            other = f"worker {first.rank} {first.whereabouts}"
            comparisons.append(("BYTEPS_LOCAL_SIZE", applicant.local_size, first.local_size, other))
        for what, theirs, ours, where in comparisons:
            if theirs != ours:
                return f"{what} is {theirs} on {who}, but {ours} on {where}"
        if applicant.role == "server" and len(self._servers) == self._server_count:
            return f"{who} is one more than DMLC_NUM_SERVER={self._server_count}"
        if applicant.role == "worker" and (twin := self._workers.get(applicant.rank)):
            return (
                f"two workers have rank {twin.rank}: {twin.whereabouts} and "
                f"{applicant.whereabouts}. Give each machine a DMLC_WORKER_ID of its own"
            )
        return None

    def _start(self) -> Outbox:
        self.running = True
        labels = {id(member): label for label, member in self.members.values()}
        workers = [labels[id(self._workers[rank])] for rank in sorted(self._workers)]
        start = {
            "type": "start",
            "job": secrets.token_hex(16),
            "servers": [[labels[id(server)], server.endpoint] for server in self._servers],
        }
        for_servers = start | {"workers": workers, "rate_file": self._workers[0].rate_file}
        return [
            (peer, (start if member.role == "worker" else for_servers) | {"label": label})
            for peer, (label, member) in self.members.items()
        ]

    def _leave(self, peer: bytes, rank: int) -> Outbox:
        self._left.add(rank)
        del self.members[peer]
        self.finished = len(self._left) == len(self._workers)
        farewell: Outbox = [(peer, {"type": "stop"})]
        return farewell + self.to_all({"type": "stop"}) if self.finished else farewell


def _read_applicant(message: Control) -> Applicant | None:
    try:
        applicant = Applicant(**message["applicant"])
    except (KeyError, TypeError):
        return None
    numbers = applicant.machines, applicant.servers, applicant.rank, applicant.local_size
    if applicant.role not in ("worker", "server") or any(type(n) is not int for n in numbers):
        return None
    return applicant if 0 <= applicant.rank < applicant.machines * applicant.local_size else None
