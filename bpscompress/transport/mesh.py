"""The links of a job in which every worker is a server too, over all-to-all.

All ranks go through the same cycles. Each cycle tells every rank how much it is to get, and then
moves whatever was ready. So it never matters in which order the ranks have their tensors.
"""

import json
import struct
import time
from collections import deque
from collections.abc import Iterator, Sequence
from threading import Event, Lock, Thread
from typing import TYPE_CHECKING

import numpy as np

from .._errors import JobError
from . import control
from .link import WINDOW_BYTES, Bytes, Message, PeerLost
from .local import End
from .placement import Placement, PlacementRequest, Placer

if TYPE_CHECKING:
    from .torch_group import Group

_PUSH, _RESULT, _PLACE, _PLACED, _ABORT = range(5)
_FRAME = struct.Struct("<QQ")  # its kind and its length

# For all peers together. Equal shares keep a link busy both ways, and large ones hide the gaps.
_CYCLE_BYTES = 4 << 20
# How long a rank with nothing to send holds up the next cycle. It grows as the job stays quiet,
# but hardly for one who waits for results: a slower rank must find it in the cycle already.
_LEAST_PAUSE, _PAUSE_WHILE_BUSY, _LONGEST_PAUSE = 0.0005, 0.002, 0.1
_VERDICT_SECONDS = 3.0


class Mesh:
    def __init__(self, group: "Group") -> None:
        self._group, self.rank, self.labels = group, group.rank, group.labels
        self._failures: list[JobError] = []
        self._outboxes: list[deque[tuple[int, Bytes]]] = [deque() for _ in self.labels]
        self._placer, self._placing = Placer(group.size), Lock()
        self._news = Event()
        self._leaving = False
        self._complaint: JobError | None = None
        self.worker = MeshWorkerLink(self, self._failures)
        self.server = MeshServerLink(self, self._failures)
        self._thread = Thread(target=self._run, name="bpscompress-mesh", daemon=True)
        self._thread.start()

    def send(self, rank: int, kind: int, data: Bytes) -> None:
        if rank == self.rank:
            self._deliver(rank, kind, memoryview(data))
        else:
            self._outboxes[rank].append((kind, data))
            self.hurry()

    def hurry(self) -> None:
        if not self._news.is_set():
            self._news.set()

    def fail(self, reason: str, lost: bool) -> JobError:
        """Of the complaints in one cycle, all take the lowest rank's."""
        own = (PeerLost if lost else JobError)(reason[: control.REASON_LENGTH])
        self._complaint = self._complaint or own
        self.hurry()
        self._thread.join(_VERDICT_SECONDS)
        self._failures.append(own)
        return type(self._failures[0])(*self._failures[0].args)

    def leave(self) -> None:
        """Returns when all have left, since they need this rank's share until then."""
        self._leaving = True
        self.hurry()
        self._thread.join()
        if self._failures:
            raise self._failures[0]

    def _run(self) -> None:
        try:
            active = time.monotonic()
            while True:
                longest = _PAUSE_WHILE_BUSY if self.worker.busy else _LONGEST_PAUSE
                if not any(self._outboxes):
                    self._news.wait(
                        min(max((time.monotonic() - active) / 4, _LEAST_PAUSE), longest)
                    )
                self._news.clear()
                moved, all_left = self._cycle()
                if all_left:
                    return
                active = time.monotonic() if moved else active
        except JobError as error:
            self._failures.append(type(error)(*error.args))
        except Exception as error:
            self._failures.append(JobError(f"{self.labels[self.rank]} failed: {error!r}"))
        finally:
            self._group.close()
            self.server.stopped = not self._failures
            self.server.wake()
            self.worker.wake()

    def _cycle(self) -> tuple[bool, bool]:
        """Returns whether any rank sent anything, and whether all have left."""
        leaving = self._leaving
        shares: list[list[Bytes]]
        if complaint := self._complaint:
            word = json.dumps([str(complaint), isinstance(complaint, PeerLost)]).encode()
            shares = [[_FRAME.pack(_ABORT, len(word)), word]] * len(self.labels)
        else:
            shares = [self._take(outbox) for outbox in self._outboxes]
        sizes = [sum(map(len, share)) for share in shares]
        rows = np.array([[size, any(sizes), leaving] for size in sizes], np.int64)
        due, sending, left = self._group.exchange_sizes(rows).T.tolist()
        if any(sending):
            pieces = [np.frombuffer(piece, np.uint8) for share in shares for piece in share]
            data = np.concatenate([np.empty(0, np.uint8), *pieces])
            received = self._group.exchange(data, sizes, due).data
            for rank, size in enumerate(due):
                for kind, body in _frames(received[:size]):
                    self._deliver(rank, kind, body)
                received = received[size:]
        return any(sending), all(left)

    def _take(self, outbox: deque[tuple[int, Bytes]]) -> list[Bytes]:
        pieces: list[Bytes] = []
        room = _CYCLE_BYTES // max(len(self.labels) - 1, 1)
        while outbox and room > 0:
            kind, data = outbox.popleft()
            pieces += _FRAME.pack(kind, len(data)), data
            room -= len(data)
        return pieces

    def _deliver(self, sender: int, kind: int, data: memoryview) -> None:
        if kind == _PUSH:
            self.server.inbox.put(Message(sender, data))
        elif kind == _RESULT:
            self.worker.inbox.put(Message(sender, data))
        elif kind == _PLACE:
            with self._placing:  # rank 0's own requests come on another thread
                requests = json.loads(bytes(data))
                placements = [self._placer.place(PlacementRequest(*each)) for each in requests]
            self.send(sender, _PLACED, json.dumps(placements).encode())
        elif kind == _PLACED:
            for fields in json.loads(bytes(data)):
                self.worker.inbox.put(Placement(*fields))
        else:
            reason, lost = json.loads(bytes(data))
            raise (PeerLost if lost else JobError)(reason)


def _frames(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    while data:
        kind, length = _FRAME.unpack_from(data)
        yield kind, data[_FRAME.size :][:length]
        data = data[_FRAME.size + length :]


class MeshWorkerLink(End[Message | Placement]):
    def __init__(self, mesh: Mesh, failures: list[JobError]) -> None:
        super().__init__(failures)
        self._mesh, self.label, self.busy = mesh, mesh.labels[mesh.rank], False
        self.servers: Sequence[str] = mesh.labels
        # A receipt takes two cycles, and meanwhile the next ones must fill.
        self.window_bytes = max(6 * _CYCLE_BYTES // len(mesh.labels), WINDOW_BYTES)

    def place(self, requests: list[PlacementRequest]) -> None:
        self._mesh.send(0, _PLACE, json.dumps(requests).encode())

    def publish_rate(self, tensor: int, turn: int, rate: float) -> frozenset[int]:
        return frozenset()

    def send(self, server: int, data: Bytes) -> None:
        self._mesh.send(server, _PUSH, data)
        self._mesh.hurry()  # even for its own share, which needs the others' pushes

    def fail(self, reason: str, lost: bool = False) -> JobError:
        return self._mesh.fail(reason, lost)

    def leave(self) -> None:
        self.busy = False
        self._mesh.leave()

    def close(self) -> None:
        self._mesh.server.wake()


class MeshServerLink(End[Message]):
    def __init__(self, mesh: Mesh, failures: list[JobError]) -> None:
        super().__init__(failures)
        self._mesh, self.label, self.stopped = mesh, mesh.labels[mesh.rank], False
        self.workers: Sequence[str] = mesh.labels

    def read_rate(self, tensor: int, turn: int) -> float | None:
        return None

    def send(self, rank: int, data: Bytes) -> None:
        self._mesh.send(rank, _RESULT, data)

    def fail(self, reason: str, lost: bool = False) -> JobError:
        return self._mesh.fail(reason, lost)

    def close(self) -> None:
        self._mesh.worker.wake()
