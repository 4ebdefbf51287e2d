"""What the scheduler knows of each worker and server."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from .. import _limits
from .control import Control


@dataclass(frozen=True)
class JoinRequest:
    """What a worker or a server says of itself when it joins."""

    role: str
    release: str
    host: str
    pid: int
    machines: int  # these four are those of its `Cluster`
    servers: int
    workers: int = 0
    is_served: bool = False
    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    endpoint: str = ""  # a server's. It is empty for one behind the scheduler's port
    key: str = field(default="", repr=False)  # a server's, for its conversations
    lanes: str = ""  # where a server listens for the workers of its own host
    lr_file: object = None  # rank 0's
    origin: object = None  # of a worker that was started by hand
    launch: str = ""  # the same for the workers that one launcher has started
    is_watched: bool = False  # by a launcher that would report its death
    is_late: bool = False  # it is past the start of its script, and its rank is its former seat
    former_size: int = 0  # of the job that it has been training in, if it comes back

    @property
    def whereabouts(self) -> str:
        return f"({self.host}, pid {self.pid})"

    @property
    def size(self) -> int:
        return self.workers or self.machines * self.local_size

    @property
    def ticket(self) -> str:
        return f"{self.launch}/{self.local_rank}"

    @classmethod
    def read(cls, message: Control) -> "JoinRequest | None":
        try:
            request = cls(**message["request"])
        except (KeyError, TypeError):
            return None
        for each in fields(request):
            value = getattr(request, each.name)
            if each.type is not object and type(value) is not each.type:
                return None
            if (each.type is str and len(value) > 256) or (each.type is int and value < 0):
                return None
        has_rank = not (request.is_served or request.is_late)
        sound = (
            request.role in ("worker", "server")
            and request.rank < (request.size if has_rank else _limits.WORKERS) <= _limits.WORKERS
            and request.local_rank < request.local_size <= _limits.WORKERS
        )
        return request if sound else None


@dataclass(eq=False)
class Member:
    peer: bytes
    request: JoinRequest
    seat: int | None = None  # its number in messages, which never changes
    rank: int | None = None  # while it takes part
    progress: Control = field(default_factory=dict)  # as it last reported

    @property
    def is_worker(self) -> bool:
        return self.request.role == "worker"

    @property
    def label(self) -> str:
        role = self.request.role
        who = f"a {role}" if self.seat is None else f"{role} {self.seat}"
        return f"{who} {self.request.whereabouts}"


def number_machines(workers: Sequence[JoinRequest]) -> list[int]:
    """Each worker's machine, counted in the order of the machines' first workers.

    Containers may share a host's name. Among those, the n-th worker of a local rank is taken to
    be with the n-th first worker.
    """
    numbers: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for number, first in enumerate(worker for worker in workers if worker.local_rank == 0):
        numbers[first.host, first.local_size].append(number)
    seen: defaultdict[tuple[str, int, int], int] = defaultdict(int)
    machines = []
    for worker in workers:
        alike = numbers[worker.host, worker.local_size]
        position = seen[worker.host, worker.local_size, worker.local_rank]
        seen[worker.host, worker.local_size, worker.local_rank] += 1
        machines.append(alike[position % len(alike)] if alike else worker.rank // worker.local_size)
    return machines
