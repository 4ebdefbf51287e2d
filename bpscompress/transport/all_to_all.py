"""The links of a job in which every worker is a server too, over all-to-all.

All ranks go through the same cycles. Each cycle tells every rank how much it is to get, and then
moves whatever was ready. So it never matters in which order the ranks have their tensors.
A cycle takes two round trips. So pushes and results go through a `Mesh`, if the ranks can make one.
"""

import json
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from threading import Event, Lock, Thread
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._errors import JobError
from . import control
from .link import WINDOW_BYTES, Bytes, Departure, Message, PeerLost
from .local import End
from .mesh import Side
from .placement import Placement, PlacementRequest, Placer

if TYPE_CHECKING:
    from .gloo import Gloo

Item = TypeVar("Item")

_PUSH, _RESULT, _PLACE, _PLACED, _ABORT = range(5)
_FRAME = struct.Struct("<QQ")  # its kind and its length

# For all peers together. Equal shares keep a link busy both ways, and large ones hide the gaps.
_CYCLE_BYTES = 4 << 20
# How long a rank with nothing to send holds up the next cycle. It grows as the job stays quiet,
# but hardly for one who waits for results: a slower rank must find it in the cycle already.
_LEAST_PAUSE, _PAUSE_WHILE_BUSY, _LONGEST_PAUSE = 0.0005, 0.002, 0.1
# A cycle takes processor time, so while kernels are making more, a few bytes wait for them.
_PAUSE_WHILE_WORKING, _WORTH_A_CYCLE = 0.03, 800_000
_ALL = 1 << 62  # a rank that is leaving needs no more messages
_VERDICT_SECONDS = 3.0
# A rank that has closed its connections may be in one cycle, and have the cause ready for the next.
_CYCLES_OF_GRACE = 2
_PLACING_SECONDS = 1.0  # for so long after its own request, a rank expects the same from the others


class AllToAll:
    def __init__(self, gloo: "Gloo", members: Callable[[str], Sequence[int]]) -> None:
        """A name is summed by its `members`, so that their own state dicts have all its state."""
        self._members = members
        self._gloo, self.rank, self.labels = gloo, gloo.rank, gloo.labels
        self._failures: list[JobError] = []
        self._outboxes: list[deque[tuple[int, Bytes]]] = [deque() for _ in self.labels]
        self._placer, self._placing = Placer(gloo.size), Lock()
        self._under_way: deque[tuple[Callable[[], NDArray[np.uint8]], list[int]]] = deque()
        self._news = Event()
        self._unsent = 0  # since the last cycle. Threads may miscount it, which costs a pause
        self._held_up = False  # by this rank's kernels
        self._leaving = False
        self._complaint: JobError | None = None
        self._broken: PeerLost | None = None
        self._cycles_of_grace = _CYCLES_OF_GRACE
        self._is_ending = False  # the last cycle has shown that a rank has left
        # In messages through the mesh: what each rank must have before the end, and what it has.
        self._owed: list[int] | None = None
        self._confirmed = [0] * gloo.size
        mesh = gloo.mesh
        self.worker = AllToAllWorkerLink(self, self._failures, mesh.worker if mesh else None)
        self.server = AllToAllServerLink(self, self._failures, mesh.server if mesh else None)
        self._thread = Thread(target=self._run, name="bpscompress-all-to-all", daemon=True)
        self._thread.start()

    def allocate(self, size: int) -> memoryview:
        return self._gloo.pool.allocate(size)

    def send(self, rank: int, kind: int, data: Bytes) -> None:
        if rank == self.rank:
            self.deliver(rank, kind, memoryview(data))
        else:
            self._outboxes[rank].append((kind, data))
            self._unsent += len(data)
        self._unsent += 1  # even its own share needs a cycle, for the others' pushes
        if self._unsent >= _WORTH_A_CYCLE or kind in (_PLACE, _PLACED):
            self.hurry()

    def hurry_if_idle(self) -> None:
        if (self._unsent or self._held_up) and not self.worker.working and not self.server.working:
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

    def note_closed(self, rank: int) -> None:
        """After the last cycle that is as it should be, and nobody hears of it."""
        ends = " and ".join(self.labels[each] for each in sorted([self.rank, rank]))
        self._broken = self._broken or PeerLost(f"a connection between {ends} has broken")
        self.hurry()

    def leave(self) -> None:
        """Returns once the others have its share of the results. The cycles end there, since no
        further round could. In a job with groups it goes on serving until all have left."""
        self._leaving = True
        self.hurry()
        self._thread.join()
        if self._failures:
            raise self._failures[0]

    def _run(self) -> None:
        try:
            active = time.monotonic()
            while True:
                if not self._under_way:
                    self._pause(time.monotonic() - active)
                moved, gone = self._cycle()
                self._gloo.pool.trim()
                if gone is not None:
                    self.worker.deliver(Departure(gone))
                    return
                active = time.monotonic() if moved else active
        except JobError as error:
            self._failures.append(type(error)(*error.args))
        except Exception as error:
            self._failures.append(JobError(f"{self.labels[self.rank]} failed: {error!r}"))
        finally:
            self._under_way.clear()
            self._gloo.close()
            self.server.stopped = not self._failures
            self.server.wake()
            self.worker.wake()

    def _pause(self, quiet: float) -> None:
        longest = (
            _PAUSE_WHILE_BUSY if self.worker.needs_cycles or self._is_ending else _LONGEST_PAUSE
        )
        began = time.monotonic()
        self._news.wait(min(max(quiet / 4, _LEAST_PAUSE), longest))
        self._held_up = True
        if self.worker.working or self.server.working:
            self._news.wait(began + _PAUSE_WHILE_WORKING - time.monotonic())
        self._held_up = False
        self._news.clear()
        self._unsent = 0

    def _cycle(self) -> tuple[bool, str | None]:
        """Returns whether any rank sent anything, and who has left, if this cycle is the last."""
        leaving, working = self._leaving, self._has_results_to_give()
        shares: list[list[Bytes]]
        if complaint := self._next_complaint():
            word = json.dumps([str(complaint), isinstance(complaint, PeerLost)]).encode()
            shares = [[_FRAME.pack(_ABORT, len(word)), word]] * len(self.labels)
        else:
            shares = [self._take(outbox) for outbox in self._outboxes]
        backlog, sizes = any(self._outboxes), [sum(map(len, share)) for share in shares]
        flags = (
            any(sizes),
            backlog,
            complaint is not None,
            leaving,
            working,
            self.worker.serves_groups,
        )
        heard = self._gloo.mesh.worker.received if self._gloo.mesh else [0] * len(sizes)
        rows = np.array([[size, heard[rank], *flags] for rank, size in enumerate(sizes)], np.int64)
        columns = self._gloo.exchange_sizes(rows).T.tolist()
        due, confirmed, sending, backlogs, failing, left, at_work, groups = columns
        self._confirmed = [_ALL if gone else n for n, gone in zip(confirmed, left, strict=True)]
        if any(sending):
            pieces = [np.frombuffer(piece, np.uint8) for share in shares for piece in share]
            data = np.frombuffer(self.allocate(sum(sizes)), np.uint8)
            np.concatenate([data[:0], *pieces], out=data)
            self._under_way.append((self._gloo.start_exchange(data, sizes, due), due))
        # With more to come, the next cycle is made ready while this one's bytes are on the wire.
        ahead = any(sending) and any(backlogs) and not any(failing)
        while len(self._under_way) > ahead:
            finish, due = self._under_way.popleft()
            received = finish().data
            for rank, size in enumerate(due):
                for kind, body in _frames(received[:size]):
                    self.deliver(rank, kind, body)
                received = received[size:]
        # A rank leaves with all its results, so servers at rest have given out the others' too.
        # Only a word that they gave after it had left counts, since a mesh works between cycles.
        last = self._is_ending and not any(sending) and not any(at_work)
        self._is_ending = (all if any(groups) else any)(left)
        last &= self._is_ending
        return any(sending), self.labels[left.index(1)] if last else None

    def _next_complaint(self) -> JobError | None:
        if self._complaint or self._broken is None:
            return self._complaint
        self._cycles_of_grace -= 1
        self.hurry()
        return self._broken if self._cycles_of_grace < 0 else None

    def _has_results_to_give(self) -> bool:
        """What it sends after its first rest does not count, or the end might never come."""
        if not self._is_ending or self._gloo.mesh is None:
            self._owed = None
            return self.server.working
        if self._owed is None:
            if self.server.working:
                return True
            self._owed = [self._gloo.mesh.server.sent[rank] for rank in range(len(self.labels))]
        return any(had < owed for had, owed in zip(self._confirmed, self._owed, strict=True))

    def _take(self, outbox: deque[tuple[int, Bytes]]) -> list[Bytes]:
        pieces: list[Bytes] = []
        space = _CYCLE_BYTES // max(len(self.labels) - 1, 1)
        while outbox and space > 0:
            kind, data = outbox.popleft()
            pieces += _FRAME.pack(kind, len(data)), data
            space -= len(data)
        return pieces

    def deliver(self, sender: int, kind: int, data: memoryview) -> None:
        if kind == _PUSH:
            self.server.deliver(Message(sender, data))
        elif kind == _RESULT:
            self.worker.deliver(Message(sender, data))
        elif kind == _PLACE:
            with self._placing:  # rank 0's own requests come on another thread
                requests = (PlacementRequest(*each) for each in json.loads(bytes(data)))
                placements = [self._placer.place(x, self._members(x.name)) for x in requests]
            self.send(sender, _PLACED, json.dumps(placements).encode())
        elif kind == _PLACED:
            for fields in json.loads(bytes(data)):
                self.worker.deliver(Placement(*fields))
        else:
            reason, lost = json.loads(bytes(data))
            raise (PeerLost if lost else JobError)(reason)


def _frames(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    while data:
        kind, length = _FRAME.unpack_from(data)
        yield kind, data[_FRAME.size :][:length]
        data = data[_FRAME.size + length :]


class _AllToAllEnd(End[Item]):
    def __init__(self, cycles: AllToAll, failures: list[JobError], side: Side | None) -> None:
        super().__init__(failures)
        self._cycles, self.label, self._waiting = cycles, cycles.labels[cycles.rank], True
        self._side = side
        if side:
            side.on_close = cycles.note_closed

    @property
    def working(self) -> bool:
        return not (self._waiting and self.inbox.empty())

    def deliver(self, event: Item) -> None:
        self.inbox.put(event)
        if self._side:
            self._side.wake()

    def poll(self, seconds: float) -> list[Item | Message]:  # type: ignore[override]
        self._waiting = seconds > 0
        self._cycles.hurry_if_idle()
        try:
            if self._side is None:
                return [*super().poll(seconds)]
            wait = seconds if self.inbox.empty() else 0
            return [*self._side.poll(wait), *super().poll(0)]
        finally:
            self._waiting = False

    def wake(self) -> None:
        self._side.wake() if self._side else super().wake()

    def fail(self, reason: str, lost: bool = False) -> JobError:
        return self._cycles.fail(reason, lost)

    def _allocate(self, size: int) -> memoryview:
        return (self._side or self._cycles).allocate(size)

    def _send(self, rank: int, kind: int, data: Bytes) -> None:
        if self._side is None:
            self._cycles.send(rank, kind, data)
        elif rank == self._cycles.rank:
            self._cycles.deliver(rank, kind, memoryview(data))
        else:
            self._side.send(rank, data)

    def _close(self) -> None:
        if self._side:
            self._side.close()


class AllToAllWorkerLink(_AllToAllEnd[Message | Placement | Departure]):
    def __init__(self, cycles: AllToAll, failures: list[JobError], side: Side | None) -> None:
        super().__init__(cycles, failures, side)
        self.busy = self.serves_groups = False
        self.servers: Sequence[str] = cycles.labels
        # A receipt takes several cycles, and meanwhile the next ones must fill.
        in_cycles = 0 if side else 12 * _CYCLE_BYTES // len(cycles.labels)
        self.window_bytes = max(in_cycles, WINDOW_BYTES)
        self._placed_at = 0.0

    @property
    def needs_cycles(self) -> bool:
        is_placing = time.monotonic() < self._placed_at + _PLACING_SECONDS
        return self.busy and (is_placing or not self._side)

    def place(self, requests: list[PlacementRequest]) -> None:
        self._placed_at = time.monotonic()
        self._cycles.send(0, _PLACE, json.dumps(requests).encode())

    def publish_lr(self, tensor: int, sequence: int, lr: float) -> frozenset[int]:
        return frozenset()

    def allocate(self, server: int, size: int) -> memoryview:
        return self._allocate(size)

    def send(self, server: int, data: Bytes) -> None:
        self._send(server, _PUSH, data)

    def leave(self) -> None:
        self.busy, self._waiting = False, True
        self._cycles.leave()

    def close(self) -> None:
        self._close()
        self._cycles.server.wake()


class AllToAllServerLink(_AllToAllEnd[Message]):
    def __init__(self, cycles: AllToAll, failures: list[JobError], side: Side | None) -> None:
        super().__init__(cycles, failures, side)
        self.stopped = False
        self.workers: Sequence[str] = cycles.labels

    def read_lr(self, tensor: int, sequence: int) -> float | None:
        return None

    def allocate(self, size: int) -> memoryview:
        return self._allocate(size)

    def send(self, rank: int, data: Bytes) -> None:
        self._send(rank, _RESULT, data)

    def send_to_all(self, data: Bytes) -> None:
        shared = self._side.lanes.placed(data) if self._side else data
        for rank in range(len(self.workers)):
            self.send(rank, shared)

    def close(self) -> None:
        self._close()
        self._cycles.worker.wake()
