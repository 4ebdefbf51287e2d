"""All that the exchange knows of a transport.

One thread drives a link; only `wake` may be called from others. `poll` raises `JobError`
once the job has failed anywhere.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from .._errors import JobError
from .placement import Placement, PlacementRequest
from .progress import Progress

Bytes = bytes | memoryview

# Enough to keep a short link busy, and little enough for a priority to overtake.
WINDOW_BYTES = 1 << 20


def room(size: int) -> memoryview:
    """A buffer that has not been cleared."""
    return np.empty(size, np.uint8).data


class PeerLost(JobError):
    """The job failed because a process died or fell silent, not for anything that it said."""


class Interrupted(PeerLost):
    """A call cannot end, but the job's workers may come and go, and so can regroup."""


class JobOver(JobError):
    """It has ended well, and a latecomer is not needed."""


class Message(NamedTuple):
    peer: int  # a server's index, or a worker's rank
    # With none, a worker says that it will push no more, and a server that it heard.
    data: memoryview


class Departure(NamedTuple):
    """Where workers are servers too: this one has left, and nothing follows."""

    worker: str


class Absence(NamedTuple):
    """Rounds are to end without this worker from now on."""

    rank: int


class Formation(NamedTuple):
    """The workers have regrouped. They have new ranks, and count their rounds from 0."""

    workers: Sequence[str]
    is_afresh: bool  # none of them has trained here before


class WorkerLink(Protocol):
    label: str  # how messages name this worker
    servers: Sequence[str]  # and each server
    window_bytes: int  # at least so much may be in flight, for each server
    busy: bool  # set by the pipeline while calls are under way
    serves_groups: bool  # set once some workers may go on exchanging after others have left
    is_elastic: bool  # rounds may end without some workers
    progress: Progress

    def place(self, requests: list[PlacementRequest]) -> None:
        """Asks where partitions go. The answers come from `poll`."""

    def publish_lr(self, tensor: int, sequence: int, lr: float) -> frozenset[int]:
        """On rank 0, writes `lr.s`. Returns the servers that will find the learning rate there."""

    def allocate(self, server: int, size: int) -> memoryview:
        """Room for a message, from which it may go without a copy. Any thread may call this."""

    def send(self, server: int, data: Bytes) -> None: ...

    def poll(self, seconds: float) -> Sequence[Message | Placement | Departure]: ...

    def wake(self) -> None:
        """Makes the current or the next `poll` return."""

    def fail(self, reason: str, lost: bool = False) -> JobError:
        """Fails the job. Returns its first cause, which may be another."""

    def leave(self) -> None:
        """Returns once the job knows that this worker has finished."""

    def close(self) -> None: ...


class ServerLink(Protocol):
    label: str  # how messages name this server
    workers: Sequence[str]  # and each worker
    stopped: bool  # every worker has left
    is_elastic: bool

    def read_lr(self, tensor: int, sequence: int) -> float | None: ...

    def allocate(self, size: int) -> memoryview:
        """As a worker's link does."""

    def send(self, rank: int, data: Bytes) -> None: ...

    def send_to_all(self, data: Bytes) -> None: ...

    def poll(self, seconds: float) -> Sequence[Message | Absence | Formation]: ...

    def wake(self) -> None: ...

    def fail(self, reason: str, lost: bool = False) -> JobError: ...

    def close(self) -> None: ...
