"""A server's logic, without I/O: pushes in, results out."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .. import _limits
from .._errors import ConfigError, JobError
from .._log import listed
from ..compression.codec import ENTRY_POINTS
from ..compression.partition import Partition
from ..compression.spec import PLAIN
from ..compression.state import State
from ..transport.link import Bytes
from . import records, reductions, wire
from .signature import COLLECT, DEAL, LOAD, SAVE, SUM, WITH_LAYOUT, Signature


@dataclass(slots=True)
class Round:
    """One partition's pushes in one turn."""

    tensor: int
    index: int
    turn: int
    signature: Signature
    opened: float
    payloads: dict[int, memoryview] = field(default_factory=dict)  # by rank
    rate: float | None = None
    flags: int = 0  # those that any push has
    partition: Partition | None = None  # for a call with a layout, once all have pushed
    traced: dict[int, float] = field(default_factory=dict)  # by rank: when its push came
    closed: float = 0.0
    summed: tuple[float, float] = 0.0, 0.0  # from when to when
    cost: int = 0  # the bytes that its sum spans

    def header(self, length: int, flags: int = 0) -> bytes:
        return wire.header(wire.RESULT, length, self.tensor, self.index, self.turn, flags)

    def times(self, rank: int) -> bytes:
        """The entry that tells a worker who traces this round what took how long here."""
        body = wire.MOMENTS.pack(self.traced[rank], self.closed, *self.summed)
        return wire.header(wire.TIMES, len(body), self.tensor, self.index, self.turn) + body

    def reduce(self) -> memoryview:
        """The result's entry. Any thread may run this: no other round touches the partition."""
        payloads = [self.payloads.pop(rank) for rank in range(len(self.payloads))]
        if self.partition is None:
            return self._joined(payloads)
        state, takes_back = self.partition.state, bool(self.flags & wire.TAKES_BACK)
        if self.signature.call == SAVE:
            return self._joined(records.pack((takes_back and state.before) or state, self._record))
        if self.signature.call == LOAD:
            self.partition.state = records.unpack(bytearray(payloads[0]), self._record)
            return self._joined([])
        entry = wire.allocate(wire.HEADER_BYTES + self.partition.payload_size)
        body = entry[wire.HEADER_BYTES :]
        began = time.monotonic()
        state.open_round(takes_back, self.flags & wire.TENTATIVE)
        flags = reductions.add_up(self.signature, self.partition, payloads, self.rate, body)
        self.summed = began, time.monotonic()
        entry[: wire.HEADER_BYTES] = self.header(len(body), flags)
        return entry

    def share(self, entry: memoryview, rank: int, workers: int) -> Bytes:
        """What one worker gets of the result's entry."""
        call = self.signature.call
        if rank == self.signature.root or (rank > 0 and call in (COLLECT, SAVE)):
            return self.header(0)
        if call == DEAL:
            length = (len(entry) - wire.HEADER_BYTES) // max(workers - 1, 1)
            return self._joined([entry[wire.HEADER_BYTES + (rank - 1) * length :][:length]])
        return entry

    def restore(self, by_rank: dict[int, bytearray]) -> None:
        """Goes on from the workers' saved states. Only the worker that summed this partition has
        its residual. Without that, the one here stays if it is of the same round."""
        assert self.partition is not None
        record = max((by_rank[rank] for rank in sorted(by_rank)), key=len)
        form = self._record
        form = form if len(record) == form.size else form._replace(residual=False)
        if len(record) != form.size:
            raise ValueError(f"the saved state for {self} has the wrong length")
        saved, own = records.unpack(record, form), self.partition.state
        if not 0 <= (saved.rate or 0) < math.inf:
            raise ValueError(f"the saved rate for {self} is past the limits")
        same = (each for each in (own.before, own) if each and each.round == saved.round)
        self.partition.state = saved if form.residual else next(same, saved)

    def due(self, rank: int) -> int:
        """The length that a push must have, for a call with a layout."""
        assert self.partition is not None
        if self.signature.call == SUM:
            return self.partition.payload_size
        return self._record.size if self.signature.call == LOAD and rank == 0 else 0

    @property
    def _record(self) -> records.Form:
        assert self.partition is not None
        return records.Form.of(self.signature.layout.spec, self.partition.size, on_server=True)

    def _joined(self, parts: Sequence[Bytes]) -> memoryview:
        return memoryview(b"".join([self.header(sum(map(len, parts))), *parts]))

    def __str__(self) -> str:
        return f"{self.signature.name!r} in round {self.turn}"


class Aggregator:
    """Raises `JobError` when the workers disagree, or when a round can never end."""

    def __init__(
        self, workers: Sequence[str], kernels: str, read_rate: Callable[[int, int], float | None]
    ) -> None:
        self._workers, self._kernels, self._read_rate = workers, kernels, read_rate
        self._signatures: list[dict[int, Signature]] = [{} for _ in workers]  # by rank, then tensor
        self._newest: dict[int, Signature] = {}  # by tensor
        self._partitions: dict[tuple[int, int], tuple[Signature, Partition]] = {}
        self._open: dict[tuple[int, int], Round] = {}  # the oldest first
        self._turns: dict[tuple[int, int], int] = {}  # of the last round that ended
        self._restores: dict[tuple[int, int], dict[int, bytearray]] = {}  # by rank, until a round
        self._left: set[int] = set()

    @property
    def idle(self) -> bool:
        return not self._open

    def receive(self, rank: int, message: memoryview, now: float) -> list[Round]:
        """Returns the rounds that this message completes."""
        complete = []
        try:
            for entry in wire.entries(message):
                if entry.kind == wire.DEFINE:
                    self._define(rank, entry)
                elif entry.kind == wire.RESTORE:
                    key = entry.tensor, entry.partition
                    self._restores.setdefault(key, {})[rank] = bytearray(entry.body)
                elif finished := self._push(rank, entry, now):
                    complete.append(finished)
        except ValueError as error:
            raise JobError(
                f"{self._workers[rank]} sent a server a message that makes no sense: {error}"
            ) from None
        return complete

    def states_of(self, tensor: int) -> dict[int, State]:
        partitions = self._partitions.copy().items()
        return {key[1]: each.state for key, (_, each) in partitions if key[0] == tensor}

    def leave(self, rank: int) -> None:
        self._left.add(rank)
        for waiting in self._open.values():
            self._check_can_end(waiting)

    def longest_wait(self, now: float) -> tuple[float, str, int]:
        """How long the oldest open round has waited, for whom, and a worker who waits."""
        for waiting in self._open.values():
            absent = [rank for rank in range(len(self._workers)) if rank not in waiting.payloads]
            text = f"{listed((self._workers[rank] for rank in absent), 4)} to push {waiting}"
            for other in self._open.values():
                if absent[0] in other.payloads:
                    text += (
                        f", while worker {absent[0]} waits for {other}. "
                        "Do all workers make the same calls, and run the same number of steps?"
                    )
                    break
            return now - waiting.opened, text, min(waiting.payloads)
        return 0.0, "", 0

    def _define(self, rank: int, entry: wire.Entry) -> None:
        if len(entry.body) > _limits.SIGNATURE_BYTES or entry.tensor >= _limits.NAMES:
            raise ValueError("a signature is past the limits")
        signature = Signature.decode(bytes(entry.body))
        # Equal signatures share one object, so that the check on each push is one of identity.
        if signature != self._newest.get(entry.tensor):
            self._newest[entry.tensor] = signature
        self._signatures[rank][entry.tensor] = self._newest[entry.tensor]

    def _push(self, rank: int, entry: wire.Entry, now: float) -> Round | None:
        who = self._workers[rank]
        signature = self._signatures[rank].get(entry.tensor)
        if entry.kind != wire.PUSH or signature is None or rank in self._left:
            raise ValueError("no push was due")
        if entry.partition >= _limits.PARTITIONS or not 0 <= entry.rate < math.inf:
            raise ValueError("a partition or a rate is past the limits")
        key = entry.tensor, entry.partition
        if (current := self._open.get(key)) is None:
            if not 0 < (entry.turn - self._turns.get(key, entry.turn - 1)) % 2**32 < 2**31:
                raise JobError(f"{who} pushed {signature.name!r} again in round {entry.turn}")
            current = self._open[key] = Round(*key, entry.turn, signature, now)
        elif signature is not current.signature and signature != current.signature:
            first = self._workers[next(iter(current.payloads))]
            difference = current.signature.differences(first, signature, who)
            raise JobError(f"the workers disagree on {current}: {difference}")
        elif entry.turn != current.turn or rank in current.payloads:
            raise JobError(f"{who} pushed round {entry.turn} while a server waited for {current}")

        current.payloads[rank] = entry.body
        current.flags |= entry.flags
        if entry.flags & wire.TRACED:
            current.traced[rank] = now
        if rank == 0 and entry.flags & (wire.RATE_HERE | wire.RATE_IN_FILE):
            in_file = entry.flags & wire.RATE_IN_FILE
            current.rate = self._read_rate(entry.tensor, entry.turn) if in_file else entry.rate
            if current.rate is None:
                raise JobError(f"lr.s does not hold the rate for {current}. Was it overwritten?")
        if len(current.payloads) < len(self._workers):
            if self._left:
                self._check_can_end(current)
            return None
        del self._open[key]
        self._turns[key], current.closed = current.turn, now
        if signature.call == LOAD and not current.payloads[0]:
            self._partitions.pop(key, None)  # the checkpoint does not have this tensor
        elif signature.call in WITH_LAYOUT:
            current.partition = self._partition(key, signature)
            current.cost = 4 * current.partition.size * len(current.payloads)
            for sender, payload in current.payloads.items():
                if len(payload) != current.due(sender):
                    raise JobError(
                        f"{self._workers[sender]} pushed {len(payload)} bytes for {current}, "
                        f"not {current.due(sender)}"
                    )
            if self._restores and key in self._restores:
                current.restore(self._restores.pop(key))
        return current

    def _partition(self, key: tuple[int, int], signature: Signature) -> Partition:
        state = None
        if key in self._partitions:
            made_for, partition = self._partitions[key]
            if made_for is signature:
                return partition
            if made_for.layout.spec != PLAIN:  # workers see to it that the partitions still fit
                state = partition.state
        try:
            layout = signature.layout
        except ConfigError as error:  # all else in a spec has passed the same parser on a worker
            raise JobError(
                f"a server cannot use the workers' codec: {error}. Install the codec on each "
                f"server's host, with an entry point in {ENTRY_POINTS!r}; register_codec reaches "
                "only its own process"
            ) from None
        if key[1] >= layout.count:
            raise ValueError(f"{signature.name!r} has no partition {key[1]}")
        partition = Partition(layout, key[1], self._kernels, None, state)
        self._partitions[key] = signature, partition
        return partition

    def _check_can_end(self, waiting: Round) -> None:
        for rank in self._left:
            if rank not in waiting.payloads:
                raise JobError(
                    left_early(self._workers[rank], waiting.signature.name, waiting.turn)
                )


def left_early(worker: str, name: str, turn: int) -> str:
    return (
        f"{worker} left while {name!r} was waiting for it in round {turn}. "
        "Do all workers run the same number of steps?"
    )
