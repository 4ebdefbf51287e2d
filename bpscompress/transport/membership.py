"""The scheduler's logic, without I/O: messages in, messages out.

joining --all have joined--> running --all workers have left--> finished
   '---------------------------'----- a loss, a report or the timeout --> failed
"""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence

from .._log import counted, listed
from .._version import __version__
from ..settings import Cluster
from . import control
from .control import Control
from .members import JoinRequest, Member, number_machines
from .origin import Origin
from .placement import Placer, read_request

Outbox = list[tuple[bytes, Control]]


class Membership:
    """Of a job whose workers know their ranks, and all of which it needs."""

    least = 0  # the fewest workers that it goes on with, if it outlasts the loss of some

    def __init__(
        self, cluster: Cluster, tell_apart: Callable[[Origin, int, int], str | None] | None = None
    ) -> None:
        """`tell_apart` is that of worker 0's `Origin`, if the workers were started by hand."""
        self._cluster, self._tell_apart = cluster, tell_apart
        self._ranked: dict[int, Member] = {}  # the workers, even those that have left
        self._server_count = cluster.servers  # or else one for each host's first worker
        self._is_ending = False
        self._abort: Control | None = None
        self.members: dict[bytes, Member] = {}  # those still here
        self.news: list[str] = []  # for the log
        self.running = False
        self.finished = False

    @property
    def failure(self) -> str | None:
        return self._abort["reason"] if self._abort else None

    @property
    def lr_file(self) -> object:
        return self._ranked[0].request.lr_file if self.running else None

    def receive(self, peer: bytes, message: Control) -> Outbox:
        if (member := self.members.get(peer)) is None:
            return self._hear_stranger(peer, message)
        if self._abort:
            return [(peer, self._abort)]
        try:
            return self._hear(member, message)
        except OverflowError as error:
            return self.fail(f"{member.label} asked for {error}")
        except (KeyError, TypeError, ValueError):
            return self.fail(f"{member.label} sent the scheduler a message that makes no sense")

    def lose(self, peer: bytes, how: str) -> Outbox:
        """`how` follows the member's name."""
        member = self.members.pop(peer, None)
        return self._go_on_without(member, f"{member.label} {how}") if member else []

    def tick(self, now: float) -> Outbox:
        return []

    def fail(self, reason: str, lost: bool = False) -> Outbox:
        """The first cause stands, and everybody hears the same one."""
        if self._abort or self.finished:
            return []
        self._abort = {"type": "abort", "reason": reason, "lost": lost}
        return self.to_all(self._abort)

    def to_all(self, message: Control) -> Outbox:
        return [(peer, message) for peer in self.members]

    def missing(self) -> str:
        """Those that the job is waiting for, if any."""
        if self.running:
            return ""
        size = next((x.request.size for x in self._ranked.values()), self._cluster.workers)
        parts = []
        if not size:
            machines = counted(self._cluster.machines, "machine")
            parts.append(f"the workers of {machines} (DMLC_NUM_WORKER)")
        elif len(self._ranked) < size:
            ranks = [rank for rank in range(size) if rank not in self._ranked]
            parts.append(f"worker{'s' * (len(ranks) > 1)} {listed(ranks)}")
        source = "one on each host" if self._cluster.workers else "DMLC_NUM_SERVER"
        return " and ".join(parts + self._missing_servers(source))

    def state_of(self, member: Member) -> str:
        return "training" if self.running else "waiting"

    @property
    def _workers(self) -> list[Member]:
        return [each for each in self.members.values() if each.is_worker]

    @property
    def _servers(self) -> list[Member]:
        found = (each for each in self.members.values() if not each.is_worker)
        return sorted(found, key=lambda each: each.seat or 0)

    def _missing_servers(self, source: str) -> list[str]:
        absent = self._server_count - len(self._servers)
        return [f"{absent} of {counted(self._server_count, 'server')} ({source})"] * (absent > 0)

    def _hear(self, member: Member, message: Control) -> Outbox:
        """Raises `ValueError` for what no member sends."""
        match message["type"]:
            case "fail":
                reason = str(message["reason"])[: control.REASON_LENGTH]
                return self._hear_failure(member, reason, bool(message.get("lost")))
            case "progress":
                member.progress = {str(k): float(x) for k, x in dict(message["figures"]).items()}
                return []
            case "place" if self.running:
                requests = [read_request(fields) for fields in message["requests"]]
                placements = [self._placer.place(request) for request in requests]
                return [(member.peer, {"type": "placed", "placements": placements})]
            case "leave" if self.running and member.is_worker:
                del self.members[member.peer]
                self._is_ending = True
                is_last = not any(each.is_worker for each in self.members.values())
                return [(member.peer, {"type": "stop"}), *(self._finish() if is_last else [])]
        raise ValueError

    def _hear_failure(self, member: Member, reason: str, lost: bool) -> Outbox:
        return self.fail(reason, lost)

    def _go_on_without(self, member: Member, reason: str) -> Outbox:
        return self.fail(reason, lost=True)

    def _finish(self) -> Outbox:
        self.finished = True
        return self.to_all({"type": "stop"})

    def _hear_stranger(self, peer: bytes, message: Control) -> Outbox:
        match message:
            case {"type": "inquire"}:
                return [(peer, self._status())]
            case {"type": "died", "ticket": str(ticket), "how": str(how)}:
                found = [x.peer for x in self._workers if x.request.ticket == ticket]
                outbox = self.lose(found[0], how[:200]) if found else []
                return [(peer, {"type": "noted"}), *outbox]
            case {"type": "join"} if request := JoinRequest.read(message):
                if self._is_ending or (self.running and self._abort):
                    return [(peer, {"type": "later"})]  # so it comes for the next job
                return [(peer, self._abort)] if self._abort else self._admit(Member(peer, request))
        return []

    def _admit(self, member: Member) -> Outbox:
        request = member.request
        if outbox := self._keep_jobs_apart(member.peer, request):
            return outbox
        if objection := self._misfit(request) or self._objection(request):
            # A stray must not end a job that is under way.
            refusal = refused(member.peer, objection)
            return refusal if self.running else refusal + self.fail(objection)
        if member.is_worker:
            member.seat, self._ranked[request.rank] = request.rank, member
            self._server_count += bool(self._cluster.workers) and request.local_rank == 0
        else:
            member.seat = len(self._servers)
        self.members[member.peer] = member
        if missing := self.missing():
            return [(member.peer, {"type": "waiting", "missing": missing})]
        if not self._servers:
            return self.fail("no worker has the local rank 0")
        return self._start([self._ranked[rank] for rank in sorted(self._ranked)])

    def _keep_jobs_apart(self, peer: bytes, request: JoinRequest) -> Outbox:
        if self._tell_apart is None or (origin := Origin.read(request.origin)) is None:
            return []
        who = f"worker {request.rank} {request.whereabouts}"
        fix = "Give each job a DMLC_PS_ROOT_PORT of its own, or start it with bpslaunch"
        if difference := self._tell_apart(origin, request.rank, request.size):
            return refused(
                peer,
                f"{who} has found a worker 0 that seems to be another job's: {difference}. {fix}. "
                "If they are one job, start a scheduler and a server, with "
                "BYTEPS_FORCE_DISTRIBUTED=1",
            )
        if (twin := self._ranked.get(request.rank)) is None:
            return []
        reason = f"{who} finds its rank taken by {twin.request.whereabouts}. {fix}"
        # If it was on its way when the job began, nothing says which of the two belongs here.
        origins = filter(None, (Origin.read(x.request.origin) for x in self._ranked.values()))
        late = self.running and all(each.arrived < origin.born for each in origins)
        return refused(peer, reason) + ([] if late else self.fail(reason))

    def _status(self) -> Control:
        workers = [
            {"peer": x.peer.decode(), "worker": x.seat, "host": x.request.host}
            | {"pid": x.request.pid, "state": self.state_of(x), "progress": x.progress}
            for x in sorted(self._workers, key=lambda x: (x.seat is None, x.seat))
        ]
        return {
            "type": "status",
            "release": __version__,
            "machines": self._cluster.machines,
            "servers": self._cluster.servers,
            "min_workers": self.least or None,
            "missing": self.missing(),
            "failure": self.failure,
            "workers": workers,
        }

    def _misfit(self, request: JoinRequest) -> str | None:
        """Why it belongs to another kind of job than the scheduler's."""
        who, cluster = f"a {request.role} {request.whereabouts}", self._cluster
        comparisons: list[tuple[str, object, object]] = [
            ("bpscompress's release", request.release, __version__)
        ]
        if request.is_served != cluster.is_served:
            if cluster.is_served:
                own = "join" if request.role == "worker" else "server"
                return f"{who} has come to `bpscompress serve`. Use `bpscompress {own} HOST:PORT`"
            return f"{who} has come to a scheduler that is not `bpscompress serve`"
        if not cluster.is_served:
            if bool(request.workers) != bool(cluster.workers):
                return (
                    f"{who} does not fit the scheduler: only "
                    f"{who if request.workers else 'the scheduler'} was started by mpirun or srun, "
                    "which need no separate scheduler or server. "
                    "Is DMLC_PS_ROOT_PORT another job's?"
                )
            comparisons += [
                ("the number of workers", request.workers, cluster.workers),
                ("DMLC_NUM_WORKER", request.machines, cluster.machines),
                ("DMLC_NUM_SERVER", request.servers, cluster.servers),
            ]
        for what, theirs, ours in comparisons:
            if theirs != ours:
                return f"{what} is {theirs} on {who}, but {ours} on the scheduler"
        return None

    def _objection(self, request: JoinRequest) -> str | None:
        who, cluster = f"a {request.role} {request.whereabouts}", self._cluster
        if request.role == "server":
            is_full = self.running or 0 < cluster.servers == len(self._servers)
            return (
                f"{who} is one more than DMLC_NUM_SERVER={self._server_count}" if is_full else None
            )
        first = next(iter(self._ranked.values()), None)
        if first and not cluster.workers and request.local_size != first.request.local_size:
            return (
                f"BYTEPS_LOCAL_SIZE is {request.local_size} on {who}, but "
                f"{first.request.local_size} on {first.label}"
            )
        if twin := self._ranked.get(request.rank):
            return (
                f"two workers have rank {request.rank}: {twin.request.whereabouts} and "
                f"{request.whereabouts}. Give each "
                + ("job a DMLC_PS_ROOT_PORT" if cluster.workers else "machine a DMLC_WORKER_ID")
                + " of its own"
            )
        return None

    def _machines_of(self, workers: Sequence[Member]) -> list[int]:
        return number_machines([each.request for each in workers])

    def _start(self, workers: Sequence[Member], more: Control | None = None) -> Outbox:
        """The workers are in the order of their ranks."""
        servers, machines = self._servers, self._machines_of(workers)
        if not self.running:
            self.running, self._placer = True, Placer(len(servers))
        self._ranked = dict(enumerate(workers))
        start = {"type": "start", "job": secrets.token_hex(16), "lr_file": self.lr_file}
        start |= {"least": self.least} | (more or {})
        for_servers = start | {"workers": [each.label for each in workers]}
        for_workers = start | {"size": len(workers), "machines": len({*machines})}
        for_workers["is_even"] = len({*Counter(machines).values()}) == 1
        for_workers["servers"] = [
            [x.label, x.request.endpoint, x.request.key, x.request.lanes] for x in servers
        ]
        outbox = [(each.peer, for_servers | {"label": each.label}) for each in servers]
        for rank, each in enumerate(workers):
            each.rank = rank
            own = {"label": each.label, "seat": each.seat, "rank": rank, "machine": machines[rank]}
            outbox.append((each.peer, for_workers | own))
        return outbox


def refused(peer: bytes, reason: str) -> Outbox:
    return [(peer, {"type": "abort", "reason": reason})]
